"""The columnar fast path, compared with row-by-row conversion."""

import json
import tempfile
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, load_data
from hf_contrastive.loading import loader
from hf_contrastive.readers import decoding, files, text_files
from hf_contrastive.schema import column_profile, columns, rows

TEXT = st.sampled_from(["a cat sat", " padded ", "猫坐着", "2024-01-05", "1.10", "['a list']", 'a "quote"\n', "😀 yes"])
EDGE_CASE_VALUES = st.sampled_from(
    [None, "", " ", "\u3000\x1f\x85", "\ud83d", "\udc00", "a\0b", 7, 1.5, True, [], [""], [None], ["x"], {}]
)
LAYOUTS = [
    {"anchor": TEXT, "positive": TEXT},
    {"id": st.integers(), "Query": TEXT, "Answer": TEXT, "negative_1": TEXT, "negative_2": TEXT},
    {"query": TEXT, "pos": st.lists(TEXT, min_size=1, max_size=2), "neg": st.lists(TEXT, max_size=2)},
    {"text": TEXT},
]
RECORDS = st.sampled_from(LAYOUTS).flatmap(lambda layout: st.lists(st.fixed_dictionaries(layout), min_size=8))
IRREGULAR_LINES = [
    "",
    "null",
    '"a text"',
    '{"anchor": "a"} {"anchor": "b"}',
    '{"anchor": ',
    '{"negative": "late"}',
    "{}\0",
]


def load_rows_or_error(source):
    try:
        dataset = load_data(source)
    except ContrastiveError as error:
        return str(error)
    return dataset.features, dataset.to_list(), dataset.info.description


def assert_same_as_row_by_row(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column_profile, "_SAMPLE_SIZE", 3)
        patch.setattr(decoding, "_CHUNK_BYTES", 300)
        patch.setattr(loader, "_IN_MEMORY_BYTES", 0)
        patch.setattr(files, "ARROW_BATCH_SIZE", 3)
        patch.setattr(columns, "_MAX_BLANK_FRACTION", 1)
        actual = load_rows_or_error(source)
        patch.setattr(decoding, "_CHUNK_BYTES", 1)
        patch.setattr(loader, "_IN_MEMORY_BYTES", 10**9)
        patch.setattr(text_files, "_parse_arrow_table", lambda text: None)
        patch.setattr(loader, "convert_table", lambda *_: None)
        patch.setattr(loader, "split_at_blank_rows", lambda *_: [])
        assert actual == load_rows_or_error(source)


@settings(max_examples=150)
@given(RECORDS, st.data())
def test_columnar_json_lines_match_row_by_row_result_or_error(records, data):
    modified_record = data.draw(st.sampled_from(records))
    modified_record[data.draw(st.sampled_from(list(modified_record)))] = data.draw(EDGE_CASE_VALUES | TEXT)
    lines = [json.dumps(record) for record in records]
    if data.draw(st.booleans()):
        lines.insert(data.draw(st.integers(1, len(lines))), data.draw(st.sampled_from(IRREGULAR_LINES)))
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "rows.jsonl")).write_text(
            data.draw(st.sampled_from(["\n", "\r\n", "\r"])).join(lines) + data.draw(st.sampled_from(["", "\n"]))
        )
        assert_same_as_row_by_row(path)


@given(RECORDS, st.sampled_from([None, "", "\x1c ", "fine"]), st.booleans())
def test_columnar_dataset_matches_row_by_row_result(records, edge_case_value, shuffled):
    assume(all(abs(record.get("id", 0)) < 2**63 for record in records))  # Arrow integers have 64 bits.
    (name,) = records[0].keys() & {"positive", "negative_2", "neg", "text"}  # Hypothesis shuffles the keys.
    records[5][name] = [edge_case_value] if name == "neg" else edge_case_value
    dataset = Dataset.from_list(records)
    assert_same_as_row_by_row(dataset.shuffle(0) if shuffled else dataset)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_valid_string_columns_bypass_row_reader(tmp_path, monkeypatch, suffix):
    dataset = Dataset.from_list([{"id": n, "query": f"which is {n}?", "pos": [f"it is {n}"]} for n in range(500)])
    (dataset.to_json if suffix == "jsonl" else dataset.to_parquet)(tmp_path / f"rows.{suffix}")
    monkeypatch.delattr(rows.RowReader, "_convert_record")
    assert load_data(tmp_path / f"rows.{suffix}")[499] == {"anchor": "which is 499?", "positive": ["it is 499"]}


def test_large_json_lines_file_is_parsed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 20_000)
    parse_table, chunks = text_files._parse_arrow_table, []
    monkeypatch.setattr(text_files, "_parse_arrow_table", lambda chunk: parse_table(chunks.append(chunk) or chunk))
    (path := tmp_path / "rows.jsonl").write_text('{"anchor": "a cat", "positive": "a kitten"}\n' * 10_000)
    assert len(load_data(path)) == 10_000
    assert sum(map(len, chunks)) < 1.2 * path.stat().st_size


def test_invalid_utf8_after_the_detection_sample_is_rejected(tmp_path):
    line = json.dumps({"anchor": "猫" * 1000, "positive": "end"}, ensure_ascii=False).encode() + b"\n"
    (path := tmp_path / "rows.jsonl").write_bytes(line * 3000 + line.replace(b"end", b"\xff"))
    with pytest.raises(ContrastiveError, match="mixes encodings"):
        load_data(path)

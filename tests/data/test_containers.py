"""File formats, encodings, delimiters and splits."""

import csv
import gzip
import io
import json

import datasets
import openpyxl
import pytest
import runs
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, limits, load_data
from hf_contrastive.loading import loader

ENGLISH = [
    ("How do I reset my password?", 'Open Settings, then choose "Security"; it’s the café icon.'),
    ("N/A", "None"),
    ("02108", "1.10"),
    ("Can I pay later?", "Yes.\nWithin 30 days."),
]
CHINESE = [("如何退货？", "请在订单页面申请，我们会联系你。"), ("快递几天到？", "三天内"), ("可以开发票吗？", "可以")]


def create_expected_rows(pairs):
    return [{"anchor": question, "positive": [answer]} for question, answer in pairs]


def create_records(pairs):
    return [{"id": index, "answer": answer, "question": question} for index, (question, answer) in enumerate(pairs)]


def format_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def write_workbook(path, merge=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        if merge:
            sheet.merge_cells(merge)
    book.save(path)
    return path


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize(
    ("pairs", "header", "encoding"),
    [
        *[(ENGLISH, (" Question", "ANSWER "), encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")],
        *[(CHINESE, ("问题", "答案"), encoding) for encoding in ("utf-8", "gbk", "utf-16")],
    ],
)
def test_delimited_file_delimiter_and_encoding_are_detected(tmp_path, pairs, header, encoding, delimiter):
    rows = [["FAQ export"], [], header, *pairs[:2], ["", ""], *pairs[2:]]
    (path := tmp_path / "faq.CSV").write_bytes(format_csv(rows, delimiter=delimiter).encode(encoding))
    assert load_data(path).to_list() == create_expected_rows(pairs)


@pytest.mark.parametrize("name", ["pairs.csv", "pairs.jsonl", "pairs.csv.gz"])
@pytest.mark.parametrize("text", ["What’s the café’s price in €", "如何修改密码"])
def test_utf8_is_detected_after_long_ascii_prefix(tmp_path, name, text):
    pairs = [*[("How do I reset it?", "Open the settings. " * 250)] * 1000, (text, "ok")]
    if name.endswith(".jsonl"):
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in create_records(pairs)).encode()
    else:
        content = format_csv([("question", "answer"), *pairs]).encode()
    assert content[: 2**22].isascii()
    (path := tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert load_data(path)[-1]["anchor"] == text


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1251", "Как сменить пароль", "Откройте настройки и выберите новый пароль"),
        ("cp1250", "Jak zmienić hasło", "Otwórz ustawienia i wpisz nowe hasło"),
        ("cp932", "パスワードを変更するには", "設定を開いて新しいパスワードを入力してください"),
        ("cp949", "비밀번호를 어떻게 바꾸나요", "설정을 열고 새 비밀번호를 입력하세요"),
        ("cp1254", "Şifremi nasıl değiştiririm", "Ayarları açın ve yeni şifreyi yazın"),
        ("mac_roman", "Où est le café", "Le café est à côté de l'hôtel"),
        ("big5", "如何修改密碼", "請在設定頁面輸入新的密碼"),
    ],
)
def test_legacy_encoding_is_detected(tmp_path, encoding, question, answer):
    pairs = [(f"{question} {index}", answer) for index in range(50)]
    (path := tmp_path / "pairs.csv").write_bytes(format_csv([("question", "answer"), *pairs]).encode(encoding))
    assert load_data(path).to_list() == create_expected_rows(pairs)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk"])
@pytest.mark.parametrize("padding", ["", "a", "aa"])
def test_encoding_is_detected_when_chunks_split_characters(tmp_path, encoding, padding):
    pairs = [(f"{padding}.", "ok"), *[(question, answer * 100) for question, answer in CHINESE] * 1100]
    (path := tmp_path / "pairs.csv").write_bytes(format_csv([("question", "answer"), *pairs]).encode(encoding))
    assert path.stat().st_size > 2**22
    assert load_data(path).to_list() == create_expected_rows(pairs)


WRITERS = {
    "a.jsonl": lambda path, rows: runs.write_jsonl(path, rows),
    "lines.json": lambda path, rows: runs.write_jsonl(path, rows),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"version": 1, "faqs": rows})),
    "pandas.json": lambda path, rows: Dataset.from_list(rows).to_pandas().to_json(path),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode())),
    "a.parquet": lambda path, rows: Dataset.from_list(rows).to_parquet(path),
    "saved": lambda path, rows: Dataset.from_list(rows).save_to_disk(path),
    "a.xlsx": lambda path, rows: write_workbook(
        path, notes=[["Content"], ["Read me"]], faq=[[], list(rows[0]), *(list(r.values()) for r in rows)]
    ),
    "excel.txt": lambda path, rows: path.write_text(
        format_csv([rows[0], *(r.values() for r in rows)], delimiter="\t"), "utf-16"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_load_data_returns_same_rows_for_every_format(tmp_path, name):
    WRITERS[name](tmp_path / name, create_records(ENGLISH + CHINESE))
    assert load_data(tmp_path / name).to_list() == create_expected_rows(ENGLISH + CHINESE)


TEXT = st.text("ab ,;\"'|\n中", min_size=1, max_size=12).map(str.strip).filter(bool)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5), st.sampled_from([",", ";", "\t"]))
def test_csv_writer_output_round_trips(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    path.write_text(format_csv([("question", "answer"), *pairs], delimiter=delimiter), encoding="utf-8", newline="")
    assert load_data(path).to_list() == create_expected_rows(pairs)


def test_unquoted_tsv_preserves_quotation_marks(tmp_path):
    pairs = [('"Why" is the sky blue', "Scattering"), ('"An open quote', "stays"), ("So does", 'a closing one"')]
    (path := tmp_path / "raw.tsv").write_text("query\tpassage\n" + "".join(f"{q}\t{a}\n" for q, a in pairs))
    assert load_data(path).to_list() == create_expected_rows(pairs)


def test_text_file_yields_one_text_per_line(tmp_path):
    (path := tmp_path / "lines.txt").write_text('text\n\n"one, two\r\n02108\n')
    assert load_data(path)["anchor"] == ["text", '"one, two', "02108"]


def test_json_and_workbook_numbers_keep_their_format(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"question": 42, "answer": 1.10}\n')
    assert load_data(path, anchor_column="question").to_list() == create_expected_rows([("42", "1.10")])
    book = write_workbook(tmp_path / "a.xlsx", "B2:B3", faq=[["question", "answer"], [42, "shared"], [0.5, None]])
    assert load_data(book).to_list() == create_expected_rows([("42", "shared"), ("0.5", "shared")])


def test_load_data_reads_only_the_requested_split(tmp_path):
    parts = {
        "train": create_records(ENGLISH),
        "validation": create_records(CHINESE[:1]),
        "test": create_records(CHINESE[1:]),
    }
    for split, rows in parts.items():
        runs.write_jsonl(tmp_path / "flat" / f"faq_{split}.jsonl", rows)
        runs.write_jsonl(tmp_path / "nested" / split / "part-0.jsonl", rows)
    (tmp_path / "keys.json").write_text(json.dumps(parts))
    (tmp_path / "flat" / "README.txt").write_text("Not data.")
    runs.write_jsonl(tmp_path / "one.jsonl", [{**row, "split": split} for split in parts for row in parts[split]])
    write_workbook(
        tmp_path / "a.xlsx", **{s: [list(rows[0]), *(list(r.values()) for r in rows)] for s, rows in parts.items()}
    )
    (splits := DatasetDict({s: Dataset.from_list(rows) for s, rows in parts.items()})).save_to_disk(tmp_path / "saved")
    for source in (
        *(tmp_path / n for n in ("flat", "nested", "flat/*.jsonl", "one.jsonl", "keys.json", "a.xlsx", "saved")),
        splits,
    ):
        assert load_data(source).to_list() == create_expected_rows(ENGLISH)
        assert load_data(source, split="dev").to_list() == create_expected_rows(CHINESE[:1])
    assert len(runs.create_trainer(tmp_path / "out", splits).training_data.tokenized) == len(ENGLISH)
    assert load_data(tmp_path / "flat/faq_test.jsonl").to_list() == create_expected_rows(CHINESE[1:])
    with pytest.raises(ContrastiveError, match="no dev split"):
        load_data(tmp_path / "flat/faq_train.jsonl", split="dev")


def test_directory_without_splits_loads_all_files(tmp_path):
    runs.write_jsonl(tmp_path / "latest.jsonl", create_records(ENGLISH))
    (tmp_path / "more.csv").write_text(format_csv([("问题", "答案"), *CHINESE]), encoding="utf-8")
    assert load_data(tmp_path).to_list() == create_expected_rows(ENGLISH + CHINESE)


def test_hub_dataset_is_loaded_with_config_and_split(monkeypatch):
    calls = []
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda name: ["en", "zh"])
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda name, config: ["test", "train", "validation"])
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *a, split: calls.append((*a, split)) or Dataset.from_list(create_records(CHINESE)),
    )
    assert load_data("someone/faq", config="zh").to_list() == create_expected_rows(CHINESE)
    load_data("someone/faq", split="dev")
    assert calls == [("someone/faq", "zh", "train"), ("someone/faq", None, "validation")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"query": "a", "pos": "b"}\n\n{"query": "a", \n', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", '{"query": "a", "pos": "b"}\n{"query": "a", "pos": {"x": 1}}\n', "line 2: Expected a text"),
        ("a.jsonl", '{"query": "a", "pos": "b"}\n{"query": "\\ud83d", "pos": "b"}\n', "line 2: .* unpaired surrogate"),
        ("a.csv", "question,answer\na,b\nc,d\ne,f,g\n", "line 4 has 3 cells"),
        ("a.csv", 'question,answer\na,b\n"c,d\ne,f\n', "line 3 is malformed"),
        ("a.csv", "", "no rows"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "question,answer\na,\n", "no usable rows.*1 with no positive"),
        ("a.xlsx", "not a workbook", "Cannot read the workbook"),
        ("a.parquet", "not parquet", "as Parquet"),
        ("a.csv.gz", "not gzip", "Cannot read"),
        ("a.txt", "a\n" + "b" * (limits.MAX_TEXT_CHARACTERS + 1), "line 2: .*limit is 1,000,000"),
        ("a.jsonl", json.dumps({"query": "a", "pos": ["b"] * (limits.MAX_ROW_TEXTS + 1)}), "limit of 10,000 texts"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_input_error_reports_cause_and_location(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ContrastiveError, match=message):
        load_data(tmp_path / name)


def test_missing_file_is_not_requested_from_hub():
    with pytest.raises(ContrastiveError, match=r"no file or directory at pairs\.csv"):
        load_data("pairs.csv")


def test_large_file_cache_is_invalidated_by_content_and_options(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loader, "_IN_MEMORY_BYTES", 0)
    (path := tmp_path / "a.csv").write_text("question,answer\na,b\nc,\n")
    first = load_data(path)
    caplog.clear()
    assert load_data(path).cache_files == first.cache_files != []
    assert "anchor = question" in caplog.text and "1 with no positive" in caplog.text
    assert load_data(path, anchor_column="answer", positive_column="question")["anchor"] == ["b"]
    path.write_text("question,answer\nx,b\nc,\n")
    assert load_data(path)["anchor"] == ["x"]


def test_skipped_rows_sheets_and_files_are_logged(tmp_path, caplog):
    (path := tmp_path / "sorted.csv").write_text(
        format_csv([*ENGLISH[:3], ("question", "answer"), ENGLISH[3]]), "utf-8"
    )
    assert load_data(path).to_list() == create_expected_rows(ENGLISH)
    load_data(write_workbook(tmp_path / "a.xlsx", faq=[("question", "answer"), *ENGLISH], more=CHINESE))
    assert "skipped the sheets more" in caplog.text
    for name in ("billing", "dev_tools", "testdata"):
        runs.write_jsonl(tmp_path / "topics" / f"{name}.jsonl", create_records(CHINESE))
    assert len(load_data(tmp_path / "topics")) == 6 and "not testdata.jsonl (test)" in caplog.text
    splits = ("train", "Train", "test", None)
    assert (
        len(load_data([{**row, "set": split} for row, split in zip(create_records(ENGLISH), splits, strict=True)])) == 2
    )
    assert "1 in no known split" in caplog.text


def test_text_file_with_scored_pairs_is_parsed_as_csv(tmp_path):
    (path := tmp_path / "a.txt").write_text("A cat sits.,A cat is sitting.,4.5\nA dog runs.,It rains.,0.2\n")
    assert load_data(path)["score"] == [4.5, 0.2]


def test_known_header_determines_delimiter(tmp_path):
    (path := tmp_path / "a.csv").write_text("question,answer\na|b|c|d,e|f|g\nh|i|j|k,l|m|n\n")
    assert load_data(path).to_list() == create_expected_rows([("a|b|c|d", "e|f|g"), ("h|i|j|k", "l|m|n")])


@pytest.mark.parametrize("kind", [dict, DatasetDict])
def test_trainer_excludes_suffixed_eval_splits_next_to_train(tmp_path, kind):
    splits = kind(
        {name: Dataset.from_list(create_records(ENGLISH)) for name in ("train", "validation_matched", "test_r1")}
    )
    assert list(runs.create_trainer(tmp_path, splits).training_data.datasets) == ["train"]

"""The `encoding` option, the notation of numbers, and quoting in TSV files."""

import csv

import pytest
import runs
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, load_data
from hf_contrastive.readers.numbers import infer_decimal_separator, parse_number

RUSSIAN = ("Как сменить пароль", "Откройте настройки и выберите новый пароль")


def write_russian_pairs(path, encoding, row_count=50):
    rows = "".join(f"{RUSSIAN[0]} {index},{RUSSIAN[1]}\n" for index in range(row_count))
    path.write_text(f"question,answer\n{rows}", encoding)
    return path


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-8", "utf-8-sig"])
def test_log_and_check_name_encodings_other_than_utf8(tmp_path, cli, caplog, encoding):
    path = write_russian_pairs(tmp_path / "faq.csv", encoding)
    load_data(path)
    for output in (caplog.text, cli("check", path)[1]):
        assert ("decoded as" in output) == (f"decoded as {encoding}" in output) == (encoding in ("cp1251", "utf-16"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\nř\n"),
        ("a.tsv", "text\tid\nř\t1\n"),
        ("a.txt", "ř\n"),
        ("a.json", '["ř"]'),
        ("a.jsonl", '{"text": "ř"}\n{"text": "ř"}\n'),
    ],
)
def test_encoding_option_overrides_detection(tmp_path, cli, name, content):
    (path := tmp_path / name).write_text(content, "cp852")
    assert load_data(path, encoding="cp852")[0] == {"anchor": "ř"}
    assert "anchor: ř" in cli("check", path, "--encoding", "cp852")[1]
    with pytest.raises(ContrastiveError, match="does not match `encoding='utf-8'`"):
        load_data(path, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["cp99999", "base64", 5])
def test_unknown_encoding_is_rejected(encoding):
    with pytest.raises(ContrastiveError, match="`encoding` must be a text encoding"):
        load_data([{"text": "a"}], encoding=encoding)


def test_shared_encoding_does_not_apply_to_unicode_files(tmp_path):
    write_russian_pairs(tmp_path / "old.csv", "koi8-r", 1)
    write_russian_pairs(tmp_path / "new.csv", "utf-8", 1)
    assert load_data(tmp_path, encoding="koi8-r")["positive"] == [[RUSSIAN[1]]] * 2


def test_config_and_encode_accept_encoding(tmp_path, cli, bert_directory):
    (path := tmp_path / "texts.txt").write_text("ba ř\ndo ga fa\n", "cp852")
    trainer = runs.create_trainer(tmp_path / "out", str(path), model=str(bert_directory), encoding="cp852")
    assert [dataset[0]["anchor"] for dataset in trainer.training_data.datasets.values()] == ["ba ř"]
    flags = ["--model", bert_directory, "--output", tmp_path / "texts.npy", "--encoding", "cp852"]
    exit_code, _, log = cli("encode", path, *flags)
    assert exit_code == 0 and "decoded as cp852" in log


def create_scored_pairs(scores, column="score"):
    return [{"query": "q", "positive": f"p{index}", column: score} for index, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("1,200", "950.5"), [1200, 950.5]),
        (("1,200", "0,95"), [1.2, 0.95]),
        (("1,200", "2,000,000"), [1200, 2e6]),
        (("1.200,5", "1\u202f200"), [1200.5, 1200]),
        (("1.200", "950"), [1.2, 950]),
    ],
)
def test_decimal_separator_is_inferred_from_the_column(cells, expected):
    assert load_data(create_scored_pairs(cells), label_meaning="grades")["score"] == expected
    teacher_scores = load_data(create_scored_pairs(cells, "pos_scores"))["positive_scores"]
    assert teacher_scores == [[score] for score in expected]


@pytest.mark.parametrize("cells", [("1,200", "950"), ("1.200", "0,5"), ("1,200", "0,5", "0.5")])
@pytest.mark.parametrize(("column", "meaning"), [("score", None), ("score", "grades"), ("pos_scores", None)])
def test_ambiguous_number_is_rejected(cells, column, meaning):
    with pytest.raises(ContrastiveError, match=r"1.200 is ambiguous\. Write it as 1\.2 or 1200"):
        load_data(create_scored_pairs(cells, column), label_meaning=meaning)


@given(st.lists(st.integers(-(10**8), 10**8), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]), st.integers(1, 2))
def test_formatted_numbers_round_trip(integers, separators, precision):
    numbers = [integer / 10**precision for integer in integers]
    cells = [f"{number:,.{precision}f}".translate(str.maketrans(",.", separators)) for number in numbers]
    assert [parse_number(cell, infer_decimal_separator(cells)) for cell in cells] == numbers


CELL = st.text('ab"\t\n', min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5))
def test_quoted_tsv_with_tabs_and_line_breaks_round_trips(tmp_path_factory, pairs):
    path = tmp_path_factory.mktemp("tsv") / "rows.tsv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("question", "answer"), *pairs])
    assert load_data(path).to_list() == [{"anchor": question, "positive": [answer]} for question, answer in pairs]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('a\t"Either:\n-\tb\n-\tc"\n', [["Either:\n-\tb\n-\tc"]]),
        ('"a\tb\nc\td"\n', [["b"], ['d"']]),
        ('"a\tb"\nc\td\n', [['b"'], ["d"]]),
    ],
)
def test_tsv_quoting_follows_the_column_count(tmp_path, rows, expected):
    (path := tmp_path / "rows.tsv").write_text(f"question\tanswer\n{rows}")
    assert load_data(path)["positive"] == expected


@pytest.mark.parametrize("rows", ['a\t"b\nc"\n"d" e\tf\n', 'a\t"b\nc\td"\na 5" disk\tf\n'])
def test_inconsistent_tsv_quoting_is_rejected(tmp_path, rows):
    (path := tmp_path / "rows.tsv").write_text(f"question\tanswer\n{rows}")
    with pytest.raises(ContrastiveError, match=r"ambiguous quoting: line 2 .* line 4"):
        load_data(path)


def test_legacy_encoding_is_detected_from_one_line_among_ascii(tmp_path):
    ascii_rows = "How do I reset it?,Open the settings page\n" * 5000
    (path := tmp_path / "a.csv").write_text(f"question,answer\n{ascii_rows}{','.join(RUSSIAN)}\n", "cp1251")
    assert load_data(path)[-1]["anchor"] == RUSSIAN[0]


def test_utf8_with_a_corrupt_byte_is_rejected(tmp_path):
    path = write_russian_pairs(tmp_path / "a.csv", "utf-8")
    path.write_bytes(path.read_bytes() + b"caf\xe9,x\n")
    with pytest.raises(ContrastiveError, match="mixes encodings"):
        load_data(path)


def test_ascii_is_not_decoded_as_an_escape_encoding(tmp_path):
    (path := tmp_path / "a.txt").write_text(text := "The directive ~{ab~} prints +AGEAYg- here")
    assert load_data(path)["anchor"] == [text]

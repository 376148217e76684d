"""Splits and topics in directories, and MTEB's retrieval layouts."""

from pathlib import Path

import datasets
import pytest
import runs
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import load_data
from hf_contrastive.loading.beir import BeirCorpus
from hf_contrastive.loading.corpus import Corpus
from hf_contrastive.readers.files import detect_format
from hf_contrastive.readers.splits import SplitSelector
from hf_contrastive.schema.canonical import get_metadata

TOPICS = ["billing", "blood_test_faq", "dev_tools", "valid_documents", "staff_training", "产品测试问题"]


def write_named_rows(directory, names):
    for name in names:
        runs.write_jsonl(directory / f"{name}.jsonl", [{"question": name, "answer": "p"}])
    return directory


@given(st.lists(st.sampled_from(TOPICS), min_size=1, unique=True), st.sampled_from([[], ["test.csv"], ["dev/a.csv"]]))
def test_topic_names_are_not_splits(topics, held_out):
    names = ["general.csv", *(f"{topic}.csv" for topic in topics)]
    assert SplitSelector().select_names(names + held_out, "faq") == (names, bool(held_out))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (TOPICS, "test"),
        (["faq_train"], "faq_test"),
        (["faq", "dev_tools"], "faq_test"),
        (["train"], "test_hard"),
        (["nli_train"], "sts_test"),
        (["train/dev_tools"], "test/staff_training"),
        (["data/train-00000-of-00002-ab12", "data/train-00001-of-00002-cd34"], "data/test-00000-of-00001-ef56"),
        (["问答训练集"], "问答测试集"),
    ],
)
def test_split_files_are_not_trained_on(tmp_path, caplog, train, test):
    write_named_rows(tmp_path, [*train, test])
    assert sorted(load_data(tmp_path)["anchor"]) == sorted(train)
    assert f"{test}.jsonl (test)" in caplog.text
    assert load_data(tmp_path, split="test")["anchor"] == [test]


def test_every_unread_file_is_named(tmp_path, caplog):
    unread = [f"test/part{index}.jsonl" for index in range(12)] + ["faq.docx", "_draft.csv", "README.txt", "empty.csv"]
    write_named_rows(tmp_path, ["faq", "test/part0"])
    for name in unread:
        (tmp_path / name).touch()
    assert load_data(tmp_path)["anchor"] == ["faq"]
    assert [name for name in unread if name not in caplog.text] == []


@pytest.mark.parametrize("name", ["a.tab", "a.ndjson", "a.ods", "a.txt"])
def test_detect_format_recognizes_tables(tmp_path, name):
    (path := tmp_path / name).write_text("question\tanswer\nq\tp\n")
    assert detect_format(path) != ".txt"


CORPUS = [{"_id": str(index), "title": "", "text": text} for index, text in enumerate(("kite", "drum", "tent"))]
QUERIES = [{"_id": "a", "text": "flies"}, {"_id": "b", "text": "sounds"}]
QRELS = {
    "train": [{"query-id": "a", "corpus-id": 0, "score": 1}],
    "test": [{"score": 1.0, "corpus-id": "1", "query-id": "b"}],
}


def assert_retrieval_dataset(source, **options):
    train, test = load_data(source, **options), load_data(source, split="test", **options)
    assert train.to_list() == [{"anchor": "flies", "positive": ["kite"]}]
    assert test.to_list() == [{"anchor": "sounds", "positive": ["drum"]}]
    assert list(BeirCorpus(Path(get_metadata(test).corpus))) == ["kite", "drum", "tent"]
    assert list(Corpus(train)) == ["tent"]


@pytest.mark.parametrize(
    ("corpus", "queries", "qrels"),
    [
        ("corpus.jsonl", "queries.jsonl", "qrels/{}.jsonl"),
        ("corpus.parquet", "queries.parquet", "qrels/{}/0000.parquet"),
        ("corpus/corpus-00000-of-00001.parquet", "queries/queries-00000-of-00001.parquet", "data/{}.parquet"),
        ("corpus/{}-00000-of-00001.parquet", "queries/{}-00000-of-00001.parquet", "qrels/{}-00000-of-00001.parquet"),
    ],
)
def test_mteb_directory_is_read(tmp_path, corpus, queries, qrels):
    for split, judgments in QRELS.items():
        for name, rows in ((corpus, CORPUS), (queries, QUERIES), (qrels, judgments)):
            (path := tmp_path / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
            dataset = Dataset.from_list(rows)
            (dataset.to_json if path.suffix == ".jsonl" else dataset.to_parquet)(path)
    assert_retrieval_dataset(tmp_path)


@pytest.mark.parametrize(
    ("prefix", "qrels", "config"), [("", "default", None), ("", "qrels", None), ("en-", "qrels", "en")]
)
def test_mteb_hub_configurations_are_joined(monkeypatch, prefix, qrels, config):
    parts = {"corpus": {"corpus": CORPUS}, "queries": {"queries": QUERIES}, qrels: QRELS}
    configs = {prefix + name: splits for name, splits in parts.items()}
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda name: list(configs))
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda name, config: list(configs[config]))
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: Dataset.from_list(configs[config][split]))
    assert_retrieval_dataset("someone/retrieval", config=config)

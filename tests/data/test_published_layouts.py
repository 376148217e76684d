"""Roles from the words of names and from content, nested formats, and FAQ sheets."""

import csv
import json
import re
import shlex

import pytest
import runs
from datasets import Dataset, IterableDataset
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, load_data
from hf_contrastive.loading.streams import Stream
from hf_contrastive.readers.sources import ReadOptions
from hf_contrastive.schema.canonical import get_metadata

ITEMS = ("kite", "drum", "tent", "boat")
QUESTIONS = [f"Where is the {item} stored?" for item in ITEMS]
ANSWERS = [f"The {item} is in the attic." for item in ITEMS]
NEGATIVES = [f"No {item} is sold on Sundays." for item in ITEMS]
PAIRS = [{"anchor": question, "positive": [answer]} for question, answer in zip(QUESTIONS, ANSWERS, strict=True)]
TRIPLETS = [pair | {"negative": [negative]} for pair, negative in zip(PAIRS, NEGATIVES, strict=True)]
TEXTS = list(zip(QUESTIONS, ANSWERS, NEGATIVES, strict=True))
LABELED = [row for query, answer, negative in TEXTS for row in ((query, answer, 1), (query, negative, 0))]


def write_csv(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def create_records(column_names, rows):
    return [dict(zip(column_names, row, strict=False)) for row in rows]


def load_texts(source, **options):
    dataset = load_data(source, **options)
    return dataset.select_columns([name for name in TRIPLETS[0] if name in dataset.column_names]).to_list()


def generate_names(*phrases):
    styles = [str, str.upper, lambda name: name.replace(" ", "_"), lambda name: name.title().replace(" ", "")]
    return st.builds(lambda phrase, style: style(phrase), st.sampled_from(phrases), st.sampled_from(styles))


@given(
    generate_names("customer question", "q text", "ask", "user input", "instruction", "客户问题"),
    generate_names("pos doc", "a text", "ground truth", "output", "chosen response", "agent reply", "回复内容"),
    generate_names("neg doc", "rejected response", "incorrect answers", "non relevant passage", "负样本文本"),
    st.permutations(range(6)),
)
def test_roles_are_inferred_from_the_words_of_names(anchor, positive, negative, order):
    column_names = [anchor, positive, negative, "answer_author", "question_type", "doc_id"]
    rows = [(*texts, "Some One", "general topic", 5) for texts in TEXTS]
    records = [{column_names[index]: row[index] for index in order} for row in rows]
    assert load_data(records).to_list() == TRIPLETS


@pytest.mark.parametrize(
    "header",
    [
        ("#1 String", "#2 String", "Quality"),
        ("title_left", "title_right", "is_paraphrase"),
        ("qtext", "atext", "answer_is_correct"),
        ("问题", "答案", "是否正确"),
    ],
)
def test_binary_column_that_names_a_match_is_the_label(tmp_path, header):
    assert load_texts(write_csv(tmp_path / "a.csv", [["Export"], header, *LABELED], ";")) == TRIPLETS


def test_binary_label_is_detected_in_sorted_file():
    rows = [(f"Question {index}?", "An answer.", index < 300) for index in range(301)]
    assert load_data(create_records(("question", "answer", "correct"), rows))[300]["negative"] == ["An answer."]


def test_unnumbered_label_takes_precedence():
    rows = [(*row, 1, 0) for row in LABELED]
    assert load_texts(create_records(("s1", "s2", "label", "label0", "label1"), rows)) == TRIPLETS


@pytest.mark.parametrize(("name", "value"), [("neg_ids", [7]), ("negative_feedback", "It is too slow.")])
def test_unread_negative_column_is_reported(caplog, name, value):
    assert load_data([{"question": "q", "answer": "p", name: value}]).column_names == ["anchor", "positive"]
    assert any(record.levelname == "WARNING" and name in record.message for record in caplog.records)


def test_roles_of_unknown_names_are_inferred_from_content(caplog):
    rows = [("storage", answer, question) for question, answer, _ in TEXTS]
    assert load_data(create_records(("Bereich", "Antwort", "Frage"), rows)).to_list() == PAIRS
    assert "Frage is read as the anchor" in caplog.text and "Antwort is read as the positive" in caplog.text


@given(st.lists(st.sampled_from(["index", "key", "tag", "query_id", "group"]), unique=True), st.integers(0, 2))
def test_headerless_table_ignores_ids_and_tags(tmp_path_factory, extra_columns, label_index):
    rows = []
    for index, (*cells, label) in enumerate(LABELED):
        cells.insert(label_index, label)
        extras = {"index": index, "key": f"doc-{index}", "tag": "storage", "query_id": index // 2}
        extras["group"] = 1 + index // 5
        rows.append([*(extras[name] for name in extra_columns), *cells])
    assert load_texts(write_csv(tmp_path_factory.mktemp("rows") / "a.tsv", rows, "\t")) == TRIPLETS


@pytest.mark.parametrize("scores", [(4.5, 0.2, 3, 1), (5, 0, 3, 1)])
def test_headerless_table_may_start_with_a_score(tmp_path, scores):
    path = write_csv(tmp_path / "a.tsv", zip(scores, QUESTIONS, ANSWERS, strict=True), "\t")
    assert load_data(path).to_list() == [pair | {"score": score} for pair, score in zip(PAIRS, scores, strict=True)]


@pytest.mark.parametrize(
    "rows",
    [
        [("area", "one side", "other side", "ok")]
        + [("storage", question.replace("?", "."), text, label) for question, text, label in LABELED],
        [(7 - index % 3, *row) for index, row in enumerate(LABELED)],
        [("question title", "question body", "answer", "context"), *((*texts, "A place.") for texts in TEXTS)],
        [("text", "area"), *((answer, "storage") for answer in ANSWERS)],
    ],
)
def test_suggested_options_resolve_the_error(tmp_path, cli, rows):
    exit_code, _, message = cli("check", path := write_csv(tmp_path / "a.csv", rows))
    assert exit_code
    flags = shlex.split(re.search(r"Pass (--.*?)\.(\s|$)", message)[1])
    exit_code, output, _ = cli("check", path, *flags)
    assert exit_code == 0 and "anchor: storage" not in output


@pytest.mark.parametrize("header", [[], [("query-id", "corpus-id", "score")]])
def test_table_of_ids_is_not_offered_as_texts(tmp_path, header):
    with pytest.raises(ContrastiveError, match="IDs") as error:
        load_data(write_csv(tmp_path / "a.tsv", [*header, ("q1", "d7", 1), ("q2", "d9", 1)], "\t"))
    assert "_column" not in str(error.value)


def create_conversation(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts, strict=False)]


SPAN = {"text": "The", "answer_start": 0}
RECORD_FORMATS = {
    "swift": lambda query, answer, negative: {
        "messages": create_conversation(query),
        "positive_messages": [create_conversation(answer)],
        "negative_messages": [create_conversation(negative)],
    },
    "chat": lambda query, answer, negative: {
        "messages": create_conversation(query, answer),
        "rejected_response": negative,
    },
    "medi": lambda *texts: {
        key: ["Encode this;", text] for key, text in zip(("query", "pos", "neg"), texts, strict=True)
    },
    "alpaca": lambda query, answer, _: {"instruction": query, "input": "", "output": answer, "text": query + answer},
    "ragas": lambda query, answer, _: {"user_input": query, "reference_contexts": [answer], "reference": "There."},
    "squad_rows": lambda query, answer, _: {
        "question": query,
        "context": answer,
        "answers": {"text": ["The"], "answer_start": [0]},
    },
    "squad_articles": lambda query, answer, _: {
        "title": "Storage",
        "paragraphs": [{"context": answer, "qas": [{"question": query, "answers": [SPAN]}]}],
    },
}


@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_nested_records_are_flattened_in_files_datasets_and_streams(tmp_path, name):
    records = [RECORD_FORMATS[name](*texts) for texts in TEXTS]
    expected = TRIPLETS if name in ("swift", "chat", "medi") else PAIRS
    assert load_texts(runs.write_jsonl(tmp_path / "a.jsonl", records)) == expected
    assert load_texts(Dataset.from_list(records)) == expected
    stream = Stream(IterableDataset.from_generator(lambda: iter(records)), ReadOptions())
    assert next(stream.read_tables(0, 4)).select(list(expected[0])).to_pylist() == expected


def create_squad_document():
    unanswerable = {"question": "Who built it?", "answers": [], "is_impossible": True}
    paragraphs = [{"context": answer, "qas": [{"question": query}, unanswerable]} for query, answer, _ in TEXTS]
    return {"version": "2", "data": [{"title": "Storage", "paragraphs": [{"context": "", "qas": []}, *paragraphs]}]}


@pytest.mark.parametrize(
    "document",
    [
        create_squad_document(),
        {"queries": dict(enumerate(QUESTIONS)), "corpus": dict(enumerate(ANSWERS))}
        | {"relevant_docs": {index: [index] for index in range(4)}},
        {"questions": create_records(("question", "answer"), TEXTS)},
        {"groups": [{"name": "Storage", "faqs": create_records(("q", "a"), TEXTS)}]},
    ],
)
def test_nested_json_document_is_flattened(tmp_path, document):
    (path := tmp_path / "a.json").write_text(json.dumps(document))
    assert load_data(path).to_list() == PAIRS


def test_query_instruction_becomes_the_prompt():
    assert load_data([RECORD_FORMATS["medi"](*TEXTS[0])])["prompt"] == ["Encode this; "]
    messages = [{"role": "system", "content": "Find:"}, *create_conversation("q", "p")]
    assert load_data([{"messages": messages}]).to_list() == [{"anchor": "q", "positive": ["p"], "prompt": "Find: "}]


def test_conversation_with_several_turns_is_rejected():
    with pytest.raises(ContrastiveError, match="row 1: A conversation has 3 turns"):
        load_data([{"messages": create_conversation("a", "b", "c")}])


def test_serialized_list_of_contexts_is_parsed(tmp_path):
    rows = [("question", "contexts", "ground_truth"), *((query, [answer], "There.") for query, answer, _ in TEXTS)]
    assert load_data(write_csv(tmp_path / "a.csv", rows)).to_list() == PAIRS


PHRASINGS = ["Where is the kite?", "how do I find the kite", "风筝在哪里"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (("Question", "Alternative question 1", "Alternative question 2", "Alt question 3"), [*PHRASINGS, ""]),
        (("Question 1", "Question 2", "Question 3"), PHRASINGS),
        (("标准问", "相似问1", "相似问2"), PHRASINGS),
        (("Question", "Variations"), [PHRASINGS[0], "- " + "\n\n- ".join(PHRASINGS)]),
        (("Question",), ["\n".join(PHRASINGS)]),
    ],
)
def test_further_phrasings_are_anchors_for_the_answer(tmp_path, header, cells):
    path = write_csv(tmp_path / "a.csv", [("Answer", *header), (ANSWERS[0], *cells), (ANSWERS[1], QUESTIONS[1])])
    assert load_data(path).to_list() == [*({**PAIRS[0], "anchor": text} for text in PHRASINGS), PAIRS[1]]


def test_anchor_column_selects_the_phrasings(caplog):
    records = create_records(("question", "similar question", "again", "answer"), [(*PHRASINGS, "p")])
    assert load_data(records, anchor_column="question,again")["anchor"] == PHRASINGS[::2]
    assert "Further phrasings are not read" in caplog.text


def test_phrasings_without_an_answer_are_positives():
    records = create_records(("标准问", "相似问1", "相似问2"), [PHRASINGS])
    assert load_data(records).to_list() == [{"anchor": PHRASINGS[0], "positive": PHRASINGS[1:]}]


def test_multi_line_question_and_product_variants_are_not_phrasings(tmp_path):
    question = "My kite is torn.\nCan it be repaired?"
    path = write_csv(tmp_path / "a.csv", [("question", "answer", "variant"), (question, "Yes.", "large red")])
    assert load_data(path)["anchor"] == [question]


@pytest.mark.parametrize(("match", "mismatch"), [(0, 1), (False, True), ("no", "yes")])
def test_suggestion_inverts_a_label_that_marks_negatives(match, mismatch):
    rows = [(query, text, match if label else mismatch) for query, text, label in LABELED]
    records = create_records(("question", "answer", "is_wrong"), rows)
    with pytest.raises(ContrastiveError) as error:
        load_data(records)
    assert load_texts(records, **dict(re.findall(r"`(\w+)='([^']*)'`", str(error.value))[:2])) == TRIPLETS


def test_role_words_in_data_and_metadata_are_not_roles(tmp_path):
    rows = [("how do i ask a question", "read the answer"), ("another thing entirely here", "and more of it too")]
    assert len(load_data(write_csv(tmp_path / "a.csv", rows))) == 2
    record = {"text": "q", "label": 1, "bad": None}
    assert load_data([record]).to_list() == [{"anchor": "q", "label": "1"}]
    assert load_data([{"question": "q", "answer": "p", "rejected_by": "Some One"}]).column_names == list(PAIRS[0])


@pytest.mark.parametrize(
    "record", [{"query": QUESTIONS[0], "pos": [11, 12], "neg": [13]}, {"query": "Q17", "document": "doc-11"}]
)
def test_ids_in_text_columns_are_rejected_unless_anchor_is_named(record):
    with pytest.raises(ContrastiveError, match=r"(?s)contain IDs.*anchor_column='query'"):
        load_data([record])
    assert load_data([record], anchor_column="query")[0]["anchor"] == record["query"]


@pytest.mark.parametrize("name", ["unrelated_doc", "nonrelevant", "dissimilar", "worst_answer", "无关文档", "反例"])
def test_negated_match_word_marks_negatives(name):
    assert load_texts(create_records(["query", "positive", name], TEXTS)) == TRIPLETS


@pytest.mark.parametrize("name", ["Other ways to ask", "Question variant A", "Rewording 1", "同义问1", "类似问题"])
def test_phrasing_column_is_read_as_further_anchors(name):
    records = [{"Question": QUESTIONS[0], name: "kite location", "Answer": ANSWERS[0]}]
    assert load_texts(records) == [PAIRS[0], PAIRS[0] | {"anchor": "kite location"}]


@pytest.mark.parametrize(("name", "text"), [("Utterance 1", "Where is my kite?"), ("Alt 1", "kite location")])
def test_unread_phrasing_column_is_named_in_a_warning(name, text):
    records = [{"Question": QUESTIONS[0], name: text, "Answer": ANSWERS[0]}]
    [warning] = get_metadata(load_data(records)).warnings
    assert f"Question,{name}" in warning
    assert list(load_data(records, anchor_column=f"Question,{name}")["anchor"]) == [QUESTIONS[0], text]


@pytest.mark.parametrize("name", ["ground_truth", "Correct answer"])
def test_reference_answer_takes_precedence_over_generated_answer(name):
    assert load_texts(create_records(["question", name, "answer"], TEXTS)) == PAIRS


def test_citation_does_not_take_precedence_over_answer():
    dataset = load_data(create_records(["Question", "Answer", "Reference"], TEXTS))
    assert dataset.to_list() == PAIRS
    assert "Reference" in get_metadata(dataset).warnings[0]


def test_unknown_relevance_column_is_rejected():
    rows = [(*texts[:2], index / 4) for index, texts in enumerate(TEXTS)]
    records = create_records(["query", "passage", "relevance_score"], rows)
    with pytest.raises(ContrastiveError, match="label_column='relevance_score'"):
        load_data(records)
    assert list(load_data(records, label_column="relevance_score")["score"]) == [0, 0.25, 0.5, 0.75]


def test_slug_before_question_and_answer_is_not_the_anchor(tmp_path):
    path = write_csv(tmp_path / "faq.csv", zip(ITEMS, QUESTIONS, ANSWERS, strict=True))
    with pytest.raises(ContrastiveError, match=r"anchor_column='2'.*positive_column='3'"):
        load_data(path)
    assert load_texts(path, anchor_column="2", positive_column="3") == PAIRS


def test_instruction_pairs_are_unpacked_under_any_recognized_name():
    rows = [[["Represent the text:", text] for text in texts] for texts in TEXTS]
    assert load_texts(create_records(["query", "positive", "hard_negative"], rows)) == TRIPLETS


def test_rejected_messages_are_negatives():
    def create_messages(query, reply):
        return [{"role": "user", "content": query}, {"role": "assistant", "content": reply}]

    rows = [(create_messages(query, answer), create_messages(query, negative)) for query, answer, negative in TEXTS]
    assert load_texts(create_records(["messages", "rejected_messages"], rows)) == TRIPLETS


def test_instruction_and_input_are_joined_in_any_letter_case():
    records = [{"Instruction": "Locate it.", "Input": QUESTIONS[0], "Output": ANSWERS[0]}]
    assert load_texts(records) == [PAIRS[0] | {"anchor": f"Locate it.\n{QUESTIONS[0]}"}]


@pytest.mark.parametrize(
    ("file_names", "row_count"), [(["faqtrain", "faqtest"], 1), (["latest", "contest", "restrain"], 3)]
)
def test_split_word_without_separator_needs_a_matching_train_file(tmp_path, file_names, row_count):
    for name, texts in zip(file_names, TEXTS, strict=False):
        write_csv(tmp_path / f"{name}.csv", [("question", "answer"), texts[:2]])
    actual = load_texts(tmp_path)
    assert len(actual) == row_count
    assert PAIRS[0] in actual


@pytest.mark.parametrize(
    ("file_names", "row_count"),
    [
        (["qrels/train_1", "qrels/train_2", "qrels/test"], 2),
        (["qrels/train-00000", "qrels/train-00001", "qrels/test-00000"], 2),
        (["qrels/0000", "qrels/0001"], 2),
        (["qrels.train", "qrels.test"], 1),
        (["qrels_train", "qrels_test"], 1),
        (["qrels", "qrels.test"], 1),
    ],
)
def test_all_training_shards_of_qrels_and_no_others_are_read(tmp_path, file_names, row_count):
    contents = {name: [{"query-id": index, "corpus-id": index, "score": 1}] for index, name in enumerate(file_names)}
    for name, texts in (("queries", QUESTIONS), ("corpus", ANSWERS)):
        contents[name] = create_records(["_id", "text"], enumerate(texts))
    for name, records in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert load_texts(tmp_path) == PAIRS[:row_count]

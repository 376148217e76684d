"""Column roles and label interpretation."""

from pathlib import Path

import pytest
import runs
from datasets import ClassLabel, Dataset
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, load_data
from hf_contrastive.errors import spell_options_as_flags
from hf_contrastive.readers import names, words

PAIR = {"anchor": "q", "positive": ["p"]}
TRIPLET = {**PAIR, "negative": ["n"]}
PASSAGE = {"title": "T", "text": "p", "docid": 3}


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"answer": "p", "id": 7, "category": "billing", "question": "q"}, PAIR),
        ({"标准问": "q", "回答": "p", "标签": "售后"}, PAIR),
        ({"query": "q", "text": "p"}, PAIR),
        ({"Q": "q", "A": "p"}, PAIR),
        ({"问题（必填）": "q", "答案（必填）": "p"}, PAIR),
        ({"anchor": "q", "positive": "p", "negative": "n"}, TRIPLET),
        ({"sent0": "q", "sent1": "p", "hard_neg": "n"}, TRIPLET),
        ({"prompt": "q", "chosen": "p", "rejected": "n"}, TRIPLET),
        (
            {"query": "q", "positive": "p", "negative_1": "n", "negative_2": None, "Negative 3": "m"},
            {**PAIR, "negative": ["n", "m"]},
        ),
        ({"id": 1, "text": "q"}, {"anchor": "q"}),
        ({"text": "q", "label": 3}, {"anchor": "q", "label": "3"}),
        ({"问题": "q", "意图": "退货"}, {"anchor": "q", "label": "退货"}),
        ({"sentence1": "q", "sentence2": "p", "score": 3.8}, {**PAIR, "score": 3.8}),
        (
            {
                "query": "q",
                "pos": ["p"],
                "neg": ["", "n"],
                "pos_scores": [9],
                "neg_scores": [1, 2],
                "prompt": "Find: ",
                "type": "x",
            },
            {**TRIPLET, "positive_scores": [9], "negative_scores": [2], "prompt": "Find: "},
        ),
        (
            {
                "query_id": 1,
                "query": "q",
                "answers": ["x"],
                "positive_passages": [PASSAGE],
                "negative_passages": [{"text": "n"}],
            },
            {**TRIPLET, "positive": ["T p"]},
        ),
        (
            {
                "question": "q",
                "answers": ["x"],
                "positive_ctxs": [PASSAGE],
                "negative_ctxs": [{"text": "n"}],
                "hard_negative_ctxs": [PASSAGE | {"text": "m"}],
            },
            {"anchor": "q", "positive": ["T p"], "negative": ["n", "T m"]},
        ),
    ],
    ids=lambda value: ",".join(value),
)
def test_layout_is_recognized_in_files_and_datasets(tmp_path, record, row):
    assert load_data(runs.write_jsonl(tmp_path / "a.jsonl", [record])).to_list() == [row]
    assert load_data(Dataset.from_list([record])).to_list() == [row]
    assert load_data([row]).to_list() == [row]


def generate_spellings(column_names):
    cases = st.sampled_from([str, str.upper, str.title, " {} ".format])
    return st.builds(lambda name, case: case(name), st.sampled_from(column_names), cases)


@given(
    generate_spellings(["anchor", "query", "question", "问题"]),
    generate_spellings(["positive", "answer", "passage", "答案"]),
    generate_spellings(["negative", "hard_negative", "负例"]),
    st.permutations(range(5)),
)
def test_roles_are_independent_of_order_case_and_extra_columns(anchor, positive, negative, order):
    cells = [(anchor, "q"), (positive, "p"), (negative, "n"), ("id", "7"), ("notes", "some long remark")]
    assert load_data([dict(cells[index] for index in order)]).to_list() == [TRIPLET]


@pytest.mark.parametrize(
    ("record", "message", "options", "row"),
    [
        (
            {"id": 1, "问题": "q", "处理办法": "p"},
            "columns id, 问题, 处理办法.*\n.*--positive_column '处理办法'",
            {"positive_column": "处理办法"},
            PAIR,
        ),
        ({"question": "q", "answer": "x", "context": "p"}, "answer and context", {"positive_column": "Context"}, PAIR),
        ({"left": "q", "right": "p"}, "--anchor_column", {"anchor_column": "left", "positive_column": "right"}, PAIR),
        ({"text": "q", "comment": "x"}, "--positive_column none", {"positive_column": "none"}, {"anchor": "q"}),
        ({"s1": "q", "s2": "p", "label": "maybe"}, "--label_meaning", {"label_column": "none"}, PAIR),
    ],
)
def test_ambiguous_role_error_names_the_resolving_option(tmp_path, record, message, options, row):
    with spell_options_as_flags({}), pytest.raises(ContrastiveError, match=message):
        load_data([record])
    assert load_data([record], **options).to_list() == [row]


def test_trainer_applies_column_options_and_logs_roles(tmp_path, caplog):
    rows = [{"right": "ba", "left": "do", "note": "x"}, {"right": "fa", "left": "ga", "note": "x"}]
    trainer = runs.create_trainer(tmp_path, rows, anchor_column="left", positive_column="right")
    assert trainer.training_data.tokenized.get_strings(trainer.training_data.tokenized.anchors) == ["do", "ga"]
    assert "anchor = left; positive = right; ignored: note" in caplog.text
    with pytest.raises(ContrastiveError, match="Did you mean left"):
        runs.create_trainer(tmp_path, rows, anchor_column="lef")
    with pytest.raises(ContrastiveError, match="already loaded"):
        runs.create_trainer(tmp_path, load_data([PAIR]), anchor_column="positive")


def test_class_column_next_to_positive_requires_label_column():
    record = {"question": "q", "answer": "p", "category": "billing"}
    assert load_data([record], label_column="category").to_list() == [{**PAIR, "label": "billing"}]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (
            "Why is it so?\tBecause.\nanswer\tquestion mark\n",
            [
                {"anchor": "Why is it so?", "positive": ["Because."]},
                {"anchor": "answer", "positive": ["question mark"]},
            ],
        ),
        (
            "".join(f"q{'x' * i}\tp\u4e00{i}\t{i}\n" for i in range(4)),
            [{"anchor": f"q{'x' * i}", "positive": [f"p\u4e00{i}"], "score": i} for i in range(4)],
        ),
        ("Who?\tMe.\tBlue.\n", [{"anchor": "Who?", "positive": ["Me."], "negative": ["Blue."]}]),
    ],
)
def test_headerless_file_keeps_first_row(tmp_path, content, rows):
    (path := tmp_path / "a.tsv").write_text(content, encoding="utf-8")
    assert load_data(path).to_list() == rows


def test_ambiguous_table_is_not_read_by_position(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "A title here.,Why is it so?,Because it is.,A remark.\nAnother.,And then?,No more.,None.\n"
    )
    with pytest.raises(ContrastiveError, match="no header"):
        load_data(path)
    assert load_data(path, anchor_column="2", positive_column="3")["anchor"] == ["Why is it so?", "And then?"]
    path.write_text("cat,kitten\ndog,puppy\n")
    with pytest.raises(ContrastiveError, match="`header=False`"):
        load_data(path)
    assert load_data(path, header=False)["anchor"] == ["cat", "dog"]


def test_list_literals_in_csv_are_parsed(tmp_path):
    rows = [{"anchor": "q", "positive": ["p", "it's", "Click 'a', 'b' \"c\""], "negative": []}, TRIPLET]
    Dataset.from_list(rows).to_csv(tmp_path / "arrays.csv")
    assert load_data(tmp_path / "arrays.csv").to_list() == rows


def create_labeled_pairs(*labels, name="label"):
    return [{"sentence1": "q", "sentence2": f"t{index}", name: label} for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("match_label", "mismatch_label"), [(1, 0), (1.0, 0.0), (True, False), ("Yes", "no"), (1, -1), ("相似", "不相似")]
)
def test_non_matching_pair_becomes_negative(match_label, mismatch_label):
    rows = [
        *create_labeled_pairs(*[mismatch_label, match_label] * 2),
        {"sentence1": "alone", "sentence2": "other", "label": mismatch_label},
    ]
    actual = [(row["anchor"], row["positive"], row["negative"]) for row in load_data(rows)]
    assert actual == [("q", ["t1"], ["t0"]), ("q", ["t3"], ["t2"]), ("alone", [], ["other"])]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), min_size=1).filter(lambda r: any(x for _, x in r)))
def test_each_labeled_pair_occurs_once_in_its_role(pairs):
    rows = load_data([{"s1": anchor, "s2": f"t{i}", "label": int(match)} for i, (anchor, match) in enumerate(pairs)])
    actual = [
        (r["anchor"], text, role == "positive") for r in rows for role in ("positive", "negative") for text in r[role]
    ]
    assert sorted(actual) == sorted((anchor, f"t{i}", match) for i, (anchor, match) in enumerate(pairs))


def test_inference_labels_become_triplets(caplog):
    triplet = [{"anchor": "q", "positive": ["t0"], "negative": ["t2"]}]
    class_names = ["entailment", "neutral", "contradiction"]
    integer_labeled = Dataset.from_list(create_labeled_pairs(0, 1, 2, -1))
    assert load_data(create_labeled_pairs(*class_names, "-")).to_list() == triplet
    assert "1 labeled neutral, 1 with no label" in caplog.text
    assert load_data(integer_labeled.cast_column("label", ClassLabel(names=class_names))).to_list() == triplet
    for rows in (integer_labeled, create_labeled_pairs(0, 1, 2)):
        with pytest.raises(ContrastiveError, match="`label_meaning`"):
            load_data(rows)
    assert (
        load_data(integer_labeled, label_meaning="0=entailment,1=neutral,2=contradiction,-1=skip").to_list() == triplet
    )


@pytest.mark.parametrize(
    ("labels", "options", "scores"),
    [
        ((1, 2, 3, 100), {}, [1, 2, 3, 100]),
        (("0,5", "80%"), {}, [0.5, 0.8]),
        ((0, 1, 2), {"label_meaning": "grades"}, [0, 1, 2]),
    ],
)
def test_graded_labels_become_scores(labels, options, scores):
    assert load_data(create_labeled_pairs(*labels), **options)["score"] == scores


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (create_labeled_pairs(0, 0), "labeled as a match"),
        (create_labeled_pairs(1, 2), "values 1, 2"),
        (create_labeled_pairs(0.5, 1.5, "high"), "row 3: The label high is not a number"),
        (create_labeled_pairs(0, 1, 1, name="flag"), "`label_column='flag'`"),
    ],
)
def test_ambiguous_labels_are_rejected(rows, message):
    with pytest.raises(ContrastiveError, match=message):
        load_data(rows)


def test_beir_directory_yields_one_row_per_relevant_judgment(tmp_path, caplog):
    train = [("q1", "a", 1), ("q1", "b", 2), ("q1", "c", 0), ("q1", "gone", 1)]
    directory = runs.write_beir(tmp_path, {}, {"q1": "one", "q2": "two"}, train=train, test=[("q2", "c", 1)])
    runs.write_jsonl(tmp_path / "corpus.jsonl", [{"_id": key, "title": key.upper(), "text": key} for key in "abc"])
    assert load_data(directory).to_list() == [
        {"anchor": "one", "positive": ["A a"], "negative": ["C c"], "positive_scores": [1]},
        {"anchor": "one", "positive": ["B b"], "negative": [], "positive_scores": [2]},
    ]
    assert "1 whose query or passage is missing" in caplog.text
    assert load_data(directory, split="test").to_list() == [{"anchor": "two", "positive": ["C c"]}]


@pytest.mark.parametrize("name", ["ok", "is_valid", "duplicate", "not_relevant", "是否有用"])
def test_unknown_binary_column_is_rejected(name):
    rows = [{"question": "q", "answer": text, name: label, "id": label} for text, label in (("p", 1), ("n", 0))]
    with pytest.raises(ContrastiveError, match=f"`label_column='{name}'`"):
        load_data(rows)
    assert load_data(rows, label_column=name)["negative"] == [["n"]]
    assert len(load_data([{"published" if key == name else key: v for key, v in row.items()} for row in rows])) == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "q", "answer": "p", "relevance": "high"}, "meaning is unknown"),
        ({"question": "q", "answer": "p", "positive": 33, "negative": 11}, "`positive_column='answer'`"),
        ({"query": "q", "passages": [{"text": "n", "is_selected": 0}]}, "labeled as not matching"),
        ({"query": "q", "passages": ["p", "n"], "scores": [1, 0]}, "scores may be a pair label"),
        ({"sentence2": "p", "score": 3.5}, "none is recognized as the anchor"),
    ],
)
def test_possible_non_positive_is_rejected(record, message):
    with pytest.raises(ContrastiveError, match=message):
        load_data([record])


def test_shared_column_option_must_apply_to_at_least_one_dataset(tmp_path):
    sources = {"judged": create_labeled_pairs(1, 0, name="ok"), "listed": [{"query": "q", "pos": "p", "wrong": "n"}]}
    options = {"label_column": "ok", "negative_column": "wrong"}
    trainer = runs.create_trainer(tmp_path, sources, trainer_kwargs={"eval_dataset": sources["judged"]}, **options)
    assert [data["negative"] for data in trainer.training_data.datasets.values()] == [[["t1"]], [["n"]]]
    assert trainer.evaluators[""].task.main_metric == "average_precision"
    with pytest.raises(ContrastiveError, match="applies to none"):
        runs.create_trainer(tmp_path, sources, label_column="ok", negative_column="wrongg")


def test_documented_column_names_match_source():
    page = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    lines = page.partition("### Column names")[2].partition("\n#")[0].splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")][1:]
    documented = {role: cell.split(", ") for role, cell in rows}

    pairs = [tuple(map(names.normalize_name, pair.split(" / "))) for pair in documented.pop("Sentence pair")]
    assert tuple(pairs) == names.SENTENCE_PAIRS
    expected = {"Negative": names.NEGATIVE, "Pair label": names.PAIR_LABEL[0], "Split": names.SPLIT}
    for role, tiers in {
        "Anchor": (*names.ANCHOR, names.TEXT),
        "Positive": names.POSITIVE,
        "Class": names.CLASS,
    }.items():
        expected |= {f"{role}, tier {number}": tier for number, tier in enumerate(tiers, 1)}
    expected |= {f"`{role}`": role_names for role, role_names in names.AUXILIARY.items()}
    expected |= {f"Words: {kind}": set(text.split()) for kind, text in words.VOCABULARY.items()}
    assert {role: set(map(names.normalize_name, cells)) for role, cells in documented.items()} == expected

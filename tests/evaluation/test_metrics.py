"""The metrics, compared with pytrec_eval, SciPy and scikit-learn."""

import numpy as np
import pytest
import pytrec_eval
import runs
import tiny
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn

from hf_contrastive import Embedder, load_data
from hf_contrastive.data.tokenized_dataset import PromptedDataset
from hf_contrastive.evaluation import search
from hf_contrastive.evaluation.evaluator import Evaluator
from hf_contrastive.evaluation.metrics import BinaryMatch, Correlation

QUANTIZED_SCORES = st.integers(-4, 4).map(lambda value: value / 4)


@given(st.lists(st.tuples(QUANTIZED_SCORES, st.integers(0, 5)), min_size=3))
def test_correlation_matches_scipy(pairs):
    scores, labels = map(list, zip(*pairs, strict=True))
    assume(len(set(scores)) > 1 and len(set(labels)) > 1)
    expected = {"spearman": stats.spearmanr(scores, labels)[0], "pearson": stats.pearsonr(scores, labels)[0]}
    assert Correlation().compute(predictions=scores, references=labels) == pytest.approx(expected, abs=1e-6)


@given(
    st.lists(st.tuples(QUANTIZED_SCORES, st.integers(0, 1)), min_size=2).filter(lambda pairs: any(p[1] for p in pairs))
)
def test_binary_match_matches_scikit_learn(pairs):
    scores, labels = map(np.array, zip(*pairs, strict=True))
    actual = BinaryMatch().compute(predictions=scores.tolist(), references=labels.tolist())
    assert actual["average_precision"] == pytest.approx(sklearn.average_precision_score(labels, scores), abs=1e-6)
    for name, score in (("accuracy", sklearn.accuracy_score), ("f1", sklearn.f1_score)):
        assert actual[name] == pytest.approx(
            max(score(labels, scores >= threshold) for threshold in {*scores, 2}), abs=1e-6
        )
        assert actual[name] == pytest.approx(score(labels, scores >= actual[f"{name}_threshold"]), abs=1e-6)


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 12))
def test_search_top_k_matches_brute_force_with_ties(seed, corpus_size, k):
    torch.manual_seed(seed)
    queries, corpus = torch.randint(3, (7, 3)).float(), torch.randint(3, (corpus_size, 3)).float()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_QUERY_BLOCK_SIZE", 3)
        patch.setattr(search, "_CORPUS_BLOCK_SIZE", 9)
        scores, indices = search.search_top_k(queries, corpus, k)
    expected = [
        sorted(zip(row.tolist(), range(corpus_size), strict=True), reverse=True)[:k] for row in queries @ corpus.T
    ]
    assert [list(zip(s.tolist(), p.tolist(), strict=True)) for s, p in zip(scores, indices, strict=True)] == expected


TREC_NAMES = {
    "ndcg@10": "ndcg_cut_10",
    "map@100": "map_cut_100",
    **{f"recall@{k}": f"recall_{k}" for k in (1, 5, 10, 100)},
}


def compute_trec_metrics(qrels, run):
    names = {"ndcg_cut.10", "map_cut.100", "recall.1,5,10,100", "recip_rank"}
    results = pytrec_eval.RelevanceEvaluator(qrels, names).evaluate(run).values()
    means = {name: np.mean([result[trec_name] for result in results]) for name, trec_name in TREC_NAMES.items()}
    return means | {"mrr@10": np.mean([r["recip_rank"] * (r["recip_rank"] >= 0.1) for r in results])}


def create_evaluator(data, tokenizer):
    return Evaluator(PromptedDataset(data), Embedder(tiny.create_model(num_hidden_layers=1), tokenizer))


@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from([8, 150]))
def test_retrieval_task_matches_pytrec_eval(tmp_path_factory, tokenizer, seed, corpus_size):
    """Covers ties, graded relevance, queries with several or no relevant passages, and unjudged queries."""
    rng = np.random.default_rng(seed)
    passages, queries = {f"d{i}": f"d{i}" for i in range(corpus_size)}, {f"q{i}": f"q{i}" for i in range(12)}
    qrels = {
        f"q{i}": {f"d{d}": int(rng.integers(4)) for d in rng.choice(corpus_size, rng.integers(1, 15))}
        for i in range(10)
    }
    qrels |= {"q0": {"d0": 0}, "q1": {"d1": 2}}
    test_qrels = [(query, passage, grade) for query in qrels for passage, grade in qrels[query].items()]
    directory = runs.write_beir(tmp_path_factory.mktemp("beir"), passages, queries, test=test_qrels)
    evaluator = create_evaluator(load_data(directory, split="test"), tokenizer)

    texts = evaluator.tokenized.get_strings(np.arange(len(evaluator.tokenized.canonical_ids)))
    embeddings = torch.tensor(rng.integers(-2, 3, (len(texts), 3))).float()
    # trec_eval breaks ties by descending document ID, so use the zero-padded text ID as the document ID.
    document_ids = {text: f"{index:04}" for index, text in enumerate(texts)}
    scores = (embeddings @ embeddings.T).tolist()
    run = {q: {document_ids[d]: scores[texts.index(q)][texts.index(d)] for d in passages} for q in qrels}
    expected = compute_trec_metrics(
        {q: {document_ids[d]: grade for d, grade in grades.items()} for q, grades in qrels.items()}, run
    )
    actual = evaluator.task.evaluate(embeddings).metrics
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_evaluator_on_triplets_matches_reference_metrics(tokenizer):
    rows = tiny.create_triplets(30)
    evaluator = create_evaluator(load_data(rows), tokenizer)
    anchors, positives, negatives = (evaluator.embedder.encode([row[name] for row in rows]) for name in rows[0])
    scores = anchors @ np.concatenate([positives, negatives]).T
    run = {str(q): {str(d): float(score) for d, score in enumerate(row)} for q, row in enumerate(scores)}
    expected = compute_trec_metrics({str(q): {str(q): 1} for q in range(30)}, run)
    expected["accuracy"] = (scores.diagonal() > scores.diagonal(30)).mean()
    expected["alignment"] = ((anchors - positives) ** 2).sum(1).mean()
    actual = evaluator.evaluate().metrics
    distances = torch.pdist(torch.tensor(np.concatenate([anchors, positives, negatives])))
    assert actual.pop("uniformity") == pytest.approx(distances.pow(2).mul(-2).exp().mean().log().item(), abs=0.01)
    assert actual == pytest.approx(expected, abs=1e-6)


def test_retrieval_task_ranks_same_class_texts_and_excludes_query(tokenizer):
    texts = [row["anchor"] for row in tiny.create_triplets(21)]
    labels = [index % 4 for index in range(20)] + [9]
    evaluator = create_evaluator(
        load_data([{"text": t, "label": c} for t, c in zip(texts, labels, strict=True)]), tokenizer
    )
    scores = (embeddings := evaluator.embedder.encode(texts)) @ embeddings.T
    run = {str(q): {str(d): float(scores[q, d]) for d in range(21) if d != q} for q in range(20)}
    expected = compute_trec_metrics({q: {d: int(labels[int(d)] == labels[int(q)]) for d in run[q]} for q in run}, run)
    actual = evaluator.evaluate().metrics
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("label_count", "metric", "reference"),
    [(5, "spearman", lambda t, s: stats.spearmanr(t, s)[0]), (2, "average_precision", sklearn.average_precision_score)],
)
def test_pair_task_matches_reference_metric(tokenizer, label_count, metric, reference):
    rows = [
        {"s1": tiny.WORDS[i % 7], "s2": r["positive"], "label": i % label_count}
        for i, r in enumerate(tiny.create_triplets(30))
    ]
    evaluator = create_evaluator(load_data(rows), tokenizer)
    left, right = (evaluator.embedder.encode([row[column] for row in rows]) for column in ("s1", "s2"))
    expected = reference([row["label"] for row in rows], (left * right).sum(1))
    assert evaluator.evaluate().metrics[metric] == pytest.approx(expected, abs=1e-6)


def test_retrieval_task_gives_chance_recall_for_identical_embeddings(tokenizer):
    rows = [{"question": tiny.WORDS[index], "answer": chr(0x6C00 + index)} for index in range(40)]
    assert create_evaluator(load_data(rows), tokenizer).evaluate().metrics["recall@1"] <= 2 / 40

import inspect
import random

import pytest
import tiny
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import ContrastiveConfig, ContrastiveError, hold_out, load_data
from hf_contrastive.loading.holdout import exclude_anchors

PAIRS = [(f"question {index} 如何退货", f"answer {index}") for index in range(120)]
VARIANTS = [str.upper, lambda text: f"{text}?", lambda text: f"「{text}？」", lambda text: text.replace(" ", " - ")]


def create_dataset(pairs):
    return load_data([{"anchor": anchor, "positive": positive} for anchor, positive in pairs])


def get_pair_ids(dataset):
    return {"".join(filter(str.isdigit, anchor)) for anchor in dataset["anchor"]}


@given(st.integers(0, 99), st.floats(0.05, 0.5))
def test_repeated_and_reversed_pairs_stay_in_one_split(seed, fraction):
    rng = random.Random(seed)
    repeats = [(rng.choice(VARIANTS)(anchor), positive) for anchor, positive in rng.sample(PAIRS, 60)]
    repeats += [(rng.choice(VARIANTS)(positive), anchor) for anchor, positive in rng.sample(PAIRS, 60)]
    rows = PAIRS + repeats
    train, dev = hold_out(create_dataset(rows), fraction, seed=seed)
    assert len(train) + len(dev) == len(rows) and not get_pair_ids(train) & get_pair_ids(dev)
    assert abs(len(dev) / len(rows) - fraction) < 0.1
    rng.shuffle(rows)
    assert sorted(hold_out(create_dataset(rows), fraction, seed=seed)[1]["anchor"]) == sorted(dev["anchor"])


@pytest.mark.parametrize("get_label", [lambda index: index % 2, lambda index: index / 7], ids=["binary", "scored"])
def test_reversed_labeled_pairs_stay_in_one_split(get_label):
    rows = [
        {"sentence1": first, "sentence2": second, "label": get_label(index)}
        for index, pair in enumerate(PAIRS)
        for first, second in (pair, pair[::-1])
    ]
    train, dev = hold_out(load_data(rows), 0.3)
    assert len(dev) > 60 and not get_pair_ids(train) & get_pair_ids(dev)


def test_split_without_repeats_is_that_of_released_versions():
    order = sorted(PAIRS, key=lambda pair: xxhash.xxh3_64_intdigest(pair[0].replace(" ", "").encode(), 42))
    assert set(hold_out(create_dataset(PAIRS))[1]["anchor"]) == {anchor for anchor, _ in order[:12]}


def test_default_seed_is_that_of_the_command():
    assert inspect.signature(hold_out).parameters["seed"].default == ContrastiveConfig.seed


def test_group_larger_than_dev_set_is_trained_on():
    chain = [(f"link {index}", f"link {index + 1}") for index in range(80)]
    chain += [pair[::-1] for pair in chain]
    for seed in range(20):
        dev = hold_out(create_dataset(PAIRS + chain), seed=seed)[1]
        assert [anchor.split()[0] for anchor in dev["anchor"]] == ["question"] * 20
    with pytest.raises(ContrastiveError, match="reversed pairs link the anchors"):
        hold_out(create_dataset(chain))


def test_excluded_anchors_ignore_punctuation():
    dev = create_dataset((f"{anchor}?", tiny.WORDS[0]) for anchor, _ in PAIRS[:20])
    assert list(exclude_anchors(create_dataset(PAIRS), dev)["anchor"]) == [anchor for anchor, _ in PAIRS[20:]]

"""Selection of a split, and recognition of splits in the names of files, directories and sheets."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ContrastiveError
from ..log import logger
from .names import infer_split

_WORD = re.compile(r"(?:训练|验证|测试)集?|开发集|数据集?|[A-Z]?[a-z]+|[A-Z]+|[^\W\d_]")
# Shard numbers and hashes, versions, extensions, and words that say nothing about a topic.
_SHARD = re.compile(
    r"-\d+-of-\d+(-[0-9a-f]+)?|(\.(?:csv|tsv|tab|txt|data|jsonl?|ndjson|parquet|xls[xm]?|ods|gz))+$", re.I
)
_GENERIC_WORDS = frozenset(
    ["data", "set", "dataset", "split", "part", "shard", "v", "all", "full", "final", "pairs", "数据", "数据集"]
)


class MissingSplitError(ContrastiveError):
    """The source does not have the requested split."""


@dataclass(frozen=True)
class SplitSelector:
    """The splits to read, in order of preference, and whether a source without splits is accepted."""

    candidates: tuple[str, ...] = ("train",)
    allow_unsplit: bool = True

    @classmethod
    def from_name(cls, split: str | None, default: tuple[str, ...] = ("train",)) -> SplitSelector:
        """Require `split` if it is given, and otherwise prefer the splits in `default`."""
        return cls((split,), allow_unsplit=False) if split else cls(default)

    def select_split(self, split_names: Iterable[str], source: object) -> str | None:
        """Return the name of the split to read, or None for a source without splits."""
        available = sorted(set(split_names))
        if not available and self.allow_unsplit:
            return None
        for candidate in self.candidates:
            aliases = [name for name in available if infer_split(name) == normalize_split(candidate)]
            if candidate in available or aliases:
                return candidate if candidate in available else aliases[0]
        hint = f"Select one of {', '.join(available)}." if available else "It has no splits, so do not select one."
        raise MissingSplitError(f"{source} has no {self.candidates[0]} split. {hint}")

    def select_names(self, names: Collection[str], source: object) -> tuple[list[str], bool]:
        """Return the paths, sheets or keys of the requested split and True, or all and False if none has a split."""
        splits = _assign_splits(names)
        selected, is_split = list(names), any(splits.values())
        if is_split:
            default = None if "train" in splits.values() else "train"
            split = self.select_split(filter(None, (splits[name] or default for name in names)), source)
            selected = [name for name in names if (splits[name] or default) == split]
            skipped = [name for name in names if (splits[name] or default) != split]
            if skipped:
                # Names that differ in more than the split, such as driving_test and staff_training, may be topics.
                subjects = {item.before + item.after for item in map(_parse_name, names)}
                log = logger.info if all(splits.values()) and len(subjects) == 1 else logger.warning
                listing = ", ".join(f"{name} ({splits[name] or default or 'no split'})" for name in skipped)
                log(f"{source}: reading the {split} split, and not {listing}.")
        topics = [name for name in selected if not splits[name] and infer_split(name) in ("dev", "test")]
        if topics and self.candidates == ("train",):
            fix = "To hold one out, put it in a directory named dev or test, or give it that name."
            logger.warning(f"{source}: reading {', '.join(topics)} as training data, not as a split. {fix}")
        return selected, is_split


def normalize_split(name: str) -> str:
    """Resolve an alias: `validation` is an alias of `dev`, but `test_hard` is not an alias of `test`."""
    return (infer_split(name) or name) if name.isalpha() else name


class _ParsedName(NamedTuple):
    split: str | None
    before: tuple[str, ...]  # The words before the word that denotes the split.
    after: tuple[str, ...]
    is_certain: bool  # Whether a file or directory name consists of that word alone.


def _parse_name(name: str) -> _ParsedName:
    components = [map(str.casefold, _WORD.findall(part)) for part in _SHARD.sub("", name).split("/")]
    parts = [[word for word in component if word not in _GENERIC_WORDS] for component in components]
    words = [(word, len(part) == 1) for part in parts for word in part]
    matches = [(is_only_word, index) for index, (word, is_only_word) in enumerate(words) if infer_split(word)]
    texts = tuple(word for word, _ in words)
    if not matches:
        return _ParsedName(None, texts, (), False)
    is_only_word, index = max(matches)
    return _ParsedName(infer_split(texts[index]), texts[:index], texts[index + 1 :], is_only_word)


def _separate_split_words(names: Collection[str]) -> dict[str, str]:
    """Map `faqtest.csv` to `faq_test.csv` if `faqtrain.csv` is also in `names`, and any other name to itself."""
    matches = {name: re.fullmatch(r"(.*[a-z])(train|dev|val|valid|test)((?:[\W_].*)?)", name) for name in names}
    stems = {match[1] for match in matches.values() if match and match[2] == "train"}
    stems &= {match[1] for match in matches.values() if match and match[2] != "train"}
    return {name: match.expand(r"\1_\2\3") if match and match[1] in stems else name for name, match in matches.items()}


def _assign_splits(names: Collection[str]) -> dict[str, str | None]:
    """Return the split of each name. A word such as `test` may be part of a topic, so other names must confirm it."""
    parsed = {name: _parse_name(separated) for name, separated in _separate_split_words(names).items()}
    siblings = defaultdict(set)
    for item in parsed.values():
        siblings[item.before + item.after].add(item.split)
    # test.csv; and faq_test.csv beside faq_train.csv or faq.csv.
    certain = {item for item in parsed.values() if item.is_certain or len(siblings[item.before + item.after]) > 1}
    prefixes = {(item.before, item.split) for item in certain if not item.after}
    has_only_splits = all(item.split for item in parsed.values()) and (
        not any(item.after for item in parsed.values()) or any(re.search("(?i)train(?!ing)", name) for name in names)
    )

    def is_confirmed(item: _ParsedName) -> bool:
        # test_hard.csv beside test.csv or train.csv; and snli_test.csv beside train.csv.
        has_prefix = bool({(item.before, item.split), (item.before, "train"), ((), "train")} & prefixes)
        return has_only_splits or item in certain or has_prefix

    return {name: item.split if is_confirmed(item) else None for name, item in parsed.items()}

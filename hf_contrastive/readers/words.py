"""What a column name means, judged by its words. The last word is the noun: `answer_author` is not an answer."""

import re
import unicodedata
from enum import StrEnum, auto
from functools import lru_cache
from itertools import takewhile

from .names import is_known


class NameRole(StrEnum):
    """The role that a name suggests."""

    QUERY = auto()
    INPUT = auto()  # An anchor, unless there is a query.
    PHRASING = auto()  # Another phrasing of the anchor.
    POSITIVE = auto()
    CONTEXTS = auto()  # Several passages, or a passage that is marked as the reference.
    REFERENCE = auto()  # An answer that is marked as the reference.
    ANSWER = auto()
    NEGATIVE = auto()


VOCABULARY = {
    "query": "q query question ask inquiry enquiry anchor 问题 問題 问 問 提问 问句 查询",
    "input": "input instruction prompt 指令 输入",
    "passage": "passage doc document context ctx paragraph chunk evidence 文档 段落 上下文",
    "answer": "a answer ans response reply completion output solution 答案 答 回答 回复 回覆 答复 解答 输出",
    "text": "text txt string str body content sentence sent message example sample list 文本 内容 內容 句子 样本 例",
    "positive": "pos positive 正",
    "reference": "reference truth gold golden relevant chosen correct accepted best good expected preferred "
    "正确 参考 标准",
    "negative": "neg negative rejected wrong incorrect irrelevant bad worst false distractor 负 負 错误 无关 反例",
    "phrasing": "alternative alternate alt similar other additional variant variation paraphrase phrasing "
    "rephrased wording rewording synonym 相似 类似 同义 扩展 擴展 问法",
    "attribute": "id idx index number count score rank label type title name url source reason note comment remark "
    "feedback retrieved candidate option choice 编号 分数 类型 标题 备注",
}
_KINDS = {word: kind for kind, words in VOCABULARY.items() for word in words.split()}
_PREPOSITIONS = {"to", "of", "for", "by", "from", "in"}
_NEGATIONS = {"not", "non", "no", "不", "非"}
_NEGATION_PREFIX = re.compile("^(non|not|un|dis)")
_RELEVANCE_WORDS = {"relevance", "relevancy", "similarity", "sim", "relatedness"}
_ORDINALS = {"a": 1, "b": 2, "c": 3, "first": 1, "second": 2, "third": 3, "left": 1, "right": 2, "one": 1, "two": 2}
_MATCH_WORDS = frozenset(
    [
        "match",
        "matching",
        "matched",
        "relevant",
        "related",
        "correct",
        "selected",
        "positive",
        "label",
        "匹配",
        "相关",
        "正确",
    ]
)
# Next to a question and its answer, these may describe the row instead of the pair.
_SIMILARITY_WORDS = frozenset(
    [
        "duplicate",
        "similar",
        "same",
        "paraphrase",
        "equivalent",
        "quality",
        "similarity",
        "sim",
        "relatedness",
        "score",
        "相似",
        "重复",
    ]
)
_LABEL_MODIFIERS = frozenset(["is", "are", "human", "pair", "semantic", "mean", "avg", "average", "binary", "是否"])
_WORDS = _KINDS.keys() | _MATCH_WORDS | _SIMILARITY_WORDS | _LABEL_MODIFIERS
_HAN_WORDS = sorted((word for word in _WORDS if not word.isascii()), key=len, reverse=True)
_WORD = re.compile("|".join(["IDs", r"[A-Z]+(?![a-zß-ÿ])|[A-Z]?[a-zß-ÿ]+|\d+", *_HAN_WORDS, r"[^\W_]"]))
_MAX_NAME_LENGTH = 60


def _to_singular(word: str) -> str:
    candidates = (word, word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ies") + "y")
    return next((candidate for candidate in candidates if candidate in _WORDS and len(candidate) > 1), word)


@lru_cache(maxsize=4096)
def _split_words(name: str) -> tuple[str, ...]:
    """Return the lowercase words of `name`, splitting compounds of two known words such as `qtext`."""
    name = re.sub(r"(?<=.)\([^()]*\)\s*$", "", unicodedata.normalize("NFKC", name))
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        parts = ((word[:index], word[index:]) for index in range(1, len(word) - 1))
        compounds = (pair for pair in parts if pair[0] in _WORDS and _to_singular(pair[1]) in _WORDS)
        words += [word] if _to_singular(word) in _WORDS else next(compounds, [word])
    return tuple(words)


def _get_words(name: str) -> list[str]:
    """Return the words of `name` in the singular, without numbers."""
    return [_to_singular(word) for word in _split_words(name[:_MAX_NAME_LENGTH]) if not word.isdigit()]


def is_plural(name: str) -> bool:
    return any(word != _to_singular(word) for word in _split_words(name))


def is_attribute(name: str) -> bool:
    """Return whether `name` denotes a property of a text, such as its ID, score or title."""
    return any(_KINDS.get(word) == "attribute" for word in _get_words(name))


def has_negative_marker(name: str) -> bool:
    kinds = set(map(_get_kind, words := _get_words(name)))
    is_negated = bool(_NEGATIONS & set(words) and kinds & {"reference", "positive", "phrasing"})
    return is_negated or "negative" in kinds


def _get_kind(word: str) -> str | None:
    """Return the vocabulary entry of `word`. A negated match, such as `unrelated`, marks negatives."""
    stem = _NEGATION_PREFIX.sub("", word)
    if stem != word and stem in _MATCH_WORDS | {"similar", "preferred"}:
        return "negative"
    return _KINDS.get(word)


def has_relevance_word(name: str) -> bool:
    return not _RELEVANCE_WORDS.isdisjoint(_get_words(name))


def is_reference_answer(name: str) -> bool:
    """Return whether `name` denotes the correct answer. `Reference` alone may also be a citation."""
    words = _get_words(name)
    return infer_role(name) is NameRole.REFERENCE and ("truth" in words or "answer" in map(_KINDS.get, words))


@lru_cache(maxsize=4096)
def infer_role(name: str) -> NameRole | None:
    words = list(takewhile(lambda word: word not in _PREPOSITIONS, _get_words(name)))
    if not words or len(name) > _MAX_NAME_LENGTH or is_attribute(name):
        return None
    # A single letter abbreviates a noun in `a_text`, but is an ordinal in `model_a`.
    kinds = [None if index and word in ("a", "q") else _get_kind(word) for index, word in enumerate(words)]
    noun = next((kind for kind in reversed(kinds) if kind != "text"), "text")
    if has_negative_marker(name):
        if kinds == ["negative"] and len(_get_words(name)) > 1:  # As in `rejected_by`.
            return None
        return NameRole.NEGATIVE if noun or "negatives" in _split_words(name) else None
    if noun and "positive" in kinds:
        return NameRole.POSITIVE
    # The noun may also precede an ordinal (`Question variant A`) or follow a preposition (`Other ways to ask`).
    has_query = "query" in map(_KINDS.get, _get_words(name)[len(words) :]) or ("query" in kinds and len(words[-1]) == 1)
    if (has_query or noun in ("query", "phrasing")) and "phrasing" in kinds and not {"answer", "passage"} & set(kinds):
        return NameRole.PHRASING
    if noun == "passage":
        return NameRole.CONTEXTS if "reference" in kinds or is_plural(name) else NameRole.ANSWER
    if noun in ("answer", "reference"):
        return NameRole.REFERENCE if "reference" in kinds else NameRole.ANSWER
    return NameRole(noun) if noun in ("query", "input") else None


def is_explicit_phrasing(name: str) -> bool:
    """Return whether `name` says what it is an alternative to. `Variants` alone may list those of a product."""
    nouns = ("paraphrase", "phrasing", "wording", "rewording", "问法")
    return any(_KINDS.get(word) == "query" or word in nouns for word in _get_words(name))


def is_passage(name: str) -> bool:
    return infer_role(name) is not None and "passage" in map(_KINDS.get, _get_words(name))


def is_recognized(name: str) -> bool:
    """Return whether `name` has a role, as a whole or by its words."""
    return is_known(name) or (len(name) > 1 and infer_role(name) is not None)


def is_pair_label(name: str, is_sentence_pair: bool) -> bool:
    """Return whether `name` says that a pair matches, as `answer_is_correct` does."""
    words = _get_words(name)
    label_words = _MATCH_WORDS | _SIMILARITY_WORDS if is_sentence_pair else _MATCH_WORDS
    modifiers = (word for word in words[:-1] if word not in label_words | _LABEL_MODIFIERS)
    has_known_modifiers = all(_KINDS.get(word) not in (None, "negative", "attribute") for word in modifiers)
    return bool(words) and words[-1] in label_words and has_known_modifiers


def split_ordinal(name: str) -> tuple[tuple[str, ...], int] | None:
    """Return the noun and the ordinal of a name such as `#1 String` or `title_left`, or None."""
    words = _split_words(name)
    ordinals = [word for word in words if word.isdecimal() or word in _ORDINALS]
    if len(ordinals) != 1 or len(words) < 2:
        return None
    return tuple(word for word in words if word != ordinals[0]), _ORDINALS.get(ordinals[0]) or int(ordinals[0])

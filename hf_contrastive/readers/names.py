"""Recognized column and split names, in English and Chinese."""

import re
import unicodedata
from functools import lru_cache


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Case-fold `name` and remove spaces, punctuation and a parenthesized suffix such as `(required)`."""
    return re.sub(r"(?<=.)\([^\d()]*\)\s*$|[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def get_stem(name: str) -> str:
    """Normalize `name` and remove its numeric suffix: `negative_2` becomes `negative`."""
    return normalize_name(name).rstrip("0123456789")


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(map(normalize_name, names.split()))


# Each role lists its names in tiers. An earlier tier takes precedence; two matches in one tier are ambiguous.
_QUERY = _parse_names(
    "query queries query_text search_query user_query question questions question_text user_question "
    "问题 問題 问 问句 提问 查询 查詢 标准问 标准问题 用户问题 常见问题"
)
ANCHOR = (_parse_names("anchor anchors 锚点"), _QUERY, _parse_names("prompt"))
TEXT = _parse_names("text texts sentence sentences content utterance 文本 句子 内容 內容")
_POSITIVE_NAMES = "positive positives pos positive_text positive_passage positive_passages positive_ctxs 正例 正样本"
_ANSWER = _parse_names(
    "answer answers answer_text response reply completion chosen passage passages passage_text document doc "
    "context paragraph 答案 答 回答 回复 回覆 解答 标准答案 文档 段落 相似问 相似问题"
)
POSITIVE = (_parse_names(_POSITIVE_NAMES), _ANSWER, TEXT)
NEGATIVE = _parse_names(
    "negative negatives neg negative_text negative_passage negative_passages negative_ctxs hard_neg hard_negative "
    "hard_negatives hard_negative_ctxs rejected wrong_answer 负例 负样本 难负例 错误答案"
)
# Sentence-pair columns. Unlike a question and its answer, such a pair is often labeled as not matching.
_SENTENCE_PAIR_NAMES = (
    "sent0/sent1 sent1/sent2 sentence1/sentence2 sentence_a/sentence_b s1/s2 text1/text2 text_a/text_b "
    "question1/question2 query1/query2 q1/q2 premise/hypothesis q/a 句子1/句子2 句子一/句子二 文本1/文本2 "
    "问题1/问题2 前提/假设"
)
SENTENCE_PAIRS = tuple(tuple(map(normalize_name, pair.split("/"))) for pair in _SENTENCE_PAIR_NAMES.split())
_LABEL = _parse_names(
    "gold_label label labels score similarity similarity_score relatedness_score relevance relevant is_relevant "
    "is_duplicate is_similar is_match is_correct match "
    "标签 標籤 分数 得分 评分 相似度 相关性 是否相似 是否匹配 是否相关"
)
PAIR_LABEL = (_LABEL,)
_CATEGORY = _parse_names("label_text label_name category intent topic 类别 類別 分类 意图")
CLASS = (_parse_names("label labels class class_label 标签 標籤"), _CATEGORY)
AUXILIARY = {
    "prompt": _parse_names("prompt"),
    "positive_scores": _parse_names("pos_scores positive_scores"),
    "negative_scores": _parse_names("neg_scores negative_scores"),
}
SPLIT = _parse_names("split data_split set subset partition dataset data_set semeval_set usage 数据集 划分 集合")
# Boolean or integer columns that describe the row and are never a pair label.
FLAGS = _parse_names(
    "active is_active enabled is_enabled published is_published public visible verified reviewed featured pinned "
    "status version index idx row no number 序号 编号 状态 启用 是否启用 是否发布 是否公开 是否置顶"
)
METADATA = _parse_names(
    "url link source date time timestamp created_at author lang language type dataset 来源 日期 时间 作者"
)

KNOWN = frozenset().union(*ANCHOR, *POSITIVE, NEGATIVE, *SENTENCE_PAIRS, *PAIR_LABEL, *CLASS)

_ALIASES = {"train": "training", "dev": "val valid validation eval", "test": "testing holdout heldout"}
_SPLITS = {word: split for split, aliases in _ALIASES.items() for word in (split, *aliases.split())}
_CHINESE_SPLITS = {"训练": "train", "验证": "dev", "开发集": "dev", "测试": "test"}


def is_known(name: str) -> bool:
    return normalize_name(name) in KNOWN or get_stem(name) in NEGATIVE | POSITIVE[0]


def is_id(name: str) -> bool:
    """Return whether `name` is an ID column. It must not be normalized, since `is_valid` also ends in id."""
    return bool(re.search(r"(?i:(\b|_)(q|p|doc|pair|uu|gu)?id\d*$)|[a-z]I[Dd]$", name))


def is_held_out(name: str) -> bool:
    """Return whether the entire `name` denotes a dev or test split."""
    return _SPLITS.get(name.casefold(), "train") != "train"


@lru_cache(maxsize=4096)
def infer_split(name: str) -> str | None:
    """Return `train`, `dev` or `test` for the last word in `name` that denotes a split, or None."""
    words = [re.sub("(data|set|dataset)$", "", word.casefold()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
    splits = [_SPLITS[word] for word in words if word in _SPLITS]
    splits += [split for word, split in _CHINESE_SPLITS.items() if word in name]
    return splits[-1] if splits else None

"""Adapters that flatten the records of nested formats to columns with recognized names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from ..errors import ContrastiveError
from .names import ANCHOR, NEGATIVE, POSITIVE, SENTENCE_PAIRS, get_stem, normalize_name
from .sources import Block, ReadOptions, Records, Source
from .values import to_list, to_text
from .words import NameRole, infer_role, is_passage

Record = Mapping[str, Any]
_SAMPLE_SIZE = 20
_MAX_DEPTH = 4
_ANCHOR_NAMES = frozenset().union(*ANCHOR, *SENTENCE_PAIRS)


class Adapter(NamedTuple):
    description: str
    matches: Callable[[Record], bool]
    convert: Callable[[Record], Iterable[Record]]


def is_llama_index(record: Record) -> bool:
    return all(isinstance(record.get(key), dict) for key in ("queries", "corpus", "relevant_docs"))


def _convert_llama_index(record: Record) -> Iterator[Record]:
    for query_id, query in record["queries"].items():
        passage_ids = to_list(record["relevant_docs"].get(query_id))
        if missing := [key for key in passage_ids if str(key) not in record["corpus"]]:
            raise ContrastiveError(f"relevant_docs lists {missing[0]} for {query_id}, but corpus does not. Add it.")
        yield {"query": query, "positive": [record["corpus"][str(key)] for key in passage_ids]}


def _has_query(record: Record) -> bool:
    return any(isinstance(record[key], str) and infer_role(str(key)) is NameRole.QUERY for key in record)


def _is_nested(record: Record) -> bool:
    has_anchor = any(isinstance(record[key], str) and normalize_name(str(key)) in _ANCHOR_NAMES for key in record)
    return not has_anchor and _find_nested_key(record) is not None


def _find_nested_key(record: Record, depth: int = _MAX_DEPTH) -> str | None:
    """Return the key of the only list whose objects hold the questions, directly or in a further list."""
    if not depth or _has_query(record):
        return None
    keys = []
    for key, value in record.items():
        children = [child for child in value[:_SAMPLE_SIZE] if isinstance(child, dict)] if type(value) is list else []
        if any(_has_query(child) or _find_nested_key(child, depth - 1) for child in children):
            keys.append(key)
    return keys[0] if len(keys) == 1 else None


def _flatten_nested(record: Record, inherited: Record | None = None) -> Iterator[Record]:
    inherited = inherited or {}
    if (nested_key := _find_nested_key(record)) is not None:
        fields = {**inherited, **{key: value for key, value in record.items() if key != nested_key}}
        for child in record[nested_key]:
            yield from _flatten_nested(child if isinstance(child, dict) else {}, fields)
    elif passage_keys := [key for key in inherited if is_passage(key)]:
        # The questions of a passage are answered by that passage, and their own answers are excerpts of it.
        is_unanswerable = str(record.get("is_impossible")).lower() == "true"
        passages = dict.fromkeys(passage_keys) if is_unanswerable else {}
        answer_keys = {key for key in record if infer_role(key) in (NameRole.ANSWER, NameRole.REFERENCE)}
        fields = {key: value for key, value in record.items() if key not in {*answer_keys, "is_impossible"}}
        yield {**inherited, **fields, **passages}
    else:
        yield {**inherited, **record}


def _has_answer_spans(record: Record) -> bool:
    return "context" in record and isinstance(spans := record.get("answers"), dict) and "answer_start" in spans


def _convert_answer_spans(record: Record) -> Iterator[Record]:
    context = record["context"] if to_list(record["answers"]["answer_start"]) else None
    yield {key: value for key, value in record.items() if key != "answers"} | {"context": context}


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in value
    )


def _get_turns(conversation: Any, max_count: int = 1) -> list[Any]:
    """Return the content of each message except the system message."""
    if not _is_conversation(conversation):
        raise ContrastiveError("Expected a list of messages, each with role and content.")
    turns = [turn["content"] for turn in conversation if turn["role"] != "system"]
    if len(turns) > max_count:
        raise ContrastiveError(f"A conversation has {len(turns)} turns, so its text is ambiguous. Keep {max_count}.")
    return turns


def _convert_messages(record: Record) -> Iterator[Record]:
    row = {key: value for key, value in record.items() if not key.endswith("messages")}
    turns = _get_turns(record["messages"], 1 if record.get("positive_messages") else 2)
    row |= dict(zip(("query", "positive"), turns, strict=False))
    for role in ("positive", "negative"):
        if conversations := record.get(f"{role}_messages"):
            conversations = [conversations] if _is_conversation(conversations) else to_list(conversations)
            row[role] = [text for conversation in conversations for text in _get_turns(conversation)]
    if rejected := record.get("rejected_messages"):  # It repeats the query before the rejected reply.
        row["rejected"] = _get_turns(rejected, 2)[-1:]
    if instructions := [turn["content"] for turn in record["messages"] if turn["role"] == "system"]:
        row["prompt"] = _to_prompt(instructions[0])
    yield row


def _to_prompt(instruction: Any) -> str:
    text = to_text(instruction)
    return f"{text} " if text[-1:].strip() else text


def _is_instruction_pair(value: Any) -> bool:
    is_pair = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
    return is_pair and (value[0].rstrip().endswith((";", ":")) or value[0].startswith("Represent "))


def _convert_instruction_pairs(record: Record) -> Iterator[Record]:
    row = {**record, "query": record["query"][1], "prompt": _to_prompt(record["query"][0])}
    for key in [key for key in record if get_stem(key) in POSITIVE[0] | NEGATIVE and record[key]]:
        pairs = record[key] if isinstance(to_list(record[key])[0], list) else [record[key]]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise ContrastiveError(f"{key} must be [instruction, text], as query is.")
        row[key] = [text for _, text in pairs]
    yield row


def _has_instruction_and_input(record: Record) -> bool:
    return {"instruction", "input"} <= {normalize_name(str(key)) for key in record} and not _has_query(record)


def _join_instruction_and_input(record: Record) -> Iterator[Record]:
    keys = {normalize_name(str(key)): key for key in record}
    text = "\n".join(filter(None, (to_text(record[keys["instruction"]]), to_text(record[keys["input"]]))))
    yield {key: value for key, value in record.items() if key != keys["input"]} | {keys["instruction"]: text}


_ADAPTERS = (
    Adapter("LlamaIndex queries, corpus and relevant_docs", is_llama_index, _convert_llama_index),
    Adapter("nested questions, as in SQuAD", _is_nested, _flatten_nested),
    Adapter("SQuAD rows; the positive is the context", _has_answer_spans, _convert_answer_spans),
    Adapter(
        "messages; the query's system message is its prompt",
        lambda record: _is_conversation(record.get("messages")) and not _has_query(record) and "prompt" not in record,
        _convert_messages,
    ),
    Adapter(
        "[instruction, text] pairs; the query's instruction is its prompt, and the others are not used",
        lambda record: _is_instruction_pair(record.get("query")),
        _convert_instruction_pairs,
    ),
    Adapter("instruction and input, joined", _has_instruction_and_input, _join_instruction_and_input),
)


def adapt_source(source: Source, options: ReadOptions) -> Source:
    """Return `source` with flat records. If `options` select an anchor among its columns, it is read as it is."""
    sample = [record for _, record in islice(source.read_records(), _SAMPLE_SIZE)]
    texts = {normalize_name(str(key)) for record in sample for key in record if isinstance(record[key], str)}
    adapter = next((adapter for adapter in _ADAPTERS if any(map(adapter.matches, sample))), None)
    if adapter is None or texts & options.get_columns("anchor_column"):
        return source

    def adapt_records(records: Records) -> Records:
        for number, record in records:
            try:
                yield from ((number, row) for row in (adapter.convert(record) if adapter.matches(record) else [record]))
            except ContrastiveError as error:
                raise ContrastiveError(f"{source.name}, {source.unit} {number}: {error}") from None

    def read_blocks() -> Iterator[Block]:
        return (Block(adapt_records(block.records)) for block in source.read_blocks())

    return replace(source, read_blocks=read_blocks, adapt_records=adapt_records, layout=adapter.description)

"""The first stages of a run, each of which returns a value: read the datasets, resolve prompts, tokenize."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ..config import ContrastiveConfig
from ..data.batches import BatchBuilder
from ..data.diagnostics import diagnose_dataset
from ..data.tokenized_dataset import PromptedDataset, TokenizedDataset, attach_prompts
from ..distributed import DistributedContext
from ..embedder import Embedder
from ..embedding_config import EmbeddingConfig
from ..errors import ContrastiveError, format_option, suggest_nearest
from ..evaluation.evaluator import Evaluator
from ..loading.corpus import Corpus
from ..loading.loader import is_stream, load_held_out, load_source, load_training_sources
from ..loading.streams import Stream
from ..log import logger
from ..readers.files import MissingSplitError, SplitSelector
from ..readers.names import infer_split, is_held_out
from ..readers.sources import ReadOptions
from ..schema.canonical import iterate_tables
from .applicability import check_options_apply
from .training_data import Datasets, TrainingData

UNNAMED = ""  # the name of a dataset that is not in a dict


def name_datasets(data: Any) -> Mapping[str, Any]:
    if isinstance(data, Mapping) and not data:
        raise ContrastiveError("The dict of datasets is empty. Pass at least one dataset.")
    return {} if data is None else data if isinstance(data, Mapping) else {UNNAMED: data}


def read_datasets(train_dataset: Any, args: ContrastiveConfig) -> Datasets:
    datasets = load_training_sources(name_datasets(train_dataset), ReadOptions.from_attributes(args), SplitSelector())
    if isinstance(weights := args.dataset_weights, dict) and weights.keys() != datasets.keys():
        option, names = format_option("dataset_weights"), list(filter(None, datasets))
        raise ContrastiveError(f"{option} must name exactly the training datasets, {names}, got {list(weights)}.")
    if any(isinstance(dataset, Stream) for dataset in datasets.values()):
        if args.max_steps <= 0:
            raise ContrastiveError(f"A stream has no length for the schedule. Set {format_option('max_steps')}.")
        for name in ("save_strategy", "eval_strategy", "logging_strategy"):
            if getattr(args, name) == "epoch":
                raise ContrastiveError(f"A stream has no epochs. Set {format_option(name, 'steps')}.")
    return datasets


def resolve_query_prompt(datasets: Datasets, args: ContrastiveConfig) -> str | None:
    """Return the query prompt for training and serving: the option, or else the one prompt that all rows have."""
    prompts: set[str | None] = set()
    for dataset in datasets.values():
        for table in iterate_tables(_get_known_rows(dataset)):
            prompts |= set(table["prompt"].unique().to_pylist()) if "prompt" in table.column_names else {None}
    if prompts <= {None}:
        return args.query_prompt
    if args.query_prompt is not None:
        logger.warning(f"{format_option('query_prompt', args.query_prompt)} overrides the prompts in the rows.")
    elif len(prompts) == 1:
        return prompts.pop()
    else:
        logger.warning("The rows have several prompts, so none is saved. Serve with encode(texts, prompt=...).")
    return args.query_prompt


def attach_dataset_prompts(name: str, rows: Any, settings: EmbeddingConfig, args: ContrastiveConfig) -> PromptedDataset:
    prompts = args.dataset_prompts.get(name, {}) if isinstance(args.dataset_prompts, dict) else {}
    prompts = {"query": prompts} if isinstance(prompts, str) else prompts
    query_prompt = prompts.get("query", None if args.query_prompt is None else settings.query_prompt)
    return attach_prompts(rows, settings, query_prompt, prompts.get("document"))


def resolve_named_prompts(names: list[str], settings: EmbeddingConfig, args: ContrastiveConfig) -> dict[str, str]:
    """Return the prompts of `dataset_prompts` under the names that they are saved with."""
    prompts: dict[str, str] = {}
    for name in args.dataset_prompts or ():
        if name not in names:
            hint = suggest_nearest(name, names)
            raise ContrastiveError(f"{format_option('dataset_prompts')} names {name!r}, which is not a dataset.{hint}")
        dataset = attach_dataset_prompts(name, pa.table({}), settings, args)
        prompts |= {f"{name}_query": dataset.query_prompt, f"{name}_document": dataset.document_prompt}
    return prompts


def create_evaluator(
    name: str, data: Any, embedder: Embedder, args: ContrastiveConfig, distributed: DistributedContext
) -> Evaluator:
    if is_stream(data):
        data = Dataset.from_list(list(data), features=data.features) if hasattr(data, "features") else list(data)
    try:
        dataset = load_source(data, ReadOptions.from_attributes(args), SplitSelector(("dev",)), lenient=True)
    except MissingSplitError as error:
        raise MissingSplitError(f"{error} To split dev data from train, use train, dev = hold_out(dataset).") from None
    return Evaluator(attach_dataset_prompts(name, dataset, embedder.settings, args), embedder, distributed)


def read_corpora(
    datasets: Datasets, train_dataset: Any, evaluators: Iterable[Evaluator], args: ContrastiveConfig
) -> list[Iterable[str]]:
    """Return each dataset's pool of random and mined negatives, which excludes held-out passages."""
    if not (args.negatives_per_anchor or args.mine_negatives):
        return []
    held_out = [evaluator.tokenized.datasets[0].rows for evaluator in evaluators]
    for name, data in name_datasets(train_dataset).items():
        if name not in datasets and (is_held_out(name) or infer_split(name)) and not is_stream(data):
            held_out += load_held_out(data, ReadOptions.from_attributes(args))
    corpus = args.negatives_corpus
    return [[] if isinstance(data, Stream) else Corpus(data, corpus, held_out) for data in datasets.values()]


def tokenize_datasets(
    datasets: Datasets, corpora: list[Iterable[str]], embedder: Embedder, args: ContrastiveConfig
) -> TrainingData:
    """Tokenize and validate the training data. Of a stream, only the first rows are tokenized here."""
    parts = [attach_dataset_prompts(name, _get_known_rows(d), embedder.settings, args) for name, d in datasets.items()]
    tokenized = TokenizedDataset(parts, embedder.tokenize, corpora)
    seed = args.seed if args.data_seed is None else args.data_seed
    data = TrainingData(datasets, BatchBuilder.from_dataset(tokenized, seed, args.negatives_per_anchor))
    check_options_apply(data, args)
    for name, part, span in zip(datasets, parts, tokenized.spans, strict=True):
        diagnostics = diagnose_dataset(tokenized, span, embedder.tokenize, (part.query_prompt, part.document_prompt))
        diagnostics.check_unknown_tokens()
        label = f"Training data {name}".strip()
        logger.info("\n  ".join([f"{label}: {diagnostics.row_count:,} rows", *map(str, diagnostics.texts)]))
        for warning in diagnostics.get_warnings():
            logger.warning(f"{label}: {warning}")
    return data


def _get_known_rows(dataset: Dataset | Stream) -> Dataset | pa.Table:
    return dataset.sample if isinstance(dataset, Stream) else dataset

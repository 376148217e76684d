"""The models and rows of `gpu.py`. The weights are random, which does not affect the time of a step."""

import random
from typing import NamedTuple

import libraries

TOKENIZERS = {"wordpiece": libraries.MINILM, "bpe": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Architecture(NamedTuple):
    model_type: str
    layer_count: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    tokenizer: str = "wordpiece"


MINILM = Architecture("bert", 6, 384, 1536, 12)
BERT_BASE = Architecture("bert", 12, 768, 3072, 12)
BERT_LARGE = Architecture("bert", 24, 1024, 4096, 16)
MODERNBERT = Architecture("modernbert", 22, 768, 1152, 12)
QWEN3 = Architecture("qwen3", 28, 1024, 3072, 16, "bpe")


class Workload(NamedTuple):
    architecture: Architecture
    dataset: str
    batch_size: int
    pooling: str = "cls"
    max_length: int = 256
    warmup_steps: int = 15
    timed_steps: int = 40
    negative_count: int = 0
    lora: bool = False
    baseline_mini_batch_size: int | None = None  # If set, the baseline uses its cached loss.


WORKLOADS = {
    "minilm-triplets": Workload(MINILM, "triplets", 64, "mean"),
    "minilm-passages": Workload(MINILM, "passages", 128, "mean"),
    "base-simcse": Workload(BERT_BASE, "sentences", 64, max_length=32),
    "base-triplets": Workload(BERT_BASE, "triplets", 128),
    "base-passages": Workload(BERT_BASE, "passages", 64),
    "modernbert-passages": Workload(MODERNBERT, "passages", 64, "mean", 512, warmup_steps=10, timed_steps=25),
    "large-7-negatives": Workload(
        BERT_LARGE, "passages", 32, max_length=512, warmup_steps=4, timed_steps=8, negative_count=7
    ),
    "qwen3-lora": Workload(QWEN3, "passages", 32, "last", 512, warmup_steps=6, timed_steps=15, lora=True),
    "base-batch-4096": Workload(
        BERT_BASE, "passages", 4096, warmup_steps=1, timed_steps=2, baseline_mini_batch_size=512
    ),
}


def shrink_workload(workload):
    """Return a version of `workload` that takes a second on a CPU."""
    architecture = workload.architecture._replace(layer_count=2, hidden_size=32, intermediate_size=32, head_count=2)
    return workload._replace(architecture=architecture, batch_size=4, max_length=32, warmup_steps=1, timed_steps=2)


def save_random_model(architecture, tokenizer_directory, output_directory):
    from transformers import AutoConfig, AutoModel, AutoTokenizer, set_seed

    name = architecture.tokenizer
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory / name if tokenizer_directory else TOKENIZERS[name])
    tokenizer.chat_template = None
    options = {
        "num_hidden_layers": architecture.layer_count,
        "hidden_size": architecture.hidden_size,
        "intermediate_size": architecture.intermediate_size,
        "num_attention_heads": architecture.head_count,
    }
    if architecture.model_type == "qwen3":
        options |= {"vocab_size": len(tokenizer), "num_key_value_heads": architecture.head_count // 2, "head_dim": 128}
    if architecture.model_type == "modernbert":  # It gets BERT's tokenizer, without the token type IDs.
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        options |= dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_token_id)
        options |= dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_token_id)
        options["pad_token_id"] = tokenizer.pad_token_id
    set_seed(0)
    AutoModel.from_config(AutoConfig.for_model(architecture.model_type, **options)).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


def create_rows(workload, data_directory):
    """Return the rows of all steps. No text is in two rows, since we would encode it once and the baseline twice."""
    # A spare batch keeps the shutdown of dataloader workers out of the last timed step.
    row_count = workload.batch_size * (workload.warmup_steps + workload.timed_steps + 1)
    rows, seen_texts = [], set()
    for row in generate_rows(workload, data_directory):
        if seen_texts.isdisjoint(texts := {text.lower() for text in row.values()}):
            seen_texts |= texts
            rows.append(row)
        if len(rows) == row_count:
            return rows
    raise ValueError(f"{data_directory} has {len(rows)} distinct {workload.dataset}, but the steps need {row_count}.")


def generate_rows(workload, data_directory):
    rng = random.Random(0)
    if workload.dataset == "triplets":
        rows = libraries.read_jsonl(data_directory / "nli-en/train.jsonl")
        yield from rng.sample(rows, len(rows))
        return
    sentences = (data_directory / "wiki-en/sentences.txt").read_text(encoding="utf-8").splitlines()
    if workload.dataset == "sentences":
        yield from ({"anchor": text, "positive": text} for text in rng.sample(sentences, len(sentences)))
        return
    queries = [row["text"] for row in libraries.read_jsonl(data_directory / "squad-retrieval-en/queries.jsonl")]
    columns = ["positive", *(f"negative_{index + 1}" for index in range(workload.negative_count))]
    for suffix in ("", *(f" {index}" for index in range(100))):  # A suffix keeps a reused query distinct.
        for query in queries:
            passages = [" ".join(rng.sample(sentences, rng.randint(2, 9))) for _ in columns]
            yield {"anchor": query + suffix, **dict(zip(columns, passages, strict=True))}

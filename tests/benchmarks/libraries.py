"""Builds hf_contrastive ("ours") and sentence-transformers ("baseline") trainers from the same model and arguments."""

import json
import multiprocessing
import os
from importlib import import_module
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = {"ours": "hf_contrastive.trainer", "baseline": "sentence_transformers.sentence_transformer.losses"}
QUIET_ARGUMENTS = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
WORKER_ARGUMENTS = {"dataloader_num_workers": 4, "dataloader_multiprocessing_context": "fork"}


def read_jsonl(path):
    with Path(path).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def read_beir(directory, split):
    """Return the queries and passages by ID, and the relevant (query ID, passage ID) pairs."""
    directory = Path(directory)
    passages = {row["_id"]: f"{row['title']} {row['text']}" for row in read_jsonl(directory / "corpus.jsonl")}
    queries = {row["_id"]: row["text"] for row in read_jsonl(directory / "queries.jsonl")}
    lines = (directory / "qrels" / f"{split}.tsv").read_text().splitlines()[1:]
    return queries, passages, [tuple(line.split("\t")[:2]) for line in lines]


def import_library(library):
    """Import ahead of a measurement, to exclude the import time."""
    for name in ("peft", MODULES[library]):
        import_module(name)


def get_process_context(start_method):
    """GPU runs are shorter than the imports, so a fork server imports once and never initializes CUDA."""
    context = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(["peft", *MODULES.values()])
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    return context


def create_lora_config():
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")


def load_model(name, max_length):
    from transformers import AutoModel, AutoTokenizer

    return AutoModel.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name), max_length


def create_trainer(components, dataset, **arguments):
    from hf_contrastive import ContrastiveConfig, ContrastiveTrainer

    model, tokenizer, max_length = components
    args = ContrastiveConfig(max_length=max_length, **QUIET_ARGUMENTS, **arguments)
    return ContrastiveTrainer(model, args, train_dataset=dataset, processing_class=tokenizer)


def load_baseline_model(name, max_length, pooling=None, flash=False):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    options = {"dtype": "float32"} | ({"attn_implementation": "flash_attention_2"} if flash else {})
    model = SentenceTransformer(name, model_kwargs=options)
    model[0].modality_config.pop("message", None)  # A chat template would give the baseline more tokens to encode.
    if pooling:
        model[1] = Pooling(model.get_embedding_dimension(), pooling.replace("last", "lasttoken"))
    model.max_seq_length = max_length
    return model


def evaluate_with_baseline(model, directory, split):
    """Return 100 x Spearman on scored pairs, or 100 x nDCG@10 on a BEIR directory, from the baseline's evaluators."""
    from sentence_transformers.sentence_transformer import evaluation

    if (directory / "qrels").exists():
        queries, passages, qrels = read_beir(directory, split)
        relevant = {query: {passage} for query, passage in qrels}
        score = evaluation.InformationRetrievalEvaluator(queries, passages, relevant)(model)["cosine_ndcg@10"]
    else:
        rows = read_jsonl(directory / f"{split}.jsonl")
        columns = ([row[name] for row in rows] for name in ("sentence1", "sentence2", "score"))
        score = evaluation.EmbeddingSimilarityEvaluator(*columns, batch_size=32)(model)["spearman_cosine"]
    return round(100 * score, 2)


def create_sequential_sampler(dataset, batch_size, drop_last, **_):
    from torch.utils.data import BatchSampler

    return BatchSampler(range(len(dataset)), batch_size, drop_last)


def create_baseline_trainer(model, dataset, loss="MultipleNegativesRankingLoss", loss_options=None, **arguments):
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer import losses

    if arguments.pop("train_sampling_strategy", None) == "sequential":
        arguments["batch_sampler"] = create_sequential_sampler
    if start_method := arguments.get("dataloader_multiprocessing_context"):
        # The baseline ignores this argument, and a worker that is not forked repeats the imports.
        multiprocessing.set_start_method(start_method, force=True)
    args = SentenceTransformerTrainingArguments(**QUIET_ARGUMENTS, **arguments)
    loss = getattr(losses, loss)(model, **(loss_options or {}))
    return SentenceTransformerTrainer(model=model, args=args, train_dataset=dataset, loss=loss)


def call_after_each_step(trainer, function):
    """Make either library's trainer call `function` with the number of each optimizer step that it completes."""
    from transformers import TrainerCallback

    class StepCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            function(state.global_step)

    trainer.add_callback(StepCallback())

"""Helpers that run short trainings and write data files."""

import json
import socket

import tiny
import torch
from reference import compute_relative_error, flatten_gradients
from transformers import AutoModel, TrainerCallback

from hf_contrastive import ContrastiveConfig, ContrastiveTrainer
from hf_contrastive.encoding import patches

patches.MIN_HIDDEN_SIZE = 0  # The tiny models must exercise the fast paths of full-size ones.
QUIET = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}


class GradientRecorder(TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(flatten_gradients(model))


def create_trainer(output_directory, rows, model=None, tokenizer=None, trainer_kwargs=None, **options):
    model = tiny.create_model() if model is None else model
    tokenizer = tokenizer or (None if isinstance(model, str) else tiny.create_tokenizer())
    config = ContrastiveConfig(str(output_directory), **{**QUIET, "num_train_epochs": 1, **options})
    return ContrastiveTrainer(model, config, train_dataset=rows, processing_class=tokenizer, **trainer_kwargs or {})


def record_gradients(output_directory, rows, model=None, tokenizer=None, trainer_kwargs=None, **options):
    """Return the gradient of each step of one epoch, with sequential sampling and a learning rate of 0."""
    defaults = {"learning_rate": 0.0, "max_grad_norm": 0.0, "train_sampling_strategy": "sequential"}
    trainer = create_trainer(output_directory, rows, model, tokenizer, trainer_kwargs, **defaults | options)
    trainer.add_callback(recorder := GradientRecorder())
    trainer.train()
    return recorder.gradients


def record_forward_passes(output_directory, rows, model, **options):
    """Return (grad_enabled, output) for each forward pass during training."""
    trainer, passes = create_trainer(output_directory, rows, model, **options), []

    def record_pass(module, args, kwargs, output):
        if module.training and trainer.embedder.encoder.planner.budget:
            passes.append((torch.is_grad_enabled(), output[0].detach()))

    model.register_forward_hook(record_pass, with_kwargs=True)
    trainer.train()
    return passes


def flatten_weights(model):
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])


def create_sgd_command(directory, rows):
    """Write a model to `directory / "base"` and `rows` beside it, and return a `train` command for them."""
    model_directory, data_path = tiny.save_model(directory / "base"), write_jsonl(directory / "rows.jsonl", rows)
    return ["train", "--model", model_directory, "--train_data", data_path, "--optim", "sgd", "--learning_rate", "0.1"]


def compute_distributed_update_error(directory):
    """Return the relative error of the weight update in `distributed` against that in `single`."""
    initial, expected, actual = (
        flatten_weights(AutoModel.from_pretrained(directory / name)) for name in ("base", "single", "distributed")
    )
    return compute_relative_error(actual - initial, expected - initial)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_beir(directory, passages, queries, **splits):
    write_jsonl(directory / "corpus.jsonl", [{"_id": key, "title": "", "text": text} for key, text in passages.items()])
    write_jsonl(directory / "queries.jsonl", [{"_id": key, "text": text} for key, text in queries.items()])
    (directory / "qrels").mkdir()
    for split, judgments in splits.items():
        lines = ["query-id\tcorpus-id\tscore", *("\t".join(map(str, judgment)) for judgment in judgments)]
        (directory / "qrels" / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    return str(directory)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

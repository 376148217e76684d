"""Losses as a user would write them, and their reference gradients from unpadded single-text calls."""

from types import SimpleNamespace

import reference
import runs
import tiny
import torch
from torch import nn
from torch.nn import functional as F
from transformers import TrainerCallback

from hf_contrastive import InfoNCELoss

ROWS = tiny.create_rows_with_duplicates(32)


def compute_triplet_loss(batch):
    margins = 0.2 + (batch.anchor[:, None] * (batch.negative - batch.positive[:, None])).sum(-1)
    return margins.relu()[batch.negative_mask].mean()


class LearnedTemperatureLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, batch):
        logits = batch.anchor @ batch.candidates.T * self.log_scale.exp()
        return F.cross_entropy(logits.masked_fill(~batch.candidate_mask, -torch.inf), batch.target_indices)


def compute_squared_info_nce(batch):
    """Nonlinear in a built-in loss, so each rank must see that loss's value for the complete step."""
    return InfoNCELoss(0.1)(batch) ** 2


LOSSES = {
    "function": lambda: compute_triplet_loss,
    "module": LearnedTemperatureLoss,
    "composed": lambda: compute_squared_info_nce,
}


def flatten_all_gradients(model, loss):
    modules = [model, loss] if isinstance(loss, nn.Module) else [model]
    return [reference.flatten_gradients(module) for module in modules]


def record_gradients(directory, name, **options):
    """Return the gradients of the model and of the loss's parameters, for one step over `ROWS`."""
    loss, gradients = LOSSES[name](), []

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            gradients.extend(flatten_all_gradients(model, loss))

    runs.record_gradients(directory, ROWS, trainer_kwargs={"loss": loss, "callbacks": [Recorder()]}, **options)
    return gradients


def compute_reference_gradients(name):
    model, tokenizer, loss = tiny.create_model(), tiny.create_tokenizer(), LOSSES[name]()

    def embed_texts(texts):
        return torch.stack([reference.compute_embedding(model, tokenizer(text).input_ids, "mean") for text in texts])

    if name == "function":
        batch = SimpleNamespace(
            anchor=embed_texts(row["anchor"] for row in ROWS),
            positive=embed_texts(row["positive"][0] for row in ROWS),
            negative=torch.stack([embed_texts([*row["negative"], "ba", "ba", "ba"][:3]) for row in ROWS]),
            negative_mask=torch.tensor([[slot < len(row["negative"]) for slot in range(3)] for row in ROWS]),
        )
        loss(batch).backward()
    elif name == "module":
        reference.compute_loss(model, tokenizer, ROWS, temperature=(-loss.log_scale).exp()).backward()
    else:
        reference.compute_loss(model, tokenizer, ROWS, temperature=0.1).square().backward()
    return flatten_all_gradients(model, loss)


def assert_reference_gradients(actual, name):
    for actual_part, expected_part in zip(actual, compute_reference_gradients(name), strict=True):
        assert reference.compute_relative_error(actual_part, expected_part) < 1e-4


def train_and_resume(directory, **options):
    """Return the weights of the model and the loss after an uninterrupted run, and after a resumed one."""
    options = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3, "learning_rate": 1e-2} | options
    results = []
    for checkpoint in (None, directory / "checkpoint-3"):
        model, loss = tiny.create_model(dropout=0.2), LearnedTemperatureLoss()
        runs.create_trainer(directory, ROWS, model, trainer_kwargs={"loss": loss}, **options).train(checkpoint)
        results.append(torch.cat([runs.flatten_weights(model), runs.flatten_weights(loss)]))
    return results

"""The configuration of a training run."""

import os
from dataclasses import dataclass

import torch
from transformers import TrainingArguments

from .options import ContrastiveOptions, check_options, define_option, is_lower_better, parse_mapping


@dataclass
class ContrastiveConfig(ContrastiveOptions, TrainingArguments):
    """`TrainingArguments` with the options of contrastive training.

    The batch size is `per_device_train_batch_size` x `gradient_accumulation_steps` x the number of processes. Every
    anchor is scored against all candidates of that batch, regardless of how the batch is split.

    Args:
        per_device_train_batch_size: The number of rows per process and accumulation step.
        per_device_eval_batch_size: The number of rows that share in-batch negatives in `eval_loss` and `predict`.
        logging_steps: The logging interval in steps or, if below 1, as a fraction of all steps.
        temperature: The divisor of cosine similarities in the loss.
        pooling: `cls`, `mean` or `last`. Default: as saved; otherwise `mean`, or `last` for a decoder.
        max_length: The number of tokens that texts are truncated to. Default: as saved; otherwise the model's limit.
        query_prompt: The prefix of each anchor. Default: as saved.
        document_prompt: The prefix of each positive and negative. Default: as saved.
        revision: The branch, tag or commit of a Hub model. Default: `main`.
        subfolder: The directory of the model within its repository or path.
        mine_negatives: The number of hard negatives to mine for each row before training.
        use_peft: Whether to train a LoRA adapter instead of all weights.
        **kwargs: Any other option in docs/options.md, or any argument of `TrainingArguments`.

    Raises:
        ContrastiveError: If an option is out of range, has no effect, or conflicts with another.
    """

    per_device_train_batch_size: int = define_option(32, "Rows per process and accumulation step.")
    per_device_eval_batch_size: int = define_option(32, "Rows that share in-batch negatives in eval_loss and predict.")
    logging_steps: float = define_option(50, "The logging interval in steps; below 1, a fraction of all steps.")

    def __post_init__(self) -> None:
        for name in ("dataset_weights", "dataset_prompts"):
            setattr(self, name, parse_mapping(name, getattr(self, name)) or None)
        if isinstance(self.negatives_corpus, os.PathLike):  # Loggers serialize the arguments as JSON.
            self.negatives_corpus = os.fspath(self.negatives_corpus)
        if is_lower_better(self.metric_for_best_model):
            self.greater_is_better: bool | None = bool(self.greater_is_better)
        check_options(self)
        # Without `use_cpu`, a CPU-only machine rejects bf16, and launched processes do not form a process group.
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()

"""The trainer's loss: the user's or the default one, with the Matryoshka, MLP head and memory bank options applied."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..config import ContrastiveConfig
from ..distributed import DistributedContext
from ..errors import ContrastiveError, create_option_error, format_option
from ..losses.cosent import CoSENTLoss
from ..losses.distillation import DistillationLoss
from ..losses.embedding_batch import EmbeddingBatch, LossFunction, find_modules
from ..losses.info_nce import InfoNCELoss
from ..losses.matryoshka import MatryoshkaLoss
from ..losses.memory_bank import MemoryBank
from ..losses.mlp_head import MLPHead
from ..options import get_option_defaults, list_options

UserLoss = LossFunction | Mapping[str, LossFunction] | None


def adapt_compute_loss_func(function: Callable[..., Tensor], batch: EmbeddingBatch) -> Tensor:
    return function(batch, batch.labels, num_items_in_batch=len(batch))


def select_user_loss(loss: UserLoss, compute_loss_func: Callable[..., Tensor] | None) -> UserLoss:
    if compute_loss_func is None:
        return dict(loss.items()) if isinstance(loss, nn.ModuleDict) else loss
    if loss is not None:
        raise ContrastiveError("`loss` and `compute_loss_func` both define the loss. Pass one of them.")
    return partial(adapt_compute_loss_func, compute_loss_func)


def compute_default_loss(args: ContrastiveConfig, batch: EmbeddingBatch) -> Tensor:
    if batch.pair_indices.scores is not None:
        return CoSENTLoss(args.temperature)(batch)
    loss = InfoNCELoss(args.temperature, args.symmetric, args.same_side_negatives)(batch)
    if args.distillation_weight and batch.teacher_scores is not None:
        return loss + args.distillation_weight * DistillationLoss(args.temperature, args.teacher_temperature)(batch)
    return loss


def check_user_loss(loss: UserLoss, args: ContrastiveConfig, dataset_names: Iterable[str]) -> None:
    if loss is None:
        return
    for function in loss.values() if isinstance(loss, Mapping) else [loss]:
        if not callable(function) or isinstance(function, type):
            raise create_option_error("loss", function, "a function, a module instance or a dict of them")
    if isinstance(loss, Mapping) and set(loss) != set(names := list(dataset_names)):
        problem = "A dict as `loss` needs one entry for each training and evaluation dataset"
        raise ContrastiveError(f"{problem}, and those must be dicts too. The datasets are {names}, got {list(loss)}.")
    for name in list_options("builtin_loss"):
        if (value := getattr(args, name)) != get_option_defaults()[name]:
            fix = "Remove the option, or pass it to your loss, as in InfoNCELoss(temperature=0.02)."
            option = format_option(name, value)
            raise ContrastiveError(f"{option} configures the default loss, which `loss` replaces. {fix}")


class StepLoss(nn.Module):
    def __init__(self, loss: UserLoss, args: ContrastiveConfig, model: nn.Module, head: MLPHead | None) -> None:
        super().__init__()
        self.head = head
        self.bank: MemoryBank | None = None
        self.user_loss: Mapping[Any, Any] = loss if isinstance(loss, Mapping) else {None: loss}
        self.matryoshka_dims, self._was_called = args.matryoshka_dims, False
        self.user_modules = nn.ModuleList(find_modules(self.user_loss.values()))
        self._default_loss = partial(compute_default_loss, args)
        # A loss may reference the model, whose tensors Trainer already optimizes and saves.
        self._model_tensor_ids = set(map(id, model.state_dict(keep_vars=True).values()))

    def forward(self, batch: EmbeddingBatch) -> Tensor:
        key, self._was_called = None if None in self.user_loss else batch.dataset_name, True
        if key not in self.user_loss:
            raise ContrastiveError("With a dict as `loss`, only the trainer's own `eval_dataset` can be evaluated.")
        loss = partial(_call_loss, self._default_loss if self.user_loss[key] is None else self.user_loss[key])
        if self.training:
            batch = replace(batch if self.bank is None else self.bank(batch), projection=self.head)
        with torch.autocast(batch.pooled.device.type, enabled=False):
            return MatryoshkaLoss(loss, self.matryoshka_dims)(batch) if self.matryoshka_dims else loss(batch)

    def _list_loss_parameters(self, module: nn.Module) -> list[nn.Parameter]:
        return [weight for weight in module.parameters() if id(weight) not in self._model_tensor_ids]

    def check_options_applied(self) -> None:
        """An override of `compute_loss` that never calls this module would silently skip these options."""
        options = {"mlp_head": self.head, "memory_bank_size": self.bank, "matryoshka_dims": self.matryoshka_dims}
        if not self._was_called and (name := next(filter(options.get, options), None)):
            fix = "Pass your loss as `loss=`, call `self.loss(batch)`, or remove the option."
            raise ContrastiveError(
                f"{format_option(name)} applies in `trainer.loss`, which `compute_loss` skips. {fix}"
            )

    def list_trainable_parameters(self) -> list[nn.Parameter]:
        return [weight for weight in self._list_loss_parameters(self) if weight.requires_grad]

    def get_checkpoint_state(self) -> dict[str, Any]:
        state = {key: v for key, v in self.state_dict(keep_vars=True).items() if id(v) not in self._model_tensor_ids}
        return {key: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v for key, v in state.items()}

    def compute_fingerprint(self) -> dict[str, str]:
        names = {key: _get_qualified_name(loss) for key, loss in self.user_loss.items() if loss is not None}
        shapes = [list(weight.shape) for weight in self._list_loss_parameters(self.user_modules)]
        fingerprint = {"the loss": names.get(None, names), "the loss parameters": shapes}
        return {key: str(value) for key, value in fingerprint.items() if value}

    def register_parameters(self, optimizer: torch.optim.Optimizer, weight_decay: float, has_scheduler: bool) -> None:
        """Add the parameters that `optimizer` lacks. As in Trainer, biases and scalars get no weight decay."""
        known_ids = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        missing = [weight for weight in self.list_trainable_parameters() if id(weight) not in known_ids]
        if missing and has_scheduler:
            fix = "Add the loss's parameters to your optimizer, or pass optimizers=(optimizer, None)."
            raise ContrastiveError(f"`loss` or `mlp_head` adds parameters that your scheduler does not cover. {fix}")
        for is_matrix in (True, False):
            if weights := [weight for weight in missing if (weight.ndim > 1) == is_matrix]:
                optimizer.add_param_group({"params": weights, "weight_decay": weight_decay if is_matrix else 0.0})

    def average_gradients(self, distributed: DistributedContext) -> None:
        """DDP wraps only the model, so it does not reduce these gradients."""
        for weight in self.list_trainable_parameters():
            if weight.grad is not None:
                weight.grad = distributed.all_reduce_sum(weight.grad) / distributed.world_size


def _call_loss(function: Any, batch: EmbeddingBatch) -> Tensor:
    loss = function(batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ContrastiveError(f"`loss` must return a scalar tensor for the whole step, got {actual}.")
    if batch.pooled.requires_grad and not loss.requires_grad:
        raise ContrastiveError("`loss` returned a tensor without gradient. Compute it from the batch's embeddings.")
    return loss.reshape(())


def _get_qualified_name(function: Any) -> str:
    if isinstance(function, partial):
        return _get_qualified_name(function.args[0] if function.func is adapt_compute_loss_func else function.func)
    return getattr(function, "__qualname__", type(function).__qualname__)

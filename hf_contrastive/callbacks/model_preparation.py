"""Preparing the model once per run, after Trainer has loaded the checkpoint and changed the model's config."""

from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from ..embedder import Embedder
from ..models.backbone import attach_embedding_config, restore_pad_token_id


class ModelPreparationCallback(TrainerCallback):
    def __init__(self, embedder: Embedder, chunk_tokens: int | None, cleanup: ExitStack) -> None:
        """The patches are removed when `cleanup` closes, which also happens if the run raises."""
        self.embedder, self.chunk_tokens, self.cleanup = embedder, chunk_tokens, cleanup

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        restore_pad_token_id(self.embedder.model)
        attach_embedding_config(self.embedder.model, self.embedder.settings)
        options = {"backend": args.torch_compile_backend or "inductor", "mode": args.torch_compile_mode}
        compile_options = options if args.torch_compile else None
        self.cleanup.enter_context(
            self.embedder.encoder.prepare_run(compile_options, args.cuda_graphs, self.chunk_tokens)
        )

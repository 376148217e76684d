"""The inference API: encode texts as unit-length embeddings."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .encoding.backends import create_probe_texts
from .encoding.encoder import Encoder
from .encoding.patches import set_training_mode
from .errors import ContrastiveError, create_option_error, format_option, get_first_line
from .log import create_progress_bar
from .models.backbone import load_model
from .models.loading import load_components
from .ragged import Ragged
from .tokenization import TextTokenizer
from .transfer import map_ahead, start_copy_to_host

# The number of texts that are tokenized and sorted by length together.
_BATCH_SIZE = 8192


class Embedder:
    """Encodes texts with the pooling, prompts and maximum length that a model was saved with, unless overridden.

    Args:
        model: A transformers model without a task head, or a `PeftModel` around one.
        tokenizer: The model's tokenizer. By default it is loaded from `source`.
        pooling: `cls`, `mean` or `last`. Default: as saved; otherwise `mean`, or `last` for a decoder.
        max_length: The number of tokens that texts are truncated to. Default: as saved; otherwise the model's limit.
        query_prompt: The prefix of each query. Default: as saved.
        document_prompt: The prefix of each document. Default: as saved.
        truncate_dim: The number of leading embedding dimensions to keep. Default: all.
        matryoshka_dims: The truncated dimensions that evaluation reports. Default: as saved.
        source: The directory or Hub ID that holds the saved settings. Default: where `model` was loaded from.
        revision: The branch, tag or commit of `source`. Default: the one that `model` was loaded from.
        subfolder: The directory of the model within `source`. Default: the one that `model` was loaded from.
        token: The Hub access token.
        trust_remote_code: Whether loading the tokenizer may run code from its repository.
        change_tokenizer: Whether to modify `tokenizer` in place, instead of a copy, if it needs an end token, a pad
            token or right padding.

    Raises:
        ContrastiveError: If the model or tokenizer is unsupported, an argument is out of range, or the saved
            settings cannot be read or reproduced.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        pooling: str | None = None,
        max_length: int | None = None,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        truncate_dim: int | None = None,
        matryoshka_dims: list[int] | None = None,
        source: str | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | None = None,
        trust_remote_code: bool = False,
        change_tokenizer: bool = False,
    ) -> None:
        prompts = {"query_prompt": query_prompt, "document_prompt": document_prompt}
        overrides = {"pooling": pooling, "max_length": max_length, "matryoshka_dims": matryoshka_dims, **prompts}
        components = load_components(
            model, tokenizer, overrides, source, revision, subfolder, token, trust_remote_code, change_tokenizer
        )
        self.files, self.saved, self.settings, self.tokenizer, head = components
        self.model, self.source, self.trust_remote_code = model, self.files.name, trust_remote_code
        self.tokenize = TextTokenizer(self.tokenizer, self.settings.max_length)
        self.encoder = Encoder(model, self.settings, head)
        # Validation compares with `embedding_dim`, which must be the untruncated dimension at this point.
        self.truncate_dim: int | None = None
        self.truncate_dim = None if truncate_dim is None else self._validate_dim("truncate_dim", truncate_dim)
        for dim in matryoshka_dims or ():
            self._validate_dim("matryoshka_dims", dim)

    def _validate_dim(self, name: str, dim: int) -> int:
        if type(dim) is not int or not 0 < dim <= self.embedding_dim:
            raise create_option_error(name, dim, f"an integer in range (vectors have {self.embedding_dim} dimensions)")
        return dim

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype | str = torch.float32,
        token: str | None = None,
        trust_remote_code: bool = False,
        **settings: Any,
    ) -> Self:
        """Load a model or a LoRA adapter with its tokenizer and saved settings.

        Args:
            name: A directory or a Hub ID.
            revision: The branch, tag or commit of a Hub model. Default: `main`.
            subfolder: The directory of the model within `name`.
            device: The device to run on. Default: the available accelerator, otherwise the CPU.
            dtype: The dtype of the weights.
            token: The Hub access token.
            trust_remote_code: Whether to run code from the model's repository.
            **settings: Arguments of `Embedder`, such as `pooling`, `max_length`, `query_prompt` and `truncate_dim`.

        Returns:
            An embedder whose model is on `device`.

        Raises:
            ContrastiveError: If the model cannot be loaded or moved to `device`, or `settings` are invalid.
        """
        model = load_model(name, dtype, token, trust_remote_code, revision, subfolder)
        try:
            model.to(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        except (RuntimeError, AssertionError) as error:
            option = format_option("device", device)
            raise ContrastiveError(f"Cannot use {option}: {get_first_line(error)}. Try cpu or cuda.") from error
        source: dict[str, Any] = {"source": os.fspath(name), "revision": revision, "subfolder": subfolder}
        return cls(model, token=token, trust_remote_code=trust_remote_code, **source, **settings)

    @property
    def embedding_dim(self) -> int:
        """The dimension of the embeddings, after truncation to `truncate_dim`."""
        return self.truncate_dim or self._untruncated_dim

    @cached_property
    def _untruncated_dim(self) -> int:
        return self.encode_tokens(create_probe_texts(self.model, [3])).shape[1]

    def encode(
        self,
        texts: str | Iterable[str],
        role: str | None = None,
        *,
        prompt: str | None = None,
        truncate_dim: int | None = None,
        show_progress_bar: bool = False,
    ) -> np.ndarray:
        """Encode texts, without dropout or gradients.

        Args:
            texts: One string, or an iterable of strings.
            role: `query` or `document`. It may be omitted if both have the same prompt, or the model was saved
                with a `default_prompt_name`.
            prompt: A prefix for each text, instead of the prompt of a role.
            truncate_dim: The number of leading dimensions to keep, for a model trained with `matryoshka_dims`.
            show_progress_bar: Whether to show a progress bar on standard error.

        Returns:
            Unit-length float32 embeddings of shape `[len(texts), dim]`, or `[dim]` for one string.

        Raises:
            ContrastiveError: If an argument is invalid, a text is too large, or an embedding is not finite.
        """
        if role is not None and prompt is not None:
            raise create_option_error("prompt", prompt, f"omitted with {format_option('role', role)}")
        prompt = self.settings.get_prompt(role) if prompt is None else prompt
        strings = [texts] if isinstance(texts, str) else list(texts)
        for index, text in enumerate(strings):
            if not isinstance(text, str):
                raise ContrastiveError(f"Text {index} is {type(text).__name__}, not a string. Remove or convert it.")
        dim = None if truncate_dim is None else self._validate_dim("truncate_dim", truncate_dim)
        if not strings:
            return np.empty((0, dim or self.embedding_dim), np.float32)
        embeddings: np.ndarray
        start = 0
        progress = create_progress_bar("Encoding", len(strings), "texts", delay=0) if show_progress_bar else None
        with nullcontext() if progress is None else progress, torch.inference_mode():
            for batch in self._encode_batches(strings, prompt, dim, int if progress is None else progress.update):
                # Reading `embedding_dim` instead would cost a forward pass, and double the first query's latency.
                if start == 0:
                    embeddings = np.empty((len(strings), batch.shape[1]), np.float32)
                embeddings[start : (start := start + len(batch))] = batch
        if not np.isfinite(embeddings).all():
            raise ContrastiveError("The embeddings are not finite. Load the model in float32, or check its weights.")
        return embeddings[0] if isinstance(texts, str) else embeddings

    def _encode_batches(
        self, texts: list[str], prompt: str, dim: int | None, report_progress: Any
    ) -> Iterator[np.ndarray]:
        """Overlap the model's work on one batch with tokenizing the next and copying the previous one to the host."""

        def tokenize_batch(start: int) -> Ragged:
            return self.tokenize([prompt + text for text in texts[start : start + _BATCH_SIZE]])

        pending_copies = []
        for tokens in map_ahead(tokenize_batch, range(0, len(texts), _BATCH_SIZE)):
            pending_copies.append(start_copy_to_host(self.encode_tokens(tokens, report_progress, dim)))
            if len(pending_copies) > 1:
                yield pending_copies.pop(0)()
        yield pending_copies[0]()

    def encode_tokens(self, tokens: Ragged, report_progress: Any = int, dim: int | None = None) -> Tensor:
        """Encode tokenized texts, without dropout or gradients.

        Args:
            tokens: The token IDs of each text, as returned by `self.tokenize`.
            report_progress: A progress callback that receives the number of texts in each completed chunk.
            dim: The number of leading dimensions to keep. Default: `self.truncate_dim`.

        Returns:
            Unit-length embeddings of shape `[len(tokens), dim]`, on the model's device.
        """
        with torch.no_grad(), set_training_mode(self.model, training=False):
            embeddings = self.encoder.embed(self.model, tokens, report_progress)
            return F.normalize(embeddings[:, : dim or self.truncate_dim], dim=-1)

    def embed(self, padded: Mapping[str, Tensor]) -> Tensor:
        """Encode a padded batch with gradients, for a custom training loop.

        Args:
            padded: The output of `self.tokenizer`, with `input_ids` and `attention_mask`.

        Returns:
            Unit-length embeddings of shape `[batch_size, embedding_dim]`, on the model's device.

        Raises:
            ContrastiveError: If pooling reads an end token and a text does not end with it.
        """
        mask = padded["attention_mask"].bool().cpu()
        tokens = Ragged.from_lengths(padded["input_ids"].cpu()[mask].numpy(), mask.sum(1).numpy())
        if self.settings.end_token and (tokens.values[tokens.offsets[1:] - 1] != self.tokenize(["a"]).values[-1]).any():
            raise ContrastiveError("The `input_ids` lack the end token that is pooled. Use `embedder.tokenizer`.")
        return F.normalize(self.encoder.embed(self.model, tokens)[:, : self.truncate_dim], dim=-1)

"""Embeddings of the texts of a tokenized dataset, sharded across ranks."""

from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor

from ..data.tokenized_dataset import TokenizedDataset
from ..distributed import SINGLE_PROCESS, DistributedContext
from ..embedder import Embedder
from ..errors import ContrastiveError
from ..log import create_progress_bar
from ..models.backbone import get_device

_BATCH_SIZE = 65536


@dataclass(frozen=True)
class DatasetEncoder:
    """Encodes texts of `tokenized` by text ID. Every rank must make the same calls."""

    tokenized: TokenizedDataset
    embedder: Embedder
    distributed: DistributedContext = SINGLE_PROCESS

    def __call__(self, text_ids: np.ndarray) -> Tensor:
        """Return a normalized embedding for each of `text_ids`. Texts with equal tokens are encoded once."""
        canonical_ids = self.tokenized.canonical_ids[text_ids]
        _, first_indices, inverse_indices = np.unique(canonical_ids, return_index=True, return_inverse=True)
        embeddings = torch.empty(len(text_ids), self.embedder.embedding_dim, device=get_device(self.embedder.model))
        shard_size = ceil(len(first_indices) / self.distributed.world_size)
        with create_progress_bar("Encoding", shard_size, "texts", delay=10) as progress_bar:
            encode = partial(self.embedder.encode_tokens, report_progress=progress_bar.update)
            for indices in np.array_split(first_indices, ceil(len(first_indices) / _BATCH_SIZE)):
                batch_embeddings = self.distributed.embed(encode, self.tokenized.tokens.take(canonical_ids[indices]))
                if not batch_embeddings.isfinite().all():
                    raise ContrastiveError("The model returns embeddings that are not finite. Check its weights.")
                embeddings[indices] = batch_embeddings
        duplicates = np.flatnonzero(first_indices[inverse_indices] != np.arange(len(text_ids)))
        embeddings[duplicates] = embeddings[first_indices[inverse_indices[duplicates]]]  # type: ignore[index]
        return embeddings

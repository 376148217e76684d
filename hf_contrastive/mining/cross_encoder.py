"""A cross-encoder that scores (anchor, document) pairs."""

import os

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ..data.tokenized_dataset import TokenizedDataset
from ..distributed import DistributedContext
from ..embedder import Embedder
from ..encoding.chunking import get_preferred_chunk_tokens, split_into_chunks
from ..errors import ContrastiveError, format_option
from ..log import create_progress_bar
from ..models.backbone import get_device, get_length_limit, translate_loading_errors
from ..models.serving_layout import ModelFiles

_BATCH_SIZE = 8192


class CrossEncoder:
    """The reranker `name`, loaded with the device, the Hub token and the `trust_remote_code` of `embedder`."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        embedder: Embedder,
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> None:
        files = ModelFiles.from_options(os.fspath(name), embedder.files.token, revision, subfolder)
        name, options = files.name, files.loading_options | {"trust_remote_code": embedder.trust_remote_code}
        with translate_loading_errors("cross-encoder", str(files)):
            load_classifier = AutoModelForSequenceClassification.from_pretrained
            model, loading_info = load_classifier(name, dtype=torch.float32, output_loading_info=True, **options)
            self.tokenizer = AutoTokenizer.from_pretrained(name, **options)
        if loading_info["missing_keys"] or model.config.num_labels != 1:
            cause = "is not a cross-encoder: it has no trained classification head with one output"
            fix = "Choose a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2."
            raise ContrastiveError(f"{format_option('cross_encoder', name)} {cause}. {fix}")
        self.model = model.to(get_device(embedder.model)).eval()
        self.max_length = min(self.tokenizer.model_max_length, get_length_limit(model.base_model) or 512)

    @torch.no_grad()
    def __call__(self, tokenized: TokenizedDataset, pairs: np.ndarray, distributed: DistributedContext) -> np.ndarray:
        """Return the logit of each row of `pairs`, an `[n, 2]` array of text IDs. The pairs are sharded over ranks."""
        pairs, inverse_indices = np.unique(pairs, axis=0, return_inverse=True)
        shard = distributed.get_shard(np.arange(len(pairs)))
        texts = tokenized.get_strings(pairs[shard].ravel())
        scores = torch.zeros(len(pairs), device=self.model.device)
        with create_progress_bar("Scoring", len(shard), "pairs") as progress_bar:
            for start in range(0, len(shard), _BATCH_SIZE):
                batch = texts[2 * start : 2 * (start + _BATCH_SIZE)]
                encoded = self.tokenizer(batch[::2], batch[1::2], truncation=True, max_length=self.max_length)
                lengths = np.array([len(input_ids) for input_ids in encoded["input_ids"]])
                for chunk in split_into_chunks(lengths, get_preferred_chunk_tokens(self.model.device) // 2, 1.1):
                    features = {key: [values[index] for index in chunk] for key, values in encoded.items()}
                    inputs = self.tokenizer.pad(features, return_tensors="pt").to(self.model.device)
                    scores[shard[start + chunk]] = self.model(**inputs).logits[:, 0].float()
                    progress_bar.update(len(chunk))
        return distributed.all_reduce_sum(scores).cpu().double().numpy()[inverse_indices.ravel()]

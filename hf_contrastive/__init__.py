"""Contrastive fine-tuning of text embedding models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import ContrastiveConfig as ContrastiveConfig
    from .data.collator import ContrastiveDataCollator as ContrastiveDataCollator
    from .embedder import Embedder as Embedder
    from .errors import ContrastiveError as ContrastiveError
    from .errors import TrainingFailed as TrainingFailed
    from .export.standalone import export_model as export_model
    from .loading.holdout import hold_out as hold_out
    from .loading.loader import load_data as load_data
    from .losses.cosent import CoSENTLoss as CoSENTLoss
    from .losses.distillation import DistillationLoss as DistillationLoss
    from .losses.embedding_batch import EmbeddingBatch as EmbeddingBatch
    from .losses.functional import info_nce_loss as info_nce_loss
    from .losses.info_nce import InfoNCELoss as InfoNCELoss
    from .losses.matryoshka import MatryoshkaLoss as MatryoshkaLoss
    from .mining.dataset import mine_hard_negatives as mine_hard_negatives
    from .trainer import ContrastiveTrainer as ContrastiveTrainer

__version__ = "0.5.0"
# Imported on first use, because torch and transformers take seconds to load and `--help` needs neither.
_MODULES = {
    "CoSENTLoss": "losses.cosent",
    "ContrastiveConfig": "config",
    "ContrastiveDataCollator": "data.collator",
    "ContrastiveError": "errors",
    "ContrastiveTrainer": "trainer",
    "DistillationLoss": "losses.distillation",
    "Embedder": "embedder",
    "EmbeddingBatch": "losses.embedding_batch",
    "InfoNCELoss": "losses.info_nce",
    "MatryoshkaLoss": "losses.matryoshka",
    "TrainingFailed": "errors",
    "export_model": "export.standalone",
    "hold_out": "loading.holdout",
    "info_nce_loss": "losses.functional",
    "load_data": "loading.loader",
    "mine_hard_negatives": "mining.dataset",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)

"""The model card. It holds no training text and no local path."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, StrictUndefined

from ..embedding_config import EmbeddingConfig
from ..models.serving_layout import ModelFiles

CARD_FILE, HISTORY_FILE = "README.md", "contrastive_history.json"
_MARK = "<!-- Written by hf_contrastive. Remove this line to keep your edits when the model is saved again. -->"


@dataclass
class History:
    """How a model came to be. It is saved beside the model, so that an export or an upload has the same card."""

    base_model: str | None = None  # a name on the Hub
    options: dict[str, Any] = field(default_factory=dict)
    verdicts: dict[str, dict[str, Any]] = field(default_factory=dict)  # the fields of each `Comparison`
    metadata: dict[str, Any] = field(default_factory=dict)  # the user's additions, such as a licence

    def save(self, folder: Path) -> None:
        (folder / HISTORY_FILE).write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        return cls(**files.json(HISTORY_FILE) or {"base_model": get_hub_name(files.name)})


def get_hub_name(source: str | None) -> str | None:
    """`source`, if it names a model on the Hub and not a folder."""
    return source if source and not os.path.exists(source) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) else None


def is_our_card(path: Path) -> bool:
    return _MARK.encode() in path.read_bytes()


def copy_users_card(source: Path, destination: Path) -> None:
    """A README is the user's model card if it has a card's metadata, and is neither ours nor PEFT's empty form."""
    if (path := source / CARD_FILE).is_file() and not is_our_card(path):
        content = path.read_bytes()
        if content.startswith(b"---") and b"# Model Card for Model ID" not in content:
            (destination / CARD_FILE).write_bytes(content)


def write_card(
    folder: Path, name: str | None, settings: EmbeddingConfig, width: int, history: History, adapter: bool
) -> None:
    own = dict(history.metadata)
    title = own.pop("model_name", None) or (name or "Text embedding model").rpartition("/")[2]
    tags = ["sentence-transformers", "feature-extraction", "hf_contrastive", *["peft"] * adapter, *own.pop("tags", ())]
    results = [
        EvalResult("sentence-similarity", "unpublished", dataset, verdict["metric"], round(verdict["tuned"], 4))
        for dataset, verdict in history.verdicts.items()
    ]
    metadata = ModelCardData(
        base_model=history.base_model,
        base_model_relation=history.base_model and ("adapter" if adapter else "finetune"),
        library_name="sentence-transformers",
        pipeline_tag="sentence-similarity",
        tags=tags,
        metrics=sorted({result.metric_type for result in results}) or None,
        eval_results=results or None,
        model_name=title,
        **own,
    )
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _text, "literal": repr, "points": lambda score: f"{100 * score:.2f}"}
    template = environment.from_string(Path(__file__).with_name("card.md").read_text(encoding="utf-8"))
    facts = {"settings": settings, "width": width, "history": history, "adapter": adapter}
    card = template.render(metadata=metadata.to_yaml(), mark=_MARK, title=title, name=name or "path/to/model", **facts)
    (folder / CARD_FILE).write_text(card, encoding="utf-8")


def _text(value: Any) -> str:
    """A user's text as Markdown that shows it and does nothing else."""
    return re.sub(r"[\\`*_\[\]<>|#&!~$:@]", lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))

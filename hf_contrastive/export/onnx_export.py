"""ONNX export: a graph from `input_ids` and `attention_mask` to normalized embeddings."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..embedder import Embedder
from ..errors import ContrastiveError, format_option, get_first_line

try:
    import onnxruntime
    import onnxscript  # noqa: F401 (torch's exporter needs it)
except ImportError as error:
    raise ContrastiveError("ONNX export needs an extra. Install it with: pip install 'hf_contrastive[onnx]'") from error

INPUT_NAMES, OUTPUT_NAMES = ("input_ids", "attention_mask"), ("last_hidden_state", "sentence_embedding")


class _PaddedEmbeddingModel(nn.Module):
    """A backbone with pooling for left- or right-padded batches, because inference servers do not pack sequences."""

    def __init__(self, model: nn.Module, pooling: str) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        pooling_mask, positions = attention_mask > 0, attention_mask.cumsum(1)
        if self.pooling in ("cls", "last"):
            pooling_mask = pooling_mask & (positions == (1 if self.pooling == "cls" else positions[:, -1:]))
        masked = hidden_states.masked_fill(~pooling_mask[..., None], -torch.inf if self.pooling == "max" else 0)
        return hidden_states, F.normalize(masked.amax(1) if self.pooling == "max" else masked.sum(1), dim=-1)


def write_and_run(embedder: Embedder, path: Path, texts: list[str]) -> np.ndarray:
    """Write the ONNX model to `path`, and return its query embeddings of `texts`.

    The model is traced with a batch of another shape, so the result also verifies the dynamic axes.
    """

    def create_inputs(batch: list[str]) -> dict[str, np.ndarray]:
        input_ids, attention_mask = embedder.tokenize(batch).to_padded(embedder.tokenizer.pad_token_id)
        return {"input_ids": input_ids, "attention_mask": attention_mask.astype(np.int64)}

    embedder.model.config.use_cache = False
    model = _PaddedEmbeddingModel(embedder.model, embedder.settings.pooling).eval()
    inputs = tuple(map(torch.from_numpy, create_inputs(["a b c", "a", "b"]).values()))
    shapes = ({0: "texts", 1: "tokens"},) * len(INPUT_NAMES)
    path.parent.mkdir()
    try:
        program = torch.onnx.export(
            model, inputs, input_names=INPUT_NAMES, output_names=OUTPUT_NAMES, dynamic_shapes=shapes, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ or error)
        raise ContrastiveError(f"ONNX export failed ({cause}). Export without {format_option('onnx')}.") from error
    assert program
    # The exporter records a stack trace for each node, which contains local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run([OUTPUT_NAMES[1]], create_inputs([embedder.settings.query_prompt + text for text in texts]))[0]

"""Redoing a training step that has run out of memory."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from ..encoding.encoder import Encoder
from ..errors import format_option
from ..log import logger


def run_with_memory_fallback(
    run_step: Callable[[dict[str, Any]], Tensor], inputs: dict[str, Any], encoder: Encoder, reset: Callable[[], None]
) -> Tensor:
    """Call `reset`, then `run_step`. After an out-of-memory error, repeat both with fewer or smaller live chunks."""
    rng_state = torch.get_rng_state()
    while True:
        step_inputs = inputs["step_inputs"]
        reset()
        try:
            return run_step(inputs)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                raise
            # The other ranks are already waiting in a collective of this step, which cannot be restarted.
            is_local, lengths = step_inputs.distributed.world_size == 1, step_inputs.texts.lengths
            if not (is_local and encoder.planner.reduce_budget(lengths, step_inputs.retained_count)):
                options = f"{format_option('max_tokens_per_chunk')} or {format_option('max_length')}"
                error.add_note(f"Lower {options}, or set {format_option('activation_checkpointing')}.")
                raise
        # Outside the handler, whose traceback keeps the failed step's activations alive.
        encoder.model.zero_grad()
        encoder.release_graphs()
        clear_device_cache(garbage_collection=True)
        torch.set_rng_state(rng_state)
        inputs = inputs | {"step_inputs": encoder.prepare_step(step_inputs.texts)}
        logger.warning(
            f"Out of memory. Redoing the step with the same loss in {len(inputs['step_inputs'].chunks)} chunks, which "
            "hold their activations one at a time. Later steps keep this limit."
        )

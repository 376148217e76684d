"""A step that runs out of memory is redone with smaller chunks."""

import pytest
import reference
import runs
import tiny
import torch

ROWS = tiny.create_rows_with_duplicates(64)


def create_limited_model(max_tokens, phase):
    """Return a model that fails, in `phase`, on a training chunk of more than `max_tokens`."""
    model = tiny.create_model()

    def check_size(states):
        if states.shape[1] > max_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def install_limit(module, args, output):
        if output.requires_grad and module.training and phase == "forward":
            check_size(output)
        elif output.requires_grad:
            output.register_hook(check_size)

    model.embeddings.register_forward_hook(install_limit)
    return model


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_redone_step_has_reference_gradient(tmp_path, tokenizer, caplog, phase):
    gradients = runs.record_gradients(tmp_path, ROWS, create_limited_model(100, phase), memory_bank_size=500)
    assert 1 <= caplog.text.count("Out of memory. Redoing the step") <= 4
    for actual, start in zip(gradients, (0, 32), strict=True):
        bank = reference.list_candidates(ROWS[:start])
        expected = reference.compute_gradient(tiny.create_model(), tokenizer, ROWS[start : start + 32], ROWS, bank=bank)
        assert reference.compute_relative_error(actual, expected) < 1e-4


def test_text_that_cannot_fit_raises_with_advice(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match="max_length"):
        runs.record_gradients(tmp_path, ROWS[:8], create_limited_model(5, "backward"))

"""A step reads nothing from the device, and the model is patched once per run."""

import copy
import sys

import pytest
import reference
import runs
import tiny
import torch
from transformers import TrainerCallback

from hf_contrastive import TrainingFailed
from hf_contrastive.encoding import patches
from hf_contrastive.encoding.module_traversal import list_modules, list_parameters, use_fast_traversals

ROWS = tiny.add_teacher_scores(tiny.create_rows_with_duplicates(48))
SCORED_ROWS = [{"s1": row["anchor"], "s2": row["positive"][0], "score": index % 5} for index, row in enumerate(ROWS)]
ALL_OPTIONS = {"symmetric": True, "same_side_negatives": True, "matryoshka_dims": [8], "distillation_weight": 0.5}
ALL_OPTIONS |= {"mlp_head": True, "memory_bank_size": 30, "max_tokens_per_chunk": 60}
# These read tensors that are on the host on every device.
HOST_FUNCTIONS = {"has_negatives", "has_negatives.<locals>.<genexpr>", "draw_seed"}


@pytest.mark.parametrize(("rows", "options"), [(ROWS, ALL_OPTIONS), (ROWS, {"fp16": True}), (SCORED_ROWS, {})])
def test_steps_between_logs_read_no_tensor_values(tmp_path, monkeypatch, rows, options):
    monkeypatch.setattr(patches, "MIN_HIDDEN_SIZE", 64)  # Input recomputation reads values, but only on a CPU.
    trainer, callers = runs.create_trainer(tmp_path, rows, per_device_train_batch_size=8, **options), set()

    class ReadRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            code = sys._getframe(1).f_code
            reads = ("item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__int__", "__float__")
            if (
                function.__name__ in reads
                and "hf_contrastive" in code.co_filename
                and 1 < trainer.state.global_step < 5
            ):
                callers.add(code.co_qualname.removeprefix("PairIndices."))
            return function(*args, **kwargs or {})

    with ReadRecorder():
        trainer.train()
    assert "draw_seed" in callers
    assert {name for name in callers - HOST_FUNCTIONS if not name.startswith("_BlockLayout")} == set()


def test_non_finite_loss_is_detected_within_check_interval(tmp_path):
    def compute_loss(batch):
        return batch.anchor.sum() + (torch.nan if batch.step == 3 else 0)

    trainer = runs.create_trainer(
        tmp_path, ROWS[:4], trainer_kwargs={"loss": compute_loss}, max_steps=99, logging_steps=90
    )
    with pytest.raises(TrainingFailed, match="not finite at step 3"):
        trainer.train()
    assert trainer.state.global_step == 50


def test_patches_persist_between_steps_and_survive_deep_copy(tmp_path):
    model, forwards = tiny.create_model(dropout=0.1), []
    inputs = tiny.create_tokenizer()(["ba", "do fi ga"], padding=True, return_tensors="pt")

    class Inspector(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            forwards.append(vars(model.encoder.layer[0].output.dense)["forward"])
            unpatched = tiny.create_model()
            unpatched.load_state_dict(model.state_dict())
            for patched in (model, copy.deepcopy(model)):
                assert torch.equal(patched.eval()(**inputs)[0], unpatched(**inputs)[0])

    options = {"per_device_train_batch_size": 16, "pooling": "cls"}
    runs.create_trainer(tmp_path, ROWS, model, trainer_kwargs={"callbacks": [Inspector()]}, **options).train()
    assert len(forwards) == 3 and forwards[0] is forwards[2]
    assert not any("forward" in vars(module) for module in model.modules())


def test_unpatched_small_model_gradient_matches_reference(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(patches, "MIN_HIDDEN_SIZE", 64)
    (actual,) = runs.record_gradients(tmp_path, ROWS[:32], pooling="cls")
    expected = reference.compute_gradient(tiny.create_model(), tokenizer, ROWS[:32], pooling="cls")
    assert reference.compute_relative_error(actual, expected) < 1e-4


def test_fast_traversals_match_torch():
    model = tiny.create_model()
    model.tied, model.missing = model.embeddings, None
    assert set(list_parameters(model)) == set(model.parameters()) and set(list_modules(model)) == set(model.modules())
    assert len(list_parameters(model)) == len(list(model.parameters()))
    with use_fast_traversals(model):
        model.train().encoder.layer[0].eval()
        assert all(module.training for module in model.train().modules())
        assert not any(module.training for module in model.eval().modules())
        model(torch.tensor([[5, 6]]))[1].sum().backward()
        model.zero_grad(set_to_none=False)
        assert not any(weight.grad.any() for weight in model.parameters())
        model.zero_grad()
        assert all(weight.grad is None for weight in model.parameters())
    assert not vars(model).keys() & {"train", "zero_grad"}

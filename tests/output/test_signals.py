"""SIGINT and SIGTERM end a run with a checkpoint, and with neither a verdict nor a final model."""

import os
import signal

import pytest
import runs
import tiny
import torch
from signaled_run import OPTIONS, ROWS, SignalCallback, create_trainer

from hf_contrastive import ContrastiveTrainer
from hf_contrastive.signals import SignalDeferral
from hf_contrastive.training.loaders import StepDataset


@pytest.fixture(autouse=True)
def default_handlers():
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    previous_handlers = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield defaults
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    (trainer := create_trainer(tmp_path_factory.mktemp("uninterrupted"))).train()
    return runs.flatten_weights(trainer.model)


@pytest.mark.parametrize(
    ("number", "error_type", "step", "options"),
    [
        (signal.SIGINT, KeyboardInterrupt, 2, {}),
        (signal.SIGTERM, SystemExit, 1, {"enable_jit_checkpoint": True}),
        (signal.SIGTERM, SystemExit, OPTIONS["max_steps"], {}),
    ],
)
def test_signal_during_accumulation_saves_exact_checkpoint(
    tmp_path, expected_weights, default_handlers, number, error_type, step, options
):
    with pytest.raises(error_type):
        create_trainer(tmp_path, [SignalCallback(step, number)], ROWS, **options).train()
    assert os.listdir(tmp_path) == [f"checkpoint-{step}"]
    assert {number: signal.getsignal(number) for number in default_handlers} == default_handlers
    (resumed := create_trainer(tmp_path)).train(resume_from_checkpoint=True)
    assert resumed.state.global_step == OPTIONS["max_steps"]
    assert torch.equal(runs.flatten_weights(resumed.model), expected_weights)


def test_signal_during_final_evaluation_saves_weights_before_interpolation(tmp_path, expected_weights, monkeypatch):
    monkeypatch.setattr("hf_contrastive.callbacks.weight_interpolation.TUNED_FRACTIONS", (0.5,))
    monkeypatch.setattr("hf_contrastive.evaluation.report.render_report", lambda *_: signal.raise_signal(signal.SIGINT))
    trainer = create_trainer(tmp_path, eval_dataset=ROWS, blend_with_base=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert os.listdir(tmp_path) == ["checkpoint-3"] and not trainer.comparisons
    assert torch.equal(runs.flatten_weights(trainer.model), expected_weights)


def test_second_signal_stops_without_checkpoint(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        create_trainer(tmp_path, [SignalCallback(1, signal.SIGINT, count=2)]).train()
    assert os.listdir(tmp_path) == []


def test_signal_forwarded_by_launcher_is_not_a_second_signal():
    reached_end = False
    with pytest.raises(KeyboardInterrupt), SignalDeferral(has_launcher=True) as deferral:
        deferral.install_handlers()
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        reached_end = True
    assert reached_end


def test_user_handler_receives_signal_and_stays_installed(tmp_path):
    received = []
    signal.signal(signal.SIGTERM, handler := lambda number, frame: received.append(number))
    assert create_trainer(tmp_path, [SignalCallback(1, signal.SIGTERM)]).train().global_step == OPTIONS["max_steps"]
    assert received == [signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is handler


def test_train_command_exits_with_143_and_same_command_resumes(cli, tmp_path, bert_directory, monkeypatch):
    pairs = runs.write_jsonl(tmp_path / "pairs.jsonl", tiny.create_translations(16))
    arguments = ["train", "--model", bert_directory, "--train_data", pairs, "--output_dir", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(ContrastiveTrainer, "floating_point_ops", lambda *_: signal.raise_signal(signal.SIGTERM) or 0)
        assert cli(*arguments)[0] == 143
    assert [path.name for path in tmp_path.glob("out/[!.]*")] == ["checkpoint-1"]
    exit_code, _, log = cli(*arguments)
    assert exit_code == 0 and "Resuming from" in log


def test_signal_that_kills_dataloader_worker_saves_exact_checkpoint(tmp_path, expected_weights, monkeypatch):
    trainer, build_batch = create_trainer(tmp_path), StepDataset.__getitem__

    def fail_after_first_step(dataset, step):
        if trainer.state.global_step:
            signal.raise_signal(signal.SIGINT)
            raise RuntimeError("DataLoader worker exited unexpectedly")
        return build_batch(dataset, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepDataset, "__getitem__", fail_after_first_step)
        trainer.train()
    assert os.listdir(tmp_path) == ["checkpoint-1"]
    (resumed := create_trainer(tmp_path)).train(resume_from_checkpoint=True)
    assert torch.equal(runs.flatten_weights(resumed.model), expected_weights)

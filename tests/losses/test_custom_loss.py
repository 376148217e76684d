"""The `loss=` interface, `compute_loss_func` and overrides of `compute_loss`."""

import custom_losses
import pytest
import reference
import runs
import tiny
import torch
from custom_losses import ROWS, LearnedTemperatureLoss, compute_triplet_loss
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hf_contrastive import ContrastiveConfig, ContrastiveError, ContrastiveTrainer, InfoNCELoss, MatryoshkaLoss
from hf_contrastive.losses.pair_indices import FalseNegatives


def record_batches(directory, rows, **options):
    batches = []

    def record_batch(batch):
        batches.append(batch)
        return batch.anchor.sum()

    runs.record_gradients(directory, rows, trainer_kwargs={"loss": record_batch}, **options)
    return batches


@pytest.mark.parametrize("name", custom_losses.LOSSES)
@pytest.mark.parametrize(
    "options",
    [{}, {"max_tokens_per_chunk": 40}, {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}],
    ids=str,
)
def test_custom_loss_gradient_matches_reference(tmp_path, name, options):
    custom_losses.assert_reference_gradients(custom_losses.record_gradients(tmp_path, name, **options), name)


def test_loss_parameters_train_and_resume_exactly(tmp_path):
    uninterrupted, resumed = custom_losses.train_and_resume(tmp_path, per_device_train_batch_size=8)
    assert torch.equal(resumed, uninterrupted) and uninterrupted[-1] != 2.0


def test_resuming_with_another_loss_is_rejected(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    runs.create_trainer(tmp_path, ROWS, trainer_kwargs={"loss": compute_triplet_loss}, **options).train()
    with pytest.raises(ContrastiveError, match="the loss was compute_triplet_loss"):
        runs.create_trainer(tmp_path, ROWS, **options).train(tmp_path / "checkpoint-1")


def test_matryoshka_wraps_custom_loss(tmp_path, tokenizer):
    trainer_kwargs = {"loss": LearnedTemperatureLoss()}
    (actual,) = runs.record_gradients(tmp_path, ROWS, trainer_kwargs=trainer_kwargs, matryoshka_dims=[8])
    options = {"temperature": torch.tensor(-2.0).exp(), "matryoshka_dims": [8]}
    expected = reference.compute_gradient(tiny.create_model(), tokenizer, ROWS, **options)
    assert reference.compute_relative_error(actual, expected) < 1e-4


def test_loss_dict_selects_by_dataset_name(tmp_path, tokenizer):
    datasets, temperatures = {"first": ROWS[:16], "second": ROWS[16:]}, {"first": 0.1, "second": 1.0}
    losses = {name: InfoNCELoss(temperature) for name, temperature in temperatures.items()}
    gradients = runs.record_gradients(tmp_path, datasets, trainer_kwargs={"loss": losses})
    for actual, (name, rows) in zip(gradients, datasets.items(), strict=True):
        expected = reference.compute_gradient(
            tiny.create_model(), tokenizer, rows, ROWS, temperature=temperatures[name]
        )
        assert reference.compute_relative_error(actual, expected) < 1e-4


def test_compute_loss_func_receives_batch_and_row_count(tmp_path):
    def compute_loss(outputs, labels, num_items_in_batch):
        assert labels is None and num_items_in_batch == 32
        return compute_triplet_loss(outputs)

    options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
    gradients = runs.record_gradients(tmp_path, ROWS, trainer_kwargs={"compute_loss_func": compute_loss}, **options)
    custom_losses.assert_reference_gradients(gradients, "function")


def test_compute_loss_override_trains_and_evaluates(tmp_path, tokenizer):
    class TripletTrainer(ContrastiveTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return compute_triplet_loss(self.compute_embeddings(model, inputs))

    args = ContrastiveConfig(tmp_path, num_train_epochs=1, learning_rate=0.0, max_grad_norm=0.0, **runs.QUIET)
    trainer = TripletTrainer(tiny.create_model(), args, None, ROWS, ROWS, tokenizer)
    trainer.add_callback(recorder := runs.GradientRecorder())
    training_loss = trainer.train().training_loss
    custom_losses.assert_reference_gradients(recorder.gradients, "function")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(training_loss, rel=1e-4)
    trainer.args.matryoshka_dims = [8]
    with pytest.raises(ContrastiveError, match=r"`matryoshka_dims` applies in `trainer\.loss`"):
        trainer.train()


def test_compute_loss_func_can_be_set_after_construction(tmp_path):
    trainer = runs.create_trainer(tmp_path, ROWS, learning_rate=0.0, max_grad_norm=0.0)
    trainer.compute_loss_func = lambda outputs, labels, num_items_in_batch: compute_triplet_loss(outputs)
    trainer.add_callback(recorder := runs.GradientRecorder())
    trainer.train()
    custom_losses.assert_reference_gradients(recorder.gradients, "function")


def test_parameters_behind_wrapped_bound_method_are_trained(tmp_path):
    module = LearnedTemperatureLoss()
    losses = nn.ModuleDict({"faq": MatryoshkaLoss(module.forward, [8])})
    runs.create_trainer(tmp_path, {"faq": ROWS}, trainer_kwargs={"loss": losses}).train()
    assert module.log_scale != 2.0


def test_batch_exposes_scores_classes_and_teacher_scores(tmp_path):
    triplets = tiny.create_triplets(6)
    scored = [{"s1": row["anchor"], "s2": row["positive"], "score": index / 7} for index, row in enumerate(triplets)]
    (batch,) = record_batches(tmp_path, scored)
    torch.testing.assert_close(batch.labels, torch.arange(6) / 7)
    assert batch.negative.shape == (6, 0, 32) and batch.teacher_scores is None
    (batch,) = record_batches(
        tmp_path, [{"text": row["anchor"], "label": "ab"[i % 2]} for i, row in enumerate(triplets)]
    )
    assert batch.labels.tolist() == [0, 1] * 3
    rows = tiny.add_teacher_scores(ROWS)
    (batch,) = record_batches(tmp_path, rows, bf16=True)
    for actual, row in zip(batch.teacher_scores, rows, strict=True):
        torch.testing.assert_close(actual[~actual.isnan()], torch.tensor(row["pos_scores"] + row["neg_scores"]))
    assert batch.labels is None
    torch.testing.assert_close(batch.anchor.norm(dim=1), torch.ones(32))


def test_loss_that_references_model_is_saved_without_it(tmp_path):
    model, loss = tiny.create_model(), LearnedTemperatureLoss()
    loss.model, loss.teacher = model, nn.Dropout().eval()
    trainer_kwargs = {"loss": loss, "eval_dataset": ROWS}
    runs.create_trainer(
        tmp_path, ROWS, model, None, trainer_kwargs, save_strategy="epoch", eval_strategy="epoch"
    ).train()
    assert list(torch.load(tmp_path / "checkpoint-1/contrastive_state.pt")["loss_state"]) == [
        "user_modules.0.log_scale"
    ]
    assert not loss.teacher.training


def test_model_init_resets_loss_parameters(tmp_path, tokenizer):
    args = ContrastiveConfig(tmp_path, learning_rate=1e-2, **runs.QUIET)
    loss, values = LearnedTemperatureLoss(), []
    trainer = ContrastiveTrainer(None, args, None, ROWS, None, tokenizer, lambda: tiny.create_model(), loss=loss)
    for _ in range(2):
        trainer.train()
        values.append(loss.log_scale.item())
    assert values[0] == values[1] != 2.0


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (InfoNCELoss, {}, "module instance"),
        ({"faq": compute_triplet_loss}, {}, "one entry for each"),
        (compute_triplet_loss, {"temperature": 0.1}, "`temperature=0.1` configures the default loss"),
        (compute_triplet_loss, {"memory_bank_size": 9}, "memory_bank_size=9"),
        (lambda batch: batch.anchor.sum(1), {}, r"scalar tensor .* shape \[32\]"),
        (lambda batch: batch.anchor.sum().detach(), {}, "without gradient"),
    ],
)
def test_invalid_loss_is_rejected(tmp_path, loss, options, message):
    with pytest.raises(ContrastiveError, match=message):
        runs.create_trainer(tmp_path, ROWS, trainer_kwargs={"loss": loss}, **options).train()


@given(st.data())
def test_false_negative_tile_matches_set_intersection(data):
    indices = st.integers(0, 4)
    row_groups = data.draw(st.lists(st.lists(indices, min_size=2, max_size=2), min_size=5, max_size=5))
    memberships = data.draw(st.lists(st.tuples(indices, indices), max_size=8))
    documents = data.draw(st.lists(indices, min_size=5, max_size=5))
    rows, columns = (data.draw(st.lists(indices, min_size=1, max_size=7)) for _ in range(2))
    members, groups = torch.tensor(memberships, dtype=torch.long).view(-1, 2).T
    relation = FalseNegatives(torch.tensor(row_groups), torch.tensor(documents), members, groups, 5)
    expected = [[any((documents[j], group) in memberships for group in row_groups[i]) for j in columns] for i in rows]
    assert relation.get_mask(torch.tensor(rows), torch.tensor(columns)).tolist() == expected

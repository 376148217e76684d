"""Edge cases where the default behavior of transformers, datasets or peft would give an incorrect result."""

import json

import datasets
import pytest
import runs
import tiny
import torch
from datasets import Dataset, DatasetDict
from datasets.distributed import split_dataset_by_node
from peft import LoraConfig
from transformers import AutoModel, TrainerCallback, TrainingArguments

from hf_contrastive import ContrastiveConfig, ContrastiveError, ContrastiveTrainer, Embedder, hold_out, load_data
from hf_contrastive.loading import loader as loading
from hf_contrastive.loading.streams import Stream
from hf_contrastive.models.backbone import load_model
from hf_contrastive.readers.sources import ReadOptions
from hf_contrastive.schema import canonical

ROWS = tiny.create_triplets(64)


def read_two_epochs(rows):
    stream = Stream(rows, ReadOptions())
    return [
        [text for table in stream.read_tables(epoch, 8) for text in table["anchor"].to_pylist()] for epoch in (0, 1)
    ]


def test_stream_reshuffles_each_epoch_unless_subset_depends_on_order():
    shuffled = Dataset.from_list(ROWS).to_iterable_dataset(4).shuffle(seed=0, buffer_size=16)
    first, second = read_two_epochs(shuffled)
    assert first != second and sorted(first) == sorted(second)
    by_index = shuffled.filter(lambda _, index: index % 4, with_indices=True)
    subsets = [by_index, shuffled.skip(16).map(dict), datasets.concatenate_datasets([shuffled.take(16)] * 2)]
    subsets += [split_dataset_by_node(shuffled, rank=0, world_size=size).map(dict) for size in (2, 3)]
    for subset in subsets:
        first, second = read_two_epochs(subset)
        assert first == second
    shard = Dataset.from_list(ROWS).to_iterable_dataset(4).shard(2, 0)
    first, second = read_two_epochs(shard.shuffle(seed=0))
    assert sorted(first) == sorted(second)


def test_cache_key_depends_on_content_not_dataset_fingerprint(monkeypatch):
    for module in (loading, canonical):
        monkeypatch.setattr(module, "IN_MEMORY_ROWS", 0)
    for word in ("old", "new"):
        rows = Dataset.from_list(ROWS).map(lambda _, word=word: {"positive": word}, new_fingerprint="same")
        assert hold_out(load_data(rows))[0][0]["positive"] == [word]


def test_load_data_ignores_columns_excluded_by_format():
    for rows in (Dataset.from_list(ROWS), load_data(ROWS)):
        assert load_data(rows.with_format(None, columns=["anchor", "positive"])).column_names == ["anchor", "positive"]


def test_dataset_dict_trains_on_train_split_only(tmp_path):
    splits = {name: Dataset.from_list(ROWS) for name in ("train", "unsupervised", "test_matched")}
    assert list(runs.create_trainer(tmp_path, DatasetDict(splits)).training_data.datasets) == ["train"]
    assert list(runs.create_trainer(tmp_path, splits).training_data.datasets) == ["train", "unsupervised"]


def test_hyperparameter_search_applies_options_per_trial(tmp_path, bert_directory):
    lora_ranks = []

    class LoraRankRecorder(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            lora_ranks.append(model.active_peft_config.r)

    args = ContrastiveConfig(str(tmp_path), **runs.QUIET, use_peft=True, max_steps=1)
    trainer_kwargs = {"train_dataset": ROWS[:32], "eval_dataset": ROWS[32:], "callbacks": [LoraRankRecorder()]}
    trainer = ContrastiveTrainer(
        args=args, model_init=lambda: AutoModel.from_pretrained(bert_directory), **trainer_kwargs
    )
    with pytest.raises(ContrastiveError, match="compute_objective"):
        trainer.hyperparameter_search()
    best_run = trainer.hyperparameter_search(
        lambda trial: {"lora_r": trial.suggest_int("lora_r", 2 + trial.number, 2 + trial.number)},
        lambda metrics: metrics["eval_ndcg@10"],
        n_trials=2,
        direction="maximize",
    )
    assert lora_ranks == [2, 3] and 0 < best_run.objective <= 1


def test_uniformity_and_alignment_are_minimized(tmp_path):
    assert ContrastiveConfig(metric_for_best_model="uniformity").greater_is_better is False
    args = TrainingArguments(str(tmp_path), metric_for_best_model="eval_alignment")
    with pytest.raises(ContrastiveError, match="greater_is_better=False"):
        ContrastiveTrainer(tiny.create_model(), args, processing_class=tiny.create_tokenizer())


def test_configurations_that_cannot_be_restored_are_rejected(tmp_path, bert_directory):
    with pytest.raises(ContrastiveError, match="loading cannot reproduce"):
        runs.create_trainer(
            tmp_path,
            ROWS,
            bert_directory,
            trainer_kwargs={"peft_config": LoraConfig(init_lora_weights="pissa_niter_2")},
        )
    (model := AutoModel.from_pretrained(bert_directory)).add_adapter(LoraConfig(target_modules=["query"]))
    best_model_options = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
    with pytest.raises(ContrastiveError, match="get_peft_model"):
        runs.create_trainer(tmp_path, ROWS, model, trainer_kwargs={"eval_dataset": ROWS}, **best_model_options).train()
    with pytest.raises(ContrastiveError, match="A stream has no epochs"):
        runs.create_trainer(tmp_path, Dataset.from_list(ROWS).to_iterable_dataset(), max_steps=1, save_strategy="epoch")


def test_modules_to_save_require_float32_base_model(tmp_path, bert_directory):
    options = {"use_peft": True, "lora_target_modules": ["query"], "lora_modules_to_save": ["key"], "max_steps": 1}
    (trainer := runs.create_trainer(tmp_path, ROWS, tiny.create_model().bfloat16(), **options)).train()
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
    with pytest.raises(ContrastiveError, match="need float32 layers"):
        runs.create_trainer(tmp_path, ROWS, bert_directory, frozen_dtype="bfloat16", **options)
    with pytest.raises(ContrastiveError, match="the same dtype"):
        runs.create_trainer(tmp_path, ROWS, bert_directory, use_peft=True, frozen_dtype="float16", bf16=True)


def test_different_tokenizer_pad_id_preserves_saved_position_ids(tmp_path):
    (tokenizer := tiny.create_tokenizer()).pad_token = "[UNK]"
    trainer = runs.create_trainer(tmp_path, ROWS, tiny.create_model("roberta"), tokenizer, max_steps=1, max_length=32)
    trainer.train()
    trainer.save_model()
    assert abs(Embedder.from_pretrained(tmp_path).encode("ba be") - trainer.embedder.encode("ba be")).max() < 1e-5


def test_model_whose_directory_has_no_files_requires_explicit_pooling(tmp_path, tokenizer):
    model = tiny.create_model()
    model.name_or_path = str(tmp_path)
    with pytest.raises(ContrastiveError, match="not the model's directory"):
        Embedder(model, tokenizer)
    assert Embedder(model, tokenizer, pooling="cls").settings.pooling == "cls"


def test_adapter_base_model_loads_at_saved_revision(tmp_path, bert_directory, monkeypatch):
    runs.create_trainer(tmp_path, ROWS, bert_directory, use_peft=True).save_model()
    path, revisions, original_load = tmp_path / "adapter_config.json", [], AutoModel.from_pretrained
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": "v1"}))

    def record_revision(*args, **kwargs):
        revisions.append(kwargs["revision"])
        return original_load(*args, **kwargs)

    monkeypatch.setattr(AutoModel, "from_pretrained", record_revision)
    load_model(tmp_path)
    assert revisions == ["v1"]

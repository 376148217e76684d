"""The arguments and models that the trainer accepts."""

from dataclasses import dataclass

import numpy as np
import pytest
import runs
import tiny
import torch
from sentence_transformers import SentenceTransformerTrainingArguments
from transformers import Seq2SeqTrainingArguments, TrainingArguments

from hf_contrastive import ContrastiveConfig, ContrastiveError, ContrastiveTrainer, Embedder

ROWS = tiny.create_triplets(8)


def create_trainer(args):
    return ContrastiveTrainer(tiny.create_model(), args, train_dataset=ROWS, processing_class=tiny.create_tokenizer())


@pytest.mark.parametrize(
    ("arguments_class", "name", "value"),
    [
        (SentenceTransformerTrainingArguments, "prompts", "ba "),
        (SentenceTransformerTrainingArguments, "learning_rate_mapping", {"embeddings": 1.0}),
        (Seq2SeqTrainingArguments, "sortish_sampler", True),
    ],
)
def test_field_for_another_trainer_is_rejected_by_name(tmp_path, arguments_class, name, value):
    create_trainer(arguments_class(str(tmp_path), **runs.QUIET))
    with pytest.raises(ContrastiveError, match=f"`{name}="):
        create_trainer(arguments_class(str(tmp_path), **runs.QUIET, **{name: value}))


@pytest.mark.parametrize("parent", [TrainingArguments, ContrastiveConfig])
def test_script_level_fields_are_kept(tmp_path, parent):
    @dataclass
    class ScriptArguments(parent):
        data_path: str = ""

    assert create_trainer(ScriptArguments(str(tmp_path), data_path="a.csv", **runs.QUIET)).args.data_path == "a.csv"


def test_option_edited_in_place_is_applied(tmp_path):
    options = {"dataset_prompts": {"faq": "ba "}, "matryoshka_dims": [8]}
    trainer = runs.create_trainer(tmp_path, {"faq": ROWS, "other": ROWS}, **options)
    trainer.args.dataset_prompts["faq"] = "do "
    trainer.args.matryoshka_dims.append(4)
    assert trainer.training_data.tokenized.datasets[0].query_prompt == "do "
    assert trainer.embedder.settings.matryoshka_dims == [8, 4]


def test_end_token_trains_when_it_is_the_pad_token(tmp_path):
    model, tokenizer = tiny.create_model("llama"), tiny.create_tokenizer(decoder=True)
    model.config.pad_token_id = tokenizer.eos_token_id
    (padded := type(model)(model.config)).load_state_dict(model.state_dict())
    assert padded.get_input_embeddings().padding_idx == tokenizer.eos_token_id
    (expected,), (actual,) = (runs.record_gradients(tmp_path, ROWS, item, tokenizer) for item in (model, padded))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("family", ["bert", "llama", "mpnet"])
@pytest.mark.parametrize("options", [{"mlp_head": True, "memory_bank_size": 8}, {"use_peft": True, "pooling": "last"}])
def test_float64_model_trains_and_saves(tmp_path, family, options):
    model = tiny.create_model(family, dropout=0.1).double()
    expected = Embedder(tiny.create_model(family), tiny.create_tokenizer()).encode(["ba do", "fa"])
    np.testing.assert_allclose(Embedder(model, tiny.create_tokenizer()).encode(["ba do", "fa"]), expected, atol=1e-5)
    trainer = runs.create_trainer(tmp_path, ROWS, model, None, {"eval_dataset": ROWS}, max_steps=2, **options)
    trainer.train()
    trainer.save_model()
    np.testing.assert_allclose(
        Embedder.from_pretrained(tmp_path).encode("ba"), trainer.embedder.encode("ba"), atol=1e-5
    )

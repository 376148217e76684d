"""Uploads through the real client, to a fake Hub server."""

import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import fake_hub
import numpy as np
import pytest
import runs
import tiny
import torch
from fake_hub import READ_TOKEN, WRITE_TOKEN
from huggingface_hub import ModelCard, constants
from sentence_transformers import SentenceTransformer

from hf_contrastive import ContrastiveError, Embedder
from hf_contrastive.export import hub_errors

ROWS, TEXTS = tiny.create_translations(24), ["ba do fi", "ko"]
SERVING_FILES = {
    *("README.md", "contrastive_history.json", "tokenizer.json", "tokenizer_config.json", "modules.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"),
    "contrastive_upload.json",
}
FULL_MODEL_FILES = {"config.json", "model.safetensors"}
ADAPTER_FILES = {"adapter_config.json", "adapter_model.safetensors"}


@pytest.fixture
def delays(monkeypatch):
    """Record the backoff delays instead of sleeping."""
    recorded = []
    monkeypatch.setattr(hub_errors, "time", SimpleNamespace(sleep=recorded.append))
    return recorded


@pytest.fixture
def hub(monkeypatch, tmp_path, delays):
    with fake_hub.FakeHub(constants.ENDPOINT) as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield server
        server.shutdown()


def train_model(directory, model, trainer_kwargs=None, **options):
    options = {"learning_rate": 1e-2, "per_device_train_batch_size": 8, "query_prompt": "ba: "} | options
    trainer = runs.create_trainer(directory, ROWS, model, trainer_kwargs=trainer_kwargs, **options)
    trainer.train()
    return trainer


def assert_loaders_match_trainer(name, trainer):
    expected = trainer.embedder.encode(TEXTS, "query")
    np.testing.assert_allclose(Embedder.from_pretrained(name).encode(TEXTS, "query"), expected, atol=1e-5)
    np.testing.assert_allclose(SentenceTransformer(str(name)).encode_query(TEXTS), expected, atol=1e-5)


def write_files(files, directory):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def test_push_to_hub_uploads_only_model_files_to_private_repository(hub, tmp_path, bert_directory, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    trainer = train_model(
        tmp_path / "out", bert_directory, {"eval_dataset": ROWS}, hub_token=WRITE_TOKEN, save_strategy="epoch"
    )
    for unrelated_file in ("pairs.csv", "notes.py", "vocab.txt"):
        (tmp_path / "out" / unrelated_file).write_text("private")
    trainer.push_to_hub(license="mit", tags="faq")
    repository = hub.repositories["tester/out"]
    assert repository.private and set(repository.files) == SERVING_FILES | FULL_MODEL_FILES
    assert b"license: mit" in repository.files["README.md"] and b"'tester/out'" in repository.files["README.md"]
    for secret in (WRITE_TOKEN, str(tmp_path.parent), ROWS[0]["anchor"]):
        assert not any(secret.encode() in content for content in repository.files.values())
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert_loaders_match_trainer("tester/out", trainer)


def test_save_model_uses_hub_options_set_after_trainer_creation(hub, tmp_path, bert_directory, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    trainer = train_model(tmp_path / "out", bert_directory)
    trainer.args.push_to_hub, trainer.args.hub_token = True, WRITE_TOKEN
    trainer.save_model()
    assert set(hub.repositories["tester/out"].files) == SERVING_FILES | FULL_MODEL_FILES
    assert WRITE_TOKEN.encode() not in (tmp_path / "out/training_args.bin").read_bytes()


@pytest.mark.parametrize(
    ("strategy", "checkpoints"),
    [("end", None), ("every_save", []), ("checkpoint", ["last-checkpoint"]), ("all_checkpoints", [2, 3])],
)
def test_hub_strategy_uploads_loadable_model_during_training(hub, tmp_path, bert_directory, strategy, checkpoints):
    options = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "hub_always_push": True}
    options |= {"push_to_hub": True, "hub_strategy": strategy, "hub_model_id": "team/model", "hub_private_repo": False}
    trainer = train_model(tmp_path / "out", bert_directory, **options)
    repository = hub.repositories["team/model"]
    assert not repository.private and len(repository.commits) == (0 if checkpoints is None else 2)
    if checkpoints is not None:
        assert_loaders_match_trainer(write_files(repository.files, tmp_path / "intermediate"), trainer)
        names = {name.partition("/")[0] for name in repository.files.keys() - SERVING_FILES - FULL_MODEL_FILES}
        assert names == {name if isinstance(name, str) else f"checkpoint-{name}" for name in checkpoints}
        assert not any(name.endswith(".bin") for name in repository.files)
    if checkpoints:
        (checkpoint,) = write_files(repository.commits[0], tmp_path / "first").glob("*checkpoint*")
        resumed = runs.create_trainer(
            tmp_path / "resumed",
            ROWS,
            bert_directory,
            learning_rate=1e-2,
            per_device_train_batch_size=8,
            query_prompt="ba: ",
        )
        resumed.train(checkpoint)
        assert torch.equal(runs.flatten_weights(resumed.model), runs.flatten_weights(trainer.model))
    trainer.save_model()
    assert_loaders_match_trainer("team/model", trainer)


def test_push_to_hub_merges_adapter_only_when_base_model_is_local(hub, tmp_path, bert_directory, cli):
    assert cli("push", bert_directory, "base")[0] == 0
    for base, weights in (("tester/base", ADAPTER_FILES), (bert_directory, FULL_MODEL_FILES)):
        trainer = train_model(tmp_path / Path(base).name, base, use_peft=True, hub_model_id="tuned")
        trainer.push_to_hub()
        files = hub.repositories["tester/tuned"].files
        assert set(files) == SERVING_FILES | weights
        assert (b"base_model: tester/base" in files["README.md"]) == (weights == ADAPTER_FILES)
        assert not any(bert_directory.encode() in content for content in files.values())
        assert_loaders_match_trainer("tester/tuned", trainer)


def test_uploaded_checkpoint_contains_no_local_path(hub, tmp_path, bert_directory):
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True, "use_peft": True}
    train_model(
        tmp_path / "out", bert_directory, {"eval_dataset": ROWS}, push_to_hub=True, hub_strategy="checkpoint", **options
    )
    files = hub.repositories["tester/out"].files
    assert "last-checkpoint/adapter_config.json" in files
    assert [name for name, content in files.items() if str(tmp_path.parent).encode() in content] == []


@pytest.mark.parametrize(("readme", "is_uploaded"), [(b"---\nlicense: mit\n---\nMy card", True), (b"My notes", False)])
def test_push_to_hub_uploads_user_readme_only_with_card_metadata(hub, tmp_path, bert_directory, readme, is_uploaded):
    trainer = train_model(tmp_path / "out", bert_directory)
    (tmp_path / "out/README.md").write_bytes(readme)
    trainer.push_to_hub()
    assert (hub.repositories["tester/out"].files["README.md"] == readme) == is_uploaded


@pytest.mark.parametrize(("token", "message"), [(None, "needs a token"), ("hf_wrong", "401"), (READ_TOKEN, "403")])
def test_trainer_rejects_invalid_credentials_before_training(hub, tmp_path, monkeypatch, token, message):
    hub.repositories["tester/out"] = fake_hub.Repository(private=True)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(ContrastiveError, match=message):
        runs.create_trainer(tmp_path, ROWS, push_to_hub=True, hub_model_id="tester/out", hub_token=token)


def test_trainer_rejects_public_repository_when_private_is_requested(hub, tmp_path):
    hub.repositories["tester/out"] = fake_hub.Repository(private=False)
    with pytest.raises(ContrastiveError, match="is public"):
        runs.create_trainer(tmp_path, ROWS, push_to_hub=True, hub_model_id="out", hub_private_repo=True)


@pytest.mark.parametrize(("failure_mode", "cause"), [("reject", "storage limit"), ("disconnect", "disconnected")])
def test_failed_upload_keeps_saved_model_and_reports_retry_command(
    hub, tmp_path, bert_directory, cli, failure_mode, cause
):
    hub.failure_mode, directory, data = (
        failure_mode,
        tmp_path / "my model",
        runs.write_jsonl(tmp_path / "rows.jsonl", ROWS),
    )
    flags = ["--push_to_hub", "--hub_model_id", "out", "--hub_revision", "trial", "--save_strategy", "epoch"]
    exit_code, _, log = cli("train", "--model", bert_directory, "--train_data", data, "--output_dir", directory, *flags)
    error = log[log.index("Error: ") :].splitlines()
    assert exit_code == 1 and cause in error[0] and (directory / "checkpoint-3").exists()

    hub.failure_mode = None
    assert cli(*shlex.split(error[1].partition("run: hf-contrastive ")[2]))[0] == 0
    repository = hub.repositories["tester/out"]
    assert not repository.files
    actual = Embedder.from_pretrained(write_files(repository.branches["trial"], tmp_path / "downloaded")).encode(TEXTS)
    np.testing.assert_array_equal(actual, Embedder.from_pretrained(directory).encode(TEXTS))


def create_remote_repository(hub, files):
    hub.repositories["tester/out"] = fake_hub.Repository(private=False, branches={"main": dict(files)})
    return hub.repositories["tester/out"]


@pytest.mark.parametrize("revision", [None, "trial"])
@pytest.mark.parametrize("name", ["model.safetensors", "README.md", "contrastive_upload.json"])
def test_trainer_rejects_derived_repository_with_other_files_before_training(hub, tmp_path, name, revision):
    repository = create_remote_repository(hub, {name: b"other"})
    with pytest.raises(ContrastiveError, match="`hub_model_id='tester/out'`"):
        runs.create_trainer(tmp_path / "out", ROWS, push_to_hub=True, hub_revision=revision)
    assert repository.branches == {"main": {name: b"other"}}


@pytest.mark.parametrize(("parent", "save_strategy"), [("first", "no"), ("first", "epoch"), ("second", "epoch")])
def test_second_run_replaces_repository_only_when_named(hub, tmp_path, bert_directory, parent, save_strategy):
    train_model(tmp_path / "first/out", bert_directory, save_strategy=save_strategy).push_to_hub()
    expected = dict(hub.repositories["tester/out"].files)
    trainer = train_model(tmp_path / parent / "out", bert_directory, save_strategy=save_strategy, seed=1)
    with pytest.raises(ContrastiveError, match="this run did not upload"):
        trainer.push_to_hub()
    assert hub.repositories["tester/out"].files == expected
    trainer.args.hub_model_id = "out"
    trainer.push_to_hub()
    assert_loaders_match_trainer("tester/out", trainer)


def test_trainer_pushes_repeatedly_to_derived_repository_until_weights_are_replaced(hub, tmp_path, bert_directory):
    repository = create_remote_repository(hub, {".gitattributes": b""})
    trainer = train_model(tmp_path / "out", bert_directory)
    trainer.push_to_hub()
    trainer.train()
    trainer.push_to_hub(token=WRITE_TOKEN)
    assert len(repository.commits) == 2
    repository.files["model.safetensors"] = b"other"
    with pytest.raises(ContrastiveError, match="this run did not upload"):
        trainer.push_to_hub()
    assert repository.files["model.safetensors"] == b"other"


@pytest.mark.parametrize("is_downloaded", [False, True])
def test_resumed_run_pushes_to_derived_repository(hub, tmp_path, bert_directory, is_downloaded):
    options = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "save_strategy": "steps", "save_steps": 2}
    options |= {"learning_rate": 1e-2, "per_device_train_batch_size": 8, "query_prompt": "ba: "}
    train_model(tmp_path / "out", bert_directory, **options)
    repository, parent = hub.repositories["tester/out"], tmp_path
    if is_downloaded:
        shutil.rmtree(tmp_path / "out")
        parent = write_files(repository.files, tmp_path / "download/out").parent
    trainer = runs.create_trainer(tmp_path / "out", ROWS, bert_directory, **options)
    trainer.train(parent / "out/checkpoint-2")
    trainer.save_model()
    assert len(repository.commits) == 4


def test_push_deletes_stale_model_files_and_keeps_unrelated_files(hub, bert_directory, cli):
    stale_names = {
        *("pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "tf_model.h5"),
        *("model-00001-of-00002.safetensors", "model.safetensors.index.json", "model.fp16.safetensors", "model.onnx"),
        *("onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_qint8_avx512.onnx", "onnx/model_O4.onnx.data"),
        *("openvino/openvino_model.xml", "openvino/openvino_model_qint8_quantized.bin", "flax_model.msgpack"),
        *("adapter_model.bin", "adapter_config.json", "added_tokens.json", "special_tokens_map.json"),
    }
    unrelated_names = {
        *("model_v1/model.safetensors", "model_v1/config.json", "model_backup.safetensors", "v1/onnx/model.onnx"),
        *("onnx/reranker.onnx", "onnx/models/model.onnx", "openvino/notes.xml", "train.py", ".gitattributes"),
    }
    repository = create_remote_repository(hub, dict.fromkeys(stale_names | unrelated_names, b"old"))
    assert cli("push", bert_directory, "out")[0] == 0
    assert set(repository.files) == SERVING_FILES | FULL_MODEL_FILES | unrelated_names


def test_checkpoint_upload_keeps_unrelated_files_in_its_directory(hub, tmp_path, bert_directory):
    files = {"last-checkpoint/notes.txt": b"notes", "last-checkpoint/scaler.pt": b"old"}
    repository = create_remote_repository(hub, files)
    options = {"push_to_hub": True, "hub_model_id": "out", "hub_strategy": "checkpoint", "save_strategy": "epoch"}
    train_model(tmp_path / "out", bert_directory, **options)
    assert files.keys() & repository.files.keys() == {"last-checkpoint/notes.txt"}


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("is_edited", [True, False])
def test_push_replaces_card_unless_edited_on_hub(hub, tmp_path, bert_directory, is_edited, has_manifest):
    trainer = train_model(tmp_path / "out", bert_directory, hub_model_id="out")
    trainer.push_to_hub()
    repository = hub.repositories["tester/out"]
    if not has_manifest:
        del repository.files["contrastive_upload.json"]
    if is_edited:
        repository.files["README.md"] += b"My paragraph"
    for license_name in ("mit", "apache-2.0"):
        previous_card = repository.files["README.md"]
        trainer.push_to_hub(license=license_name)
        assert (repository.files["README.md"] == previous_card) == is_edited


def test_push_keeps_card_edited_during_upload(hub, bert_directory, cli):
    repository = create_remote_repository(hub, {})
    hub.before_commit = lambda: repository.files.update({"README.md": b"My card"})
    assert cli("push", bert_directory, "out")[0] == 0
    assert repository.files["README.md"] == b"My card" and "model.safetensors" in repository.files


def test_push_merges_metadata_of_card_without_text(hub, bert_directory, cli):
    repository = create_remote_repository(hub, {"README.md": b"---\r\nlicense: mit\r\ntags: [faq]\r\n---\r\n"})
    for _ in range(2):
        assert cli("push", bert_directory, "out")[0] == 0
        card = ModelCard(repository.files["README.md"].decode())
        assert card.data.license == "mit" and {"faq", "hf_contrastive"} <= set(card.data.tags)
        assert "## Usage" in card.text


@pytest.mark.parametrize("path_part", ["repos/create", "auth-check", "revision", "branch", "validate-yaml", "commit"])
def test_push_retries_transient_errors_with_backoff(hub, bert_directory, cli, delays, path_part):
    hub.transient_errors[path_part] = [(429, {}), (500, {}), (503, {})]
    assert cli("push", bert_directory, "out", "--revision", "trial")[0] == 0
    assert delays == [1, 2, 4] and len(hub.repositories["tester/out"].commits) == 1


def test_push_waits_for_requested_delay_and_stops_after_last_retry(hub, bert_directory, cli, delays):
    responses = [(429, {"Retry_After": 20}), (429, {"RateLimit": '"api";r=0;t=55'})]
    hub.transient_errors["commit"] = responses + [(502, {})] * 5
    exit_code, _, log = cli("push", bert_directory, "out")
    assert exit_code == 1 and "failed: 502" in log[log.index("Error: ") :] and delays == [20, 56, 4, 8, 16, 32]


def test_rejected_card_reports_every_reason_without_retry(hub, bert_directory, cli, delays):
    hub.card_errors = ['"license" must be one of:\nmit, apache-2.0', '"language[0]" must be an ISO 639 code']
    exit_code, _, log = cli("push", bert_directory, "out")
    assert exit_code == 1 and "README.md" in log and not delays
    assert all(reason in log for reason in hub.card_errors)


def test_resumed_run_without_new_checkpoint_pushes_to_derived_repository(hub, tmp_path, bert_directory):
    train_model(tmp_path / "first/out", bert_directory, save_strategy="steps", save_steps=2).push_to_hub()
    checkpoint = str(tmp_path / "first/out/checkpoint-2")
    train_model(tmp_path / "out", bert_directory, save_strategy="no", resume_from_checkpoint=checkpoint).push_to_hub()
    assert len(hub.repositories["tester/out"].commits) == 2


def test_upload_includes_tokenizer_module_in_model_and_checkpoint(hub, tmp_path):
    options = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "epoch"}
    train_model(tmp_path / "out", tiny.create_model("qwen2"), **options)
    expected = {"tokenization_generic.py", "last-checkpoint/tokenization_generic.py"}
    assert expected <= hub.repositories["tester/out"].files.keys()


def test_second_run_on_derived_repository_is_rejected_before_first_step(hub, tmp_path, bert_directory):
    options = {"push_to_hub": True, "save_strategy": "epoch"}
    train_model(tmp_path / "out", bert_directory, **options)
    trainer = runs.create_trainer(tmp_path / "out", ROWS, bert_directory, **options)
    with pytest.raises(ContrastiveError, match="this run did not upload"):
        trainer.train()
    assert trainer.state.global_step == 0
    trainer.args.hub_model_id = "out"
    trainer.train()
    assert len(hub.repositories["tester/out"].commits) == 2

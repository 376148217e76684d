import multiprocessing
import os
import socket
import tempfile
from pathlib import Path

# Set before importing the libraries, so tests inherit no Hub settings, stay offline and do not use the user's cache.
for _name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_"))]:
    del os.environ[_name]
_home = tempfile.TemporaryDirectory(prefix="hf-contrastive-tests-")
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
# Upload tests disable offline mode, so point the endpoint at the loopback port of their fake Hub server.
with socket.create_server(("127.0.0.1", 0)) as _probe:
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{_probe.getsockname()[1]}", HF_HUB_DISABLE_XET="1")
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
# Otherwise each dataloader worker imports the libraries again, in every epoch. `runs` imports all of them.
multiprocessing.set_forkserver_preload(["runs"])

import pytest  # noqa: E402
import tiny  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.create_tokenizer()


@pytest.fixture(scope="session")
def bert_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("bert"), dropout=0.1)


@pytest.fixture
def cuda_operators():
    from fake_kernels import register_on_cpu

    with register_on_cpu():
        yield


@pytest.fixture
def cli(capsys, caplog):
    """Return a function that runs a command in process and returns (exit code, stdout, stderr and log)."""
    from hf_contrastive.cli import main

    def run_command(*argv):
        caplog.clear()
        exit_code = main([str(argument) for argument in argv])
        captured = capsys.readouterr()
        return exit_code, captured.out, captured.err + caplog.text

    return run_command

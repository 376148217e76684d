"""`hf-contrastive push`."""

from pathlib import Path

from .options import CommandParser, disable_transformers_progress_bars


def main(argv: list[str]) -> None:
    parser = CommandParser("push")
    parser.add_argument("directory", type=Path, help="a saved model or a checkpoint")
    parser.add_argument("repository", help="NAME or OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="make a new repository public")
    parser.add_argument("--revision", help="the branch; default: main")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code from the model's repository")
    options = parser.parse_args(argv)
    directory, trust_remote_code = options.directory, options.trust_remote_code
    if not directory.is_dir():
        parser.error(f"{directory} is not a directory")

    from ..embedder import Embedder
    from ..export.hub import Repository
    from ..export.standalone import create_artifact, is_unmodified_export
    from ..log import logger
    from ..training.publishing import find_run_id

    disable_transformers_progress_bars()
    artifact = create_artifact(Embedder.from_pretrained(directory, device="cpu", trust_remote_code=trust_remote_code))
    repository = Repository(options.repository, None, False if options.public else None, trust_remote_code)
    with_onnx = is_unmodified_export(directory)
    upload = repository.push_model(
        artifact, directory, "Upload the model", options.revision, with_onnx=with_onnx, run_id=find_run_id(directory)
    )
    logger.info(f"Uploaded to {repository.name}: {upload.result().commit_url}")

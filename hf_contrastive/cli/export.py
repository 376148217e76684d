"""`hf-contrastive export`."""

from .options import CommandParser, add_source_options, disable_transformers_progress_bars


def main(argv: list[str]) -> None:
    parser = CommandParser("export")
    parser.add_argument("source", help="a model or an adapter: a directory or a Hub model ID")
    parser.add_argument("destination", help="a new or empty directory, or an earlier export of the same source")
    parser.add_argument("--onnx", action="store_true", help="also write onnx/model.onnx; requires the onnx extra")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code from the model's repository")
    add_source_options(parser)
    options = parser.parse_args(argv)

    from ..export.standalone import export_model
    from ..log import logger

    disable_transformers_progress_bars()
    difference = export_model(**vars(options))
    logger.info(f"Exported to {options.destination}. Its embeddings are within {difference:.1e} of the source's.")

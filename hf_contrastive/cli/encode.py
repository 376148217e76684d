"""`hf-contrastive encode`."""

from pathlib import Path

from ..errors import ContrastiveError, create_option_error
from .options import CommandParser, add_encoding_option, add_model_options, load_embedder


def main(argv: list[str]) -> None:
    parser = CommandParser("encode")
    parser.add_argument("file", nargs="?", help="a text file; line n becomes row n")
    parser.add_argument("--input", help="the text file, as a flag")
    parser.add_argument("--output", required=True, type=Path, help="the .npy file to write")
    parser.add_argument("--role", choices=("query", "document"), help="required if the model's two prompts differ")
    add_encoding_option(parser)
    add_model_options(parser)
    options = parser.parse_args(argv)
    if bool(options.file) == bool(options.input):
        parser.error("pass exactly one text file, as an argument or with --input")

    import numpy as np

    from ..log import logger
    from ..output.files import stage_file
    from ..readers.decoding import describe_encoding, read_lines
    from ..readers.files import detect_format

    path = Path(options.file or options.input)
    if detect_format(path, options.encoding) != ".txt":
        fix = "Save one column, without its header, as a .txt file."
        raise ContrastiveError(f"{path} is a table, but encode reads one text per line. {fix}")
    if options.output.suffix != ".npy":
        raise create_option_error("output", str(options.output), "a path that ends in .npy")
    texts = [line.rstrip("\n") for line in read_lines(path, options.encoding)]
    if description := describe_encoding(path, options.encoding):
        logger.info(description)
    while texts and not texts[-1].strip():
        texts.pop()
    if not texts:
        raise ContrastiveError(f"{path} has no text. Pass a file with one text per line.")
    if blank_count := sum(not text.strip() for text in texts):
        logger.warning(f"{blank_count:,} lines are blank. They are encoded too, so that row n corresponds to line n.")
    with stage_file(options.output, inputs=[path]) as staging_path:
        embeddings = load_embedder(options.model, options).encode(texts, options.role, show_progress_bar=True)
        with staging_path.open("wb") as file:
            # `np.save` ignores a failure to write its last buffer, so a full disk would truncate the file silently.
            embeddings = np.ascontiguousarray(embeddings)
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(embeddings))
            file.write(embeddings.data)
    logger.info(f"Wrote {len(embeddings):,} embeddings of dimension {embeddings.shape[1]} to {options.output}.")

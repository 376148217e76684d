"""`hf-contrastive mine`."""

import json
from argparse import Namespace
from pathlib import Path

from ..errors import ContrastiveError, create_option_error, format_option
from ..output.files import stage_file
from .options import CommandParser, add_model_options, add_read_options, add_source_options, load_embedder


def main(argv: list[str]) -> None:
    parser = CommandParser("mine")
    parser.add_argument("--data", "--train_data", required=True, help="a file, directory, glob or Hub dataset ID")
    parser.add_argument("--output", required=True, type=Path, help="the .jsonl file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output file")
    parser.add_argument("--num_negatives", type=int, default=3, help="per row; default: 3")
    max_share_help = "skip candidates above this fraction of the positive's score, or none; default: 0.95"
    parser.add_argument("--max_share", type=parse_limit, default=0.95, help=max_share_help)
    parser.add_argument("--range_min", type=int, default=0, help="skip this many of the most similar candidates")
    parser.add_argument("--range_max", type=int, help="sample at random from the ranks up to this one")
    parser.add_argument("--corpus", help="additional passages to search: a file or a BEIR directory")
    parser.add_argument("--held_out", nargs="+", default=[], help="dev and test data, whose passages are not mined")
    parser.add_argument("--cross_encoder", help="a reranker that filters the candidates and writes teacher scores")
    parser.add_argument("--seed", type=int, default=0)
    add_model_options(parser)
    add_source_options(parser, "cross_encoder")
    add_read_options(parser)
    options = parser.parse_args(argv)
    if options.output.suffix != ".jsonl":
        raise create_option_error("output", str(options.output), "a path that ends in .jsonl")
    if options.output.exists() and not options.overwrite:
        raise ContrastiveError(f"{format_option('output', options.output)} exists. Add --overwrite to replace it.")

    from ..log import logger

    with stage_file(options.output, inputs=[options.data, options.corpus, *options.held_out]) as staging_path:
        row_count = _write_mined_rows(options, staging_path)
    logger.info(f"Wrote {row_count:,} rows to {options.output}.")


def _write_mined_rows(options: Namespace, path: Path) -> int:
    """Mine negatives, write the rows to `path`, and return their count."""
    from ..loading.loader import load_held_out, load_source
    from ..mining.dataset import mine_hard_negatives
    from ..readers.files import SplitSelector
    from ..readers.sources import ReadOptions
    from ..schema.canonical import iterate_tables

    read_options = ReadOptions.from_attributes(options)
    dataset = load_source(options.data, read_options, SplitSelector.from_name(options.split), options.data_config)
    held_out = [split for path in options.held_out for split in load_held_out(path, read_options)]
    names = ("num_negatives", "max_share", "range_min", "range_max", "corpus", "cross_encoder", "seed")
    mining_options = {
        name: getattr(options, name) for name in (*names, "cross_encoder_revision", "cross_encoder_subfolder")
    }
    mined = mine_hard_negatives(dataset, load_embedder(options.model, options), held_out=held_out, **mining_options)

    with path.open("w", encoding="utf-8") as file:
        for table in iterate_tables(mined):
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in table.to_pylist())
    return len(mined)


def parse_limit(text: str) -> float:
    """Parse an upper limit, where `none` means infinity."""
    return float("inf" if text.lower() == "none" else text)

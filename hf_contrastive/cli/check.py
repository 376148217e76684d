"""`hf-contrastive check`."""

from typing import Any

from .options import CommandParser, add_model_options, add_read_options, load_embedder


def main(argv: list[str]) -> None:
    parser = CommandParser("check")
    parser.add_argument("data", help="a file, directory, glob or Hub dataset ID")
    parser.add_argument("--eval_data", help="evaluation data to check for overlap")
    add_model_options(parser, required=False)
    add_read_options(parser)
    options = parser.parse_args(argv)
    if options.eval_data and not options.model:
        parser.error("--eval_data requires --model, because overlap is computed on tokens")

    from ..data.diagnostics import describe_overlap, diagnose_dataset
    from ..data.tokenized_dataset import TokenizedDataset, attach_prompts
    from ..loading.loader import load_source
    from ..readers.files import SplitSelector
    from ..readers.sources import ReadOptions
    from ..schema.canonical import DatasetMetadata, get_metadata

    read_options, splits = ReadOptions.from_attributes(options), SplitSelector.from_name(options.split)
    dataset = load_source(options.data, read_options, splits, options.data_config, log_summary=False)
    metadata = get_metadata(dataset) or DatasetMetadata(options.data)
    print(*metadata.roles, f"Rows: {len(dataset):,}", metadata.format_skipped() or "Skipped rows: none.", sep="\n")
    for warning in metadata.warnings:
        print(f"Warning: {warning}")
    for index in sorted({0, len(dataset) // 2, len(dataset) - 1}):
        print(f"Row {index + 1:,}:")
        for name, value in dataset[index].items():
            print(f"  {name}: {_format_cell(value)}")
    if not options.model:
        print("Add --model for token lengths, truncation, [UNK], repeated rows and overlap.")
        return

    embedder = load_embedder(options.model, options)

    def tokenize_rows(rows: Any) -> TokenizedDataset:
        return TokenizedDataset([attach_prompts(rows, embedder.settings, options.query_prompt)], embedder.tokenize)

    tokenized = tokenize_rows(dataset)
    prompts = (embedder.settings.query_prompt, embedder.settings.document_prompt)
    diagnostics = diagnose_dataset(tokenized, tokenized.spans[0], embedder.tokenize, prompts)
    print(f"With a limit of {embedder.settings.max_length} tokens:", *diagnostics.texts, sep="\n  ")
    print(f"Repeated rows: {diagnostics.duplicate_row_count:,}")
    print(f"Rows with a positive that is also their negative: {diagnostics.contradicting_row_count:,}")
    if options.eval_data:
        eval_dataset = load_source(options.eval_data, read_options, SplitSelector(("dev", "test")), lenient=True)
        print(describe_overlap(tokenized, tokenize_rows(eval_dataset)) or "No overlap with the evaluation data.")
    for warning in diagnostics.get_warnings():
        print(f"Warning: {warning}")
    diagnostics.check_unknown_tokens()


def _format_cell(value: Any) -> str:
    from ..readers.values import truncate_text

    if not isinstance(value, list):
        return truncate_text(str(value), 120)
    text = " | ".join(map(_format_cell, value[:2]))
    return f"{text} | and {len(value) - 2} more" if len(value) > 2 else text

"""Flags that the commands share. torch and transformers are imported lazily, so that `--help` is fast."""

import argparse
from typing import Any, NoReturn

from ..embedding_config import POOLINGS
from ..errors import ContrastiveError, suggest_nearest

COMMANDS = {
    "demo": "fine-tune a small model on Python's docstrings and compare it with the base model",
    "train": "fine-tune a model on your data",
    "check": "show how data will be read and tokenized",
    "mine": "add hard negatives to your data",
    "evaluate": "evaluate a model, or compare two",
    "sweep": "run a grid search and keep the best model",
    "plan": "estimate the memory and step time of batch sizes",
    "encode": "encode each line of a text file as an embedding",
    "export": "write a standalone model, with its adapter merged",
    "push": "upload a saved model to the Hub",
}
# Python keywords whose flag has another name.
FLAG_NAMES = {"config": "data_config", "dataset": "data"}


class CommandParser(argparse.ArgumentParser):
    """Raises a short `ContrastiveError` for an invalid argument, instead of printing the full usage."""

    def __init__(self, command: str, **kwargs: Any) -> None:
        description = COMMANDS[command][0].upper() + COMMANDS[command][1:] + "."
        super().__init__(f"hf-contrastive {command}", description=description, allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        flag = message.removeprefix("unrecognized arguments: ").split()[0].partition("=")[0]
        suggestion = suggest_nearest(flag, self._option_string_actions) if flag.startswith("--") else ""
        raise ContrastiveError(f"{message}.{suggestion} See {self.prog} --help.")


def add_source_options(parser: CommandParser, model_option: str = "") -> None:
    """Add `--revision` and `--subfolder`, with the prefix `model_option` for a command's second model."""
    prefix, model = (f"{model_option}_", f"--{model_option}") if model_option else ("", "the model")
    parser.add_argument(f"--{prefix}revision", help=f"the Hub branch, tag or commit of {model}; default: main")
    parser.add_argument(f"--{prefix}subfolder", help=f"the directory of {model} within its repository or path")


def add_model_options(parser: CommandParser, required: bool = True) -> None:
    parser.add_argument("--model", required=required, help="a directory or a Hub model ID")
    add_source_options(parser)
    parser.add_argument("--pooling", choices=POOLINGS, help="default: as saved with the model")
    parser.add_argument("--max_length", type=int, help="truncate each text to this many tokens; default: as saved")
    parser.add_argument("--query_prompt", help="default: as saved")
    parser.add_argument("--document_prompt", help="default: as saved")
    parser.add_argument("--truncate_dim", type=int, help="truncate each embedding to this many dimensions")
    parser.add_argument("--device", help="such as cpu or cuda:1; default: an accelerator if available")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code from the model's repository")


def load_embedder(model: str, options: argparse.Namespace, prefix: str = "") -> Any:
    """Return an `Embedder` for `model`, configured by the flags of `add_model_options`.

    `prefix` selects the flags that hold its revision and subfolder, such as `baseline_`.
    """
    from ..embedder import Embedder

    disable_transformers_progress_bars()
    config_names = ("pooling", "max_length", "query_prompt", "document_prompt", "truncate_dim")
    names = (*config_names, "device", "dtype", "trust_remote_code")
    source = {name: getattr(options, prefix + name) for name in ("revision", "subfolder")}
    return Embedder.from_pretrained(model, **source, **{name: getattr(options, name) for name in names})


def add_read_options(parser: CommandParser) -> None:
    parser.add_argument("--split", help="the split to read, if the data has several")
    parser.add_argument("--data_config", help="the configuration of a Hub dataset")
    for role in ("anchor", "positive", "negative", "label"):
        parser.add_argument(f"--{role}_column", help=f"the {role} column, if its name is not recognized")
    parser.add_argument("--label_meaning", help="grades, classes, or a list such as 1=positive,2=negative")
    parser.add_argument("--header", type=_parse_boolean, help="true or false: whether the first row has column names")
    add_encoding_option(parser)


def add_encoding_option(parser: CommandParser) -> None:
    parser.add_argument("--encoding", help="the encoding of text files, such as cp1252; default: detected")


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() == "true"


def disable_transformers_progress_bars() -> None:
    """Hide the progress bars for loading and saving weights, which would interleave with the log."""
    from transformers.utils import logging

    logging.disable_progress_bar()

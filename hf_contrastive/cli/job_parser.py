"""The flags and recipes of the commands that build a trainer: `train`, `sweep` and `plan`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import ContrastiveError, suggest_nearest
from ..options import ContrastiveOptions
from .options import CommandParser

JOB_COMMANDS = ("train", "sweep", "plan")
# Python keywords whose flag has another name.
_DATASET_FLAG_NAMES = {"train_dataset": "train_data", "eval_dataset": "eval_data", "corpus": "negatives_corpus"}
_SPLIT_FLAG_NAMES = {"config": "data_config", "split": "train_split", "share": "hold_out"}
_MINING_FLAG_NAMES = {name: f"mining_{name}" for name in ("max_share", "range_min", "range_max")}
JOB_FLAG_NAMES = _DATASET_FLAG_NAMES | _SPLIT_FLAG_NAMES | _MINING_FLAG_NAMES | {"num_negatives": "mine_negatives"}
_USAGE = "%(prog)s [RECIPE.yaml] --model M --train_data F [options]"
_EPILOG = """Every TrainingArguments field is also a flag, such as --output_dir, --per_device_train_batch_size
(default: 32), --learning_rate (5e-5), --num_train_epochs (3), --warmup_steps, --bf16 and --push_to_hub."""


class JobParser(CommandParser):
    """Parses a recipe, the model and data flags, and a flag for each `ContrastiveConfig` field.

    With `help_only`, the `TrainingArguments` fields are omitted, so that `--help` does not import transformers.
    """

    def __init__(self, command: str, help_only: bool = False) -> None:
        if help_only:
            super().__init__(command, usage=_USAGE, epilog=_EPILOG)
        else:
            from transformers import HfArgumentParser

            from ..config import ContrastiveConfig

            parent = HfArgumentParser(ContrastiveConfig, add_help=False)
            super().__init__(command, usage=_USAGE, parents=[parent], conflict_handler="resolve")
            self.formatter_class = parent.formatter_class
        add_flag = self.add_argument_group("model and data").add_argument
        add_flag("recipe", nargs="?", help="a YAML file of these options; flags override it")
        add_flag("--model", help="a directory or a Hub model ID")
        add_flag("--train_data", "--data", nargs="+", help="a file, directory, glob or Hub ID; or NAME=PATH ...")
        add_flag("--eval_data", nargs="+", help="as --train_data; default: a dev split, or else a hold-out split")
        add_flag("--train_split", help="default: train")
        add_flag("--eval_split", help="default: dev")
        add_flag("--data_config", help="the configuration of a Hub dataset")
        add_flag("--hold_out", type=float, help="the fraction of anchors to hold out; default: 0.1, at most 1,000")
        add_flag("--no_hold_out", action="store_true", help="train on every row, with no verdict")
        add_flag("--overwrite_output_dir", action="store_true", help="replace an existing model")
        flags = ["--resume_from_checkpoint", "--resume-from-checkpoint"]
        add_flag(*flags, nargs="?", const="true", help="a checkpoint; default: the latest")
        add_flag("--help_all", action="help", help="also list every option of transformers' TrainingArguments")
        if command == "sweep":
            default_text = "default: temperature=0.01,0.05,0.1"
            add_flag("--grid", nargs="+", action="extend", metavar="OPTION=A,B", help=default_text)
        if command == "plan":
            flags = ["--batch_size", "--batch_sizes", "--per_device_train_batch_size", "--per-device-train-batch-size"]
            add_flag(*flags, dest="per_device_train_batch_size", type=int, nargs="+", default=32, help="one or more")
        if help_only:
            add_flag = self.add_argument_group("contrastive training").add_argument
            for field in fields(ContrastiveOptions):
                text = field.metadata["help"] + (f" Default: {field.default}." if field.default else "")
                add_flag(f"--{field.name}", help=text, nargs="?" if field.type is bool else None, metavar="X")

    def parse_job(self, argv: list[str]) -> argparse.Namespace:
        """Parse and validate `argv`. A recipe in `argv[0]` supplies the defaults."""
        if argv and not argv[0].startswith("-"):
            self.set_defaults(**self._load_recipe(Path(argv[0])))
        options = self.parse_args(argv)
        if options.recipe and options.recipe != argv[0]:
            self.error(f"the recipe {options.recipe!r} must be the first argument")
        for name in ("model", "train_data"):
            if not getattr(options, name):
                self.error(f"--{name} is required")
        if options.hold_out and (options.no_hold_out or options.eval_split):
            self.error(f"--hold_out conflicts with --{'eval_split' if options.eval_split else 'no_hold_out'}")
        return options

    def _load_recipe(self, path: Path) -> dict[str, Any]:
        import yaml

        try:
            recipe = yaml.safe_load(path.read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            raise ContrastiveError(f"Cannot read the recipe {path}: {' '.join(str(error).split())}") from error
        if not isinstance(recipe, dict):
            raise ContrastiveError(f"The recipe {path} must be a YAML mapping of `option: value`.")
        actions = {action.dest: action for action in self._actions if action.dest not in ("help", "recipe")}
        for key, value in recipe.items():
            if key not in actions:
                raise ContrastiveError(f"{path} has the unknown option {key}.{suggest_nearest(str(key), actions)}")
            if isinstance(value, list | dict) and actions[key].type in (int, float) and not actions[key].nargs:
                raise ContrastiveError(f"{path}: {key} takes one value, got {value!r}. For several, use sweep --grid.")
            # YAML parses an unquoted `no` as False, and a column named 2 as an int.
            if (actions[key].type is str or actions[key].choices) and isinstance(value, int):
                recipe[key] = {False: "no", True: "true"}[value] if isinstance(value, bool) else str(value)
        return recipe

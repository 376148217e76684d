"""The `hf-contrastive` command. Each subcommand is a module with a `main(argv)`, imported only when it is called."""

import argparse
import sys
from importlib import import_module
from io import TextIOWrapper

from .. import __version__
from ..errors import ContrastiveError, spell_options_as_flags
from ..signals import Terminated
from .job_parser import JOB_COMMANDS, JOB_FLAG_NAMES, JobParser
from .options import COMMANDS, FLAG_NAMES


def main(argv: list[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit code."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("hf-contrastive", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.description = "Contrastive fine-tuning of text embedding models."
    parser.epilog = "commands:\n" + "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="add --help for its options")
    command = parser.parse_args(argv[:1] or ["--help"]).command
    if isinstance(sys.stdout, TextIOWrapper):  # Avoid UnicodeEncodeError on a console with a legacy encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if command in JOB_COMMANDS and {"-h", "--help"} & set(argv):  # These commands' modules import torch.
        JobParser(command, help_only=True).parse_args(["--help"])
    try:
        with spell_options_as_flags(JOB_FLAG_NAMES if command in JOB_COMMANDS else FLAG_NAMES):
            import_module(f".{command}", __name__).main(argv[1:])
    except (ContrastiveError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Terminated:
        print("Terminated.", file=sys.stderr)
        return 143
    return 0

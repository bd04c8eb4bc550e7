"""The entry point: choose a subcommand, and turn a known failure into one message and an exit status."""

import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial

from sftlib.cli.flags import Parser, with_settings
from sftlib.console import is_first_rank, show
from sftlib.distributed.failures import shared_report, show_if_first
from sftlib.errors import InputError, OtherRankError, RankError, SftlibError, did_you_mean
from sftlib.version import __version__

# Each is a module of this folder, with `add_arguments(parser)` and `run(arguments)`. Only the chosen one is imported.
COMMANDS = {
    "train": "Fine-tune a model.",
    "data": "Show what would be trained on, without loading weights.",
    "evaluate": "Give a model's loss and scores on some data, or score a file of predictions.",
    "generate": "Answer a prompt or the prompts of some data, or hold a chat.",
    "export": "Write a plain model folder or a GGUF file from a run, a checkpoint or an adapter.",
    "verify": "Check that a checkpoint or an export is complete, undamaged and loadable.",
    "report": "Write the HTML report of a run, or one that compares several.",
}


def main(arguments: list[str] | None = None) -> int:
    """Run the command line, by default the process's own, and give the exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    return exit_status_of(lambda: _dispatch(arguments), ["sftlib", *arguments])


def _dispatch(arguments: list[str]) -> int | None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: sftlib COMMAND [--help] ...\n\nSupervised fine-tuning of Hugging Face causal language models.\n")
        print("\n".join(f"  {command:10}{job}" for command, job in COMMANDS.items()))
        return 0
    name = arguments[0]
    if name == "--version":
        print(f"sftlib {__version__}")
        return 0
    if name not in COMMANDS:
        raise InputError(f"unknown command {name}; {did_you_mean(name, COMMANDS)}")
    command = importlib.import_module(f"sftlib.cli.{name}")
    parser = Parser(prog=f"sftlib {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    parsed = parser.parse(arguments[1:])
    if getattr(parsed, "offline", False):
        go_offline()
    return command.run(parsed)


def go_offline() -> None:
    """Keep the Hugging Face and W&B libraries off the network. Call it early: they read these as they are imported."""
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


def exit_status_of(command: Callable[[], int | None], words: list[str]) -> int:
    """Run `command`, which was typed as `words`. A known failure is one message, and any other keeps its traceback."""
    try:
        return command() or 0
    except SftlibError as error:
        message = error.with_ways(partial(with_settings, words)) if isinstance(error, InputError) else error
        _report_once(f"error: {message}", error)
        return error.exit_status
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT, as a shell reports it
    except Exception as error:
        if shared_report() is None:
            raise
        _report_once(traceback.format_exc().rstrip(), error)
        return 1


def _report_once(message: str, error: Exception) -> None:
    """Of all the ranks that fail, one prints the first cause."""
    if report := shared_report():
        if isinstance(error, OtherRankError):
            time.sleep(1)  # so that the other rank comes first
        show_if_first(message, report)
    elif is_first_rank() or isinstance(error, RankError):
        show(message, sys.stderr)
    if not is_first_rank() and "TORCHELASTIC_ERROR_FILE" not in os.environ:
        time.sleep(2)  # Lightning and srun kill rank 0 when another rank exits, and it may have yet to speak

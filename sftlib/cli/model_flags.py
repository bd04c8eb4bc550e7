"""What `sftlib evaluate` and `sftlib generate` share: their model and data flags, and a clean standard output."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator

from sftlib.cli.flags import add_flags
from sftlib.console import is_first_rank, printable
from sftlib.failures import explaining_machine_failures
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import hints
from sftlib.settings.inference import InferenceSettings

MODEL_FLAGS = {
    *("model", "base_model", "revision", "trust_remote_code", "offline", "attn_implementation"),
    *("accelerator", "precision", "packing", "micro_batch_tokens", "threads", "deterministic"),
    *("tensor_parallel", "round4", "show_layout"),
}
_DATA_FLAGS = hints(DataSettings).keys() - {
    *("data", "split", "val_data", "val_split", "val_fraction", "max_train", "max_val", "balance_by")
}

Write = Callable[[str], None]


def add_model_and_data_flags(parser: argparse.ArgumentParser, data_help: str) -> None:
    add_flags(parser.add_argument_group("model"), InferenceSettings, MODEL_FLAGS)
    data = parser.add_argument_group("data", "The prompt format is the one saved with the model, unless given here.")
    unset = argparse.SUPPRESS
    data.add_argument("--data", action="append", default=unset, metavar="SOURCE", help=data_help)
    data.add_argument(
        *("--split", "--val-split"),
        dest="val_split",
        default=unset,
        metavar="SPLIT",
        help="split to read, with an optional slice such as test[:10] (default: the validation split)",
    )
    data.add_argument("--max-val", type=int, default=unset, metavar="N", help="at most this many examples; 0 is all")
    data.add_argument(
        "--system",
        default=unset,
        metavar="TEXT",
        help="system prompt, in place of the saved one and the rows' own; '' is none",
    )
    add_flags(data, DataSettings, _DATA_FLAGS)


@contextlib.contextmanager
def results_only() -> Iterator[Write]:
    """The one way to standard output, for the first rank. Whatever else is printed goes to standard error."""
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper):
        out.reconfigure(errors="backslashreplace")  # a reply may hold what the terminal's encoding lacks

    def write(text: str) -> None:
        if is_first_rank():
            out.write(printable(text))
            out.flush()

    try:
        with contextlib.redirect_stdout(sys.stderr), explaining_machine_failures(is_training=False):
            yield write
    except BrokenPipeError:
        # The reader has seen enough. Python flushes again as it exits, so give that somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())

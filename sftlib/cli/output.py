"""Where a command's output goes: results alone to standard output, so that it can be piped, and never over an input."""

import argparse
import contextlib
import gc
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from sftlib.checkpoint import layout
from sftlib.console import discard_output, is_first_rank, printable, say, waiting_for
from sftlib.errors import InputError, explaining_machine_failures
from sftlib.settings.data import DataSettings
from sftlib.settings.fields import as_flag
from sftlib.version import __version__

Write = Callable[[str], None]
SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}  # of the kinds of file that --output writes
# What a run, a checkpoint or a model keeps in its folder. Results that were saved beside these may be saved again.
_MODEL_FILES = (
    *(*layout.RUN_FILES, f"{layout.FINAL}/*", f"{layout.CHECKPOINTS}/**/*"),
    *("hf_*/*", f"{layout.OPTIMIZER}/*", "context/*", layout.TRAINER, layout.MANIFEST),
    *("*config.json", "*.safetensors*", "*.bin", "*token*", "*.jinja", "vocab.*", "merges.txt"),
    *("prompt_format.json", "adapter_base.json", "README.md"),
)


@contextlib.contextmanager
def loading_libraries(speak: Write = say) -> Iterator[None]:
    """Announce imports that take seconds, and spare the garbage collector from walking what they make."""
    speak(f"sftlib {__version__}: loading torch and transformers.")
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with waiting_for("loading the libraries", speak):
            yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def standard_output() -> Iterator[TextIO]:
    """Give the real standard output. Whatever else is printed meanwhile, as by a library, goes to standard error."""
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper):
        out.reconfigure(errors="backslashreplace")  # data and replies may hold what the terminal's encoding lacks
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield out
        out.flush()
    except BrokenPipeError:
        discard_output(out)  # the reader has seen enough


@contextlib.contextmanager
def results_only() -> Iterator[Write]:
    """Give a function that writes the first rank's results as they come, for a command that runs a model."""
    with standard_output() as out, explaining_machine_failures(is_training=False):

        def write(text: str) -> None:
            if is_first_rank():
                out.write(printable(text))
                out.flush()

        yield write


def require_writable(outputs: dict[str, Path]) -> None:
    """`outputs` are by the names of their flags."""
    for name, path in outputs.items():
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"{as_flag(name)} {path} cannot be written; name a file in a folder that you may write to")


def refuse_overwriting(
    outputs: dict[str, Path], args: argparse.Namespace, data: DataSettings, models: Iterable[str] = ()
) -> None:
    from sftlib.data.corpus.examples import files_of

    uses = dict.fromkeys(files_of(data), "a file of the data")
    for name in ("predictions", "chat_template", "tools", "labels"):
        if path := getattr(args, name, None):
            uses[path] = f"the file of {as_flag(name)}"
    models = [*models, *(getattr(args, name, "") for name in ("base_model", "chat_template"))]
    for model, pattern in itertools.product(filter(None, models), _MODEL_FILES):
        uses |= dict.fromkeys(Path(model).expanduser().glob(pattern), "a file of the model or of its run")
    for metric in getattr(args, "metric", ()):
        module = metric.rpartition(":")[0]
        uses |= dict.fromkeys([Path(module), Path(f"{module.replace('.', '/')}.py")], "the file of --metric")
    taken = {os.path.realpath(path): use for path, use in uses.items()}
    for name, path in outputs.items():
        if use := taken.get(os.path.realpath(path)):
            raise InputError(f"{as_flag(name)} {path} would replace {use}; name another file")
        taken[os.path.realpath(path)] = f"the file of {as_flag(name)}"

"""What a command prints as it starts, and standard output for commands whose result it is, so that it can be piped."""

import contextlib
import gc
import io
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from sftlib.console import discard_output, is_first_rank, printable, say, waiting_for
from sftlib.errors import explaining_machine_failures
from sftlib.version import __version__

Write = Callable[[str], None]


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

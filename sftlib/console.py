"""Lines for the person at the terminal: printed by one rank, and never read as markup or escape codes."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TextIO

WAIT = 4.0  # seconds between signs of life, or a twentieth of the time so far if that is more, which floods no log

# C0 and C1 controls except tab and newline, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the control characters of `text`, so that data cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    """Give the count with its noun, as in "1 step" and "1,200 steps"."""
    if count == 1:
        return f"{count} {noun}"
    return f"{count:,} {noun}s"


def shortened(text: str, most: int) -> str:
    """Keep at most so many characters, with dots for what is left out."""
    if len(text) <= most:
        return text
    return text[: most - 3] + "..."


def clock(seconds: float) -> str:
    """Write a duration, as in "1:30:00"."""
    return str(timedelta(seconds=round(seconds)))


def is_first_rank() -> bool:
    """Tell whether this process speaks for the run, from the launcher's variables and with no process group."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def in_notebook() -> bool:
    """Tell whether this is the kernel of Jupyter, Colab or the like."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def columns(rows: list[list[str]]) -> str:
    """Lay out a plain table. No cell is cut or wrapped, so that a path in one can be copied."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def show(line: str, stream: TextIO) -> None:
    """Print without ever raising: a closed pipe, a lost terminal or a full disk under a log must not end a run."""
    try:
        text = printable(line)
        if encoding := getattr(stream, "encoding", None):
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=stream, flush=True)
    except (OSError, ValueError):
        discard_output(stream)


def discard_output(stream: TextIO) -> None:
    """Drop whatever is printed to `stream` from now on. Python also flushes it once more as it exits."""
    with contextlib.suppress(OSError, ValueError), Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say(message: str) -> None:
    """Print a line on standard output, on the first rank only."""
    if is_first_rank():
        show(message, sys.stdout)


def tell(message: str) -> None:
    """Print as `say` does but on standard error, for commands whose standard output is their result."""
    if is_first_rank():
        show(message, sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")


@contextlib.contextmanager
def waiting_for(work: str, speak: Callable[[str], None] = say) -> Iterator[None]:
    """Name the `work` if it takes a few seconds, and again every few."""
    started, done = time.monotonic(), threading.Event()

    def remind() -> None:
        due = WAIT
        while not done.wait(started + due - time.monotonic()):
            seconds = time.monotonic() - started
            speak(f"  ... {work}, {clock(seconds)} so far")
            due = seconds + max(WAIT, seconds / 20)

    thread = threading.Thread(target=remind, name="waiting", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

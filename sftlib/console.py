"""Lines for the person at the terminal: printed by one rank, and never read as markup or escape codes."""

import contextlib
import logging
import os
import re
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import TextIO

# C0 and C1 controls except tab and newline, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that data cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 step" and "1,200 steps"."""
    if count == 1:
        return f"{count} {noun}"
    return f"{count:,} {noun}s"


def shortened(text: str, most: int) -> str:
    """At most so many characters, with dots for what is left out."""
    if len(text) <= most:
        return text
    return text[: most - 3] + "..."


def clock(seconds: float) -> str:
    """A duration, as in "1:30:00"."""
    return str(timedelta(seconds=round(seconds)))


def is_first_rank() -> bool:
    """Whether this process speaks for the run. It reads the launcher's variables, so it needs no process group."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def in_notebook() -> bool:
    """Whether this is the kernel of Jupyter, Colab or the like."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def hide_import_noise() -> None:
    """transformers imports torchao and tqdm's widgets, which report on what sftlib does not use."""
    warnings.filterwarnings("ignore", "IProgress not found")
    logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())


def columns(rows: list[list[str]]) -> str:
    """A plain table. No cell is cut or wrapped, so that a path in one can be copied."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def show(line: str, stream: TextIO) -> None:
    """It never raises: a closed pipe, a lost terminal or a full disk under a log must not end a run."""
    try:
        text = printable(line)
        if encoding := getattr(stream, "encoding", None):
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=stream, flush=True)
    except (OSError, ValueError):
        discard_output(stream)


def discard_output(stream: TextIO) -> None:
    """From now on, whoever prints to it. Python also flushes it once more as it exits."""
    with contextlib.suppress(OSError, ValueError), Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say(message: str) -> None:
    """Print a line on standard output, on the first rank only."""
    if is_first_rank():
        show(message, sys.stdout)


def tell(message: str) -> None:
    """Like `say` but on standard error, for commands whose standard output is their result."""
    if is_first_rank():
        show(message, sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")

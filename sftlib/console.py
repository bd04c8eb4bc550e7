"""Lines for the person at the terminal: printed by one rank, and never read as markup or escape codes.

`say` is for what a user must see, and `note` for the rest, which a run keeps in its log.
"""

import contextlib
import io
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

WAIT = 4.0  # seconds before a sign of life
LONGEST_SILENCE = 60.0  # between plain lines, or a twentieth of the time so far if that is more, which floods no log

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


def listed(names: Iterable[str], most: int) -> str:
    """Name the first few, as in "a, b and 3 more"."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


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


class Log:
    """All that a run prints and notes. It is held until the run has a folder, so that a refusal leaves no file."""

    def __init__(self, is_verbose: bool) -> None:
        self.is_verbose = is_verbose
        self._stream: TextIO = io.StringIO()

    def open(self, path: Path, is_private: bool) -> None:
        """Add to the file from now on. It quotes rows, and is never written through a link."""
        assert isinstance(self._stream, io.StringIO)
        held, flags = self._stream.getvalue(), os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        try:
            self._stream = os.fdopen(os.open(path, flags, 0o600 if is_private else 0o666), "a", encoding="utf-8")
            if is_private:
                path.chmod(0o600)
        except OSError as error:
            self.is_verbose = True
            warn(f"{path} cannot be written ({error.strerror}), so the details are printed")
        else:
            show(held.rstrip("\n"), self._stream)

    def add(self, message: str) -> None:
        show(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {message}", self._stream)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()


_logs: list[Log] = []  # that of the run under way


@contextlib.contextmanager
def keeping(log: Log) -> Iterator[None]:
    _logs.append(log)
    try:
        yield
    except Exception as error:
        log.add(f"{type(error).__name__}: {error}")
        raise
    finally:
        _logs.pop().close()


def _put(message: str, stream: TextIO | None) -> None:
    if not is_first_rank():
        return
    if stream is not None:
        show(message, stream)
    if _logs:
        _logs[-1].add(message)


def say(message: str) -> None:
    """Print a line on standard output, on the first rank only."""
    _put(message, sys.stdout)


def note(message: str) -> None:
    """A detail, for the run's log. It is printed too with --verbose, or where no log is kept."""
    _put(message, None if _logs and not _logs[-1].is_verbose else sys.stdout)


def tell(message: str) -> None:
    """Print as `say` does but on standard error, for commands whose standard output is their result."""
    _put(message, sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")


class LiveLine:
    """The terminal's last line, which is redrawn in place while other lines pass above it. It leaves nothing behind."""

    def __init__(self) -> None:
        self._texts: dict[object, str] = {}  # by their owners; the newest is shown
        self._live: Any = None
        self._lock = threading.Lock()

    @staticmethod
    def fits(stream: TextIO) -> bool:
        """Under SLURM a terminal's output mostly ends up in a file."""
        is_job = "SLURM_JOB_ID" in os.environ or os.environ.get("TERM") == "dumb"
        return is_first_rank() and not is_job and not in_notebook() and not stream.closed and stream.isatty()

    def set(self, owner: object, text: str, stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live

        with self._lock, contextlib.suppress(OSError, ValueError):
            self._texts[owner] = text
            if self._live is None:
                through = {"redirect_stdout": sys.stdout.isatty(), "redirect_stderr": sys.stderr.isatty()}
                console = Console(file=stream, soft_wrap=True, markup=False, emoji=False, highlight=False)
                self._live = Live(console=console, auto_refresh=False, transient=True, **through)  # type: ignore[arg-type]
                self._live.start()
                console.show_cursor()  # which a kill would leave hidden
            self._draw()

    def clear(self, owner: object) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._texts.pop(owner, None) is None:
                return
            if self._texts:
                self._draw()
            else:
                live, self._live = self._live, None
                live.stop()

    def _draw(self) -> None:
        from rich.text import Text

        text = Text(printable([*self._texts.values()][-1]))
        text.truncate(self._live.console.width - 1, overflow="ellipsis")
        self._live.update(text, refresh=True)


live_line = LiveLine()


def pause_after(seconds: float) -> float:
    """How long to wait with the next plain line, on work that has taken so long."""
    return max(WAIT, min(2 * seconds, LONGEST_SILENCE), seconds / 20)


@contextlib.contextmanager
def waiting_for(work: str, speak: Callable[[str], None] = say) -> Iterator[None]:
    """Name the `work` if it takes a while: on a terminal in its live line, and elsewhere ever less often."""
    started, done = time.monotonic(), threading.Event()
    stream = sys.stderr if speak is tell else sys.stdout

    def draw() -> None:
        while not done.wait(1):
            live_line.set(done, f"{work}, {clock(time.monotonic() - started)}", stream)

    def remind() -> None:
        while not done.wait(pause_after(time.monotonic() - started)):
            speak(f"  ... {work}, {clock(time.monotonic() - started)} so far")

    thread = threading.Thread(target=draw if live_line.fits(stream) else remind, name="waiting", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        live_line.clear(done)


@contextlib.contextmanager
def counting_rows(task: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function to add finished rows to. If they are slow, it shows their count on standard error."""
    started, count, due = time.monotonic(), done, WAIT
    is_live = live_line.fits(sys.stderr)

    def add(rows: int) -> None:
        nonlocal count, due
        count += rows
        seconds = time.monotonic() - started
        if seconds < due or count == done:
            return
        text = f"{task}: {counted(count, 'row')} in {clock(seconds)}"
        if total:
            text = f"{task}: {count:,} of {total:,} rows, {clock(seconds * (total - count) / (count - done))} left"
        if is_live:
            live_line.set(add, text, sys.stderr)
        else:
            tell(text)
        due = seconds + (0.2 if is_live else pause_after(seconds))

    try:
        yield add
    finally:
        live_line.clear(add)

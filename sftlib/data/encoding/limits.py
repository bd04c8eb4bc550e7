"""Bounds on the work that one example can ask for. Each is set above what real data needs."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import psutil

from sftlib.data.example import BadRow, Example
from sftlib.errors import InputError

MAX_CHARACTERS = 10_000_000  # of an example; a million tokens take about 4 million
MAX_RENDERED = 2 * MAX_CHARACTERS  # of what a chat template writes
# Each trained turn of a chat has a prompt, so what is held at once is its turns times its length.
MAX_TURNS = 1000
MAX_REWRITTEN_TURNS = 250  # under a template that rewrites history, where each prompt must be rendered whole
MAX_TURNS_TIMES_CHARACTERS = 250_000_000
TEMPLATE_SECONDS = 3  # of processor time, for one rendering; real templates take milliseconds
TEMPLATE_BYTES = 400_000_000  # of memory, likewise
_TICKS_A_SECOND = 20


def characters(example: Example) -> int:
    """About how much text an example has. A ready-made id counts as one character."""
    size = len(example.passage) + len(example.prompt) + len(example.response) + len(example.system or "")
    if example.messages:
        size += len(str(example.messages)) + len(str(example.tools))
    if example.chat_template_kwargs:
        size += len(str(example.chat_template_kwargs))
    for ids, _ in example.sequences:
        size += len(ids)
    return size


def check_size(example: Example) -> None:
    size = characters(example)
    if size > MAX_CHARACTERS:
        raise BadRow(f"the example has {size:,} characters, over the limit of {MAX_CHARACTERS:,}; split it")


def check_turns(chat: Example, trained: int, most: int = MAX_TURNS) -> None:
    limit = min(most, MAX_TURNS_TIMES_CHARACTERS // characters(chat))
    if trained > limit:
        raise BadRow(
            f"messages has {trained:,} assistant turns to train on, over the limit of {limit:,} for a chat of its "
            "length under this template; split the row, or pass --train-on last"
        )


class TemplateTooSlow(InputError):
    """No bad row, since skipping rows by the clock would give ranks different data."""

    example: Example | None = None


class _Watchdog:
    """Ends a rendering that runs on. One timer serves a whole batch, as setting it costs about as much as rendering."""

    def __init__(self) -> None:
        self.ticks: int | None = None  # in the rendering that is under way, if there is one
        self._is_set = False
        self._memory = 0  # at that rendering's first tick

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the renderings within. Only the main thread can, since Python gives signals to no other."""
        if self._is_set or threading.current_thread() != threading.main_thread():
            yield
            return
        # This timer counts the kernel's time too, which is most of what filling memory takes.
        handler = signal.signal(signal.SIGPROF, self._tick)
        timer = signal.setitimer(signal.ITIMER_PROF, 1 / _TICKS_A_SECOND, 1 / _TICKS_A_SECOND)
        self._is_set = True
        try:
            yield
        finally:
            self._is_set = False
            signal.setitimer(signal.ITIMER_PROF, *timer)
            signal.signal(signal.SIGPROF, handler)

    def _tick(self, *_: object) -> None:
        if self.ticks is None:
            return
        self.ticks += 1
        memory = psutil.Process().memory_info().rss
        if self.ticks == 1:
            self._memory = memory
        if self.ticks > TEMPLATE_SECONDS * _TICKS_A_SECOND or memory - self._memory > TEMPLATE_BYTES:
            raise TemplateTooSlow(
                f"the chat template ran past the limit of {TEMPLATE_SECONDS} seconds and {TEMPLATE_BYTES // 10**6} MB "
                "for one conversation; mend its loops, or give another --chat-template"
            )


watchdog = _Watchdog()

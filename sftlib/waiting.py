"""Signs of life from work that has no progress to report."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sftlib.console import clock, say

WAIT = 4.0  # seconds between lines, or a twentieth of the time so far if that is more, which floods no log


@contextmanager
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

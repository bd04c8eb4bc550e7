"""Importing torch and transformers takes seconds, so a command says so first."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sftlib.console import say
from sftlib.version import __version__
from sftlib.waiting import waiting_for


@contextmanager
def loading_libraries(speak: Callable[[str], None] = say) -> Iterator[None]:
    """It also spares the garbage collector from walking what the imports make, during them and at exit."""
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

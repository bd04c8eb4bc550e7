"""Hear a request to stop on any one rank, and let all ranks agree on it between steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from sftlib.console import is_first_rank
from sftlib.distributed.ranks import Ranks

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class StopOnSignal(Callback):
    """Replaces Lightning's SIGTERM handler, which runs a collective inside the handler and hears only rank 0.

    Lightning puts the earlier handlers back when `fit` ends.
    """

    def __init__(self, owns_process: bool) -> None:
        self._owns_process = owns_process  # or a second Ctrl-C must leave the interpreter or the kernel alive
        self.agreed = 0  # the signal's number, once all ranks know of it
        self._received = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    signal.signal(number, self._receive)

    @contextmanager
    def holding_off(self) -> Iterator[None]:
        """After training, for work that a request to stop must not cut short. Ctrl-C still does."""
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in set(SIGNALS) - {signal.SIGINT}:
                    restore.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN) or signal.SIG_DFL)
            yield

    def poll(self, ranks: Ranks) -> int:
        """The signal that any rank has had, or 0. Every rank must call this."""
        (self.agreed,) = ranks.all_reduce_max([self.agreed or self._received])
        return self.agreed

    def _receive(self, number: int, _frame: Any) -> None:
        if not self._received and is_first_rank():
            message = "Stopping when this step is done."
            if number == signal.SIGINT:
                message += " Press Ctrl-C again to quit without saving."
            with suppress(OSError):  # Ctrl-C also ends the reader of a pipe
                os.write(2, f"{message}\n".encode())  # `print` is not re-entrant
        self._received = self._received or number
        if number == signal.SIGINT:  # a second Ctrl-C ends the run at once
            signal.signal(number, signal.SIG_DFL if self._owns_process else signal.default_int_handler)

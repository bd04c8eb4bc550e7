"""Keep a failure beside the training from costing a checkpoint.

what fails                                    what happens
a logger, or the progress line                a warning, and the run goes on without it
a callback, or a file that the run writes     the step is saved, and then the run ends with that failure
"""

import copy
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from sftlib.checkpoint.writer import as_plain_data
from sftlib.console import is_first_rank, show
from sftlib.distributed.failures import shared_report
from sftlib.distributed.ranks import Ranks
from sftlib.errors import SftlibError, first_line
from sftlib.model.patches import replaced

REMIND_AFTER = 15  # seconds for which a failure is kept quiet
STUCK_AFTER = 18  # seconds in a callback since another rank's failure, after which a rank is taken to wait for that one
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")] + ["state_dict"]
_LOGGING = ("log_metrics", "log_hyperparams", "log_graph", "log_table", "save", "flush", "finalize")


class Guard:
    """Until a step has been trained nothing can be lost, so a failure is raised."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None  # this rank's first
        self.has_trained = False
        self._dropped: list[Callback | Logger] = []
        self._is_in_callback = False

    @contextmanager
    def deferring(self, optional: Callback | Logger | None = None) -> Iterator[None]:
        """Keep a failure in here for `raise_failure`, or else go on without the `optional` part that has failed."""
        try:
            yield
        except BaseException as error:
            if not self.has_trained or isinstance(error, KeyboardInterrupt):
                raise
            if optional is None:
                self.failure = self.failure or error
                return
            self._dropped.append(optional)
            show(f"warning: the run goes on without {type(optional).__name__}, after {first_line(error)}", sys.stderr)

    @contextmanager
    def watching(
        self, needed: Iterable[Callback | Logger], optional: Iterable[Callback | Logger], ranks: Ranks
    ) -> Iterator[None]:
        """Guard their hooks in place, as Lightning goes by each one's class. They are left as they were afterwards."""
        with ExitStack() as patches:
            if ranks.size > 1:
                has_ended = threading.Event()
                patches.callback(has_ended.set)
                threading.Thread(target=self._break_deadlock, args=(has_ended,), daemon=True).start()
            for is_needed, parts in ((True, needed), (False, optional)):
                for part in parts:
                    kind = Logger if isinstance(part, Logger) else Callback
                    for name in _LOGGING if kind is Logger else _HOOKS:
                        is_inherited = getattr(type(part), name, None) is getattr(kind, name, None)
                        if name in vars(part) or not is_inherited:
                            patches.enter_context(replaced(part, name, self._guarded(part, name, is_needed)))
            yield

    def _break_deadlock(self, has_ended: threading.Event) -> None:
        """Another rank may be waiting for this one inside the callback that has failed, so that no step is saved.

        A rank that has failed leaves a sign for the others on its machine. One that then stays in a callback exits,
        and the launcher ends the rest. Rank 0 never does, as it is the one that callbacks give long work.
        """
        report = shared_report()
        sign = report and report.with_suffix(".deferred")
        failed_for = stuck_for = 0  # seconds
        while not has_ended.wait(1):
            failed_for += self.failure is not None
            if self.failure and failed_for == REMIND_AFTER:
                cause = first_line(self.failure)
                show(f"This rank has failed with {cause}, and ends once the step is saved.", sys.stderr)
            if sign and failed_for == 1:
                with suppress(OSError):
                    sign.touch()
            stuck_for = stuck_for + 1 if self._is_in_callback and sign and sign.exists() else 0
            if stuck_for > STUCK_AFTER and not is_first_rank():
                os._exit(1)
        if sign:
            sign.unlink(missing_ok=True)

    def raise_failure(self, ranks: Ranks, where: str) -> None:
        """Every rank must call this. `where` says what was saved."""
        failure = self.failure
        described = failure and (str(failure) if isinstance(failure, SftlibError) else first_line(failure))
        first = next(filter(None, ranks.gather(described)), None)
        if first is None:
            return
        if failure is None or isinstance(failure, SftlibError):
            raise SftlibError(f"{first}. {where}")
        failure.add_note(where)
        raise failure  # with its traceback, as it comes from the user's code

    def _guarded(self, part: Callback | Logger, name: str, is_needed: bool) -> Callable[..., Any]:
        method = getattr(part, name)

        @functools.wraps(method)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if any(part is dropped for dropped in self._dropped):
                return None
            with self.deferring(None if is_needed else part), replaced(self, "_is_in_callback", is_needed):
                if name == "on_save_checkpoint":
                    return _adding_only_plain_data(method, *arguments)
                result = method(*arguments, **options)
                if name == "state_dict":
                    as_plain_data(result)
                return result
            return None

        return guarded


def _adding_only_plain_data(hook: Callable[..., Any], trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
    """The hook edits a copy, which counts only if it can be saved."""
    edited = copy.deepcopy(checkpoint)  # which has no tensors yet, as the strategy adds them last
    hook(trainer, module, edited)
    as_plain_data(edited)
    checkpoint.clear()
    checkpoint.update(edited)

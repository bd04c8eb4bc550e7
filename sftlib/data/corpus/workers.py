"""Run a function over a stream of batches on several cores, in order and in bounded memory."""

import gc
import itertools
import math
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from sftlib.distributed.cgroups import cpu_quota
from sftlib.errors import SftlibError

B = TypeVar("B")
R = TypeVar("R")

SERIAL_BATCHES = 4  # data this small is done before workers would pay for their start
MAX_WORKERS = 8  # each adds memory, and one reader cannot feed many more
# New objects, and more than a batch makes. At Python's 700, a batch outlives the young generations, and the collector
# spends a tenth of the time on walking the imported libraries.
COLLECT_AFTER = 50_000

_function: Callable[[Any], Any]  # set in workers only


def worker_count() -> int:
    """Workers are forked, so that they share the tokenizer and import nothing. That is safe on Linux only."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:  # a daemon may not have children
        return 1
    count = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    quota = cpu_quota()  # in cores; a container may see more than it can use
    if quota:
        count = min(count, math.ceil(quota))
    return count


def map_batches(function: Callable[[B], R], batches: Iterable[B]) -> Generator[R, None, None]:
    """Yield what `map(function, batches)` does. Only the batches and the results are pickled."""
    batches, workers, thresholds = iter(batches), worker_count(), gc.get_threshold()
    gc.set_threshold(COLLECT_AFTER)
    try:
        yield from map(function, itertools.islice(batches, SERIAL_BATCHES if workers > 1 else None))
        if workers > 1:
            yield from _in_workers(function, batches, workers)
    finally:
        gc.set_threshold(*thresholds)


def _in_workers(function: Callable[[B], R], batches: Iterator[B], workers: int) -> Iterator[R]:
    # The pool forks at the first `submit`, so no process starts if no batch is left.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: deque[Future[R]] = deque()
    try:
        for batch in batches:
            # Python warns of any fork beside a thread. Workers only tokenize, and use no thread pool of ours.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pending.append(pool.submit(_call, batch))
            if len(pending) > 2 * workers:  # enough to keep them busy, and no more in memory
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise SftlibError("a process that encodes data was killed, most likely for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's thread pool does not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for work for ever, holding the cache's lock that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(batch: Any) -> Any:
    return _function(batch)

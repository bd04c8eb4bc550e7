"""Agreement between a run's processes. It goes over gloo on the host, so it never waits for a GPU.

torch is imported only among several, so that reading a run's folder does not need it.
"""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import xxhash

from sftlib.errors import OtherRankError, SftlibError
from sftlib.locks import lock_for
from sftlib.settings.model import StrategySettings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# gloo notices a dead process at once, by its closed socket. This bounds the wait for a slow one, such as a writer.
PATIENCE = timedelta(minutes=StrategySettings.timeout_minutes)


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. The default is a process on its own."""

    rank: int = 0
    size: int = 1
    group: "ProcessGroup | None" = None
    patience: timedelta = PATIENCE

    @classmethod
    def connect(cls, patience: timedelta = PATIENCE) -> "Ranks":
        """A new channel between all processes. A thread needs one of its own."""
        import torch.distributed as dist

        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        group = dist.new_group(backend="gloo", timeout=patience)
        return cls(dist.get_rank(), dist.get_world_size(), group, patience)

    def leave(self) -> None:
        """End all process groups, once every rank has got here: a launcher ends all ranks when one exits."""
        import torch.distributed as dist

        self.gather(None)
        if dist.is_initialized():
            dist.destroy_process_group()
        # Only dropping the group joins its threads. One that frees a tensor as Python exits would abort the process.
        object.__setattr__(self, "group", None)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks. It travels as a pickle."""
        values = [value] * self.size
        if self.size > 1:
            import torch.distributed as dist

            dist.all_gather_object(values, value, group=self.group)
        return values

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        import torch
        import torch.distributed as dist

        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any rank it raises on all, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        result: Any = None
        failure: Exception | None = None  # what this rank raises, with its traceback
        report: SftlibError | None = None  # what the other ranks raise
        try:
            result = work()
        except SftlibError as error:
            failure = report = error
        except Exception as error:
            failure = error
            report = OtherRankError(f"rank {self.rank} failed: {type(error).__name__}: {error}")
        outcomes = self.gather((result, report))
        if failure is not None:
            raise failure
        for _, reported in outcomes:
            if reported is not None:
                raise reported
        return [result for result, _ in outcomes]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result, or its failure, to all."""
        results: list[Any] = self.run_on_all(work if self.rank == 0 else lambda: None)
        return results[0]


def ask_hub_once(question: list[str | None], ask: Callable[[], T]) -> T:
    """The first of a machine's ranks to come calls `ask`. The others get its answer, which must be a JSON value.

    This needs no process group. The hub allows 500 requests in 5 minutes without a login, which a cluster would use up.
    """
    from huggingface_hub import constants

    name = xxhash.xxh3_64_hexdigest(json.dumps([socket.gethostname(), question]).encode())
    note = Path(constants.HF_HUB_CACHE, ".locks", f"sftlib-{name}.json")
    has_siblings, launch = _launch()
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_for(note.with_suffix(".lock"))
    except OSError:  # a cache that is read-only
        return ask()
    with lock:
        with contextlib.suppress(OSError, ValueError):
            answered_in, answer = json.loads(note.read_bytes())
            if has_siblings and answered_in == launch:
                return answer
        answer = ask()
        with contextlib.suppress(OSError):
            note.write_text(json.dumps([launch, answer]))
        return answer


def load_from_hub_once(question: list[str | None], load: Callable[[bool], T]) -> T:
    """`load` takes whether to stay offline. The ranks after the first read what that has left in the cache."""
    loaded: list[T] = []
    ask_hub_once(question, lambda: loaded.append(load(False)))
    return loaded[0] if loaded else load(True)


def _launch() -> tuple[bool, str]:
    """Whether another rank may have come first, and a name for the process that starts this machine's ranks."""
    has_siblings = any(name in os.environ for name in ("LOCAL_RANK", "SLURM_STEP_NUM_TASKS"))
    if os.environ.get("LOCAL_RANK") == "0" and "LOCAL_WORLD_SIZE" not in os.environ:
        has_siblings = False  # Lightning has this process start the others
    starter = psutil.Process(os.getppid() if has_siblings else None)
    return has_siblings, f"{starter.pid} {starter.create_time()}"

"""Agreement between a run's processes. It goes over gloo on the host, so it never waits for a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sftlib.errors import SftlibError
from sftlib.settings.execution import StrategySettings

T = TypeVar("T")

# A dead process is noticed at once, by its closed socket. This bounds the wait for a slow one, such as a writer.
PATIENCE = timedelta(minutes=StrategySettings.timeout_minutes)


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. The default is a process on its own."""

    rank: int = 0
    size: int = 1
    group: Any = None
    patience: timedelta = PATIENCE

    @classmethod
    def connect(cls, patience: timedelta = PATIENCE) -> "Ranks":
        """A new channel between all processes. A thread needs one of its own."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        return cls(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=patience), patience)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def highest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any rank it raises on all, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        result: Any = None
        failure: Exception | None = None
        report: SftlibError | None = None
        try:
            result = work()
        except SftlibError as error:
            failure = report = error
        except Exception as error:
            failure, report = error, SftlibError(f"rank {self.rank} failed: {type(error).__name__}: {error}")
        outcomes = self.gather((result, report))
        if failure is not None:
            raise failure
        for _, reported in outcomes:
            if reported is not None:
                raise reported
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result, or its failure, to all."""
        nothing: Any = None
        return self.each(work if self.rank == 0 else lambda: nothing)[0]

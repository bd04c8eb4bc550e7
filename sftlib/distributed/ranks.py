"""Agreement between a run's processes. It goes over gloo on the host, so it never waits for a GPU.

torch is imported only among several, so that reading a run's folder does not need it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from sftlib.errors import SftlibError
from sftlib.settings.model import StrategySettings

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
        import torch.distributed as dist

        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        group = dist.new_group(backend="gloo", timeout=patience)
        return cls(dist.get_rank(), dist.get_world_size(), group, patience)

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
            failure = error
            report = error
        except Exception as error:
            failure = error
            report = SftlibError(f"rank {self.rank} failed: {type(error).__name__}: {error}")
        outcomes = self.gather((result, report))
        if failure is not None:
            raise failure
        for _, reported in outcomes:
            if reported is not None:
                raise reported
        return [result for result, _ in outcomes]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result, or its failure, to all."""

        def work_on_rank0() -> Any:
            return work() if self.rank == 0 else None

        return self.run_on_all(work_on_rank0)[0]

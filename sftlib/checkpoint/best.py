"""Which of a run's validations is the best. It follows from their rows alone, so a resumed run and a reader agree."""

import math
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.record import RunRecord

Row = dict[str, Any]

CLEARLY = 0.1  # the share by which a loss is higher, or a score lower, if a step is clearly worse
CLEARLY_NATS = 0.05  # and the least that the loss has risen by, as a share of a loss near zero says little
_MAIN_SCORES = ("tool_call", "chrf", "f1")  # the first that a run has stands for its scores, unless it names one


def is_loss(metric: str) -> bool:
    """Lower is better for a loss, and higher for anything else."""
    return metric.partition("/")[0] == "val_loss"


@dataclass(frozen=True)
class Validations:
    rows: list[Row]  # oldest first; a value that is not finite may be None
    metric: str  # that they are judged by

    @classmethod
    def of_run(cls, record: RunRecord, metrics: list[Row]) -> Self:
        """From a run's files. Validations on data that a resume has since replaced are left out."""
        since = record.chosen.get("validated_since", 0)
        rows = [row for row in metrics if "val_loss" in row and row["step"] >= since]
        metric = record.in_use().get("best_metric", "auto")
        if metric == "auto":  # sftlib 0.1.0 did not record its choice
            is_all_squad = any("f1" in row and "chrf" not in row for row in rows)
            metric = "f1" if is_all_squad else "val_loss"
        return cls(rows, metric)

    @property
    def comparable(self) -> list[Row]:
        """The rows with the metric. For a score, only those on as many prompts as the latest."""
        rows = [row for row in self.rows if self.metric in row]
        if is_loss(self.metric):
            return rows
        return [row for row in rows if row.get("questions") == rows[-1].get("questions")]

    @property
    def ranked(self) -> list[Row]:
        """The trained steps whose loss is finite, the best first. Of equal scores, that with the lowest loss."""
        rows = [row for row in self.comparable if row["step"] > 0 and self._is_finite(row)]
        return sorted(rows, key=lambda row: (self._cost(row), row["val_loss"]))

    @property
    def best(self) -> Row | None:
        return next(iter(self.ranked), None)

    @property
    def waited(self) -> int:
        """The validations since the best. One at which the metric failed does not count."""
        best_step = self.best["step"] if self.best else 0
        return sum(row["step"] > best_step for row in self.comparable)

    def is_better(self, row: Row, other: Row) -> bool:
        return self._is_finite(row) and (not self._is_finite(other) or self._cost(row) < self._cost(other))

    def is_clearly_worse(self, row: Row, best: Row) -> bool:
        """In both the loss and the score. A run that generates no answers goes by its loss alone."""
        if not _is_number(row["val_loss"]):
            return True
        if row["val_loss"] - best["val_loss"] <= max(CLEARLY * best["val_loss"], CLEARLY_NATS):
            return False
        for name in _MAIN_SCORES if is_loss(self.metric) else (self.metric,):
            if _is_number(row.get(name)) and _is_number(best.get(name)):
                return row[name] <= best[name] - CLEARLY * abs(best[name])
        return True

    def step_for_final(self, wanted: str, last_step: int, kept: Collection[int]) -> int:
        """The step that --final `wanted` means, among the last and those whose weights are `kept`."""
        best = next((row for row in self.ranked if row["step"] in (last_step, *kept)), None)
        if best is None or wanted == "last":
            return last_step
        last = self.rows[-1]
        if wanted == "best" or (last["step"] == last_step and self.is_clearly_worse(last, best)):
            return best["step"]
        return last_step

    def better_than_last(self, run: Path) -> str | None:
        """A sentence on the best step whose checkpoint is kept, if the last validation was worse."""
        for row in self.ranked:
            checkpoint, last = layout.checkpoint_path(run, row["step"]), self.comparable[-1]
            if self.is_better(row, last) and checkpoint.is_dir():
                values = [
                    f"{value:.4g}" if _is_number(value) else "not finite"
                    for value in (row[self.metric], last[self.metric])
                ]
                return (
                    f"Step {row['step']} was better than step {last['step']}, with {self.metric} {values[0]} against "
                    f"{values[1]}. To use it, give {shlex.quote(str(checkpoint))} in place of the run"
                )
        return None

    def _cost(self, row: Row) -> float:
        return row[self.metric] if is_loss(self.metric) else -row[self.metric]

    def _is_finite(self, row: Row) -> bool:
        return _is_number(row["val_loss"]) and _is_number(row[self.metric])


def better_than_last(run: Path) -> str | None:
    """`Validations.better_than_last` for a run's folder. A model may well come without its run's files."""
    record = RunRecord.of_run(run)
    try:
        return Validations.of_run(record, read_metrics(run)).better_than_last(run) if record else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

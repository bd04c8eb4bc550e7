"""What a run writes step by step, its metrics, worst rows and answers, and which of its validations is the best.

The best follows from the rows alone, so a resumed run and a reader agree. The run may be finished, live or dead.
"""

import json
import math
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sftlib.checkpoint import atomic, layout, store
from sftlib.checkpoint.record import RunRecord
from sftlib.console import warn
from sftlib.paths import are_private

Row = dict[str, Any]

LOGS = (layout.METRICS, layout.WORST_ROWS)
CLEARLY = 0.1  # the share by which a loss is higher, or a score lower, if a step is clearly worse
CLEARLY_NATS = 0.05  # and the least that the loss has risen by, as a share of a loss near zero says little
# The first of these that a run has stands for its scores, unless it names one.
_MAIN_SCORES = ("tool_call", "accuracy", "json_field_f1", "chrf", "f1")


def read_metrics(run: Path, name: str = layout.METRICS) -> list[Row]:
    """Read the rows of metrics.jsonl, or of another of the `LOGS`, in order, each with a whole-number `step`."""
    path = run / name
    if not path.is_file():
        return []
    # What follows the last newline is a row that is still being written, or one that a kill cut short.
    lines = path.read_text(errors="replace").split("\n")[:-1]
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            warn(f"{path}, line {number} is not a row of metrics, and is left out")
    return rows


def _write_rows(path: Path, rows: list[Row], is_private: bool) -> None:
    with atomic.writing(path):
        atomic.write_text(path, "".join(json.dumps(row) + "\n" for row in rows), is_private)


def save_answers(run: Path, step: int, lines: str, is_private: bool) -> None:
    path = layout.answers_path(run, step)
    with atomic.writing(path):
        path.parent.mkdir(exist_ok=True)
        atomic.write_text(path, lines, is_private)


def set_aside_after(run: Path, step: int) -> list[Path]:
    """Keep all that the run has of later steps in set-aside/, and give the new paths. Rows are copied there."""
    kept = []
    for name in LOGS:
        if later := [row for row in read_metrics(run, name) if row["step"] > step]:
            kept.append(store.aside_path(run, name))
            _write_rows(kept[-1], later, are_private([run / name], kept[-1].parent))
    if answers := [path for answered, path in layout.answers(run).items() if answered > step]:
        kept.append(store.aside_path(run, layout.ANSWERS))
        kept[-1].mkdir()
        for path in answers:
            path.rename(kept[-1] / path.name)
    return kept + [store.set_aside(run, folder) for folder in store.weights_after(run, step)]


def rewind(run: Path, step: int, earlier: Path | None, is_private: bool) -> None:
    """Leave in `run` what the `earlier` one wrote up to `step`. That is the run itself, unless it branches."""
    for name in LOGS:
        rows = read_metrics(earlier, name) if earlier else []
        was_private = earlier is not None and bool(rows) and are_private([earlier / name], run)
        quotes_private_rows = name == layout.WORST_ROWS and (is_private or was_private)
        _write_rows(run / name, [row for row in rows if row["step"] <= step], quotes_private_rows)
    answers = layout.answers(earlier) if earlier else {}
    kept = {answered: path for answered, path in answers.items() if answered <= step}
    for answered, path in layout.answers(run).items():
        if answered not in kept:
            path.unlink()
    for answered, path in kept.items():
        save_answers(run, answered, path.read_text(encoding="utf-8"), is_private or are_private([path], run))


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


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
        if not is_number(row["val_loss"]):
            return True
        if row["val_loss"] - best["val_loss"] <= max(CLEARLY * best["val_loss"], CLEARLY_NATS):
            return False
        for name in _MAIN_SCORES if is_loss(self.metric) else (self.metric,):
            if is_number(row.get(name)) and is_number(best.get(name)):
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
                worse = f"{last[self.metric]:.4g}" if is_number(last[self.metric]) else "not finite"
                return (
                    f"Step {row['step']} was better than step {last['step']}, "
                    f"with {self.metric} {row[self.metric]:.4g} against {worse}. "
                    f"To use it, give {shlex.quote(str(checkpoint))} in place of the run"
                )
        return None

    def _cost(self, row: Row) -> float:
        return row[self.metric] if is_loss(self.metric) else -row[self.metric]

    def _is_finite(self, row: Row) -> bool:
        return is_number(row["val_loss"]) and is_number(row[self.metric])

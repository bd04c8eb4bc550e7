"""All that a report shows of one run, be it finished, live or dead."""

import itertools
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sftlib.checkpoint import layout
from sftlib.checkpoint.best import Validations
from sftlib.checkpoint.metrics import read_metrics
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.store import standing_final
from sftlib.console import warn
from sftlib.errors import InputError
from sftlib.evaluation.scores import number, of_each_source, shown_names, title, with_note

Series = list[tuple[int, float]]  # (step, value)


@dataclass(frozen=True)
class History:
    folder: Path
    info: RunRecord
    rows: list[dict[str, Any]]  # of metrics.jsonl, with `tokens_per_second` added

    @classmethod
    def read(cls, folder: Path) -> Self:
        _require_run(folder)
        rows = read_metrics(folder)
        for row in rows:
            if _is_number(row.get("tokens")) and _is_number(row.get("seconds")) and row["seconds"]:
                row["tokens_per_second"] = row["tokens"] / row["seconds"]
        record = RunRecord.of_run(folder)
        if record is None or not record.versions:
            warn(f"{folder / layout.RUN_INFO} is missing or damaged, so the report lacks this run's settings and data")
        return cls(folder, record or RunRecord(), rows)

    @property
    def step(self) -> int:
        """The last step that has a row."""
        return max((row["step"] for row in self.rows), default=0)

    @property
    def is_finished(self) -> bool:
        has_ended = self.step == self.info.chosen.get("steps") or self.is_out_of_patience
        return has_ended and (self.folder / layout.FINAL).is_dir()

    @property
    def is_out_of_patience(self) -> bool:
        patience = self.info.settings.get("patience")
        return isinstance(patience, int) and self.validations.waited >= patience

    @property
    def state(self) -> str:
        word = "Finished" if self.is_finished else "Unfinished"
        if self.is_finished and self.step != self.info.chosen.get("steps"):
            word = "Stopped by patience"
        state = f"{word}, step {self.step} of {self.info.chosen.get('steps', '?')}"
        if self.model_step != self.step:
            state += f"; final/ and these scores are of step {self.model_step}"
        return state

    @cached_property
    def model_step(self) -> int:
        """The step that the run stands for: its last, or the earlier one that is in final/."""
        final = standing_final(self.folder)
        if final and final.step and final.step < (final.last_step or 0) == self.step:
            return final.step
        return self.step

    @cached_property
    def validations(self) -> Validations:
        return Validations.of_run(self.info, self.rows)

    @property
    def best(self) -> str:
        """Such as "step 8, F1 61.3"."""
        row, metric = self.validations.best, self.validations.metric
        if row is None:
            return ""
        return f"step {row['step']}, {title(metric)} {number(metric, row[metric])}{self.note(metric, row['step'])}"

    @cached_property
    def validation_keys(self) -> dict[str, None]:
        return {key: None for row in self.rows if "val_loss" in row for key in row if _is_number(row[key])}

    @cached_property
    def sources(self) -> list[str]:
        """The names of those that have metrics of their own."""
        return list(of_each_source(dict.fromkeys(itertools.chain.from_iterable(self.rows))))

    def series(self, name: str) -> Series:
        """One metric's values by step, without those that are missing or not finite."""
        return [(row["step"], row[name]) for row in self.rows if _is_number(row.get(name))]

    def scores(self, name: str) -> Series:
        """A validation metric's values, up to those of the run's model."""
        return [(step, value) for step, value in self.series(name) if step <= self.model_step]

    def note(self, key: str, step: int) -> str:
        """What stands after that step's value of a validation metric: its counts, which a loss has not."""
        row = next(row for row in reversed(self.rows) if row["step"] == step and _is_number(row.get(key)))
        numbers = {name: value for name, value in row.items() if _is_number(value)}
        return with_note(numbers, key).removeprefix(number(key, row[key]))

    def total(self, name: str) -> float:
        return sum(value for _, value in self.series(name))

    def answered_steps(self) -> list[int]:
        """The steps with saved answers, up to that of the run's model."""
        return [step for step in layout.answers(self.folder) if step <= self.model_step]

    def answers(self, step: int) -> list[dict[str, Any]]:
        path = layout.answers(self.folder)[step]
        try:
            return [dict(json.loads(line)) for line in path.read_bytes().splitlines()]
        except (OSError, ValueError, TypeError):
            warn(f"{path} is damaged, and is left out of the report")
            return []


def score_names(runs: list[History]) -> list[str]:
    """The validation loss and the scores that any of the runs has."""
    return shown_names({key: None for run in runs for key in run.validation_keys})


def _require_run(folder: Path) -> None:
    if any((folder / name).is_file() for name in (layout.METRICS, layout.RUN_INFO)):
        return
    problem = f"has no {layout.METRICS}" if folder.exists() else "does not exist"
    suggestion = "the --ckpt-folder that it was trained with"
    inner = sorted(folder.glob(f"*/{layout.METRICS}"))
    if inner:  # a folder of runs, such as runs/
        suggestion = f"such as {inner[0].parent}"
    raise InputError(f"{folder} {problem}; give a run's folder, {suggestion}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

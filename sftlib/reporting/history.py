"""All that a report shows of one run, be it finished, live or dead: its curves, its scores and its loss spikes."""

import itertools
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import Row, Validations, is_number, read_metrics
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.store import standing_final
from sftlib.console import warn
from sftlib.errors import InputError
from sftlib.evaluation.scores import number, of_each_source, shown_names, title, with_note
from sftlib.settings.run import PREFERENCE_SCORES

Series = list[tuple[int, float]]  # (step, value)

NEIGHBOURS = 10  # steps on each side of a spike
NOISES = 4  # how far above them it is, in typical changes from one step to the next
LEAST_RISE = 1.1
MOST_SPIKES = 20
MOST_ROWS = 5  # of the whole run


@dataclass(frozen=True)
class History:
    folder: Path
    info: RunRecord
    rows: list[Row]  # of metrics.jsonl, with `tokens_per_second` and `peak_gigabytes` added

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not any((folder / name).is_file() for name in (layout.METRICS, layout.RUN_INFO)):
            problem = f"has no {layout.METRICS}" if folder.exists() else "does not exist"
            inner = sorted(folder.glob(f"*/{layout.METRICS}"))  # in a folder of runs, such as runs/
            which = f"such as {inner[0].parent}" if inner else "the --ckpt-folder that it was trained with"
            raise InputError(f"{folder} {problem}; give a run's folder, {which}")
        rows = read_metrics(folder)
        for row in rows:
            if is_number(row.get("tokens")) and is_number(row.get("seconds")) and row["seconds"]:
                row["tokens_per_second"] = row["tokens"] / row["seconds"]
            if is_number(row.get("peak_memory")):
                row["peak_gigabytes"] = row["peak_memory"] / 1e9
        record = RunRecord.of_run(folder)
        if record is None or not record.versions:
            warn(f"{folder / layout.RUN_INFO} is missing or damaged, so the report lacks this run's settings and data")
        return cls(folder, record or RunRecord(), rows)

    @property
    def step(self) -> int:
        return max((row["step"] for row in self.rows), default=0)

    @property
    def state(self) -> str:
        steps, patience = self.info.chosen.get("steps", "?"), self.info.settings.get("patience")
        has_final, word = (self.folder / layout.FINAL).is_dir(), "Unfinished"
        if has_final and self.step == steps:
            word = "Finished"
        elif has_final and isinstance(patience, int) and self.validations.waited >= patience:
            word = "Stopped by patience"
        state = f"{word}, step {self.step} of {steps}"
        if self.model_step != self.step:
            state += f"; final/ and these scores are of step {self.model_step}"
        return state

    @cached_property
    def model_step(self) -> int:
        """The step that the run stands for: its last, or the earlier one that is in final/."""
        final = standing_final(self.folder)
        if final and final.step and final.step < final.last_step == self.step:
            return final.step
        return self.step

    @cached_property
    def validations(self) -> Validations:
        return Validations.of_run(self.info, self.rows)

    @property
    def best(self) -> str:
        """Its best validation, such as "step 8, F1 61.3"."""
        row, metric = self.validations.best, self.validations.metric
        if row is None:
            return ""
        return f"step {row['step']}, {title(metric)} {number(metric, row[metric])}{self.note(metric, row['step'])}"

    @cached_property
    def sources(self) -> list[str]:
        """The names of those that have metrics of their own."""
        return list(of_each_source(dict.fromkeys(itertools.chain.from_iterable(self.rows))))

    def series(self, name: str) -> Series:
        """One metric's values by step, without those that are missing or not finite."""
        is_score = name.partition("/")[0] in PREFERENCE_SCORES  # which steps have too
        rows = [row for row in self.rows if "val_loss" in row] if is_score else self.rows
        return [(row["step"], row[name]) for row in rows if is_number(row.get(name))]

    def scores(self, name: str) -> Series:
        """A validation metric's values, up to those of the run's model."""
        return [(step, value) for step, value in self.series(name) if step <= self.model_step]

    def note(self, key: str, step: int) -> str:
        """What stands after that step's value of a validation metric: its counts, which a loss has not."""
        row = next(row for row in reversed(self.rows) if row["step"] == step and is_number(row.get(key)))
        numbers = {name: value for name, value in row.items() if is_number(value)}
        return with_note(numbers, key).removeprefix(number(key, row[key]))

    def total(self, name: str) -> float:
        return sum(value for _, value in self.series(name))

    def answers(self, step: int) -> list[Row]:
        path = layout.answers(self.folder)[step]
        try:
            return [dict(json.loads(line)) for line in path.read_bytes().splitlines()]
        except (OSError, ValueError, TypeError):
            warn(f"{path} is damaged, and is left out of the report")
            return []

    def spikes(self) -> list[Row]:
        """Give the highest, in order of step. A loss that is not finite is a spike too, and is None."""
        losses, usual = dict(self.series("loss")), spiking_steps(self.series("loss"))
        steps = [row["step"] for row in self.rows if "loss" in row and row["step"] not in losses]
        steps += sorted(usual, key=lambda step: usual[step] - losses[step])
        return [
            {"step": step, "loss": losses.get(step), "usual": usual.get(step), "rows": self._worst.get(step, [])}
            for step in sorted(steps[:MOST_SPIKES])
        ]

    def worst_rows(self) -> list[Row]:
        """Give those that added most to their step's loss. One bad row in a large step makes no spike."""
        blamed = []
        for step, loss in self.series("loss"):
            for row in self._worst.get(step, []):
                if row["loss"] is not None and row["loss"] > loss:
                    blamed.append(row | {"step": step, "step_loss": loss})
        blamed.sort(key=lambda row: (row["step_loss"] - row["loss"]) * row["targets"])
        by_place: dict[str, Row] = {}  # a row comes again in each epoch
        for row in blamed:
            by_place.setdefault(row["place"], row)
        return list(by_place.values())[:MOST_ROWS]

    @cached_property
    def _worst(self) -> dict[int, list[Row]]:
        lines = read_metrics(self.folder, layout.WORST_ROWS)
        return {line["step"]: list(filter(_is_whole, line["rows"])) for line in lines if type(line.get("rows")) is list}


def score_names(runs: list[History]) -> list[str]:
    """Name the validation loss and the scores that any of the runs has."""
    validations = [row for run in runs for row in run.rows if "val_loss" in row]
    return shown_names({key: None for row in validations for key in row if is_number(row[key])})


def spiking_steps(losses: Series) -> dict[int, float]:
    """Give each with the median loss of its neighbours. A curve that only falls has none, however steep it is."""
    values = np.array([loss for _, loss in losses])
    found = {}
    for index in (np.flatnonzero(values[1:] > values[:-1]) + 1).tolist():
        before, after = values[max(0, index - NEIGHBOURS) : index], values[index + 1 : index + 1 + NEIGHBOURS]
        around = np.concatenate([before, after])
        if len(around) < 3:
            continue
        # The higher side counts, or every step early in a falling curve would stand out.
        usual = max(float(np.median(side)) for side in (before[-3:], around))
        noise = np.median(np.abs(np.diff(around)))
        if values[index] > max(LEAST_RISE * usual, usual + NOISES * noise):
            found[losses[index][0]] = usual
    return found


def _is_whole(row: object) -> bool:
    kinds = {"place": str, "loss": int | float | None, "targets": int}
    return isinstance(row, dict) and all(key in row and isinstance(row[key], kind) for key, kind in kinds.items())

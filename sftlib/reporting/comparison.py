"""The report's first table, for the terminal: the validation of each run's model, and its best."""

from sftlib.console import columns
from sftlib.evaluation.scores import heading, number
from sftlib.reporting.history import History, score_names
from sftlib.reporting.page import labels


def comparison(runs: list[History]) -> str:
    names = score_names(runs)
    rows = [["Run", "State", *map(heading, names), "Best"]]
    for label, run in zip(labels([run.folder for run in runs]), runs, strict=True):
        rows.append([label, run.state, *_last_values(run, names, ""), run.best])
        for source in run.sources:
            if any(values := _last_values(run, names, f"/{source}")):
                rows.append([f"  {source}", "", *values, ""])
    return columns(rows)


def _last_values(run: History, names: list[str], suffix: str) -> list[str]:
    cells = []
    for name in names:
        cell = ""
        for step, value in run.scores(name + suffix)[-1:]:
            cell = number(name, value) + run.note(name + suffix, step)
            if step != run.model_step:
                cell += f" at step {step}"
        cells.append(cell)
    return cells

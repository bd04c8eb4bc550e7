"""One self-contained HTML page for a run, or for several side by side."""

import itertools
import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from sftlib.checkpoint import atomic, layout
from sftlib.console import clock, printable
from sftlib.evaluation.scores import heading, number
from sftlib.paths import are_private
from sftlib.reporting.charts import charts, colour
from sftlib.reporting.history import History, score_names
from sftlib.reporting.spikes import Blame

MOST_ANSWERS = 50
MOST_CHARACTERS = 600  # of one prompt or answer


@dataclass(frozen=True)
class _Column:
    """A run's answers at one step."""

    run: int  # its place among the page's runs
    step: int
    answers: dict[tuple[str, str], dict[str, Any]]  # by id and prompt, as two data sets may share an id


def is_report(path: Path) -> bool:
    """Whether any version of sftlib wrote this page."""
    return path.is_file() and "· sftlib</title>".encode() in path.read_bytes()


def write_report(folders: list[Path], output: Path) -> list[History]:
    """Write the page. It reads only the runs' files, so it also serves a run that is live or was killed."""
    runs = [History.read(folder) for folder in folders]
    quoted = [path for folder in folders for path in (folder / layout.RUN_INFO, *layout.answers(folder).values())]
    atomic.write_text(output, render(runs), are_private(quoted, output.parent))
    return runs


@cache
def template() -> jinja2.Template:
    """The page's template. It escapes every value, as prompts, answers and folders' names may hold markup."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shortened": _shortened, "setting": _setting, "clock": clock}
    return environment.get_template("page.html.jinja")


def render(runs: list[History]) -> str:
    columns = _answer_columns(runs)
    questions: dict[tuple[str, str], dict[str, Any]] = {}  # any one answer to each, for its prompt and references
    for column in columns:
        questions |= column.answers
    settings = [run.info.in_use() for run in runs]
    given, differing = _setting_names(settings)
    page = template().render(
        runs=runs,
        labels=labels([run.folder for run in runs]),
        colour=colour,
        scores={name: heading(name) for name in score_names(runs)},
        number=number,
        blames=[Blame(run) for run in runs],
        charts=charts(runs),
        columns=columns,
        questions=list(questions.items())[:MOST_ANSWERS],
        question_count=len(questions),
        settings=settings,
        given=given,
        differing=differing,
    )
    return printable(page)


def _setting_names(settings: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """The settings that any run has a value for, and those that differ between the runs."""
    given = []
    differing = []
    for name in dict.fromkeys(itertools.chain.from_iterable(settings)):
        values = [of_run.get(name) for of_run in settings]
        if any(value not in (None, []) for value in values):
            given.append(name)
        if any(value != values[0] for value in values):
            differing.append(name)
    return given, differing


def _answer_columns(runs: list[History]) -> list[_Column]:
    """One run's first and last answers, or the last of each of several."""
    columns = []
    for index, run in enumerate(runs):
        steps = run.answered_steps()
        shown = set(steps[-1:])
        if len(runs) == 1:
            shown.update(steps[:1])
        for step in sorted(shown):
            answers = {(str(answer.get("id")), str(answer.get("prompt"))): answer for answer in run.answers(step)}
            if answers:
                columns.append(_Column(index, step, answers))
    return columns


def labels(folders: list[Path]) -> list[str]:
    """The folders' names, with as much of their paths as tells them apart.

    runs/a, runs/b  ->  a, b        runs/a/lora, runs/b/lora  ->  a/lora, b/lora
    """
    paths = [folder.resolve() for folder in folders]
    names = [path.name for path in paths]
    if len(set(names)) == len(set(paths)):
        return names
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _shortened(value: Any) -> str:
    text = str(value)
    if len(text) <= MOST_CHARACTERS:
        return text
    return text[:MOST_CHARACTERS] + " …"


def _setting(value: Any) -> str:
    """A setting's value for a table's cell: text and lists of text without quotes, and anything else as JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return json.dumps(value, ensure_ascii=False)

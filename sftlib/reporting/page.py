"""One self-contained HTML page for a run or for several side by side, and its first table for the terminal."""

import itertools
import json
import os
from functools import cache
from pathlib import Path

import jinja2

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.metrics import Row
from sftlib.console import clock, columns, printable
from sftlib.evaluation.breakdown import confusions
from sftlib.evaluation.scores import heading, number
from sftlib.paths import are_private
from sftlib.reporting.charts import charts, colour
from sftlib.reporting.history import History, score_names

MOST_ANSWERS = 50

Answers = dict[tuple[str, str], Row]  # by id and prompt, as two data sets may share an id


def is_report(path: Path) -> bool:
    """Whether any version of sftlib wrote this page."""
    return path.is_file() and "· sftlib</title>".encode() in path.read_bytes()


def write_report(folders: list[Path], output: Path) -> list[History]:
    """Write the page. It reads only the runs' files, so it also serves a run that is live or was killed."""
    runs = [History.read(folder) for folder in folders]
    answers = _answers(runs)
    questions = {key: answer for column in answers.values() for key, answer in column.items()}
    settings = [run.info.in_use() for run in runs]
    values = {name: [of_run.get(name) for of_run in settings] for name in itertools.chain.from_iterable(settings)}
    page = template().render(
        runs=runs,
        labels=_labels(runs),
        scores={name: heading(name) for name in score_names(runs)},
        charts=charts(runs),
        columns=answers,
        questions=list(questions.items())[:MOST_ANSWERS],
        question_count=len(questions),
        confusions={run: _confusions(step, column) for (run, step), column in answers.items()},  # of its last step
        settings=settings,
        given=[name for name, row in values.items() if any(value not in (None, []) for value in row)],
        differing=[name for name, row in values.items() if any(value != row[0] for value in row)],
    )
    quoted = [path for folder in folders for path in (folder / layout.RUN_INFO, *layout.answers(folder).values())]
    quoted += [path for folder in folders if (path := folder / layout.WORST_ROWS).exists()]
    atomic.write_text(output, printable(page), are_private(quoted, output.parent))
    return runs


def comparison(runs: list[History]) -> str:
    """Give a plain table of the validation of each run's model, and of its best."""
    names = score_names(runs)
    rows = [["Run", "State", *map(heading, names), "Best"]]
    for label, run in zip(_labels(runs), runs, strict=True):
        rows.append([label, run.state, *(_last_value(run, name) for name in names), run.best])
        for source in run.sources:
            if any(values := [_last_value(run, f"{name}/{source}") for name in names]):
                rows.append([f"  {source}", "", *values, ""])
    return columns(rows)


def _last_value(run: History, key: str) -> str:
    if not run.scores(key):
        return ""
    step, value = run.scores(key)[-1]
    cell = number(key, value) + run.note(key, step)
    return cell if step == run.model_step else f"{cell} at step {step}"


@cache
def template() -> jinja2.Template:
    """Load the page's template. It escapes every value, as prompts, answers and folders' names may hold markup."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"setting": _setting, "clock": clock}
    return environment.get_template("page.html.jinja", globals={"colour": colour, "number": number})


def _answers(runs: list[History]) -> dict[tuple[int, int], Answers]:
    """Read one run's first and last answers, or the last of each of several, by the run's place and the step."""
    found = {}
    for index, run in enumerate(runs):
        steps = [step for step in layout.answers(run.folder) if step <= run.model_step]
        for step in sorted({*steps[:1], *steps[-1:]}) if len(runs) == 1 else steps[-1:]:
            if answers := run.answers(step):
                found[index, step] = {(str(answer.get("id")), str(answer.get("prompt"))): answer for answer in answers}
    return found


def _confusions(step: int, answers: Answers) -> Row:
    labelled = [answer for answer in answers.values() if answer.get("likeliest_label") and answer.get("references")]
    pairs = [(str(answer["references"][0]), str(answer["likeliest_label"])) for answer in labelled]
    return {"step": step, "questions": len(pairs), "rows": confusions(pairs)}


def _labels(runs: list[History]) -> list[str]:
    """Give the folders' names, with as much of their paths as tells them apart.

    runs/a, runs/b  ->  a, b        runs/a/lora, runs/b/lora  ->  a/lora, b/lora
    """
    paths = [run.folder.resolve() for run in runs]
    names = [path.name for path in paths]
    if len(set(names)) == len(set(paths)):
        return names
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _setting(value: object) -> str:
    """Show text and lists of text without quotes, and anything else as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return json.dumps(value, ensure_ascii=False)

"""Prompts, references and outputs side by side: for the terminal, for a logger, and as a run's files."""

import io
import itertools
import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sftlib.console import printable, shortened
from sftlib.evaluation.scores import TITLES, Prediction, shown_names, title
from sftlib.settings.inference import CUT_MARK

CELL_CHARACTERS = 100


def render(answers: Sequence[Prediction], rows: int) -> str:
    """A few answers from all over the list, as plain text."""
    shown = answers[:: max(1, len(answers) // rows)][:rows]
    name = _score_names(shown)[-1]
    if name == "accuracy":
        shown = [replace(answer, output=answer.label, cut_short=False) if answer.label else answer for answer in shown]
    table = Table(box=None, expand=True, padding=(0, 0, 0, 2))
    for heading in ("Prompt", "Reference", "Output"):
        table.add_column(heading, ratio=1, overflow="fold")
    table.add_column(Text(title(name)), justify="right")
    for answer in shown:
        score = ""  # in mixed data, an answer may be of a kind that has another score
        if name in answer.scores:
            score = f"{answer.scores[name]:.0f}" if name in TITLES else f"{answer.scores[name]:.3g}"
        prompt, references, output = map(_shortened, _texts(answer))
        table.add_row(Text(prompt), Text(references), Text(output + CUT_MARK * answer.cut_short), score)
    text = io.StringIO()
    width = min(shutil.get_terminal_size((120, 0)).columns, 160)
    Console(file=text, width=width, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def for_logger(answers: Sequence[Prediction]) -> dict[str, Any]:
    """The keywords of a logger's `log_table`."""
    names, data = _score_names(answers), []
    for answer in answers:
        texts = [printable(text) for text in (answer.id, *_texts(answer))]
        data.append([*texts, *map(answer.scores.get, names), answer.cut_short])
    return {"columns": ["id", "prompt", "reference", "output", *names, "cut_short"], "data": data}


def as_lines(answers: Sequence[Prediction]) -> str:
    return "".join(json.dumps(answer.as_row()) + "\n" for answer in answers)


def _score_names(answers: Sequence[Prediction]) -> list[str]:
    return shown_names(dict.fromkeys(itertools.chain.from_iterable(answer.scores for answer in answers)))


def _texts(answer: Prediction) -> tuple[str, str, str]:
    """The prompt, the references and the output, as a table's cells."""
    output = answer.output
    if output is None:
        output = "(not run)"
    elif output == "" and answer.kind == "squad":
        output = "(no answer)"
    references = " | ".join(dict.fromkeys(answer.references)) or "(no answer)"
    return answer.prompt, references, output


def _shortened(text: str) -> str:
    return shortened(printable(" ".join(text.split())), CELL_CHARACTERS)

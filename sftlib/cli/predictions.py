"""`sftlib generate --data`: answer every row, on standard output or in the file of --output."""

import argparse
import csv
import io
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from sftlib.checkpoint import atomic
from sftlib.cli.output import SEPARATORS, Write, refuse_overwriting
from sftlib.console import counted, counting_rows, say, tell, waiting_for, warn
from sftlib.data.corpus.columns import prompts_only
from sftlib.data.corpus.examples import examples_of, files_of, rows_with_examples
from sftlib.data.example import Example, Kind
from sftlib.data.readers.rows import Fields, Unreadable
from sftlib.data.readers.sources import Source, evaluation_sources
from sftlib.errors import InputError
from sftlib.generation.generator import ReplyText
from sftlib.generation.prompting import no_room
from sftlib.inference import LoadedModel
from sftlib.paths import are_private
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.inference import CUT_MARK, GenerationSettings

T = TypeVar("T")

EXAMPLES_PER_RANK = 128  # answered before their lines are written
LEAST_ROOM = 1024  # new tokens for a row, however short the sequences that the model was tuned on
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?\s*")


def print_predictions(model: LoadedModel, sampling: GenerationSettings, as_json: bool, write: Write) -> None:
    rows = ((example.id, example) for example in examples_of(*_prompts_of(model), StepSettings.seed))
    for id, text in itertools.chain.from_iterable(_predicted(model, rows, sampling)):
        if as_json:
            write(json.dumps({"id": id} | ({"text": None} if text is None else text.as_row())) + "\n")
        else:
            write(f"[{id}] {'(too long to run)' if text is None else text.marked()}\n")


def save_predictions(model: LoadedModel, sampling: GenerationSettings, args: argparse.Namespace) -> None:
    path, (sources, data) = args.output, _prompts_of(model)
    refuse_overwriting({"output": path}, args, data, [model.settings.model, model.source.name])
    # All rows are read first, so that a bad one stops the job before it starts.
    prompts = map(model.to_answer, examples_of(sources, data, StepSettings.seed))
    with_labels = sum(bool(model.labels_of(example)) for example in prompts)
    added = ["prediction", "probability"] if with_labels and not sampling.options() else ["prediction"]
    layouts = Counter(tuple(fields) for fields, _ in rows_with_examples(sources, data))
    columns, total = list(dict.fromkeys(itertools.chain(*layouts))), layouts.total()
    for name in set(added).intersection(columns):
        raise InputError(f"the data has a column {name} already, which --output would replace; rename it")

    job = model.fingerprint(sampling, [source.fingerprint() for source in sources])
    file = PredictionFile(path, columns + added, job)
    done = model.ranks.run_on_rank0(lambda: file.open(are_private(files_of(data), path.parent)))
    if done:
        say(f"Going on after the {counted(done, 'row')} that {path} has.")
    elif total > EXAMPLES_PER_RANK:
        say("If this is stopped, the same command goes on from the last row that was written.")
    rows = itertools.islice(rows_with_examples(sources, data), done, None)
    cut_short = 0
    with counting_rows("Predicting", total, done) as count:
        for chunk in _predicted(model, rows, sampling, done):
            if model.ranks.rank == 0:
                file.add([fields | _as_cells(text, added) for fields, text in chunk])
            cut_short += sum(text is not None and text.cut_short for _, text in chunk)
            count(len(chunk))
    if model.ranks.rank == 0:
        file.finish()
    if cut_short:
        warn(f"{cut_short:,} of the predictions had not stopped, and end in{CUT_MARK}; raise --max-new-tokens")
    say(f"Wrote {counted(total, 'row')} to {path}")


def _as_cells(text: ReplyText | None, columns: list[str]) -> dict[str, object]:
    cells = {} if text is None else text.as_row() | {"prediction": text.marked()}
    return {name: cells.get(name) for name in columns}


def _prompts_of(model: LoadedModel) -> tuple[list[Source], DataSettings]:
    sources = evaluation_sources(model.data, model.settings.offline)
    return sources, prompts_only(model.data, sources, model.saved_format.first_label if model.saved_format else "A")


def _predicted(
    model: LoadedModel, rows: Iterator[tuple[T, Example | None]], sampling: GenerationSettings, done: int = 0
) -> Iterator[list[tuple[T, ReplyText | None]]]:
    """Each row's key with its reply, a chunk at a time, so that results appear before a large file is done."""
    longest = model.saved_format.longest if model.saved_format else None
    if longest and sampling.max_new_tokens is None:  # or a reply that never stops would hold up all the rows
        sampling = replace(sampling, max_new_tokens=max(LEAST_ROOM, 2 * longest))
    announced: set[Kind] = set()
    too_long: list[tuple[int, Kind]] = []  # each one's tokens
    while chunk := list(itertools.islice(rows, EXAMPLES_PER_RANK * model.parallel.data_ranks)):
        examples = {number: model.to_answer(example) for number, (_, example) in enumerate(chunk) if example}
        # Later chunks have the count of rows to show.
        waiting = nullcontext() if announced else waiting_for("answering the first rows", tell)
        for kind in sorted({example.kind for example in examples.values()} - announced):
            say(f"Prompt: {model.encoder.prompt_format.describe(kind)}")
            announced.add(kind)
            if kind == "pairs":
                model.require_template_choice()
        with waiting:
            texts = dict(zip(examples, model.predictions(list(examples.values()), sampling, done), strict=True))
        for example in (examples[number] for number, text in texts.items() if text is None):
            too_long.append((max(map(len, model.encoder.prompts(example))), example.kind))
        yield [(key, texts.get(number)) for number, (key, _) in enumerate(chunk)]
        done += len(chunk)
    if too_long:
        warn(no_room(model.encoder, too_long, done, "so there is no prediction"))


class PredictionFile:
    """Each row as it came, with its prediction. `job` is a fingerprint of all that decides the predictions.

    Rows are added as they are finished. Until the last, a hidden note beside the file says which job it is and how far
    that has got, so that the same command goes on from there.
    """

    def __init__(self, path: Path, columns: Sequence[str], job: str) -> None:
        self.path, self.columns, self.job = path, columns, job
        self.done = 0  # rows
        self._separator = SEPARATORS[path.suffix.lower()]
        self._note = path.with_name(f".{path.name}.unfinished")

    def open(self, is_private: bool) -> int:
        """Return how many rows this job has written before it was stopped. No other file's rows are replaced."""
        job, rows, size = None, 0, 0
        with suppress(OSError, ValueError):
            job, rows, size = json.loads(self._note.read_text())
        written = self.path.stat().st_size if self.path.exists() else 0
        if written and written >= size and job == self.job:
            os.truncate(self.path, size)  # a kill may have cut a later row short
            self.done = rows
            return rows
        if written and rows:
            raise InputError(
                f"{self.path} has {counted(rows, 'row')} of a stopped job with another model, data or flags; run that "
                "command again to finish it, or delete the file, or name another --output"
            )
        if written > size:
            raise InputError(f"--output {self.path} exists; name another file, or delete it")
        with atomic.writing(self.path):
            header = self._line(dict(zip(self.columns, self.columns, strict=True))) if self._separator else ""
            atomic.write_text(self.path, header, is_private)
            self._write_note()
        return 0

    def add(self, rows: Sequence[Fields]) -> None:
        with atomic.writing(self.path):
            with self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(map(self._line, rows))
            atomic.flush(self.path)
            self.done += len(rows)
            self._write_note()

    def finish(self) -> None:
        self._note.unlink()

    def _write_note(self) -> None:
        atomic.write_text(self._note, json.dumps([self.job, self.done, self.path.stat().st_size]))

    def _line(self, row: Fields) -> str:
        if self._separator is None:
            return json.dumps(row, ensure_ascii=False, default=_shown) + "\n"
        line = io.StringIO()
        csv.writer(line, delimiter=self._separator).writerow(_cell(row.get(name)) for name in self.columns)
        return line.getvalue()


def _cell(value: object) -> str:
    """An apostrophe keeps a spreadsheet from taking a text for a formula. A number needs none."""
    if value is None:
        return ""
    text = value.text if isinstance(value, Unreadable) else value
    if not isinstance(text, str):
        text = json.dumps(text, ensure_ascii=False, default=_shown)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _shown(value: object) -> str:
    return value.text if isinstance(value, Unreadable) else str(value)

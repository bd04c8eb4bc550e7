"""The file of `sftlib generate --output`: each row as it came, with its prediction.

Rows are added as they are finished. Until the last, a hidden note beside the file says which job it is and how far that
has got, so that the same command goes on from there. A finished file's hash is kept in the cache, so that a later job
replaces it only if nobody has changed it.
"""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sftlib.checkpoint import atomic
from sftlib.console import counted
from sftlib.data.readers.rows import Fields, Unreadable
from sftlib.errors import InputError

PREDICTION, PROBABILITY = "prediction", "probability"
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?%?\s*")


def require_known_kind(path: Path) -> None:
    if path.suffix.lower() not in _SEPARATORS:
        raise InputError(f"--output {path} must end in .csv, .tsv or .jsonl, which says how it is written")


class PredictionFile:
    """`job` is a fingerprint of all that decides the predictions. Making one finds how many rows are `done`."""

    def __init__(self, path: Path, columns: Sequence[str], job: str, is_private: bool) -> None:
        self.path, self.columns, self.job = path, columns, job
        self._separator = _SEPARATORS[path.suffix.lower()]
        self._note = path.with_name(f".{path.name}.unfinished")
        self.done = self._rows_to_keep()
        if not self.done:
            with atomic.writing(path):
                header = self._line(dict(zip(columns, columns, strict=True))) if self._separator else ""
                atomic.write_text(path, header, is_private)
                self._write_note()

    def add(self, rows: Sequence[Fields]) -> None:
        with atomic.writing(self.path):
            with self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(map(self._line, rows))
            atomic.flush(self.path)
            self.done += len(rows)
            self._write_note()

    def finish(self) -> None:
        self._note.unlink()
        with suppress(OSError):  # without the mark, the file is only never replaced
            self._mark().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._mark().touch()

    def _mark(self) -> Path:
        from sftlib.data.corpus.cache import cache_folder
        from sftlib.hashing import file_checksum

        return cache_folder() / "predictions" / file_checksum(self.path)

    def _rows_to_keep(self) -> int:
        """Those of this job, if it was stopped. Of other files, only predictions as they were written are replaced."""
        if not self.path.exists():
            return 0
        job, rows, size = None, 0, 0
        with suppress(OSError, ValueError):
            job, rows, size = json.loads(self._note.read_text())
        if job == self.job and self.path.stat().st_size >= size:
            os.truncate(self.path, size)  # a kill may have cut a later row short
            return rows
        if rows:
            raise InputError(
                f"{self.path} has {counted(rows, 'row')} of a stopped job with another model, data or flags; run that "
                "command again to finish it, or delete the file, or name another --output"
            )
        if self.path.stat().st_size > size and not self._mark().exists():
            raise InputError(
                f"--output {self.path} exists, and is no file of predictions as sftlib wrote it; "
                "name another, or delete it"
            )
        return 0

    def _write_note(self) -> None:
        atomic.write_text(self._note, json.dumps([self.job, self.done, self.path.stat().st_size]))

    def _line(self, row: Fields) -> str:
        if self._separator is None:
            return json.dumps(row, ensure_ascii=False, default=_shown) + "\n"
        line = io.StringIO()
        csv.writer(line, delimiter=self._separator).writerow(_cell(row.get(name)) for name in self.columns)
        return line.getvalue()


def columns_of(rows: Iterable[Fields], added: Sequence[str]) -> list[str]:
    """The names in all the rows, by first appearance, and then the `added` ones."""
    columns = list({name: None for fields in rows for name in fields})
    for name in set(added).intersection(columns):
        raise InputError(f"the data has a column {name} already, which --output would replace; rename it")
    return [*columns, *added]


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

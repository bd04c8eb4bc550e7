"""A source's rows as numbered examples, with every row that cannot be used accounted for.

A bad row is yielded in its place like any other. So a row has the same number in every pass, and the caller decides
whether it stops the run.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sftlib.console import counted
from sftlib.data.example import BadRow, Example, LeftOut, trained_replies
from sftlib.data.formats import Adapter, choose_format, flag_columns, has_field, lookup
from sftlib.data.formats.fields import shown
from sftlib.data.readers.row import Hints, Remarks
from sftlib.data.readers.sources import Row, Source
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import COLUMN_KEYS

FIRST_ROWS = 100  # read to detect the format
NAMED_BAD_ROWS = 5  # the rest are only counted


class UnusableRows(InputError):
    """The rows cannot be read with these settings: they are in no known format, or one of them is bad."""


class Item(NamedTuple):
    """A row as an example, or as the reason why it is none."""

    number: int  # from 1, counting bad rows too
    place: str
    example: Example | BadRow
    balance_value: str  # of the --balance-by field


@dataclass
class BadRows:
    """The count of a source's bad rows, and the messages of the first few."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, message: str) -> None:
        self.count += 1
        if len(self.first) < NAMED_BAD_ROWS:
            self.first.append(message)

    def enforce(self, settings: DataSettings) -> None:
        if self.count and settings.on_bad_row == "error":
            raise UnusableRows(f"{self.first[0].rstrip('.')}. To leave out such rows, pass --on-bad-row skip")

    def why_none_is_left(self, name: str) -> str:
        """For a source with no usable row."""
        reason = self.warnings("it")[0] if self.count else "every reply in it is labelled false"
        return f"{name} has no usable example; {reason}"

    def warnings(self, name: str) -> list[str]:
        if not self.count:
            return []
        lines = [f"skipped {counted(self.count, 'bad row')} of {name}:", *self.first]
        if self.count > len(self.first):
            lines.append(f"and {self.count - len(self.first):,} more")
        return ["\n  ".join(lines)]


def read_rows(source: Source, settings: DataSettings) -> Iterator[Row]:
    """A source's rows, read with the help of what the flags say about its columns."""
    settings = settings.with_own(source.own)
    columns = _flagged_columns(settings)
    is_prose = settings.format == "text" and not columns
    return source.rows(Hints(columns, prose=is_prose, encoding=settings.encoding, has_old_rules=settings.has_old_rules))


def _flagged_columns(settings: DataSettings) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for _, name in flag_columns(settings)))


class ExampleReader:
    """A source with the settings to read it by. Its format is detected in the first pass, and kept for the others."""

    def __init__(self, source: Source, settings: DataSettings) -> None:
        self.source = source
        self.settings = settings.with_own(source.own)
        self._adapter: Adapter | None = None

    @property
    def format(self) -> str:
        """Such as "pairs (prompt, completion)". It is known once `read` has been called."""
        assert self._adapter is not None
        return self._adapter.description

    @property
    def warnings(self) -> list[str]:
        """About columns that are not used, and probably should be."""
        assert self._adapter is not None
        return self._adapter.warnings

    def read(self) -> Iterator[Item]:
        """One pass over the source. A source in no known format is refused by this call, before any iteration."""
        rows = read_rows(self.source, self.settings)
        if self._adapter is None:
            try:
                first = list(itertools.islice(rows, FIRST_ROWS))
                self._adapter = self._detect_format(first)
            except InputError as error:
                raise UnusableRows(str(error)) from None
            rows = itertools.chain(first, rows)
        return self._items(rows, self._adapter)

    def _detect_format(self, first: list[Row]) -> Adapter:
        if not first:
            raise InputError(f"{self.source.name} has no rows; check the file, and the split if you gave one")
        return choose_format(first, self.settings, self.source.name)

    def _items(self, rows: Iterable[Row], adapter: Adapter) -> Iterator[Item]:
        self.source.keep_notes(list(adapter.notes))
        remarks = Remarks()
        for number, row in enumerate(rows, 1):
            try:
                example, unused = adapter.read(row)
                item = Item(number, str(row.place), example, self._balance_value(row))
            except BadRow as bad:
                item = Item(number, str(row.place), bad, "")
                if isinstance(bad, LeftOut):
                    remarks.add(str(bad), item.place)
            else:
                if unused:
                    remarks.add(f"not used: {shown(unused)}", item.place)
                if _has_untrained_end(example):
                    remarks.add("the turns after the last trained reply are left out", item.place)
            yield item
        self.source.keep_notes(remarks.notes())

    def _balance_value(self, row: Row) -> str:
        name = self.settings.balance_by
        if name is None:
            return ""
        try:
            value = lookup(row.fields, name)
        except BadRow as bad:
            raise BadRow(f"--balance-by {name}: {bad}") from None
        if value is None:
            raise BadRow(f"--balance-by {name}: the field is missing or null")
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        return text.encode(errors="backslashreplace").decode()  # Arrow's strings cannot hold a lone surrogate


def _has_untrained_end(example: Example) -> bool:
    if not example.messages:
        return False
    trained = trained_replies(example)
    return bool(trained) and trained[-1] < len(example.messages) - 1


def readers_for(sources: list[Source], settings: DataSettings) -> list[ExampleReader]:
    """A reader for each source. The column flags apply only to the sources that have their columns.

    One that lacks them and has a known format is read without the flags, with a note. Where no source has the columns
    all keep the flags, so that a misspelt name is refused.
    """
    named = flag_columns(settings)
    if not named or len(sources) < 2:
        return [ExampleReader(source, settings) for source in sources]
    flagged = [source for source in sources if not source.own.keys() & COLUMN_KEYS]  # the others have their own
    missing = {id(source): _missing_columns(source, settings) for source in flagged}
    unflagged = dataclasses.replace(settings, prompt_column=None, response_column=None, prompt_template=None)
    flags = " and ".join(dict.fromkeys(flag for flag, _ in named))
    readers = []
    for source in sources:
        lacks = missing.get(id(source))
        if lacks and not all(missing.values()) and _has_known_format(source, unflagged):
            source.keep_notes([f"{source.name}: read without {flags}, as it has no column {' or '.join(lacks)}"])
            readers.append(ExampleReader(source, unflagged))
        else:
            readers.append(ExampleReader(source, settings))
    return readers


def first_rows(source: Source, settings: DataSettings) -> list[Row]:
    """The rows that show a source's format. A copy is read, so that its notes come from the pass that is cached."""
    return list(itertools.islice(read_rows(source.copy(), settings), FIRST_ROWS))


def _missing_columns(source: Source, settings: DataSettings) -> list[str]:
    rows = first_rows(source, settings)
    return [name for name in _flagged_columns(settings) if not any(has_field(row.fields, name) for row in rows)]


def _has_known_format(source: Source, settings: DataSettings) -> bool:
    try:
        ExampleReader(source.copy(), settings).read()
    except InputError:  # it keeps the flags, and is refused for the column that it lacks
        return False
    return True

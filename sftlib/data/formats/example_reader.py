"""A source's rows as numbered examples, with every row that cannot be used accounted for.

A bad row is yielded in its place like any other. So a row has the same number in every pass, and the caller decides
whether it stops the run.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sftlib.console import counted
from sftlib.data.example import BadRow, Example, LeftOut, trained_replies
from sftlib.data.formats import Adapter, choose_format, flag_columns, has_field, lookup
from sftlib.data.formats.prompt_template import Template
from sftlib.data.readers.row import Hints, Remarks, Row
from sftlib.data.readers.sources import Source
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

    def enforce(self, settings: DataSettings, any_usable: bool = True) -> None:
        """Stop at a bad row, unless those are skipped. Skipping is advised only if a row is known to be usable."""
        if self.count and settings.on_bad_row == "error":
            advice = "To leave out such rows, pass --on-bad-row skip" if any_usable else "No row read is usable"
            raise UnusableRows(f"{self.first[0].rstrip('.')}. {advice}")

    def why_none_is_left(self, name: str) -> str:
        """For a source with no usable row."""
        reason = (
            self.warnings("it")[0] if self.count else "every row is left out, as hidden, cut short or labelled false"
        )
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

    def __init__(self, source: Source, settings: DataSettings, takes_column_flags: bool = True) -> None:
        self.source = source
        self._takes_column_flags = takes_column_flags and not source.own.keys() & COLUMN_KEYS
        self.settings = settings.with_own(source.own)
        self._adapter: Adapter | None = None
        self._is_judged = False  # by one whole pass, after which the others only read

    @property
    def format(self) -> str:
        """Such as "pairs (prompt, completion)". It is known once `read` has been called."""
        assert self._adapter is not None
        return self._adapter.description

    def read(self) -> Iterator[Item]:
        """One pass over the source. A source in no known format is refused by this call, before any iteration.

        A column that needs the user's decision is refused after the last row, since all of them are judged.
        """
        rows = read_rows(self.source, self.settings)
        if self._adapter is None:
            with self._refusing():
                first = list(itertools.islice(rows, FIRST_ROWS))
                if not first:
                    raise InputError(f"{self.source.name} has no rows; check the file, and the split if you gave one")
                self._adapter = choose_format(first, self.settings, self.source.name, self._all_rows)
            rows = itertools.chain(first, rows)
        return self._items(rows, self._adapter)

    def _all_rows(self) -> Iterator[Row]:
        return read_rows(self.source.copy(), self.settings)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Raise a refusal as `UnusableRows`. A way that flags cannot give to this source is spelt as its mapping."""
        try:
            yield
        except InputError as error:
            fixed = {*self.source.own, *(() if self._takes_column_flags else COLUMN_KEYS)}
            cause, ways = error.cause, {}
            for words, way in error.ways.items():
                if fixed.isdisjoint(way):
                    ways[words] = way
                else:
                    own = json.dumps({key: value for key, value in way.items() if value}, ensure_ascii=False)
                    cause += f"\n{words}, give this source these settings of its own in a --config file: {own}"
            raise UnusableRows(cause, ways) from None

    def _items(self, rows: Iterable[Row], adapter: Adapter) -> Iterator[Item]:
        remarks = Remarks()
        columns = None if self._is_judged else adapter.unused_columns()
        any_usable = self._is_judged
        for number, row in enumerate(rows, 1):
            place = str(row.place)
            try:
                example, used, unused, unread = adapter.read(row)
                item = Item(number, place, example, self._balance_value(row))
            except LeftOut as left_out:
                item = Item(number, place, left_out, "")
                remarks.add(str(left_out), place)
            except BadRow as bad:
                item = Item(number, place, bad, "")
                if not any_usable and self.settings.on_bad_row == "error":
                    any_usable = any(self._is_usable(other, adapter) for other in self._all_rows())
                    if not any_usable:
                        BadRows(1, [f"{place}: {bad}"]).enforce(self.settings, any_usable)
            else:
                any_usable = True
                if columns:
                    columns.add(example, unused)
                if used and (new := adapter.unannounced(used)):
                    remarks.add(f"also used: {new}", place)
                if (unused or unread) and (new := adapter.unannounced([*unused, *unread])):
                    remarks.add(f"not used: {new}", place)
                if _has_untrained_end(example):
                    remarks.add("the turns after the last trained reply are left out", place)
            yield item
        if columns:
            with self._refusing():
                columns.check(self.source.name)
        self._is_judged = True
        self.source.keep_notes(remarks.notes())

    def _is_usable(self, row: Row, adapter: Adapter) -> bool:
        try:
            adapter.read(row)
            self._balance_value(row)
        except BadRow:
            return False
        return True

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
    """A reader for each source. `--format` and the column flags apply only to the sources that have their columns.

    One that lacks them and has a known format is read without the flags, with a note. Where no source has the columns
    all keep the flags, so that a misspelt name is refused.
    """
    flags = [flag for flag, _ in flag_columns(settings)]
    if not flags and isinstance(settings.format, str) and settings.format != "auto":
        flags = ["--format"]
    if not flags or len(sources) < 2:
        return [ExampleReader(source, settings) for source in sources]
    flagged = [source for source in sources if not source.own.keys() & COLUMN_KEYS]  # the others have their own
    missing = {id(source): _missing_columns(source, settings) for source in flagged}
    # A --format may be meant for all sources, or only say how to read the named column.
    unflagged = [
        dataclasses.replace(settings, format=format, prompt_column=None, response_column=None, prompt_template=None)
        for format in (settings.format, "auto")
    ]
    readers = []
    for source in sources:
        lacks = None if all(missing.values()) else missing.get(id(source))
        if lacks and (own := next((own for own in unflagged if _has_known_format(source, own)), None)):
            without = " and ".join(dict.fromkeys(flags))
            source.keep_notes([f"{source.name}: read without {without}, as it has no column {' or '.join(lacks)}"])
            readers.append(ExampleReader(source, own, takes_column_flags=False))
        else:
            readers.append(ExampleReader(source, settings))
    return readers


def first_rows(source: Source, settings: DataSettings) -> list[Row]:
    """The rows that show a source's format. A copy is read, so that its notes come from the pass that is cached."""
    return list(itertools.islice(read_rows(source.copy(), settings), FIRST_ROWS))


def _missing_columns(source: Source, settings: DataSettings) -> list[str]:
    if not _flagged_columns(settings):
        return [] if _has_known_format(source, settings) else [f"for the format {settings.format}"]
    rows = first_rows(source, settings)
    optional = Template(settings.prompt_template).optional if settings.prompt_template else []
    return [
        name
        for name in (*_flagged_columns(settings), *optional)
        if not any(has_field(row.fields, name) for row in rows)
    ]


def _has_known_format(source: Source, settings: DataSettings) -> bool:
    try:
        ExampleReader(source.copy(), settings).read()
    except InputError:  # it keeps the flags, and is refused for the column that it lacks
        return False
    return True

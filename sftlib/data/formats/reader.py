"""A source's rows as numbered examples, with every row that cannot be used accounted for.

A bad row is yielded in its place like any other. So a row has the same number in every pass, and the caller decides
whether it stops the run.
"""

import collections
import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sftlib.console import counted
from sftlib.data.example import BadRow, Example, LeftOut, trained_replies
from sftlib.data.formats.adapter import Adapter
from sftlib.data.formats.columns import spelt
from sftlib.data.formats.detection import flag_columns
from sftlib.data.formats.fields import Template, find, has_field, lookup
from sftlib.data.formats.judgement import Judgement
from sftlib.data.readers.rows import Remarks, Row, SourceSpec
from sftlib.data.readers.sources import Source
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import COLUMN_KEYS

FIRST_ROWS = 100  # by which a source is read; `Judgement` holds all the others to that choice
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
            advice = "To skip such rows, pass --on-bad-row skip" if any_usable else "No row read is usable"
            raise UnusableRows(f"{self.first[0].rstrip('.')}. {advice}")

    def why_none_is_left(self, name: str) -> str:
        reasons = self.warnings("it") or [
            "every row is left out, as hidden, cut short, labelled false or with equal replies"
        ]
        return f"{name} has no usable example; {reasons[0]}"

    def warnings(self, name: str) -> list[str]:
        if not self.count:
            return []
        lines = [f"skipped {counted(self.count, 'bad row')} of {name}:", *self.first]
        if self.count > len(self.first):
            lines.append(f"and {self.count - len(self.first):,} more")
        return ["\n  ".join(lines)]


def spec_of(settings: DataSettings) -> SourceSpec:
    """Resolve one source's settings into all that the layers below are told of them."""
    spec = SourceSpec(
        prompt_column=settings.prompt_column,
        response_column=settings.response_column,
        prompt_template=settings.prompt_template,
        columns=tuple(dict.fromkeys(name for _, name in flag_columns(settings))),
        ignore_field=settings.ignore_field,
        encoding=settings.encoding,
        has_old_rules=settings.has_old_rules,
    )
    if not callable(settings.format):
        return replace(spec, format=settings.format)
    if spec.names_columns:
        raise InputError("the column flags do not apply where format is a function; remove one of them")
    return replace(spec, function=settings.format)


def first_rows(source: Source, settings: DataSettings) -> list[Row]:
    """Give the rows that show a source's format. A copy is read, so that its notes come from the cached pass."""
    return list(itertools.islice(source.copy().rows(spec_of(settings.with_own(source.own))), FIRST_ROWS))


class ExampleReader:
    """A source with the settings to read it by. Its format is detected in the first pass, and kept for the others."""

    def __init__(self, source: Source, settings: DataSettings) -> None:
        self.source = source
        self.settings = settings.with_own(source.own)
        self.spec = spec_of(self.settings)
        self.peers = [self]  # the readers of all the run's sources, in order
        self.format = ""  # such as "pairs (prompt, completion)", once all rows are judged; later passes only read
        self.has_prose = False  # whether any row so far was a piece of a text file
        self._adapter: Adapter | None = None
        self._doubts: tuple[str, list[str]] = "", []  # why a pass has stopped for some columns, and their names

    def read(self) -> Iterator[Item]:
        """Start a pass over the source. A source in no known format is refused by this call, before any iteration.

        What needs the user's decision is refused after the last row, since all of them are judged.
        """
        rows = self.source.rows(self.spec)
        if self._adapter is None:
            with self._refusing():
                top = list(itertools.islice(rows, FIRST_ROWS))
                self._adapter = Adapter(top, self.spec, self.source.name, self._all_rows, self.source.first_label)
            rows = itertools.chain(top, rows)
        return self._items(rows, self._adapter)

    @property
    def has_preferences(self) -> bool:
        return self._adapter is not None and self._adapter.layout.format == "preference"

    def _all_rows(self) -> Iterator[Row]:
        return self.source.copy().rows(self.spec)

    def _items(self, rows: Iterable[Row], adapter: Adapter) -> Iterator[Item]:
        remarks = Remarks()
        judgement = Judgement(adapter, self.source.name, self.source.lacks)
        is_first_pass = not self.format
        any_usable = not is_first_pass or self.settings.on_bad_row == "skip"  # else it decides a bad row's advice
        for number, row in enumerate(rows, 1):
            if is_first_pass:
                judgement.add_row(row)
            self.has_prose |= row.is_prose
            if row.remark:
                remarks.add(row.remark, row.place)
            try:
                example, unused = adapter.read(row)
                item = Item(number, row.place, example, self._balance_value(row))
            except LeftOut as left_out:
                item = Item(number, row.place, left_out, "")
                remarks.add(str(left_out), row.place)
            except BadRow as bad:
                item = Item(number, row.place, bad, "")
                any_usable = any_usable or any(self._is_usable(other, adapter) for other in self._all_rows())
                if not any_usable:
                    BadRows(1, [f"{row.place}: {bad}"]).enforce(self.settings, any_usable)
            else:
                any_usable = True
                if is_first_pass:
                    judgement.add_example(example, unused, row.fields)
                trained = example.messages and trained_replies(example)
                if trained and trained[-1] < len(example.messages) - 1:
                    remarks.add("the turns after the last trained reply are left out", row.place)
            yield item
        if is_first_pass and not self.spec.has_old_rules and not self.spec.function:
            with self._refusing():
                judgement.check_layout()
                self._check_conditions(adapter)
                self._check_columns(judgement)
        self.format = self.format or judgement.description()
        for note in remarks.notes():
            self.source.note(note)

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

    def _check_conditions(self, adapter: Adapter) -> None:
        """Refuse an --ignore-field NAME=VALUE that no row of any source meets, as it is likely misspelt.

        Data that is only scored need not have the rows that training left out.
        """
        for condition, (name, unwanted) in adapter.verdicts.unmatched.items():
            if self.source.use != "training":
                self.source.note(f"{self.source.name}: no row is left out by --ignore-field {condition}")
                continue
            rows = itertools.chain.from_iterable(peer._all_rows() for peer in self.peers)
            if not any(spelt(find(row.fields, name)) == spelt(unwanted) for row in rows):
                others = [other for other in self.spec.ignore_field if other != condition]
                raise InputError(
                    f"--ignore-field {condition} leaves out nothing, as no row's {name} is {unwanted}; correct it",
                    {"If no row is to be left out": {"ignore_field": others or None}},
                )

    def _check_columns(self, judgement: Judgement) -> None:
        """Stop for the columns that need a decision, together with those of the sources that are still to be read."""
        found = judgement.undecided()
        if not found:
            return
        causes = [judgement.cause(found)]
        self._doubts = causes[0], [name for names in found.values() for name in names]
        elsewhere: list[str] = []
        for peer in self.peers[self.peers.index(self) + 1 :]:
            alone = ExampleReader(peer.source.copy(), peer.settings)
            with contextlib.suppress(InputError):  # any other fault is reported in its turn
                collections.deque(alone.read(), maxlen=0)
            cause, names = alone._doubts
            if new := [name for name in names if name not in (*self._doubts[1], *elsewhere)]:
                causes.append(cause)
                elsewhere += new
        raise InputError("\n".join(causes), judgement.ways(found, elsewhere))

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Raise a refusal as `UnusableRows`. A way that flags cannot give to this source is spelt as its mapping."""
        try:
            yield
        except InputError as error:
            fixed = set(self.source.own)
            if self.source.lacks or not fixed.isdisjoint(COLUMN_KEYS):
                fixed.update(COLUMN_KEYS)
            cause, ways = error.cause, {}
            for words, way in error.ways.items():
                if fixed.isdisjoint(way):
                    ways[words] = way
                else:
                    own = json.dumps({key: value for key, value in way.items() if value}, ensure_ascii=False)
                    cause += f"\n{words}, give this source these settings of its own in a --config file: {own}"
            raise UnusableRows(cause, ways) from None


def readers_for(sources: list[Source], settings: DataSettings) -> list[ExampleReader]:
    """Give a reader for each source, with what the others settle for it.

    `--format` and the column flags apply only to the sources that have their columns. One that lacks them and has a
    known format is read without the flags, with a note. Where no source has the columns all keep the flags, so that a
    misspelt name is refused.
    """
    for source in sources:
        source.lacks, source.first_label = (), ""
    readers = [ExampleReader(source, settings) for source in sources]
    flags = " and ".join(dict.fromkeys(flag for flag, _ in flag_columns(settings)))
    has_format = isinstance(settings.format, str) and settings.format != "auto"
    flagged = [reader for reader in readers if reader.source.own.keys().isdisjoint(COLUMN_KEYS)]
    if len(flagged) > 1 and (flags or has_format):
        missing = {reader: _missing_columns(reader) for reader in flagged}
        # A --format may be meant for all sources, or only say how to read the named column.
        bare = replace(settings, prompt_column=None, response_column=None, prompt_template=None)
        for reader in filter(missing.get, [] if all(missing.values()) else flagged):
            source = reader.source
            if own := next((own for own in (bare, replace(bare, format="auto")) if _first_look(source, own)), None):
                source.lacks = missing[reader]
                lacks = " or ".join(source.lacks)
                source.note(f"{source.name}: read without {flags or '--format'}, as it has no column {lacks}")
                readers[readers.index(reader)] = ExampleReader(source, own)
    for reader in readers:
        reader.peers = readers
        # A few validation rows may not show where the choices' numbers start, where the training rows do.
        if reader.source.use == "validation" and len(_numberings(reader)) > 1:
            trained = {first for peer in readers if peer.source.use == "training" for first in _numberings(peer)}
            reader.source.first_label = trained.pop() if len(trained) == 1 else ""
    return readers


def _missing_columns(reader: ExampleReader) -> tuple[str, ...]:
    spec = reader.spec
    if not spec.columns:
        return () if _first_look(reader.source, reader.settings) else (f"for the format {spec.format}",)
    rows = first_rows(reader.source, reader.settings)
    optional = Template(spec.prompt_template).optional if spec.prompt_template else []
    return tuple(name for name in (*spec.columns, *optional) if not any(has_field(row.fields, name) for row in rows))


def _numberings(reader: ExampleReader) -> list[str]:
    adapter = None if reader.spec.function or reader.spec.has_old_rules else _first_look(reader.source, reader.settings)
    return adapter.beside.numberings if adapter else []


def _first_look(source: Source, settings: DataSettings) -> Adapter | None:
    """Give the adapter that has read a source's first rows, unless these settings find no format for it."""
    reader = ExampleReader(source.copy(), settings)
    with contextlib.suppress(InputError):  # which is raised again when the source is read
        collections.deque(itertools.islice(reader.read(), FIRST_ROWS), maxlen=0)
    return reader._adapter

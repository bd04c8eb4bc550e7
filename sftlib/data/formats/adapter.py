"""The function from a source's rows to examples, with the words that announce it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sftlib.data.example import BadRow, Example, LeftOut
from sftlib.data.formats.beside import Beside
from sftlib.data.formats.cells import with_parsed_cells
from sftlib.data.formats.chat import TOOLS, system_names
from sftlib.data.formats.custom import custom
from sftlib.data.formats.detection import column_names, detect
from sftlib.data.formats.dialects.unread import Unread, is_empty, snake_case
from sftlib.data.formats.fields import Fields, has_field, shown
from sftlib.data.formats.pairs import with_reply_beside
from sftlib.data.formats.registry import Layout, layouts
from sftlib.data.formats.unused import UnusedColumns
from sftlib.data.formats.verdicts import OldVerdicts, Verdicts
from sftlib.data.readers.row import Row
from sftlib.data.readers.table import plain_name
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings

# How a format is announced, where that is not its name in `--format`.
_TITLES = {"squad": "SQuAD", "alpaca": "Alpaca", "text": "plain text"}
_KEPT_SHAPES = 256  # sets of columns, of which a source mostly has one


class Adapted(NamedTuple):
    """A row's example, and what became of the fields that its format does not name."""

    example: Example
    used: list[str]
    unused: Fields  # the columns that are filled
    unread: list[str]  # inside its turns


class Adapter:
    """Turns a row into an `Example`, or raises `BadRow`. This one leaves the columns to a function of the user's."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        self._name = getattr(settings.format, "__name__", type(settings.format).__name__)  # a partial has no name
        self.description = f"custom ({self._name})"  # the format, its columns, and what the first rows have besides
        self._announced: set[str] = set()  # the fields that the description names

    def __call__(self, row: Row) -> Example:
        return self.read(row).example

    def read(self, row: Row) -> Adapted:
        if row.left_out is not None:
            raise LeftOut(f"left out, as {row.left_out}")
        if row.problem is not None:
            raise BadRow(row.problem)
        return self._adapt(row.fields, Unread(self.settings.ignore_field, self.settings.has_old_rules))

    def unannounced(self, names: list[str]) -> str:
        """Return those of these fields that the description does not name, as words. They are empty for none."""
        new = [name for name in names if name not in self._announced]
        return shown(new) if new else ""

    def unused_columns(self) -> UnusedColumns | None:
        """Return a new judge for one pass over the rows, unless their unused columns cannot stop a run."""
        return None

    def _adapt(self, fields: Fields, unread: Unread) -> Adapted:
        assert callable(self.settings.format)
        return Adapted(custom(self.settings.format, self._name, fields, unread), [], {}, list(unread.names))


class _LayoutAdapter(Adapter):
    """Reads the columns of a built-in format, and then those beside them."""

    def __init__(
        self, layout: Layout, settings: DataSettings, first: list[Fields], all_rows: Callable[[], Iterable[Fields]]
    ) -> None:
        super().__init__(settings)
        self._layout = layout
        self._read = {"id"}
        for name in (*layout.columns, *layout.optional):
            # A dotted name is either a column of that very name, or a path into the column before the first dot.
            self._read |= {plain_name(name), plain_name(name.partition(".")[0])}
        self._others: dict[tuple[str, ...], list[str]] = {}

        def usable_rows() -> Iterator[tuple[Fields, Example]]:
            return self._usable(all_rows())

        may_be_squad = settings.format == "auto" and not settings.prompt_column and not settings.response_column
        may_be_squad &= layout.columns == ("question", "answer")
        self._beside = Beside(self._read, usable_rows, settings.prompt_template is not None, may_be_squad)
        self._verdicts = Verdicts([*layout.columns, *layout.optional], usable_rows, settings.ignore_field)
        if settings.has_old_rules:
            has_verdicts = layout.format in ("pairs", "alpaca", "chat")
            taken = self._read if has_verdicts else ("label", "kto_tag")
            self._verdicts = OldVerdicts(taken, list(self._usable(first)))
        self._describe(first)

    def unused_columns(self) -> UnusedColumns | None:
        if self.settings.has_old_rules:
            return None
        return UnusedColumns(self._layout, self.settings, self._beside, self._verdicts)

    def _adapt(self, fields: Fields, unread: Unread) -> Adapted:
        fields = _prepared(fields, self.settings)
        example, used = self._own_example(fields, unread)
        others = self._other_columns(fields)
        if others or unread.cut or unread.ignored:
            used += self._verdicts.check(example, fields, unread)
        if others and not self.settings.has_old_rules:
            example, added = self._beside.add(example, fields)
            used += added
        if others and example.messages and self._layout.format != "chat":  # a pair that becomes a chat reads these too
            is_read = (*system_names(self._layout.columns[0]), *((*TOOLS, "tool_calls") if example.tools else ()))
            used += [name for name in others if plain_name(name) in map(plain_name, is_read)]
        unused = {name: fields[name] for name in others if name not in used and not is_empty(fields[name])}
        return Adapted(example, used, unused, list(unread.names))

    def _own_example(self, fields: Fields, unread: Unread) -> tuple[Example, list[str]]:
        """Return what the format itself makes of a row, and the column of a reply that stands beside its turns."""
        try:
            example = self._layout.adapt(fields, unread)
        except BadRow as bad:
            is_of_this_layout = any(has_field(fields, name) for name in self._layout.columns)
            if is_of_this_layout or not layouts(column_names([fields]), [fields]):
                raise
            raise BadRow(f"{bad}, which is another layout, and needs a --data file of its own") from None
        if self._layout.format == "chat" and not self.settings.has_old_rules:
            return with_reply_beside(example, fields, unread)
        return example, []

    def _other_columns(self, fields: Fields) -> list[str]:
        names = tuple(fields)
        if names not in self._others:
            if len(self._others) >= _KEPT_SHAPES:
                self._others.clear()
            self._others[names] = [name for name in names if plain_name(name) not in self._read]
        return self._others[names]

    def _usable(self, rows: Iterable[Fields]) -> Iterator[tuple[Fields, Example]]:
        for fields in rows:
            with contextlib.suppress(BadRow):  # which is reported when the row is read
                unread = Unread(self.settings.ignore_field, self.settings.has_old_rules)
                yield fields, self._own_example(fields, unread)[0]

    def _describe(self, rows: list[Fields]) -> None:
        """Name the format and its columns, as in "Alpaca (instruction, output; not used: category)"."""
        layout, columns = self._layout, column_names(rows)
        present = [name for name in layout.optional if any(has_field(row, name) for row in rows)]
        used = dict.fromkeys(columns.get(plain_name(name), name) for name in (*layout.columns, *present))
        unread: dict[str, None] = {}
        for fields in rows:
            try:
                adapted = self.read(Row("", fields))
            except BadRow as bad:
                used |= dict.fromkeys([bad.field] if isinstance(bad, LeftOut) and bad.field in fields else [])
                continue
            used |= dict.fromkeys(adapted.used)
            unread |= dict.fromkeys(adapted.unread)
        unused = [spelling for name, spelling in columns.items() if name not in self._read and spelling not in used]
        details = shown(list(used))
        if unused or unread:
            details += f"; not used: {shown([*unused, *unread])}"
        self.description = f"{_TITLES.get(layout.format, layout.format)} ({details})"
        self._announced = {*(name for row in rows for name in row), *unread}


def _prepared(fields: Fields, settings: DataSettings) -> Fields:
    """Return a row's fields without those of --ignore-field, and with the lists in its cells parsed."""
    if settings.ignore_field:
        ignored = set(map(snake_case, settings.ignore_field))
        fields = {name: value for name, value in fields.items() if snake_case(name) not in ignored}
    return fields if settings.has_old_rules else with_parsed_cells(fields)


def choose_format(
    first_rows: list[Row], settings: DataSettings, source_name: str, all_rows: Callable[[], Iterable[Row]] | None = None
) -> Adapter:
    """Return the adapter that `--format` and the column flags ask for, or else the one that the columns show.

    `all_rows` starts a pass over the whole source. It is called only for a column whose meaning one row cannot show.
    """
    if callable(settings.format):
        for flag in ("prompt_column", "response_column", "prompt_template"):
            if getattr(settings, flag) is not None:
                raise InputError(f"{flag} does not apply where format is a function; remove one of them")
        return Adapter(settings)
    if not first_rows:
        raise InputError(f"{source_name} has no rows; check the file, and the split if you gave one")
    rows = [_prepared(row.fields, settings) for row in first_rows if row.problem is None]
    if not rows:
        first = first_rows[0]
        raise InputError(f"{first.place}: {first.problem}. No row at the top of the data can be read")

    def all_fields() -> Iterator[Fields]:
        for row in all_rows() if all_rows else first_rows:
            if row.problem is None and row.left_out is None:
                yield _prepared(row.fields, settings)

    header = next((row.header for row in first_rows if row.header), "")
    return _LayoutAdapter(detect(rows, settings, source_name, header), settings, rows, all_fields)

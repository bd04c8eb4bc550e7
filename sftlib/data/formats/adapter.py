"""The function from a source's rows to examples, with the lines that announce it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sftlib.data.example import BadRow, Example, LeftOut
from sftlib.data.formats import advice
from sftlib.data.formats.chat import TOOLS, system_names
from sftlib.data.formats.custom import custom
from sftlib.data.formats.detection import column_names, detect
from sftlib.data.formats.dialects.tools import is_tools
from sftlib.data.formats.dialects.turns import is_turns
from sftlib.data.formats.dialects.unread import Unread, is_empty, snake_case
from sftlib.data.formats.fields import Fields, get, has_field, shown
from sftlib.data.formats.registry import Layout, layouts
from sftlib.data.formats.verdicts import VERDICTS, is_verdict, leave_out_if_rejected
from sftlib.data.readers.row import Row
from sftlib.data.readers.table import plain_name
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings

# How a format is announced, where that is not its name in `--format`.
_TITLES = {"squad": "SQuAD", "alpaca": "Alpaca", "text": "plain text"}


@dataclass
class Adapter:
    """Turns a row into an `Example`, or raises `BadRow`."""

    description: str  # the format, its columns, and what the first rows have besides
    adapt: Callable[[Fields, Unread], Example]
    ignored: tuple[str, ...] = ()  # --ignore-field
    verdicts: tuple[str, ...] = ()  # the columns that say whether a row's reply is good
    announced: set[str] | None = None  # plain names of the columns, and the turns' fields, that need no further note
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __call__(self, row: Row) -> Example:
        return self.read(row)[0]

    def read(self, row: Row) -> tuple[Example, list[str]]:
        """The example, and the unused fields of the row that the description does not name."""
        if row.left_out is not None:
            raise LeftOut(f"left out, as {row.left_out}")
        if row.problem is not None:
            raise BadRow(row.problem)
        unread = Unread(self.ignored)
        fields = row.fields if self.announced is None else _without(row.fields, unread.ignored)
        example = self.adapt(fields, unread)
        for column in self.verdicts:
            leave_out_if_rejected(fields, column)
        if self.announced is None:  # a function of the user's reads the columns
            return example, list(unread.names)
        new = [name for name in fields if name not in self.announced and plain_name(name) not in self.announced]
        new = [name for name in new if not is_empty(fields[name])]
        return example, new + [name for name in unread.names if name not in self.announced]


def _without(fields: Fields, ignored: set[str]) -> Fields:
    if not ignored:
        return fields
    return {name: value for name, value in fields.items() if snake_case(name) not in ignored}


def choose_format(first_rows: list[Row], settings: DataSettings, source_name: str) -> Adapter:
    """The adapter that `--format` and the column flags ask for, or else the one that the columns show."""
    if callable(settings.format):
        return _custom_adapter(settings.format, settings)
    if not first_rows:
        raise InputError(f"{source_name} has no rows; check the file, and the split if you gave one")
    ignored = Unread(settings.ignore_field).ignored
    rows = [_without(row.fields, ignored) for row in first_rows if row.problem is None]
    if not rows:
        first = first_rows[0]
        raise InputError(f"{first.place}: {first.problem}. No row at the top of the data can be read")
    header = next((row.header for row in first_rows if row.header), "")
    return _adapter_of(detect(rows, settings, source_name, header), rows, settings, source_name)


def _custom_adapter(function: Callable[[Fields], Any], settings: DataSettings) -> Adapter:
    for flag in ("prompt_column", "response_column", "prompt_template"):
        if getattr(settings, flag) is not None:
            raise InputError(f"{flag} does not apply where format is a function; remove one of them")
    name = getattr(function, "__name__", type(function).__name__)  # a partial or a callable object has no name
    return Adapter(f"custom ({name})", partial(custom, function, name), settings.ignore_field)


def _adapter_of(layout: Layout, rows: list[Fields], settings: DataSettings, source_name: str) -> Adapter:
    columns = column_names(rows)
    used = _used_columns(layout, rows, columns)
    read = {"id"}
    for name in (*used, *layout.optional):
        # A dotted name is either a column of that very name, or a path into the column before the first dot.
        read |= {plain_name(name), plain_name(name.partition(".")[0])}
    unused = {name: spelling for name, spelling in columns.items() if name not in read}
    adapted, in_turns = _adapted(layout, rows, settings)
    verdicts: tuple[str, ...] = ()
    if layout.format in ("pairs", "alpaca", "chat"):  # such a column may also first appear further down
        verdicts = tuple(name for name in VERDICTS if name not in read and is_verdict(name, adapted))
    used += [unused.pop(name) for name in verdicts if name in unused]

    details = shown([columns.get(plain_name(name), name) for name in used])
    if unused or in_turns:
        details += f"; not used: {shown([*unused.values(), *in_turns])}"  # such as "Alpaca (...; not used: category)"
    description = f"{_TITLES.get(layout.format, layout.format)} ({details})"
    announced = {*read, *columns, *columns.values(), *in_turns}
    adapter = Adapter(description, partial(_adapt, layout), settings.ignore_field, verdicts, announced)

    adapter.warnings = [f"{source_name}: {warning}" for warning in advice.warnings(layout, rows, unused)]
    if advice.CHOSEN.keys() & unused and (preference := advice.preference_flags(rows, columns)):
        adapter.warnings.append(f"{source_name} {preference}")
    chats = [example.messages for _, example in adapted if example.messages]
    if any(chat[-1]["role"] != "assistant" for chat in chats) and (beside := advice.reply_beside(layout, rows)):
        if not any(turn["role"] == "assistant" for chat in chats for turn in chat):
            raise InputError(f"{source_name}: {beside}")
        adapter.warnings.append(f"{source_name}: {beside}")
    if settings.format == "auto" and (note := advice.label_note(layout, rows, unused)):
        adapter.notes.append(f"{source_name}: {note}")
    return adapter


def _adapt(layout: Layout, fields: Fields, unread: Unread) -> Example:
    """A row that lacks the source's columns may be a good row of another layout, which its message then says."""
    try:
        return layout.adapt(fields, unread)
    except BadRow as bad:
        if any(has_field(fields, name) for name in layout.columns) or not layouts(column_names([fields]), [fields]):
            raise
        raise BadRow(f"{bad}, which is another layout, and needs a --data file of its own") from None


def _used_columns(layout: Layout, rows: list[Fields], columns: dict[str, str]) -> list[str]:
    used = list(layout.columns)
    for name in dict.fromkeys(layout.optional):
        if name in columns or any(has_field(row, name) for row in rows):
            used.append(name)
    if layout.format in ("pairs", "alpaca"):
        used += [name for name in ("tools", "functions") if any(is_tools(get(row, name)) for row in rows)]
        if {"tools", "functions"} & {*used} and "tool_calls" in columns:
            used.append("tool_calls")
        prompt = layout.columns[0]
        if any(is_turns(get(row, prompt)) for row in rows):
            used += [name for name in (*system_names(prompt), *TOOLS) if plain_name(name) in columns]
    return list(dict.fromkeys(used))


def _adapted(
    layout: Layout, rows: list[Fields], settings: DataSettings
) -> tuple[list[tuple[Fields, Example]], list[str]]:
    """Each usable row with its example, and the unused fields of their turns."""
    unread = Unread(settings.ignore_field)
    adapted = []
    for fields in rows:
        with contextlib.suppress(BadRow):  # which is reported when the row is read
            adapted.append((fields, layout.adapt(fields, unread)))
    return adapted, list(unread.names)

"""From one row to its example, by a built-in layout or by a function of the user's."""

import ast
import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sftlib.data.example import FIELDS_OF, NO_ANSWER, BadRow, Example, LeftOut, asked_text, reply_text
from sftlib.data.formats.builtin import tokens
from sftlib.data.formats.chats import TOOLS, chat, system_names, with_reply_beside
from sftlib.data.formats.columns import Beside, Verdicts, spelt, was_verdict
from sftlib.data.formats.detection import column_names, detect
from sftlib.data.formats.fields import (
    as_text,
    get,
    has_field,
    if_structured,
    is_blank,
    is_empty,
    snake_case,
    template_variables,
)
from sftlib.data.formats.registry import Layout, layouts
from sftlib.data.formats.turns import CONTENT, role_of
from sftlib.data.formats.unread import Unread
from sftlib.data.readers.json_rows import parse_json
from sftlib.data.readers.rows import Fields, Row, SourceSpec, Unreadable, plain_name
from sftlib.errors import InputError

_MOST_UNREAD = 2000  # names that are kept, for a source whose every turn has a field of its own
_NEVER_TEXT = re.compile(
    r"messages|conversations?|contents|(chat_)?history|tools|functions|tool_calls|answers|instances|choices|options"
    r"|endings|contexts|passages|paragraphs|documents|chat_template_kwargs"
)
_OPENS_TURNS = re.compile(r"""\[\s*\{\s*["'](role|from|content|value)["']""")
# Strings are matched too, so that nothing inside one is changed. NumPy parts an array's items by spaces alone.
_PRINTED_PIECE = re.compile(
    r"""(?P<dropped>\barray(?=\()|,\s*dtype=[^)]*)"""
    r"""|(?P<end>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\])}\d])(?P<gap>\s+(?=['"{\[\d]|array))?"""
)
_DEFAULTS = {
    field.name: field.default for field in dataclasses.fields(Example) if field.name not in ("kind", "id", "choices")
}


class Adapter:
    """Turns a row into an `Example`, or raises `BadRow`. Its layout is that of the rows at the `top` of the source.

    `all_rows` starts a pass over the whole source. It is called only for a column whose meaning one row cannot show.
    `first_label` is that of numbered choices, if it is known.
    """

    def __init__(
        self,
        top: list[Row],
        spec: SourceSpec,
        source: str,
        all_rows: Callable[[], Iterable[Row]],
        first_label: str = "",
    ) -> None:
        if not top:
            raise InputError(f"{source} has no rows; check the file, and the split if you gave one")
        self.spec = spec
        self.used: dict[str, None] = {}  # the columns beside the layout's own that some row has read or heeded
        self.unread: dict[str, None] = {}  # the fields inside turns that none has
        self.first_rows = [self.prepared(row.fields) for row in top if row.problem is None]
        if spec.function:
            name = getattr(spec.function, "__name__", type(spec.function).__name__)  # a partial has no name
            self.layout = Layout(f"custom ({name})", (), functools.partial(_custom, spec.function, name))
        elif self.first_rows:
            self.layout = detect(self.first_rows, [1] * len(self.first_rows), spec, source, top[0].header)
        else:
            raise InputError(f"{top[0].place}: {top[0].problem}. No row at the top of the data can be read")
        # A dotted name is either a column of that very name, or a path into the column before the first dot.
        names = ("id", *self.layout.columns, *self.layout.optional)
        self.taken = frozenset(plain_name(part) for name in names for part in (name, name.partition(".")[0]))

        is_question = self.layout.columns in (("question", "answer"), ("question", "chosen", "rejected"))
        may_be_squad = spec.format in ("auto", "preference") and not spec.names_columns and is_question
        has_template = spec.prompt_template is not None
        self.beside = Beside(self.taken, lambda: self._usable(all_rows()), has_template, may_be_squad)
        self.beside.numberings = [first_label] if first_label else []
        self.verdicts = Verdicts(lambda: self._usable(all_rows()), spec.ignore_field)
        self._old_verdicts = []
        if spec.has_old_rules and self.layout.format in ("pairs", "alpaca", "chat"):
            usable = list(self._usable(top))
            self._old_verdicts = [name for name in {"label", "kto_tag"} - self.taken if was_verdict(name, usable)]

    def read(self, row: Row) -> tuple[Example, Fields]:
        """Give a row's example, and the columns that it fills and nothing has used."""
        if row.left_out is not None:
            raise LeftOut(f"left out, as {row.left_out}")
        if row.problem is not None:
            raise BadRow(row.problem)
        fields, unread = self.prepared(row.fields), Unread(self.spec.ignore_field)
        example, used = self._own_example(fields, unread)
        if self.spec.function:
            return example, {}
        if row.across and (reply := reply_text(example).strip()) in row.across and reply in asked_text(example):
            raise LeftOut("left out, as it is a heading across merged cells")
        others = {
            name: value for name, value in fields.items() if plain_name(name) not in self.taken and not is_empty(value)
        }
        if self.spec.has_old_rules:
            for name in self._old_verdicts:
                if spelt(get(fields, name)) == "false":
                    raise self.verdicts.left_out(name, "false")
        elif others or unread.cut or unread.ignored:
            used += self.verdicts.check(example, fields, others, unread)
            example, added = self.beside.add(example, fields)
            used += added
            if example.rejected:
                example = dataclasses.replace(example, rejected=self.beside.add(example.rejected, fields)[0])
        if others and example.messages and self.layout.format != "chat":  # a pair that becomes a chat reads these too
            is_read = (*system_names(self.layout.columns[0]), *((*TOOLS, "tool_calls") if example.tools else ()))
            used += [name for name in others if plain_name(name) in map(plain_name, is_read)]
        for name in used:
            others.pop(name, None)
            self.used[name] = None
        if len(self.unread) < _MOST_UNREAD:
            self.unread |= unread.names
        return example, others

    def prepared(self, fields: Fields) -> Fields:
        """Give a row's fields without those of --ignore-field, and with the lists in its cells parsed."""
        if self.spec.function:
            return fields
        if self.spec.ignore_field:
            ignored = set(map(snake_case, self.spec.ignore_field))
            fields = {name: value for name, value in fields.items() if snake_case(name) not in ignored}
        for name, value in fields.items():
            if isinstance(value, str) and value.startswith(("[", "{")) and not self.spec.has_old_rules:
                fields = fields | {name: _parsed_cell(name, value)}
        return fields

    def _own_example(self, fields: Fields, unread: Unread) -> tuple[Example, list[str]]:
        """Give what the format itself makes of a row, and the column of a reply that stands beside its turns."""
        try:
            example = self.layout.adapt(fields, unread)
        except BadRow as bad:
            is_of_this_layout = self.spec.function or any(has_field(fields, name) for name in self.layout.columns)
            if is_of_this_layout or not layouts(column_names([fields]), [fields]):
                raise
            raise BadRow(f"{bad}, which is another layout, and needs a --data file of its own") from None
        if self.layout.format == "chat" and not self.spec.has_old_rules:
            return with_reply_beside(example, fields, unread)
        return example, []

    def _usable(self, rows: Iterable[Row]) -> Iterator[tuple[Fields, Example]]:
        for row in rows:
            if row.problem is None and row.left_out is None:
                with contextlib.suppress(BadRow):  # which is reported when the row is read
                    fields = self.prepared(row.fields)
                    yield fields, self._own_example(fields, Unread(self.spec.ignore_field))[0]


def _parsed_cell(name: str, text: str) -> Any:
    """Give the list or object that a table holds as text, unless that may be the text to train on.

    It may be JSON, or as pandas and `Dataset.to_csv` write it: {'text': array(['Fen End'], dtype=object)} or ['a' 'b'].
    """
    is_never_text = _NEVER_TEXT.fullmatch(plain_name(name))
    if not is_never_text and not _OPENS_TURNS.match(text):
        return text
    value = if_structured(text)
    is_json = value is not text
    if not is_json:
        literal = _PRINTED_PIECE.sub(lambda piece: (piece["end"] or "") + ("," if piece["gap"] else ""), text)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse_json(json.dumps(ast.literal_eval(literal)))
    if is_never_text:
        return text if is_json else value  # a format parses JSON itself
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return text
    roles = [role_of(turn) if turn.keys() & {*CONTENT, "tool_calls"} else None for turn in value]
    is_whole_chat = "user" in roles and roles[-1] == "assistant"  # which a model may be asked to write
    return text if None in roles or (is_json and is_whole_chat) else value


def _custom(function: Callable[[Fields], Example], name: str, fields: Fields, unread: Unread) -> Example:
    """Give the example that the user's function makes of a row.

    A fault of the row is a `BadRow`, which `--on-bad-row skip` can leave out. A fault of the function is an
    `InputError`, which always ends the run.
    """
    unreadable = {column: cell.reason for column, cell in fields.items() if isinstance(cell, Unreadable)}
    try:
        example = function({column: cell for column, cell in fields.items() if column not in unreadable})
    except KeyError as error:
        key = error.args[0] if error.args else ""
        raise BadRow(f"the field {key}, which {name} reads, {unreadable.get(key, 'is missing')}") from error
    if not isinstance(example, Example) or str(example.kind) not in FIELDS_OF:
        raise InputError(
            f"the format {name} returned {str(example)[:80]}; it must return an Example whose kind is one of "
            f"{', '.join(FIELDS_OF)}, or raise BadRow"
        )
    unused: Fields = {part: default for part, default in _DEFAULTS.items() if part not in FIELDS_OF[example.kind]}
    for part, default in unused.items():
        if getattr(example, part) != default and not is_blank(getattr(example, part)):
            raise InputError(
                f"the format {name} sets {part}, which an Example of kind {example.kind} does not train on; "
                f"use only {', '.join(FIELDS_OF[example.kind])}, or choose another kind"
            )
    try:
        return _checked(dataclasses.replace(example, **unused), unread)  # later code expects the defaults, not None
    except BadRow as bad:
        raise BadRow(f"in the Example that {name} returned, {bad}") from None


def _checked(example: Example, unread: Unread) -> Example:
    """Give an example the checks and the shape of the built-in formats. Chats and tokens go through those again."""
    row = {part: getattr(example, part) for part in ("id", *FIELDS_OF[example.kind])}
    row = {part: list(value) if isinstance(value, tuple) else value for part, value in row.items()}
    if example.kind == "chat":
        return chat(row, unread, column="messages")
    if example.kind == "tokens":
        return tokens(row)
    for part in ("system", "passage", "prompt", "response"):
        if part not in row or (part == "system" and row[part] in (None, "")):
            continue
        if not isinstance(row[part], str):
            raise BadRow(f"the {part} is {str(row[part])[:40]}, not text")
        if is_blank(as_text(row[part], part)):
            raise BadRow(f"the {part} is empty")
    given = row.get("references")
    if isinstance(given, str) or not isinstance(given, Iterable):  # one answer, which may be a number
        given = [] if given is None else [given]
    references = tuple(as_text(text, "references") for text in given)
    if example.kind == "squad" and not references and example.response != NO_ANSWER:
        references = (example.response,)
    return dataclasses.replace(example, references=references, chat_template_kwargs=template_variables(row))

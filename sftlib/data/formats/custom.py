"""A user's function as a format. What it returns gets the checks that the built-in formats make of a row."""

from collections.abc import Callable, Iterable
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Any

from sftlib.data.example import FIELDS_OF, NO_ANSWER, BadRow, Example
from sftlib.data.formats.chat import chat
from sftlib.data.formats.dialects.unread import Unread
from sftlib.data.formats.fields import VARIABLES, Fields, as_text, is_blank, template_variables
from sftlib.data.formats.tokens import tokens
from sftlib.data.readers.row import Unreadable
from sftlib.errors import InputError

_DEFAULTS: dict[str, Any] = {
    field.name: field.default for field in dataclass_fields(Example) if field.name not in ("kind", "id")
}


def custom(function: Callable[[Fields], Any], name: str, fields: Fields, unread: Unread) -> Example:
    """The example that `function` makes of a row.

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
    _refuse_unused_fields(example, name)
    # A field that the kind does not use may still be None or blank, where later code expects its default.
    unused = {part: default for part, default in _DEFAULTS.items() if part not in FIELDS_OF[example.kind]}
    try:
        return _checked(replace(example, **unused), unread)
    except BadRow as bad:
        raise BadRow(f"in the Example that {name} returned, {bad}") from None


def _refuse_unused_fields(example: Example, name: str) -> None:
    used = FIELDS_OF[example.kind]
    for part, default in _DEFAULTS.items():
        if part in used:
            continue
        value = getattr(example, part)
        if value != default and not is_blank(value):
            raise InputError(
                f"the format {name} sets {part}, which an Example of kind {example.kind} does not train on; "
                f"use only {', '.join(used)}, or choose another kind"
            )


def _checked(example: Example, unread: Unread) -> Example:
    """The example in the shape that the built-in formats give. Chats and tokens go through those formats again."""
    example = replace(example, chat_template_kwargs=template_variables({VARIABLES: example.chat_template_kwargs}))
    if example.kind == "chat":
        row = {"id": example.id, "messages": _listed(example.messages), "tools": _listed(example.tools)}
        return chat(row | {VARIABLES: example.chat_template_kwargs}, unread, column="messages")
    if example.kind == "tokens":
        return tokens({"id": example.id, "sequences": _listed(example.sequences)})
    _check_texts(example)
    if example.kind == "squad":
        return replace(example, references=_references(example))
    return example


def _check_texts(example: Example) -> None:
    for part in ("system", "passage", "prompt", "response"):
        if part not in FIELDS_OF[example.kind]:
            continue
        value = getattr(example, part)
        if part == "system" and value in (None, ""):  # the only one that may be left out
            continue
        if not isinstance(value, str):
            raise BadRow(f"the {part} is {str(value)[:40]}, not text")
        if is_blank(as_text(value, part)):
            raise BadRow(f"the {part} is empty")


def _references(example: Example) -> tuple[str, ...]:
    """The accepted answers: those that the function gave, or else the response."""
    given: Any = example.references
    if given is None:
        given = ()
    elif isinstance(given, str) or not isinstance(given, Iterable):  # one answer, which may be a number
        given = [given]
    references = tuple(as_text(text, "references") for text in given)
    if references or example.response == NO_ANSWER:
        return references
    return (example.response,)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value

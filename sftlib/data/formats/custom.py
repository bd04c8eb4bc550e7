"""A user's function as a format. What it returns gets the checks that the built-in formats make of a row."""

from collections.abc import Callable
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Any

from sftlib.data.example import FIELDS_OF, NO_ANSWER, BadRow, Example
from sftlib.data.formats.chat import chat
from sftlib.data.formats.fields import Fields, as_text, is_blank
from sftlib.data.formats.tokens import tokens
from sftlib.errors import InputError

_DEFAULTS = {field.name: field.default for field in dataclass_fields(Example) if field.name not in ("kind", "id")}


def custom(function: Callable[[Fields], Any], name: str, fields: Fields) -> Example:
    try:
        example = function(fields)
    except KeyError as error:
        raise BadRow(f"the field {error.args[0] if error.args else ''}, which {name} reads, is missing") from error
    if not isinstance(example, Example) or example.kind not in FIELDS_OF:
        raise InputError(
            f"the format {name} returned {str(example)[:80]}; it must return an Example whose kind is one of "
            f"{', '.join(FIELDS_OF)}, or raise BadRow"
        )
    used = FIELDS_OF[example.kind]
    for part, default in _DEFAULTS.items():
        if part not in used and (value := getattr(example, part)) != default and not is_blank(value):
            raise InputError(
                f"the format {name} sets {part}, which an Example of kind {example.kind} does not train on; "
                f"use only {', '.join(used)}, or choose another kind"
            )
    try:
        return _checked(example)
    except BadRow as bad:
        raise BadRow(f"in the Example that {name} returned, {bad}") from None


def _checked(example: Example) -> Example:
    if example.kind == "chat":
        row = {"id": example.id, "messages": _listed(example.messages), "tools": _listed(example.tools)}
        return chat(row, column="messages")
    if example.kind == "tokens":
        return tokens({"id": example.id, "sequences": _listed(example.sequences)})
    for part in ("system", "passage", "prompt", "response"):
        value = getattr(example, part)
        if part not in FIELDS_OF[example.kind] or (part == "system" and value in (None, "")):
            continue
        if not isinstance(value, str):
            raise BadRow(f"the {part} is {str(value)[:40]}, not text")
        if is_blank(as_text(value, part)):
            raise BadRow(f"the {part} is empty")
    if example.kind != "squad":
        return example
    given = [example.references] if isinstance(example.references, str) else example.references
    references = tuple(as_text(text, "references") for text in given)
    return replace(example, references=references or (() if example.response == NO_ANSWER else (example.response,)))


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value

"""Reading a row's fields as text or structure, one by one or through a template. Every refusal names the field."""

import contextlib
import datetime
import decimal
import functools
import json
import math
import re
import string
from collections.abc import Iterable
from typing import Any

from sftlib.console import listed, shortened
from sftlib.data.example import BadRow
from sftlib.data.readers.json_rows import Number, parse_json
from sftlib.data.readers.rows import MAX_ROW_SIZE, TOO_LARGE, Fields, Unreadable, kind_of, plain_name
from sftlib.errors import InputError

SYSTEM = ("system", "system_prompt")
VARIABLES = "chat_template_kwargs"

_SHOWN_NAMES = 20
_ABSENT = object()  # None cannot mean absent, as it is the value of a null


@functools.lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """Give one spelling for "toolCalls", "Tool Calls" and "tool_calls"."""
    return plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)))


@functools.lru_cache(maxsize=256)
def spellings(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Give each plain name with the keys that spell it. It is cached, as a source's rows mostly have the same keys."""
    found: dict[str, list[str]] = {}
    for key in keys:
        found.setdefault(plain_name(key), []).append(key)
    return found


def get(fields: Fields, name: str, default: object = None) -> Any:
    """Give the field of this name, in any case and spacing."""
    if name in fields:
        return fields[name]
    keys = spellings(tuple(fields)).get(plain_name(name))
    if not keys:
        return default
    if len(keys) > 1:
        raise BadRow(f"the fields {' and '.join(map(repr, keys))} could both be {name}; keep one")
    return fields[keys[0]]


def lookup(fields: Fields, name: str) -> Any:
    """Give the field with a dotted name, such as `meta.task` or `instances.0.output`. Item -1 is a list's last."""
    value = get(fields, name, _ABSENT)  # a column's own name may have a dot in it
    if value is _ABSENT and "." in name:
        value = fields
        for part in name.split("."):
            if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
                value = structure(value, name)
            if isinstance(value, list) and part.removeprefix("-").isdecimal() and -len(value) <= int(part) < len(value):
                value = value[int(part)]
            else:
                value = get(value, part, _ABSENT) if isinstance(value, dict) else _ABSENT
    if value is _ABSENT:
        raise BadRow(f"the field {name} is missing; the row has {shown(fields)}")
    return value


def find(fields: Fields, name: str, default: object = None) -> Any:
    """Do as `lookup` does, for a field that a row need not have."""
    try:
        return lookup(fields, name)
    except BadRow:
        return default


def has_field(fields: Fields, name: str) -> bool:
    return find(fields, name, _ABSENT) is not _ABSENT


def shown(names: Iterable[str]) -> str:
    """Write names for a message, kept short even where a row of data was taken for the header."""
    return listed((shortened(str(name), 40) for name in names), _SHOWN_NAMES) or "no fields"


def is_blank(value: object) -> bool:
    """Tell whether a value stands for nothing. NaN is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: object) -> bool:
    return not value if isinstance(value, (list, dict)) else is_blank(value)


def as_text(value: object, name: str) -> str:
    """Give text exactly as it is, and a number or a date as it is written."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_SIZE:
            raise BadRow(f"the field {name} {TOO_LARGE}")
        if not value.isascii():
            _check_unicode(value, name)
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Number):
        return value.spelling
    if is_blank(value):
        raise BadRow(f"the field {name} is {'null' if value is None else 'NaN'}; give it text")
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, Unreadable):
        raise BadRow(f"the field {name} {value.reason}")
    fix = "give it text"
    if isinstance(value, dict | list) and value:
        fix += f", or name a part of it, such as {name}.{next(iter(value)) if isinstance(value, dict) else 0}"
    raise BadRow(f"the field {name} is {kind_of(value)}, not text; {fix}")


def _check_unicode(text: str, name: str) -> None:
    """Refuse a lone surrogate, which is the only thing in a Python string that UTF-8 cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        if 0xDC80 <= code <= 0xDCFF:  # how the text reader passes on a byte that it cannot decode
            fault = f"the byte 0x{code - 0xDC00:02X}, which is not in the file's encoding; save the file as UTF-8"
            fault += ", or give its --encoding"
        else:
            fault = f"\\u{code:04x}, which is half of a character; restore or remove it"
        raise BadRow(f"the field {name} holds {fault}") from None


def json_text(value: object, name: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False), name)
    except TypeError as error:
        raise BadRow(f"the field {name} cannot be written as JSON ({error}); store it as JSON text") from None


def required_text(fields: Fields, name: str) -> str:
    return filled_text(lookup(fields, name), name)


def filled_text(value: object, name: str) -> str:
    text = as_text(value, name)
    if not text or text.isspace():
        raise BadRow(f"the field {name} is empty; give it text")
    return text


def optional_texts(fields: Fields, names: tuple[str, ...]) -> list[str]:
    """Give the text of each of these fields that the row fills."""
    return [as_text(value, name) for name in names if not is_blank(value := get(fields, name))]


def template_variables(fields: Fields) -> Fields | None:
    value = get(fields, VARIABLES)
    if is_blank(value):
        return None
    variables = as_object(value, VARIABLES)
    json_text(variables, VARIABLES)  # only as a check, since they are compared and saved as JSON
    return variables or None


def row_id(fields: Fields) -> str | None:
    value = get(fields, "id")
    if not isinstance(value, str | int | float) or is_blank(value):
        return None
    return as_text(value, "id")


def structure(value: object, name: str) -> Any:
    """Give a list or an object, parsed first if it is held as JSON text, as it must be in a table's cell."""
    if isinstance(value, Unreadable):
        raise BadRow(f"the field {name} {value.reason}")
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        fault = "is empty" if is_blank(value) else error
        raise BadRow(f"the field {name} {fault}") from None


def if_structured(value: object) -> Any:
    """Do as `structure` does, for a field that may as well be plain text, which comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value


def as_list(value: object, name: str) -> list[Any]:
    value = structure(value, name)
    if not isinstance(value, list):
        raise BadRow(f"the field {name} is {kind_of(value)}, not a list")
    return value


def as_object(value: object, name: str) -> Fields:
    value = structure(value, name)
    if not isinstance(value, dict):
        raise BadRow(f"the field {name} is {kind_of(value)}, not an object")
    return value


class Template:
    """`--prompt-template`: text with {field} in it. Names may be dotted, and {{ and }} are literal braces.

    {choices}      a list, one item to a line; an object, or choices with labels, as "(key) value" for each
    {choices:A}    "(A) a brick (B) a cork"; a, 0 and 1 count likewise
    {notes:?}      nothing, and not the spaces after it either, in a row that lacks the field
    """

    def __init__(self, text: str) -> None:
        fix = "write fields as {name}, and a literal brace twice"
        try:
            pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"--prompt-template {text!r} has an unmatched brace ({error}); {fix}") from None
        for _, name, spec, conversion in pieces:
            if name == "" or conversion or (spec or "").removesuffix("?") not in ("", "A", "a", "0", "1"):
                raise InputError(f"--prompt-template {text!r} has braces that hold more or less than a name; {fix}")
        self._pieces = [(literal, name, spec or "") for literal, name, spec, _ in pieces]  # the last may have no name
        names = {(name, "?" in spec): None for _, name, spec in self._pieces if name}
        self.names = [name for name, is_optional in names if not is_optional]  # those that every row must have
        self.optional = [name for name, is_optional in names if is_optional]
        if not names:
            raise InputError(f"--prompt-template {text!r} names no field, so all prompts would be the same; {fix}")

    def __call__(self, fields: Fields) -> str:
        parts, values = [], []
        is_absent = False
        for literal, name, spec in self._pieces:
            parts.append(literal.lstrip(" ") if is_absent else literal)
            is_absent = name is not None and "?" in spec and is_blank(find(fields, name))
            if name and not is_absent:
                values.append(_written(lookup(fields, name), name, spec.removesuffix("?")))
                parts.append(values[-1])
        if all(map(is_blank, values)):
            names = shown(self.names + self.optional)
            raise BadRow(f"every field of --prompt-template ({names}) is empty; give one text")
        prompt = "".join(parts)
        return prompt.rstrip(" ") if is_absent else prompt  # or the space before an absent last field would stay


def _written(value: object, name: str, first_label: str) -> str:
    if first_label:
        value = if_structured(value)
    value = labelled(value) or value
    if isinstance(value, list):
        value = [item.get("text", item) if isinstance(item, dict) else item for item in value]
        if not first_label:
            return "\n".join(as_text(item, f"{name}.{index}") for index, item in enumerate(value))
        value = dict(zip(labels_from(first_label, len(value)), value, strict=True))
    if isinstance(value, dict):
        return " ".join(f"({label}) {as_text(item, f'{name}.{label}')}" for label, item in value.items())
    return as_text(value, name)


def labelled(choices: object) -> Fields | None:
    """Give choices by label, from {"label": [...], "text": [...]} or from a list of objects that each have the two."""
    for label, text in (("label", "text"), ("key", "value")):
        if isinstance(choices, dict) and all(isinstance(choices.get(key), list) for key in (label, text)):
            return dict(zip(map(str, choices[label]), choices[text], strict=False))
        if isinstance(choices, list) and all(isinstance(one, dict) and {label, text} <= one.keys() for one in choices):
            return {str(item[label]): item[text] for item in choices}
    return None


def labels_from(first: str, count: int) -> list[str]:
    """Count from a number or a letter. AA follows Z."""
    if first.isdecimal():
        return [str(int(first) + index) for index in range(count)]
    return [chr(ord(first) + index % 26) * (1 + index // 26) for index in range(count)]

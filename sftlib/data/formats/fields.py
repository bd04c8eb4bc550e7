"""Reading a row's fields as text or structure. Every refusal names the field."""

import contextlib
import datetime
import decimal
import functools
import json
import math
import re
from typing import Any

from sftlib.console import shortened
from sftlib.data.example import BadRow
from sftlib.data.readers.json_rows import Number, parse_json
from sftlib.data.readers.row import MAX_ROW_SIZE, TOO_LARGE, Unreadable, kind_of
from sftlib.data.readers.table import plain_name

Fields = dict[str, Any]

SYSTEM = ("system", "system_prompt")
VARIABLES = "chat_template_kwargs"

_SHOWN_NAMES = 20
_SHOWN_CHARACTERS = 40  # of each name
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese
_FULL_STOPS = (".", "?", "!", "\u3002", "\uff1f", "\uff01", "\u0964", "\u061f")
_ABSENT = object()  # None cannot mean absent, as it is the value of a null


@functools.lru_cache(maxsize=256)
def _spellings(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Each plain name, with the keys that spell it. Cached, since a source's rows mostly have the same keys."""
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(plain_name(key), []).append(key)
    return spellings


_plain_name = functools.lru_cache(maxsize=256)(plain_name)


def get(fields: Fields, name: str, default: Any = None) -> Any:
    """The field of this name, in any case and spacing."""
    if name in fields:
        return fields[name]
    keys = _spellings(tuple(fields)).get(_plain_name(name))
    if not keys:
        return default
    if len(keys) > 1:
        raise BadRow(f"the fields {' and '.join(map(repr, keys))} could both be {name}; keep one")
    return fields[keys[0]]


def has_any(fields: Fields, plain_names: frozenset[str]) -> bool:
    return not plain_names.isdisjoint(_spellings(tuple(fields)))


def lookup(fields: Fields, name: str) -> Any:
    """The field with a dotted name, such as `meta.task` or `instances.0.output`. A `BadRow` if there is none."""
    value = get(fields, name, _ABSENT)  # a column's own name may have a dot in it
    if value is _ABSENT and "." in name:
        value = fields
        for part in name.split("."):
            value = _child(value, part, name)
    if value is _ABSENT:
        raise BadRow(f"the field {name} is missing; the row has {shown(list(fields))}")
    return value


def _child(value: Any, part: str, name: str) -> Any:
    """One step along the dotted `name`: an object's field, a list's item (-1 is the last), or `_ABSENT`."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = structure(value, name)
    if isinstance(value, dict):
        return get(value, part, _ABSENT)
    if isinstance(value, list) and part.removeprefix("-").isdecimal():
        index = int(part)
        if -len(value) <= index < len(value):
            return value[index]
    return _ABSENT


def shown(names: list[str]) -> str:
    """Names for a message, kept short even where a row of data was taken for the header."""
    text = ", ".join(shortened(str(name), _SHOWN_CHARACTERS) for name in names[:_SHOWN_NAMES])
    if len(names) > _SHOWN_NAMES:
        text += f" and {len(names) - _SHOWN_NAMES:,} more"
    return text or "no fields"


def is_blank(value: Any) -> bool:
    """Whether a value stands for nothing. NaN is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_sentence(text: str) -> bool:
    """Whether a text says something, where an id, a link, a date, a name or a list of tags only labels its row."""
    has_full_stop = text.rstrip().endswith(_FULL_STOPS)
    least = 2 if has_full_stop else 5  # words that are no names or numbers
    if text.isascii() and text.count(" ") < least - 1:
        return False
    if len(text) > 200:
        return True
    words = sum(word.isalpha() and not word.istitle() for word in text.rstrip(" .?!").split())
    if not text.isascii():
        words = max(words, len(_UNSPACED.findall(text)) // 3, len(text.split()) * (text.lower() == text.upper()))
    return words >= least


def as_text(value: Any, name: str) -> str:
    """Text exactly as it is, and a number or a date as it is written."""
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
        nothing = "null" if value is None else "NaN"
        raise BadRow(f"the field {name} is {nothing}; give it text")
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, Unreadable):
        raise BadRow(f"the field {name} {value.reason}")
    fix = "give it text"
    part = _first_part(value)
    if part is not None:
        fix += f", or name a part of it, such as {name}.{part}"
    raise BadRow(f"the field {name} is {kind_of(value)}, not text; {fix}")


def _first_part(value: Any) -> str | int | None:
    """The first key of an object or index of a list, if the value has one."""
    if isinstance(value, dict):
        return next(iter(value), None)
    if isinstance(value, list) and value:
        return 0
    return None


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


def json_text(value: Any, name: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False), name)
    except TypeError as error:
        raise BadRow(f"the field {name} cannot be written as JSON ({error}); store it as JSON text") from None


def required_text(fields: Fields, name: str) -> str:
    text = as_text(lookup(fields, name), name)
    if not text or text.isspace():
        raise BadRow(f"the field {name} is empty; give it text")
    return text


def has_field(fields: Fields, name: str) -> bool:
    try:
        lookup(fields, name)
    except BadRow:
        return False
    return True


def optional_texts(fields: Fields, names: tuple[str, ...]) -> list[str]:
    """The text of each of these fields that the row fills."""
    texts = []
    for name in names:
        value = get(fields, name)
        if not is_blank(value):
            texts.append(as_text(value, name))
    return texts


def system_text(fields: Fields) -> str | None:
    """The row's system prompt. Where it has two that differ, both, with a blank line between them."""
    return "\n\n".join(dict.fromkeys(optional_texts(fields, SYSTEM))) or None


def template_variables(fields: Fields) -> Fields | None:
    """The row's own variables for the chat template."""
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


def structure(value: Any, name: str) -> Any:
    """A list or an object, parsed first if it is held as JSON text, as it must be in a table's cell."""
    if isinstance(value, Unreadable):
        raise BadRow(f"the field {name} {value.reason}")
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        fault = "is empty" if is_blank(value) else error
        raise BadRow(f"the field {name} {fault}") from None


def if_structured(value: Any) -> Any:
    """Like `structure`, for a field that may as well be plain text, which comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value


def as_list(value: Any, name: str) -> list[Any]:
    value = structure(value, name)
    if not isinstance(value, list):
        raise BadRow(f"the field {name} is {kind_of(value)}, not a list")
    return value


def as_object(value: Any, name: str) -> Fields:
    value = structure(value, name)
    if not isinstance(value, dict):
        raise BadRow(f"the field {name} is {kind_of(value)}, not an object")
    return value

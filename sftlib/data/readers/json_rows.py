"""JSON Lines, a line at a time, and JSON documents, whole.

A broken line spoils only its own row. A syntax error in a document refuses the file, as nothing shows where its next
row begins.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sftlib.data.readers.row import MAX_NESTING, TOO_DEEP, TOO_LARGE, Hints, Note, Row, as_row, too_deep
from sftlib.data.readers.table import Record, known_names
from sftlib.data.readers.text import lines
from sftlib.errors import InputError

WRAPPERS = ("data", "rows", "records", "examples", "items")  # keys under which a document may keep its rows

_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


class Number(float):
    """A JSON number that remembers its spelling, so that an answer of 1.10 is not trained as 1.1."""

    spelling: str


def _number(spelling: str) -> Number:
    number = Number(spelling)
    number.spelling = spelling
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object's fields. Left to itself, the json module keeps the last of two values for a key, and says nothing."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise ValueError(f"gives the field {key} twice, with different values; keep one")
    return fields


# Not strict: a tab typed inside a string has only one possible meaning.
_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> Any:
    """One value, or a ValueError whose message follows a subject such as "the row"."""
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(_fault(error)) from None
    # Counting brackets spares nearly every row the walk.
    if text.count("{") + text.count("[") > MAX_NESTING and too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def _fault(error: Exception) -> str:
    """What is wrong with some JSON, with the fix for the usual slips of typing."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        if "digits" in str(error) and "limit" in str(error):  # Python's limit on converting text to an int
            return "holds a number with too many digits"
        return str(error)
    before = error.doc[max(error.pos - 200, 0) : error.pos].rstrip()
    after = error.doc[error.pos : error.pos + 24]
    if not after.strip():
        cause = "it ends too early"
    elif before.endswith(",") and after[0] in "]}":
        cause = f"remove the comma before {after[0]}"
    elif after.startswith(("//", "/*", "#", "```")):
        cause = f"remove the comment or code fence {after.splitlines()[0]!r}"
    elif after[0] in "'“”":
        cause = f'strings need plain double quotes ("), not {after[0]}'
    else:
        cause = f"{error.msg.lower().removesuffix(' at')} at {after.rstrip()!r}"
    return f"is not valid JSON at column {error.colno}: {cause}"


def is_json(path: Path, file: IO[str]) -> bool:
    """Tell whether a file opens with an object's first key or is an empty array, or is bracketed and named as JSON."""
    file.seek(0)
    head = file.read(2**16).lstrip()
    if re.match(r'(\[\s*)*\{\s*["\']|\[\s*(\]\s*)?\Z', head) and head:
        return True
    return bool(re.search(r"\.(jsonl?|ndjson)\b", path.name.lower()) and re.search(r"(^|[\r\n])\s*[\[{]", head))


def is_json_lines(path: Path, file: IO[str], hints: Hints) -> bool:
    """Tell whether there are several lines with a row on each. The first of them may be broken."""
    named = bool(re.search(r"\.(jsonl|ndjson)\b", path.name.lower()))
    written = (line for _, line in lines(file) if line is None or line.strip())
    first, *others = itertools.islice(written, 2)
    if first is None:  # one long document, unless the name says otherwise
        return named
    if first.rstrip().endswith(("[", "{")):
        return False
    if first.lstrip().startswith("["):
        return bool(others) and not hints.has_old_rules and _is_chat(_parsed(first))
    if not others:  # a lone object may keep the rows under a key, so it is read as a document
        return named and _parsed(first) is None
    if isinstance(_parsed(first), dict):
        return True
    later = [line or "{" for line in (*others, *itertools.islice(written, 18))]
    if any(line[0] == "{" and _parsed(line) is not None for line in later[:-1]):
        return True
    return named and all(line[0] == "{" for line in (first, *later))


def _parsed(line: str) -> Any:
    with contextlib.suppress(ValueError):
        return parse_json(line)


def read_json_lines(path: Path, file: IO[str], hints: Hints, note: Note) -> Iterator[Row]:
    name = f"{path}, line "
    for number, line in lines(file):
        if line is None:
            yield Row(f"{name}{number}", {}, f"the row {TOO_LARGE}")
        elif line := line.lstrip("\ufeff").rstrip():
            try:
                row = _as_row(f"{name}{number}", parse_json(line), hints)
            except ValueError as error:
                row = Row(f"{name}{number}", {}, f"the row {error}")
            yield row


def read_json_document(path: Path, file: IO[str], hints: Hints, note: Note) -> Iterator[Row]:
    """Give the rows of an array, of one object, or of several such values in a row."""
    values = _values(path, file)
    if len(values) == 1 and isinstance(values[0], dict):
        items = _unwrap(path, values[0], hints, note)
    else:
        joined = itertools.chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
        items = ((f"item {number}", item) for number, item in enumerate(joined, 1))
    for place, item in items:
        if too_deep(item):
            yield Row(f"{path}, {place}", {}, f"the row {TOO_DEEP}")
        else:
            yield _as_row(f"{path}, {place}", item, hints)


def _values(path: Path, file: IO[str]) -> list[Any]:
    file.seek(0)
    text = re.sub(r"\r\n?", "\n", file.read())
    text = re.sub(r",(?=\s*\]\s*\Z)", "", text)  # a loop that writes an array leaves a comma after its last item
    values = []
    end = 0
    while start := _VALUE.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            place = f"{path}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else path
            raise InputError(f"{place}: the file {_fault(error)}") from None
        values.append(value)
    return values


def _unwrap(path: Path, document: dict[str, Any], hints: Hints, note: Note) -> Iterator[tuple[str, Any]]:
    """Give the rows of a file that is one object, each with its place. All of these hold the same two:

    {"data": [{"q": "a"}, {"q": "b"}]}     under a key
    {"q": ["a", "b"]}                      by columns, as `Dataset.to_dict` gives them
    {"q": {"0": "a", "1": "b"}}            by columns, as pandas writes them
    {"x": {"q": "a"}, "y": {"q": "b"}}     by their ids
    """
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    wrappers = [key for key in WRAPPERS if key in lists or document.get(key) == []]
    if "train" in lists or len(wrappers) > 1:
        raise InputError(f"{path} holds lists of rows under {', '.join(lists)}; save each as a file of its own")
    if wrappers:
        key = wrappers[0]
        if others := [other for other in lists if other != key]:
            note(f"{path}: read the rows under {key}, and not those under {', '.join(others)}")
        yield from ((f"{key}.{index}", value) for index, value in enumerate(document[key]))
    elif keys := _row_keys(list(document.values())):
        yield from ((f"index {key}", {name: column[key] for name, column in document.items()}) for key in keys)
    elif _is_keyed_by_id(document, hints) and not hints.has_old_rules:
        yield from ((f"key {key}", {"id": key} | fields) for key, fields in document.items())
    else:
        yield "line 1", document


def _row_keys(columns: list[Any]) -> list[Any]:
    """Give the rows' keys if these are a table's columns, and otherwise none."""
    if not columns:
        return []
    first = columns[0]
    are_objects = all(isinstance(column, dict) and column.keys() == first.keys() for column in columns)
    if are_objects and all(key.isdigit() for key in first):
        return list(first)
    are_lists = all(isinstance(column, list) and len(column) == len(first) > 0 for column in columns)
    # Lists with no text are one row, such as its input_ids and labels.
    if are_lists and any(isinstance(column[0], str) for column in columns):
        return list(range(len(first)))
    return []


def _is_keyed_by_id(document: dict[str, Any], hints: Hints) -> bool:
    """Tell rows under their ids from one row whose fields are all objects, by which keys are more like columns."""
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return False
    outer = known_names(Record(0, list(document)), hints.columns)
    inner = known_names(Record(0, list(next(iter(document.values())))), hints.columns)
    return inner > outer or (not outer and len(document) > 1)


def _is_chat(value: Any) -> bool:
    """Tell whether a value is a list of turns or of exchanges. Items with ids are rows of their own."""
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        return False
    return _is_turn(value[0]) or all({"prompt", "response"} <= item.keys() and "id" not in item for item in value)


def _is_turn(item: dict[str, Any]) -> bool:
    return {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys()


def _as_row(place: str, value: Any, hints: Hints) -> Row:
    """Make a row of an object, or of a list that is one conversation."""
    if isinstance(value, dict) or hints.has_old_rules or not _is_chat(value):
        return as_row(place, value)
    if _is_turn(value[0]):
        return Row(place, {"messages": value})
    messages = []
    for item in value:
        if system := item.pop("system", None):
            messages.append({"role": "system", "content": system})
        reply = item.pop("response")
        while isinstance(reply, list) and len(reply) == 1:  # the only candidate, as in [["Yes."]]
            reply = reply[0]
        if isinstance(reply, list):
            return Row(place, {}, f"an exchange has a list of {len(reply)} as its response; give it one text")
        messages.append({"role": "user", "content": item.pop("prompt")})
        messages.append(item | {"role": "assistant", "content": reply})
    return Row(place, {"messages": messages})

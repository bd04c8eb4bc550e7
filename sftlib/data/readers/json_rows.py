"""JSON Lines, JSON documents, and SQuAD's nesting.

A broken line spoils only its own row. A syntax error in a document refuses the file, as nothing shows where its next
row begins.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from sftlib.data.readers.rows import (
    MAX_NESTING,
    TOO_DEEP,
    TOO_LARGE,
    Fields,
    Note,
    Row,
    SourceSpec,
    as_row,
    kind_of,
    known_names,
    lines,
)
from sftlib.errors import InputError

_WRAPPERS = ("data", "rows", "records", "examples", "items")  # keys under which a document may keep its rows
_SQUAD_LEVELS = ("data", "paragraphs", "qas")
_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


class Number(float):
    """A JSON number that remembers its spelling, so that an answer of 1.10 is not trained as 1.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _object(pairs: list[tuple[str, Any]]) -> Fields:
    """Refuse two values for a key. Left to itself, the json module keeps the last and says nothing."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise ValueError(f"gives the field {key} twice, with different values; keep one")
    return fields


# Not strict: a tab typed inside a string has only one possible meaning.
_DECODER = json.JSONDecoder(parse_float=Number, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> Any:
    """Give one value, or raise a ValueError whose message follows a subject such as "the row"."""
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(_fault(error)) from None
    # Counting brackets spares nearly every row the walk.
    if text.count("{") + text.count("[") > MAX_NESTING and _too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def _too_deep(value: object, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_too_deep(item, levels - 1) for item in items if not isinstance(item, str | int))


def _fault(error: Exception) -> str:
    """Say what is wrong with some JSON, and quote the text round that place."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "holds a number with too many digits" if "int_max_str_digits" in str(error) else str(error)
    if not _VALUE.search(error.doc, error.pos):
        return f"is not valid JSON at column {error.colno}: it ends too early"
    near = error.doc[max(error.pos - 12, 0) : error.pos + 24].strip()
    return f"is not valid JSON at column {error.colno}: {error.msg.lower().removesuffix(' at')}, in {near!r}"


def is_json(path: Path, file: IO[str]) -> bool:
    """Tell whether a file opens with an object's first key or is an empty array, or is bracketed and named as JSON."""
    file.seek(0)
    head = file.read(2**16).lstrip()
    if re.match(r'(\[\s*)*\{\s*["\']|\[\s*(\]\s*)?\Z', head) and head:
        return True
    return bool(re.search(r"\.(jsonl?|ndjson)\b", path.name.lower()) and re.search(r"(^|[\r\n])\s*[\[{]", head))


def is_json_lines(path: Path, file: IO[str], spec: SourceSpec) -> bool:
    """Tell whether there are several lines with a row on each. The first of them may be broken."""
    named = bool(re.search(r"\.(jsonl|ndjson)\b", path.name.lower()))
    written = (line for _, line in lines(file) if line is None or line.strip())
    first, *others = itertools.islice(written, 2)
    if first is None:  # one long document, unless the name says otherwise
        return named
    if first.rstrip().endswith(("[", "{")):
        return False
    if first.lstrip().startswith("["):
        return bool(others) and not spec.has_old_rules and _is_chat(_parsed(first))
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


def read_json_lines(path: Path, file: IO[str], spec: SourceSpec, note: Note) -> Iterator[Row]:
    name = f"{path}, line "
    for number, line in lines(file):
        if line is None:
            yield Row(f"{name}{number}", {}, f"the row {TOO_LARGE}")
        elif line := line.lstrip("\ufeff").rstrip():
            try:
                row = _as_row(f"{name}{number}", parse_json(line), spec)
            except ValueError as error:
                row = Row(f"{name}{number}", {}, f"the row {error}")
            yield row


def read_json_document(path: Path, file: IO[str], spec: SourceSpec, note: Note) -> Iterator[Row]:
    """Give the rows of an array, of one object, or of several such values in a row."""
    file.seek(0)
    text = re.sub(r"\r\n?", "\n", file.read())
    values = _values(path, text)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and text[_after_gap(text, 0)] == "{":
        items = _unwrap(path, first[0], spec, note)
    else:
        items = ((f"item {number}", item) for number, item in enumerate(itertools.chain(first, values), 1))
    for place, item in items:
        if _too_deep(item):
            yield Row(f"{path}, {place}", {}, f"the row {TOO_DEEP}")
        else:
            yield _as_row(f"{path}, {place}", item, spec)


def _values(path: Path, text: str) -> Iterator[Any]:
    """Give the values at the top of a text, and in place of an array its items, so that only one is held at a time."""
    at = _after_gap(text, 0)
    in_array = False
    try:
        while at < len(text) or in_array:
            if text.startswith("]" if in_array else "[", at):  # also after a comma, as a loop that writes items leaves
                in_array = not in_array
                at = _after_gap(text, at + 1)
                continue
            value, end = _DECODER.raw_decode(text, at)
            yield value
            at = _after_gap(text, end)
            if in_array and text.startswith(",", at):
                at = _after_gap(text, at + 1)
            elif in_array and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, at)
    except (ValueError, RecursionError) as error:
        place = f"{path}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else path
        raise InputError(f"{place}: the file {_fault(error)}") from None


def _after_gap(text: str, at: int) -> int:
    found = _VALUE.search(text, at)
    return found.start() if found else len(text)


def _unwrap(path: Path, document: Fields, spec: SourceSpec, note: Note) -> Iterator[tuple[str, Any]]:
    """Give the rows of a file that is one object, each with its place. All of these hold the same two:

    {"data": [{"q": "a"}, {"q": "b"}]}     under a key
    {"q": ["a", "b"]}                      by columns, as `Dataset.to_dict` gives them
    {"q": {"0": "a", "1": "b"}}            by columns, as pandas writes them
    {"x": {"q": "a"}, "y": {"q": "b"}}     by their ids
    """
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    wrappers = [key for key in _WRAPPERS if key in lists or document.get(key) == []]
    if "train" in lists or len(wrappers) > 1:
        raise InputError(f"{path} holds lists of rows under {', '.join(lists)}; save each as a file of its own")
    if wrappers:
        key = wrappers[0]
        if others := [other for other in lists if other != key]:
            note(f"{path}: read the rows under {key}, and not those under {', '.join(others)}")
        yield from ((f"{key}.{index}", value) for index, value in enumerate(document[key]))
    elif keys := _row_keys(list(document.values())):
        yield from ((f"index {key}", {name: column[key] for name, column in document.items()}) for key in keys)
    elif _is_keyed_by_id(document, spec) and not spec.has_old_rules:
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


def _is_keyed_by_id(document: Fields, spec: SourceSpec) -> bool:
    """Tell rows under their ids from one row whose fields are all objects, by which keys are more like columns."""
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return False
    outer = known_names(document, spec)
    inner = known_names(next(iter(document.values())), spec)
    return inner > outer or (not outer and len(document) > 1)


def _is_chat(value: Any) -> bool:
    """Tell whether a value is a list of turns or of exchanges. Items with ids are rows of their own."""
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        return False
    return _is_turn(value[0]) or all({"prompt", "response"} <= item.keys() and "id" not in item for item in value)


def _is_turn(item: Fields) -> bool:
    return {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys()


def _as_row(place: str, value: Any, spec: SourceSpec) -> Row:
    """Make a row of an object, or of a list that is one conversation."""
    if isinstance(value, dict) or spec.has_old_rules or not _is_chat(value):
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


def flatten_squad(rows: Iterable[Row]) -> Iterator[Row]:
    """Give a row for each question of SQuAD's nesting, which may start at any level. Other rows pass unchanged.

    {"data": [{"title": "T", "paragraphs": [{"context": "C", "qas": [{"question": "Q"}]}]}]}

    gives the row {"title": "T", "context": "C", "question": "Q"}.
    """
    for row in rows:
        level = None
        if not row.fields.keys().isdisjoint(_SQUAD_LEVELS):
            level = next((level for level in range(3) if _holds_questions(row.fields, level)), None)
        if level is None:
            yield row
        else:
            yield from _questions(f"{row.place}, ", row.fields, level)


def _holds_questions(fields: object, level: int) -> bool:
    key = _SQUAD_LEVELS[level]
    if not isinstance(fields, dict) or not isinstance(fields.get(key), list):
        return False
    is_empty_article = not fields[key] and fields.keys() <= {"title", "paragraphs"}
    return key == "qas" or is_empty_article or any(_holds_questions(child, level + 1) for child in fields[key])


def _questions(place: str, fields: Fields, level: int) -> Iterator[Row]:
    key = _SQUAD_LEVELS[level]
    children = fields.get(key)
    if not isinstance(children, list):
        state = f"{kind_of(children)}, not a list" if key in fields else "missing"
        yield Row(place.rstrip(",. "), {}, f"the field {key} is {state}")
        return
    # A paragraph's id would be the same for all its questions.
    inherited = {name: value for name, value in fields.items() if name not in (key, "id")}
    for index, child in enumerate(children):
        if not isinstance(child, dict):
            yield as_row(f"{place}{key}.{index}", child)
        elif key == "qas":
            yield Row(f"{place}{key}.{index}", inherited | child)
        else:
            yield from _questions(f"{place}{key}.{index}.", inherited | child, level + 1)

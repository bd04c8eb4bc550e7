"""What all readers share: a row, its limits, the flags' hints and the remarks on odd rows."""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sftlib.errors import InputError

Note = Callable[[str], None]  # takes a line for the user about how a source was read

MAX_ROW_SIZE = 64_000_000  # characters; a million tokens take about 4 million
MAX_NESTING = 100  # levels of lists and objects; a tool's schema has about 10
MAX_EXPANSION = 200  # times its packed size; text packs about 4 times, and rows with one long system prompt up to 100
FREE_EXPANSION = 100_000_000  # bytes that any file may unpack to
MOST_REMARKS = 20  # different ones, for a source whose every row has a field of its own

TOO_LARGE = f"is longer than the limit of {MAX_ROW_SIZE:,} characters; split it"
TOO_DEEP = f"nests lists and objects deeper than the limit of {MAX_NESTING} levels; flatten it"

# A bool is also an int, so it comes first.
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}


@dataclass(slots=True)
class Row:
    """A row that could not be parsed has no fields, and a `problem` that an adapter raises as `BadRow`."""

    place: str  # for messages, such as "train.csv, line 7"
    fields: dict[str, Any]
    problem: str | None = None
    header: str = ""  # in a table, where its columns' names were read, such as "line 2"
    remarks: tuple[str, ...] = ()  # what the user should know of a row that is used all the same
    left_out: str | None = None  # why its file itself says not to use it, such as "it is hidden"


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A cell with no value, such as a spreadsheet's #REF!. It spoils its row only if its column is used."""

    reason: str


def check_expansion(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION, MAX_EXPANSION * packed):
        raise InputError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, which is the limit past {FREE_EXPANSION // 10**6} "
            "MB; if it is real data, give it unpacked, or a workbook as CSV"
        )


def split_place(place: str, origins: list[str], likely: int) -> tuple[int, str]:
    """Split a place into its origin's number and the rest. Rows are in order, so `likely` is tried first."""
    for number in itertools.chain(range(likely, len(origins)), range(likely)):
        if place.startswith(f"{origins[number]},") or place == origins[number]:
            return number, place.removeprefix(origins[number]).encode(errors="backslashreplace").decode()
    raise AssertionError(f"{place} is in none of {origins}")


def as_row(place: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, {}, f"the row is {kind_of(value)}, not an object with named fields")


def kind_of(value: Any) -> str:
    """Say what a value is, in the words of a message."""
    if value is None:
        return "null"
    for kind, words in _KINDS.items():
        if isinstance(value, kind):
            return words
    return f"of type {type(value).__name__}"


def too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(too_deep(item, levels - 1) for item in items if not isinstance(item, str | int))


class Hints(NamedTuple):
    """What the flags tell a reader about a file, where its content could be read in two ways."""

    columns: tuple[str, ...] = ()  # that the flags name, and so that the header should hold
    prose: bool = False  # a text file need not be a table
    encoding: str | None = None  # of a text file, if the user has named it
    has_old_rules: bool = False  # see `DataSettings`


NO_HINTS = Hints()


class Remarks:
    """Counts the remarks on rows, so that one which fits a million rows is still said once."""

    def __init__(self) -> None:
        self._counts = collections.Counter[str]()
        self._first: dict[str, str] = {}

    def add(self, remark: str, place: str) -> None:
        if remark not in self._counts and len(self._counts) >= MOST_REMARKS:
            remark = "further rows have remarks like those above"
        self._counts[remark] += 1
        self._first.setdefault(remark, place)

    def notes(self) -> list[str]:
        """Give a note for each remark, with its first place and its count."""
        notes = []
        for remark, count in self._counts.items():
            extent = "only this row" if count == 1 else f"the first of {count:,} rows"
            notes.append(f"{self._first[remark]}: {remark} ({extent})")
        return notes

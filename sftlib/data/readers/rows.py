"""What all readers share: how a source is to be read, a row, its limits, and the remarks on odd rows."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from sftlib.data.example import Example
from sftlib.errors import InputError

Fields = dict[str, Any]  # a row's values, as JSON has them
Line = tuple[int, str | None]  # its number, and its text unless that is over the size limit
Note = Callable[[str], None]  # takes a line for the user about how a source was read

MAX_ROW_SIZE = 64_000_000  # characters; a million tokens take about 4 million
MAX_NESTING = 100  # levels of lists and objects; a tool's schema has about 10
MAX_EXPANSION = 200  # times its packed size; text packs about 4 times, and rows with one long system prompt up to 100
FREE_EXPANSION = 100_000_000  # bytes that any file may unpack to
MOST_REMARKS = 20  # different ones, for a source whose every row has a field of its own
CHUNK = 2**20  # bytes

TOO_LARGE = f"is longer than the limit of {MAX_ROW_SIZE:,} characters; split it"
TOO_DEEP = f"nests lists and objects deeper than the limit of {MAX_NESTING} levels; flatten it"

# Columns of the known formats. A line with several of these is very likely a header.
_USUAL_NAMES = frozenset(
    {"id", "system", "context", "question", "answer", "answers", "instruction", "input", "output", "prompt"}
    | {"completion", "response", "query", "problem", "solution", "src", "dst", "tgt", "source", "target"}
    | {"user", "assistant", "text", "messages", "conversations", "input_ids", "labels", "loss_mask"}
)
# A bool is also an int, so it comes first.
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class SourceSpec:
    """How one source is to be read, resolved from the flags and its mapping. The names are those of `DataSettings`."""

    format: str = "auto"
    function: Callable[[Fields], Example] | None = field(default=None, compare=False)  # the user's own format
    prompt_column: str | None = None
    response_column: str | None = None
    prompt_template: str | None = None
    columns: tuple[str, ...] = ()  # all that those three name, and so that a table's header should hold
    ignore_field: tuple[str, ...] = ()
    encoding: str | None = None
    has_old_rules: bool = False

    @property
    def names_columns(self) -> bool:
        return any(flag is not None for flag in (self.prompt_column, self.response_column, self.prompt_template))


@dataclass(slots=True)
class Row:
    """A row that could not be parsed has no fields, and a `problem` that is raised as `BadRow`."""

    place: str  # for messages, such as "train.csv, line 7"
    fields: Fields
    problem: str | None = None
    header: str = ""  # in a table, where its columns' names were read, such as "line 2"
    remark: str = ""  # what the user should know of a row that is used all the same
    left_out: str | None = None  # why its file itself says not to use it, such as "it is hidden"
    across: Collection[str] = ()  # in a sheet, the texts that are merged across several of its cells
    is_prose: bool = False  # whether it is a paragraph or a line of a file that is one text


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A cell with no value, such as a spreadsheet's #REF!. It spoils its row only if its column is used."""

    reason: str
    text: str = ""  # that the cell shows


def as_row(place: str, value: object) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, {}, f"the row is {kind_of(value)}, not an object with named fields")


def kind_of(value: object) -> str:
    """Say what a value is, in the words of a message."""
    if value is None:
        return "null"
    for kind, words in _KINDS.items():
        if isinstance(value, kind):
            return words
    return f"of type {type(value).__name__}"


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Give one spelling for a name in any case and spacing: "Input IDs " and "input-ids" are both "input_ids"."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def count_names(texts: Iterable[str], names: Collection[str] = _USUAL_NAMES) -> int:
    """Count the `names` among these texts. A dotted name may start in a column that holds JSON."""
    found = {plain_name(text) for text in texts if len(text) < 1000}
    return sum(plain_name(name) in found or plain_name(name.partition(".")[0]) in found for name in names)


def known_names(texts: Collection[str], spec: SourceSpec) -> int:
    """Count the texts that are usual columns, or that the flags name."""
    return max(count_names(texts), count_names(texts, spec.columns))


def lines(file: IO[str]) -> Iterator[Line]:
    """Number the lines from the file's start. One over the size limit is never held whole."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 2), ""), 1):
        if len(line) <= MAX_ROW_SIZE + 1:
            yield number, line
            continue
        yield number, None
        while line and line[-1] not in "\r\n":
            line = file.readline(CHUNK)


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
        notes = []
        for remark, count in self._counts.items():
            extent = "only this row" if count == 1 else f"the first of {count:,} rows"
            notes.append(f"{self._first[remark]}: {remark} ({extent})")
        return notes

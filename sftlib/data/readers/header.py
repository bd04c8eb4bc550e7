"""Finding a table's header among the records at its top."""

import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from sftlib.data.readers.names import USUAL_NAMES, plain_name

TOP = 60  # records in which the header is looked for

_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}\b")


class Record(NamedTuple):
    number: int  # of its first line, or of its row in a sheet
    cells: list[Any]
    problem: str | None = None
    lines: int = 1
    hidden: bool = False


def filled(record: Record) -> list[str]:
    return [text for cell in record.cells if (text := str(cell).strip())]


def usual_names(record: Record) -> int:
    return len({plain_name(cell) for cell in filled(record) if len(cell) < 40} & USUAL_NAMES)


def wanted_names(record: Record, wanted: Sequence[str]) -> int:
    """How many of the flags' columns the record names. A dotted name may start in a column that holds JSON."""
    cells = {plain_name(cell) for cell in filled(record)} if wanted else set()
    return sum(plain_name(name) in cells or plain_name(name.partition(".")[0]) in cells for name in wanted)


def find_header(top: Sequence[Record], wanted: Sequence[str] = ()) -> int | None:
    """The header's index: the record that names most of the `wanted` columns, or else the one that looks the part."""
    guess = _guess(top)
    if guess is None or not wanted:
        return guess
    # Under a header with the usual names, a record that spells a wanted name is data.
    candidates = range(guess if usual_names(top[guess]) > 1 else len(top) - 1)
    return max([guess, *candidates], key=lambda index: wanted_names(top[index], wanted))


def _guess(top: Sequence[Record]) -> int | None:
    """The first record, below any title, that is about as full as those under it.

    Export details such as `Author,Finance` can be that full too. They give way to a later record with the usual
    column names, if that is fuller, is next or is set off by an empty row; a stray `input,output` in the data is not.
    """
    counts = [len(filled(record)) for record in top]
    used = [index for index, count in enumerate(counts) if count]
    if not used:
        return None
    typical = statistics.median_high(counts[index] for index in used)

    def fullness(index: int) -> int:
        """pandas leaves the name of its index column empty."""
        return counts[index] + (counts[index] > 1 and not str(top[index].cells[0]).strip())

    first = next((at for at in used if fullness(at) >= typical and not filled(top[at])[0].endswith(":")), used[0])
    named = next((index for index in used if usual_names(top[index]) > 1), None)
    if named is not None and named <= first:
        return named
    if named is not None and named != used[-1]:
        set_off = (named == first + 1 or not counts[named - 1]) and not usual_names(top[first])
        if set_off or fullness(named) > fullness(first):
            return named
    if usual_names(top[first]):
        return first
    # Rows with unquoted separators look fuller than the one-word header above them.
    if usual_names(top[used[0]]):
        return used[0]
    # So do rows with notes in a column that has no name.
    if first and counts[first - 1] > 1 and not _is_dated(top[first - 1]) and _is_data(top[first], top[first + 1 :]):
        return first - 1
    below = [index for index in used if index > first]
    if len(below) > 1 and _is_dated(top[first]) and not _is_dated(top[below[0]]):
        return below[0]
    return first


def _is_dated(record: Record) -> bool:
    return any(map(_DATE.match, filled(record)))


def _is_data(record: Record, below: Sequence[Record]) -> bool:
    """Whether a cell comes again in its column, as a column's name does not."""
    return any(
        cell == later and str(cell).strip()
        for other in below
        if other.cells != record.cells
        for cell, later in zip(record.cells, other.cells, strict=False)
    )


def named_width(header: Record) -> int:
    return max(index for index, cell in enumerate(header.cells, 1) if str(cell).strip())

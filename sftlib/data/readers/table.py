"""What delimited text and spreadsheets share: naming the cells below the header."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sftlib.data.readers.header import TOP, Record, filled, find_header, named_width
from sftlib.data.readers.names import plain_name
from sftlib.data.readers.row import Merged, Row
from sftlib.errors import InputError

_ERRORS = frozenset(
    {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
)
_FENCE = re.compile(r"(```+|~~~+)\w*")


def table_rows(
    name: str, unit: str, records: Iterator[Record], notes: list[str], wanted: Sequence[str], *, delimited: bool
) -> Iterator[Row]:
    """Rows of the table `name`. In delimited text, a record of another width than the header's is a bad row."""
    top = list(itertools.islice(itertools.dropwhile(lambda r: not filled(r) and not r.problem, records), TOP))
    at = find_header(top, wanted)
    if at is None:
        yield from (Row(f"{name}, {unit} {record.number}", {}, record.problem) for record in top if record.problem)
        return
    header = top[at]
    if titles := [record for record in top[:at] if filled(record) or record.problem]:
        count = f"{len(titles)} {unit}{'s' * (len(titles) > 1)}"
        first = " ".join(filled(titles[0]))[:40]
        notes.append(f"{name}: the header is {unit} {header.number}; passed over {count} above it ({first!r})")
    columns = _column_names(f"{name}, {unit} {header.number}", header)
    width, header_place = len(columns), f"{unit} {header.number}"
    # A spreadsheet exports a column with no name as an empty cell of the header, and makes every row that wide.
    padded = all(len(record.cells) >= len(header.cells) for record in top[at + 1 :] if len(filled(record)) > 1)
    widths = (width, len(header.cells)) if padded else (width,)
    for record in itertools.chain(top[at + 1 :], records):
        place, cells, problem = f"{name}, {unit} {record.number}", record.cells, record.problem
        if problem is None:
            if not (cells and str(cells[0]).strip()) and not filled(record):
                continue
            if cells == header.cells and width > 1:
                problem = "the row repeats the header; remove it"
            elif not delimited:
                cells = cells + [""] * (width - len(cells))
            elif len(cells) not in widths and (len(cells) < width or "".join(cells[width:]).strip()):
                problem = _wrong_width(record, width)
        if problem:
            yield Row(place, {}, problem)
        else:
            remarks = tuple(_remarks(record, columns, cells, delimited))
            yield Row(place, dict(zip(columns, cells, strict=False)), None, header_place, remarks)


def _remarks(record: Record, columns: list[str], cells: list[Any], delimited: bool) -> Iterator[str]:
    if record.hidden:
        yield "a hidden row was read like any other; delete it to leave it out"
    if len(cells) > len(columns) and any(str(cell).strip() for cell in cells[len(columns) :]):
        yield "a cell beyond the header's last name was not read; name its column to use it"
    if delimited and _ERRORS.isdisjoint(cells):
        return
    for column, cell in zip(columns, cells, strict=False):
        if isinstance(cell, Merged):
            yield f"the column {column} has a merged cell, whose text was read in its first cell only"
        elif cell in _ERRORS:
            yield f"the column {column} holds a spreadsheet error such as #N/A or #REF!, which was read as text"


def _column_names(place: str, header: Record) -> list[str]:
    cells = header.cells[: named_width(header)]
    names = [str(cell).strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    seen: set[str] = set()
    for name in names:
        if plain_name(name) in seen:
            raise InputError(f"{place}: the header has two columns named {name[:40]!r}; give each a name of its own")
        seen.add(plain_name(name))
    return names


def _wrong_width(record: Record, width: int) -> str:
    if len(record.cells) == 1 and _FENCE.fullmatch(record.cells[0].strip()):
        return f"the line is a Markdown code fence ({record.cells[0].strip()}); remove the fences around the table"
    span = f" runs to line {record.number + record.lines - 1} and" if record.lines > 1 else ""
    cells = f"{len(record.cells)} cell{'s' * (len(record.cells) > 1)}"
    return (
        f"the row{span} has {cells} where the header has {width}; "
        "put double quotes around a cell that holds the separator or a line break"
    )

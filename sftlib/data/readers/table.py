"""What delimited text and spreadsheets share: finding the header, and naming the cells below it."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sftlib.data.readers.names import USUAL_NAMES, plain_name
from sftlib.data.readers.row import Row
from sftlib.errors import InputError

TOP = 60  # records in which the header is looked for


class Record(NamedTuple):
    number: int  # of its first line, or of its row in a sheet
    cells: list[Any]
    problem: str | None = None
    lines: int = 1


def filled(record: Record) -> list[str]:
    return [text for cell in record.cells if (text := str(cell).strip())]


def usual_names(record: Record) -> int:
    return len({plain_name(cell) for cell in filled(record) if len(cell) < 40} & USUAL_NAMES)


def find_header(top: Sequence[Record]) -> int | None:
    """The header's index, below any title. It is the first record that is about as full as those under it.

    Export details such as `Author,Finance` can be that full too. They give way to a later record with the usual
    column names, if that is fuller or is set off by an empty row; a data row that reads `input,output` is neither.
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
        set_off = not counts[named - 1] and not usual_names(top[first])
        if set_off or fullness(named) > fullness(first):
            return named
    # Rows with unquoted separators look fuller than the one-word header above them.
    return used[0] if usual_names(top[used[0]]) and not usual_names(top[first]) else first


def table_rows(name: str, unit: str, records: Iterator[Record], notes: list[str], *, delimited: bool) -> Iterator[Row]:
    """Rows of the table `name`. In delimited text, a record of another width than the header's is a bad row."""
    top = list(itertools.islice(itertools.dropwhile(lambda r: not filled(r) and not r.problem, records), TOP))
    at = find_header(top)
    if at is None:
        yield from (Row(f"{name}, {unit} {record.number}", {}, record.problem) for record in top if record.problem)
        return
    header = top[at]
    if titles := [record for record in top[:at] if filled(record) or record.problem]:
        count = f"{len(titles)} {unit}{'s' * (len(titles) > 1)}"
        first = " ".join(filled(titles[0]))[:40]
        notes.append(f"{name}: the header is {unit} {header.number}; passed over {count} above it ({first!r})")
    columns = _column_names(f"{name}, {unit} {header.number}", header)
    width = len(columns)
    for record in itertools.chain(top[at + 1 :], records):
        place, cells, problem = f"{name}, {unit} {record.number}", record.cells, record.problem
        if problem is None:
            if not (cells and str(cells[0]).strip()) and not filled(record):
                continue
            if cells == header.cells and width > 1:
                problem = "the row repeats the header; remove it"
            elif not delimited:
                cells = cells + [""] * (width - len(cells))
            elif len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                problem = _wrong_width(record, width)
        yield Row(place, {}, problem) if problem else Row(place, dict(zip(columns, cells, strict=False)))


def named_width(header: Record) -> int:
    return max(index for index, cell in enumerate(header.cells, 1) if str(cell).strip())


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
    span = f" runs to line {record.number + record.lines - 1} and" if record.lines > 1 else ""
    cells = f"{len(record.cells)} cell{'s' * (len(record.cells) > 1)}"
    return (
        f"the row{span} has {cells} where the header has {width}; "
        "put double quotes around a cell that holds the separator or a line break"
    )

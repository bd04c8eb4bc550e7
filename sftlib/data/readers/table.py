"""What delimited text and spreadsheets share: finding the header, and naming the cells below it.

The header need not be the first record, since exports often put a title and details above it:

    Support tickets
    Exported by:,Ada
    question,answer      <- the header
    Who built it?,Ada
"""

import itertools
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sftlib.console import counted
from sftlib.data.readers.row import Hints, Note, Row, Unreadable
from sftlib.errors import InputError

TOP = 60  # records in which the header is looked for

# Columns of the known formats. A record with several of these is very likely the header.
USUAL_NAMES = frozenset(
    {"id", "system", "context", "question", "answer", "answers", "instruction", "input", "output", "prompt"}
    | {"completion", "response", "query", "problem", "solution", "src", "dst", "tgt", "source", "target"}
    | {"user", "assistant", "text", "messages", "conversations", "input_ids", "labels", "loss_mask"}
)
# A spreadsheet's errors as it exports them, in English and then in other European languages.
_ERRORS = frozenset(
    {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
    | {"#NV", "#BEZUG!", "#WERT!", "#ZAHL!", "#VALEUR!", "#NOM?", "#N/D", "#¡REF!", "#¡VALOR!", "#VALOR!", "#¿NOMBRE?"}
)
_ERROR_IN_TEXT = "is the spreadsheet error {}; correct the cell, or save the rows as JSON Lines if that text is meant"
_BEYOND = "a cell beyond the header's last name was not read; name its column to use it"
_DETAIL = re.compile(r".*:|\d{1,4}([-/.])\d{1,2}\1\d{2,4}\b.*")  # "Exported by:" or a date, which no column is called
_FENCE = re.compile(r"(```+|~~~+)\w*")
_GAPS = re.compile(r"[\s_-]+")


def plain_name(name: object) -> str:
    """Give one spelling for a name in any case and spacing: "Input IDs " and "input-ids" are both "input_ids"."""
    return _GAPS.sub("_", str(name).strip().casefold())


class Record(NamedTuple):
    """A table's cells before they have names: a title, the header or a row."""

    number: int  # of its first line, or of its row in a sheet
    cells: list[Any]
    problem: str | None = None
    text: str = ""  # as a delimited file has it
    lines: int = 1  # more where a quoted cell has line breaks
    shown: list[Any] | None = None  # in a sheet, the cells with a merge's text in each that it covers
    left_out: str | None = None


def filled(record: Record) -> list[str]:
    """Give the text of the cells that are not blank."""
    return [text for cell in record.cells if (text := str(cell).strip())]


def count_names(record: Record, names: Collection[str] = USUAL_NAMES) -> int:
    """Count the `names` that a record has. A dotted name may start in a column that holds JSON."""
    cells = {plain_name(cell) for cell in filled(record) if len(cell) < 1000}
    if names is USUAL_NAMES:
        return len(cells & USUAL_NAMES)
    return sum(plain_name(name) in cells or plain_name(name.partition(".")[0]) in cells for name in names)


def known_names(record: Record, wanted: Collection[str]) -> int:
    return max(count_names(record), count_names(record, wanted))


def has_width(record: Record, header: Record) -> bool:
    """Tell whether a line that is not blank has the header's cells, apart from empty ones at the end."""
    if len(record.cells) == len(header.cells):
        return any(map(str.strip, record.cells))
    return bool(filled(record)) and _width(record) <= _width(header) <= len(record.cells)


def find_header(records: Sequence[Record], wanted: Sequence[str] = ()) -> int | None:
    """Give the index of the first record with the `wanted` or the usual names, or else of the first full one."""
    counts = [len(filled(record)) for record in records]
    used = [index for index, count in enumerate(counts) if count][:TOP]
    if not used:
        return None
    typical = statistics.median_high(counts[index] for index in used)

    def is_full(index: int) -> bool:
        has_index = counts[index] > 1 and not str(records[index].cells[0]).strip()  # which pandas leaves unnamed
        return counts[index] + has_index >= typical and not any(map(_DETAIL.fullmatch, filled(records[index])))

    full = next(filter(is_full, used[:10]), used[0])
    usual = {index: count_names(records[index]) for index in used}

    def has_usual_names(index: int) -> bool:
        """Below the first full record they may be data, as input,output is in a list of opposites."""
        if index <= full:
            return usual[index] > 1
        is_set_off = not counts[index - 1] or (index == full + 1 and not usual[full]) or counts[index] > counts[full]
        return usual[index] > 1 and is_set_off and index != used[-1]

    header = next(filter(has_usual_names, used), None)
    candidates = [index for index in used[:-1] if header is None or index < header]
    if header is None:
        header = used[0] if usual[used[0]] and not usual[full] else full  # unquoted separators make a row look fuller
    return max([header, *candidates], key=lambda index: count_names(records[index], wanted))


def table_rows(name: str, unit: str, records: Iterator[Record], hints: Hints, note: Note) -> Iterator[Row]:
    """Give the rows of the table `name`, whose places are counted in `unit`: "line" or "row"."""
    top = list(itertools.islice(itertools.dropwhile(lambda r: not (r.problem or filled(r)), records), TOP))
    at = find_header(top, hints.columns)
    if at is None:
        yield from (Row(f"{name}, {unit} {record.number}", {}, record.problem) for record in top if record.problem)
        return
    header = top[at]
    header_place = f"{unit} {header.number}"
    if titles := [record for record in top[:at] if record.problem or filled(record)]:
        first = " ".join(filled(titles[0]))[:40]
        note(f"{name}: the header is {header_place}; passed over {counted(len(titles), unit)} above it ({first!r})")
    columns = _column_names(f"{name}, {header_place}", header)
    width = len(columns)
    # A spreadsheet exports a column with no name as an empty cell of the header, and makes every row that wide.
    padded = all(len(record.cells) >= len(header.cells) for record in top[at + 1 :] if len(filled(record)) > 1)
    widths = (width, len(header.cells)) if padded else (width,)
    for record in itertools.chain(top[at + 1 :], records):
        cells = record.cells
        problem = record.problem
        # The first cell alone shows most rows not to be blank.
        if not (problem or (cells and str(cells[0]).strip()) or filled(record)):
            continue
        if cells == header.cells and width > 1:
            problem = "the row repeats the header; remove it"
        elif record.shown is not None:  # a sheet omits the empty cells at a row's end
            cells = record.shown + [""] * (width - len(record.shown))
        elif not problem and len(cells) not in widths and (len(cells) < width or _width(record) > width):
            problem = _wrong_width(record, width)
        elif not _ERRORS.isdisjoint(cells) and not hints.has_old_rules:
            cells = [Unreadable(_ERROR_IN_TEXT.format(cell)) if cell in _ERRORS else cell for cell in cells]
        fields = {} if problem else dict(zip(columns, cells, strict=False))
        remarks = (_BEYOND,) if fields and len(record.cells) > width and _width(record) > width else ()
        yield Row(f"{name}, {unit} {record.number}", fields, problem, header_place, remarks, record.left_out)


def _width(record: Record) -> int:
    """Count the cells up to the last that is not blank."""
    return max(number for number, cell in enumerate(record.cells, 1) if str(cell).strip())


def _column_names(place: str, header: Record) -> list[str]:
    """Give the header's names. An empty one is called by its position, as in "column 1"."""
    names = [str(cell).strip() or f"column {number}" for number, cell in enumerate(header.cells[: _width(header)], 1)]
    seen: set[str] = set()
    for name in names:
        if plain_name(name) in seen:
            raise InputError(f"{place}: the header has two columns named {name[:40]!r}; give each a name of its own")
        seen.add(plain_name(name))
    return names


def _wrong_width(record: Record, width: int) -> str:
    if _FENCE.fullmatch(record.text.strip()):
        return f"the line is a Markdown code fence ({record.text.strip()}); remove the fences around the table"
    span = f" runs to line {record.number + record.lines - 1} and" if record.lines > 1 else ""
    return (
        f"the row{span} has {counted(len(record.cells), 'cell')} where the header has {width}; "
        "put double quotes around a cell that holds the separator or a line break"
    )

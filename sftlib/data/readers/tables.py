"""Tables: finding the header and naming the cells below it, and splitting CSV and TSV into those cells.

The header need not be the first record, since exports often put a title and details above it:

    Support tickets
    Exported by:,Ada
    question,answer      <- the header
    Who built it?,Ada
"""

import collections
import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from sftlib.console import counted
from sftlib.data.readers.rows import (
    MAX_ROW_SIZE,
    TOO_LARGE,
    Line,
    Note,
    Row,
    SourceSpec,
    Unreadable,
    count_names,
    known_names,
    lines,
    plain_name,
)
from sftlib.errors import InputError

TOP = 60  # records in which the header is looked for

_SEPARATORS = ("\t", ";", "|", ",")  # the comma loses a tie, as it is the commonest in text
_NO_SEPARATOR = "\uffff"  # for a table of one column; Unicode reserves it as no character
_SAMPLE_LINES = 400
# A spreadsheet's errors as it exports them, in English and then in other European languages.
_ERRORS = frozenset(
    {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
    | {"#NV", "#BEZUG!", "#WERT!", "#ZAHL!", "#VALEUR!", "#NOM?", "#N/D", "#¡REF!", "#¡VALOR!", "#VALOR!", "#¿NOMBRE?"}
)
_DETAIL = re.compile(r".*:|\d{1,4}([-/.])\d{1,2}\1\d{2,4}\b.*")  # "Exported by:" or a date, which no column is called
_ERROR_IN_TEXT = "is the spreadsheet error {}; correct the cell, or save the rows as JSON Lines if that text is meant"
_BEYOND = "a cell beyond the header's last name was not read; name its column to use it"
_OPEN_QUOTE = 'a cell opens with " and does not end with one; quote the whole cell, and write "" inside it'


class Record(NamedTuple):
    """A table's cells before they have names: a title, the header or a row."""

    number: int  # of its first line, or of its row in a sheet
    cells: list[Any]  # each a text or `Unreadable`
    problem: str | None = None
    text: str = ""  # as a delimited file has it
    lines: int = 1  # more where a quoted cell has line breaks
    shown: list[Any] | None = None  # in a sheet, the cells with a merge's text in each that it covers
    left_out: str | None = None  # this and the next are as in `Row`
    across: tuple[str, ...] = ()

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := str(cell).strip())]

    @property
    def width(self) -> int:
        """Count the cells up to the last that is not blank."""
        return max((number for number, cell in enumerate(self.cells, 1) if str(cell).strip()), default=0)

    @property
    def is_blank(self) -> bool:
        return not self.problem and not any(map(str.strip, map(str, self.cells)))


class Dialect(NamedTuple):
    separator: str
    quoted: bool = True  # whether double quotes round a cell are markup, and not part of its text
    padded: bool = False  # a space follows each separator
    skipped_lines: int = 0  # 1 where the first line only declares the separator


def find_header(records: Sequence[Record], wanted: Sequence[str] = ()) -> int | None:
    """Give the index of the first record with the `wanted` or the usual names, or else of the first full one."""
    cells = [record.filled for record in records]
    used = [index for index, filled in enumerate(cells) if filled][:TOP]
    if not used:
        return None
    typical = statistics.median_high(len(cells[index]) for index in used)

    def is_full(index: int) -> bool:
        has_index = len(cells[index]) > 1 and not str(records[index].cells[0]).strip()  # which pandas leaves unnamed
        return len(cells[index]) + has_index >= typical and not any(map(_DETAIL.fullmatch, cells[index]))

    full = next(filter(is_full, used[:10]), used[0])
    usual = {index: count_names(cells[index]) for index in used}

    def may_be_header(index: int) -> bool:
        """Below the first full record usual names may be data, as input,output is in a list of opposites."""
        follows_title = not cells[index - 1] or (index == full + 1 and not usual[full])
        is_set_off = follows_title or len(cells[index]) > len(cells[full])
        return usual[index] > 1 and (index <= full or (is_set_off and index != used[-1]))

    header = next(filter(may_be_header, used), None)
    candidates = [index for index in used[:-1] if header is None or index < header]
    if header is None:
        header = used[0] if usual[used[0]] and not usual[full] else full  # unquoted separators make a row look fuller
    return max([header, *candidates], key=lambda index: count_names(cells[index], wanted))


def table_rows(name: str, unit: str, records: Iterator[Record], spec: SourceSpec, note: Note) -> Iterator[Row]:
    """Give the rows of the table `name`, whose places are counted in `unit`: "line" or "row"."""
    top = list(itertools.islice(itertools.dropwhile(lambda record: record.is_blank, records), TOP))
    at = find_header(top, spec.columns)
    if at is None:
        yield from (Row(f"{name}, {unit} {record.number}", {}, record.problem) for record in top if record.problem)
        return
    header, below = top[at], top[at + 1 :]
    header_place = f"{unit} {header.number}"
    if titles := [record for record in top[:at] if not record.is_blank]:
        first = " ".join(titles[0].filled)[:40]
        note(f"{name}: the header is {header_place}; passed over {counted(len(titles), unit)} above it ({first!r})")
    columns = _column_names(f"{name}, {header_place}", header)
    width = len(columns)
    # A spreadsheet exports a column with no name as an empty cell of the header, and makes every row that wide.
    is_padded = all(len(record.cells) >= len(header.cells) for record in below if len(record.filled) > 1)
    widths = (width, len(header.cells)) if is_padded else (width,)
    for record in itertools.chain(below, records):
        if record.is_blank:
            continue
        cells, problem = record.cells, record.problem
        is_wider = len(cells) > width and record.width > width
        if cells == header.cells and width > 1:
            problem = "the row repeats the header; remove it"
        elif record.shown is not None:  # a sheet omits the empty cells at a row's end
            cells = record.shown + [""] * (width - len(record.shown))
        elif not problem and len(cells) not in widths and (len(cells) < width or is_wider):
            problem = _wrong_width(record, width)
        elif not _ERRORS.isdisjoint(cells) and not spec.has_old_rules:
            cells = [Unreadable(_ERROR_IN_TEXT.format(cell), cell) if cell in _ERRORS else cell for cell in cells]
        fields = {} if problem else dict(zip(columns, cells, strict=False))
        remark = _BEYOND if fields and is_wider else ""
        place = f"{name}, {unit} {record.number}"
        yield Row(place, fields, problem, header_place, remark, record.left_out, record.across)


def _column_names(place: str, header: Record) -> list[str]:
    """Give the header's names. An empty one is called by its position, as in "column 1"."""
    names = [str(cell).strip() or f"column {number}" for number, cell in enumerate(header.cells[: header.width], 1)]
    for name, count in collections.Counter(map(plain_name, names)).items():
        if count > 1:
            raise InputError(f"{place}: the header has two columns named {name[:40]!r}; give each a name of its own")
    return names


def _wrong_width(record: Record, width: int) -> str:
    if re.fullmatch(r"(```+|~~~+)\w*", record.text.strip()):
        return f"the line is a Markdown code fence ({record.text.strip()}); remove the fences around the table"
    span = f" runs to line {record.number + record.lines - 1} and" if record.lines > 1 else ""
    return (
        f"the row{span} has {counted(len(record.cells), 'cell')} where the header has {width}; "
        "put double quotes around a cell that holds the separator or a line break"
    )


def read_delimited(dialect: Dialect, path: Path, file: IO[str], spec: SourceSpec, note: Note) -> Iterator[Row]:
    records = _parse(itertools.islice(lines(file), dialect.skipped_lines, None), dialect)
    return table_rows(str(path), "line", records, spec, note)


def read_top(file: IO[str], spec: SourceSpec) -> tuple[Dialect, list[Record]]:
    """Give the dialect of a file's first lines, and their records from the header on.

    The separator is the one that splits a line into the most known names, or else the most lines into as many cells.
    """
    sample: list[Line] = []
    size = 0
    for number, line in itertools.islice(lines(file), _SAMPLE_LINES):
        sample.append((number, line))
        size += len(line or "")
        if size > 2**20 and number > 2:
            break
    declared = re.fullmatch(r'(?i)"?sep=(.)"?\s*', sample[0][1] or "") if sample else None  # as Excel reads it
    skipped = 1 if declared else 0
    tables, fits = {}, {}
    for separator in declared.groups() if declared else _SEPARATORS:
        records = list(_parse(sample[skipped:], Dialect(separator)))
        at = find_header(records, spec.columns)
        if at is not None:
            width = len(records[at].cells)
            as_wide = sum(len(record.cells) == width for record in records[at:])
            tables[separator] = records[at:]
            fits[separator] = known_names(records[at].filled, spec), width > 1, as_wide
    if not tables:
        return Dialect(","), []
    separator = max(fits, key=fits.__getitem__)
    if len(tables[separator][0].cells) == 1:
        return Dialect(_NO_SEPARATOR, skipped_lines=skipped), tables[separator][:1]
    padded = {name[0] for name in tables[separator][0].cells[1:] if name} == {" "}
    return Dialect(separator, padded=padded, skipped_lines=skipped), tables[separator]


def _parse(numbered: Iterable[Line], dialect: Dialect) -> Iterator[Record]:
    """Split lines into records. After a quote that is never closed, reading goes on from the next line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    source = iter(numbered)
    again = collections.deque[Line]()  # lines that a broken record took, to be read afresh
    more: list[Line] = []  # the lines that the current record has taken after its first
    line_end = "\n"

    def take() -> Line | None:
        return again.popleft() if again else next(source, None)

    def feed(first: str) -> Iterator[str]:
        yield first
        for item in iter(take, None):
            more.append(item)
            if item[1] is None:
                return
            yield item[1]

    for number, line in iter(take, None):
        if line is None:
            yield Record(number, [], f"the row {TOO_LARGE}")
            continue
        more.clear()
        if not dialect.quoted or '"' not in line:
            cells = line.rstrip("\r\n").split(dialect.separator)
            if dialect.padded:
                cells[1:] = [cell.lstrip(" ") for cell in cells[1:]]
        else:
            reader = csv.reader(feed(line), delimiter=dialect.separator, skipinitialspace=dialect.padded, strict=True)
            try:
                cells = next(reader)
            except csv.Error:
                again.extendleft(reversed(more))
                yield Record(number, [], _OPEN_QUOTE)
                continue
        if more:
            line += "".join(text or "" for _, text in more)
        if line[-1] == "\r" or line[-2:] == "\r\n":
            line_end = line[len(line.rstrip("\r\n")) :]
        if more:  # where rows end in CRLF or CR, so do the line breaks in cells; other carriage returns are text
            cells = [cell.replace(line_end, "\n") for cell in cells]
        yield Record(number, cells, None, line, len(more) + 1)


def quotes_are_markup(path: Path, file: IO[str], dialect: Dialect, header: Record, note: Note) -> bool:
    """Tell whether a TSV was written as a CSV is, or by joining cells with tabs, which leaves their quotes as text.

    The reading that breaks fewer rows of the whole file wins. Where neither breaks more, the quotes themselves tell.
    """

    def body() -> Iterator[Line]:
        return itertools.islice(lines(file), header.number - 1, None)

    opening = re.compile(f'(?:^|{re.escape(dialect.separator)}) ?"')
    first = next((number for number, line in body() if line and '"' in line and opening.search(line)), None)
    if first is None:
        return False
    plain = _tally(_parse(body(), dialect._replace(quoted=False)), header)
    quoted = _tally(_parse(body(), dialect), header)
    if plain["broken"] != quoted["broken"]:
        return quoted["broken"] < plain["broken"]
    # A CSV writer wraps every cell that holds a quote, and doubles that quote.
    if quoted["bare"] > quoted["doubled"]:
        return False
    # A quoted cell of tab-indented code also reads as several rows, but as rows that start with an empty cell.
    if quoted["doubled"] or first == header.number or plain["indented"] > quoted["indented"]:
        return True
    # Only cells such as "Yes, please" are left. Excel quotes exactly those that hold a comma.
    markup = not quoted["unlike Excel"]
    reading = "removed, as in a CSV" if markup else "kept as text"
    note(f"{path}, line {first}: quotes around a cell may be text or markup, and were {reading}")
    return markup


def _tally(records: Iterable[Record], header: Record) -> collections.Counter[str]:
    """Count the evidence in one reading of a file. `say "hi"` is a bare cell, and `"say ""hi"" now"` a doubled one."""
    tally = collections.Counter[str]()
    for record in records:
        if record.is_blank:
            continue
        if len(record.cells) != len(header.cells) and not record.width <= header.width <= len(record.cells):
            tally["broken"] += 1
            continue
        tally["indented"] += not record.cells[0]
        tally["unlike Excel"] += record.lines > 1
        for cell in record.cells:
            wrapped = '"' in record.text and '"{}"'.format(cell.replace('"', '""')) in record.text
            tally["unlike Excel"] += wrapped != ("," in cell)
            if '"' in cell:
                tally["doubled" if wrapped else "bare"] += 1
    return tally

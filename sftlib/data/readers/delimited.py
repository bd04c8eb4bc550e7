"""CSV and TSV. The separator, and whether quotes are markup or text, are read from the content."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from sftlib.data.readers.row import MAX_ROW_SIZE, TOO_LARGE, Hints, Note, Row
from sftlib.data.readers.table import Record, filled, find_header, has_width, known_names, table_rows
from sftlib.data.readers.text import Line, lines

SEPARATORS = (",", "\t", ";", "|")

_SAMPLE_LINES = 400
_SNIFFED = 2**14  # characters; clevercsv is slow on more
_NO_SEPARATOR = "\uffff"  # for a table of one column; Unicode reserves it as no character
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # as Excel reads it
_OPEN_QUOTE = 'a cell opens with " and does not end with one; quote the whole cell, and write "" inside it'


class Dialect(NamedTuple):
    separator: str
    quoted: bool = True  # whether double quotes round a cell are markup, and not part of its text
    padded: bool = False  # a space follows each separator
    skipped_lines: int = 0  # 1 where the first line only declares the separator


def read_delimited(dialect: Dialect, path: Path, file: IO[str], hints: Hints, note: Note) -> Iterator[Row]:
    records = _parse(itertools.islice(lines(file), dialect.skipped_lines, None), dialect)
    return table_rows(str(path), "line", records, hints, note)


def detect_dialect(path: Path, file: IO[str], hints: Hints, note: Note) -> Dialect:
    dialect, header, _ = read_top(file, hints)
    # Files with tabs or bars are often made by joining the cells, with no quoting.
    if header and dialect.separator in "\t|":
        return dialect._replace(quoted=_quotes_are_markup(path, file, dialect, header, note))
    return dialect


def read_top(file: IO[str], hints: Hints) -> tuple[Dialect, Record | None, list[Record]]:
    """Give the dialect of a file's first lines, the header and the records below it.

    The separator is the one that splits a line into the names of columns. Where several might, clevercsv chooses.
    """
    sample: list[Line] = []
    size = 0
    for number, line in itertools.islice(lines(file), _SAMPLE_LINES):
        sample.append((number, line))
        size += len(line or "")
        if size > 2**20 and number > 2:
            break
    declared = _SEPARATOR_LINE.fullmatch(sample[0][1] or "") if sample else None
    if declared:
        del sample[0]
    tables = {}
    for separator in declared.groups() if declared else SEPARATORS:
        records = list(_parse(sample, Dialect(separator)))
        at = find_header(records, hints.columns)
        if at is not None:
            tables[separator] = records[at:]
    if not tables:
        return Dialect(","), None, []
    fit = {key: _fit(table, hints) for key, table in tables.items()}
    likely = [separator for separator in fit if fit[separator] == max(fit.values())]
    separator = likely[0]
    if len(tables[separator][0].cells) == 1:
        return Dialect(_NO_SEPARATOR, skipped_lines=int(bool(declared))), tables[separator][0], []
    if len(likely) > 1:
        import clevercsv

        sniffed = clevercsv.Sniffer().sniff("".join(line or "" for _, line in sample)[:_SNIFFED], likely)
        if sniffed and sniffed.delimiter and sniffed.delimiter in likely:
            separator = sniffed.delimiter
    header, *below = tables[separator]
    later_names = [cell for cell in header.cells[1:] if cell]
    padded = bool(later_names) and all(name[0] == " " for name in later_names)
    return Dialect(separator, padded=padded, skipped_lines=int(bool(declared))), header, below


def _fit(table: list[Record], hints: Hints) -> tuple[int, bool, int]:
    """Rank a reading by its header's known names, by having several columns, and by the rows that are as wide."""
    width = len(table[0].cells)
    return known_names(table[0], hints.columns), width > 1, sum(len(record.cells) == width for record in table)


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


def _quotes_are_markup(path: Path, file: IO[str], dialect: Dialect, header: Record, note: Note) -> bool:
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
        if not has_width(record, header):
            tally["broken"] += bool(record.problem or filled(record))
            continue
        tally["indented"] += not record.cells[0]
        tally["unlike Excel"] += record.lines > 1
        for cell in record.cells:
            wrapped = '"' in record.text and '"{}"'.format(cell.replace('"', '""')) in record.text
            tally["unlike Excel"] += wrapped != ("," in cell)
            if '"' in cell:
                tally["doubled" if wrapped else "bare"] += 1
    return tally

"""Excel workbooks, a row at a time. A cell is read as the text that it shows.

A workbook stores 007 as the number 7 with the style 000, and a formula apart from its last result. The model should
learn what the author saw, so the common number styles are applied and a formula is read as its saved result. Where a
cell is spelt otherwise than it is shown, a note says so.
"""

import collections
import datetime
import decimal
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet.cell_range import CellRange

from sftlib.data.readers.rows import CHUNK, Note, Row, SourceSpec, Unreadable, check_expansion, count_names
from sftlib.data.readers.tables import TOP, Record, find_header, table_rows
from sftlib.errors import InputError, did_you_mean

MAX_MERGED_CELLS = 500_000  # one short line of a sheet can merge billions

# The number styles that are reproduced: 000, 0.00, #,##0, 0.0% and $#,##0.00
_DIGITS = re.compile(r'(?:"?(?P<sign>[$€£¥])"?)?(?P<groups>#,##)?(?P<whole>0+)(?:\.(?P<places>0+))?(?P<percent>%)?')
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # openpyxl leaves these as the file spells them
_UNSAVED = Unreadable("is a formula with no saved result; open the workbook in a spreadsheet and save it")


def read_workbook(path: Path, asked: str | None, spec: SourceSpec, note: Note) -> Iterator[Row]:
    restyled = collections.Counter[str]()  # cells that are not read as they are shown, by the note to give
    try:
        with zipfile.ZipFile(path) as archive:  # which never reads more of a member than its stated size
            check_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        sheets = _sheets(path, data_only=True)
        title = _choose_sheet(path, sheets, asked, note)
        name = f"{path}, sheet {title}" if len(sheets) > 1 else str(path)
        hidden, merges, has_formulas = _scan(sheets[title])
        if sum(merge.size["rows"] * merge.size["columns"] for merge in merges) > MAX_MERGED_CELLS:
            raise InputError(f"{path} merges more cells than the limit of {MAX_MERGED_CELLS:,}; unmerge them")
        # openpyxl gives either formulas or their saved results, and only the two together show that none was saved.
        formulas = _sheets(path, data_only=False)[title] if has_formulas else None
        records = _records(sheets[title], formulas, restyled)
        if not spec.has_old_rules:
            records = _as_seen(records, hidden, merges)
        yield from table_rows(name, "row", records, spec, note)
    except InputError:  # which is a ValueError too
        raise
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, SyntaxError) as error:  # XML's are SyntaxErrors
        raise InputError(f"{path} is not a whole xlsx workbook ({error}); unpack it, or save it again") from None
    for style, count in restyled.items():
        note(f"{name}: {style} (cells: {count:,}); to keep another spelling, store the cells as text")


def _sheets(path: Path, data_only: bool) -> dict[str, ReadOnlyWorksheet]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about styles and extensions, which are not read
        packed = io.BytesIO(path.read_bytes())  # given a name, openpyxl would judge the extension
        book = openpyxl.load_workbook(packed, read_only=True, data_only=data_only, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # which some programs state wrongly
    return {sheet.title: sheet for sheet in book.worksheets}


def _scan(sheet: ReadOnlyWorksheet) -> tuple[set[int], list[CellRange], bool]:
    """Give the hidden rows, the merges, and whether there are formulas. openpyxl's streaming gives none of these."""
    hidden, merges, has_formulas = set[int](), [], False
    rest = b""
    with sheet._get_source() as xml:
        while chunk := xml.read(CHUNK):
            tags, _, rest = (rest + chunk).rpartition(b">")
            for row in re.findall(rb'<(?:\w+:)?row\s[^>]*hidden="(?:1|true)"[^>]*', tags):
                hidden.update(map(int, re.findall(rb'\sr="(\d+)', row)))
            merges += [CellRange(ref.decode()) for ref in re.findall(rb'<(?:\w+:)?mergeCell ref="(.*?)"', tags)]
            has_formulas = has_formulas or bool(re.search(rb"<(\w+:)?f\b", tags))
    return hidden, merges, has_formulas


def _choose_sheet(path: Path, sheets: dict[str, ReadOnlyWorksheet], asked: str | None, note: Note) -> str:
    """Give the sheet that was asked for, or else the one most like data. A tie is left to the user."""
    if asked is not None:
        if asked not in sheets:
            raise InputError(f"{path} has no sheet {asked}; {did_you_mean(asked, sheets)}")
        return asked
    ranks = {title: _likeness_to_data(sheet) for title, sheet in sheets.items()}
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1 and ranks[best[0]]:
        raise InputError(f"{path} has tables on the sheets {', '.join(best)}; name one, as in '{path}:{best[0]}'")
    if others := [title for title, rank in ranks.items() if rank and title != best[0]]:
        note(f"{path}: read the sheet {best[0]} and not {', '.join(others)}; '{path}:{others[0]}' names another")
    return best[0]


def _likeness_to_data(sheet: ReadOnlyWorksheet) -> int:
    """Give 0 for an empty sheet, 1 for notes or a hidden one, 2 for a table and 3 for one with the usual columns."""
    filled = (record for record in _records(sheet, None, collections.Counter()) if not record.is_blank)
    top = list(itertools.islice(filled, TOP))
    at = find_header(top)
    if at is None:
        return 0
    if sheet.sheet_state != "visible" or at + 1 == len(top):
        return 1
    if count_names(top[at].filled):
        return 3
    return 2 if len(top[at].filled) > 1 else 1


def _records(
    sheet: ReadOnlyWorksheet, formulas: ReadOnlyWorksheet | None, restyled: collections.Counter[str]
) -> Iterator[Record]:
    rows = itertools.zip_longest(sheet.rows, formulas.rows if formulas else (), fillvalue=())
    previous = ()
    for number, (row, as_written) in enumerate(rows, 1):
        if not row and not previous:  # one empty row sets a title off from the header as well as many do
            continue
        previous = row
        cells = ["" if cell.value is None else _shown(cell, restyled) for cell in row]
        for index, cell in enumerate(as_written):
            if cell.data_type == "f" and row[index].value is None and row[index].data_type == "n":
                cells[index] = _UNSAVED
        while cells and not cells[-1]:
            cells.pop()
        yield Record(number, cells, shown=cells)


def _as_seen(records: Iterator[Record], hidden: set[int], merges: list[CellRange]) -> Iterator[Record]:
    """Put a merge's text in every cell that it covers, and mark the rows that are hidden or are only a heading."""
    covering = collections.defaultdict(list)  # by row
    for merge in merges:
        for number in range(merge.min_row, merge.max_row + 1):
            covering[number].append(merge)
    texts = {}  # by the merge's cells, as in "B3:B4"
    for record in records:
        cells, shown, across = list(record.cells), list(record.cells), []
        for merge in covering.get(record.number, ()):
            shown += [""] * (merge.max_col - len(shown))
            if merge.min_row == record.number:
                texts[merge.coord] = shown[merge.min_col - 1]
                across += [str(texts[merge.coord]).strip()] if merge.size["columns"] > 1 else []
            # A file may keep the values that a merge has covered, which nobody sees.
            for index in range(merge.min_col - (merge.min_row != record.number), min(merge.max_col, len(cells))):
                cells[index] = ""
            shown[merge.min_col - 1 : merge.max_col] = [texts.get(merge.coord, "")] * merge.size["columns"]
        record = record._replace(cells=cells, shown=shown, across=tuple(across))
        if record.number in hidden:
            record = record._replace(left_out="it is hidden")
        elif len(across) == 1 and record.filled == across:
            record = record._replace(left_out="it is a heading across merged cells")
        yield record


def _shown(cell: ReadOnlyCell, restyled: collections.Counter[str]) -> str | Unreadable:
    """Give a cell's text. One whose spelling differs from the spreadsheet's is counted in `restyled`."""
    value = cell.value
    if cell.data_type == "e":
        return Unreadable(f"is the spreadsheet error {value}; correct the cell", str(value))
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match.group(1), 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format, restyled)
    restyled["dates and times were written as in 2024-12-31 23:59:00"] += 1
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())  # a date alone comes back as its midnight
    return str(value)


def _number(value: float, style: str, restyled: collections.Counter[str]) -> str:
    """Apply a style: 7 in the style 000 is "007", 1.1 in 0.00 is "1.10", and 0.25 in 0% is "25%"."""
    number = decimal.Decimal(str(value) if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    digits = _DIGITS.fullmatch(style)
    if digits is None:
        if style not in ("General", "@"):
            restyled[f"numbers in the style {style} were written without it"] += 1
        return f"{number:f}"
    parts = digits.groupdict("")
    places = len(parts["places"])
    width = len(parts["whole"]) + (places + 1 if places else 0)  # with the point
    grouping = "," if parts["groups"] else ""
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        size = abs(number) * (100 if parts["percent"] else 1)
        text = f"{parts['sign']}{size:0{width}{grouping}.{places}f}{parts['percent']}"
    return f"-{text}" if number < 0 else text

"""Excel workbooks. A cell is read as the text that it shows.

A workbook stores 007 as the number 7 with the style 000, and a formula apart from its last result. The model should
learn what the author saw, so the common number styles are applied and a formula is read as its saved result. Where a
cell is spelt otherwise than it is shown, a note says so.
"""

import collections
import datetime
import decimal
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sftlib.data.readers.row import Hints, Note, Row, Unreadable, check_expansion
from sftlib.data.readers.table import TOP, Record, count_names, filled, find_header, table_rows
from sftlib.errors import InputError, did_you_mean

# The number styles that are reproduced: 000, 0.00, #,##0, 0.0% and $#,##0.00
_DIGITS = re.compile(r'(?:"?(?P<sign>[$€£¥])"?)?(?P<groups>#,##)?(?P<whole>0+)(?:\.(?P<places>0+))?(?P<percent>%)?')
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # openpyxl leaves these as the file spells them
_UNSAVED = Unreadable("is a formula with no saved result; open the workbook in a spreadsheet and save it")

MAX_MERGED_CELLS = 500_000  # openpyxl makes an object of each, and one short line of a sheet can merge billions


def read_spreadsheet(path: Path, asked: str | None, hints: Hints, note: Note) -> Iterator[Row]:
    book = _load(path, data_only=False)
    sheet = book[_choose_sheet(path, book, asked, note)]
    name = f"{path}, sheet {sheet.title}" if len(book.sheetnames) > 1 else str(path)
    # openpyxl gives either formulas or their saved results, and only the two together show that none was saved.
    formulas = {(cell.row, cell.column) for _, row in _rows(sheet) for cell in row if cell.data_type == "f"}
    if formulas:
        sheet = _load(path, data_only=True)[sheet.title]
    restyled = collections.Counter[str]()  # cells that are not read as they are shown, by the note to give
    records = _records(sheet, formulas, restyled)
    yield from table_rows(name, "row", records if hints.has_old_rules else _as_seen(sheet, records), hints, note)
    for style, count in restyled.items():
        note(f"{name}: {style} (cells: {count:,}); to keep another spelling, store the cells as text")


def _load(path: Path, data_only: bool) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:  # which never reads more of a member than its stated size
            check_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
            _check_merges(path, archive)
        with path.open("rb") as file, warnings.catch_warnings():  # given a name, openpyxl would judge the extension
            warnings.simplefilter("ignore", UserWarning)  # about styles and extensions, which are not read
            return openpyxl.load_workbook(file, data_only=data_only, keep_links=False)
    except InputError:  # which is a ValueError too
        raise
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, SyntaxError) as error:  # XML's are SyntaxErrors
        raise InputError(f"{path} is not a whole xlsx workbook ({error}); unpack it, or save it again") from None


def _check_merges(path: Path, archive: zipfile.ZipFile) -> None:
    from openpyxl.worksheet.cell_range import CellRange

    sheets = (archive.read(name) for name in archive.namelist() if "worksheets/" in name)
    merges = (CellRange(ref.decode()) for xml in sheets for ref in re.findall(rb'mergeCell ref="(.*?)"', xml))
    if sum(merge.size["rows"] * merge.size["columns"] for merge in merges) > MAX_MERGED_CELLS:
        raise InputError(f"{path} merges more cells than the limit of {MAX_MERGED_CELLS:,}; unmerge them")


def _choose_sheet(path: Path, book: Any, asked: str | None, note: Note) -> str:
    """Give the sheet that was asked for, or else the one most like data. A tie is left to the user."""
    titles = [sheet.title for sheet in book.worksheets]
    if asked is not None:
        if asked not in titles:
            raise InputError(f"{path} has no sheet {asked}; {did_you_mean(asked, titles)}")
        return asked
    ranks = {sheet.title: _likeness_to_data(sheet) for sheet in book.worksheets}
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1 and ranks[best[0]]:
        raise InputError(f"{path} has tables on the sheets {', '.join(best)}; name one, as in '{path}:{best[0]}'")
    if others := [title for title, rank in ranks.items() if rank and title != best[0]]:
        note(f"{path}: read the sheet {best[0]} and not {', '.join(others)}; '{path}:{others[0]}' names another")
    return best[0]


def _likeness_to_data(sheet: Any) -> int:
    """Give 0 for an empty sheet, 1 for notes or a hidden one, 2 for a table and 3 for one with the usual columns."""
    top = list(itertools.islice(filter(filled, _records(sheet, set(), collections.Counter())), TOP))
    at = find_header(top)
    if at is None:
        return 0
    if sheet.sheet_state != "visible" or at + 1 == len(top):
        return 1
    if count_names(top[at]):
        return 3
    if len(filled(top[at])) > 1:
        return 2
    return 1


def _rows(sheet: Any) -> Iterator[tuple[int, Iterator[Any]]]:
    """Give the cells that the file has, by row. `iter_rows` would create all others up to the last styled one."""
    return itertools.groupby((sheet._cells[place] for place in sorted(sheet._cells)), lambda cell: cell.row)


def _records(sheet: Any, formulas: set[tuple[int, int]], restyled: collections.Counter[str]) -> Iterator[Record]:
    previous = 0
    for number, row in _rows(sheet):
        if number > previous + 1:  # an empty row sets a title off from the header
            yield Record(number - 1, [], shown=[])
        previous = number
        texts: dict[int, str | Unreadable] = {}
        for cell in row:
            if cell.value is not None:
                texts[cell.column] = _shown(cell, restyled)
            elif cell.data_type == "n" and (number, cell.column) in formulas:
                texts[cell.column] = _UNSAVED
        cells = [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]
        yield Record(number, cells, shown=cells)


def _as_seen(sheet: Any, records: Iterator[Record]) -> Iterator[Record]:
    """Put a merge's text in every cell that it covers, and mark the rows that are hidden or are only a heading."""
    merges = collections.defaultdict(list)  # by row
    for merge in sheet.merged_cells.ranges:
        for number in range(merge.min_row, merge.max_row + 1):
            merges[number].append(merge)
    for record in records:
        shown = list(record.cells)
        left_out = None
        for merge in merges.get(record.number, ()):
            text = _shown(sheet.cell(merge.min_row, merge.min_col), collections.Counter())
            shown += [""] * (merge.max_col - len(shown))
            shown[merge.min_col - 1 : merge.max_col] = [text] * merge.size["columns"]
            if merge.min_row == record.number and merge.size["columns"] > 1 and filled(record) == [str(text).strip()]:
                left_out = "it is a heading across merged cells"
        if sheet.row_dimensions[record.number].hidden:
            left_out = "it is hidden"
        yield record._replace(shown=shown, left_out=left_out)


def _shown(cell: Any, restyled: collections.Counter[str]) -> str | Unreadable:
    """Give a cell's text. One whose spelling differs from the spreadsheet's is counted in `restyled`."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"is the spreadsheet error {value}; correct the cell")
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
    spelling = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits
    number = decimal.Decimal(spelling)
    digits = _DIGITS.fullmatch(style)
    if digits is None:
        if style not in ("General", "@"):
            restyled[f"numbers in the style {style} were written without it"] += 1
        return f"{number:f}"
    parts = digits.groupdict("")
    places = len(parts["places"])
    width = len(parts["whole"])
    if places:
        width += 1 + places  # the point and the decimals
    grouping = "," if parts["groups"] else ""
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        size = abs(number)
        if parts["percent"]:
            size *= 100
        text = f"{parts['sign']}{size:0{width}{grouping}.{places}f}{parts['percent']}"
    if number < 0:
        return f"-{text}"
    return text

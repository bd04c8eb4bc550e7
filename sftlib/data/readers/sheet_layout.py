"""A sheet's hidden rows and merged cells, which openpyxl does not give while it streams."""

from typing import Any, NamedTuple
from xml.parsers import expat

from sftlib.data.readers.row import Merged

MAX_MERGED_WIDTH = 256  # columns; a title may be merged across all 16,384


class _Range(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int
    name: str


class SheetLayout:
    def __init__(self, sheet: Any) -> None:
        self.hidden: set[int] = set()
        self._ahead: list[_Range] = []
        self._open: list[_Range] = []
        self._row = 0
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._element
        with sheet._get_source() as xml:
            try:
                parser.ParseFile(xml)
            except expat.ExpatError as error:
                raise ValueError(error) from None
        self._ahead.sort(reverse=True)

    def _element(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "row":
            self._row = int(float(attributes.get("r", self._row + 1)))
            if attributes.get("hidden") in ("1", "true"):
                self.hidden.add(self._row)
        elif tag == "mergeCell":
            from openpyxl.utils import range_boundaries

            left, top, right, bottom = range_boundaries(attributes["ref"])
            if left and top and right and bottom:
                self._ahead.append(_Range(top, bottom, left, min(right, MAX_MERGED_WIDTH), attributes["ref"]))

    def with_merges(self, number: int, cells: list[Any]) -> list[Any]:
        """Row `number`, with each empty cell that a merge covers marked. Rows must be asked for in order."""
        while self._ahead and self._ahead[-1].top <= number:
            self._open.append(self._ahead.pop())
        self._open = [merge for merge in self._open if merge.bottom >= number]
        for merge in self._open:
            cells = cells + [""] * (merge.right - len(cells))
            for index in range(merge.left - 1 + (number == merge.top), merge.right):
                cells[index] = cells[index] or Merged.within(merge.name)
        return cells

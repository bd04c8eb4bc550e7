"""A row as its container holds it, and the limits that every reader applies."""

from dataclasses import dataclass
from typing import Any

MAX_ROW_SIZE = 64 * 2**20  # characters; a million tokens take about 4 million
MAX_NESTING = 100  # levels of lists and objects; a tool's schema has about 10

TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters; split it"
TOO_DEEP = f"the row nests lists and objects deeper than the limit of {MAX_NESTING} levels"


@dataclass(slots=True)
class Row:
    """A row that could not be parsed has no fields, and a `problem` that an adapter raises as `BadRow`."""

    place: str
    fields: dict[str, Any]
    problem: str | None = None

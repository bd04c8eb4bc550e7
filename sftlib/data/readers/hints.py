"""What the flags tell a reader about a file that its content leaves open."""

from typing import NamedTuple


class Hints(NamedTuple):
    columns: tuple[str, ...] = ()  # that the flags name, and so that the header should hold
    prose: bool = False  # a text file need not be a table


NO_HINTS = Hints()

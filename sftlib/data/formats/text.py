"""Plain text, all of which carries loss."""

from sftlib.data.example import Example
from sftlib.data.formats.fields import Fields, required_text, row_id


def text(fields: Fields, *, column: str) -> Example:
    return Example(kind="text", id=row_id(fields), response=required_text(fields, column))

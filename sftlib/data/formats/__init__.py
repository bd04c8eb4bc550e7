"""From rows to examples: one adapter for each layout of a row."""

from sftlib.data.formats.adapter import Adapter, choose_format
from sftlib.data.formats.detection import flag_columns
from sftlib.data.formats.fields import has_field, lookup

__all__ = ["Adapter", "choose_format", "flag_columns", "has_field", "lookup"]

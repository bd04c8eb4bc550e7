"""From rows to examples: one adapter for each layout of a row."""

from sftlib.data.formats.adapter import Adapter, choose_format
from sftlib.data.formats.fields import lookup

__all__ = ["Adapter", "choose_format", "lookup"]

"""From rows to examples. A format is a function from a row's fields to an `Example`.

To add one:

1. Write the function in a file of its own here, as `text.py` does. `fields.py` reads and checks a field.
2. In `registry.py`, yield its `Layout` from `layouts()`, and say in `NEEDS` which columns it needs.
3. Add its name to the choices of `format` in `settings/data.py`, and its columns to `docs/data.md`. Then run
   `python ci/flag_reference.py > docs/flags.md`.

Columns beside a format's own are read by `beside.py` and `verdicts.py`, and `unused.py` judges the rest.
`detection.py` changes only if its columns overlap another format's or the column flags apply to it. `data/encoding/`
changes only for a new `Example.kind`. A new way to write a conversation belongs in `dialects/`. A new file type, as
opposed to new columns, belongs in `data/readers/`.
"""

from sftlib.data.formats.adapter import Adapter, choose_format
from sftlib.data.formats.detection import flag_columns
from sftlib.data.formats.fields import has_field, lookup

__all__ = ["Adapter", "choose_format", "flag_columns", "has_field", "lookup"]

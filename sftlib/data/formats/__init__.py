"""From rows to examples. A format is a function from a row's fields to an `Example`.

To add one, write that function, as `text` in `builtin.py` is written. Then enter it in `registry.py`, and add its name
to the choices of `format` in `settings/data.py`. A new way to write a conversation needs only its names in the tables
of `turns.py` and `tools.py`. A new type of file, as opposed to new columns, belongs in `data/readers/`.
"""

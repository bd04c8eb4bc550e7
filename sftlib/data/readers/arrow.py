"""Parquet files and Arrow tables, a batch at a time."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from sftlib.data.readers.json_rows import parse_json
from sftlib.data.readers.row import Note, Row, Unreadable
from sftlib.errors import InputError

BATCH_ROWS = 512


def read_parquet(path: Path, note: Note) -> Iterator[Row]:
    import pyarrow.parquet as pq

    try:
        # Without these options a whole row group is read at once, and one row group may be the whole file.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield from arrow_rows(str(path), file.iter_batches(BATCH_ROWS, use_threads=False), note)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}); copy or write it again") from None


def arrow_rows(name: str, batches: Iterable[Any], note: Note) -> Iterator[Row]:
    """The rows of Arrow record batches or tables, numbered from 1 across all of them."""
    numbers = itertools.count(1)
    dropped: list[str] = []
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise InputError(f"{name} has two columns of one name ({', '.join(names)}); give each a name of its own")
        columns = [_values(column, dropped) for column in batch.columns]
        if dropped:
            note(f"{name}: nested fields that are null, such as {dropped[0]}, were read as absent")
        for values in zip(*columns, strict=True):
            yield Row(f"{name}, row {next(numbers)}", dict(zip(names, values, strict=True)))


def _values(column: Any, dropped: list[str]) -> list[Any]:
    """A column as Python values. `dropped` gets the names of the first null fields that are left out."""
    if column.type == pa.float32():  # by way of its shortest spelling, so that 1.1 is not 1.100000023841858
        column = column.cast(pa.string()).cast(pa.float64())
    values = column.to_pylist()
    if not _was_changed(column.type):
        return values
    return [_restore(value, column.type, dropped) for value in values]


def _was_changed(kind: Any, in_struct: bool = False) -> bool:
    """Whether Arrow holds values of this type in another shape than they were given in."""
    if isinstance(kind, pa.JsonType) or pa.types.is_map(kind) or (in_struct and pa.types.is_struct(kind)):
        return True
    in_struct = in_struct or pa.types.is_struct(kind)
    return any(_was_changed(kind.field(index).type, in_struct) for index in range(kind.num_fields))


def _restore(value: Any, kind: Any, dropped: list[str]) -> Any:
    """A value of the Arrow type `kind`, in the shape that it had as JSON.

    Arrow gives each object the keys of all the others, as nulls: {"city": "Oslo"} in one row and {"n": 2} in the next
    come back as {"city": "Oslo", "n": None}. A tool call must not be trained with those.
    """
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        try:
            return parse_json(value)
        except ValueError as error:
            return Unreadable(str(error))
    if pa.types.is_map(kind):
        return {key: _restore(item, kind.item_type, dropped) for key, item in value}
    if pa.types.is_struct(kind):
        if not dropped:
            dropped += [key for key, item in value.items() if item is None]
        return {key: _restore(item, kind[key].type, dropped) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_restore(item, kind.value_type, dropped) for item in value]
    return value

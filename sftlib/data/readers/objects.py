"""Rows that are in memory: a `datasets.Dataset`, a DataFrame or a list of dicts."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sftlib.data.readers.row import MAX_NESTING, TOO_DEEP, Hints, Note, Row, as_row
from sftlib.errors import InputError


class Table:
    """A `datasets.Dataset`."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.origins = [name]
        self.dataset = dataset.with_format("arrow")

    def rows(self, note: Note, hints: Hints) -> Iterator[Row]:
        from sftlib.data.readers.arrow import arrow_rows

        return arrow_rows(self.origins[0], self.dataset.iter(batch_size=1000), note)

    def content(self) -> Iterator[bytes]:
        yield ascii(self.dataset.features).encode()
        for table in self.dataset.iter(batch_size=1000):
            yield from (batch.serialize().to_pybytes() for batch in table.combine_chunks().to_batches())


class Objects:
    """Dicts, or a `datasets.Dataset` with a transform."""

    def __init__(self, name: str, items: Sequence[Any]) -> None:
        self.origins = [name]
        self.items = items

    def rows(self, note: Note | None = None, hints: Hints | None = None) -> Iterator[Row]:
        for number, item in enumerate(self.items, 1):
            place = f"{self.origins[0]}, row {number}"
            try:
                row = as_row(place, _plain(item))
            except RecursionError:
                row = Row(place, {}, f"the row {TOO_DEEP}")
            yield row

    def content(self) -> Iterator[bytes]:
        """Give the rows as they are read, since an array's own repr would leave out the middle of a long one."""
        return (ascii((row.fields, row.problem)).encode() for row in self.rows())


def as_part(name: str, data: Any) -> Table | Objects:
    if isinstance(data, list | tuple):
        return Objects(name, data)
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise InputError("the DataFrame has two columns of one name; give each a name of its own")
        # A missing value is null, whichever of its spellings pandas has for that column.
        return Objects(name, data.astype(object).where(data.notna(), None).to_dict("records"))
    import datasets

    if not isinstance(data, datasets.Dataset):
        raise InputError(
            f"data of type {type(data).__name__} cannot be read; "
            "give a path, a hub id, a datasets.Dataset, a DatasetDict, a pandas DataFrame or a list of dicts"
        )
    # The Arrow table does not hold what a transform returns.
    return Objects(name, data) if data.format["type"] == "custom" else Table(name, data)


def _plain(value: Any, levels: int = MAX_NESTING) -> Any:
    """Make a copy in which arrays, tensors and tuples are lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Mapping | list | tuple):
        return value
    if not levels:
        raise RecursionError
    if isinstance(value, Mapping):
        return {str(key): _plain(item, levels - 1) for key, item in value.items()}
    return [_plain(item, levels - 1) for item in value]

"""The three things that a split can be made of. Each gives its rows, and the bytes that identify its content."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from sftlib.data.readers.files import DataFile, file_checksum, unreadable
from sftlib.data.readers.folders import listed, refuse_copies
from sftlib.data.readers.row import MAX_NESTING, NO_HINTS, TOO_DEEP, Hints, Row, as_row
from sftlib.errors import InputError


class Part(Protocol):
    """One whole split, before any slice is taken."""

    @property
    def origins(self) -> list[str]: ...

    def rows(self, notes: list[str], hints: Hints) -> Iterator[Row]: ...

    def content(self) -> Iterator[bytes]: ...


class Files:
    """Files that are read one after another, each in its own container."""

    def __init__(self, paths: list[Path], sheet: str | None = None) -> None:
        self.paths = paths
        self.sheet = sheet
        self.origins = [str(path) for path in paths]
        self._files = [DataFile(path, sheet) for path in paths]

    def rows(self, notes: list[str], hints: Hints) -> Iterator[Row]:
        refuse_copies(self.paths)
        if len(self.paths) > 1:
            notes.append(f"read {len(self.paths):,} files as one: {listed(self.paths)}")
        for file in self._files:
            yield from file.rows(notes, hints)

    def content(self) -> Iterator[bytes]:
        """A checksum of each file, with no path in it, so that data that is moved keeps its place in the cache."""
        for path in self.paths:
            try:
                checksum = file_checksum(path)
            except OSError as error:
                raise unreadable(path, error) from None
            # The extension settles what the content leaves open.
            yield ascii((checksum, "".join(path.suffixes).lower(), self.sheet)).encode()


@dataclass(frozen=True)
class Table:
    """A `datasets.Dataset`."""

    name: str
    dataset: Any

    @property
    def origins(self) -> list[str]:
        return [self.name]

    def rows(self, notes: list[str], hints: Hints) -> Iterator[Row]:
        from sftlib.data.readers.arrow import arrow_rows

        return arrow_rows(self.name, self._batches(), notes)

    def content(self) -> Iterator[bytes]:
        yield ascii(self.dataset.features).encode()
        for table in self._batches():
            yield from (batch.serialize().to_pybytes() for batch in table.combine_chunks().to_batches())

    def _batches(self) -> Iterator[Any]:
        return self.dataset.with_format("arrow").iter(batch_size=1000)


@dataclass(frozen=True)
class Objects:
    """Dicts in memory, or a `datasets.Dataset` with a transform."""

    name: str
    items: Sequence[Any]

    @property
    def origins(self) -> list[str]:
        return [self.name]

    def rows(self, notes: list[str], hints: Hints) -> Iterator[Row]:
        for number, item in enumerate(self.items, 1):
            place = f"{self.name}, row {number}"
            try:
                row = as_row(place, _plain(item))
            except RecursionError:
                row = Row(place, {}, f"the row {TOO_DEEP}")
            yield row

    def content(self) -> Iterator[bytes]:
        """The rows as they are read: an array's own repr would leave out the middle of a long one."""
        return (ascii((row.fields, row.problem)).encode() for row in self.rows([], NO_HINTS))


def frame_rows(frame: Any) -> list[dict[str, Any]]:
    """A pandas DataFrame's rows. A missing value is null, whichever of its spellings pandas has for that column."""
    if not frame.columns.is_unique:
        raise InputError("the DataFrame has two columns of one name; give each a name of its own")
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _plain(value: Any, levels: int = MAX_NESTING) -> Any:
    """A copy in which arrays, tensors and tuples are lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Mapping | list | tuple):
        return value
    if not levels:
        raise RecursionError
    if isinstance(value, Mapping):
        return {str(key): _plain(item, levels - 1) for key, item in value.items()}
    return [_plain(item, levels - 1) for item in value]

"""Rows that a library holds: Parquet, a `datasets.Dataset` from the hub or a folder, a DataFrame or a list of dicts."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sftlib.console import tell
from sftlib.data.readers.json_rows import parse_json
from sftlib.data.readers.rows import MAX_NESTING, TOO_DEEP, Note, Row, SourceSpec, Unreadable, as_row
from sftlib.distributed.ranks import ask_hub_once
from sftlib.errors import InputError

if TYPE_CHECKING:  # it takes seconds to import
    import datasets


class Table:
    def __init__(self, name: str, dataset: "datasets.Dataset") -> None:
        self.origins = [name]
        self.dataset = dataset.with_format("arrow")

    def rows(self, spec: SourceSpec, note: Note) -> Iterator[Row]:
        return _arrow_rows(self.origins[0], self.dataset.iter(batch_size=1000))

    def content(self) -> Iterator[bytes]:
        yield ascii(self.dataset.features).encode()
        for table in self.dataset.iter(batch_size=1000):
            yield from (batch.serialize().to_pybytes() for batch in table.combine_chunks().to_batches())


class Objects:
    """Dicts, or a `datasets.Dataset` with a transform."""

    def __init__(self, name: str, items: Iterable[object]) -> None:
        self.origins = [name]
        self.items = items

    def rows(self, spec: SourceSpec | None = None, note: Note | None = None) -> Iterator[Row]:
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


def object_splits(name: str, data: object) -> dict[str | None, Table | Objects]:
    """Give the named splits of a mapping, such as a `DatasetDict`, and anything else as one split with no name."""
    if isinstance(data, Mapping):
        return {str(split): _part(f"{name}, split {split}", rows) for split, rows in data.items()}
    return {None: _part(name, data)}


def _part(name: str, data: object) -> Table | Objects:
    if isinstance(data, list | tuple):
        return Objects(name, data)
    import datasets
    import pandas

    if isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise InputError("the DataFrame has two columns of one name; give each a name of its own")
        # A missing value is null, whichever of its spellings pandas has for that column.
        return Objects(name, data.astype(object).where(data.notna(), None).to_dict("records"))
    if not isinstance(data, datasets.Dataset):
        raise InputError(
            f"data of type {type(data).__name__} cannot be read; "
            "give a path, a hub id, a datasets.Dataset, a DatasetDict, a pandas DataFrame or a list of dicts"
        )
    # The Arrow table does not hold what a transform returns.
    return Objects(name, data) if data.format["type"] == "custom" else Table(name, data)


def _plain(value: object, levels: int = MAX_NESTING) -> object:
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


def load_saved(folder: Path) -> "datasets.Dataset | datasets.DatasetDict":
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{folder} is not a whole save_to_disk folder ({error}); save or copy it again") from None


def load_from_hub(hub_id: str, config: str | None, offline: bool) -> "datasets.DatasetDict":
    """A machine's first rank loads it, and tells the others which config that was. The cache may hold several."""
    loaded: list[datasets.DatasetDict] = []

    def load_first() -> str | None:
        loaded.append(_load(hub_id, config, offline=False))
        return next(iter(loaded[0].values())).config_name

    if not offline:
        config = ask_hub_once(["data", hub_id, config], load_first)
    return loaded[0] if loaded else _load(hub_id, config, offline=True)


def _load(hub_id: str, config: str | None, offline: bool) -> "datasets.DatasetDict":
    import datasets
    from huggingface_hub import constants

    # `datasets` has no argument for this, and both libraries read their environment variable only at import.
    before = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    if offline:
        datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        builder = datasets.load_dataset_builder(hub_id, config)
        if not Path(builder.cache_dir).exists():
            tell(f"Fetching all splits of {hub_id}, however few rows are asked for: {_sizes(builder.info)}.")
        builder.download_and_prepare()
        return builder.as_dataset()
    except Exception as error:  # datasets and the hub's client raise many types, with no common base
        raise InputError(_explain(hub_id, error, datasets.config.HF_HUB_OFFLINE)) from None
    finally:
        datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before


def _sizes(info: "datasets.DatasetInfo") -> str:
    if not info.download_size:
        return "its card gives no size"
    on_disk = info.download_size + (info.dataset_size or 0)
    return f"{info.download_size / 1e6:,.0f} MB to download, and {on_disk / 1e6:,.0f} MB on disk"


def _explain(hub_id: str, error: Exception, offline: bool) -> str:
    """Word a failure to load, with the fix that the error's own words point to."""
    # "An error occurred while generating the dataset" only wraps the real one.
    cause = " ".join(str(error.__cause__ if "generating" in str(error) else error).split())[:400]
    if "config" in cause.lower():
        cause = cause.partition(" Example of usage")[0]
        return f"{hub_id}: {cause.rstrip('.')}. Give the config after a colon, as in {hub_id}:NAME"
    if offline:
        return f"{hub_id} is not a file, a folder or a cached hub data set; check the name, or run once online"
    return (
        f"{hub_id} is not a file or a folder, and could not be loaded from the hub ({cause}); "
        "check the name, and log in with `hf auth login` if it is private or gated"
    )


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet as pq

    try:
        # Without these options a whole row group is read at once, and one row group may be the whole file.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield from _arrow_rows(str(path), file.iter_batches(512, use_threads=False))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}); copy or write it again") from None


def _arrow_rows(name: str, batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Row]:
    numbers = itertools.count(1)
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise InputError(f"{name} has two columns of one name ({', '.join(names)}); give each a name of its own")
        for values in zip(*map(_values, batch.columns), strict=True):
            yield Row(f"{name}, row {next(numbers)}", dict(zip(names, values, strict=True)))


def _values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    if column.type == pa.float32():  # by way of its shortest spelling, so that 1.1 is not 1.100000023841858
        column = column.cast(pa.string()).cast(pa.float64())
    values = column.to_pylist()
    return [_restore(value, column.type) for value in values] if _was_changed(column.type) else values


def _was_changed(kind: pa.DataType, in_struct: bool = False) -> bool:
    """Tell whether Arrow holds values of this type in another shape than they were given in."""
    if isinstance(kind, pa.JsonType) or pa.types.is_map(kind) or (in_struct and pa.types.is_struct(kind)):
        return True
    in_struct = in_struct or pa.types.is_struct(kind)
    return any(_was_changed(kind.field(index).type, in_struct) for index in range(kind.num_fields))


def _restore(value: Any, kind: pa.DataType) -> Any:
    """Give a value of the Arrow type `kind` the shape that it had as JSON.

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
        return {key: _restore(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        return {key: _restore(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_restore(item, kind.value_type) for item in value]
    return value

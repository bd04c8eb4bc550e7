"""Read a run's sources without a tokenizer: to check them before the slow imports, or for their examples."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hub
import numpy as np

from sftlib.console import tell, warn
from sftlib.data.corpus.selection import keys_of, number_groups, take_groups
from sftlib.data.encoding.prompt_format import FILE_NAME
from sftlib.data.example import BadRow, Example, LeftOut
from sftlib.data.formats.reader import BadRows, ExampleReader, UnusableRows, readers_for
from sftlib.data.readers.folders import find_files, is_files
from sftlib.data.readers.rows import Fields
from sftlib.data.readers.sources import Source, evaluation_sources, training_sources, validation_sources
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.model import ModelSettings
from sftlib.settings.sources import as_mapping


def open_readers(
    settings: DataSettings, offline: bool, sources: list[Source] | None = None
) -> tuple[list[ExampleReader], list[ExampleReader]]:
    """Return the readers for training and for validation. `sources` are the training sources, if they are open."""
    has_own_split = any("val_split" in as_mapping(item) for item in settings.data)
    choices = {
        "--val-fraction": settings.val_fraction is not None,
        "--val-data": settings.val_data,
        "--val-split": settings.val_split and settings.val_fraction is not None,  # it may choose a split of the others
        "a source's val_split": has_own_split,
    }
    given = [name for name, is_given in choices.items() if is_given]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} each choose the validation data; give only one of them")
    if settings.balance_by and not settings.max_train:
        raise InputError(f"--balance-by {settings.balance_by} shares out --max-train, which is not given; add it")
    sources = sources or training_sources(settings, offline)
    readers = readers_for(sources + validation_sources(settings, sources, offline), settings)
    return readers[: len(sources)], unbalanced(readers[len(sources) :])


def unbalanced(readers: list[ExampleReader]) -> list[ExampleReader]:
    """Return the readers without --balance-by, whose field only the training rows need."""
    if not any(reader.settings.balance_by for reader in readers):
        return readers
    return [ExampleReader(reader.source, replace(reader.settings, balance_by=None)) for reader in readers]


def files_of(data: DataSettings) -> list[Path]:
    """Return those of the data's files that are there."""
    files = []
    for source in filter(is_files, _named_sources(data)):
        with contextlib.suppress(InputError):
            files += find_files(source)
    return files


def check_files(data: DataSettings) -> None:
    """Refuse a file that is not there. Whether one can be read may depend on the model."""
    for source in filter(is_files, _named_sources(data)):
        find_files(source)


def check_first_rows(data: DataSettings, model: ModelSettings, adapter: str | None = None) -> None:
    """Start to read the files as a run does, so that a mistake does not wait for torch and transformers."""
    check_files(data)
    if not data.data or not all(map(is_files, _named_sources(data))) or data.prompt_template == "":
        return
    try:
        training, validation = open_readers(data, model.offline)
        for reader in training + validation:
            first = next(reader.read())
            if isinstance(first.example, BadRow) and not isinstance(first.example, LeftOut):
                BadRows(1, [f"{first.place}: {first.example}"]).enforce(reader.settings)
    except UnusableRows:
        if not _is_tuned(adapter or model.model, model):  # whose saved column flags may read these rows
            raise


def _named_sources(data: DataSettings) -> list[str | os.PathLike[str]]:
    return [as_mapping(item)["source"] for item in (*data.data, *data.val_data)]


def _is_tuned(name: str, model: ModelSettings) -> bool:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return any(folder.rglob(FILE_NAME))
    try:
        cached = hub.try_to_load_from_cache(name, FILE_NAME, revision=model.revision)
        if cached is not None or model.offline:  # the cache also knows of a file that the hub has not
            return isinstance(cached, str)
        return hub.file_exists(name, FILE_NAME, revision=model.revision)
    except (OSError, ValueError, hub.utils.httpx.HTTPError):  # no such model, or no network
        return False


def examples(settings: DataSettings, seed: int, *, offline: bool = False) -> Iterator[Example]:
    """Yield the examples that `prepare_evaluation` chooses, with the same ids."""
    return examples_of(evaluation_sources(settings, offline), settings, seed)


def examples_of(sources: list[Source], settings: DataSettings, seed: int) -> Iterator[Example]:
    """Yield `examples`, for a caller that has opened the sources already."""
    found = _usable(unbalanced(readers_for(sources, settings)))
    if not settings.max_val:
        return found
    every = list(found)
    keys = np.array([keys_of(example).group for example in every], np.uint64)
    groups = number_groups(keys, np.array([bool(example.passage) for example in every]))
    return (every[index] for index in take_groups(groups, settings.max_val, seed))


def rows_with_examples(sources: list[Source], settings: DataSettings) -> Iterator[tuple[Fields, Example | None]]:
    """Yield every row's own fields with its example, or with None if it is left out or is a bad row that is skipped."""
    for reader in unbalanced(readers_for(sources, settings)):
        for row, item in zip(reader.source.copy().rows(reader.spec), reader.read(), strict=True):
            yield row.fields, item.example if isinstance(item.example, Example) else None


def _usable(readers: Iterable[ExampleReader]) -> Iterator[Example]:
    """Yield the examples. One with no id gets its row's number, counted across the sources, bad rows included."""
    rows = 0
    for reader in readers:
        bad, usable = BadRows(), 0
        for _, place, example, _ in reader.read():
            rows += 1
            if isinstance(example, Example):
                usable += 1
                yield replace(example, id=str(rows)) if example.id is None else example
            elif not isinstance(example, LeftOut):
                bad.add(f"{place}: {example}")
                bad.enforce(reader.settings)
        if not usable:
            raise InputError(bad.why_none_is_left(reader.source.name))
        for note in reader.source.notes:
            tell(note)
        for warning in bad.warnings(reader.source.name):
            warn(warning)

"""Find a misspelt file or a bad first row at once, before the seconds that torch and transformers take to import.

It refuses only what preparing the data would refuse, and in the same words.
"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from sftlib.data.example import BadRow, LeftOut
from sftlib.data.formats.example_reader import BadRows, ExampleReader, UnusableRows, readers_for
from sftlib.data.readers.sources import Source, find_files, is_files
from sftlib.data.readers.train_val_sources import training_sources, validation_sources
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings
from sftlib.settings.model import ModelSettings
from sftlib.settings.sources import as_mapping

_HUB_SECONDS = 1


def check_files(data: DataSettings) -> None:
    """That the files are there. Whether they can be read may depend on the model."""
    for source in filter(is_files, _sources(data)):
        find_files(source)


def files_of(data: DataSettings) -> list[Path]:
    """Those that are there."""
    files = []
    for source in filter(is_files, _sources(data)):
        with contextlib.suppress(InputError):
            files += find_files(source)
    return files


def _sources(data: DataSettings) -> list[Any]:
    return [as_mapping(item)["source"] for item in (*data.data, *data.val_data)]


def check_first_rows(data: DataSettings, model: ModelSettings, adapter: str | None = None) -> None:
    """That the files are there, and that each training source starts with a row that can be used."""
    check_files(data)
    if not data.data or not all(map(is_files, _sources(data))):
        return  # whether a column flag applies to one source depends on the others
    training = training_sources(data, model.offline)
    sources = training + validation_sources(data, training, model.offline)
    if any(callable(data.with_own(source.own).format) for source in sources) or not all(
        map(_starts_at_the_top, sources)
    ):
        return
    try:
        for number, reader in enumerate(readers_for(sources, data)):
            if number >= len(training):
                reader.settings = replace(reader.settings, balance_by=None)
            _check_first_row(reader)
    except UnusableRows:
        # A tuned model's saved column flags are tried next, and may read these rows.
        if not _may_be_tuned(adapter or model.model, model):
            raise


def _starts_at_the_top(source: Source) -> bool:
    return not any(term.start or term.needs_count for _, term in source.chosen)


def _check_first_row(reader: ExampleReader) -> None:
    _, place, example, _ = next(reader.read())
    if isinstance(example, BadRow) and not isinstance(example, LeftOut):
        BadRows(1, [f"{place}: {example}"]).enforce(reader.settings)


def _may_be_tuned(name: str, model: ModelSettings) -> bool:
    from sftlib.data.encoding.prompt_format import FILE_NAME

    path = Path(name).expanduser()
    if path.is_dir():
        return any(path.rglob(FILE_NAME))

    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(name, FILE_NAME, revision=model.revision)
        if cached is not None or model.offline:  # the cache also knows of a file that the hub has not
            return isinstance(cached, str)
        hub.get_hf_file_metadata(hub.hf_hub_url(name, FILE_NAME, revision=model.revision), timeout=_HUB_SECONDS)
    except (OSError, ValueError, hub.utils.httpx.ConnectError):  # no such file, no such model, or no network
        return False
    except hub.utils.httpx.HTTPError:  # the hub is slow, so the run itself will tell
        return True
    return True

"""Which splits of which sources are read for training and for validation, and what each is called in metrics."""

import collections
import os
import re
from pathlib import Path
from typing import Any, Literal

from sftlib.data.readers.sources import SAMPLE, WILDCARD, Source, WhichFiles, open_source
from sftlib.data.readers.splits import VALIDATION_NAMES, choose_split, parse_split
from sftlib.errors import InputError, Ways
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import as_mapping

Use = Literal["training", "validation", "evaluation"]

_EXTENSION = re.compile(r"\.(jsonl?|ndjson|csv|tsv|xlsx|parquet|txt|text|md)(\.gz)?(?=$|:)|\.gz$", re.IGNORECASE)


def training_sources(settings: DataSettings, offline: bool) -> list[Source]:
    """The --split of each --data, or of the bundled sample if there is none."""
    sources = []
    for item in _named(settings.data or (SAMPLE,)):
        split = item.get("split", settings.split)
        if None in _names(split):  # a split with no name is the one to validate on
            raise InputError(f"--split {split} names no split; write it like train[:10]")
        source = _open(item, split, settings, offline, "training")
        if source.splits:
            read = {choose_split(name, source.splits, source.name) for name in _names(split)}
            if others := [str(name) for name in source.splits if name not in (*read, *VALIDATION_NAMES)]:
                source.notes.append(f"{source.name}: not trained on: the files of the split {' and '.join(others)}")
        sources.append(source)
    return sources


def validation_sources(settings: DataSettings, training: list[Source], offline: bool) -> list[Source]:
    """What the flags name, or else the training sources' own validation splits. A test split is not taken unasked."""
    if settings.val_data:
        items = _named(settings.val_data)
        return [_open(item, item.get("split", settings.val_split), settings, offline, "validation") for item in items]
    if settings.val_fraction is not None:
        return []
    found = []
    for source in training:
        item = source.own
        split = _validation_split(source, item.get("split", settings.split), item.get("val_split", settings.val_split))
        if split:
            found.append(_open(item, split, settings, offline, "training"))
    return found


def _validation_split(source: Source, split: str, val_split: str | None) -> str | None:
    """The split of a training source to validate on, if there is one."""
    if val_split:
        # A source with no named splits answers to any name, and would give its training rows again.
        other_names = _names(val_split) - _names(split) - {None}
        if other_names and not source.splits:
            raise InputError(
                f"--val-split {val_split}: {source.name} has no named splits; "
                "hold out a share of it with --val-fraction, or give --val-data"
            )
        return val_split
    own = next((name for name in VALIDATION_NAMES if name in source.splits), None)
    if own is None:
        return None
    trained_on = {choose_split(name, source.splits, source.name) for name in _names(split)}
    if own in trained_on:
        return None
    return own


def evaluation_sources(settings: DataSettings, offline: bool) -> list[Source]:
    """`--data` as `evaluate` and `generate` read it: by --val-split, or else the split to validate on."""
    items = _named(settings.data or (SAMPLE,))
    return [_open(item, item.get("split", settings.val_split), settings, offline, "evaluation") for item in items]


def _names(split: str | None) -> set[str | None]:
    return {term.name for term in parse_split(split)}


def _open(item: dict[str, Any], split: str | None, settings: DataSettings, offline: bool, use: Use) -> Source:
    try:
        source = open_source(item["source"], split, offline=offline, has_old_rules=settings.has_old_rules)
    except WhichFiles as error:
        cause = f"{error.cause}; name the files to read, or move the others away."
        raise InputError(cause, _naming_files(error, item["source"], split, settings, use)) from None
    source.own, source.label = item, item["name"]
    if item["source"] is SAMPLE:
        source.name = "the bundled sample"
    if source.splits and None in _names(split):
        source.notes.append(f"{source.name}: read the split {choose_split(None, source.splits, source.name)}")
    return source


def _naming_files(error: WhichFiles, source: Any, split: str | None, settings: DataSettings, use: Use) -> Ways:
    """Give the settings for each reading of a folder that has the split: its files take the folder's place."""
    field = "val_data" if use == "validation" else "data"
    given = getattr(settings, field)
    if not all(isinstance(item, str | os.PathLike) for item in given):
        return {}  # a flag cannot spell a mapping
    ways: Ways = {}
    for words, splits in error.readings.items():
        files = _files_in(splits, split)
        # A weight or a slice would mean something else if each of several files had its own.
        if not files or (len(files) > 1 and (settings.weights or "[" in (split or ""))):
            continue
        way: dict[str, Any] = {field: [name for item in given for name in (files if item == source else [str(item)])]}
        if "+" in (split or ""):
            way |= {"split": "train"} if use == "training" else {"val_split": None}
        if use == "training" and not settings.val_data and settings.val_fraction is None:
            if None in splits:
                way["val_split"] = None
            elif held_out := _files_in(splits, settings.val_split or "validation"):
                way["val_data"] = held_out
        if way not in ways.values():
            ways[words] = way
    return ways


def _files_in(splits: dict[Any, list[Path]], split: str | None) -> list[str]:
    try:
        names = [None] if None in splits else [choose_split(term.name, splits, "") for term in parse_split(split)]
    except InputError:
        return []
    return [str(path) for name in names for path in splits[name]]


def _named(data: tuple[Any, ...]) -> list[dict[str, Any]]:
    """Each item as a mapping with a name that no other has.

    maths.jsonl, a/train.csv, b/train.csv, maths.jsonl  ->  maths, a/train, b/train, maths-2
    """
    items = [as_mapping(item) for item in data]
    taken = collections.Counter(item["name"] for item in items if "name" in item)
    for name, count in taken.items():
        if count > 1:
            raise InputError(f"{count} sources have the name {name}; give each its own")
    sources = collections.defaultdict(set)  # by stem
    for item in items:
        if isinstance(item["source"], str | os.PathLike):
            sources[_stem(item["source"])].add(os.fspath(item["source"]))
    named = []
    for number, item in enumerate(items, 1):
        name = f"source-{number}"
        if isinstance(item["source"], str | os.PathLike):
            name = _stem(item["source"])
            if len(sources[name]) > 1:
                name = f"{Path(item['source']).absolute().parent.name}/{name}"
        if "name" not in item:
            taken[name] += 1
            name += f"-{taken[name]}" * (taken[name] > 1)
        named.append({"name": name} | item)
    return named


def _stem(source: str | os.PathLike[str]) -> str:
    """A file's name without its extension, a folder's name, a glob's folder, or a hub id as it is."""
    text = os.fspath(source)
    stem = _EXTENSION.sub("", Path(text).name)
    if WILDCARD.search(text) and not os.path.exists(text):  # noqa: PTH110 (a Path raises on a long name)
        return _EXTENSION.sub("", Path(WILDCARD.split(text)[0]).absolute().name).rstrip("-_.")
    if stem == Path(text).name and not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return text
    return stem or Path(text).absolute().name

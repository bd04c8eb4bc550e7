"""Which splits of which sources are read for training and for validation, and what each is called in metrics.

Opening a source only finds its files and its split. Rows are parsed when they are asked for and are not kept, so each
use of them is a pass of its own.
"""

import collections
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import xxhash

import sftlib.data
from sftlib.data.readers.folders import WILDCARD, FilesBySplit, WhichFiles, as_hub_id, file_splits, is_files
from sftlib.data.readers.json_rows import flatten_squad
from sftlib.data.readers.rows import Note, Row, SourceSpec
from sftlib.errors import InputError, Ways
from sftlib.paths import local_path
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import as_mapping

Use = Literal["training", "validation", "evaluation"]

SAMPLE = Path(sftlib.data.__file__).parent / "sample"

_VALIDATION_NAMES = ("validation", "valid", "val", "dev")
_BOUND = r"\s*(-?\d+(?:_\d+)*|-?(?:100|\d\d?(?:\.\d+)?)%)?\s*"  # 10, -10, 1_000, 2.5% or nothing
_TERM = re.compile(rf"\s*([\w.-]*)\s*(?:\[{_BOUND}:{_BOUND}\])?\s*")
_EXTENSION = re.compile(r"\.(jsonl?|ndjson|csv|tsv|xlsx|parquet|txt|text|md)(\.gz)?(?=$|:)|\.gz$", re.IGNORECASE)


class Part(Protocol):
    """One whole split, before any slice is taken."""

    origins: list[str]  # what its rows' places start with: each file's path, or the name of a table

    def rows(self, spec: SourceSpec, note: Note) -> Iterator[Row]: ...

    def content(self) -> Iterator[bytes]: ...


@dataclass(frozen=True)
class Term:
    """One split, or the one to validate on where `name` is None, and the bounds of its slice as they were written."""

    name: str | None = None
    start: str | None = None
    stop: str | None = None

    def bounds(self, part: Part, spec: SourceSpec) -> list[int | None]:
        """Give the slice as row numbers: [10%:-5] of 200 rows is [20, 195]. Such bounds take a pass over them."""
        if all(bound.isdigit() for bound in (self.start, self.stop) if bound):
            return [int(self.start or 0), int(self.stop) if self.stop else None]
        from datasets import ReadInstruction  # which takes seconds to import

        sizes = {"rows": sum(1 for _ in flatten_squad(part.rows(spec, lambda note: None)))}
        numbers: list[int | None] = []
        for bound in (self.start or "0", self.stop or "100%"):
            cut = ReadInstruction("rows", to=float(bound.rstrip("%")), unit="%" if "%" in bound else "abs")
            numbers.append(int(cut.to_absolute(sizes)[0].to))
        return numbers


@dataclass
class Source:
    """One split of a source, cut to its slice."""

    name: str
    splits: tuple[str, ...]  # all the named splits of the source; none for a plain file
    chosen: list[tuple[Part, Term]] = field(repr=False)  # one for each term of a split such as train+test
    other_splits: list[str]  # the named ones that are not read
    notes: list[str]  # things to tell the user; reading adds to them
    label: str = ""  # its short name, in metrics
    own: dict[str, Any] = field(default_factory=dict, repr=False)  # the settings of its mapping
    use: Use = "training"
    # What the run's other sources settle for it. See `readers_for`.
    lacks: tuple[str, ...] = ()  # the columns without which it is not read by the column flags
    first_label: str = ""  # of its choices, where its own answers could count from 0 or from 1

    @property
    def origins(self) -> list[str]:
        return [origin for part, _ in self.chosen for origin in part.origins]

    def fingerprint(self) -> str:
        """Hash all that decides its rows, wherever the data lies. Each call reads the content afresh."""
        checksum = xxhash.xxh3_128(ascii((self.lacks, self.first_label)).encode())
        for part, term in self.chosen:
            checksum.update(f"[{term.start}:{term.stop}]".encode())
            for chunk in part.content():
                checksum.update(chunk)
        return checksum.hexdigest()

    def rows(self, spec: SourceSpec | None = None) -> Iterator[Row]:
        """Give every row in order, those that could not be parsed included. May be called again."""
        spec = spec or SourceSpec()
        for part, term in self.chosen:
            yield from itertools.islice(flatten_squad(part.rows(spec, self.note)), *term.bounds(part, spec))

    def copy(self) -> "Source":
        """Give a source whose reading adds nothing to these notes, and which shares what is known of the files."""
        return replace(self, notes=list(self.notes))

    def note(self, note: str) -> None:
        """Add a note, unless an earlier pass gave it."""
        if note not in self.notes:
            self.notes.append(note)


def open_source(source: object, split: str | None, *, offline: bool = False, has_old_rules: bool = False) -> Source:
    """Find a file, folder, glob, hub id or Python object and its split, without parsing any row.

    A source with no named splits serves as whichever is asked for. `split=None` asks for the one to validate on.
    """
    terms = _parse_split(split)
    notes: list[str] = []
    name = "the list" if isinstance(source, list | tuple) else f"the {type(source).__name__}"
    if isinstance(source, str | os.PathLike):
        name = str(os.fspath(source))
    parts: Mapping[str | None, Part]
    if is_files(source):
        parts = file_splits(name, notes.append, may_leave_out=has_old_rules)
    else:
        from sftlib.data.readers import data_sets  # which imports pyarrow

        if isinstance(source, str | os.PathLike):
            if hub := as_hub_id(name):
                source = data_sets.load_from_hub(hub["id"], hub["config"], offline)
            else:
                source = data_sets.load_saved(local_path(name))
        parts = data_sets.object_splits(name, source)
    if None in parts and len({term.name for term in terms}) > 1:
        raise InputError(f"{name} has no named splits, so {split} would read it twice; ask for one split")
    read = [_choose_split(term.name, parts, name) for term in terms]
    splits = tuple(split for split in parts if split is not None)
    chosen: list[tuple[Part, Term]] = [(parts[split], term) for split, term in zip(read, terms, strict=True)]
    return Source(name, splits, chosen, [split for split in splits if split not in read], notes)


def _parse_split(split: str | None) -> list[Term]:
    """Read a split as `datasets` writes it: "train[:10]+test" is [Term("train", None, "10"), Term("test")]."""
    if split is None:
        return [Term()]
    terms = []
    for text in split.split("+"):
        match = _TERM.fullmatch(text)
        if not match or not text.strip():
            raise InputError(
                f"the split {split!r} is not understood; write it like train, train[:10] or train[10%:20%]"
            )
        name, start, stop = match.groups()
        terms.append(Term(name or None, start and start.replace("_", ""), stop and stop.replace("_", "")))
    return terms


def _choose_split(name: str | None, splits: Collection[str | None], source: str) -> str | None:
    """Give the split that `name` means. The names of the one to validate on stand in for each other."""
    if name is None:
        candidates = [*_VALIDATION_NAMES, "test", *(splits if len(splits) == 1 else ())]
    else:
        candidates = [name, name.lower(), *(_VALIDATION_NAMES if name.lower() in _VALIDATION_NAMES else ()), None]
    for candidate in candidates:
        if candidate in splits:
            return candidate
    only = ", ".join(map(str, splits)) or "none"
    if name is None:
        raise InputError(f"{source} has no validation or test split, only {only}; choose one with --val-split")
    raise InputError(f"{source} has no split {name}, only {only}; choose one with --split or --val-split")


def _names(split: str | None) -> set[str | None]:
    return {term.name for term in _parse_split(split)}


def training_sources(settings: DataSettings, offline: bool) -> list[Source]:
    """Open the --split of each --data, or of the bundled sample if there is none."""
    sources = []
    for item in _named(settings.data or (SAMPLE,)):
        split = item.get("split", settings.split)
        if None in _names(split):
            raise InputError(f"--split {split} names no split; write it like train[:10]")
        source = _open(item, split, settings, offline, "training")
        if others := [name for name in source.other_splits if name not in _VALIDATION_NAMES]:
            source.note(f"{source.name}: not trained on: the files of the split {' and '.join(others)}")
        sources.append(source)
    return sources


def validation_sources(settings: DataSettings, training: list[Source], offline: bool) -> list[Source]:
    """Open what the flags name, or else the training sources' validation splits. A test split is not taken unasked."""
    if settings.val_data:
        items = _named(settings.val_data)
        return [_open(item, item.get("split", settings.val_split), settings, offline, "validation") for item in items]
    found = []
    for source in training if settings.val_fraction is None else ():
        split = source.own.get("val_split", settings.val_split)
        # A source with no named splits answers to any name, and would give its training rows again.
        if split and not source.splits and _names(split) - {None, *(term.name for _, term in source.chosen)}:
            raise InputError(
                f"--val-split {split}: {source.name} has no named splits; "
                "hold out a share of it with --val-fraction, or give --val-data"
            )
        own = next((name for name in _VALIDATION_NAMES if name in source.splits), None)
        if split or own in source.other_splits:
            found.append(_open(source.own, split or own, settings, offline, "validation"))
    return found


def evaluation_sources(settings: DataSettings, offline: bool) -> list[Source]:
    """Open `--data` as `evaluate` and `generate` read it: by --val-split, or else the split to validate on."""
    items = _named(settings.data or (SAMPLE,))
    return [_open(item, item.get("split", settings.val_split), settings, offline, "evaluation") for item in items]


def _open(item: dict[str, Any], split: str | None, settings: DataSettings, offline: bool, use: Use) -> Source:
    try:
        source = open_source(item["source"], split, offline=offline, has_old_rules=settings.has_old_rules)
    except WhichFiles as error:
        cause = f"{error.cause}; name the files to read, or move the others away."
        raise InputError(cause, _naming_files(error, item["source"], split, settings, use)) from None
    source.own, source.label, source.use = item, item["name"], use
    if item["source"] is SAMPLE:
        source.name = "the bundled sample"
    if source.splits and None in _names(split):
        source.note(f"{source.name}: read the split {_choose_split(None, source.splits, source.name)}")
    return source


def _naming_files(error: WhichFiles, source: object, split: str | None, settings: DataSettings, use: Use) -> Ways:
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


def _files_in(splits: FilesBySplit, split: str | None) -> list[str]:
    try:
        names = dict.fromkeys(_choose_split(term.name, splits, "") for term in _parse_split(split))
    except InputError:
        return []
    return [str(path) for name in names for path in splits[name]]


def _named(data: tuple[object, ...]) -> list[dict[str, Any]]:
    """Give each item as a mapping with a name that no other has.

    maths.jsonl, a/train.csv, b/train.csv, maths.jsonl  ->  maths, a/train, b/train, maths-2
    """
    items = [as_mapping(item) for item in data]
    taken = collections.Counter(item["name"] for item in items if "name" in item)
    for name, count in taken.items():
        if count > 1:
            raise InputError(f"{count} sources have the name {name}; give each its own")
    paths = {os.fspath(item["source"]) for item in items if isinstance(item["source"], str | os.PathLike)}
    stems = collections.Counter(map(_stem, paths))
    named = []
    for number, item in enumerate(items, 1):
        name = f"source-{number}"
        if isinstance(item["source"], str | os.PathLike):
            name = _stem(os.fspath(item["source"]))
            if stems[name] > 1:
                name = f"{Path(item['source']).absolute().parent.name}/{name}"
        if "name" not in item:
            taken[name] += 1
            name += f"-{taken[name]}" * (taken[name] > 1)
        named.append({"name": name} | item)
    return named


def _stem(name: str) -> str:
    """Give a file's name without its extension, a folder's name, a glob's folder, or a hub id as it is."""
    stem = _EXTENSION.sub("", Path(name).name)
    exists = os.path.exists(local_path(name))  # noqa: PTH110  a Path raises on a long name
    if WILDCARD.search(name) and not exists:
        return _EXTENSION.sub("", Path(WILDCARD.split(name)[0]).absolute().name).rstrip("-_.")
    if stem == Path(name).name and not exists:
        return name
    return stem or Path(name).absolute().name

"""The data files of a folder or a glob, and the splits that their names give."""

import collections
import glob
import os
import re
from pathlib import Path

from sftlib.data.readers.prose import is_prose_name
from sftlib.errors import InputError

EXTENSIONS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet")

# A word in a file's name, and the split that it stands for.
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "eval": "validation",
    "validation": "validation",
    "valid": "valid",
    "val": "val",
    "dev": "dev",
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # "myTrain_v2" has my, Train and v
_COMPOUND_END = re.compile(r"(dataset|set|data|split|file)s?$")  # as in trainset and testdata
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset-metadata.json"}
NAMED_FILES = 5  # in a message; the rest are only counted


def is_data_name(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(EXTENSIONS)


def folder_files(folder: Path) -> list[Path]:
    """List the files at any depth, but for those that only describe the data."""
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]  # in place, so os.walk skips them
        files += [Path(parent, name) for name in names if not _is_hidden(name) and name not in _METADATA]
    files = [path for path in files if is_data_name(path.name) or not path.name.upper().startswith(("README", "LICEN"))]
    if not any(is_data_name(path.name) or is_prose_name(path) for path in files):
        extensions = ", ".join([*EXTENSIONS, ".txt", ".md"])
        raise InputError(f"the folder {folder} has no file that ends in {extensions}; name the file itself")
    return _in_order(files)


def glob_files(pattern: str) -> list[Path]:
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207  Path.glob takes no absolute pattern
    files = [path for path in matches if path.is_file() and not _is_hidden(path.name) and path.name not in _METADATA]
    if not files:
        raise InputError(f"no file matches {pattern}; check the pattern")
    return _in_order(files)


def by_split(files: list[Path], root: Path) -> dict[str | None, list[Path]]:
    """Group files by the split in their name, or else in the nearest folder's under `root`. None has the rest.

    train-00001.parquet, squad_train.json, trainset.csv and train/a.csv are train; pretrain.json, contest.csv and
    train_test.csv are in no split.
    """
    splits: dict[str | None, list[Path]] = collections.defaultdict(list)
    for path in files:
        named: set[str] = set()
        for part in reversed(path.relative_to(root).parts):
            words = (_COMPOUND_END.sub("", word.lower()) for word in _WORDS.findall(part))
            named = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
            if named:
                break
        splits[named.pop() if len(named) == 1 else None].append(path)
    return dict(splits)


def refuse_copies(files: list[Path]) -> None:
    """Refuse files that differ only in extension: train.csv beside train.jsonl is nearly always the same rows twice."""
    seen: dict[Path, Path] = {}
    for path in files:
        stem = path
        if stem.suffix.lower() == ".gz":
            stem = stem.with_suffix("")
        if is_data_name(stem.name):
            stem = stem.with_suffix("")
        if seen.setdefault(stem, path) != path:
            raise InputError(f"{seen[stem]} and {path} look like the same data twice; name the files that you want")


def listed(files: list[Path]) -> str:
    names = ", ".join(path.name for path in files[:NAMED_FILES])
    if len(files) > NAMED_FILES:
        names += f" and {len(files) - NAMED_FILES:,} more"
    return names


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "_SUCCESS"))  # ~$ marks a workbook that is open in Excel


def _in_order(files: list[Path]) -> list[Path]:
    """By name, with part-2 before part-10."""

    def with_padded_numbers(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits.group().zfill(20), str(path))

    return sorted(files, key=lambda path: (with_padded_numbers(path), path))

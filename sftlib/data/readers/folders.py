"""What a name stands for on disk: a file, a sheet, or the files of a folder or a glob, by the splits in their names."""

import collections
import contextlib
import glob
import itertools
import os
import re
from pathlib import Path

from sftlib.data.readers.files import EXTENSIONS, PROSE_EXTENSIONS, Files, has_extension, names_of
from sftlib.data.readers.rows import Note, SourceSpec, count_names
from sftlib.errors import InputError, did_you_mean
from sftlib.paths import local_path, without_credentials

FilesBySplit = dict[str | None, list[Path]]  # None has those in no named split

WILDCARD = re.compile(r"[*?[]")
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*(/\w[\w.-]*)?)(:(?P<config>[\w.+-]+))?")  # as in nyu-mll/glue:sst2

# A word in a file's name, and the split that it stands for.
_SPLIT_WORDS = {name: name for name in ("train", "test", "validation", "valid", "val", "dev")}
_SPLIT_WORDS |= {"training": "train", "testing": "test", "eval": "validation"}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # "myTrain_v2" has my, Train and v
_COMPOUND_END = re.compile(r"(dataset|set|data|split|file)s?$")  # as in trainset and testdata
_NUMBERING = re.compile(r"\..*|-of-.*|[_-][a-zA-Z]*\d[a-zA-Z\d]*")  # an extension, a shard, a version or a size
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset-metadata.json"}


class WhichFiles(InputError):
    """A folder or a glob can be read in several ways, and naming its files chooses one."""

    readings: dict[str, FilesBySplit]  # by the words for each


def _is_saved_dataset(name: str) -> bool:
    """Tell whether `save_to_disk` wrote this folder, for a `Dataset` or for a `DatasetDict`."""
    files = {"state.json", "dataset_info.json", "dataset_dict.json"}
    found = {file for file in files if os.path.isfile(local_path(name) / file)}  # noqa: PTH113  it never raises
    return len(found) > 1 or "dataset_dict.json" in found


def as_hub_id(name: str) -> re.Match[str] | None:
    """What is on disk wins. A file's name is a valid hub id too, but a missing file should be reported as one."""
    match = _HUB_ID.fullmatch(name)
    if not match:
        return None
    path = Path(name.partition(":")[0])
    if os.path.exists(name) or os.path.isfile(path) or has_extension(path, (*EXTENSIONS, ".txt", ".xls", ".zip")):  # noqa: PTH110, PTH113
        return None
    has_misspelt_extension = path.suffix and any(map(has_extension, path.parent.glob(f"{path.stem}.*")))
    return None if has_misspelt_extension else match


def is_files(source: object) -> bool:
    """Tell whether a source opens with no network, and without `datasets`, which takes seconds to import."""
    if not isinstance(source, str | os.PathLike):
        return False
    return not _is_saved_dataset(os.fspath(source)) and not as_hub_id(os.fspath(source))


def find_files(source: str | os.PathLike[str]) -> list[Path]:
    """List the files of all the splits of a name that `is_files`. It is refused if it stands for none."""
    splits = file_splits(os.fspath(source), lambda note: None, may_leave_out=True)
    return [path for files in splits.values() for path in files.paths]


def file_splits(name: str, note: Note, may_leave_out: bool) -> dict[str | None, Files]:
    """Give a name's files by split. Unless `may_leave_out`, it is refused where names would leave data unread."""
    if not name.strip():
        raise InputError("the name of the data is empty; give a file, a folder, a glob or a hub id")
    if "://" in name:
        raise InputError(
            f"{without_credentials(name)} is a URL; download the file first, or give a hub id such as rajpurkar/squad"
        )
    root = path = local_path(name)
    workbook, _, sheet = str(path).rpartition(":")  # as in book.xlsx:Sheet2
    try:
        if path.is_file():
            return {None: Files([path])}
        if path.is_dir():
            files = _folder_files(path, note, may_leave_out)
        elif path.exists():
            raise InputError(f"{name} is a pipe or a device, and data is read more than once; save it as a file")
        elif workbook and Path(workbook).is_file():
            return {None: Files([Path(workbook)], sheet)}
        elif WILDCARD.search(name):
            matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207  Path.glob takes no absolute one
            files = _in_order([match for match in matches if match.is_file() and not _is_passed_over(match.name)])
            if not files:
                raise InputError(f"no file matches {path}; check the pattern")
            # Splits are read from the names below the pattern's fixed start, and not from the folders above it.
            root = Path(*itertools.takewhile(lambda part: not WILDCARD.search(part), path.parts))
        else:
            beside = sorted(other.name for other in path.parent.glob("*") if has_extension(other))
            raise InputError(f"{name} does not exist; {did_you_mean(path.name, beside, 'check the path')}")
    except OSError as error:
        raise InputError(f"{name[:200]} cannot be opened ({error.strerror}); check the path") from None
    return {split: Files(paths) for split, paths in _by_split(name, files, root, note, may_leave_out).items()}


def _folder_files(folder: Path, note: Note, may_leave_out: bool) -> list[Path]:
    """Give a folder's tables at any depth, or its prose if it has no table. A few texts beside tables are notes."""
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not _is_passed_over(name)]  # in place, so os.walk skips them
        files += [Path(parent, name) for name in names if not _is_passed_over(name)]
    files = _in_order([path for path in files if has_extension(path) or not re.match("(?i)readme|licen", path.name)])
    tables = [path for path in files if has_extension(path)]
    prose = [path for path in files if has_extension(path, PROSE_EXTENSIONS)]
    if not tables and not prose:
        extensions = ", ".join(EXTENSIONS + PROSE_EXTENSIONS)
        raise InputError(f"the folder {folder} has no file that ends in {extensions}; name the file itself")
    has_training_table = any(_split_of(path, folder)[0] == "train" for path in tables)
    if tables and len(prose) > len(tables) + 1 and not has_training_table and not may_leave_out:
        error = WhichFiles(f"{folder} has both prose ({names_of(prose)}) and tables ({names_of(tables)})")
        error.readings = {"To read the prose": {None: prose}, "To read the tables as one set": {None: tables}}
        raise error
    if others := sorted(set(files) - set(tables or prose)):
        note(f"{folder}: not read, for their extensions: {names_of(others)}")
    return tables or prose


def _by_split(name: str, files: list[Path], root: Path, note: Note, may_leave_out: bool) -> FilesBySplit:
    splits: FilesBySplit = {}
    topics = collections.defaultdict(set)  # the other words of a name, with the splits that have a file of that name
    for path in files:
        split, topic = _split_of(path, root)
        splits.setdefault(split, []).append(path)
        topics[topic].add(split)
    unnamed = splits.pop(None, [])
    if not splits:
        return {None: unnamed}
    unread = [path for path in unnamed if may_leave_out or _is_side_file(path, next(iter(splits.values()))[0])]
    if unread:
        note(f"{name}: not read, since their names give no split: {names_of(unread)}")
    unnamed = [path for path in unnamed if path not in unread]
    # test.csv is plainly a split, and so is squad_test.csv beside squad_train.csv. blood_test.csv may be a topic.
    plain = {split for topic, named in topics.items() if not topic or len(named) > 1 for split in named}
    if may_leave_out or not (unnamed or splits.keys() - plain - {"train"}):
        return splits

    named = "; ".join(f"{split}: {names_of(paths)}" for split, paths in splits.items())
    error = WhichFiles(f"the files of {name} may be splits ({named}), or have such words in their names by chance")
    everything = [path for path in files if path not in unread]
    error.readings = {f"To read all {len(everything):,} files as one set": {None: everything}}
    if not unnamed:
        error.readings["To keep the named splits"] = splits
        raise error
    error.cause = f"some files of {name} are named as splits ({named}) and others are not ({names_of(unnamed)})"
    error.readings["To keep the named splits, and leave the other files out"] = splits
    with_others = splits | {"train": splits.get("train", []) + unnamed}
    error.readings["To keep the named splits, and train on the other files too"] = with_others
    raise error


def _split_of(path: Path, root: Path) -> tuple[str | None, frozenset[str]]:
    """Give the split in a file's name, or else in the nearest folder's under `root`, and that name's other words.

    train-00001.parquet, squad_train.json, trainset.csv and train/a.csv are train; pretrain.json, contest.csv and
    train_test.csv are in no split.
    """
    for part in reversed(path.relative_to(root).parts):
        if named := {_SPLIT_WORDS[word] for word in _words(part) if word in _SPLIT_WORDS}:
            others = _words(_NUMBERING.sub("", part)) - _SPLIT_WORDS.keys()
            return named.pop() if len(named) == 1 else None, frozenset(others)
    return None, frozenset()


def _words(name: str) -> set[str]:
    return {_COMPOUND_END.sub("", word.lower()) for word in _WORDS.findall(name)} - {""}


def _is_side_file(path: Path, data: Path) -> bool:
    """Tell whether a JSON file only describes `data`, as stats.json does: it has neither its nor any usual column."""
    with contextlib.suppress(InputError, StopIteration):
        if path.suffix == ".json":
            own, others = (next(Files([file]).rows(SourceSpec(), lambda note: None)).fields for file in (path, data))
            names = own.keys() - {"id"}
            return bool(names) and not count_names(names) and names.isdisjoint({*others, "paragraphs"})
    return False


def _is_passed_over(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "_SUCCESS")) or name in _METADATA  # ~$ marks an open workbook


def _in_order(files: list[Path]) -> list[Path]:
    """Sort by name, with part-2 before part-10."""
    return sorted(files, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))

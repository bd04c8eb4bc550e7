"""What `--data` names, as a stream of rows.

Opening a source only finds its files and its split. Rows are parsed when they are asked for and are not kept, so
each use of them is a pass of its own.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

import sftlib.data
from sftlib.data.readers import folders, hub
from sftlib.data.readers.files import Files
from sftlib.data.readers.nested import flatten
from sftlib.data.readers.objects import Objects, Table, as_part
from sftlib.data.readers.prose import is_prose_name
from sftlib.data.readers.row import NO_HINTS, Hints, Remarks, Row
from sftlib.data.readers.splits import Term, choose_split, parse_split
from sftlib.errors import InputError, did_you_mean
from sftlib.paths import without_credentials

__all__ = ["SAMPLE", "WILDCARD", "Row", "Source", "open_source"]

SAMPLE = Path(sftlib.data.__file__).parent / "sample"

WILDCARD = re.compile(r"[*?[]")

Part = Files | Table | Objects  # one whole split, before any slice is taken


class WhichFiles(InputError):
    """A folder or a glob can be read in several ways, and naming its files chooses one."""

    readings: dict[str, dict[str | None, list[Path]]]  # by the words for each, the files of its splits


@dataclass
class Source:
    """One split of a source, cut to its slice."""

    name: str
    splits: tuple[str, ...]  # all the named splits of the source; none for a plain file
    chosen: list[tuple[Part, Term]] = field(repr=False)  # one for each term of a split such as train+test
    notes: list[str]  # things to tell the user; reading adds to them
    label: str = ""  # its short name, in metrics
    own: dict[str, Any] = field(default_factory=dict, repr=False)  # the settings of its mapping

    @property
    def origins(self) -> list[str]:
        """What its rows' places start with: each file's path, or the name of a table."""
        return [origin for part, _ in self.chosen for origin in part.origins]

    def fingerprint(self) -> str:
        """Hash the content and the slice, wherever the data lies. Each call reads the content afresh."""
        checksum = xxhash.xxh3_128()
        for part, term in self.chosen:
            checksum.update(f"[{term.start}:{term.stop}]".encode())
            for chunk in part.content():
                checksum.update(chunk)
        return checksum.hexdigest()

    def rows(self, hints: Hints = NO_HINTS) -> Iterator[Row]:
        """Give every row in order, those that could not be parsed included. May be called again."""
        remarks = Remarks()
        for part, term in self.chosen:
            start, stop = term.bounds(functools.partial(_count_rows, part, hints))
            for row in itertools.islice(flatten(part.rows(lambda note: self.keep_notes([note]), hints)), start, stop):
                for remark in row.remarks:
                    remarks.add(remark, row.place)
                yield row
        self.keep_notes(remarks.notes())

    def copy(self) -> "Source":
        """Give a source whose reading adds nothing to these notes, and which shares what is known of the files."""
        return replace(self, notes=list(self.notes))

    def keep_notes(self, notes: list[str]) -> None:
        """Add `notes` to the source's own, without those that an earlier pass gave."""
        self.notes += [note for note in notes if note not in self.notes]


def _count_rows(part: Part, hints: Hints) -> int:
    return sum(1 for _ in flatten(part.rows(lambda note: None, hints)))


def open_source(source: Any, split: str | None, *, offline: bool = False, has_old_rules: bool = False) -> Source:
    """Find a file, folder, glob, hub id or Python object and its split, without parsing any row.

    A source with no named splits serves as whichever is asked for. `split=None` asks for the one to validate on.
    """
    terms = parse_split(split)
    notes: list[str] = []
    if isinstance(source, str | os.PathLike):
        name = str(os.fspath(source))
        found = _find(name, offline, notes, has_old_rules)
    else:
        name = "the list" if isinstance(source, list | tuple) else f"the {type(source).__name__}"
        found = _in_memory(name, source)
    if isinstance(found, dict):
        chosen = [(found[choose_split(term.name, found, name)], term) for term in terms]
        return Source(name, tuple(found), chosen, notes)
    if len({term.name for term in terms}) > 1:
        raise InputError(f"{name} has no named splits, so {split} would read it twice; ask for one split")
    return Source(name, (), [(found, term) for term in terms], notes)


def _find(name: str, offline: bool, notes: list[str], may_leave_out: bool) -> Part | dict[str, Part]:
    """Give a name's splits, or one part if it has none. What is on disk wins over a hub id.

    Unless `may_leave_out`, a folder is refused where its files' names would leave some of the data unread.
    """
    if not name.strip():
        raise InputError("the name of the data is empty; give a file, a folder, a glob or a hub id")
    if "://" in name:
        raise InputError(
            f"{without_credentials(name)} is a URL; download the file first, or give a hub id such as rajpurkar/squad"
        )
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path.expanduser raises on an unknown user
    workbook, _, sheet = str(path).rpartition(":")  # as in book.xlsx:Sheet2
    try:
        if path.is_dir():
            if hub.is_saved_dataset(path):
                return _in_memory(name, hub.load_saved(path))
            return _file_splits(name, _data_files(path, notes, may_leave_out), path, notes, may_leave_out)
        if path.is_file():
            return Files([path])
        if path.exists():
            raise InputError(f"{name} is a pipe or a device, and data is read more than once; save it as a file")
        if workbook and Path(workbook).is_file():
            return Files([Path(workbook)], sheet)
    except OSError as error:
        raise InputError(f"{name[:200]} cannot be opened ({error.strerror}); check the path") from None
    if WILDCARD.search(name):
        # Splits are read from the names below the pattern's fixed start, and not from the folders above it.
        root = Path(*itertools.takewhile(lambda part: not WILDCARD.search(part), path.parts))
        return _file_splits(name, folders.glob_files(str(path)), root, notes, may_leave_out)
    if hub_id := _as_hub_id(name):
        return _in_memory(name, hub.load_from_hub(hub_id["id"], hub_id["config"], offline=offline))
    raise _missing(name, path)


def _as_hub_id(name: str) -> re.Match[str] | None:
    """A file's name is a valid hub id too, but a missing file should be reported as one."""
    hub_id = hub.HUB_ID.fullmatch(name)
    if not hub_id or folders.is_data_name(hub_id["id"]) or name.lower().endswith((".txt", ".xls", ".zip")):
        return None
    path = Path(hub_id["id"])
    if path.suffix and any(folders.is_data_name(other.name) for other in path.parent.glob(f"{path.stem}.*")):
        return None  # its extension is misspelt
    return hub_id


def is_files(source: Any) -> bool:
    """Whether it is opened with no network, and without the `datasets` library, which takes seconds to import."""
    if not isinstance(source, str | os.PathLike):
        return False
    name = str(os.fspath(source))
    path = os.path.expanduser(name)  # noqa: PTH111  unlike pathlib's, these functions never raise
    if os.path.isdir(path):  # noqa: PTH112
        return not hub.is_saved_dataset(Path(path))
    return os.path.exists(path) or os.path.isfile(path.rpartition(":")[0]) or not _as_hub_id(name)  # noqa: PTH110, PTH113


def find_files(source: str | os.PathLike[str]) -> list[Path]:
    """List the files of all the splits of a name that `is_files`. It is refused if it stands for none."""
    found = _find(str(os.fspath(source)), True, [], may_leave_out=True)
    parts = found.values() if isinstance(found, dict) else [found]
    return [Path(origin) for part in parts for origin in part.origins]


def _missing(name: str, path: Path) -> InputError:
    beside = sorted(other.name for other in path.parent.glob("*") if folders.is_data_name(other.name))
    return InputError(f"{name} does not exist; {did_you_mean(path.name, beside, 'check the path')}")


def _data_files(folder: Path, notes: list[str], may_leave_out: bool) -> list[Path]:
    """Choose a folder's tables, or its prose if it has no table. A few text files beside tables are notes on them."""
    files = folders.folder_files(folder)
    tables = [path for path in files if folders.is_data_name(path.name)]
    prose = [path for path in files if is_prose_name(path)]
    if (
        tables
        and len(prose) > len(tables) + 1
        and not may_leave_out
        and "train" not in folders.by_split(tables, folder)
    ):
        error = WhichFiles(f"{folder} has both prose ({folders.listed(prose)}) and tables ({folders.listed(tables)})")
        error.readings = {"To read the prose": {None: prose}, "To read the tables as one set": {None: tables}}
        raise error
    if others := sorted(set(files) - set(tables or prose)):
        notes.append(f"{folder}: not read, for their extensions: {folders.listed(others)}")
    return tables or prose


def _file_splits(
    name: str, files: list[Path], root: Path, notes: list[str], may_leave_out: bool
) -> Part | dict[str, Part]:
    """Group the files by the splits in their names. If no name gives one, all the files are one part."""
    splits = folders.by_split(files, root)
    unnamed = splits.pop(None, [])
    if not splits:
        return Files(unnamed)
    if unnamed and not may_leave_out:
        named = "; ".join(f"{split}: {folders.listed(paths)}" for split, paths in splits.items())
        error = WhichFiles(
            f"some files of {name} are named as splits ({named}) and others are not ({folders.listed(unnamed)})"
        )
        error.readings = {
            f"To read all {len(files):,} files as one set": {None: files},
            "To keep the named splits, and leave the other files out": splits,
            "To keep the named splits, and train on the other files too": splits
            | {"train": splits.get("train", []) + unnamed},
        }
        raise error
    if unnamed:
        notes.append(f"{name}: not read, since their names give no split: {folders.listed(unnamed)}")
    return {str(split): Files(paths) for split, paths in splits.items()}


def _in_memory(name: str, data: Any) -> Part | dict[str, Part]:
    """A mapping, such as a `DatasetDict`, holds named splits. Anything else is one part."""
    if isinstance(data, Mapping):
        return {str(split): as_part(f"{name}, split {split}", rows) for split, rows in data.items()}
    return as_part(name, data)

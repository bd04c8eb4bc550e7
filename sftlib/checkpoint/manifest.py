"""manifest.json: what a checkpoint or an export holds, and the proof that it is whole.

It has two kinds of checksum. Those of `files` are of the bytes on disk, and find a file that was cut short or changed.
Those of `tensors` were taken of the live tensors, and find a restore that puts other values in memory.
"""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import xxhash
import yaml

from sftlib.checkpoint import atomic, layout
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.paths import stays_inside
from sftlib.version import __version__

FORMAT_VERSION = 2
_READ_BYTES = 2**22

MODEL_CARD = "README.md"  # its owner's to edit, so a change to it is no damage

Files = dict[str, dict[str, Any]]  # by path within the folder: size and xxh3_128


class Damaged(InputError):
    """A folder that is not as it was written."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The fields' names are the file's keys. The file also has a `checksum` of the rest of itself."""

    format_version: int = FORMAT_VERSION
    written_by: str = f"sftlib {__version__}"
    kind: Literal["checkpoint", "export"]
    step: int | None  # None for the export of a model that no run's manifest came with
    # A checkpoint's `RunRecord`, or an export's `precision`, `on_grid`, `qat_grid` and `last_step`.
    run: dict[str, Any] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    tensors: dict[str, dict[str, str]] = field(default_factory=dict)  # checksums of the "weights" and the "optimizer"

    @property
    def last_step(self) -> int:
        """Where the run had got to. That is past `step` for a final/ that holds the best step and not the last."""
        return self.run.get("last_step", self.step or 0)

    def write(self, folder: Path) -> None:
        content = dataclasses.asdict(self)
        content["checksum"] = _content_checksum(content)
        atomic.write_text(folder / layout.MANIFEST, json.dumps(content, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Checks only the manifest itself. `read_verified` also checks the files that it lists."""
        try:
            content = json.loads((folder / layout.MANIFEST).read_bytes())
            version = content["format_version"]
            checksum = content.pop("checksum", None)
            is_newer = version > FORMAT_VERSION
        except FileNotFoundError:
            raise Damaged(f"{folder} is incomplete: it has no {layout.MANIFEST}") from None
        except OSError as error:
            raise InputError(f"cannot read {folder / layout.MANIFEST}: {error.strerror}") from error
        except (ValueError, TypeError, KeyError):
            raise Damaged(f"{folder} is damaged: {layout.MANIFEST} cannot be read") from None
        if is_newer:  # before the checksum, which a newer format may compute otherwise
            raise InputError(
                f"{folder} has format version {version}, and sftlib {__version__} reads up to version "
                f"{FORMAT_VERSION}; upgrade sftlib to open it"
            )
        if checksum != _content_checksum(content):
            raise Damaged(f"{folder} is damaged: {layout.MANIFEST} has changed since it was written")
        return cls(**content)


def read_model_settings(checkpoint: Path) -> dict[str, Any]:
    """The content of its model.yaml."""
    return yaml.safe_load((checkpoint / layout.MODEL_SETTINGS).read_text())


def checksum_files(folder: Path, paths: Iterable[Path]) -> Files:
    """Flush the files to disk, and give their entries in the manifest."""
    files = {}
    for path in sorted(paths):
        if path.is_file():
            atomic.flush(path)
            files[path.relative_to(folder).as_posix()] = {"size": path.stat().st_size, "xxh3_128": _file_checksum(path)}
    return files


def read_verified(folder: Path, ranks: Ranks = Ranks()) -> Manifest:
    """The manifest, once every file is found to be as written. Each file is read by one rank."""
    manifest = ranks.run_on_all(lambda: Manifest.read(folder))[0]
    checked = [(name, entry) for name, entry in manifest.files.items() if name != MODEL_CARD]
    largest_first = sorted(checked, key=lambda item: -item[1]["size"])
    own = dict(largest_first[ranks.rank :: ranks.size])  # dealt in turn, so that each rank reads about as much
    ranks.run_on_all(lambda: _require_as_written(folder, own))
    return manifest


def added_files(folder: Path) -> list[Path]:
    """Those that someone has put in since it was written, by their paths within it."""
    own = {*Manifest.read(folder).files, layout.MANIFEST}
    found = [path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    return [path for path in found if path.as_posix() not in own]


def is_as_written(folder: Path, name: str) -> bool:
    """Whether sftlib wrote this file, and nobody has edited it."""
    try:
        return Manifest.read(folder).files[name]["xxh3_128"] == _file_checksum(folder / name)
    except (Damaged, KeyError, OSError):
        return False


def has_foreign_work(folder: Path) -> bool:
    """Whether a file has been added or edited since it was written. Weights are judged by their size alone."""
    try:
        files = Manifest.read(folder).files
    except Damaged:
        return folder.exists()  # with no manifest to compare with, any of it may be someone's work
    for path in folder.rglob("*"):
        if not path.is_file() or path == folder / layout.MANIFEST:
            continue
        entry = files.get(path.relative_to(folder).as_posix())
        if entry is None or entry["size"] != path.stat().st_size:
            return True
        if path.suffix != ".safetensors" and entry["xxh3_128"] != _file_checksum(path):
            return True
    return False


def _require_as_written(folder: Path, files: Files) -> None:
    for name, entry in files.items():
        path = folder / name
        if not stays_inside(name) or not path.is_file():
            raise Damaged(f"{folder} is incomplete: {name} is missing")
        size = path.stat().st_size
        if size != entry["size"]:
            raise Damaged(f"{folder} is damaged: {name} has {size:,} bytes, not {entry['size']:,}")
        try:
            if _file_checksum(path) != entry["xxh3_128"]:
                raise Damaged(f"{folder} is damaged: {name} does not match its checksum")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error


def _file_checksum(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def _content_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())

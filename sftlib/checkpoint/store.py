"""Stored checkpoints and exports, on a file system that every rank can see: checking, publishing and removing them.

Each has a manifest, which proves that sftlib wrote it and that it is whole. Nothing here deletes a file that no
manifest lists. `run_folder.py` decides what to keep.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import xxhash

from sftlib.checkpoint import atomic, layout
from sftlib.console import warn
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.hashing import file_checksum
from sftlib.paths import stays_inside
from sftlib.version import __version__

FORMAT_VERSION = 2

Files = dict[str, dict[str, int | str]]  # by path within the folder: size and xxh3_128


class Damaged(InputError):
    """A folder that is not as it was written."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The fields' names are the keys of manifest.json, which also has a `checksum` of the rest of itself.

    The checksums of `files` are of the bytes on disk, and find a file that was cut short or changed. Those of `tensors`
    were taken of the live tensors, and find a restore that puts other values in memory.
    """

    format_version: int = FORMAT_VERSION
    written_by: str = f"sftlib {__version__}"
    kind: Literal["checkpoint", "export"]
    step: int | None  # None for the export of a model that no run's manifest came with
    run: dict[str, Any] = field(default_factory=dict)  # a checkpoint's `RunRecord`, or how an export was made
    files: Files = field(default_factory=dict)
    tensors: dict[str, dict[str, str]] = field(default_factory=dict)  # checksums of the "weights" and the "optimizer"

    @property
    def last_step(self) -> int:
        """Where the run had got to. That is past `step` for a final/ that holds the best step and not the last."""
        return self.run.get("last_step", self.step or 0)

    def write(self, folder: Path) -> None:
        content = asdict(self)
        content["checksum"] = _content_checksum(content)
        atomic.write_text(folder / layout.MANIFEST, json.dumps(content, indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Check only the manifest itself. `read_verified` also checks the files that it lists."""
        try:
            content = json.loads((folder / layout.MANIFEST).read_bytes())
            version = content["format_version"]
            checksum = content.pop("checksum", None)
            is_newer = version > FORMAT_VERSION
        except (FileNotFoundError, NotADirectoryError):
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

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Give None for a folder that is not known to be sftlib's, and so is never deleted or replaced."""
        try:
            return cls.read(folder)
        except Damaged:
            return None

    def has_as_written(self, folder: Path, name: str) -> bool:
        """Whether sftlib wrote this file, and nobody has edited it."""
        path = folder / name
        return name in self.files and path.is_file() and self.files[name]["xxh3_128"] == _file_checksum(path)

    def added_files(self, folder: Path) -> list[str]:
        """List the files that someone has put in since it was written, by their paths within it."""
        found = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
        return sorted({path.relative_to(folder).as_posix() for path in found} - {*self.files, layout.MANIFEST})


def checksum_files(folder: Path, paths: Iterable[Path]) -> Files:
    """Flush the files to disk, which only the node that wrote them can do, and give their entries in the manifest."""
    files: Files = {}
    for path in filter(Path.is_file, paths):
        atomic.flush(path)
        files[path.relative_to(folder).as_posix()] = {"size": path.stat().st_size, "xxh3_128": _file_checksum(path)}
    return files


def read_verified(folder: Path, ranks: Ranks = Ranks()) -> Manifest:
    """Give the manifest, once every file is found to be as written."""
    manifest = ranks.run_on_all(lambda: Manifest.read(folder))[0]
    require_as_written(folder, manifest, [name for name in manifest.files if name != layout.MODEL_CARD], ranks)
    return manifest


def require_as_written(folder: Path, manifest: Manifest, names: list[str], ranks: Ranks) -> None:
    """Each file is read by one rank."""
    by_size = sorted(names, key=lambda name: manifest.files[name]["size"])

    def check_share() -> None:
        for name in by_size[ranks.rank :: ranks.size]:  # dealt in turn, so that each rank reads about as much
            if not stays_inside(name) or not (folder / name).is_file():
                raise Damaged(f"{folder} is incomplete: {name} is missing")
            if not manifest.has_as_written(folder, name):
                raise Damaged(f"{folder} is damaged: {name} has been cut short or changed")

    ranks.run_on_all(check_share)


def has_foreign_work(folder: Path) -> bool:
    """Whether anything in it is not as sftlib wrote it."""
    manifest = Manifest.find(folder)
    if manifest is None or manifest.added_files(folder):
        return folder.exists()
    return not all(manifest.has_as_written(folder, name) for name in manifest.files if (folder / name).exists())


def _file_checksum(path: Path) -> str:
    try:
        return file_checksum(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _content_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


class Draft:
    """A hidden folder that the ranks fill together, and that then appears as `target` with a manifest.

    Every rank must make the same calls. If one fails on any rank, it raises on all and the folder is deleted.
    """

    def __init__(self, target: Path, ranks: Ranks) -> None:
        self.target, self.ranks = target, ranks
        self.folder = ranks.run_on_rank0(atomic.writing(target)(lambda: atomic.begin(target)))
        self._files: Files = {}

    def write(self, fill: Callable[[Path], Iterable[Path]]) -> None:
        """Have each rank call `fill` with the folder. It gives the paths that it has written there."""

        @atomic.writing(self.target)
        def work() -> Files:
            return checksum_files(self.folder, fill(self.folder))

        try:
            for files in self.ranks.run_on_all(work):
                self._files |= files
        except Exception:
            if self.ranks.rank == 0:
                atomic.delete(self.folder)
            raise

    def write_on_rank0(self, fill: Callable[[Path], Iterable[Path]]) -> None:
        self.write(fill if self.ranks.rank == 0 else lambda _: ())

    def publish(self, manifest: Manifest) -> None:
        """Write the manifest last, so that a folder which has one had all its files."""

        def finish(folder: Path) -> list[Path]:
            replace(manifest, files=dict(sorted(self._files.items()))).write(folder)
            added = _added_files(self.target)
            _keep_beside(self.target, [name for name in added if name in self._files])
            for name in set(added) - self._files.keys():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.target / name, folder / name, follow_symlinks=False)
            atomic.publish(folder, self.target)
            return []

        self.write_on_rank0(finish)


def remove(checkpoint: Path) -> None:
    """Delete only what sftlib wrote. Without a manifest that cannot be told, so nothing is deleted."""
    if Manifest.find(checkpoint):
        _keep_beside(checkpoint, _added_files(checkpoint))
        atomic.delete(atomic.hide(checkpoint))


def _added_files(folder: Path) -> list[str]:
    """List the user's files in a folder that is about to go. Those behind a link stay where they are."""
    manifest = Manifest.find(folder)
    return manifest.added_files(folder) if manifest and not folder.is_symlink() else []


def _keep_beside(checkpoint: Path, names: list[str]) -> None:
    kept = layout.unused(checkpoint.with_name(f"kept-from-{checkpoint.name}"))
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (checkpoint / name).rename(kept / name)
    if names:
        warn(f"{checkpoint} is being replaced or removed, so the files that were added to it are now in {kept}")


def copy(source: Path, target: Path) -> None:
    """Copy a checkpoint or an export. Where both are on one disk, they share their tensors' files."""

    def link_or_copy(file: str, copied: str) -> None:
        with contextlib.suppress(OSError):
            if file.endswith(".safetensors"):
                return os.link(file, copied)
        shutil.copy2(file, copied)

    with atomic.writing(target), atomic.staging(target) as staged:
        shutil.copytree(source, staged, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)


def step_of(folder: Path) -> int:
    """Give the step that a checkpoint or an export holds, or 0 if that is not known."""
    manifest = Manifest.find(folder)
    return (manifest and manifest.step) or 0


def standing_final(run: Path) -> Manifest | None:
    """Give the manifest of the run's finished model, unless the run has gone on since."""
    final = Manifest.find(run / layout.FINAL)
    if final and final.last_step == max(layout.checkpoints(run), default=final.last_step):
        return final
    return None


def weights_after(run: Path, step: int) -> list[Path]:
    later = [path for saved, path in layout.checkpoints(run).items() if saved > step]
    if step_of(run / layout.FINAL) > step:
        later.append(run / layout.FINAL)
    return later


def set_aside(run: Path, folder: Path) -> Path:
    """Move `folder` out of the run's way, and give its new path."""
    return Path(shutil.move(folder, aside_path(run, folder.name)))  # a linked checkpoints/ may be on another disk


def aside_path(run: Path, name: str) -> Path:
    """Give a free place for what is to make room, such as set-aside/final and then set-aside/final.1."""
    (run / layout.SET_ASIDE).mkdir(exist_ok=True)
    return layout.unused(run / layout.SET_ASIDE / name)

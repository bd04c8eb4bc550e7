"""Make a folder appear whole or not at all, even if the process is killed or the power fails.

A writer calls `begin`, fills the folder that it gets, and calls `publish`, or `abandon` if it fails. A rename within a
folder is atomic, so all that a kill can leave is a hidden sibling: `.NAME.sftlib.partial` or `.NAME.sftlib.deleted`.
A folder that exists and is empty is filled from within, with the files that make it loadable last.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from sftlib.errors import SftlibError

# In a folder that is otherwise empty: what an export that was killed left, and what a new file system starts with.
_NO_CONTENT = re.compile(r"\.sftlib(-\w+)?\.partial|lost\+found")
_WRITTEN_LAST = ("config.json", "adapter_config.json", "manifest.json")  # without which nothing loads a folder


def is_empty(folder: Path) -> bool:
    return folder.is_dir() and all(_NO_CONTENT.fullmatch(path.name) for path in folder.iterdir())


def staging_path(target: Path) -> Path:
    """Where `target` is written before it appears. A rename cannot cross file systems, so that is close by."""
    if is_empty(target):  # it may be a mount point, which cannot be replaced
        return target / ".sftlib.partial"
    return target.with_name(f".{target.name}.sftlib.partial")


def begin(target: Path) -> Path:
    """An empty folder to write `target` into."""
    abandon(target)
    staging_path(target).mkdir(parents=True)
    return staging_path(target)


def abandon(target: Path) -> None:
    _delete(staging_path(target))


def publish(target: Path) -> None:
    """Rename the staged folder, whose files are flushed, into place. What was there is deleted only afterwards."""
    staged = staging_path(target)
    for folder, _, _ in os.walk(staged):
        flush(Path(folder))
    if staged.parent == target:
        _move_up(staged)
        return
    old = None
    if target.exists():  # a rename cannot replace a folder that has files
        old = _hide(target)
    staged.rename(target)
    flush(target.parent)
    if old:
        _delete(old)


def _move_up(staged: Path) -> None:
    names = sorted(path.name for path in staged.iterdir())
    for name in [name for name in names if name not in _WRITTEN_LAST] + [n for n in _WRITTEN_LAST if n in names]:
        (staged / name).rename(staged.parent / name)
    staged.rmdir()
    flush(staged.parent)


@contextlib.contextmanager
def scratch(target: Path) -> Iterator[Path]:
    """A temporary folder on the file system that `target` is to be on, as the system's own may be too small."""
    parent = target if is_empty(target) else target.parent
    with writing(target):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".sftlib-", suffix=".partial", dir=parent))
    try:
        yield folder
    finally:
        _delete(folder)


def write_text(path: Path, text: str, is_private: bool = False) -> None:
    """Replace one file, so that a reader finds either the old text or the new. It never writes through a link."""
    staged = path.with_name(f".sftlib-{secrets.token_hex(4)}.partial")
    try:
        descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if is_private else 0o666)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        flush(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill cannot leave half of it under its name."""
    _delete(_hide(folder))


def clear_leftovers(parent: Path, names: str) -> None:
    """Delete what a killed writer left of the folders whose `names` match. Only the lock's holder may call this."""
    for path in parent.glob(".*"):
        if re.fullmatch(rf"\.({names})(\.sftlib)?\.(partial|deleted)", path.name):
            _delete(path)


def flush(path: Path) -> None:
    """Return once a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        syncs_only_files = path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)  # as some file systems do
        if not syncs_only_files:
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a full disk or an unwritable folder into one message. It also serves as a decorator."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        # safetensors has no `strerror`, and quotes the system's reason at the end of its own message.
        cause = getattr(error, "strerror", None) or str(error).rpartition("I/O error: ")[2]
        raise SftlibError(
            f"cannot write {target}: {cause}. Earlier checkpoints are untouched; "
            "free some space or fix the folder's permissions, then run again (with --auto-resume, for training)"
        ) from error


def _hide(folder: Path) -> Path:
    hidden = folder.with_name(f".{folder.name}.sftlib.deleted")
    _delete(hidden)
    return folder.rename(hidden)


def _delete(folder: Path) -> None:
    """Of a link, only the link."""
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)

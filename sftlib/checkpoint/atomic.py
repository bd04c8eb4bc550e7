"""Make a file or a folder appear whole or not at all, even if the process is killed or the power fails.

A rename within a folder is atomic, so all that a kill can leave is a hidden sibling: `.NAME.sftlib.partial` or
`.NAME.sftlib.deleted`. A folder that exists and is empty is filled from within, as it may be a mount point.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from sftlib.errors import SftlibError

# In a folder that is otherwise empty: what an export that was killed left, and what a new file system starts with.
_NO_CONTENT = re.compile(r"\.sftlib(-\w+)?\.partial|lost\+found")
_MOVED_LAST = {"config.json": 1, "adapter_config.json": 1, "manifest.json": 2}  # without which nothing loads a folder


def is_empty(folder: Path) -> bool:
    return folder.is_dir() and all(_NO_CONTENT.fullmatch(path.name) for path in folder.iterdir())


def begin(target: Path) -> Path:
    """Make the empty folder that `publish` turns into `target`."""
    staged = abandon(target)
    staged.mkdir(parents=True)
    return staged


def abandon(target: Path) -> Path:
    """Delete the folder that `target` is written in before it appears, and give its path."""
    staged = target / ".sftlib.partial" if is_empty(target) else target.with_name(f".{target.name}.sftlib.partial")
    delete(staged)
    return staged


def publish(staged: Path, target: Path) -> None:
    """Flush the `staged` folder and rename it into place. What was there is deleted only afterwards."""
    for path in [staged, *staged.rglob("*")]:
        if not path.is_symlink():
            flush(path)
    if staged.parent == target:
        for path in sorted(staged.iterdir(), key=lambda path: _MOVED_LAST.get(path.name, 0)):
            path.rename(target / path.name)
        staged.rmdir()
        flush(target)
        return
    old = hide(target) if target.exists() else None  # a rename cannot replace a folder that has files
    staged.rename(target)
    flush(target.parent)
    if old:
        delete(old)


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """Give a folder to fill, which becomes `target` unless the block raises."""
    staged = begin(target)
    try:
        yield staged
        publish(staged, target)
    finally:
        delete(staged)


@contextlib.contextmanager
def scratch(target: Path) -> Iterator[Path]:
    """Give a temporary folder on the file system that `target` is to be on, as the system's own may be too small."""
    parent = target if is_empty(target) else target.parent
    with writing(target):
        parent.mkdir(parents=True, exist_ok=True)
        temporary = TemporaryDirectory(prefix=".sftlib-", suffix=".partial", dir=parent, ignore_cleanup_errors=True)
    with temporary as folder:
        yield Path(folder)


def write_text(path: Path, text: str, is_private: bool = False) -> None:
    """Replace one file, so that a reader finds either the old text or the new. It never writes through a link."""
    staged = path.with_name(f".sftlib-{secrets.token_hex(4)}.partial")
    try:
        staged.touch(0o600 if is_private else 0o666, exist_ok=False)
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")
        flush(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def hide(folder: Path) -> Path:
    """Rename a folder that is to be deleted, so that a kill cannot leave half of it under its name."""
    hidden = folder.with_name(f".{folder.name}.sftlib.deleted")
    delete(hidden)
    return folder.rename(hidden)


def delete(folder: Path) -> None:
    """Delete a folder if it is there. Of a link, only the link goes."""
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def clear_leftovers(parent: Path, names: str) -> None:
    """Delete what a killed writer left of the folders whose `names` match. Only the lock's holder may call this."""
    for path in parent.glob(".*"):
        if re.fullmatch(rf"\.({names})(\.sftlib)?\.(partial|deleted)", path.name):
            delete(path)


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

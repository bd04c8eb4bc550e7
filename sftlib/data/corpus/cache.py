"""A folder of entries that are written once, by one process, and checked whenever they are opened.

<cache>/<key>/                    the entry's files, and manifest.json with their checksums
<cache>/<key>.<machine>.partial/  an entry being written; renamed once it is whole
<cache>/<key>.lock                locked by the writer, until it is done or dies

An entry quotes rows, so only its user can read it. Several users may share the folder, each with entries of their own.
Whoever uses an entry holds a shared lock on its manifest, whose time of change is that of the entry's last use.
"""

import fcntl
import functools
import importlib.metadata
import json
import os
import re
import shutil
import socket
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import filelock
import xxhash

import sftlib.data
from sftlib.console import tell, waiting_for, warn
from sftlib.errors import InputError
from sftlib.hashing import file_checksum
from sftlib.locks import lock_for

DEFAULT_GB = 20
MANIFEST = "manifest.json"
_OWN_FOLDER = re.compile(r"(?P<key>[0-9a-f]{32})(\.(.+\.)?partial)?")  # anything else in the cache is the user's


class Entry:
    """An entry that is in use for as long as this object lives. The kernel lets go if the process dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with suppress(OSError):  # it is not there yet, or the cache is read-only
            descriptor = os.open(folder / MANIFEST, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(folder / MANIFEST)


def cache_folder() -> Path:
    """Return `$SFTLIB_CACHE`, or else `sftlib` in `$XDG_CACHE_HOME` or in `~/.cache`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sftlib")
    folder = Path(os.environ.get("SFTLIB_CACHE") or default)
    try:
        return folder.expanduser()
    except RuntimeError:  # as in a container whose user has no home
        raise InputError(f"there is no home folder for the cache {folder}; set SFTLIB_CACHE to a full path") from None


def cached(inputs: Mapping[str, object], write: Callable[[Path], None]) -> Entry:
    """Return the entry that `write` fills for these inputs. It is called only if no whole entry exists yet."""
    limit = _size_limit()
    key = xxhash.xxh3_128_hexdigest(json.dumps([_code_version(), os.getuid(), inputs], sort_keys=True).encode())
    folder = cache_folder() / key
    while True:
        entry = Entry(folder)  # held before it is checked, so that it cannot go in between
        if _is_whole(folder):
            return entry
        try:
            if entry_written := _write_or_wait(folder, write):
                _evict(folder.parent, limit)
                return entry_written
        except OSError as error:
            raise InputError(
                f"cannot write prepared data to the cache in {folder.parent}: {error}. "
                "Set SFTLIB_CACHE to a folder that you can write to and that has free space"
            ) from error


def _write_or_wait(folder: Path, write: Callable[[Path], None]) -> Entry | None:
    """Write the entry, or return None once another writer is done. All who waited then check it side by side."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = lock_for(folder.with_suffix(".lock"))
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        with waiting_for("another process is preparing the same data", tell), lock:
            return None
    with held:
        if not _is_whole(folder):
            _publish(folder, write)
        return Entry(folder)


def _publish(folder: Path, write: Callable[[Path], None]) -> None:
    """Fill a sibling folder and rename it, so that no reader sees half an entry."""
    partial = _partial(folder)
    shutil.rmtree(partial, ignore_errors=True)  # left by a writer that was killed
    partial.mkdir(mode=0o700)
    try:
        write(partial)
        (partial / MANIFEST).write_bytes(_manifest(partial, folder.name))
        for path in partial.iterdir():
            path.chmod(0o600)
        if folder.exists() and not _is_whole(folder):
            warn(f"the cached data in {folder} is damaged, so it is prepared again")
            shutil.rmtree(folder)
        partial.rename(folder)
    except OSError:
        if not _is_whole(folder):  # or else another machine was quicker, with the same content
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial(folder: Path) -> Path:
    """Each machine has its own, since on some file systems a lock keeps out only that machine's processes."""
    return folder.with_suffix(f".{socket.gethostname()}.partial")


def _manifest(folder: Path, key: str) -> bytes:
    """Return what the manifest of this folder should hold, going by the files that are in it now."""
    checksums = {}
    for path in sorted(folder.iterdir()):
        if path.name != MANIFEST and not path.name.startswith("."):  # file browsers and NFS leave hidden files
            checksums[path.name] = file_checksum(path)
    return json.dumps({"key": key, "xxh3_128": checksums}).encode()


def _is_whole(folder: Path) -> bool:
    try:
        is_listed = folder in folder.parent.iterdir()  # NFS would otherwise remember that it was missing
        return is_listed and (folder / MANIFEST).read_bytes() == _manifest(folder, folder.name)
    except OSError:
        return False


@functools.cache
def _code_version() -> str:
    """Return a hash that changes with any code that could read or encode a row differently."""
    digest = xxhash.xxh3_128()
    for path in sorted(Path(sftlib.data.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    for library in ("sftlib", "transformers", "tokenizers", "jinja2", "chardet", "openpyxl"):
        with suppress(importlib.metadata.PackageNotFoundError):  # a checkout that is not installed
            digest.update(importlib.metadata.version(library).encode())
    return digest.hexdigest()


def _size_limit() -> float:
    """Return `$SFTLIB_CACHE_GB` in bytes."""
    text = os.environ.get("SFTLIB_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"SFTLIB_CACHE_GB is {text!r}; set it to the cache's size limit in GB, such as 20, or to inf")


def _evict(cache: Path, limit: float) -> None:
    """Remove what has gone unused the longest. Entries in use stay, even if they alone are over the limit."""
    found = []
    for folder in cache.iterdir():
        with suppress(OSError):  # another process is removing it
            if (name := _OWN_FOLDER.fullmatch(folder.name)) and folder.stat().st_uid == os.getuid():
                folder.chmod(0o700)  # which an entry of sftlib 0.2.0 is not
                files = [path.stat() for path in folder.iterdir()]
                last_use = max((file.st_mtime_ns for file in files), default=0)
                found.append((last_use, sum(file.st_size for file in files), folder, cache / name["key"]))
    total = sum(size for _, size, _, _ in found)
    for _, size, folder, entry in sorted(found):
        if total <= limit:
            return
        with suppress(OSError), lock_for(entry.with_suffix(".lock")).acquire(timeout=0):  # unless it is being written
            with (folder / MANIFEST).open("a") as manifest:  # NFS gives an exclusive lock only to a writer
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)  # or is in use
                folder.rename(_partial(entry))  # so that no reader sees half an entry
            shutil.rmtree(_partial(entry))
            total -= size

"""A folder of entries that are written once, by one process, and checked whenever they are opened.

<cache>/<key>/                   the entry's files, and manifest.json with their checksums
<cache>/<key>.<writer>.partial/  an entry being written; renamed once it is whole
<cache>/<key>.lock               locked by the writer, until it is done or dies

An entry quotes rows, so only its user can read it. Several users may share the folder, each with entries of their own.
Whoever uses an entry holds a shared lock on its manifest, whose time of change is that of the entry's last use.
"""

import errno
import functools
import importlib.metadata
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash

import sftlib.data
from sftlib.console import warn
from sftlib.data.corpus.eviction import MANIFEST, Entry, evict, own_partial, remove_abandoned
from sftlib.data.corpus.progress import Progress
from sftlib.data.readers.files import file_checksum
from sftlib.errors import InputError
from sftlib.locks import lock_for

DEFAULT_GB = 20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a used-up quota, a limit on a file's size


def cache_folder() -> Path:
    """`$SFTLIB_CACHE`, or else `sftlib` in `$XDG_CACHE_HOME` or in `~/.cache`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sftlib")
    folder = Path(os.environ.get("SFTLIB_CACHE") or default)
    try:
        return folder.expanduser()
    except RuntimeError:  # as in a container whose user has no home
        raise InputError(f"there is no home folder for the cache {folder}; set SFTLIB_CACHE to a full path") from None


def size_limit() -> float:
    """`$SFTLIB_CACHE_GB`, in bytes."""
    text = os.environ.get("SFTLIB_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"SFTLIB_CACHE_GB is {text!r}; set it to the cache's size limit in GB, such as 20, or to inf")


def cached(inputs: dict[str, Any], write: Callable[[Path], None]) -> Entry:
    """The entry that `write` fills for these inputs. It is called only if no whole entry exists yet."""
    limit = size_limit()
    key = xxhash.xxh3_128_hexdigest(json.dumps([_code_version(), os.getuid(), inputs], sort_keys=True).encode())
    folder = cache_folder() / key
    while True:
        entry = Entry(folder)  # held before it is checked, so that it cannot go in between
        checked = _version_of(folder)
        if _is_whole(folder):
            return entry
        with _writer_lock(folder):
            if _version_of(folder) != checked:
                continue  # another process has written it. All who waited check it side by side, without the lock
            _write_entry(folder, write)
            entry = Entry(folder)
        evict(folder.parent, limit)
        return entry


def _version_of(entry: Path) -> tuple[int, int] | None:
    """It changes when the entry is written anew."""
    with suppress(OSError):
        os.listdir(entry.parent)  # noqa: PTH208  NFS may otherwise remember that the entry was missing
        return entry.stat().st_ino, entry.stat().st_ctime_ns
    return None


def _write_entry(entry: Path, write: Callable[[Path], None]) -> None:
    """Fill a sibling folder and rename it, so that no reader sees half an entry.

    The caller holds the lock, but on some file systems that keeps out only this machine's processes.
    """
    key = entry.name
    partial = own_partial(entry)
    try:
        remove_abandoned(entry.parent)
        shutil.rmtree(partial, ignore_errors=True)  # of a dead process that had this one's number
        partial.mkdir(mode=0o700)
        write(partial)
        (partial / MANIFEST).write_bytes(_manifest(partial, key))
        for path in partial.iterdir():
            path.chmod(0o600)
        if entry.exists() and not _is_whole(entry):
            warn(f"the cached data in {entry} is damaged, so it is prepared again")
            shutil.rmtree(entry)
        try:
            partial.rename(entry)
        except OSError:
            if not _is_whole(entry):  # or another machine was quicker, with the same content
                raise
    except OSError as error:
        names_the_entry = key in str(error)
        if error.errno in NO_ROOM or names_the_entry:  # anything else is a failure to read the data
            raise _unwritable(error) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@functools.cache
def _code_version() -> str:
    """Changes with any code that could read or encode a row differently, also between releases."""
    digest = xxhash.xxh3_128()
    for path in sorted(Path(sftlib.data.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    for library in ("sftlib", "transformers", "tokenizers", "jinja2", "chardet", "clevercsv", "openpyxl"):
        try:
            digest.update(importlib.metadata.version(library).encode())
        except importlib.metadata.PackageNotFoundError:  # run from a checkout that is not installed
            continue
    return digest.hexdigest()


def _manifest(folder: Path, key: str) -> bytes:
    """What the manifest of this folder should hold, going by the files that are in it now."""
    checksums = {}
    for path in sorted(folder.iterdir()):
        if path.name != MANIFEST and not path.name.startswith("."):  # file browsers and NFS leave hidden files
            checksums[path.name] = file_checksum(path)
    return json.dumps({"key": key, "xxh3_128": checksums}).encode()


def _is_whole(entry: Path) -> bool:
    try:
        return (entry / MANIFEST).read_bytes() == _manifest(entry, entry.name)
    except OSError:
        return False


@contextmanager
def _writer_lock(entry: Path) -> Iterator[None]:
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = lock_for(entry.with_suffix(".lock"))
        with Progress("Waiting for another process to prepare the same data") as progress:
            while not _acquire(lock):
                progress.advance(0)
    except OSError as error:
        raise _unwritable(error) from error
    try:
        yield
    finally:
        lock.release()


def _acquire(lock: filelock.BaseFileLock) -> bool:
    """Try for half a second only, so that the caller can show that it is still waiting."""
    try:
        lock.acquire(timeout=0.5)
    except filelock.Timeout:
        return False
    return True


def _unwritable(error: OSError) -> InputError:
    return InputError(
        f"cannot write prepared data to the cache in {cache_folder()}: {error}. "
        "Set SFTLIB_CACHE to a folder that you can write to and that has free space"
    )

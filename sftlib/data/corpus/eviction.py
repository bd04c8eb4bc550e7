"""Keep the cache under its size limit, by removing the entries that have gone unused the longest."""

import fcntl
import os
import re
import shutil
import socket
import time
import weakref
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

from sftlib.locks import lock_for

MANIFEST = "manifest.json"

# Anything else in the cache's folder is the user's.
_OWN_FOLDER = re.compile(r"[0-9a-f]{32}(\.partial)?")
_PARTIAL = re.compile(r"[0-9a-f]{32}\.(?P<machine>[0-9a-f]{8})-(?P<process>\d+)\.partial")
_MACHINE = xxhash.xxh32_hexdigest(socket.gethostname().encode())
_ABANDONED_SECONDS = 86400  # after which a writer on another machine counts as dead


class Entry:
    """An entry that is in use for as long as this object lives. The kernel lets go if the process dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with suppress(OSError):  # it is not there yet, or the cache is read-only
            descriptor = os.open(folder / MANIFEST, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            _lock(descriptor, exclusive=False)
            os.utime(folder / MANIFEST)


def own_partial(entry: Path) -> Path:
    return entry.with_suffix(f".{_MACHINE}-{os.getpid()}.partial")


def remove_abandoned(cache: Path) -> None:
    """What writers that were killed have left."""
    for folder in cache.glob("*.partial"):
        if match := _PARTIAL.fullmatch(folder.name):
            with suppress(OSError):
                has_died = match["machine"] == _MACHINE and not psutil.pid_exists(int(match["process"]))
                if has_died or time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(folder)


def evict(cache: Path, limit: float) -> None:
    """Entries in use stay, so the cache is over its limit for as long as they alone are."""
    found = []
    for folder in cache.iterdir():
        if _OWN_FOLDER.fullmatch(folder.name):
            with suppress(OSError):  # another process is removing it
                if folder.stat().st_uid != os.getuid():
                    continue
                folder.chmod(0o700)  # which an entry of sftlib 0.2.0 is not
                files = {path.name: path.stat() for path in folder.iterdir()}
                last_use = files[MANIFEST].st_mtime_ns if MANIFEST in files else 0
                found.append((last_use, folder, sum(file.st_size for file in files.values())))
    total = sum(size for _, _, size in found)
    for _, folder, size in sorted(found):
        if total <= limit:
            return
        with suppress(OSError):  # it is in use, or being written
            _remove(folder)
            total -= size


def _remove(folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    with lock_for(folder.with_suffix(".lock")).acquire(timeout=0):
        shutil.rmtree(partial, ignore_errors=True)  # left by a removal that was killed
        if folder == partial:
            return
        descriptor = os.open(folder / MANIFEST, os.O_RDWR)  # NFS gives an exclusive lock only to a writer
        try:
            _lock(descriptor, exclusive=True)
            folder.rename(partial)  # so that no reader sees half an entry
        finally:
            os.close(descriptor)
        shutil.rmtree(partial)


def _lock(descriptor: int, exclusive: bool) -> None:
    """A user waits for a removal, and a removal waits for nobody."""
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)

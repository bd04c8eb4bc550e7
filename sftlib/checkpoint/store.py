"""Where checkpoints are kept: locking a run's folder, and listing, publishing and removing what it holds.

The store is a file system that every rank can see. This file has the operations and no policy. `run_folder.py` decides
what to keep and where to resume, `writer.py` fills the folders that are published here, and `atomic.py`
makes each change safe against a kill.
"""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import filelock

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.manifest import Damaged, Manifest, added_files
from sftlib.checkpoint.record import RunRecord
from sftlib.console import warn
from sftlib.errors import InputError
from sftlib.locks import lock_for, seconds_to_outwait

LOCK_WAIT_SECONDS = 2


def lock(run: Path) -> filelock.BaseFileLock:
    """Become the folder's only writer. The lock ends with the process, however that ends."""
    held = lock_for(run / layout.LOCK)
    try:
        held.acquire(timeout=LOCK_WAIT_SECONDS + seconds_to_outwait(held))
    except filelock.Timeout:
        raise InputError(f"{run} is in use by a live run; stop that, or choose another --ckpt-folder") from None
    (run / layout.LOCK).touch()  # which the other ranks look for
    return held


def unlock(run: Path, held: filelock.BaseFileLock) -> None:
    """If the run wrote nothing, the lock's file goes too, so that the empty folder can be removed."""
    held.release()
    if not layout.is_run(run):
        (run / layout.LOCK).unlink(missing_ok=True)


def has_lock_file(run: Path) -> bool:
    """The folders are listed on the way down, as NFS may remember for a minute that a name was missing."""
    for folder in [*reversed(run.absolute().parents), run]:
        with contextlib.suppress(OSError):
            os.scandir(folder).close()
    return (run / layout.LOCK).exists()


def is_own(folder: Path) -> bool:
    """Whether sftlib wrote this checkpoint or export."""
    with contextlib.suppress(Damaged):
        return bool(Manifest.read(folder))
    return False


def foreign_files(run: Path) -> list[str]:
    """In a folder that is no run of sftlib's, what has a name that a run would write to or delete."""
    record = RunRecord.of_run(run)
    if not run.is_dir() or (record and "sftlib" in record.versions):
        return []
    if any(map(is_own, [*layout.checkpoints(run).values(), run / layout.FINAL])):
        return []
    # W&B starts before the record is written, so a run that was killed in between has only its file.
    patterns = [pattern for pattern in layout.RUN_FILES if pattern != layout.WANDB_RUN]
    found = [path for pattern in patterns for path in run.glob(pattern) if not path.is_dir()]
    folders = (layout.FINAL, f"{layout.CHECKPOINTS}/*", ".final.partial", ".final.deleted")
    found += [path for pattern in folders for path in run.glob(pattern)]
    return [path.relative_to(run).as_posix() for path in found]


def free_bytes(run: Path) -> int:
    return shutil.disk_usage(run / layout.CHECKPOINTS if (run / layout.CHECKPOINTS).is_dir() else run).free


def publish(target: Path, manifest: Manifest) -> None:
    """Make the folder that was staged with `atomic.begin(target)` appear as `target`.

    The manifest is written last, so a folder that has one had all its files.
    """
    staged = atomic.staging_path(target)
    manifest.write(staged)
    if is_own(target) and not target.is_symlink():
        for name in added_files(target):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if (staged / name).exists():  # sftlib now writes a file of that name itself
                _keep_beside(target, [name])
            else:
                shutil.copy2(target / name, staged / name, follow_symlinks=False)
    atomic.publish(target)


def remove(checkpoint: Path) -> None:
    """Delete only what sftlib wrote. Without a manifest that cannot be told, so nothing is deleted."""
    if not is_own(checkpoint):
        return
    if not checkpoint.is_symlink():
        _keep_beside(checkpoint, added_files(checkpoint))
    atomic.remove(checkpoint)


def _keep_beside(checkpoint: Path, names: list[Path]) -> None:
    if not names:
        return
    kept = _unused(checkpoint.with_name(f"kept-from-{checkpoint.name}"))
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (checkpoint / name).rename(kept / name)
    warn(f"{checkpoint} is being replaced or removed, so the files that were added to it are now in {kept}")


def _unused(path: Path) -> Path:
    """`path` or, if that is taken, `path.1`, `path.2` and so on."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def aside_path(run: Path, name: str) -> Path:
    """A free place for what is to make room, such as set-aside/final, and then set-aside/final.1."""
    aside = _unused(run / layout.SET_ASIDE / name)
    aside.parent.mkdir(parents=True, exist_ok=True)
    return aside


def set_aside(run: Path, folder: Path) -> Path:
    """Move `folder` out of the run's way without deleting it. Gives its new path."""
    aside = aside_path(run, folder.name)
    shutil.move(folder, aside)  # a linked checkpoints/ may be on another disk
    return aside


def weights_after(run: Path, step: int) -> list[Path]:
    """The checkpoints and the finished model that hold a later step."""
    later = [path for saved_step, path in layout.checkpoints(run).items() if saved_step > step]
    if (step_of_final(run) or 0) > step:
        later.append(run / layout.FINAL)
    return later


def step_of_final(run: Path) -> int | None:
    with contextlib.suppress(Damaged):
        return Manifest.read(run / layout.FINAL).step
    return None


def copy(source: Path, target: Path) -> None:
    """A checkpoint or an export. Where both are on one disk, they share their tensors' files."""

    def link_or_copy(file: str, copied: str) -> None:
        with contextlib.suppress(OSError):
            if file.endswith(".safetensors"):
                return os.link(file, copied)
        shutil.copy2(file, copied)
        atomic.flush(Path(copied))

    with atomic.writing(target):
        shutil.copytree(source, atomic.begin(target), symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)
        atomic.publish(target)


def clear_leftovers(run: Path) -> None:
    """Delete the half-written and half-deleted folders that a kill left. Only the holder of the lock may call this."""
    atomic.clear_leftovers(run, layout.FINAL)
    atomic.clear_leftovers(run / layout.CHECKPOINTS, r"step-\d+")


def standing_final(run: Path) -> Manifest | None:
    """The manifest of the run's finished model, unless the run has gone on since."""
    with contextlib.suppress(Damaged):
        final = Manifest.read(run / layout.FINAL)
        if final.last_step == max(layout.checkpoints(run), default=final.last_step):
            return final
    return None

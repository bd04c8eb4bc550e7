"""A run's folder: owning it, choosing the checkpoint to resume from, and keeping it tidy.

no flag           the folder must not hold a run yet
--auto-resume     its newest whole checkpoint, or a fresh start if it has none
--resume latest   the same, but it is an error to have none
--resume PATH     that checkpoint, or that run's newest; one from another folder branches into this one
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import filelock

from sftlib.checkpoint import atomic, layout, metrics, store
from sftlib.checkpoint.locate import newest_whole
from sftlib.checkpoint.metrics import Validations
from sftlib.checkpoint.mirror import Mirror
from sftlib.checkpoint.record import UPDATE, RunRecord
from sftlib.checkpoint.store import Manifest, read_verified
from sftlib.console import say
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.locks import lock_for, seconds_to_outwait
from sftlib.settings.run import OutputSettings

LOCK_WAIT_SECONDS = 2
_ANOTHER = "choose another --ckpt-folder"


class RunFolder:
    """The folder of one run, from `claim` to `release`. Only rank 0 holds its lock, and only rank 0 changes it."""

    path: Path  # known after `claim`

    def __init__(self, settings: OutputSettings) -> None:
        self.settings = settings
        self.resume_from: Path | None = None
        self.resumed_step = 0
        self.resumed_run: Path | None = None  # whose metrics lead up to `resume_from`; another one for a branch
        self.is_private = False  # whether the files that quote rows are
        # These are rank 0's alone.
        self.record = RunRecord()  # as in run.json, once the run has started
        self.mirror: Mirror | None = None
        self.set_aside: list[Path] = []  # where what had to make room is now
        self._lock: filelock.BaseFileLock | None = None
        self._made: list[Path] = []  # folders that did not exist, innermost first

    def claim(self, ranks: Ranks, planned: RunRecord, is_private: Callable[[Path], bool]) -> None:
        """Make the folder, lock it and choose `resume_from` for the `planned` run. Every rank must call this."""

        def fill_from_mirror() -> None:
            self.mirror = Mirror(self.settings, self.path, self.is_private)
            self.set_aside += self.mirror.restore(planned)

        # Every rank knows what was made, as the last to leave a refused run is the one that can remove it.
        self.path, self._made = ranks.run_on_rank0(lambda: (self._acquire(), self._made))
        self.is_private = is_private(self.path)
        ranks.run_on_all(lambda: _require_shared(self.path, ranks.rank))
        if self.settings.ckpt_mirror:
            _while_waiting(ranks, fill_from_mirror)
        self.resume_from = checkpoint = self._choose_checkpoint(ranks)
        if checkpoint:
            ranks.run_on_rank0(lambda: planned.require_same_run(RunRecord.of_checkpoint(checkpoint), checkpoint))
            self.resumed_step = store.step_of(checkpoint)
            if not layout.is_set_aside(checkpoint):
                self.resumed_run = self.path if self._holds(checkpoint) else layout.run_of(checkpoint)

    def start(self, record: RunRecord, validations: Validations, sample: object) -> None:
        """Make the folder that of `record` at the step that it goes on from. What lies past that is set aside."""
        step, own = self.resumed_step, RunRecord.of_run(self.path) or RunRecord()
        earlier = (self.resumed_run and RunRecord.of_run(self.resumed_run)) or RunRecord()
        atomic.clear_leftovers(self.path, layout.FINAL)
        atomic.clear_leftovers(self.path / layout.CHECKPOINTS, r"step-\d+")
        # A plain resume computes the lost steps' rows again, to the same bits.
        is_changed = record.differences(own) or record.changes_since(own, UPDATE)
        if is_changed or self.settings.names_checkpoint or store.weights_after(self.path, step):
            self.set_aside += metrics.set_aside_after(self.path, step)

        adopted = self.mirror.adopted if self.mirror else RunRecord()
        rows = [row for row in metrics.read_metrics(self.resumed_run or self.path) if row["step"] <= step]
        before = Validations.of_run(earlier, rows)
        self.record = replace(
            record,
            owner=adopted.owner or own.owner or secrets.token_hex(8),
            starts=own.starts | adopted.starts | {secrets.token_hex(4): step},
            best_step=before.best["step"] if before.best else None,
            earlier_bests=[kept for kept in earlier.earlier_bests if kept <= step],
        )
        self.note_best(validations, has_changed_metric=before.metric != validations.metric)
        self.record.write(self.path, self.is_private)
        metrics.rewind(self.path, step, self.resumed_run, self.is_private)
        with atomic.writing(self.path / layout.SAMPLE):
            atomic.write_text(self.path / layout.SAMPLE, json.dumps(sample), self.is_private)
        if self.resume_from and self.resumed_run != self.path:
            self._branch(self.resume_from)
        if self.mirror:
            self.mirror.start(self.record)

    def _branch(self, checkpoint: Path) -> None:
        """Copy in the checkpoint and the best step of the run that this one branches from, which may prune them."""
        store.copy(checkpoint, layout.checkpoint_path(self.path, self.resumed_step))
        earlier, best = self.resumed_run, self.record.best_step
        if not earlier or not best or best == self.resumed_step:
            return
        if weights := _weights_by_step(earlier).get(best):
            is_checkpoint = layout.is_checkpoint(weights)
            store.copy(weights, layout.checkpoint_path(self.path, best) if is_checkpoint else self.path / layout.FINAL)

    def note_best(self, validations: Validations, has_changed_metric: bool = False) -> None:
        """Record the best step. One that cannot be compared with the new ones has not been beaten, so it stays too."""
        record, best = self.record, validations.best
        best_step = best["step"] if best else None
        is_comparable = not has_changed_metric and any(row["step"] == record.best_step for row in validations.ranked)
        earlier = record.earlier_bests
        if record.best_step and record.best_step not in (best_step, *earlier) and not is_comparable:
            earlier = [*earlier, record.best_step]
        self.record = replace(record, best_step=best_step, earlier_bests=earlier)

    def require_space(self, checkpoint_bytes: int, saves: int, final_bytes: int, keeps_best: bool) -> None:
        """Refuse a run whose `saves` further checkpoints, after pruning, and whose export would not fit on the disk."""
        extra = saves
        if self.settings.keep_last != "all":
            peak = self.settings.keep_last + 1 + keeps_best  # a new checkpoint is whole before an old one goes
            extra = min(saves, max(1, peak - len(layout.checkpoints(self.path))))
        needed = extra * checkpoint_bytes + final_bytes
        linked = self.path / layout.CHECKPOINTS  # which may be on another disk
        free = shutil.disk_usage(linked if linked.is_dir() else self.path).free
        if needed > free:
            raise InputError(
                f"{self.path} has {free / 1e9:.3g} GB free, and the run needs {needed / 1e9:.3g} GB for {extra} more "
                f"checkpoint(s) and the final model; free some space, lower --keep-last or {_ANOTHER}"
            )

    def after_saving(self, record: RunRecord) -> None:
        """Remove all checkpoints but the newest `keep_last` and those that `record` keeps, in the mirror too."""
        record.write(self.path, self.is_private)
        if self.settings.keep_last != "all":
            for step, path in list(layout.checkpoints(self.path).items())[: -self.settings.keep_last]:
                if step not in record.kept_steps:
                    store.remove(path)
        if self.mirror:
            self.mirror.request(record)

    def kept_weights(self) -> dict[int, Path]:
        """Say where each step's weights are. The checkpoint that the run resumed from may be a ModelCheckpoint's."""
        resumed = {self.resumed_step: self.resume_from} if self.resume_from and self.resume_from.exists() else {}
        return _weights_by_step(self.path) | resumed | layout.checkpoints(self.path)

    def make_room_for_final(self) -> None:
        if (self.path / layout.FINAL).exists() and not atomic.is_empty(self.path / layout.FINAL):
            self.set_aside.append(store.set_aside(self.path, self.path / layout.FINAL))

    def finish_mirror(self, ranks: Ranks) -> None:
        """Return once the mirror has all that the folder has. Every rank must call this."""
        if self.settings.ckpt_mirror:
            _while_waiting(ranks, lambda: self.mirror.finish() if self.mirror else None)

    def release(self) -> None:
        """Unlock the folder. A run that failed before it wrote anything leaves no folder behind."""
        if self.mirror:
            self.mirror.close()
        if self._lock:
            self._lock.release()
            if not layout.is_run(self.path):
                (self.path / layout.LOCK).unlink(missing_ok=True)
        for folder in self._made:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()

    def _acquire(self) -> Path:
        """Become the folder's only writer. The lock ends with the process, however that ends."""
        given = self.settings.ckpt_folder
        path = Path(given).expanduser() if given else Path("runs", time.strftime("%Y%m%d-%H%M%S"))
        try:
            self._made = list(itertools.takewhile(lambda folder: not folder.exists(), path.parents))
            path.parent.mkdir(parents=True, exist_ok=True)
            self.path = path = path if given else _new_folder(path)
            _require_own(path)
            if not given or not path.exists():
                self._made.insert(0, path)
            path.mkdir(exist_ok=True)
            lock = lock_for(path / layout.LOCK)
            lock.acquire(timeout=LOCK_WAIT_SECONDS + seconds_to_outwait(lock))
            self._lock = lock
            (path / layout.LOCK).touch()  # which the other ranks look for
        except filelock.Timeout:
            raise InputError(f"{path} is in use by a live run; stop that, or {_ANOTHER}") from None
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}; {_ANOTHER}") from error
        return path

    def _choose_checkpoint(self, ranks: Ranks) -> Path | None:
        """Give the verified checkpoint that the settings ask to resume from, or None to start afresh."""
        resume = self.settings.resume
        if self.settings.resumes_newest:
            if newest := newest_whole(self.path, ranks):
                return newest
            if resume:
                raise InputError(f"--resume latest: {self.path} has no checkpoint; use --auto-resume to start afresh")
            if (self.path / layout.FINAL).exists():
                raise InputError(f"{self.path} holds a finished model but no checkpoint to go on from; {_ANOTHER}")
            say(f"{self.path} has no checkpoint, so the run starts afresh.")
            return None

        holds_run = ranks.run_on_rank0(lambda: layout.is_run(self.path))
        if resume is None:
            if holds_run:
                raise InputError(f"{self.path} already holds a run; add --auto-resume, or {_ANOTHER}")
            return None

        given = Path(resume).expanduser()
        if holds_run and (layout.is_set_aside(given) or not self._holds(given)):
            raise InputError(f"{self.path} holds another run or branch than {given}'s; choose a new --ckpt-folder")
        if layout.is_checkpoint(given):
            read_verified(given, ranks)
            return given
        if newest := newest_whole(given, ranks):
            return newest
        problem = "is not a checkpoint" if given.exists() else "does not exist"
        raise InputError(f"--resume {given} {problem}; give a folder such as RUN/checkpoints/step-000100")

    def _holds(self, path: Path) -> bool:
        """Whether it is this folder or lies in it, also by way of a link to another disk."""
        places = (self.path, self.path / layout.CHECKPOINTS, self.path / layout.MODEL_CHECKPOINTS)
        return any(path.resolve().is_relative_to(place.resolve()) for place in places)


def _weights_by_step(run: Path) -> dict[int, Path]:
    """Say where each step's weights are: in its checkpoint, or else only in final/ or in one that was set aside."""
    record, found = RunRecord.of_run(run) or RunRecord(), {}
    for folder in sorted(run.glob(f"{layout.SET_ASIDE}/{layout.FINAL}*")):
        if (manifest := Manifest.find(folder)) and manifest.step:
            # One from a way that the run has since gone back from holds other weights under the same step.
            abandoned_after = record.abandons_after(RunRecord(starts=manifest.run.get("starts", {})))
            if abandoned_after is None or manifest.step <= abandoned_after:
                found[manifest.step] = folder
    if step := store.step_of(run / layout.FINAL):
        found[step] = run / layout.FINAL
    return found | layout.checkpoints(run)


def _new_folder(path: Path) -> Path:
    """Make NAME or, for runs that start in the same second, NAME-2, NAME-3 and so on."""
    made, numbers = path, itertools.count(2)
    while True:
        try:
            made.mkdir()
            return made
        except FileExistsError:
            made = path.with_name(f"{path.name}-{next(numbers)}")


def _require_own(run: Path) -> None:
    """Refuse a folder with anything that a run would replace or write through. The user's other files may stay."""
    if layout.is_checkpoint(run) or any((run / name).exists() for name in ("config.json", "adapter_config.json")):
        raise InputError(f"--ckpt-folder {run} holds a model or a checkpoint; choose a new folder for the run")
    for name in (layout.LOCK, layout.ANSWERS, layout.SET_ASIDE, "wandb"):
        if (run / name).is_symlink():
            raise InputError(f"{run / name} is a link, and the run would write through it; remove the link")
    record = RunRecord.of_run(run) or RunRecord()
    if "sftlib" in record.versions or any(map(Manifest.find, [*layout.checkpoints(run).values(), run / layout.FINAL])):
        return
    # W&B starts before the record is written, so a run that was killed in between has only its file.
    files = [path for pattern in layout.RUN_FILES if pattern != layout.WANDB_RUN for path in run.glob(pattern)]
    folders = (layout.FINAL, f"{layout.CHECKPOINTS}/*", ".final.partial", ".final.deleted")
    taken = [path for path in files if not path.is_dir()] + [path for pattern in folders for path in run.glob(pattern)]
    if taken:
        raise InputError(
            f"--ckpt-folder {run} has a {taken[0].relative_to(run)} that sftlib did not write, and would replace; "
            "choose a new folder for the run"
        )


def _require_shared(run: Path, rank: int) -> None:
    """Rank 0 has just made the lock's file, so a rank that does not find it is looking at another disk."""
    for folder in [*reversed(run.absolute().parents), run]:  # NFS remembers a missing name until its folder is listed
        with contextlib.suppress(OSError):
            os.scandir(folder).close()
    if not (run / layout.LOCK).exists():
        raise InputError(f"rank {rank} cannot see {run}; put --ckpt-folder on storage that all nodes share")


def _while_waiting(ranks: Ranks, work: Callable[[], object]) -> None:
    """Do as `run_on_rank0` does, for work that may outlast the time that ranks wait for a silent one."""
    if ranks.size == 1:
        work()
        return
    pool = ThreadPoolExecutor(1)
    job = pool.submit(work if ranks.rank == 0 else lambda: None)
    pool.shutdown(wait=False)
    while ranks.run_on_rank0(lambda: bool(wait([job], timeout=5).not_done)):
        pass
    ranks.run_on_rank0(job.result)

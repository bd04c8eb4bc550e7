"""A run's folder: owning it, choosing the checkpoint to resume from, and keeping it tidy.

no flag           the folder must not hold a run yet
--auto-resume     its newest whole checkpoint, or a fresh start if it has none
--resume latest   the same, but it is an error to have none
--resume PATH     that checkpoint, or that run's newest; one from another folder branches into this one
"""

import contextlib
import itertools
import json
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from sftlib.checkpoint import atomic, layout, metrics, store
from sftlib.checkpoint.best import Validations
from sftlib.checkpoint.locate import newest_whole
from sftlib.checkpoint.manifest import Manifest, read_verified
from sftlib.checkpoint.mirror import Mirror
from sftlib.checkpoint.mirror_link import MirrorLink
from sftlib.checkpoint.mirror_restore import restore
from sftlib.checkpoint.record import UPDATE, RunRecord
from sftlib.console import say
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.settings.run import OutputSettings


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
        self.path = ranks.run_on_rank0(self._acquire)
        self.is_private = is_private(self.path)
        ranks.run_on_all(lambda: self._require_shared(ranks.rank))
        if self.settings.ckpt_mirror:
            _while_waiting(ranks, lambda: self._restore_from_mirror(planned))
        self.resume_from = checkpoint = self._choose_checkpoint(ranks)
        if checkpoint:
            ranks.run_on_rank0(lambda: planned.require_same_run(RunRecord.of_checkpoint(checkpoint), checkpoint))
            self.resumed_step = Manifest.read(checkpoint).step or 0
            if not layout.is_set_aside(checkpoint):
                self.resumed_run = self.path if self._holds(checkpoint) else layout.run_of(checkpoint)

    def release(self) -> None:
        """Unlock the folder. A run that failed before it wrote anything leaves no folder behind."""
        if self.mirror:
            self.mirror.close()
        if self._lock:
            store.unlock(self.path, self._lock)
        for folder in self._made:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()

    def _restore_from_mirror(self, planned: RunRecord) -> None:
        self.mirror = Mirror(MirrorLink(self.settings, self.path, self.is_private))
        self.set_aside += restore(self.mirror.link, planned)

    def finish_mirror(self, ranks: Ranks) -> None:
        """Return once the mirror has all that the folder has. Every rank must call this."""

        def finish() -> None:
            assert self.mirror is not None
            self.mirror.finish()
            if not self.mirror.wait(1):
                say(f"Waiting for the copy to {self.mirror.remote.shown}")
            while not self.mirror.wait(1):
                pass

        if self.settings.ckpt_mirror and ranks.run_on_rank0(lambda: self.mirror is not None):
            _while_waiting(ranks, finish)

    def start(self, record: RunRecord, validations: Validations, sample: Any) -> None:
        """Make the folder that of `record` at the step that it goes on from. What lies past that is set aside."""
        step, own = self.resumed_step, RunRecord.of_run(self.path) or RunRecord()
        earlier = (self.resumed_run and RunRecord.of_run(self.resumed_run)) or RunRecord()
        store.clear_leftovers(self.path)
        later = store.weights_after(self.path, step)
        # A plain resume computes the lost steps' rows again, to the same bits.
        if later or self.settings.names_checkpoint or record.differences(own) or record.changes_since(own, UPDATE):
            self.set_aside += metrics.set_aside_after(self.path, step)
        self.set_aside += [store.set_aside(self.path, folder) for folder in later]

        adopted = self.mirror.link.adopted if self.mirror else RunRecord()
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
            store.copy(self.resume_from, layout.checkpoint_path(self.path, step))
            if self.resumed_run and self.record.best_step and self.record.best_step != step:
                self._bring(self.resumed_run, self.record.best_step)
        if self.mirror:
            self.mirror.start(self.record)

    def note_best(self, validations: Validations, has_changed_metric: bool = False) -> None:
        """A best step that can no longer be compared with the new ones has not been beaten, so it stays."""
        record, best = self.record, validations.best
        best_step = best["step"] if best else None
        is_comparable = not has_changed_metric and any(row["step"] == record.best_step for row in validations.ranked)
        earlier = record.earlier_bests
        if record.best_step and record.best_step not in (best_step, *earlier) and not is_comparable:
            earlier = [*earlier, record.best_step]
        self.record = replace(record, best_step=best_step, earlier_bests=earlier)

    def _bring(self, earlier: Path, step: int) -> None:
        """A branch has its own copy of a step that lies in the `earlier` run, which may prune it or go."""
        if layout.checkpoint_path(earlier, step).is_dir():
            store.copy(layout.checkpoint_path(earlier, step), layout.checkpoint_path(self.path, step))
        elif store.step_of_final(earlier) == step:
            store.copy(earlier / layout.FINAL, self.path / layout.FINAL)

    def kept_weights(self) -> dict[int, Path]:
        """Where each step's weights are: in its checkpoint, or else only in final/."""
        in_final = {step: self.path / layout.FINAL for step in [store.step_of_final(self.path)] if step}
        resumed = {self.resumed_step: self.resume_from} if self.resume_from and self.resume_from.exists() else {}
        return in_final | resumed | layout.checkpoints(self.path)

    def make_room_for_final(self) -> None:
        if (self.path / layout.FINAL).exists() and not atomic.is_empty(self.path / layout.FINAL):
            self.set_aside.append(store.set_aside(self.path, self.path / layout.FINAL))

    def after_saving(self, record: RunRecord) -> None:
        """Remove all checkpoints but the newest `keep_last` and those that `record` keeps, in the mirror too."""
        record.write(self.path, self.is_private)
        if self.settings.keep_last != "all":
            oldest_first = list(layout.checkpoints(self.path).items())
            for step, path in oldest_first[: -self.settings.keep_last]:
                if step not in record.kept_steps:
                    store.remove(path)
        if self.mirror:
            self.mirror.request(record)

    def require_space(self, checkpoint_bytes: int, saves: int, final_bytes: int, keeps_best: bool) -> None:
        """Refuse a run whose `saves` further checkpoints, after pruning, and whose export would not fit on the disk."""
        extra = saves
        if self.settings.keep_last != "all":
            peak = self.settings.keep_last + 1  # a new checkpoint is whole before an old one goes
            if keeps_best:
                peak += 1
            existing = len(layout.checkpoints(self.path))
            extra = min(saves, max(1, peak - existing))
        needed = extra * checkpoint_bytes + final_bytes
        free = store.free_bytes(self.path)
        if needed > free:
            raise InputError(
                f"{self.path} has {free / 1e9:.3g} GB free, and the run needs {needed / 1e9:.3g} GB for {extra} more "
                "checkpoint(s) and the final model; free some space, lower --keep-last or choose another --ckpt-folder"
            )

    def _acquire(self) -> Path:
        given = self.settings.ckpt_folder
        if given:
            self.path = Path(given).expanduser()
        else:
            self.path = Path("runs", time.strftime("%Y%m%d-%H%M%S"))
        holds_model = any((self.path / name).exists() for name in ("config.json", "adapter_config.json"))
        if holds_model or layout.is_checkpoint(self.path):
            raise InputError(
                f"--ckpt-folder {self.path} holds a model or a checkpoint; choose a new folder for the run"
            )
        try:
            self._require_own()
            if given:
                self._make_folder(exist_ok=True)
            else:
                self._make_new_folder()
            self._lock = store.lock(self.path)
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}; choose another --ckpt-folder") from error
        return self.path

    def _require_own(self) -> None:
        """A folder may hold the user's other files, but none that a run would replace, and no link to write through."""
        if foreign := store.foreign_files(self.path):
            raise InputError(
                f"--ckpt-folder {self.path} has a {foreign[0]} that sftlib did not write, and would replace; "
                "choose a new folder for the run"
            )
        for name in (layout.LOCK, layout.ANSWERS, layout.SET_ASIDE, "wandb"):
            if (self.path / name).is_symlink():
                raise InputError(f"{self.path / name} is a link, and the run would write through it; remove the link")

    def _make_folder(self, exist_ok: bool) -> None:
        innermost_first = [self.path, *self.path.parents]
        self._made = list(itertools.takewhile(lambda folder: not folder.exists(), innermost_first))
        self.path.mkdir(parents=True, exist_ok=exist_ok)

    def _make_new_folder(self) -> None:
        """Runs that start in the same second get NAME, NAME-2, NAME-3 and so on."""
        name = self.path.name
        for number in itertools.count(2):
            try:
                self._make_folder(exist_ok=False)
                return
            except FileExistsError:
                if not self.path.is_dir():
                    raise
                self.path = self.path.with_name(f"{name}-{number}")

    def _require_shared(self, rank: int) -> None:
        """Rank 0 has just made the lock's file, so a rank that does not find it is looking at another disk."""
        if not store.has_lock_file(self.path):
            raise InputError(f"rank {rank} cannot see {self.path}; put --ckpt-folder on storage that all nodes share")

    def _choose_checkpoint(self, ranks: Ranks) -> Path | None:
        """The verified checkpoint that the settings ask to resume from, or None to start afresh."""
        resume = self.settings.resume
        holds_run = ranks.run_on_rank0(lambda: layout.is_run(self.path))
        if self.settings.resumes_newest:
            return self._own_newest_checkpoint(ranks)
        if resume is None:
            if holds_run:
                raise InputError(f"{self.path} already holds a run; add --auto-resume, or choose another --ckpt-folder")
            return None
        given = Path(resume).expanduser()
        if holds_run and layout.is_set_aside(given):
            raise InputError(
                f"{self.path} has gone another way since {given} was set aside; choose a new --ckpt-folder"
            )
        if holds_run and not self._holds(given):
            raise InputError(f"{self.path} holds another run than {given}'s; choose a new --ckpt-folder")
        return _named_checkpoint(given, ranks)

    def _holds(self, path: Path) -> bool:
        """Whether it is this folder or lies in it, also by way of a link to another disk."""
        places = (self.path, self.path / layout.CHECKPOINTS, self.path / layout.MODEL_CHECKPOINTS)
        return any(path.resolve().is_relative_to(place.resolve()) for place in places)

    def _own_newest_checkpoint(self, ranks: Ranks) -> Path | None:
        if newest := newest_whole(self.path, ranks):
            return newest
        if self.settings.resume:
            raise InputError(f"--resume latest: {self.path} has no checkpoint; use --auto-resume to start afresh")
        if (self.path / layout.FINAL).exists():
            raise InputError(
                f"{self.path} holds a finished model but no checkpoint to go on from; choose another --ckpt-folder"
            )
        say(f"{self.path} has no checkpoint, so the run starts afresh.")
        return None


def _while_waiting(ranks: Ranks, work: Callable[[], None]) -> None:
    """Like `run_on_rank0`, for work that may outlast the time that ranks wait for a silent one."""
    if ranks.size == 1:
        work()
        return
    pool = ThreadPoolExecutor(1)
    job = pool.submit(work if ranks.rank == 0 else lambda: None)
    pool.shutdown(wait=False)
    while ranks.run_on_rank0(lambda: bool(wait([job], timeout=5).not_done)):
        pass
    ranks.run_on_rank0(job.result)


def _named_checkpoint(given: Path, ranks: Ranks) -> Path:
    """`--resume` names a checkpoint, or a run's folder for its newest whole one."""
    if layout.is_checkpoint(given):
        read_verified(given, ranks)
        return given
    if newest := newest_whole(given, ranks):
        return newest
    problem = "is not a checkpoint" if given.exists() else "does not exist"
    raise InputError(f"--resume {given} {problem}; give a folder such as RUN/checkpoints/step-000100")

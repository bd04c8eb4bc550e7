"""A run's folder: owning it, choosing the checkpoint to resume from, and keeping it tidy.

no flag           the folder must not hold a run yet
--auto-resume     its newest whole checkpoint, or a fresh start if it has none
--resume latest   the same, but it is an error to have none
--resume PATH     that checkpoint, or that run's newest; one from another folder branches into this one
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import filelock

from sftlib.checkpoint import layout, store
from sftlib.checkpoint.locate import newest_whole
from sftlib.checkpoint.manifest import Damaged, Manifest, has_foreign_work, read_verified
from sftlib.checkpoint.mirror import Mirror
from sftlib.checkpoint.mirror_link import MirrorLink
from sftlib.checkpoint.mirror_restore import mirrored_revision, restore
from sftlib.checkpoint.run_info import RunInfo
from sftlib.console import say, warn
from sftlib.distributed.node import ask_hub_once
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.settings.output import OutputSettings


class RunFolder:
    """The folder of one run, from `claim` to `release`. Only rank 0 holds its lock, and only rank 0 changes it."""

    path: Path  # known after `claim`

    def __init__(self, settings: OutputSettings) -> None:
        self.settings = settings
        self.resume_from: Path | None = None
        self.mirror: Mirror | None = None  # on rank 0
        self._lock: filelock.BaseFileLock | None = None
        self._made: list[Path] = []  # folders that did not exist, innermost first

    @property
    def resumed_run(self) -> Path | None:
        """The folder whose metrics and answers lead up to `resume_from`. It is another one for a run that branches."""
        if self.resume_from is None:
            return None
        return self.resume_from.resolve().parent.parent

    @property
    def resumed_step(self) -> int:
        """The step of `resume_from`, or 0 for a fresh start."""
        if self.resume_from is None:
            return 0
        return Manifest.read(self.resume_from).step or 0

    def claim(self, ranks: Ranks) -> None:
        """Make the folder, lock it and choose `resume_from`. Every rank must call this."""
        self.path = ranks.run_on_rank0(self._acquire)
        ranks.run_on_all(lambda: self._require_shared(ranks.rank))
        if self.settings.ckpt_mirror:
            _while_waiting(ranks, self._restore_from_mirror)
        self.resume_from = self._choose_checkpoint(ranks)

    def release(self) -> None:
        """Unlock the folder. A run that failed before it wrote anything leaves no folder behind."""
        if self.mirror:
            self.mirror.close()
        if self._lock:
            store.unlock(self.path, self._lock)
        for folder in self._made:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()

    def _restore_from_mirror(self) -> None:
        self.mirror = Mirror(MirrorLink(self.settings, self.path))
        restore(self.mirror.link, resumes=self.settings.auto_resume or self.settings.resume == "latest")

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

    def start_at(self, step: int, best: int | None = None) -> None:
        """Move what is later out of the way: it is damaged, or belongs to a future that this run replaces."""
        store.clear_leftovers(self.path)
        steps = {path: number for number, path in store.checkpoints(self.path).items()}
        with contextlib.suppress(Damaged):
            steps[self.path / layout.FINAL] = Manifest.read(self.path / layout.FINAL).last_step
        for path, saved_step in steps.items():
            if saved_step > step:
                self._set_aside(path, f"the run goes on from step {step}")
        if self.mirror:
            self.mirror.start(step, best)

    def spare_final(self) -> None:
        """Set `final/` aside if someone has added or changed a file there, which replacing it would lose."""
        if has_foreign_work(self.path / layout.FINAL):
            self._set_aside(self.path / layout.FINAL, "it was changed after it was written, and a new one is due")

    def _set_aside(self, folder: Path, reason: str) -> None:
        aside = store.set_aside(self.path, folder)
        warn(f"{folder.name} was moved to {aside}, as {reason}; delete it when you like")

    def prune(self, protected: Collection[int] = ()) -> None:
        """Remove all checkpoints but the newest `keep_last` and those of the `protected` steps, in the mirror too."""
        if self.settings.keep_last != "all":
            oldest_first = list(store.checkpoints(self.path).items())
            for step, path in oldest_first[: -self.settings.keep_last]:
                if step not in protected:
                    store.remove(path)
        if self.mirror:
            self.mirror.request(protected)

    def require_space(self, checkpoint_bytes: int, saves: int, final_bytes: int, keeps_best: bool) -> None:
        """Refuse a run whose `saves` further checkpoints, after pruning, and whose export would not fit on the disk."""
        extra = saves
        if self.settings.keep_last != "all":
            peak = self.settings.keep_last + 1  # a new checkpoint is whole before an old one goes
            if keeps_best:
                peak += 1
            existing = len(store.checkpoints(self.path))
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
        if self.settings.auto_resume or resume == "latest":
            return self._own_newest_checkpoint(ranks)
        if resume is None:
            if holds_run:
                raise InputError(f"{self.path} already holds a run; add --auto-resume, or choose another --ckpt-folder")
            return None
        given = Path(resume).expanduser()
        if holds_run and not given.resolve().is_relative_to(self.path.resolve()):
            raise InputError(f"{self.path} holds another run than {given}'s; choose a new --ckpt-folder")
        return _named_checkpoint(given, ranks)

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


def recorded_revision(settings: OutputSettings, model: str) -> str | None:
    """The hub commit that the run to be resumed began with, as the model's branch may have moved since."""
    if settings.resume not in (None, "latest"):
        given = Path(str(settings.resume)).expanduser()
        run = given.resolve().parent.parent if layout.is_checkpoint(given) else given
    elif settings.resume or settings.auto_resume:
        run = Path(str(settings.ckpt_folder)).expanduser()
    else:
        return None
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        info = RunInfo.parse(run)
        return info.chosen.get("revision") if info.settings["model"] == model else None
    if settings.ckpt_mirror and not Path(model).exists():
        return ask_hub_once([model, "in the mirror"], lambda: mirrored_revision(str(settings.ckpt_mirror), model))
    return None


def _named_checkpoint(given: Path, ranks: Ranks) -> Path:
    """`--resume` names a checkpoint, or a run's folder for its newest whole one."""
    if layout.is_checkpoint(given):
        read_verified(given, ranks)
        return given
    if newest := newest_whole(given, ranks):
        return newest
    problem = "is not a checkpoint" if given.exists() else "does not exist"
    raise InputError(f"--resume {given} {problem}; give a folder such as RUN/checkpoints/step-000100")

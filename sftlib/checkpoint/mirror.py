"""Keep a copy of a run elsewhere, for a machine whose disk may go with it. Only rank 0 has one.

Before training, `restore` checks that the copy is this run's and fills the folder from it. Then a thread sends whatever
the store lacks. It keeps no queue, so a store that is slow or down only skips checkpoints that were pruned meanwhile.
"""

import contextlib
import errno
import math
import threading
import time
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import tenacity

from sftlib.checkpoint import atomic, layout, store
from sftlib.checkpoint.metrics import LOGS, set_aside_after
from sftlib.checkpoint.record import UPDATE, RunRecord, changes
from sftlib.checkpoint.remote import RemoteFolder, is_denied
from sftlib.checkpoint.store import Damaged, Manifest, read_verified
from sftlib.console import say, warn
from sftlib.errors import InputError, SftlibError
from sftlib.paths import are_private, can_copy
from sftlib.settings.run import OutputSettings

T = TypeVar("T")

LONGEST_PAUSE = 15  # seconds between tries
FIRST_WAIT = 2  # seconds of failures, after which a start that can do without the mirror does so
_ANOTHER = "choose another --ckpt-mirror"
_GOES_ON = "training goes on, and the copy is tried again"


class _Request(NamedTuple):
    record: RunRecord
    newest: int  # the step of the checkpoint that the record is of


class Mirror:
    def __init__(self, settings: OutputSettings, run: Path, is_private: bool = False) -> None:
        assert settings.ckpt_mirror
        self.settings, self.run, self.remote = settings, run, RemoteFolder(settings.ckpt_mirror)
        place = Path(settings.ckpt_mirror.removeprefix("file://"))
        is_nested = place.resolve().is_relative_to(run.resolve()) or run.resolve().is_relative_to(place.resolve())
        if is_nested and ":/" not in str(place):
            raise InputError("--ckpt-mirror and --ckpt-folder lie in one another; put the mirror on another disk")
        self.adopted = RunRecord()  # the mirror's, if a start has found it to be this run's
        self._is_private = is_private  # whether what is fetched and quotes rows must be
        self._patience = 60 * settings.mirror_minutes  # seconds
        self._failure: tuple[float, str] | None = None  # since when the store has been down, and how
        self._refusal: SftlibError | None = None  # why it is not this run's to write to, as of the last look
        self._sent: dict[str, tuple[int, int]] = {}  # the size and the time of each run file, as it was sent
        self._damaged: set[str] = set()  # local folders that cannot be sent
        self._asked: _Request | None = None
        self._done: _Request | None = None
        self._wake, self._closed = threading.Event(), threading.Event()

    # Reaching the store

    def persistently(self, work: Callable[[], T]) -> T:
        """Do `work` for a start that must not go on without the store, as that would abandon the steps there."""
        try:
            return self._retry(work, "the run waits for it, as it may hold a checkpoint", self._patience)
        except tenacity.RetryError:
            outcome = "nothing was trained; run again once it is back, or with --set ckpt_mirror=None"
            raise self._giving_up(outcome) from None

    def _retry(self, work: Callable[[], T], meanwhile: str, seconds: float) -> T:
        """Do `work` on a new connection, until it succeeds or the store has been down for so many `seconds`."""

        def attempt() -> T:
            try:
                self.remote.connect()
                return work()
            except SftlibError:
                raise
            except Exception as error:  # the stores' clients have no common base for theirs
                cause = self.remote.explain(error)
                if is_denied(error) and self._asked is None:
                    raise InputError(f"--ckpt-mirror {self.remote.shown}: {cause}; check the credentials") from None
                if self._failure is None:
                    warn(f"the mirror {self.remote.shown} cannot be used ({cause}); {meanwhile}")
                self._failure = self._failure[0] if self._failure else time.monotonic(), cause
            raise tenacity.TryAgain

        retrying = tenacity.Retrying(
            retry=tenacity.retry_never,
            wait=tenacity.wait_exponential(max=LONGEST_PAUSE),
            stop=lambda _: self._closed.is_set() or self._is_down_for(seconds),
        )
        result = retrying(attempt)
        if self._failure:
            say(f"The mirror {self.remote.shown} is back.")
        self._failure = None
        return result

    def _is_down_for(self, seconds: float) -> bool:
        failure = self._failure
        return failure is not None and time.monotonic() - failure[0] >= seconds

    def _giving_up(self, outcome: str) -> SftlibError:
        _, cause = self._failure or (0, "")
        minutes = self.settings.mirror_minutes
        return SftlibError(f"the mirror {self.remote.shown} has failed for {minutes:g} minutes ({cause}); {outcome}")

    # Whose it is

    def resumable_record(self, waits: bool) -> RunRecord | None:
        """Give the mirror's record if it has a checkpoint. Unless it `waits`, any fault is left for `restore`."""
        record = None
        if waits:
            record = self.persistently(self._look)
        else:
            with contextlib.suppress(Exception):
                self.remote.connect()
                record = self._look()
        return record if self.remote.checkpoints() else None

    def _look(self) -> RunRecord | None:
        """List the store anew, and give the record of the run that it holds, if any."""
        self.remote.refresh()
        record = RunRecord.in_files(self.remote.read, list(self.remote.checkpoints().values()))
        if record and ("sftlib" in record.versions or record.identity):
            return record
        patterns = (*layout.RUN_FILES, f"{layout.FINAL}/*", f"{layout.CHECKPOINTS}/*")
        taken = sorted(name for name in self.remote.files if any(fnmatch(name, pattern) for pattern in patterns))
        if taken and not self._sent:  # or else they are this run's, and someone has deleted its record
            raise InputError(f"{self.remote.shown} has a {taken[0]} that sftlib did not write; {_ANOTHER}")
        return None

    def _require_owner(self, theirs: RunRecord, ours: RunRecord) -> None:
        """A mirror with no owner is a run's folder that was copied there by hand, and is known by its weights."""
        if theirs.owner:
            is_same = theirs.owner == ours.owner
        else:
            folders = [*self.remote.checkpoints().values(), layout.FINAL]
            is_same = any(self.remote.has(name, self.run / name) for name in folders)
        if not is_same:
            raise InputError(f"{self.remote.shown} holds another run than {self.run}; {_ANOTHER}")

    def _require_planned(self, theirs: RunRecord, planned: RunRecord) -> None:
        """A new folder has no owner to compare. With no checkpoint to go on from, the settings must be the same too."""
        found = planned.differences(theirs)
        if not self.remote.checkpoints():
            names = ["model"] * ("base" not in theirs.identity) + ["data"] * (not theirs.identity)
            names += ["epochs", "max_steps", "seed", "lora_r", "lora_alpha", "lora_targets", *UPDATE]
            saved = {name: theirs.settings[name] for name in names if name in theirs.settings}
            found += changes(saved, planned.settings)
        if found:
            shown = "; ".join(dict.fromkeys(found))
            raise InputError(f"{self.remote.shown} holds another run, as {shown}. Restore those values, or {_ANOTHER}")

    def _two_futures(self) -> InputError:
        return InputError(
            f"the run in {self.remote.shown} has gone on from another copy than {self.run}, which has gone on too; to "
            "go on from the mirror's, choose a new --ckpt-folder, and from this folder's, another --ckpt-mirror"
        )

    # From the store to the folder

    def restore(self, planned: RunRecord) -> list[Path]:
        """Refuse a mirror of another run than the `planned` one, and fetch what is newer. Give what was set aside."""
        set_aside: list[Path] = []
        work = partial(self._restore, planned, set_aside)
        if self.settings.resumes_newest and not self._newest_whole():
            self.persistently(work)
        else:
            with contextlib.suppress(tenacity.RetryError):
                self._retry(work, _GOES_ON, min(FIRST_WAIT, self._patience))
        return set_aside

    def _restore(self, planned: RunRecord, set_aside: list[Path]) -> None:
        settings, theirs, local = self.settings, self._look(), RunRecord.of_run(self.run)
        if theirs is None:
            return
        if not settings.resumes_newest and not settings.resume:
            raise InputError(f"{self.remote.shown} already holds a run; add --auto-resume, or {_ANOTHER}")
        ours = local or RunRecord()
        if local is None and not settings.names_checkpoint:
            self._require_planned(theirs, planned)
        else:
            self._require_owner(theirs, ours)
        self.adopted = theirs
        if settings.names_checkpoint:  # the user has said which future counts
            return

        stale_after, abandoned_after = theirs.abandons_after(ours), ours.abandons_after(theirs)
        if stale_after is not None and abandoned_after is not None:
            raise self._two_futures()
        if stale_after is not None and store.weights_after(self.run, stale_after):
            set_aside += set_aside_after(self.run, stale_after)
        self._fetch_newest(abandoned_after)

    def _fetch_newest(self, abandoned_after: int | None) -> None:
        """The run's files and its finished model come too, unless this folder has started again since."""
        local, is_behind = self._newest_whole(), abandoned_after is None
        last = math.inf if abandoned_after is None else abandoned_after
        newer = [name for step, name in self.remote.checkpoints().items() if local < step <= last]
        if newer and is_behind:
            self._fetch_run_files()  # first, so that no checkpoint is ever here without its metrics
        if any(map(self._fetch, reversed(newer))):
            if is_behind and self.remote.step_of_final() not in (0, store.step_of(self.run / layout.FINAL)):
                self._fetch(layout.FINAL)
        elif newer and not local:
            raise Damaged(f"no checkpoint in {self.remote.shown} is whole; restore one, or {_ANOTHER}")

    def _fetch_run_files(self) -> None:
        self.adopted.write(self.run, self._is_private)  # first, as it marks the folder
        for name in (*layout.RUN_FILES, *self.remote.answers().values()):
            if name != layout.RUN_INFO and (content := self.remote.read(name)) is not None:
                with atomic.writing(self.run / name):
                    (self.run / name).parent.mkdir(exist_ok=True)
                    atomic.write_text(self.run / name, content.decode(errors="replace"), self._is_private)

    def _fetch(self, name: str) -> bool:
        """Fetch a checkpoint or the finished model, and give whether it was whole."""
        say(f"Fetching {name} from {self.remote.shown}")
        if (self.run / name).exists():
            say(f"The one that was here is set aside in {store.set_aside(self.run, self.run / name)}")
        try:
            self.remote.download(name, self.run / name)
        except Damaged as problem:
            warn(f"{problem}, so it is passed over")
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # any other may be the store's, and is tried again
                raise
            raise SftlibError(f"cannot fetch {name}: {error.strerror}; free some space in {self.run}") from error
        return True

    def _newest_whole(self) -> int:
        for step, path in reversed(layout.checkpoints(self.run).items()):
            with contextlib.suppress(Damaged):
                read_verified(path)
                return step
        return 0

    # From the folder to the store

    def start(self, record: RunRecord) -> None:
        """Start the thread, after fetching those checkpoints that `record` keeps and only the mirror has."""
        last_shared = record.abandons_after(self.adopted) or 0
        for step, name in self.remote.checkpoints().items():
            if step in record.kept_steps and step <= last_shared and not (self.run / name).exists():
                self.persistently(partial(self._fetch, name))
        self.request(record)
        threading.Thread(target=self._work, name="mirror", daemon=True).start()

    def request(self, record: RunRecord) -> None:
        """Bring the mirror up to date, in the background."""
        self._asked = _Request(record, max(layout.checkpoints(self.run), default=0))
        self._wake.set()

    def wait(self, seconds: float) -> bool:
        """Whether the last request is done within so many `seconds`."""
        deadline = time.monotonic() + seconds
        while self._done is not self._asked and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._done is self._asked

    def finish(self) -> None:
        """Wait for the last copy. Raise if the store is another's, or stays down for `mirror_minutes` from now."""
        if self._asked is None:
            return
        started = time.monotonic()
        self.request(self._asked.record)
        if not self.wait(1):
            say(f"Waiting for the copy to {self.remote.shown}")
        while not self.wait(0.1):
            if time.monotonic() - started > self._patience and self._is_down_for(self._patience):
                outcome = f"the run is whole in {self.run}; to finish its copy, run again with --auto-resume"
                raise self._giving_up(outcome)
        if self._refusal:
            raise SftlibError(f"the run is whole in {self.run}, but was not copied: {self._refusal}")

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def _work(self) -> None:
        while self._wake.wait() and not self._closed.is_set():
            self._wake.clear()
            asked = self._asked
            try:
                asked = self._retry(self._update, _GOES_ON, math.inf)
                self._refusal = None
            except SftlibError as error:
                if not self._refusal:
                    warn(f"training goes on, but nothing is copied: {error}")
                self._refusal = error
            except tenacity.RetryError:  # the run has ended
                return
            self._done = asked

    def _update(self) -> _Request:
        """Send what the store lacks for the latest request, and give that."""
        asked = self._asked
        assert asked is not None
        record, newest = asked
        self._claim(record)
        self._send_run_files()  # after the request was taken, so that they have the rows of its checkpoint
        local = {step: path for step, path in layout.checkpoints(self.run).items() if step <= newest}
        needed = [step for step in (*record.kept_steps, newest) if step in local]  # a resume needs the best one too
        for step in needed:
            self._send(local[step], record)
        for folder in (self.run / layout.FINAL, *reversed(local.values())):
            if self._asked is asked:  # a newer checkpoint goes before these
                self._send(folder, record)

        whole = list(self.remote.checkpoints())
        # Until those are whole there, the mirror's newest may need an earlier best than `record` keeps.
        if self.settings.keep_last != "all" and {newest, *needed} <= set(whole):
            kept = [*whole[-self.settings.keep_last :], *record.kept_steps]
            for step, name in self.remote.checkpoints(whole=False).items():
                is_cut_short = step not in whole  # by a kill, perhaps at a step that this start never gets to
                if is_cut_short or (step < newest and step not in kept):
                    self.remote.remove(name)
        return asked

    def _claim(self, record: RunRecord) -> None:
        """Raise unless the store is this run's. Then set aside what this run has abandoned, as its folder does.

        That comes before the record is sent, so the mirror's folders always belong to the record beside them.
        """
        theirs = self._look()
        if theirs is None:
            return
        self._require_owner(theirs, record)
        if theirs.abandons_after(record) is not None:
            raise self._two_futures()
        if (step := record.abandons_after(theirs)) is None:
            return
        later = [name for saved, name in self.remote.checkpoints().items() if saved > step]
        if self.remote.step_of_final() > step:
            later.append(layout.FINAL)
        if later:
            answers = [name for answered, name in self.remote.answers().items() if answered > step]
            for name in (*answers, *LOGS, *later):
                self.remote.set_aside(name)
            say(f"The mirror's steps past {step} are set aside in {self.remote.shown}/{layout.SET_ASIDE}")

    def _send_run_files(self) -> None:
        """Send those that have changed, the record first."""
        for path in [path for pattern in layout.RUN_FILES for path in sorted(self.run.glob(pattern))]:
            name, status = path.relative_to(self.run).as_posix(), path.stat()
            version = status.st_size, status.st_mtime_ns
            is_there = self._sent.get(name) == version and self.remote.files.get(name) == status.st_size
            if not is_there and path.is_file() and can_copy(path, self.run):
                self.remote.write(name, path.read_bytes(), are_private([path], self.run))
                self._sent[name] = version

    def _send(self, folder: Path, record: RunRecord) -> None:
        name = folder.relative_to(self.run).as_posix()
        if self._closed.is_set() or name in self._damaged:
            return
        try:
            if not Manifest.find(folder) or self.remote.has(name, folder):
                return
            theirs = self.remote.read(f"{name}/{layout.MANIFEST}")
            if name == layout.FINAL and theirs not in (None, (folder / layout.MANIFEST).read_bytes()):
                self.remote.set_aside(name)
            self.remote.upload(folder, name, partial(self._claim, record))
        except (Damaged, FileNotFoundError) as problem:
            if not folder.exists():  # it has been pruned, for a newer one
                return
            if not isinstance(problem, Damaged):
                raise
            self._damaged.add(name)
            warn(f"{folder} is not copied to the mirror, as {problem}")

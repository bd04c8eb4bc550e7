"""A run's connection to its mirror: whether the mirror is this run's, and how long the store has been down."""

import time
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

from sftlib.checkpoint import layout, store
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.remote import RemoteFolder
from sftlib.console import warn
from sftlib.errors import InputError, SftlibError
from sftlib.paths import is_url
from sftlib.settings.run import OutputSettings

T = TypeVar("T")

LONGEST_PAUSE = 15  # seconds between tries
ANOTHER = "choose another --ckpt-mirror"


class MirrorLink:
    def __init__(self, settings: OutputSettings, run: Path, is_private: bool = False) -> None:
        assert settings.ckpt_mirror
        self.settings, self.run = settings, run
        self.is_private = is_private  # whether what is fetched and quotes rows must be
        self.remote = RemoteFolder(settings.ckpt_mirror)
        place = Path(settings.ckpt_mirror.removeprefix("file://")).resolve()
        is_nested = place.is_relative_to(run.resolve()) or run.resolve().is_relative_to(place)
        if is_nested and not is_url(settings.ckpt_mirror.removeprefix("file://")):
            raise InputError("--ckpt-mirror and --ckpt-folder lie in one another; put the mirror on another disk")
        self.failure: tuple[float, str] | None = None  # since when the store has been down, and how
        self.has_been_ours = False  # then files that are left without their record are this run's
        self.adopted = RunRecord()  # the mirror's, if a start has found it to be this run's

    def look(self) -> RunRecord | None:
        """List the store anew, and give the record of the run that it holds, if any."""
        remote = self.remote
        remote.refresh()
        record = RunRecord.in_files(remote.read, list(remote.checkpoints().values()))
        if record and ("sftlib" in record.versions or record.identity):
            return record
        patterns = (*layout.RUN_FILES, f"{layout.FINAL}/*", f"{layout.CHECKPOINTS}/*")
        taken = sorted(name for name in remote.files if any(fnmatch(name, pattern) for pattern in patterns))
        if taken and not self.has_been_ours:
            raise InputError(f"{remote.shown} has a {taken[0]} that sftlib did not write; {ANOTHER}")
        return None

    def require_owner(self, theirs: RunRecord, own: RunRecord) -> None:
        """A mirror with no owner is a run's folder that was copied there by hand, and is known by its weights."""
        if theirs.owner:
            is_same = theirs.owner == own.owner
        else:
            is_same = any(map(self._is_there, [*self.remote.checkpoints().values(), layout.FINAL]))
        if not is_same:
            raise InputError(f"{self.remote.shown} holds another run than {self.run}; {ANOTHER}")

    def refusal_of_two_futures(self) -> InputError:
        return InputError(
            f"the run in {self.remote.shown} has gone on from another copy than {self.run}, which has gone on too; to "
            "go on from the mirror's, choose a new --ckpt-folder, and from this folder's, another --ckpt-mirror"
        )

    def _is_there(self, name: str) -> bool:
        """Whether the mirror has this local folder, whole."""
        return store.is_own(self.run / name) and self.remote.has(name, (self.run / name / layout.MANIFEST).read_bytes())

    def persistently(self, work: Callable[[], T]) -> T:
        pause = 1
        while True:
            try:
                result = work()
                self.failure = None
                return result
            except SftlibError:
                raise
            except Exception as error:
                self.refuse_if_denied(error)
                self.note_failure(error, "the run waits for it, as it may hold a checkpoint")
                self.give_up_if_late("nothing was trained; run again once it is back, or with --set ckpt_mirror=None")
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def refuse_if_denied(self, error: Exception) -> None:
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            cause = self.remote.explain(error)
            raise InputError(f"--ckpt-mirror {self.remote.shown}: {cause}; check the credentials") from None

    def note_failure(self, error: Exception, outcome: str = "training goes on, and the copy is tried again") -> None:
        self.remote.disconnect()
        cause = str(error) if isinstance(error, SftlibError) else self.remote.explain(error)
        if self.failure is None:
            warn(f"the mirror {self.remote.shown} cannot be used ({cause}); {outcome}")
        self.failure = self.failure[0] if self.failure else time.monotonic(), cause

    def give_up_if_late(self, outcome: str) -> None:
        failure, minutes = self.failure, self.settings.mirror_minutes
        if failure and time.monotonic() - failure[0] > 60 * minutes:
            raise SftlibError(
                f"the mirror {self.remote.shown} has failed for {minutes:g} minutes ({failure[1]}); {outcome}"
            )

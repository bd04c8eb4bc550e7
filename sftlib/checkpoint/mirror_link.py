"""A run's connection to its mirror: whether the mirror is this run's, and how long the store has been down."""

import time
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from sftlib.checkpoint import layout, store
from sftlib.checkpoint.remote import RemoteFolder
from sftlib.console import warn
from sftlib.errors import InputError, SftlibError
from sftlib.paths import is_url
from sftlib.settings.output import OutputSettings

LONGEST_PAUSE = 15  # seconds between tries


class MirrorLink:
    def __init__(self, settings: OutputSettings, run: Path) -> None:
        assert settings.ckpt_mirror
        self.settings, self.run = settings, run
        self.remote = RemoteFolder(settings.ckpt_mirror)
        place = Path(settings.ckpt_mirror.removeprefix("file://")).resolve()
        is_nested = place.is_relative_to(run.resolve()) or run.resolve().is_relative_to(place)
        if is_nested and not is_url(settings.ckpt_mirror.removeprefix("file://")):
            raise InputError("--ckpt-mirror and --ckpt-folder lie in one another; put the mirror on another disk")
        self.is_connected = self._is_checked = False
        self.failure: tuple[float, str] | None = None  # since when the store has been down, and how

    def connect(self) -> None:
        if not self.is_connected:
            self.remote.connect()
            self.is_connected = True
        if not self._is_checked:
            self._require_same_run()
            self._is_checked = True

    def _require_same_run(self) -> None:
        remote, fix = self.remote, "choose another --ckpt-mirror"
        patterns = (*layout.RUN_FILES, f"{layout.FINAL}/*", f"{layout.CHECKPOINTS}/*")
        taken = sorted(name for name in remote.files if any(fnmatch(name, pattern) for pattern in patterns))
        is_ours = layout.MIRROR_ID in remote.files or b'"sftlib"' in (remote.read(layout.RUN_INFO) or b"")
        if taken and not is_ours:
            raise InputError(f"{remote.shown} has a {taken[0]} that sftlib did not write; {fix}")
        folders = list(remote.checkpoints().values())
        if remote.has_final:
            folders.append(layout.FINAL)
        if not folders:
            return
        if not (self.settings.auto_resume or self.settings.resume):
            raise InputError(f"{remote.shown} already holds a run; add --auto-resume, or {fix}")
        own_id = self.run / layout.MIRROR_ID
        if own_id.exists():
            is_same = own_id.read_bytes() == remote.read(layout.MIRROR_ID)
        else:  # the folder is new, and to be filled from there, or one of the two was copied from the other by hand
            is_same = not layout.is_run(self.run) and self.settings.resume in (None, "latest")
        if not is_same and not any(self._is_there(name) for name in folders):
            raise InputError(f"{remote.shown} holds another run than {self.run}; {fix}")

    def _is_there(self, name: str) -> bool:
        """Whether the mirror has this local folder, whole."""
        return store.is_own(self.run / name) and self.remote.has(name, (self.run / name / layout.MANIFEST).read_bytes())

    def persistently(self, work: Callable[[], object]) -> None:
        pause = 1
        while True:
            try:
                work()
                self.failure = None
                return
            except SftlibError:
                raise
            except Exception as error:
                self.refuse_if_denied(error)
                self.note_failure(error, "the run waits for it, as it may hold a checkpoint")
                self.give_up_if_late("nothing was trained; run again once it is back, or without --ckpt-mirror")
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def refuse_if_denied(self, error: Exception) -> None:
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            cause = self.remote.explain(error)
            raise InputError(f"--ckpt-mirror {self.remote.shown}: {cause}; check the credentials") from None

    def note_failure(self, error: Exception, outcome: str = "training goes on, and the copy is tried again") -> None:
        self.is_connected = False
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

"""Where a run is saved, when it stops and how it resumes."""

import re
from dataclasses import dataclass
from typing import Literal

from sftlib.errors import InputError
from sftlib.paths import require_folder_name
from sftlib.settings.fields import Settings, option

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    ckpt_folder: str | None = option(None, "the run's folder (default: a new one under runs/)", metavar="FOLDER")
    save_every: int | None = option(None, "steps between checkpoints (default: every 30 minutes)", at_least=1)
    keep_last: int | Literal["all"] = option(2, "checkpoints to keep", metavar="N|all", at_least=1)
    auto_resume: bool = option(False, "continue from the folder's newest whole checkpoint, if it has any")
    resume: str | None = option(None, "continue from this checkpoint, or fail", metavar="CHECKPOINT|latest")
    stop_at_step: int | None = option(None, "save and stop after this step; the schedule is unchanged", at_least=1)
    max_time: float | str | None = option(
        None, "save and stop after this long: seconds, 90m, 12h or HH:MM:SS", metavar="TIME", above=0
    )
    ckpt_mirror: str | None = option(
        None, "copy the run to this fsspec URL, and resume from there on a new machine", metavar="URL"
    )
    mirror_minutes: float = option(
        10.0, "how long a start or an end waits for a mirror that is down", above=0, flag=False
    )
    save_minutes: float = option(30.0, "minutes between checkpoints without --save-every", above=0, flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume == "":
            raise InputError("--resume is empty; give it a path")
        if self.ckpt_folder == "":
            raise InputError("--ckpt-folder is empty; give it a path")
        if self.ckpt_mirror == "":
            raise InputError("--ckpt-mirror is empty; give it a URL")
        require_folder_name(
            "--ckpt-folder", self.ckpt_folder or "runs", "give a local one, and the URL as --ckpt-mirror"
        )
        require_folder_name("--resume", self.resume or ".", "give the URL as --ckpt-mirror, with --auto-resume")
        if self.auto_resume and self.resume:
            raise InputError("--auto-resume and --resume both choose the checkpoint; give one of them")
        if not self.ckpt_folder and (self.auto_resume or self.resume == "latest"):
            flag = "--auto-resume" if self.auto_resume else "--resume latest"
            raise InputError(f"{flag} needs --ckpt-folder, the run's folder to look in")
        if isinstance(self.max_time, str):
            object.__setattr__(self, "max_time", _seconds(self.max_time))

    @property
    def resumes_newest(self) -> bool:
        return self.auto_resume or self.resume == "latest"

    @property
    def names_checkpoint(self) -> bool:
        return self.resume not in (None, "latest")


def _seconds(text: str) -> float:
    """A time in seconds: "5400", "90m", "1.5h" and "01:30:00" are all 5400.0."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text):
        return float(match[1]) * _SECONDS[match[2]]
    if match := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        hours, minutes, seconds = map(int, match.groups())
        return hours * 3600.0 + minutes * 60 + seconds
    raise InputError(f"--max-time must be seconds, or a time such as 90m, 12h or 01:30:00, not {text!r}")

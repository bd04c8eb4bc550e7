"""Where a run's metrics are sent, beside its own folder."""

import re
from dataclasses import dataclass

from sftlib.errors import InputError
from sftlib.settings.fields import Settings, option

WANDB_ANSWERS_HELP = "also send prompts, references and outputs to W&B"


@dataclass(frozen=True, kw_only=True)
class TrackingSettings(Settings):
    wandb_project: str | None = option(None, "log to this W&B project (default: W&B is not used)", metavar="NAME")
    wandb_answers: bool = option(False, WANDB_ANSWERS_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wandb_project is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", self.wandb_project):
            raise InputError(
                f"--wandb-project {self.wandb_project!r} is not a name that W&B takes; use 1 to 128 characters and "
                "none of / \\ # ? % :, and give a team in WANDB_ENTITY"
            )

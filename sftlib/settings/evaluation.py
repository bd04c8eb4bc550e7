"""When and how a run is validated."""

from dataclasses import dataclass

from sftlib.settings.fields import Settings, option


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(Settings):
    eval_every: int | None = option(
        None, "steps between validations (default: before the first and after the last only)", at_least=1
    )

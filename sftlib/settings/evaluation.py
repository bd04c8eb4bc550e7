"""When and how a run is validated."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from sftlib.errors import InputError
from sftlib.settings.fields import Settings, option

SCORES = ("exact_match", "f1", "chrf", "tool_decision", "tool_name", "tool_call")
# The other keys of metrics.jsonl, of saved answers and of `sftlib evaluate --json`, which no metric may replace.
_TAKEN = re.compile(
    r"(val_|router_)?loss(_scale)?|(has|no)_answer_\w+|step|epoch|questions|too_long|cut_short|missing|examples|lr|auto"
    r"|grad_norm|(computed_|target_)?tokens|seconds|peak_memory|skipped(_steps)?|answers"
    r"|id|prompt|references?|output|source|place|calls|\w+_questions|model|unseen"
)


def metric_name(metric: Any) -> str:
    """That of its function. A `functools.partial` has its function's, and any other object its class's."""
    if isinstance(metric, str):
        return metric.rpartition(":")[2]
    return getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(Settings):
    """What a validation generates. `CausalLMModule` takes these too."""

    max_new_tokens: int | None = option(
        None, "longest generated answer; 0 turns generation off (default: enough for the references)", at_least=0
    )
    questions: int | Literal["all"] | None = option(
        None, "validation examples to generate answers for (default: by the run's size)", at_least=1, flag=False
    )
    metric: tuple[str | Callable[..., Any], ...] = option(
        (), "a score of your own, from an output and its references; may be repeated", metavar="MODULE:FUNCTION"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [metric_name(metric) for metric in self.metric]
        for metric, name in zip(self.metric, names, strict=True):
            if isinstance(metric, str) and not (metric.rpartition(":")[0] and name):
                raise InputError(f"--metric {metric} must name a module and its function, as in scores:is_right")
            if not name.isidentifier():
                raise InputError(f"a metric is logged under its function's name, and {name} is none; write it with def")
            if name in SCORES or _TAKEN.fullmatch(name) or names.count(name) > 1:
                raise InputError(f"--metric {name} has the name of another metric; rename its function")
        if names and self.max_new_tokens == 0:
            raise InputError("--metric scores generated answers, which --max-new-tokens 0 turns off; drop one of them")


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(ScoringSettings):
    """With the command's schedule. In Python that is the Trainer's `val_check_interval` and a `ModelCheckpoint`."""

    eval_every: int | None = option(
        None, "steps between validations (default: before the first and after the last only)", at_least=1
    )
    best_metric: (
        Literal["auto", "val_loss", "f1", "exact_match", "chrf", "tool_decision", "tool_name", "tool_call"] | str
    ) = option(
        "auto",
        "what the best checkpoint is chosen by; also a --metric's name, or one source's METRIC/NAME; auto is tool_call "
        "where replies call tools, f1 for SQuAD, else val_loss",
    )
    patience: int | None = option(None, "stop after this many validations without a new best", at_least=1)
    final: Literal["auto", "last", "best"] = option(
        "auto", "which step becomes final/; auto is the last, unless both its loss and its score are clearly worse"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        known = ["auto", "val_loss", *SCORES, *map(metric_name, self.metric)]
        best = self.best_metric.partition("/")[0]
        if best not in known:
            raise InputError(f"--best-metric must be {', '.join(known)} or a --metric's name, not {best!r}")
        if self.patience and not self.eval_every:
            raise InputError("--patience counts validations, and there are none before the end; add --eval-every N")
        if self.max_new_tokens == 0 and best not in ("auto", "val_loss"):
            raise InputError(
                f"--best-metric {self.best_metric} scores generated answers, which --max-new-tokens 0 turns off; "
                "drop one of them"
            )

"""A run's update, validation, saving and tracking, and all its settings together."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from sftlib.errors import InputError, did_you_mean
from sftlib.paths import require_folder_name, require_model_name
from sftlib.settings.data import DataSettings, StepSettings
from sftlib.settings.fields import Settings, as_flag, hints, option
from sftlib.settings.model import LoraSettings, ModelSettings, StrategySettings, TrainingComputeSettings

WARMUP_SHARE = 0.03
SCORES = ("exact_match", "f1", "chrf", "tool_decision", "tool_name", "tool_call")
PREFERENCE_SCORES = ("preference_accuracy", "reward_margin")
# A user's metric may have one of these names, and then takes that score's place.
REPLACEABLE_SCORES = ("accuracy", "macro_f1", "json_valid", "json_match", "json_field_f1")
# The other keys of metrics.jsonl, of saved answers and of `sftlib evaluate --json`, which no metric may replace.
_TAKEN = re.compile(
    r"(val_|router_)?loss(_scale)?|(has|no)_answer_\w+|step|epoch|questions|too_long|cut_short|missing|examples|lr|auto"
    r"|grad_norm|(computed_|target_)?tokens|seconds|peak_memory|skipped(_steps)?|answers"
    r"|id|prompt|references?|output|source|place|calls|\w+_questions|model|unseen|per_label|per_field|confusions"
    r"|likeliest_label|teacher_kl|preference_accuracy|reward_margin"
)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_WANDB_ANSWERS_HELP = "also send prompts, references and outputs to W&B"


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    optimizer: Literal["adamw", "adamw8bit", "adafactor"] = option(
        "adamw", "to save memory, adamw8bit keeps a quarter of AdamW's state, and adafactor almost none"
    )
    lr: float | None = option(
        None, "peak learning rate (default: chosen from the model's width, the optimizer and LoRA)", at_least=0
    )
    lr_schedule: Literal["linear", "cosine", "constant"] = option("linear", "how the rate falls after the warm-up")
    warmup_steps: int | None = option(
        None, f"steps over which the rate rises (default: {WARMUP_SHARE:.0%} of the run)", at_least=0
    )
    weight_decay: float = option(0.0, "decoupled weight decay; never applied to biases and norms", at_least=0)
    grad_clip: float = option(1.0, "largest gradient norm; 0 turns clipping off", at_least=0)
    router_aux_loss: float = option(0.0, "weight of a mixture of experts' load-balancing loss", at_least=0)
    dpo_beta: float = option(0.1, "on preference pairs, how firmly the model is held to its start", above=0)
    teacher: str | None = option(None, "learn from this model's distribution at each target", metavar="MODEL")
    teacher_weight: float = option(0.5, "the teacher's share of the loss, up to 1", at_least=0, at_most=1)
    min_lr: float = option(0.0, "rate that the schedule falls to", at_least=0, flag=False)
    betas: tuple[float, float] = option((0.9, 0.999), "AdamW's decay rates", at_least=0, below=1, flag=False)
    eps: float = option(1e-8, "AdamW's epsilon", above=0, flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is not None and self.lr > 1:
            raise InputError(f"--lr {self.lr:g} would wreck the model; give a rate such as 2e-4, with its minus sign")
        if self.teacher is None and self.teacher_weight != OptimizerSettings.teacher_weight:
            raise InputError("--teacher-weight applies only with a teacher; add --teacher MODEL")
        if self.teacher == "":
            raise InputError("--teacher is empty; give a hub id or a folder")
        require_model_name("--teacher", self.teacher or "")


def metric_name(metric: Any) -> str:
    """Name a metric after its function, also inside a `functools.partial`, and any other object after its class."""
    if isinstance(metric, str):
        return metric.rpartition(":")[2]
    return getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)


def is_taken(name: str) -> bool:
    """Tell whether a score of the user's cannot have this name."""
    return name in SCORES or bool(_TAKEN.fullmatch(name))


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
        (),
        "a score of your own, or a dict of them, from an output and its references; may be repeated",
        metavar="MODULE:FUNCTION",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [metric_name(metric) for metric in self.metric]
        for metric, name in zip(self.metric, names, strict=True):
            if isinstance(metric, str) and not (metric.rpartition(":")[0] and name):
                raise InputError(f"--metric {metric} must name a module and its function, as in scores:is_right")
            if not name.isidentifier():
                raise InputError(f"a metric is logged under its function's name, and {name} is none; write it with def")
            if is_taken(name) or names.count(name) > 1:
                raise InputError(f"--metric {name} has the name of another metric; rename its function")
        if names and self.max_new_tokens == 0:
            raise InputError("--metric scores generated answers, which --max-new-tokens 0 turns off; drop one of them")


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(ScoringSettings):
    """With the command's schedule. In Python that is the Trainer's `val_check_interval` and a `ModelCheckpoint`."""

    eval_every: int | None = option(
        None, "steps between validations (default: before the first and after the last only)", at_least=1
    )
    best_metric: str = option(
        "auto",
        "what the best checkpoint is chosen by: val_loss, a score such as f1, accuracy or a --metric's, or one "
        "source's METRIC/NAME; auto is tool_call where replies call tools, accuracy for labels, f1 for SQuAD, else "
        "val_loss",
        metavar="METRIC",
    )
    patience: int | None = option(None, "stop after this many validations without a new best", at_least=1)
    final: Literal["auto", "last", "best"] = option(
        "auto", "which step becomes final/; auto is the last, unless both its loss and its score are clearly worse"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        known = ["auto", "val_loss", *SCORES, *REPLACEABLE_SCORES, *PREFERENCE_SCORES]
        best = self.best_metric.partition("/")[0]
        if best not in known and not self.metric:  # the keys of a metric's dict are known only once it has run
            raise InputError(f"--best-metric must be {', '.join(known)} or a --metric's name, not {best!r}")
        if self.patience and not self.eval_every:
            raise InputError("--patience counts validations, and there are none before the end; add --eval-every N")
        if self.max_new_tokens == 0 and best not in ("auto", "val_loss", *PREFERENCE_SCORES):
            raise InputError(
                f"--best-metric {self.best_metric} scores generated answers, which --max-new-tokens 0 turns off; "
                "drop one of them"
            )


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
    verbose: bool = option(False, "print the details too, which are otherwise only in the run's sftlib.log")
    mirror_minutes: float = option(
        10.0, "how long a start or an end waits for a mirror that is down", above=0, flag=False
    )
    save_minutes: float = option(30.0, "minutes between checkpoints without --save-every", above=0, flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("resume", "ckpt_folder", "ckpt_mirror"):
            if getattr(self, name) == "":
                raise InputError(f"{as_flag(name)} is empty; give it a value, or leave it out")
        require_folder_name(
            "--ckpt-folder", self.ckpt_folder or "runs", "give a local one, and the URL as --ckpt-mirror"
        )
        require_folder_name("--resume", self.resume or ".", "give the URL as --ckpt-mirror, with --auto-resume")
        if self.auto_resume and self.resume:
            raise InputError("--auto-resume and --resume both choose the checkpoint; give one of them")
        if self.resumes_newest and not self.ckpt_folder:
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
    """Read a time as seconds: "5400", "90m", "1.5h" and "01:30:00" are all 5400.0."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text):
        return float(match[1]) * _SECONDS[match[2]]
    if match := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        hours, minutes, seconds = map(int, match.groups())
        return hours * 3600.0 + minutes * 60 + seconds
    raise InputError(f"--max-time must be seconds, or a time such as 90m, 12h or 01:30:00, not {text!r}")


@dataclass(frozen=True, kw_only=True)
class TrackingSettings(Settings):
    wandb_project: str | None = option(None, "log to this W&B project (default: W&B is not used)", metavar="NAME")
    wandb_answers: bool = option(False, _WANDB_ANSWERS_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wandb_project is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", self.wandb_project):
            raise InputError(
                f"--wandb-project {self.wandb_project!r} is not a name that W&B takes; use 1 to 128 characters and "
                "none of / \\ # ? % :, and give a team in WANDB_ENTITY"
            )


@dataclass(frozen=True)
class ModuleSettings(ScoringSettings, LoraSettings, TrainingComputeSettings, OptimizerSettings, ModelSettings):
    """The keywords of `CausalLMModule`."""

    model: Any = option(ModelSettings.model, "a name or a folder, or a loaded PreTrainedModel or PeftModel", flag=False)
    _: KW_ONLY
    tokenizer: Any = option(None, "a loaded tokenizer (default: the one in the model's folder)", flag=False)
    loss: Callable[..., Any] | None = option(None, "from logits and targets to a value for each target", flag=False)
    wandb_answers: bool = option(False, _WANDB_ANSWERS_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.model, str) and not hasattr(self.model, "get_input_embeddings"):
            kind = type(self.model).__name__
            raise InputError(f"model must be a name, a folder, a PreTrainedModel or a PeftModel, not a {kind}")
        if self.tokenizer is not None and not hasattr(self.tokenizer, "get_added_vocab"):
            kind = type(self.tokenizer).__name__
            raise InputError(f"tokenizer must be one of transformers', not a {kind}; load it with AutoTokenizer")


@dataclass(frozen=True, kw_only=True)
class Run:
    """The groups, by the names that a recipe, `--set` and a config file use."""

    model: ModelSettings
    data: DataSettings
    steps: StepSettings
    optimizer: OptimizerSettings
    execution: StrategySettings
    compute: TrainingComputeSettings
    lora: LoraSettings
    output: OutputSettings
    evaluation: EvaluationSettings
    tracking: TrackingSettings
    loggers: list[Any] = field(default_factory=list)  # further Lightning loggers
    callbacks: list[Any] = field(default_factory=list)  # and callbacks


EXTRAS = {"loggers": "Logger", "callbacks": "Callback"}  # the fields of a run that hold Lightning's objects
GROUPS = {name: kind for name, kind in hints(Run).items() if name not in EXTRAS}
GROUP_OF = {name: group for group, settings in GROUPS.items() for name in hints(settings)}
TYPE_OF = {name: hint for settings in GROUPS.values() for name, hint in hints(settings).items()}


def setting_at(path: str) -> str:
    """Name the setting that a user means: "max-steps" and "steps.max_steps" are both "max_steps"."""
    group, _, name = path.replace("-", "_").rpartition(".")
    if path in EXTRAS or (name in GROUP_OF and group in ("", GROUP_OF[name])):
        return name
    known = [f"{GROUP_OF[other]}.{other}" for other in GROUP_OF] if group else [*GROUP_OF, *EXTRAS]
    nearest = f"{GROUP_OF[name]}.{name}" if name in GROUP_OF else path  # it may only be under the wrong group
    hint = did_you_mean(nearest, known, "`sftlib train --dry-run` lists them all")
    raise InputError(f"there is no setting {path}; {hint}")

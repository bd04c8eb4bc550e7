"""Choose the prompts that a run's validations answer, and keep them and the results across a resume."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from sftlib.console import counted, say
from sftlib.errors import InputError
from sftlib.evaluation import table
from sftlib.evaluation.evaluator import Evaluator
from sftlib.lightning.datamodule import SFTDataModule
from sftlib.settings.evaluation import ScoringSettings

OLD_MOST_NEW_TOKENS = 512  # up to sftlib 0.2.0


class Draw(NamedTuple):
    """How a run's prompts were drawn and scored. A resumed run keeps to it, so that its scores compare."""

    size: int = 0  # even if the run has become longer; 0 before any draw
    as_in_0_1: bool = False  # sftlib 0.1.0 drew among last replies only, and without regard to sources
    has_old_rules: bool = False  # see `Evaluator`
    max_new_tokens: int = 0  # 0 if that is not known


NO_DRAW = Draw()


class ValidationCallback(Callback):
    """`CausalLMModule` adds one to any Trainer. The validation itself is its `validation_step`."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []  # each validation's metrics
        self._data: str | None = None  # the fingerprint of the data that `rows` are about
        self._draw = NO_DRAW
        self.has_new_limit = False  # whether the scores to come have another limit on new tokens than `rows`

    @property
    def state_key(self) -> str:
        return "Validate"  # checkpoints have the state under this key, whatever the class is called

    def state_dict(self) -> dict[str, Any]:
        draw = self._draw._asdict()
        return {"rows": self.rows, "data": self._data, "count": draw.pop("size"), **draw}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows, self._data = state_dict["rows"], state_dict["data"]
        self._draw = Draw(
            state_dict["count"],
            state_dict.get("as_in_0_1", True),
            state_dict.get("has_old_rules", True),
            state_dict.get("max_new_tokens", 0),
        )

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._draw.size:  # a run with no step left is checked against its record before training would start
            pl_module.choose_evaluator(self._draw)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        dataset = pl_module.data.prepared.val
        fingerprint = dataset.fingerprint if dataset else None
        if self._data not in (None, fingerprint):  # scores on other data cannot be compared with those to come
            self.rows, self._draw = [], NO_DRAW
        self._data = fingerprint
        # Chosen again, as a checkpoint may have brought its count, and the date that its chat template prints.
        evaluator = pl_module.choose_evaluator(self._draw)
        if evaluator and evaluator.prompts and trainer.enable_validation:
            self.has_new_limit = self._draw.max_new_tokens not in (0, evaluator.max_new_tokens)
            self._draw = self._draw._replace(size=len(evaluator.prompts), max_new_tokens=evaluator.max_new_tokens)
            if evaluator.runnable:
                say(_announcement(evaluator))
            evaluator.warn()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        evaluation = pl_module.last_evaluation
        if trainer.state.fn != "fit" or evaluation is None:  # a subclass may validate in a way of its own
            return
        self.rows.append({"step": trainer.global_step, **evaluation.validation_metrics()})
        if not evaluation.has_answers or not trainer.is_global_zero:
            return
        for logger in trainer.loggers:
            may_have_them = pl_module.settings.wandb_answers or not isinstance(logger, WandbLogger)
            if hasattr(logger, "log_table") and may_have_them:
                logger.log_table(key="answers", **table.for_logger(evaluation.predictions), step=trainer.global_step)

    def has_validated(self, step: int) -> bool:
        return any(row["step"] == step for row in self.rows)


def evaluator_for(data: SFTDataModule, settings: ScoringSettings, trainer: Trainer, earlier: Draw) -> Evaluator | None:
    """The number of prompts is the one that is given, else the one before a resume, else what the run can afford."""
    if not data.prepared.val and settings.metric:
        raise InputError("--metric needs validation data; give --val-data or --val-fraction")
    if not data.prepared.val:
        return None
    evaluator = Evaluator.of(data.prepared.val, settings)
    if earlier.has_old_rules:
        limit = settings.max_new_tokens or earlier.max_new_tokens or min(evaluator.max_new_tokens, OLD_MOST_NEW_TOKENS)
        evaluator = replace(evaluator, max_new_tokens=limit, longer_limits={}, has_old_rules=True)
    if earlier.as_in_0_1:
        evaluator = evaluator.with_last_replies()
    if not evaluator.prompts or settings.questions == "all":
        return evaluator
    count = settings.questions or earlier.size
    if not count and trainer.state.fn != "fit":  # `Trainer.validate` has no training time to take a share of
        return evaluator
    if not count:
        train = data.prepared.train
        examples = data.steps * min(data.settings.global_batch_size, len(train))
        count = evaluator.affordable_prompts(train.tokens / len(train) * examples, _validations(trainer, data.steps))
        count = max(count, len(data.prepared.val.source_names))  # or the estimate would lack a source
    return evaluator.with_subset(count, data.settings.seed, by_source=not earlier.as_in_0_1)


def _validations(trainer: Trainer, steps: int) -> int:
    """In the whole run, with the one before the first step. An interval of time counts as one, at the end."""
    interval = trainer.val_check_interval
    if isinstance(interval, int):
        return 1 + math.ceil(steps / interval)
    if isinstance(interval, float) and interval > 0:  # a share of the run
        return 1 + min(steps, math.ceil(1 / interval))
    return 2


def _announcement(evaluator: Evaluator) -> str:
    count, total = len(evaluator.prompts), len(evaluator.dataset.eval_prompts())
    start = f"Scores: greedy answers of up to {evaluator.limit_in_words} to"
    questions = counted(total, "validation question")
    if count < total:
        return f"{start} the same {count:,} of {questions} (--set evaluation.questions=N|all for more)"
    if total > 1:
        return f"{start} all {questions}"
    return f"{start} the {questions}"

"""Validate before the first step, every so many steps, and after the last."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from sftlib.console import say
from sftlib.lightning.stopping import StopOnSignal
from sftlib.settings.evaluation import EvaluationSettings


class Validate(Callback):
    """Runs before a step's checkpoint is saved, so that a resumed run neither repeats a validation nor loses one.

    Lightning's own validation loop comes after the save, and skips the last step unless it falls on the interval.
    """

    def __init__(self, settings: EvaluationSettings, stopping: StopOnSignal) -> None:
        self.settings = settings
        self.stopping = stopping
        self.rows: list[dict[str, Any]] = []

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._validate_if_due(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._validate_if_due(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def _validate_if_due(self, module: Any) -> None:
        step, every, corpus = module.global_step, self.settings.eval_every, module.data.prepared.val
        is_due = step in (0, module.data.steps) or (every and step % every == 0)
        if not corpus or not is_due or any(row["step"] == step for row in self.rows):
            return
        if self.stopping.poll(module.strategy.ranks):
            return  # the grace period is for saving; the resumed run validates
        module.validation_step(corpus)
        self.rows.append(module.last_metrics)
        say(f"Validation at step {step}: loss {module.last_metrics['val_loss']:.4f}")

"""The learning rate of each step."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from sftlib.model.wrapper import ModelWrapper
from sftlib.optim.optimizer import default_lr
from sftlib.settings.run import WARMUP_SHARE, OptimizerSettings


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The rate of each step. No step is wasted at a rate of zero.

    linear, 6 steps, 2 of warm-up:   1/2  1  1  3/4  1/2  1/4   times `lr`
    """

    lr: float
    lr_schedule: str
    warmup_steps: int
    steps: int
    min_lr: float = 0.0

    @classmethod
    def of(cls, settings: OptimizerSettings, wrapper: ModelWrapper, steps: int, is_dpo: bool) -> "Schedule":
        """The schedule for a run of `steps`, with defaults for what the settings leave open."""
        lr = settings.lr
        if lr is None:
            lr = default_lr(wrapper.width, settings.optimizer, is_lora=bool(wrapper.adapter), is_dpo=is_dpo)
        warmup_steps = settings.warmup_steps
        if warmup_steps is None:
            warmup_steps = math.ceil(WARMUP_SHARE * steps)
        return cls(
            lr=lr, lr_schedule=settings.lr_schedule, warmup_steps=warmup_steps, steps=steps, min_lr=settings.min_lr
        )

    def lr_at(self, step: int) -> float:
        """The learning rate of `step`, which counts from 0."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.lr_schedule == "constant":
            return self.lr
        decay_steps = max(1, self.steps - self.warmup_steps)
        done = min(1.0, (step - self.warmup_steps) / decay_steps)
        # The share of the way from `min_lr` up to `lr`, which falls from 1 to 0.
        left = 1 - done if self.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


class Scheduler(torch.optim.lr_scheduler.LRScheduler):
    """Its only state is the step, so a resumed run follows the schedule that it is given now."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        # torch calls its counter `last_epoch`, but here it counts steps.
        return [self.schedule.lr_at(self.last_epoch)] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], torch.Tensor):  # as torchao keeps it
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

"""Learn from a teacher: a target's loss is `(1 - weight) * cross-entropy + weight * KL(teacher, student)`.

The teacher runs each pass just before the student, so it shares the same text. Its logits are taken in the student's
chunks, so no step holds all of either.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sftlib.data.batching.tree import MicroBatch
from sftlib.engine.forking import Fork
from sftlib.engine.loss import Targets, logits_at, model_inputs, on_device, split_at_head
from sftlib.engine.objective import Objective
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.run import ModuleSettings


class Distillation(Objective):
    def __init__(self, wrapper: ModelWrapper, settings: ModuleSettings, teacher: ModelWrapper) -> None:
        super().__init__(wrapper, settings)
        self.teacher, self.share = teacher, settings.teacher_weight
        self._forget()

    def _forget(self) -> None:
        self._fork: Fork | None = None
        self._states = torch.empty(0)  # the teacher's at each target of the pass
        self._to_logits: Callable[[Tensor], Tensor] = torch.clone  # from any of those

    @contextmanager
    def stepping(self, microbatches: list[MicroBatch], examples: Sequence[int]) -> Iterator[None]:
        plan = self.wrapper.plan.teacher
        assert plan is not None
        with super().stepping(microbatches, examples), self.teacher.evaluating(plan), torch.enable_grad():
            try:
                yield
            finally:
                self._forget()

    def pass_loss(self, wrapper: ModelWrapper, microbatch: MicroBatch, scale: float, **inputs: Any) -> Tensor:
        with torch.no_grad():
            if self._fork and microbatch.cached:
                self._fork.branch_loss(microbatch)
            elif microbatch.branches:
                self._fork = Fork(self.teacher, microbatch, self._run_teacher)
            else:
                self._run_teacher(self.teacher, microbatch)
        return super().pass_loss(wrapper, microbatch, scale, **inputs)

    def _run_teacher(self, teacher: ModelWrapper, microbatch: MicroBatch, **more_inputs: Any) -> Tensor:
        """Up to its head, if that can be run apart. FSDP keeps the head gathered until the step's end."""

        def run(teacher: ModelWrapper) -> Tensor:
            inputs, places = model_inputs(teacher, microbatch) | more_inputs, microbatch.target_places
            if teacher.plan.head_use == "chunked" and len(places):
                self._states, self._to_logits = split_at_head(teacher.model, inputs, on_device(teacher, places))
            else:
                self._states, self._to_logits = logits_at(teacher, places, inputs), torch.clone
            return self._states

        return teacher(run)

    def target_terms(self, logits: Tensor, targets: Targets) -> dict[str, Tensor]:
        terms = super().target_terms(logits, targets)
        with torch.no_grad(), self.teacher.autocast():
            taught = self._to_logits(self._states[targets.first : targets.first + len(targets.ids)])
        divergence = kl_divergence(taught, logits)
        return terms | {"loss": (1 - self.share) * terms["loss"] + self.share * divergence, "teacher_kl": divergence}


def kl_divergence(teacher_logits: Tensor, logits: Tensor) -> Tensor:
    """One value for each target. Models of one family pad their heads to different sizes, with ids of no token."""
    size = min(teacher_logits.shape[1], logits.shape[1])
    taught = functional.softmax(teacher_logits[:, :size], dim=1, dtype=torch.float32)
    own = functional.log_softmax(logits, dim=1, dtype=torch.float32)[:, :size]
    return -torch.special.entr(taught).sum(1) - (taught * own).sum(1)

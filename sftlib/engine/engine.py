"""One optimizer step, from its examples to the update. `TrainEngine.step` is the place to start reading."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from sftlib.console import warn
from sftlib.data.batching.packing import Packer, RankPlan
from sftlib.data.batching.sampler import StepSource, dropout_seed
from sftlib.data.batching.tree import MicroBatch
from sftlib.distributed.hardware import peak_memory
from sftlib.distributed.ranks import Ranks
from sftlib.engine.example_losses import ExampleLosses
from sftlib.engine.gradients import GradientAccumulator, LossScale, StepMetrics
from sftlib.engine.objective import Objective
from sftlib.errors import InputError, RankError, SftlibError, is_out_of_memory
from sftlib.model.plan import ExecutionPlan

MOST_SKIPPED_IN_A_ROW = 3
OWN_LOSS = "pass CausalLMModule(loss=...), a function of each target's logits"


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimizer step, which is also one Lightning batch. The counts are over all ranks."""

    number: int  # from 0
    share: RankPlan  # this rank's sequences and micro-batches
    indices: NDArray[np.int64]  # of its examples, in the data set
    tokens: int
    denominator: int  # of the objective
    seconds: float = 0.0  # that training waited for it

    def __getitem__(self, key: object) -> NoReturn:
        raise InputError(f"a step is packed micro-batches, and no dict of tensors; for a loss of your own, {OWN_LOSS}")

    def keys(self) -> NoReturn:
        """This is what `model(**batch)` calls."""
        self.__getitem__(None)


@dataclass(frozen=True, kw_only=True)
class StepResult:
    step: Step
    measured: StepMetrics
    losses: ExampleLosses
    lr: float
    loss_scale: LossScale | None  # in fp16, as the step ran with it
    seconds: float
    peak_memory: int  # bytes, on the fullest rank

    def row(self) -> dict[str, float]:
        """The step's row of metrics."""
        measured, dataset = self.measured, self.losses.dataset
        row = measured.terms | self.losses.scores()
        row |= {
            "grad_norm": measured.grad_norm,
            "lr": self.lr,
            "examples": len(self.step.indices),
            "tokens": self.step.tokens,
            "computed_tokens": measured.computed_tokens,
            "target_tokens": int(dataset.targets[self.step.indices].sum()),
            "seconds": self.seconds,
            "peak_memory": self.peak_memory,
        }
        if dataset.is_mixed:
            row |= {f"examples/{name}": 0 for name in dataset.source_names}
        for name, part in self.losses.by_source().items():
            row |= {f"examples/{name}": len(part.indices), f"loss/{name}": part.mean}
        if not measured.is_finite:
            row["skipped"] = True
        if self.loss_scale:
            row["loss_scale"] = self.loss_scale.scale
            row["skipped_steps"] = self.loss_scale.skipped_steps + (not measured.is_finite)
        return row


class TrainEngine:
    """Owns the plan, the gradients and the loss scale of one fit. Every rank must make the same calls.

    A step's gradient is that of each example alone through the stock model. The plan, the strategy and the number of
    ranks change only its speed.
    """

    gradients: GradientAccumulator  # from `start` on

    def __init__(
        self, objective: Objective, plan: ExecutionPlan, steps: StepSource, grad_clip: float, ranks: Ranks
    ) -> None:
        self.objective = objective
        self.wrapper = objective.wrapper
        self.plan = plan
        self.steps = steps
        self.grad_clip = grad_clip
        self.ranks = ranks
        self.steps_done = 0
        self.skipped_in_a_row = 0
        self.loss_scale = LossScale() if plan.precision == "fp16" else None

    def start(self) -> None:
        """Take the weights that require a gradient now as those that train."""
        self.gradients = GradientAccumulator(self.objective)

    def step(self, step: Step, lr: float, update: Callable[[], None]) -> StepResult:
        """Take the gradient of all the step's examples over all ranks, and call `update`, which steps the optimizer."""
        started, gradients, loss_scale = time.perf_counter(), self.gradients, self.loss_scale
        if sum(parameter.requires_grad for parameter in self.wrapper.parameters()) != len(gradients.parameters):
            raise InputError("requires_grad has changed during the fit; freeze weights before it, or start another fit")
        self._accumulate_within_memory(step)
        measured = gradients.reduce()

        if measured.is_finite:
            gradients.clip(measured.grad_norm, self.grad_clip)
        else:
            gradients.drop()  # then the update changes no weight, but the step still counts
        update()
        gradients.drop()  # which makes room for a validation or a save
        self.steps_done = step.number + 1
        self._note_outcome(measured)

        (peak,) = self.ranks.all_reduce_max([peak_memory(self.wrapper.parallel.device)])
        return StepResult(
            step=step,
            measured=measured,
            losses=ExampleLosses.of(self.steps.dataset, step.indices, np.array(measured.by_example)),
            lr=lr,
            loss_scale=loss_scale,
            seconds=step.seconds + time.perf_counter() - started,
            peak_memory=peak,
        )

    def _accumulate_within_memory(self, step: Step) -> None:
        """A step's gradient does not depend on how it is cut, so if memory runs out, the plan cuts it smaller.

        If one rank runs out, all start again, as the buckets that they have reduced by then lack part of its gradient.
        """
        first_size, microbatches = self.plan.packer.micro_batch_tokens, step.share.microbatches
        if self.wrapper.parallel.sharded:
            if failed := self._try_passes(step, microbatches):
                raise RankError(_cannot_repeat(failed, first_size))
            return

        plan = self.plan
        while True:
            size = plan.packer.micro_batch_tokens
            hopeless_tokens = 0  # the length of a sequence that does not fit even alone
            if failed := self._try_passes(step, microbatches):
                self.gradients.reduction.send_rest()  # which the other ranks are waiting for
                if failed.is_one_sequence or size == 1:
                    hopeless_tokens = failed.longest
                size = _smaller_size(failed, size)
            # One collective serves for both, since the smallest size is the largest of the negated ones.
            hopeless_tokens, negated_size = self.ranks.all_reduce_max([hopeless_tokens, -size])
            if hopeless_tokens:
                raise SftlibError(_too_long(hopeless_tokens))
            if -negated_size == plan.packer.micro_batch_tokens:
                break
            plan = plan.after_out_of_memory(-negated_size)
            microbatches = plan.packer.make_microbatches(step.share.share)

        self.plan = plan
        if plan.packer.micro_batch_tokens != first_size:
            warn(
                f"out of memory, so the step was repeated in smaller passes, for the same gradient. From here on a "
                f"pass has up to {plan.micro_batch_tokens:,} tokens, not {first_size:,}; checkpoints record that"
            )

    def _try_passes(self, step: Step, microbatches: list[MicroBatch]) -> MicroBatch | None:
        """If memory runs out, free what the passes held, and give the micro-batch that failed."""
        seed = dropout_seed(self.steps.settings.seed, step.number, self.wrapper.parallel.data_rank)
        scale = self.loss_scale.scale if self.loss_scale else 1.0
        try:
            torch.manual_seed(seed)  # so that no checkpoint needs a random generator's state
            self.gradients.accumulate(self.plan, microbatches, step.denominator, scale, step.indices.tolist())
            return None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        # Only now, as the exception's traceback held the failed pass's tensors.
        gc.collect()
        torch.cuda.empty_cache()
        return self.gradients.running or microbatches[0]

    def _note_outcome(self, measured: StepMetrics) -> None:
        """Move the loss scale, and count the steps that were skipped."""
        loss_scale = self.loss_scale
        if measured.is_finite:
            self.loss_scale = loss_scale and loss_scale.after_update()
            self.skipped_in_a_row = 0
            return
        self.loss_scale = loss_scale and loss_scale.after_skip()
        if loss_scale and loss_scale.can_fall and math.isfinite(measured.loss):
            # That is how fp16 finds its scale, and no sign of divergence.
            warn(f"step {self.steps_done} was skipped, as its gradient overflowed fp16; the loss scale is halved")
            return
        self.skipped_in_a_row += 1
        warn(f"step {self.steps_done} was skipped, as its gradient is not finite")

    def require_not_diverged(self) -> None:
        if self.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise SftlibError(
                f"{self.skipped_in_a_row} steps in a row had a gradient that is not finite, so the run stopped. "
                "Any earlier checkpoints are kept; run again with a lower --lr, or with --precision fp32"
            )

    def remaining_steps(self) -> Iterator[Step]:
        """The steps up to the run's end. A thread packs the next one while this one runs."""
        with ThreadPoolExecutor(1) as ahead:
            coming = ahead.submit(self.packed_step, self.steps_done, self.plan.packer)
            for number in range(self.steps_done, self.steps.steps):
                started, packer = time.perf_counter(), self.plan.packer
                step = coming.result()
                if step.share.packer != packer:  # the step before ran out of memory
                    step = self.packed_step(number, packer)
                coming = ahead.submit(self.packed_step, number + 1, packer)
                # This may be a collective, so it is not left to the thread.
                share = step.share.synchronized(self.wrapper.parallel, self.ranks)
                yield replace(step, share=share, seconds=time.perf_counter() - started)

    def packed_step(self, number: int, packer: Packer) -> Step:
        """Step `number` as this rank would run it. It needs only the data, and no other rank."""
        sequences = self.steps.sequences(number)
        return Step(
            number=number,
            share=RankPlan.of(packer, sequences, self.wrapper.parallel),
            indices=self.steps.indices(number),
            tokens=sum(len(sequence.input_ids) for sequence in sequences),
            denominator=self.objective.denominator(sequences),
        )


def _smaller_size(failed: MicroBatch, size: int) -> int:
    """A `micro_batch_tokens` that halves the pass, or what it adds to a long sequence, which no size cuts."""
    tokens = failed.size
    if tokens > size:
        tokens = min(size, tokens - failed.longest)
    return max(1, tokens // 2)


def _cannot_repeat(failed: MicroBatch, size: int) -> str:
    if failed.is_one_sequence:
        return _too_long(failed.size)
    return (
        f"out of memory in a pass of {failed.size:,} tokens, which FSDP2 cannot repeat. Checkpoints so far are whole; "
        f"run again with --auto-resume --micro-batch-tokens {_smaller_size(failed, size)}, "
        "which gives the same steps"
    )


def _too_long(tokens: int) -> str:
    return (
        f"out of memory on one sequence of {tokens:,} tokens, which no --micro-batch-tokens cuts smaller. Checkpoints "
        "so far are whole; resume with --activation-checkpointing or with --strategy fsdp2 on more devices, or start "
        "again with a lower --max-length, --optimizer adafactor or --lora-r 16"
    )

"""A step's gradient: scaled in fp16, added up over its micro-batches and ranks, measured and clipped."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sftlib.data.batching.tree import MicroBatch
from sftlib.distributed.parallel_layout import all_reduce, copies, local
from sftlib.engine import forking
from sftlib.engine.objective import Objective
from sftlib.engine.reduction import Reduction
from sftlib.model.patches import replaced
from sftlib.model.plan import ExecutionPlan
from sftlib.model.sharding import PARTIAL_GRADIENT


@dataclass(frozen=True)
class StepMetrics:
    """Of a whole step, over all ranks."""

    terms: dict[str, float]  # of the objective, each over its denominator
    grad_norm: float  # before clipping
    computed_tokens: int  # padding included, and shared text once a micro-batch
    by_example: tuple[float, ...]  # as `ExampleLosses.of` takes them

    @property
    def loss(self) -> float:
        return self.terms["loss"]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class GradientAccumulator:
    """FSDP reduces the gradients of sharded parameters. The others' are reduced once a step, by `Reduction`.

    A parameter that a step does not use gets zeros.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.wrapper = wrapper = objective.wrapper
        self.parameters = list(wrapper.trainable().values())
        self.sharded = [parameter for parameter in self.parameters if isinstance(parameter, DTensor)]
        replicated = [parameter for parameter in self.parameters if not isinstance(parameter, DTensor)]
        self.reduction = Reduction(wrapper, replicated)
        self.running: MicroBatch | None = None  # after a failure, the micro-batch that failed
        # FSDP takes the mean over the ranks where we need the sum, so the loss is multiplied by this beforehand.
        self._undo_mean = wrapper.parallel.data_ranks if self.sharded else 1

    def compute(self, plan: ExecutionPlan, microbatches: list[MicroBatch], denominator: int) -> StepMetrics:
        """Leave in `.grad` the gradient of the whole step's summed loss, divided by its `denominator`."""
        self.accumulate(plan, microbatches, denominator)
        return self.reduce()

    def accumulate(
        self,
        plan: ExecutionPlan,
        microbatches: list[MicroBatch],
        denominator: int,
        loss_scale: float = 1.0,
        examples: Sequence[int] = (),
    ) -> None:
        """The passes of `compute`, and the start of its reduction. It starts from zero, so all ranks can repeat it.

        `examples` are the step's indices in the data set. Without them it is a trial, and no example's loss is kept.
        """
        self.running = None
        self.drop()
        self.reduction.zero()
        scale = loss_scale * self._undo_mean / denominator
        with (
            self.wrapper.following(plan),
            self.wrapper.gathered_once(),
            self.objective.stepping(microbatches, examples),
        ):
            for number, microbatch in enumerate(microbatches, 1):
                self.running = microbatch
                self._backward(microbatch, scale, number == len(microbatches))
        self.reduction.send_rest()
        self._loss_scale, self._denominator = loss_scale, denominator
        self._computed_tokens = sum(microbatch.computed_tokens for microbatch in microbatches)

    def reduce(self) -> StepMetrics:
        """The rest of `compute`, which every rank must call together."""
        parallel = self.wrapper.parallel
        self.reduction.wait()
        # FSDP took no mean of these, so that factor comes out again. Tensor ranks have each sent the same share.
        surplus = self._undo_mean * parallel.tensor_ranks
        if surplus > 1:
            self.reduction.buffer.div_(surplus)
        if self._loss_scale != 1:
            self._multiply(1 / self._loss_scale)
        for parameter in self.sharded:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if parallel.tensor_ranks > 1:
            self._join_tensor_ranks()
        return self._measure()

    def clip(self, norm: float, limit: float) -> None:
        """Scale the gradient down to a norm of `limit`, as torch's `clip_grad_norm_` does. A limit of 0 is none."""
        if 0 < limit < norm:
            self._multiply(limit / (norm + 1e-6))

    def drop(self) -> None:
        """With no gradient, the optimizer leaves a parameter and its state as they are."""
        for parameter in self.parameters:
            parameter.grad = None

    def _gradients(self) -> list[Tensor]:
        """The buffer, and the gradient of each sharded parameter that has one."""
        sharded = [parameter.grad for parameter in self.sharded if parameter.grad is not None]
        return [self.reduction.buffer, *sharded]

    def _multiply(self, factor: float) -> None:
        for gradient in self._gradients():
            local(gradient).mul_(factor)

    def _backward(self, microbatch: MicroBatch, scale: float, is_last: bool) -> None:
        """Add the gradient of the micro-batch's loss times `scale`."""
        if microbatch.branches:
            # A block reads the cache by its own number, so the compiler would trace each block apart.
            with replaced(self.wrapper, "plan", replace(self.wrapper.plan, is_compiled=False)):
                forking.total_loss(self.wrapper, microbatch, scale, self.objective.pass_loss)
            return
        loss = self.objective.pass_loss(self.wrapper, microbatch, scale)
        with self.reduction.sending_early(loss) if is_last else nullcontext():
            (loss * scale).backward()

    def _join_tensor_ranks(self) -> None:
        """Make the gradient of a parameter that is whole on each tensor rank the same on all of them.

        Partial gradients are added up. The others differ only by rounding, and are averaged.
        """
        parallel = self.wrapper.parallel
        for name, parameter in self.wrapper.trainable().items():
            if not isinstance(parameter.grad, DTensor):
                continue
            mesh_dimensions = parameter.grad.device_mesh.mesh_dim_names or ()
            if "tensor" in mesh_dimensions:
                continue
            gradient = all_reduce(local(parameter.grad), parallel.tensor_mesh)
            if self.wrapper.tensor_plan.get(name) != PARTIAL_GRADIENT:
                gradient /= parallel.tensor_ranks

    def _measure(self) -> StepMetrics:
        """One all-reduce, and the step's only wait for the device."""
        parallel, objective = self.wrapper.parallel, self.objective
        # A gradient that several ranks hold must count once in the sum over the ranks.
        own_squares = sum(
            _sum_of_squares(local(gradient)).to(parallel.device) / copies(gradient, parallel.all_ranks)
            for gradient in self._gradients()
        )
        own = [
            # `add_up` takes the mean over tensor ranks, which hold the same loss but different parts of the gradient.
            torch.as_tensor(own_squares)[None] * parallel.tensor_ranks,
            objective.sums.new_full((1,), self._computed_tokens),
            objective.sums / self._denominator,
            objective.by_example,
        ]
        squares, tokens, *losses = parallel.add_up(torch.cat(own)).tolist()
        terms = dict(zip(objective.weights, losses, strict=False))
        return StepMetrics(terms, math.sqrt(squares), round(tokens), tuple(losses[len(terms) :]))


def _sum_of_squares(tensor: Tensor, run: int = 4096) -> Tensor:
    """Summed in short runs, as an fp32 sum over millions of elements loses digits, and a float64 copy is slow."""
    flat = tensor.flatten()
    body, tail = flat.tensor_split([len(flat) - len(flat) % run])
    run_norms = body.view(-1, run).norm(dim=1)
    return run_norms.double().square().sum() + tail.double().square().sum()


# The loss is a mean over targets, and a run's first gradients are its largest. torch's usual start of 2**16 would
# overflow on those, and a short run would lose its first steps.
FIRST = 2.0**12
LOWEST = 1.0
HIGHEST = 2.0**24
GROWTH_INTERVAL = 500  # steps without an overflow, after which it doubles


@dataclass(frozen=True)
class LossScale:
    """What the loss is multiplied by in fp16, so that small gradients do not underflow. An overflow halves it.

    It follows from the gradient's norm over all ranks, so they agree on it. Checkpoints store these fields.
    """

    scale: float = FIRST  # a power of two, so scaling rounds nothing
    steady_steps: int = 0  # since it last changed
    skipped_steps: int = 0  # in the whole run

    @property
    def can_fall(self) -> bool:
        return self.scale > LOWEST

    def after_update(self) -> "LossScale":
        if self.steady_steps + 1 < GROWTH_INTERVAL:
            return replace(self, steady_steps=self.steady_steps + 1)
        return replace(self, scale=min(2 * self.scale, HIGHEST), steady_steps=0)

    def after_skip(self) -> "LossScale":
        return LossScale(max(self.scale / 2, LOWEST), 0, self.skipped_steps + 1)

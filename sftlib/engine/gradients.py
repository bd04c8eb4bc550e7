"""A step's gradient: scaled in fp16, added up over its micro-batches and ranks, measured and clipped."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from sftlib.data.batching.tree import MicroBatch
from sftlib.distributed.parallel_layout import all_reduce, copies, local
from sftlib.engine import forking
from sftlib.engine.objective import Objective
from sftlib.errors import RankError
from sftlib.model.patches import replaced
from sftlib.model.plan import ExecutionPlan
from sftlib.model.sharding import PARTIAL_GRADIENT
from sftlib.model.wrapper import ModelWrapper

BUCKET = 2**24  # elements in one all-reduce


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
                forking.run_passes(self.wrapper, microbatch, scale, self.objective.pass_loss)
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


class Reduction:
    """The gradients of parameters that are whole on every rank, end to end in one buffer.

    It stands in for DistributedDataParallel, which reorders its buckets after a process's first step, so that on three
    ranks or more a resumed run would round differently. A bucket is sent as soon as the last backward pass fills it.
    After each `zero`, every rank sends every bucket once and in the same order. Only the timing differs between them.
    """

    def __init__(self, wrapper: ModelWrapper, parameters: list[nn.Parameter]) -> None:
        self.wrapper = wrapper
        self.parameters = parameters
        self._sizes = [parameter.numel() for parameter in parameters]
        self._buckets_of: dict[Tensor, range] = {
            parameter: range((end - parameter.numel()) // BUCKET, (end - 1) // BUCKET + 1)
            for parameter, end in zip(parameters, accumulate(self._sizes), strict=True)
        }
        self._unsent: list[int] = []  # buckets, the next one first
        self._sent: list[Any] = []  # torch's handles to wait on
        self._uses: list[tuple[nn.Module, str, Tensor]] = []  # each module that holds a parameter, and by what name

    @cached_property
    def buffer(self) -> Tensor:
        """Made on first use, as the packing check before that may need the room for a gradient of its own."""
        return torch.empty(sum(self._sizes), device=self.wrapper.parallel.device)

    def zero(self) -> None:
        """Make each parameter's `.grad` a view of the zeroed buffer, which autograd then adds into."""
        self.wait()
        if self.wrapper.parallel.all_ranks > 1:  # first, as the buckets are owed even if making the buffer fails
            self._unsent = self._order()
            self._uses = [
                (module, name, parameter)
                for module in self.wrapper.model.modules()
                for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
                if parameter in self._buckets_of
            ]
        for parameter, view in zip(self.parameters, self.buffer.zero_().split(self._sizes), strict=True):
            parameter.grad = view.view_as(parameter)

    @contextmanager
    def sending_early(self, loss: Tensor) -> Iterator[None]:
        """The context of a step's last backward pass. A weight that it does not reach holds up the buckets after it."""
        is_sharded = self.wrapper.parallel.sharded  # FSDP's collectives would fall between ours by chance
        if not self._unsent or is_sharded or _has_reentrant_checkpoint(loss):
            yield
            return
        # In mixed precision a module holds a stand-in now, whose own hook moves its gradient before ours runs.
        leaves = {getattr(module, name): self._buckets_of[parameter] for module, name, parameter in self._uses}
        awaited: dict[int, set[Tensor]] = {bucket: set() for bucket in self._unsent}
        for leaf, buckets in leaves.items():
            for bucket in buckets:
                awaited[bucket].add(leaf)
        with ExitStack() as hooks:
            for leaf, buckets in (self._buckets_of | leaves).items():
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(self._arrive, awaited, buckets)))
            yield

    def send_rest(self) -> None:
        while self._unsent:
            self._send_next()

    def wait(self) -> None:
        while self._sent:
            self._sent.pop(0).wait()

    def _order(self) -> list[int]:
        """From the model's end to its start. The head's come last, as a chunked loss leaves it out of the last pass."""
        head = self.wrapper.model.get_output_embeddings().parameters()
        of_head = {bucket for parameter in head for bucket in self._buckets_of.get(parameter, ())}
        buckets = range((sum(self._sizes) - 1) // BUCKET, -1, -1)
        return sorted(buckets, key=lambda bucket: bucket in of_head)

    def _arrive(self, awaited: dict[int, set[Tensor]], buckets: range, leaf: Tensor) -> None:
        for bucket in buckets:
            if bucket not in awaited:
                raise RankError(
                    "a weight got a second gradient in one backward pass, after DDP had sent its first; if the model "
                    "runs backward passes of its own, switch those off and use --activation-checkpointing"
                )
            awaited[bucket].discard(leaf)
        while self._unsent and not awaited[self._unsent[0]]:
            del awaited[self._unsent[0]]
            self._send_next()

    def _send_next(self) -> None:
        start = self._unsent[0] * BUCKET
        self._sent.append(dist.all_reduce(self.buffer[start : start + BUCKET], async_op=True))
        del self._unsent[0]


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Each of those runs a backward pass of its own, so a weight's first gradient may not be its last."""
    seen: set[Any] = {None}
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return False

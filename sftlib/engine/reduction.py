"""Add up the ranks' gradients in fixed buckets, each as soon as a step's last backward pass has filled it.

This stands in for DistributedDataParallel, which reorders its buckets after a process's first step, so that on three
ranks or more a resumed run would round differently.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sftlib.errors import RankError
from sftlib.model.wrapper import ModelWrapper

BUCKET = 2**24  # elements in one all-reduce


class Reduction:
    """The gradients of parameters that are whole on every rank, end to end in one buffer.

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

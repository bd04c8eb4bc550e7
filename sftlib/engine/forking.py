"""Run a fork: its trunk once, and each pass of branches from a copy of the model's own cache.

    trunk forward -> (branches forward, backward) -> (branches forward, backward) -> trunk backward

The branches see the cache's tensors as leaves. What gathers in their gradients goes back through the trunk at the end,
so only one pass of branches is in memory at a time.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from sftlib.data.batching.tree import MicroBatch
from sftlib.engine.loss import on_device, summed_loss
from sftlib.model import caches
from sftlib.model.wrapper import ModelWrapper

PassLoss = Callable[..., Tensor]  # like `summed_loss`, from a wrapper, one pass and further inputs for the model


class Fork:
    """Making one runs the trunk. Its tensors keep their graph, if gradients are on, until `backward_through_trunk`."""

    def __init__(self, wrapper: ModelWrapper, microbatch: MicroBatch, loss_of: PassLoss = summed_loss) -> None:
        self.wrapper = wrapper
        self.loss_of = loss_of
        self.constants = 0  # the cache's tensors that have no graph
        self.states: list[tuple[Tensor, Tensor]] = []  # each tensor of the cache that has a graph, with its leaf
        self._cache: Any = None
        if not any(branch.cached for branch in microbatch.branches):  # they are dummies, to keep step under FSDP
            self.trunk_loss = loss_of(wrapper, microbatch)
            return

        inputs: dict[str, Any] = {"use_cache": True}
        if microbatch.branches[0].layout == "tree":
            inputs["cache"] = DynamicCache()  # given a config, a window's layers would drop keys that a branch needs
        self.trunk_loss, cache = with_its_cache(wrapper, lambda: loss_of(wrapper, microbatch, **inputs))
        self._cache = caches.copy_with(self._as_leaf, cache)

    def branch_loss(self, branch: MicroBatch) -> Tensor:
        if not branch.cached:
            return self.loss_of(self.wrapper, branch)
        if branch.layout == "tree":
            cache = caches.first_keys(self._cache, branch.cached)
            return self.loss_of(self.wrapper, branch, use_cache=True, cache=cache)
        cache = caches.for_one_pass(caches.for_each_row(self._cache, len(branch.input_ids)))
        positions = row_positions(self.wrapper, branch.input_ids.shape, branch.cached)
        return self.loss_of(self.wrapper, branch, use_cache=True, cache=cache, **positions)

    def backward_through_trunk(self, scale: float) -> None:
        """Call it after the branches' backward passes. `scale` multiplies the trunk's own loss."""
        reached = [(state, leaf.grad) for state, leaf in self.states if leaf.grad is not None]
        # The loss comes first and is always there, even with no targets: FSDP gathers each block as it passes.
        roots = [self.trunk_loss * scale, *(state for state, _ in reached)]
        torch.autograd.backward(roots, [None, *(gradient for _, gradient in reached)])

    def _as_leaf(self, state: Tensor) -> Tensor:
        if not state.requires_grad:
            self.constants += state.is_floating_point() and state.numel() > 0
            return state
        leaf = state.detach().requires_grad_()
        self.states.append((state, leaf))
        return leaf


def run_passes(
    wrapper: ModelWrapper, microbatch: MicroBatch, scale: float | None = None, loss_of: PassLoss = summed_loss
) -> None:
    """Call `loss_of` for each pass of the micro-batch. With a `scale`, add that many times their gradient."""
    fork = Fork(wrapper, microbatch, partial(loss_of, scale=scale))
    for branch in microbatch.branches:
        loss = fork.branch_loss(branch)
        if scale is not None:
            (loss * scale).backward()
    if scale is not None:
        fork.backward_through_trunk(scale)


def with_its_cache(wrapper: ModelWrapper, one_pass: Callable[[], Tensor]) -> tuple[Tensor, Cache]:
    """The result of a pass that has the cache on, and the cache that the model has made."""
    outputs: list[Any] = []
    with wrapper.model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        result = one_pass()
    cache = outputs[0].get("cache")
    if not isinstance(cache, Cache):
        raise LookupError("the model returns no cache")
    return result, cache


def row_positions(wrapper: ModelWrapper, shape: tuple[int, ...], cached: int) -> dict[str, Tensor]:
    """The position ids, for a model that takes them. Some would count from 0 again after their cache."""
    if "position_ids" not in inspect.signature(wrapper.model.forward).parameters:
        return {}
    count, width = shape
    return {"position_ids": on_device(wrapper, np.tile(cached + np.arange(width), (count, 1)))}

"""Run a fork: its trunk once, and each pass of branches from a copy of the model's own cache.

    trunk forward -> (branches forward, backward) -> (branches forward, backward) -> trunk backward

The branches see the cache's tensors as leaves. What gathers in their gradients goes back through the trunk at the end,
so only one pass of branches is in memory at a time.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from sftlib.data.batching.tree import MicroBatch
from sftlib.engine.loss import on_device, summed_loss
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
        outputs: list[Any] = []
        with wrapper.model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
            self.trunk_loss = loss_of(wrapper, microbatch, **inputs)
        cache = outputs[0].get("cache")
        if not isinstance(cache, Cache):
            raise LookupError("the model returns no cache")
        self._cache = _copy_with(self._as_leaf, cache)

    def branch_loss(self, branch: MicroBatch) -> Tensor:
        if not branch.cached:
            return self.loss_of(self.wrapper, branch)
        if branch.layout == "tree":
            return self.loss_of(self.wrapper, branch, use_cache=True, cache=first_keys(self._cache, branch.cached))
        cache = _for_each_row(self._cache, len(branch.input_ids))
        return self.loss_of(self.wrapper, branch, use_cache=True, cache=cache, **row_positions(self.wrapper, branch))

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


def total_loss(
    wrapper: ModelWrapper, microbatch: MicroBatch, scale: float | None = None, loss_of: PassLoss = summed_loss
) -> Tensor:
    """The summed loss of all the micro-batch's passes. With a `scale`, it adds that many times their gradient."""
    return run_branches(Fork(wrapper, microbatch, partial(loss_of, scale=scale)), microbatch, scale)


def run_branches(fork: Fork, microbatch: MicroBatch, scale: float | None) -> Tensor:
    """The rest of `total_loss`, once the trunk has run."""
    total = fork.trunk_loss.detach()
    for branch in microbatch.branches:
        loss = fork.branch_loss(branch)
        if scale is not None:
            (loss * scale).backward()
        total = total + loss.detach()
    if scale is not None:
        fork.backward_through_trunk(scale)
    return total


def row_positions(wrapper: ModelWrapper, rows: MicroBatch) -> dict[str, Tensor]:
    """The position ids, for a model that takes them. Some would count from 0 again after their cache."""
    if "position_ids" not in inspect.signature(wrapper.model.forward).parameters:
        return {}
    count, width = rows.input_ids.shape
    return {"position_ids": on_device(wrapper, np.tile(rows.cached + np.arange(width), (count, 1)))}


def first_keys(cache: Any, count: int) -> DynamicCache:
    """A new cache with the keys and values of the first `count` tokens."""
    shorter = DynamicCache()
    for index, (keys, values, *_) in enumerate(cache):
        shorter.update(keys[..., :count, :], values[..., :count, :], index)
    return shorter


def _for_each_row(cache: Any, rows: int) -> Any:
    """A copy that has the trunk's one row `rows` times."""
    cache = _copy_with(torch.clone, cache)
    cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            layer.update_recurrent_state = _keep_state  # type: ignore[method-assign, assignment]
    return cache


def _keep_state(state: Tensor, *_: Any, **__: Any) -> Tensor:
    """In place of a layer's update, which would overwrite a state that the backward pass needs. No pass follows."""
    return state


def _copy_with(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of a cache or of a part of one, with each tensor changed. Caches differ too much to name their parts."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: _copy_with(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy_with(change, item) for item in value)
    if hasattr(type(value), "reorder_cache"):  # a cache, or one of its layers
        value = copy.copy(value)
        vars(value).update(_copy_with(change, vars(value)))
    return value

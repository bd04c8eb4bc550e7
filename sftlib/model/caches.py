"""Copies of a model's cache. Caches differ too much to name their parts, so these go by what an object holds."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin


def copy_with(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of a cache or of a part of one, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: copy_with(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copy_with(change, item) for item in value)
    if hasattr(type(value), "reorder_cache"):  # a cache, or one of its layers
        value = copy.copy(value)
        vars(value).update(copy_with(change, vars(value)))
    return value


def first_keys(cache: Any, count: int) -> DynamicCache:
    """A new cache with the keys and values of the first `count` tokens."""
    shorter = DynamicCache()
    for index, (keys, values, *_) in enumerate(cache):
        shorter.update(keys[..., :count, :], values[..., :count, :], index)
    return shorter


def for_each_row(cache: Any, rows: int) -> Any:
    """A copy that has the cache's one row `rows` times."""
    cache = copy_with(torch.clone, cache)
    cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
    return cache


def for_one_pass(cache: Any) -> Any:
    """Keep the cache's recurrent states as they are, since an update would overwrite what the backward pass needs."""
    for layer in filter(_is_recurrent, cache.layers):
        layer.update_recurrent_state = lambda state, *_, **__: state
    return cache


def with_own_layers(cache: Any, numbers: Collection[int]) -> Any:
    """A copy in which the layers of these numbers can be updated apart. Only recurrent ones change in place."""
    cache = copy.copy(cache)
    cache.layers = list(cache.layers)
    for number, layer in enumerate(cache.layers):
        if number in numbers:
            cache.layers[number] = copy_with(torch.clone, layer) if _is_recurrent(layer) else copy.copy(layer)
    return cache


def _is_recurrent(layer: Any) -> bool:
    return isinstance(layer, LinearAttentionCacheLayerMixin)

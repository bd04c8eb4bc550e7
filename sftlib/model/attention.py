"""Attention whose cost follows the tree and not the square.

A model is given an ordinary additive mask, which also knows a faster way to attend under itself. If the model hands
it to `scaled_dot_product_attention` as it is, the call goes that way. If the model does anything else with it, the
dense mask is used, so no model needs code of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

TILE = 128  # queries in a tile
MOST_KEYS = 1024  # a tile keeps its attention weights for the backward pass, so with more on average it is not used


class FastMask(Tensor):
    attend: Callable[..., Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # so that whatever is made from the mask is a plain tensor
            if function is scaled_dot_product_attention:
                return _attend(*args, **kwargs or {})
            return function(*args, **kwargs or {})


def faster(masks: Any) -> Any:
    """A mask of shape [1, 1, queries, keys], or a dict of them, with the fast path for its device."""
    if isinstance(masks, dict):
        return {kind: faster(mask) for kind, mask in masks.items()}
    if masks.device.type != "cpu":
        return masks
    tiles = tiles_of(masks[0, 0])
    if sum(len(tile.keys) for tile in tiles) > MOST_KEYS * len(tiles):
        return masks
    fast = masks.as_subclass(FastMask)
    fast.attend = partial(TiledAttention.apply, tiles)
    return fast


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *others: Any, **options: Any) -> Tensor:
    fits = isinstance(attn_mask, FastMask) and attn_mask.shape[-2:] == (query.shape[-2], key.shape[-2])
    is_plain = not others and not any(options.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    if fits and is_plain and query.ndim == 4 and len(query) == 1 and query.shape[:2] == key.shape[:2]:
        return attn_mask.attend(query, key, value, options.get("scale") or query.shape[-1] ** -0.5)
    return scaled_dot_product_attention(query, key, value, attn_mask, *others, **options)


@dataclass(frozen=True)
class Tile:
    """Neighbouring queries, with only the keys that one of them sees: themselves and their ancestors."""

    queries: slice
    keys: Tensor
    mask: Tensor


def tiles_of(mask: Tensor) -> list[Tile]:
    tiles = []
    for start in range(0, len(mask), TILE):
        rows = mask[start : start + TILE]
        unseen = (rows != 0).all(0)
        # A few unseen keys round the count up, as the CPU's bf16 kernels are compiled for each shape.
        keys = unseen.argsort(stable=True)[: -(-int((~unseen).sum()) // 32) * 32]
        tiles.append(Tile(slice(start, start + TILE), keys, rows[:, keys].float()))
    return tiles


class TiledAttention(torch.autograd.Function):
    """Scores are in fp32 and the other products in the values' dtype, as in flash attention on a GPU."""

    @staticmethod
    def forward(context: Any, tiles: list[Tile], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (tensor[0].to(value.dtype).contiguous() for tensor in (query, key, value))
        wide_query, wide_key, weights, outputs = query.float(), key.float(), [], []
        with torch.autocast("cpu", enabled=False):
            for tile in tiles:
                keys = wide_key.index_select(1, tile.keys)
                scores = torch.baddbmm(tile.mask, wide_query[:, tile.queries], keys.mT, alpha=scale)
                weights.append(scores.softmax(-1).to(value.dtype))
                outputs.append(weights[-1] @ value.index_select(1, tile.keys))
        context.save_for_backward(query, key, value, *weights)
        context.tiles, context.scale = tiles, scale
        return torch.cat(outputs, 1)[None]

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *weights = context.saved_tensors
        d_queries, d_key, d_value = [], torch.zeros(key.shape), torch.zeros(value.shape)
        for tile, weight in zip(context.tiles, weights, strict=True):
            d_tile = d_output[0, :, tile.queries].contiguous()
            d_weight = d_tile @ value.index_select(1, tile.keys).mT
            d_scores = torch.ops.aten._softmax_backward_data(d_weight, weight, -1, weight.dtype)
            d_queries.append(d_scores @ key.index_select(1, tile.keys))
            d_key.index_add_(1, tile.keys, (d_scores.mT @ query[:, tile.queries]).float())
            d_value.index_add_(1, tile.keys, (weight.mT @ d_tile).float())
        d_query = torch.cat(d_queries, 1)
        return None, d_query.mul_(context.scale)[None], d_key.mul_(context.scale)[None], d_value[None], None

"""The CPU's kernel: neighbouring queries attend to only the keys that one of them sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sftlib.model.attention.fast_mask import Pattern

TILE = 128  # queries in a tile
MOST_KEYS = 1024  # a tile keeps its attention weights for the backward pass, so with more on average it is not used


@dataclass(frozen=True)
class Tiled:
    """The tiles lie end to end in each tensor."""

    name: ClassVar[str] = "tiled"
    keys: Tensor
    bounds: Tensor  # of each tile's part of `keys`
    masks: Tensor

    @classmethod
    def plan(cls, pattern: Pattern) -> Self | None:
        keys, masks = [], []
        for rows in pattern.dense.split(TILE):
            unseen = (rows != 0).all(0)
            # A few unseen keys round the count up, as the CPU's bf16 kernels are compiled for each shape.
            keys.append(unseen.argsort(stable=True)[: -(-int((~unseen).sum()) // 32) * 32])
            masks.append(rows[:, keys[-1]].float().flatten())
        bounds = torch.tensor([0, *map(len, keys)]).cumsum(0)
        return cls(torch.cat(keys), bounds, torch.cat(masks)) if bounds[-1] <= MOST_KEYS * len(keys) else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        heads = (tensor[0].contiguous() for tensor in (query, key, value))
        return _forward(*heads, self.keys, self.bounds, self.masks, scale)[0][None]


def _tiles(
    query: Tensor, keys: Tensor, bounds: Tensor, weights: Tensor
) -> Iterator[tuple[slice, Tensor, slice, Tensor]]:
    """Each tile's queries, its keys, its part of the masks, and its [heads, queries, keys] of `weights`."""
    (heads, tokens, _), done = query.shape, 0
    for start, (first, last) in zip(range(0, tokens, TILE), pairwise(bounds.tolist()), strict=True):
        end = done + min(TILE, tokens - start) * (last - first)
        own = weights[heads * done : heads * end].view(heads, -1, last - first)
        yield slice(start, start + TILE), keys[first:last], slice(done, end), own
        done = end


# These are operators, which the compiler does not look into: it would compile the loops again for every pack.
@torch.library.custom_op("sftlib::tiled_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, bounds: Tensor, masks: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Scores are in fp32 and the other products in the values' dtype, as in flash attention on a GPU."""
    output, weights = _forward_shapes(query, key, value, keys, bounds, masks, scale)
    wide_query, wide_key = query.float(), key.float()
    with torch.autocast("cpu", enabled=False):
        for rows, seen, part, weight in _tiles(query, keys, bounds, weights):
            mask, seen_keys = masks[part].view(-1, len(seen)), wide_key.index_select(1, seen)
            weight.copy_(torch.baddbmm(mask, wide_query[:, rows], seen_keys.mT, alpha=scale).softmax(-1))
            output[:, rows] = weight @ value.index_select(1, seen)
    return output, weights


@torch.library.custom_op("sftlib::tiled_attention_backward", mutates_args=())
def _backward(
    d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, bounds: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    d_query, d_key, d_value = _backward_shapes(d_output, query, key, value, keys, bounds, weights)
    for rows, seen, _, weight in _tiles(query, keys, bounds, weights):
        d_tile = d_output[:, rows].contiguous()
        d_weight = d_tile @ value.index_select(1, seen).mT
        d_scores = torch.ops.aten._softmax_backward_data(d_weight, weight, -1, weight.dtype)
        d_query[:, rows] = d_scores @ key.index_select(1, seen)
        d_key.index_add_(1, seen, (d_scores.mT @ query[:, rows]).float())
        d_value.index_add_(1, seen, (weight.mT @ d_tile).float())
    return d_query, d_key, d_value


def _forward_shapes(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, bounds: Tensor, masks: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    return value.new_empty(value.shape), value.new_empty(query.shape[0] * masks.shape[0])


def _backward_shapes(
    d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.float32
    return query.new_empty(query.shape), key.new_zeros(key.shape, dtype=wide), value.new_zeros(value.shape, dtype=wide)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, _, ctx.scale = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_output: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    d_query, d_key, d_value = _backward(d_output, *ctx.saved_tensors)
    return d_query * ctx.scale, d_key * ctx.scale, d_value, None, None, None, None


_forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
_forward.register_autograd(_gradients, setup_context=_keep)

"""The CPU's kernels, in which neighbouring queries attend to only the keys that one of them sees.

`Tiled` keeps its attention weights for the backward pass. `Fused` serves long sequences, with torch's flash attention.
It keeps no weights and no masks, so its memory grows with the tokens and not with their square.

Their passes are operators, which the compiler does not look into: it would compile the loops for every micro-batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from sftlib.model.attention.masks import Kernel, Pattern

TILE = 64  # queries in a tile
FUSED_TILE = 256
MOST_KEYS = 1024  # longer sequences go to `Fused`
KEY_MULTIPLE = 32  # unseen keys round a tile's count up to this, as the CPU's bf16 kernels are compiled for each shape

# SDPA's own CPU kernel. Called directly, its backward pass needs no saved copy of a tile's keys and mask.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Tiled:
    """Splits the queries into tiles, each with its own list of keys. The tiles lie end to end in each tensor."""

    name: ClassVar[str] = "tiled"
    takes_groups: ClassVar[bool] = True
    keys: Tensor  # the indices of the keys that each tile attends to
    bounds: Tensor  # of each tile's part of `keys`
    masks: Tensor  # each tile's additive [queries, keys], flattened

    @classmethod
    def plan(cls, pattern: Pattern) -> Kernel:
        if pattern.longest > MOST_KEYS:
            return Fused.plan(pattern)
        keys = []
        masks = []
        for start in range(0, len(pattern.positions), TILE):
            sees = pattern.sees(slice(start, start + TILE))
            unseen = ~sees.any(0)
            seen_count = int((~unseen).sum())
            count = math.ceil(seen_count / KEY_MULTIPLE) * KEY_MULTIPLE
            tile_keys = unseen.argsort(stable=True)[:count]  # the seen ones sort first
            keys.append(tile_keys)
            masks.append(torch.where(sees[:, tile_keys], 0, torch.finfo(torch.float32).min).flatten())
        bounds = torch.tensor([0, *map(len, keys)]).cumsum(0)
        return cls(torch.cat(keys), bounds, torch.cat(masks))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # [key heads, tokens, group, width], so that the query heads of one key head are rows of one product.
        grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        heads = (tensor.contiguous() for tensor in (grouped, key[0], value[0]))
        output, _ = _tiled_forward(*heads, self.keys, self.bounds, self.masks, scale)
        return output.flatten(1, 2).transpose(0, 1)[None]


def _tiles(
    query: Tensor, keys: Tensor, bounds: Tensor, weights: Tensor
) -> Iterator[tuple[slice, Tensor, slice, Tensor]]:
    """Each tile's queries, its keys, its part of the masks, and its [key heads, rows, keys] of `weights`."""
    key_heads, tokens, group, _ = query.shape
    heads = key_heads * group
    mask_start = 0
    for start, (first, last) in zip(range(0, tokens, TILE), pairwise(bounds.tolist()), strict=True):
        query_count = min(TILE, tokens - start)
        key_count = last - first
        mask_end = mask_start + query_count * key_count
        tile_weights = weights[heads * mask_start : heads * mask_end].view(key_heads, -1, key_count)
        yield slice(start, start + TILE), keys[first:last], slice(mask_start, mask_end), tile_weights
        mask_start = mask_end


@torch.library.custom_op("sftlib::tiled_attention", mutates_args=())
def _tiled_forward(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, bounds: Tensor, masks: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, [tokens, key heads, group, width], and the attention weights that the backward pass needs.

    Scores are in fp32 and the other products in the values' dtype, as in flash attention on a GPU.
    """
    output, weights = _tiled_forward_shapes(query, key, value, keys, bounds, masks, scale)
    wide_query, wide_key, group = query.float(), key.float(), query.shape[2]
    with torch.autocast("cpu", enabled=False):
        for rows, seen, part, weight in _tiles(query, keys, bounds, weights):
            scores = wide_query[:, rows].flatten(1, 2) @ wide_key.index_select(1, seen).mT
            by_query = scores.unflatten(1, (-1, group))
            torch.add(masks[part].view(-1, 1, len(seen)), by_query, alpha=scale, out=by_query)
            weight.copy_(scores.softmax(-1))
            output[rows] = (weight @ value.index_select(1, seen)).unflatten(1, (-1, group)).transpose(0, 1)
    return output, weights


@torch.library.custom_op("sftlib::tiled_attention_backward", mutates_args=())
def _tiled_backward(
    d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, bounds: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the three heads. Those of the queries and the keys still lack the factor `scale`."""
    d_query, d_key, d_value = _tiled_backward_shapes(d_output, query, key, value, keys, bounds, weights)
    for rows, seen, _, weight in _tiles(query, keys, bounds, weights):
        d_tile = d_output[rows].transpose(0, 1).flatten(1, 2)
        d_weight = d_tile @ value.index_select(1, seen).mT
        d_scores = torch.ops.aten._softmax_backward_data(d_weight, weight, -1, weight.dtype)
        d_query[:, rows] = (d_scores @ key.index_select(1, seen)).view_as(query[:, rows])
        d_key.index_add_(1, seen, (d_scores.mT @ query[:, rows].flatten(1, 2)).float())
        d_value.index_add_(1, seen, (weight.mT @ d_tile).float())
    return d_query, d_key, d_value


def _tiled_forward_shapes(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, bounds: Tensor, masks: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Empty results, which `_tiled_forward` fills and the compiler traces with."""
    key_heads, tokens, group, _ = query.shape
    # Token by token, as the model will lay it out anyway.
    output = value.new_empty(tokens, key_heads, group, value.shape[-1])
    return output, value.new_empty(key_heads * group * masks.shape[0])


def _tiled_backward_shapes(
    d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    d_query = query.new_empty(query.shape)
    # Many tiles add to the gradient of one key or value, so those are summed in fp32.
    d_key = key.new_zeros(key.shape, dtype=torch.float32)
    d_value = value.new_zeros(value.shape, dtype=torch.float32)
    return d_query, d_key, d_value


def _tiled_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, keys, bounds, _masks, scale = inputs
    _, weights = output
    ctx.scale = scale
    ctx.save_for_backward(query, key, value, keys, bounds, weights)
    ctx.mark_non_differentiable(weights)
    ctx.set_materialize_grads(False)  # or autograd would make a gradient of zeros as large as the weights


def _tiled_gradients(ctx: Any, d_output: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    d_query, d_key, d_value = _tiled_backward(d_output, *ctx.saved_tensors)
    return d_query * ctx.scale, d_key * ctx.scale, d_value, None, None, None, None


_tiled_forward.register_fake(_tiled_forward_shapes)
_tiled_backward.register_fake(_tiled_backward_shapes)
_tiled_forward.register_autograd(_tiled_gradients, setup_context=_tiled_save)


@dataclass(frozen=True)
class Fused:
    """A long trunk is plain causal attention, and takes one call. The queries after it go in tiles."""

    name: ClassVar[str] = "fused"
    takes_groups: ClassVar[bool] = False
    tree: Tensor  # [3, tokens]: each token's subtree end, its position, and the lowest position that it sees

    @classmethod
    def plan(cls, pattern: Pattern) -> Self:
        return cls(torch.stack([pattern.subtree_end, pattern.positions, pattern.reach.earliest(pattern.positions)]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Flash attention wants one width for all three, which latent attention lacks. Zeros change no product.
        value_width = value.shape[-1]
        width = max(query.shape[-1], value_width)
        heads = [query, key, value]
        if query.shape[-1] != value_width:
            heads = [functional.pad(head, (0, width - head.shape[-1])) for head in heads]
        output, _ = _fused_forward(*heads, self.tree, scale)
        return output[..., :value_width]


def _calls(tree: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice | Tensor, dict[str, Any]]]:
    """For each call of flash attention: its queries, its keys, and its keywords."""
    ends, positions, earliest = tree
    places = torch.arange(len(ends))
    sees_all_before = (positions == places) & (earliest <= 0)
    trunk = int(sees_all_before.cumprod(0).sum())
    yield slice(0, trunk), slice(0, trunk), {"is_causal": True}

    for start in range(trunk, len(ends), FUSED_TILE):
        rows = slice(start, start + FUSED_TILE)
        queries = places[rows, None]
        may_be_seen = (places <= queries[-1]) & (ends > start) & (positions >= earliest[rows].min())
        keys = may_be_seen.nonzero()[:, 0]
        sees = (keys <= queries) & (queries < ends[keys]) & (earliest[rows, None] <= positions[keys])
        mask = torch.full(sees.shape, -torch.inf, dtype=dtype).masked_fill_(sees, 0)
        yield rows, keys, {"is_causal": False, "attn_mask": mask}


@torch.library.custom_op("sftlib::fused_attention", mutates_args=())
def _fused_forward(query: Tensor, key: Tensor, value: Tensor, tree: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's denominator, from which the backward pass gets the weights."""
    output, log_sums = _fused_forward_shapes(query, key, value, tree, scale)
    for rows, keys, options in _calls(tree, query.dtype):
        heads = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        output[:, :, rows], log_sums[:, :, rows] = _flash(*heads, dropout_p=0.0, scale=scale, **options)
    return output, log_sums


@torch.library.custom_op("sftlib::fused_attention_backward", mutates_args=())
def _fused_backward(d_output: Tensor, saved: list[Tensor], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, tree, output, log_sums = saved
    d_query, d_key, d_value = _fused_backward_shapes(d_output, saved, scale)
    for rows, keys, options in _calls(tree, query.dtype):
        heads = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        results = output[:, :, rows], log_sums[:, :, rows]
        d_rows, d_keys, d_values = _flash_backward(
            d_output[:, :, rows], *heads, *results, dropout_p=0.0, scale=scale, **options
        )
        d_query[:, :, rows] = d_rows
        d_key[:, :, keys] += d_keys
        d_value[:, :, keys] += d_values
    return d_query, d_key, d_value


def _fused_forward_shapes(
    query: Tensor, key: Tensor, value: Tensor, tree: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Empty results, which `_fused_forward` fills and the compiler traces with."""
    batch, heads, tokens, width = query.shape
    # Token by token, as the model will lay it out anyway. It then makes no copy, and keeps only one.
    output = query.new_empty(batch, tokens, heads, width).transpose(1, 2)
    return output, query.new_empty(batch, heads, tokens, dtype=torch.float32)


def _fused_backward_shapes(d_output: Tensor, saved: list[Tensor], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    query = saved[0]
    # Many tiles add to the gradient of one key or value, so those are summed in fp32.
    d_key = query.new_zeros(query.shape, dtype=torch.float32)
    return query.new_empty(query.shape), d_key, torch.zeros_like(d_key)


def _fused_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _fused_gradients(ctx: Any, d_output: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *_fused_backward(d_output, list(ctx.saved_tensors), ctx.scale), None, None


_fused_forward.register_fake(_fused_forward_shapes)
_fused_backward.register_fake(_fused_backward_shapes)
_fused_forward.register_autograd(_fused_gradients, setup_context=_fused_save)

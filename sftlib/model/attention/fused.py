"""The CPU's kernel for long sequences: torch's flash attention, on a stretch of queries at a time.

It keeps no attention weights and no masks, so its memory grows with the tokens and not with their square. A long trunk
is plain causal attention, and takes one call. The queries after it go in tiles, each over the keys that it sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from sftlib.model.attention.fast_mask import Pattern

TILE = 256  # queries

# SDPA's own CPU kernel. Called directly, its backward pass needs no saved copy of a tile's keys and mask.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Fused:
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
        output, _ = _forward(*heads, self.tree, scale)
        return output[..., :value_width]


def _calls(tree: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice | Tensor, dict[str, Any]]]:
    """For each call of flash attention: its queries, its keys, and its keywords."""
    ends, positions, earliest = tree
    places = torch.arange(len(ends))
    sees_all_before = (positions == places) & (earliest <= 0)
    trunk = int(sees_all_before.cumprod(0).sum())
    yield slice(0, trunk), slice(0, trunk), {"is_causal": True}

    for start in range(trunk, len(ends), TILE):
        rows = slice(start, start + TILE)
        queries = places[rows, None]
        may_be_seen = (places <= queries[-1]) & (ends > start) & (positions >= earliest[rows].min())
        keys = may_be_seen.nonzero()[:, 0]
        sees = (keys <= queries) & (queries < ends[keys]) & (earliest[rows, None] <= positions[keys])
        mask = torch.full(sees.shape, -torch.inf, dtype=dtype).masked_fill_(sees, 0)
        yield rows, keys, {"is_causal": False, "attn_mask": mask}


# These are operators, which the compiler does not look into: it would compile the loops for every micro-batch.
@torch.library.custom_op("sftlib::fused_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor, tree: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's denominator, from which the backward pass gets the weights."""
    output, log_sums = _forward_shapes(query, key, value, tree, scale)
    for rows, keys, options in _calls(tree, query.dtype):
        heads = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        output[:, :, rows], log_sums[:, :, rows] = _flash(*heads, dropout_p=0.0, scale=scale, **options)
    return output, log_sums


@torch.library.custom_op("sftlib::fused_attention_backward", mutates_args=())
def _backward(d_output: Tensor, saved: list[Tensor], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, tree, output, log_sums = saved
    d_query, d_key, d_value = _backward_shapes(d_output, saved, scale)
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


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, tree: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Empty results, which `_forward` fills and the compiler traces with."""
    batch, heads, tokens, width = query.shape
    # Token by token, as the model will lay it out anyway. It then makes no copy, and keeps only one.
    output = query.new_empty(batch, tokens, heads, width).transpose(1, 2)
    return output, query.new_empty(batch, heads, tokens, dtype=torch.float32)


def _backward_shapes(d_output: Tensor, saved: list[Tensor], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    query = saved[0]
    # Many tiles add to the gradient of one key or value, so those are summed in fp32.
    d_key = query.new_zeros(query.shape, dtype=torch.float32)
    return query.new_empty(query.shape), d_key, torch.zeros_like(d_key)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, d_output: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *_backward(d_output, list(ctx.saved_tensors), ctx.scale), None, None


_forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
_forward.register_autograd(_gradients, setup_context=_save_for_backward)

"""The GPU's kernels: block-sparse attention for trees, and variable-length flash attention for flat rows."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes_config
from torch.nn import functional
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from sftlib.model.attention.masks import Pattern

BLOCK = 128  # tokens on each side of a block of the mask

# Uncompiled, flex_attention builds the whole square of scores.
_fused_flex_attention: Any = torch.compile(flex_attention, dynamic=True)
# Each shape of heads and each dtype is a variant. Past this limit it would run uncompiled.
torch._dynamo.config.recompile_limit = max(32, torch._dynamo.config.recompile_limit)


@dataclass(frozen=True)
class Flex:
    """For any layout. It skips the blocks of the mask in which no query sees a key."""

    name: ClassVar[str] = "block-sparse flex_attention"
    takes_groups: ClassVar[bool] = True
    block_mask: BlockMask

    @classmethod
    def plan(cls, pattern: Pattern) -> Self:
        length = len(pattern.positions) + BLOCK  # as `attend` pads it
        # The mask is padded on to whole blocks. The padding's subtrees end at 0, so no query sees it.
        padding = BLOCK + (-length % BLOCK)
        ends = functional.pad(pattern.subtree_end.int(), (0, padding))
        positions = functional.pad(pattern.positions.int(), (0, padding))
        earliest = functional.pad(pattern.reach.earliest(pattern.positions).int(), (0, padding))

        def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (earliest[query] <= positions[key])

        # The kernel applies `sees` only within partial blocks. Its backward pass reads the transposed lists.
        partial, full = _blocks_seen(ends, positions, earliest)
        lists: dict[str, Any] = {}
        lists["kv_num_blocks"], lists["kv_indices"] = _listed(partial)
        lists["full_kv_num_blocks"], lists["full_kv_indices"] = _listed(full)
        lists["q_num_blocks"], lists["q_indices"] = _listed(partial.T)
        lists["full_q_num_blocks"], lists["full_q_indices"] = _listed(full.T)
        return cls(BlockMask(seq_lengths=(length, length), BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees, **lists))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # The compiler would build another kernel for a single block, and trace another block for a choice by length.
        # So every micro-batch gets an empty block, which the kernel skips, in the copy that makes its heads contiguous.
        size = query.shape[2]
        query, key, value = (functional.pad(head, (0, 0, 0, BLOCK)).contiguous() for head in (query, key, value))
        options: dict[str, Any] = {"block_mask": self.block_mask, "scale": scale, "enable_gqa": True}
        if torch.compiler.is_compiling():  # as part of a compiled block
            output: Any = flex_attention(query, key, value, **options)
        else:
            output = _in_one_variant([query, key, value], options)
        return output[:, :, :size]


def _blocks_seen(ends: Tensor, positions: Tensor, earliest: Tensor) -> tuple[Tensor, Tensor]:
    """The partial blocks, where only some queries may see some keys, and the full ones, where all see all.

    Each is [query block, key block]. They go by each block's lowest and highest values, since torch's
    `create_block_mask` builds the whole square.
    """
    by_block = torch.stack([ends, positions, earliest]).unflatten(1, (-1, BLOCK))  # [3, blocks, BLOCK]
    lowest, highest = by_block.aminmax(dim=2)
    first_end, lowest_position, widest_reach = lowest
    last_end, highest_position, narrowest_reach = highest
    first_query = torch.arange(0, len(ends), BLOCK, device=ends.device)[:, None]
    some = (first_query < last_end) & (widest_reach[:, None] <= highest_position)
    every = (first_query + BLOCK <= first_end) & (narrowest_reach[:, None] <= lowest_position)
    full = every.tril(-1)  # in a block on the diagonal, some keys come after some queries
    partial = some.tril() & ~full
    return partial, full


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """A table of blocks as `BlockMask` takes it: each row's count, and its columns with the marked ones first.

    The row  0 1 0 1  has the count 2, and the columns  1 3 0 2.
    """
    blocks = blocks.contiguous()[None, None].int()  # one table for every batch and head
    counts = blocks.sum(-1, dtype=torch.int32)
    columns = blocks.argsort(dim=-1, descending=True, stable=True).int()
    return counts, columns


def _in_one_variant(heads: list[Tensor], options: dict[str, Any]) -> Tensor:
    """Call the compiled kernel as training does: with gradients on, and with all three heads requiring them.

    So it is compiled once, and the packing check tries the very kernel that trains.
    """
    needs_gradient = torch.is_grad_enabled() and any(head.requires_grad for head in heads)
    inputs = []
    for head in heads:
        if needs_gradient and head.requires_grad:
            inputs.append(head)
        else:
            inputs.append(head.detach().requires_grad_())
    with (
        torch.enable_grad(),
        torch.autocast(heads[0].device.type, enabled=False),
        torch._dynamo.config.patch(specialize_float=True),  # torch 2.11 cannot compile it with a variable scale
        # Or it would assume that sizes which are equal now always are.
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        output = _fused_flex_attention(*inputs, **options)
    if needs_gradient:
        return output
    return output.detach()


@dataclass(frozen=True)
class VariableLength:
    """For a flat micro-batch, whose sequences lie end to end. It has sliding windows, but no chunked attention."""

    name: ClassVar[str] = "variable-length flash"
    takes_groups: ClassVar[bool] = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # not in torch 2.11
    starts: Tensor  # of each sequence, and then the end: flash attention's `cu_seqlens`
    longest: Tensor  # empty, and as long as the longest sequence: the compiler would take a number for a constant
    behind: int  # how many earlier tokens a query sees; -1 for all

    @classmethod
    def plan(cls, pattern: Pattern) -> Self | None:
        if pattern.starts is None or pattern.reach.chunk:
            return None
        longest = pattern.starts.new_empty(max(2, pattern.longest), 0)  # a size of 1 is a constant too
        window = pattern.reach.window  # which counts the query too
        behind = window - 1 if window else -1
        return cls(pattern.starts.int(), longest, behind)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, width]
        longest = self.longest.shape[0]  # it launches blocks for this many tokens of every sequence
        options: dict[str, Any] = {"scale": scale, "window_size": (self.behind, 0)}
        if query.shape[1] != key.shape[1]:
            options["enable_gqa"] = True
        output = varlen.varlen_attn(query, key, value, self.starts, self.starts, longest, longest, **options)
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]

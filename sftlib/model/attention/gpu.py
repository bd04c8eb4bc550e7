"""The GPU's kernels: block-sparse attention for trees, and variable-length flash attention for flat packs."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from sftlib.model.attention.fast_mask import Pattern
from sftlib.model.attention.masks import DENSE_MASK_TOKENS

_fused_flex_attention = torch.compile(flex_attention, dynamic=True)  # uncompiled, it builds the whole square
# It has variants for training and for validation, and for packs of one block. Past this limit it would run uncompiled.
torch._dynamo.config.recompile_limit = max(32, torch._dynamo.config.recompile_limit)


@dataclass(frozen=True)
class Flex:
    name: ClassVar[str] = "block-sparse flex_attention"
    block_mask: BlockMask

    @classmethod
    def plan(cls, pattern: Pattern) -> Self:
        size = len(pattern.positions)
        # One length for every pack, so that the kernel does not depend on it and never reads past an end.
        ends, positions, earliest = (
            functional.pad(values.int(), (0, DENSE_MASK_TOKENS - size))
            for values in (pattern.subtree_end, pattern.positions, pattern.reach.earliest(pattern.positions))
        )

        def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (earliest[query] <= positions[key])

        return cls(create_block_mask(sees, None, None, size, size, device=ends.device))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Left to choose, it would compile a second kernel for short packs, which it takes for decoding.
        options: Any = {"BACKEND": "TRITON"} if query.is_cuda else None
        query, key, value = (heads.contiguous() for heads in (query, key, value))  # the variant that the probe checks
        attend = flex_attention if torch.compiler.is_compiling() else _fused_flex_attention
        return attend(query, key, value, block_mask=self.block_mask, scale=scale, kernel_options=options)


@dataclass(frozen=True)
class VariableLength:
    name: ClassVar[str] = "variable-length flash"
    starts: Tensor
    behind: int  # how many earlier tokens a query sees; -1 for all

    @classmethod
    def plan(cls, pattern: Pattern) -> Self | None:
        if pattern.starts is None or pattern.reach.chunk:
            return None
        return cls(pattern.starts.int(), (pattern.reach.window or 0) - 1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        longest = query.shape[0]  # a bound is enough, and the true length would be a constant to the compiler
        output = varlen.varlen_attn(
            query, key, value, self.starts, self.starts, longest, longest, scale=scale, window_size=(self.behind, 0)
        )
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]

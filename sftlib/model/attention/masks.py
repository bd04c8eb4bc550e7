"""The attention mask of a prefix tree, in the form that a model's config calls for.

A `FastMask` is an ordinary additive mask that also knows a faster way to attend under itself. If a model hands it to
`scaled_dot_product_attention` as it is, the call goes to the mask's kernel. If the model does anything else with it,
the dense values are made then, so no model needs code of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig

# A dense mask grows with the square of a micro-batch, so one that needs it stops at this many tokens.
DENSE_MASK_TOKENS = 8192
ROW_ALIGNMENT = 16  # elements
ALL = slice(None)

Masks = Tensor | dict[str, Tensor]  # one [1, 1, query, key] mask, or one for each type of layer where they differ

# What may be asked of a mask without making its values.
_METADATA = {"dim", "size", "stride", "storage_offset", "numel", "is_floating_point", "is_contiguous", "__len__"}
_VIEWS = ("T", "mT", "H", "mH", "data", "real")  # the attributes that have values


@dataclass(frozen=True)
class Reach:
    """How far back a kind of layer looks. It goes by positions, as a token's place in a tree says nothing."""

    window: int | None = None  # this many tokens, the query included
    chunk: int | None = None  # or only within a fixed stretch of this many

    def earliest(self, positions: Tensor) -> Tensor:
        """The lowest position that each query sees. At position 6 it is 3 for a window of 4, and 4 for chunks of 4."""
        if self.chunk:
            return positions - positions % self.chunk
        if self.window:
            return positions - self.window + 1
        return torch.zeros_like(positions)

    def narrow(self, sees: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """[query, key]: what is within reach of `sees`, by the positions of the `queries` and the `keys`."""
        if not self.window and not self.chunk:
            return sees
        return sees & (self.earliest(queries)[:, None] <= keys)


def reaches(config: PreTrainedConfig) -> dict[str, Reach]:
    """The reach of each type of layer that the model has, under transformers' name for the type."""
    config = config.get_text_config()
    window = getattr(config, "sliding_window", None)
    special = {
        "sliding_attention": Reach(window=window),
        "chunked_attention": Reach(chunk=getattr(config, "attention_chunk_size", None)),
    }
    kinds = getattr(config, "layer_types", None)
    if not kinds:  # then all the layers are alike
        kinds = ["sliding_attention"] if window else ["full_attention"]
    return {kind: special.get(kind, Reach()) for kind in kinds}


def visible(subtree_end: Tensor, queries: slice | Tensor = ALL) -> Tensor:
    """[query, key], for the tokens at the places `queries`: whether the key is the query or one of its ancestors.

    A root with two children has the `subtree_end` 3 2 3, which gives:

        1 0 0
        1 1 0
        1 0 1
    """
    places = torch.arange(len(subtree_end), device=subtree_end.device)
    rows = places[queries][:, None]
    return (places <= rows) & (rows < subtree_end)


def attention_masks(config: PreTrainedConfig, sees: Tensor, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Masks:
    """`sees`, narrowed to each layer's reach by the positions of the `queries` and `keys`."""
    return for_each_reach(config, lambda reach: additive(reach.narrow(sees, queries, keys), dtype))


def for_each_reach(config: PreTrainedConfig, make_mask: Callable[[Reach], Tensor]) -> Masks:
    masks = {kind: make_mask(reach) for kind, reach in reaches(config).items()}
    return masks if len(masks) > 1 else next(iter(masks.values()))


def additive(sees: Tensor, dtype: torch.dtype) -> Tensor:
    """[1, 1, query, key]. Eager attention adds whatever it is given to the scores, so booleans would hide nothing."""
    queries, keys = sees.shape
    stride = keys
    if sees.device.type != "cpu":
        # A GPU's SDPA copies a mask whose rows are not aligned, and keeps each layer's copy for the backward pass.
        # The stride is never the width itself, or the compiler would trace those micro-batches apart.
        stride = (keys // ROW_ALIGNMENT + 1) * ROW_ALIGNMENT
    all_hidden = torch.full((queries, stride), torch.finfo(dtype).min, dtype=dtype, device=sees.device)[:, :keys]
    return all_hidden.masked_fill_(sees, 0)[None, None]


def rope_threshold(config: PreTrainedConfig) -> int | None:
    """The length past which the rotary embedding changes for a whole forward pass, neighbours included."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    thresholds = []
    for rope in [parameters, *by_layer_type]:
        if rope.get("rope_type") == "longrope":
            thresholds.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            thresholds.append(config.max_position_embeddings)
    return min(thresholds, default=None)


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """Which token sees which in one kind of layer, in the forms that kernels start from. All are on the device."""

    subtree_end: Tensor  # [tokens]: query q sees key k when k <= q < subtree_end[k]
    positions: Tensor  # [tokens], each within its own sequence
    reach: Reach
    starts: Tensor | None  # of each sequence of a flat micro-batch, and then its end; None for a tree
    longest: int  # tokens in the longest sequence

    def sees(self, queries: slice = ALL) -> Tensor:
        """[query, key], for these rows of the square."""
        return self.reach.narrow(visible(self.subtree_end, queries), self.positions[queries], self.positions)


class Kernel(Protocol):
    """A way to attend under one mask. To add one, name it in `kernels.candidates`.

    It holds only tensors and constants, so that a compiled block serves every micro-batch.
    """

    name: ClassVar[str]
    takes_groups: ClassVar[bool]  # whether several query heads may share a head of keys and values

    @classmethod
    def plan(cls, pattern: Pattern) -> "Kernel | None":
        """Prepare for one micro-batch, once for all the layers of a kind. None if the dense mask serves it better."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """The heads and the result are each [1, heads, tokens, width], and all have one dtype."""


class FastMask(Tensor):
    """A [1, 1, query, key] mask that carries a kernel, and holds no square of values until some are needed.

    torch hands each call that involves it to `__torch_function__`.
    """

    kernel: Kernel
    pattern: Pattern
    made: Tensor | None  # the values, which all layers then share

    @classmethod
    def of(cls, pattern: Pattern, kernel: type[Kernel], dtype: torch.dtype) -> Tensor:
        planned = kernel.plan(pattern)
        if planned is None:
            return additive(pattern.sees(), dtype)
        size = len(pattern.positions)
        # One number stands for all. It is NaN, so that code which read it past `__torch_function__` would fail loudly.
        stand_in = torch.full((), torch.nan, dtype=dtype, device=pattern.positions.device).expand(1, 1, size, size)
        mask = stand_in.detach().as_subclass(cls)
        mask.kernel, mask.pattern, mask.made = planned, pattern, None
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():  # so that whatever is made from the mask is a plain tensor
            if function is scaled_dot_product_attention:
                return _attend(*args, **kwargs)
            if not _reads_only_metadata(function):
                args = _with_values(args)
                kwargs = {name: _with_values(value) for name, value in kwargs.items()}
            return function(*args, **kwargs)


def _reads_only_metadata(function: Any) -> bool:
    if function.__name__ == "__get__":  # an attribute, such as `shape`
        return not any(function == getattr(Tensor, view).__get__ for view in _VIEWS)
    return function.__name__ in _METADATA


def _with_values(argument: Any) -> Any:
    """The argument, with a dense mask in place of each `FastMask`."""
    if type(argument) in (list, tuple):
        return type(argument)([_with_values(item) for item in argument])
    if not isinstance(argument, FastMask):
        return argument
    if torch.compiler.is_compiling():  # where nothing may be kept
        return additive(argument.pattern.sees(), argument.dtype)
    if argument.made is None:
        argument.made = additive(argument.pattern.sees(), argument.dtype)
    return argument.made


Call = tuple[FastMask, torch.Size, torch.Size]  # with the shapes of its queries and its values
_recordings: list[list[Call]] = []


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collect the calls that reach a kernel, so that the packing check can repeat them."""
    calls: list[Call] = []
    _recordings.append(calls)
    try:
        yield calls
    finally:
        _recordings.pop()


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *others: Any, **options: Any) -> Tensor:
    """`scaled_dot_product_attention`, through the mask's kernel if the call asks for nothing that a kernel lacks."""
    is_plain = not others and not any(options.get(name) for name in ("dropout_p", "is_causal"))
    if not (is_plain and _fits_kernel(query, key, value, attn_mask, bool(options.get("enable_gqa")))):
        if query.is_cuda and options.pop("enable_gqa", False):  # or only the math kernel could take it
            key, value = (head.repeat_interleave(query.shape[1] // head.shape[1], 1) for head in (key, value))
        return scaled_dot_product_attention(query, key, value, _with_values(attn_mask), *others, **options)
    if not torch.compiler.is_compiling() and _recordings:
        _recordings[-1].append((attn_mask, query.shape, value.shape))
    # Autocast would cast the heads for SDPA. The mask is already in the dtype that the model computes in.
    dtype = attn_mask.dtype
    scale = options.get("scale") or query.shape[-1] ** -0.5
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    group = query.shape[1] // key.shape[1]
    if group > 1 and not attn_mask.kernel.takes_groups:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return attn_mask.kernel.attend(query, key, value, scale)


def _fits_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_grouped: bool) -> bool:
    """A kernel takes a batch of one, over the tokens that it was planned for."""
    if not isinstance(mask, FastMask) or mask.shape[-2:] != (query.shape[-2], key.shape[-2]):
        return False
    if query.ndim != 4 or len(query) != 1 or len(key) != 1 or key.shape[:2] != value.shape[:2]:
        return False
    return query.shape[1] == key.shape[1] or (is_grouped and query.shape[1] % key.shape[1] == 0)

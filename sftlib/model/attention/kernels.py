"""Which kernels a device has for each layout, and the check that one gives what dense attention gives."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sftlib.distributed.hardware import is_ampere_or_newer
from sftlib.model.attention import masks
from sftlib.model.attention.cpu import Tiled
from sftlib.model.attention.masks import Call, FastMask, Kernel
from sftlib.model.patches import grouping_heads

TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 3e-2, torch.float16: 5e-3}  # relative; fp32 products may be TF32
ROWS = 1024  # of the dense mask at a time, so that checking a long micro-batch builds no square


def candidates(device: torch.device, layout: str, dtype: torch.dtype) -> list[type[Kernel]]:
    """The kernels that may serve micro-batches of this layout, the fastest first."""
    if layout == "none":
        return []
    if device.type == "cpu":
        return [Tiled]
    if not is_ampere_or_newer(device):
        return []
    from sftlib.model.attention.gpu import Flex, VariableLength  # which imports the compiler

    if layout == "flat" and dtype != torch.float32:  # flash attention takes 16 bits
        return [VariableLength, Flex]
    return [Flex]


@contextmanager
def sdpa_backends(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Keep SDPA on a GPU away from its slow kernels, and let sftlib's kernels have grouped heads as they are.

    Stay inside for the backward pass, in which activation checkpointing attends again.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            # cuDNN, which an H100 prefers, builds a plan for each new shape: every micro-batch and decoded token.
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        # Of a GPU's SDPA, only flash and the math kernel take grouped heads, and the latter keeps the whole square.
        sdpa_takes_groups = device.type != "cuda" or (dtype != torch.float32 and is_ampere_or_newer(device))

        def stay_grouped(mask: Tensor | None, by_default: bool) -> bool:
            """By default, transformers repeats the keys and values under any mask."""
            return mask.kernel.takes_groups if isinstance(mask, FastMask) else by_default and sdpa_takes_groups

        if device.type != "meta":
            stack.enter_context(grouping_heads(stay_grouped))
        yield


def failure(call: Call) -> str | None:
    """Why a kernel cannot be trusted with a model's call, or None if it can.

    The call is repeated on random heads, forward and backward, and compared with the dense mask in fp32.
    """
    mask, query_shape, value_shape = call
    generator = torch.Generator(mask.device).manual_seed(0)

    def random(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, device=mask.device).to(mask.dtype)

    heads = [random(query_shape), random(value_shape[:-1] + query_shape[-1:]), random(value_shape)]
    d_output = random(query_shape[:-1] + value_shape[-1:])
    is_grouped = query_shape[1] != value_shape[1]

    def output_and_gradients(parts: Iterable[tuple[slice, Tensor]], dtype: torch.dtype) -> list[Any]:
        """Each part is some of the queries, with their rows of the mask."""
        query, key, value = (head.to(dtype, copy=True).requires_grad_() for head in heads)
        outputs = []
        for rows, rows_mask in parts:
            output = scaled_dot_product_attention(query[:, :, rows], key, value, rows_mask, enable_gqa=is_grouped)
            output.backward(d_output[:, :, rows].to(dtype))
            outputs.append(output.detach())
        return [torch.cat(outputs, 2), query.grad, key.grad, value.grad]

    stretches = [slice(start, start + ROWS) for start in range(0, query_shape[2], ROWS)]
    dense_parts = ((rows, masks.additive(mask.pattern.sees(rows), torch.float32)) for rows in stretches)
    with torch.enable_grad():
        by_kernel = output_and_gradients([(masks.ALL, mask)], mask.dtype)
        by_dense_mask = output_and_gradients(dense_parts, torch.float32)
    errors = [(fast - dense).norm() / dense.norm() for fast, dense in zip(by_kernel, by_dense_mask, strict=True)]
    error = torch.stack(errors).max()
    if error <= TOLERANCE[mask.dtype]:  # which NaN is not
        return None
    return f"it differs from dense attention (error {error:.2g})"

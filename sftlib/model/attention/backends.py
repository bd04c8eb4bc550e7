"""Steer transformers' calls of `scaled_dot_product_attention` towards a device's fast kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from transformers.integrations import sdpa_attention

from sftlib.distributed.hardware import is_ampere_or_newer
from sftlib.model.attention.fast_mask import FastMask

_stock_choice = sdpa_attention.use_gqa_in_sdpa


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash attention can run. It needs an Ampere or newer GPU, and a 16-bit dtype."""
    return is_ampere_or_newer(device) and dtype != torch.float32


@contextmanager
def sdpa_backends(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Keep SDPA on a GPU away from its slow kernels, and let a CPU's kernel have grouped heads as they are.

    Stay inside for the backward pass, in which activation checkpointing attends again.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            # cuDNN, which an H100 prefers, builds a plan for each new shape.
            # Every micro-batch and every decoded token brings one.
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
            if not has_flash(device, dtype):
                # Only flash and the math kernel take grouped heads, and the math kernel keeps the whole square.
                stack.enter_context(mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", _never))
        elif device.type == "cpu":
            stack.enter_context(mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", _also_for_kernels))
        yield


def _never(*_: Any) -> bool:
    return False


def _also_for_kernels(mask: Any, *heads: Any) -> bool:
    """transformers repeats the keys and values under any mask."""
    return (isinstance(mask, FastMask) and mask.kernel.takes_groups) or _stock_choice(mask, *heads)

"""The default of `--micro-batch-tokens`, and the costs by which a step is cut into micro-batches.

The size follows from the model and the device's whole memory, never from what is free at the moment.
"""

import bisect
from collections.abc import Callable

import numpy as np
import torch

from sftlib.console import say
from sftlib.data.batching import tree
from sftlib.data.batching.packing import Costs
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.example import TokenSequence
from sftlib.distributed.parallel_layout import local
from sftlib.engine.memory import activations, estimate
from sftlib.engine.memory.estimate import Estimator, Setup, Unmeasurable
from sftlib.model.attention.masks import DENSE_MASK_TOKENS
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import CPU_MICRO_BATCH_TOKENS

# Launching a pass's kernels takes about as long as thousands of tokens do, so a GPU gets few, large passes.
GPU_COSTS = Costs(overhead=4096, square_equals_tokens_at=30_000)
SHARDED_CPU_COSTS = Costs(overhead=512)  # every pass gathers the weights twice and reduces their gradients

GPU_SIZES = (128, 256, *range(512, DENSE_MASK_TOKENS + 1, 512))
UNMEASURED_GPU_SIZE = 2048
USABLE_SHARE = 0.9  # of a GPU; the rest is for the holes that passes of differing sizes leave in torch's cache
GENERATION_PASSES = 3  # decoding holds the keys and values of two micro-batches while it reads a third

Heaviest = Callable[[int], list[MicroBatch]]  # a run's heaviest micro-batches, for a `micro_batch_tokens`


def for_training(estimator: Estimator, setup: Setup, capacity: int, heaviest: Heaviest) -> int:
    """The largest size that fits a GPU with `capacity` bytes. A CPU's is fixed."""
    if not setup.on_gpu:
        return CPU_MICRO_BATCH_TOKENS
    size = _largest(lambda tokens: estimator.footprint(setup, [full_microbatch(tokens)]).total, capacity)
    # What shares a long sequence comes on top of it, so such a run may need a smaller size.
    return _largest(lambda tokens: estimator.footprint(setup, heaviest(tokens)).total, capacity, size)


def inference_micro_batch_tokens(wrapper: ModelWrapper) -> int:
    """The same for evaluation and generation, beside the weights that are loaded."""
    device = wrapper.parallel.device
    if device.type != "cuda":
        return CPU_MICRO_BATCH_TOKENS
    held = estimate.GPU_RUNTIME + sum(local(parameter).nbytes for parameter in wrapper.parameters())
    try:
        empty = activations.on_meta(wrapper.source, wrapper.precision, wrapper.compute_dtype)

        def needs(tokens: int) -> int:
            microbatch = full_microbatch(tokens)
            return held + GENERATION_PASSES * estimate.measure(empty, microbatch, on_gpu=True, training=False)

        return _largest(needs, torch.cuda.get_device_properties(device).total_memory)
    except Unmeasurable as reason:
        return for_unmeasured_model(reason)


def for_unmeasured_model(reason: Unmeasurable) -> int:
    say(f"The model's activations cannot be measured beforehand ({reason}), so set --micro-batch-tokens to suit.")
    return UNMEASURED_GPU_SIZE


def _largest(needs: Callable[[int], int], capacity: int, most: int = GPU_SIZES[-1]) -> int:
    """The largest of `GPU_SIZES` up to `most` whose bytes fit, or the smallest if none does."""

    def is_too_large(tokens: int) -> bool:
        return needs(tokens) > USABLE_SHARE * capacity

    if not is_too_large(most):
        return most
    first_too_large = bisect.bisect_left(GPU_SIZES, True, hi=GPU_SIZES.index(most), key=is_too_large)
    return GPU_SIZES[max(0, first_too_large - 1)]


def full_microbatch(tokens: int) -> MicroBatch:
    """The heaviest tree of this size: every token is a target."""
    return tree.merge([_all_targets(tokens + 1)], "tree")


def _all_targets(length: int) -> TokenSequence:
    return TokenSequence(np.zeros(length, np.int32), np.arange(length) > 0)


def costs(on_gpu: bool, sharded: bool) -> Costs:
    if on_gpu:
        return GPU_COSTS
    if sharded:
        return SHARDED_CPU_COSTS
    return Costs()

"""The default size of a pack. It follows from the model and the device's whole memory, never from what is free."""

import torch

from sftlib.data.packing import Costs
from sftlib.model.attention.masks import DENSE_MASK_TOKENS
from sftlib.model.network import Network
from sftlib.model.placement import local
from sftlib.settings.execution import CPU_PACK_TOKENS

# Launching a pass's kernels takes about as long as thousands of tokens do, so a GPU gets as few packs as will fit.
GPU_COSTS = Costs(overhead=4096, square_equals_tokens_at=30_000)
SHARDED_CPU_COSTS = Costs(overhead=512)  # every pass gathers the weights twice and reduces their gradients
FP32_CPU_COSTS = Costs(overhead=32)  # a token costs more than in bf16 and the weights do not, so packs can be smaller
FEWEST_GPU_TOKENS = 512
RESERVED = 2 * 2**30  # bytes: the CUDA context, a chunk of logits with its gradient, and the masks


def default_budget(network: Network, recomputes_blocks: bool) -> int:
    device = network.placement.device
    if device.type != "cuda":
        return CPU_PACK_TOKENS
    return gpu_budget(network, torch.cuda.get_device_properties(device).total_memory, recomputes_blocks)


def gpu_budget(network: Network, memory: int, recomputes_blocks: bool) -> int:
    """The largest power of two whose activations take at most half of what the weights and their state leave."""
    config, value = network.model.config.get_text_config(), network.compute_dtype.itemsize
    # What trains has a master weight, a gradient, two moments, and unless it is sharded a copy to compute with.
    trained = 16 if network.placement.sharded else 18
    held = sum(local(p).numel() * (trained if p.requires_grad else p.element_size()) for p in network.parameters())
    width = network.width
    layers, inner = getattr(config, "num_hidden_layers", 1), getattr(config, "intermediate_size", None)
    inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
    block = (10 * value + 16) * width + 4 * value * inner  # attention, two norms in fp32, and a gated MLP
    token = block + layers * value * width if recomputes_blocks else layers * block
    tokens = (memory - RESERVED - (0 if network.placement.offloaded else held)) // (2 * token)
    return 2 ** (min(max(tokens, FEWEST_GPU_TOKENS), DENSE_MASK_TOKENS).bit_length() - 1)


def costs(network: Network) -> Costs:
    if network.placement.device.type == "cuda":
        return GPU_COSTS
    if network.placement.sharded:
        return SHARDED_CPU_COSTS
    return FP32_CPU_COSTS if network.precision == "fp32" else Costs()

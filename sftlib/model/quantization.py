"""Fake quantization: weights stay floats, but are rounded to a 4-bit grid: MLC's q4f16_1 or llama.cpp's q4_0."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sftlib.distributed.parallel_layout import fill, local, whole
from sftlib.errors import InputError
from sftlib.settings.model import DEFAULT_GRID, Grid

GROUP = 32  # neighbouring weights that share a scale
LEVELS = 7  # in q4f16_1, codes 0 to 14 stand for -7 to 7 times the group's scale


def fake_quantize(weight: Tensor, transposed: bool = False, grid: Grid = DEFAULT_GRID) -> Tensor:
    """`weight` on the grid. Groups run along the input: the last dimension, unless it is `transposed`."""
    if transposed:
        return fake_quantize(weight.mT, grid=grid).mT
    return _to_q4_0(weight) if grid == "q4_0" else _to_q4f16_1(weight)


def _to_q4_0(weight: Tensor) -> Tensor:
    """Round in fp32. The weight that is furthest from zero, the first if two are, becomes -8 times the scale.

    One group:  0.80  -0.33  0.04   has the scale -0.1, and becomes   0.8  -0.3  0
    """
    groups = weight.float().unflatten(-1, (-1, GROUP))  # [..., groups, GROUP]
    scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    inverse = scale.reciprocal().nan_to_num_(posinf=0, neginf=0)  # a group of zeros has no scale
    codes = (groups * inverse).add_(8.5).floor_().clamp_(0, 15)
    return codes.sub_(8).mul_(scale.half()).flatten(-2)  # the codes come from the exact scale, which is stored in fp16


def _to_q4f16_1(weight: Tensor) -> Tensor:
    """Round in fp16.

    One group:  0.70  -0.33  0.04   has the scale 0.1, and becomes   0.7  -0.3  0
    """
    width = weight.shape[-1]
    padding = -width % GROUP
    groups = functional.pad(weight.half(), (0, padding)).unflatten(-1, (-1, GROUP))  # [..., groups, GROUP]
    scale = groups.abs().amax(-1, keepdim=True) / LEVELS
    divisor = scale.where(scale > 0, 1)  # a group of zeros has no scale
    codes = (groups / divisor).add_(LEVELS).round_().clamp_(0, 2 * LEVELS)
    return codes.sub_(LEVELS).mul_(scale).flatten(-2)[..., :width]


def rounded_parameters(model: PreTrainedModel, grid: Grid = DEFAULT_GRID) -> dict[str, bool]:
    """The names of the weights that the grid's runtime quantizes, and for each whether it is stored transposed.

    They are those of linear layers, experts and embeddings, but of no router.
    """
    found = {}
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        layer = model.get_submodule(path)
        own_name = path.removesuffix(".base_layer").rpartition(".")[2]  # peft moves an adapted layer to `base_layer`
        is_router = own_name in ("gate", "router") or own_name.endswith("expert_gate")
        if isinstance(layer, nn.Linear | nn.Embedding | Conv1D):
            is_rounded = parameter.ndim == 2 and not is_router and ".lora_" not in name
            transposed = isinstance(layer, Conv1D)  # whose weight is [input, output]
        else:
            is_rounded = parameter.ndim == 3 and "experts" in own_name  # a matrix for each expert, stacked
            transposed = bool(getattr(layer, "is_transposed", False))
        if is_rounded and grid == "q4_0":
            # llama.cpp keeps more bits for the head, and so for a tied embedding, and for rows that are not in groups.
            is_head = parameter is model.get_output_embeddings().weight
            is_positions = isinstance(layer, nn.Embedding) and parameter is not model.get_input_embeddings().weight
            is_rounded = not is_head and not is_positions and parameter.shape[-2 if transposed else -1] % GROUP == 0
        if is_rounded:
            found[name] = transposed
    return found


@torch.no_grad()
def round_in_place(model: PreTrainedModel, grid: Grid = DEFAULT_GRID) -> None:
    """Fake-quantize each weight, with its adapter added in. For a sharded model, every rank must call this."""
    for name, transposed in rounded_parameters(model, grid).items():
        parameter = model.get_parameter(name)
        weight = whole(parameter)
        if name.endswith(".base_layer.weight"):
            adapted: Any = model.get_submodule(name.removesuffix(".base_layer.weight"))
            weight = weight.float() + adapted.get_delta_weight("default")
        fill(parameter, fake_quantize(weight, transposed, grid))


@contextmanager
def rounded(model: PreTrainedModel, grid: Grid) -> Iterator[None]:
    """Run on fake-quantized weights, and put the originals back afterwards.

    A gradient taken meanwhile lands on the original weight, which makes it the straight-through estimate.
    """
    weights = [local(model.get_parameter(name)) for name in rounded_parameters(model, grid)]
    originals = [weight.clone() for weight in weights]
    try:
        round_in_place(model, grid)
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)


def pass_adapters_straight_through(model: PreTrainedModel, layers: dict[str, Any], grid: Grid) -> None:
    """A fake-quantized weight already holds its adapter, which must then add nothing, yet still get its gradient."""
    on_grid = rounded_parameters(model, grid)
    for name, layer in layers.items():
        if f"{name}.base_layer.weight" not in on_grid:
            raise InputError(
                f"4-bit rounding cannot take an adapter on {name}, which {grid} does not round by itself; leave it out"
            )
        # The input's gradient comes through the merged weight, and would count the adapter twice otherwise.
        layer.lora_A["default"].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
        layer.lora_B["default"].register_forward_hook(lambda _, inputs, output: output - output.detach())


def keep_4bit_trainable(model: nn.Module) -> None:
    """Keep bitsandbytes from repacking weights at the first validation, for a CPU kernel that has no backward pass."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]

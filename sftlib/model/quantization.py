"""Fake quantization: weights stay floats, but are rounded to a 4-bit grid: MLC's q4f16_1 or llama.cpp's q4_0."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from sftlib.distributed.parallel_layout import fill, local, whole
from sftlib.settings.model import DEFAULT_GRID, Grid

GROUP = 32  # neighbouring weights that share a scale
LEVELS = 7  # in q4f16_1, codes 0 to 14 stand for -7 to 7 times the group's scale


def fake_quantize(weight: Tensor, transposed: bool = False, grid: Grid = DEFAULT_GRID) -> Tensor:
    """`weight` on the grid. Groups run along the input: the last dimension, unless it is `transposed`."""
    if transposed:
        return fake_quantize(weight.mT, grid=grid).mT
    if grid == "q4_0":
        return _to_q4_0(weight)
    return _to_q4f16_1(weight)


def _to_q4_0(weight: Tensor) -> Tensor:
    """In fp32. The weight that is furthest from zero, the first if two are, becomes -8 times the scale.

    One group:  0.80  -0.33  0.04   has the scale -0.1, and becomes   0.8  -0.3  0
    """
    groups = weight.float().unflatten(-1, (-1, GROUP))  # [..., groups, GROUP]
    scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    inverse = scale.reciprocal().nan_to_num_(posinf=0, neginf=0)  # a group of zeros has no scale
    codes = (groups * inverse).add_(8.5).floor_().clamp_(0, 15)
    return codes.sub_(8).mul_(scale.half()).flatten(-2)  # the codes come from the exact scale, which is stored in fp16


def _to_q4f16_1(weight: Tensor) -> Tensor:
    """In fp16.

    One group:  0.70  -0.33  0.04   has the scale 0.1, and becomes   0.7  -0.3  0
    """
    width = weight.shape[-1]
    padding = -width % GROUP
    groups = functional.pad(weight.half(), (0, padding)).unflatten(-1, (-1, GROUP))  # [..., groups, GROUP]
    scale = groups.abs().amax(-1, keepdim=True) / LEVELS
    divisor = scale.where(scale > 0, 1)  # a group of zeros has no scale
    codes = (groups / divisor).add_(LEVELS).round_().clamp_(0, 2 * LEVELS)
    return codes.sub_(LEVELS).mul_(scale).flatten(-2)[..., :width]


def rounded_parameters(model: Any, grid: Grid = DEFAULT_GRID) -> dict[str, bool]:
    """The names of the weights that the grid's runtime quantizes, and for each whether it is stored transposed."""
    matrices = _matrices(model)
    if grid != "q4_0":
        return matrices
    # llama.cpp keeps more bits for the head, and so for a tied embedding, and for rows that do not split into groups.
    head = model.get_output_embeddings().weight
    table = model.get_input_embeddings().weight
    found = {}
    for name, transposed in matrices.items():
        weight = model.get_parameter(name)
        is_positions = weight is not table and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        if weight is not head and not is_positions and weight.shape[-2 if transposed else -1] % GROUP == 0:
            found[name] = transposed
    return found


def _matrices(model: nn.Module) -> dict[str, bool]:
    """The weights of linear layers, experts and embeddings, but of no router."""
    found = {}
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        layer = model.get_submodule(path)
        own_name = path.removesuffix(".base_layer").rpartition(".")[2]  # peft moves an adapted layer to `base_layer`
        is_router = own_name in ("gate", "router") or own_name.endswith("expert_gate")
        if isinstance(layer, nn.Linear | nn.Embedding | Conv1D):
            if parameter.ndim == 2 and not is_router and ".lora_" not in name:
                found[name] = isinstance(layer, Conv1D)  # whose weight is [input, output]
        elif parameter.ndim == 3 and "experts" in own_name:  # a matrix for each expert, stacked
            found[name] = bool(getattr(layer, "is_transposed", False))
    return found


@torch.no_grad()
def round_in_place(model: nn.Module, grid: Grid = DEFAULT_GRID) -> None:
    """Fake-quantize each weight, with its adapter added in. For a sharded model, every rank must call this."""
    for name, transposed in rounded_parameters(model, grid).items():
        parameter = model.get_parameter(name)
        weight = whole(parameter)
        if name.endswith(".base_layer.weight"):
            adapted: Any = model.get_submodule(name.removesuffix(".base_layer.weight"))
            weight = weight.float() + adapted.get_delta_weight("default")
        fill(parameter, fake_quantize(weight, transposed, grid))


@contextmanager
def rounded(model: nn.Module, grid: Grid) -> Iterator[None]:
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


def pass_adapters_straight_through(layers: list[Any]) -> None:
    """A fake-quantized weight already holds its adapter, which must then add nothing, yet still get its gradient."""
    for layer in layers:
        layer.lora_A["default"].register_forward_pre_hook(_detach_input)
        layer.lora_B["default"].register_forward_hook(_zero_with_gradient)


def _detach_input(_module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """The input's gradient comes through the merged weight, and would count the adapter twice otherwise."""
    return inputs[0].detach()


def _zero_with_gradient(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output - output.detach()

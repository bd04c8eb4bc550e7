"""Run the blocks' linear layers through another library while training, such as torchao for FP8.

The library's layer is a twin that is no part of the model, and reads the model's own parameters. So names, ties,
shards, checkpoints and the export are those of a plain run.
"""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sftlib.console import note, warn
from sftlib.errors import InputError
from sftlib.model.blocks import text_blocks
from sftlib.model.wrapper import ModelWrapper

ALIGNMENT = 16  # FP8's matrix products take only sizes that are multiples of this
FP8_CAPABILITY = (8, 9)  # Ada and newer


class ReroutedLinear(nn.Linear):
    """What `reroute` turns a layer into. Outside training it is still a plain linear layer."""

    twin: nn.Module
    run: Callable[[nn.Module, Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            return self.run(self.twin, input.to(self.weight.dtype))
        return super().forward(input)


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY


def require_torchao() -> None:
    if importlib.util.find_spec("torchao") is None:
        raise InputError("--fp8-autocast needs torchao; install it with `pip install torchao`")


def use_torchao_fp8(wrapper: ModelWrapper) -> None:
    """Train in FP8. Each tensor is scaled by its own largest value, so a checkpoint has no history to keep."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = not has_fp8(wrapper.parallel.device)
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)

    def make_twin(layer: nn.Linear) -> nn.Module:
        return convert_to_float8_training(like(layer, "meta"), config=config)

    reroute(wrapper, "FP8 through torchao", make_twin, lambda twin, inputs: twin(inputs))
    if emulate:
        warn("this device has no FP8 instructions, so --fp8-autocast is emulated: it rounds alike, and is slower")


def reroute(
    wrapper: ModelWrapper,
    name: str,
    make_twin: Callable[[nn.Linear], nn.Module],
    run: Callable[[nn.Module, Tensor], Tensor],
) -> None:
    """Give each suitable layer a twin, so that in training it computes `run(twin, input)`. `name` is for messages."""
    linear = _plain_linear_layers(wrapper.model)
    aligned = [layer for layer in linear if layer.in_features % ALIGNMENT == layer.out_features % ALIGNMENT == 0]
    if not aligned:
        raise InputError(
            f"{name} takes only nn.Linear layers, not Conv1D, with sizes that are multiples of {ALIGNMENT}, and the "
            f"blocks of {wrapper.source.name} have none; leave out --fp8-autocast and --model-accelerator"
        )
    for layer in aligned:
        twin = make_twin(layer)
        twin._parameters = layer._parameters  # the dict itself, in which FSDP and the bf16 copies take turns
        vars(layer).update(twin=twin, run=run)  # not as a child, whose state would be saved
        layer.__class__ = ReroutedLinear  # a `forward` of its own would have each block compiled apart
    note(f"Training runs {len(aligned)} of the blocks' {len(linear)} linear layers in {name}; validation does not.")


def like(layer: nn.Linear, device: torch.device | str) -> nn.Linear:
    """A new layer of the same shape, from which a library can make its own."""
    return nn.Linear(layer.in_features, layer.out_features, bias=layer.bias is not None, device=device)


def _plain_linear_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """The blocks' linear layers, less adapters and routers, which are sensitive, and those with their own code."""
    found = []
    for block in text_blocks(model).values():
        for path, layer in block.named_modules():
            is_adapter = "lora_" in path
            is_router = path.rpartition(".")[2] in ("gate", "router")
            if type(layer) is nn.Linear and not is_adapter and not is_router:
                found.append(layer)
    return found

"""Which layers a new adapter goes on."""

from typing import Any

import peft
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch import nn
from transformers.pytorch_utils import Conv1D

from sftlib.errors import InputError, did_you_mean
from sftlib.model.blocks import name_of, other_modalities, text_blocks
from sftlib.settings.model import ALL_LINEAR, LoraSettings


def adapts_head(model: Any, settings: LoraSettings) -> bool:
    head = name_of(model, model.get_output_embeddings())
    return any(_ending_in(target, [head]) for target in settings.lora_targets)


def target_modules(model: Any, asked: tuple[str, ...]) -> list[str]:
    """peft's `target_modules` for `--lora-targets`.

    peft adapts every module whose name ends in a target. So a short name such as `q_proj` is used only where it would
    match nothing unwanted, such as a layer of a vision tower. Otherwise each wanted layer is named in full.
    """
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    unused = tuple(f"{name}." for name in other_modalities(model))
    text_linear = [name for name in linear if not f"{name}.".startswith(unused)]
    targets = []
    for target in asked or (ALL_LINEAR,):
        if target == ALL_LINEAR:
            targets += _shortened(model, _default_layers(model, text_linear))
            continue
        matches = _ending_in(target, text_linear)
        if not matches:
            hint = did_you_mean(target, dict.fromkeys(map(last_part, text_linear)))
            raise InputError(f"--lora-targets: the language model has no linear layer named {target}; {hint}")
        if matches == _ending_in(target, linear):
            targets.append(target)
        else:
            targets += matches
    return list(dict.fromkeys(targets))  # without repeats, and in order


def _default_layers(model: Any, text_linear: list[str]) -> list[str]:
    """What `all-linear` means: the linear layers in the blocks, or all but the head if no blocks are found."""
    block_prefixes = tuple(f"{block}." for block in text_blocks(model))
    head = model.get_output_embeddings()
    layers = []
    for name in text_linear:
        if block_prefixes and not name.startswith(block_prefixes):
            continue
        layer = model.get_submodule(name)
        chooses_experts = last_part(name) == "router" and type(layer) is not nn.Linear  # and so returns no one tensor
        if layer is not head and not chooses_experts and _peft_takes(model, name):
            layers.append(name)
    return layers


def _shortened(model: Any, layers: list[str]) -> list[str]:
    """Each name's last part, or the whole name where some module outside `layers` ends the same."""
    other_modules = dict(model.named_modules()).keys() - layers
    ambiguous = {last_part(name) for name in other_modules}
    names = []
    for name in layers:
        if last_part(name) in ambiguous:
            names.append(name)
        else:
            names.append(last_part(name))
    return names


def _ending_in(target: str, names: list[str]) -> list[str]:
    """By whole parts: `up_proj` matches `mlp.up_proj`, but not `mlp.gate_up_proj`."""
    return [name for name in names if f".{name}".endswith(f".{target}")]


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _peft_takes(model: Any, name: str) -> bool:
    """peft refuses some layers of state-space models, whose fused kernels would bypass an adapter."""
    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, last_part(name))
    except ValueError:
        return False
    return True

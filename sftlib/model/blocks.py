"""Find the parts of any model: its repeated blocks, and what text does not pass through."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The model's repeated layers by name, found by what transformers marks them with."""
    found: dict[str, nn.Module] = {}
    for name, layers in model.named_modules():
        if not isinstance(layers, nn.ModuleList) or is_within(name, found):
            continue
        for index, layer in layers.named_children():
            class_name = type(layer).__name__.removeprefix("FSDP")  # `fully_shard` gives a module a subclass, named so
            if class_name in (model._no_split_modules or ()) or isinstance(layer, GradientCheckpointingLayer):
                found[f"{name}.{index}"] = layer
    return found


def text_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The blocks that text passes through, which leaves out those of a vision tower."""
    unused = other_modalities(model)
    return {name: block for name, block in blocks(model).items() if not is_within(name, unused)}


def other_modalities(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The outermost modules that hold only weights for images or sound, such as a vision tower and its projector.

    A tower is known by its config. A projector has none, and is known by lying outside the text model.
    """
    config = model.config
    tower_configs = [getattr(config, key, None) for key in config.sub_configs if "vision" in key or "audio" in key]
    submodels = [part for part in model.modules() if isinstance(part, PreTrainedModel) and part is not model]
    towers = [part for part in submodels if any(part.config is tower for tower in tower_configs)]
    text_models = [part for part in submodels if part.config is config.get_text_config() and part.config is not config]
    text_parts = [*text_models, model.get_input_embeddings(), model.get_output_embeddings()]
    text_weights = {weight for part in text_parts if part is not None for weight in part.parameters()}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        weights = set(module.parameters()) if text_models else set()
        is_outside_text = weights and weights.isdisjoint(text_weights)
        if (module in towers or is_outside_text) and not is_within(name, found):
            found[name] = module
    return found


def freeze_other_modalities(model: PreTrainedModel) -> list[str]:
    """Freeze the modules that text does not pass through, and give their names."""
    unused = other_modalities(model)
    for module in unused.values():
        module.requires_grad_(False)
    return list(unused)


def has_other_layers(model: PreTrainedModel) -> bool:
    """Whether the user has added, removed or renamed weights."""
    with torch.device("meta"):
        stock = type(model)(copy.deepcopy(model.config))
    return stock.state_dict().keys() != model.state_dict().keys()


def is_within(name: str, modules: Iterable[str]) -> bool:
    """Whether `name` is that of one of the `modules`, or of something in one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def name_of(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def table_of(layer: Any) -> Tensor:
    """The weight of an embedding or a head. Asked for it, peft's trainable tokens would build a merged copy."""
    return (layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer).weight


def is_quantized(parameter: nn.Parameter) -> bool:
    return type(parameter) is not nn.Parameter or not parameter.is_floating_point() or parameter.element_size() < 2

"""Find the parts of any model: its repeated blocks, and what text does not pass through."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def other_modalities(model: Any) -> dict[str, nn.Module]:
    """The outermost modules that hold only weights for images or sound, such as a vision tower and its projector."""
    submodels = {name: module for name, module in model.named_modules() if isinstance(module, PreTrainedModel)}
    # A tower is known by its config. A projector has none, and is known by lying outside the text model.
    found = _towers(model, submodels) | _outside_text_model(model, submodels)
    return {name: module for name, module in found.items() if not _is_below(name, found)}


def blocks(model: Any) -> dict[str, nn.Module]:
    """The model's repeated layers by name, found by what transformers marks them with."""
    found: dict[str, nn.Module] = {}
    for name, layers in model.named_modules():
        if not isinstance(layers, nn.ModuleList) or _is_below(name, found):
            continue
        for index, layer in layers.named_children():
            if _is_block(model, layer):
                found[f"{name}.{index}"] = layer
    return found


def text_blocks(model: Any) -> dict[str, nn.Module]:
    """The blocks that text passes through, which leaves out those of a vision tower."""
    unused = other_modalities(model)
    return {name: block for name, block in blocks(model).items() if not _is_below(name, unused)}


def name_of(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def table_of(layer: Any) -> Any:
    """The weight of an embedding or a head. Asked for it, peft's trainable tokens would build a merged copy."""
    return (layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer).weight


def is_quantized(parameter: nn.Parameter) -> bool:
    return type(parameter) is not nn.Parameter or not parameter.is_floating_point() or parameter.element_size() < 2


def _towers(model: Any, submodels: dict[str, PreTrainedModel]) -> dict[str, nn.Module]:
    keys = [key for key in model.config.sub_configs if "vision" in key or "audio" in key]
    configs = [getattr(model.config, key, None) for key in keys]
    found: dict[str, nn.Module] = {}
    for name, submodel in submodels.items():
        if any(submodel.config is config for config in configs):
            found[name] = submodel
    return found


def _outside_text_model(model: Any, submodels: dict[str, PreTrainedModel]) -> dict[str, nn.Module]:
    """Modules with weights, of which none is the text model's, the embedding's or the head's."""
    text_config = model.config.get_text_config()
    text_models = [part for part in submodels.values() if part.config is text_config and part is not model]
    if text_config is model.config or not text_models:
        return {}
    text_parameters: set[nn.Parameter] = set()
    for part in (*text_models, model.get_input_embeddings(), model.get_output_embeddings()):
        if part is not None:
            text_parameters.update(part.parameters())
    found = {}
    for name, module in model.named_modules():
        parameters = set(module.parameters())
        if parameters and parameters.isdisjoint(text_parameters):
            found[name] = module
    return found


def _is_block(model: Any, layer: nn.Module) -> bool:
    class_name = type(layer).__name__.removeprefix("FSDP")  # `fully_shard` gives a module a subclass, named so
    return class_name in (model._no_split_modules or ()) or isinstance(layer, GradientCheckpointingLayer)


def _is_below(name: str, parents: Iterable[str]) -> bool:
    return any(name.startswith(f"{parent}.") for parent in parents)

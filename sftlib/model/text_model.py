"""The part of a multimodal model that text passes through."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def other_modalities(model: Any) -> dict[str, nn.Module]:
    """The outermost modules that hold only weights for images or sound, such as a vision tower and its projector."""
    text_config = model.config.get_text_config()
    parts = {name: part for name, part in model.named_modules() if isinstance(part, PreTrainedModel)}
    others = [getattr(model.config, key, None) for key in model.config.sub_configs if "vision" in key or "audio" in key]
    found = {name: part for name, part in parts.items() if any(part.config is config for config in others)}
    texts = [part for part in parts.values() if part.config is text_config and part is not model]
    if text_config is not model.config and texts:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        used = {parameter for part in (*texts, *ends) if part is not None for parameter in part.parameters()}
        for name, module in model.named_modules():
            if (parameters := set(module.parameters())) and not parameters & used:
                found[name] = module
    return {name: module for name, module in found.items() if not name.startswith(tuple(f"{n}." for n in found))}

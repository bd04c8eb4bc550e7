"""The adapter of a model that the user has loaded: their `PeftModel`'s, or a new one that sftlib puts on it."""

from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

from sftlib.console import say, warn
from sftlib.errors import InputError
from sftlib.model.adapter_files import BaseNote
from sftlib.model.adapter_names import PREFIX
from sftlib.model.changes import changed_weight
from sftlib.model.lora import Adapter, inject_layers, name_base, new_config, shared_weights
from sftlib.model.lora_targets import adapts_head
from sftlib.model.source import ModelSource
from sftlib.settings.model import LoraSettings

_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")  # ways to start LoRA, which peft repeats as it loads one


def with_adapter(model: Any, settings: LoraSettings, seed: int, tokens: list[int]) -> Any:
    """A `PeftModel` round the model, which also trains `tokens`. An adapter that an earlier fit has left goes on."""
    if not any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        rows = [] if adapts_head(model, settings) or settings.qat4 else tokens
        return inject_layers(model, new_config(model, settings, rows), seed)
    config = getattr(model, "peft_config", {}).get("default")
    if getattr(config, "r", None) != settings.lora_r:
        raise InputError("the model has another adapter in it already; load it again, or give its PeftModel")
    say("The model has an adapter from an earlier fit, which trains on with the settings that it was made with.")
    weights = model.state_dict()
    del model.peft_config  # or peft warns of a second adapter
    peft_model = inject_layers(model, config, seed)  # which draws its weights anew
    trained = {name: tensor for name, tensor in weights.items() if "lora_" in name or "trainable_tokens" in name}
    model.load_state_dict(trained, strict=False)
    return peft_model


def adapter_of(peft_model: Any) -> Adapter:
    """The active adapter, of any method that lives in the model's own layers."""
    _require_usable(peft_model)
    adapter = Adapter(peft_model, BaseNote(), shared=shared_weights(peft_model))
    state = peft_model.state_dict(keep_vars=True)
    saved = peft.get_peft_model_state_dict(peft_model, state, adapter.name, save_embedding_layers=False)
    in_file = {tensor.data_ptr() for tensor in saved.values()}
    for name, tensor in state.items():
        if tensor.requires_grad and tensor.data_ptr() not in in_file:
            raise InputError(
                f"{name.removeprefix(PREFIX)} would train, but PEFT leaves it out of the adapter's file; freeze it, "
                "or name its module in modules_to_save"
            )
        if not tensor.requires_grad and tensor.data_ptr() in in_file:
            adapter.frozen[name] = tensor.detach()
    return adapter


def name_its_base(adapter: Adapter, source: ModelSource) -> None:
    """Only if the base is still the one of that name. Otherwise any loader would silently give another model."""
    if not source.config.name_or_path:
        return
    changed = None
    if not str(getattr(adapter.config, "init_lora_weights", "")).startswith(_CHANGE_THE_BASE):
        changed = changed_weight(adapter.peft_model.get_base_model())
    if changed is None:
        name_base(adapter.config, source)
        return
    adapter.config.base_model_name_or_path = None
    warn(
        f"the model's {changed} is no longer that of {source.name}, so the adapter is saved with no base named. To "
        "use it later, also save the model, as in model.merge_and_unload().save_pretrained(folder)"
    )


def _require_usable(peft_model: Any) -> None:
    config = peft_model.active_peft_config
    if type(peft_model.base_model).forward is not BaseTuner.forward or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"{type(config).__name__} works in the PeftModel's forward pass, and sftlib runs the model inside that; "
            "use a method that only changes the model's layers, such as LoRA, DoRA or IA3"
        )
    layers = [module for module in peft_model.modules() if isinstance(module, BaseTunerLayer)]
    if not layers:
        raise InputError("the PeftModel's adapter is unloaded; save or train the model that unloading returned")
    if any(layer.merged for layer in layers):
        raise InputError("the PeftModel's adapter is merged into its base; call unmerge_adapter first")
    if len(peft_model.active_adapters) != 1:
        raise InputError("the PeftModel has several active adapters, and a checkpoint holds one; use set_adapter")

"""Put a checkpoint's weights and optimizer state back into a live run, each rank its own part."""

import pickle
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from sftlib.checkpoint import layout, shards
from sftlib.checkpoint.store import Damaged
from sftlib.checkpoint.writer import named_groups, published_names
from sftlib.distributed.parallel_layout import fill, local
from sftlib.errors import InputError
from sftlib.model.loading import load_like
from sftlib.model.wrapper import ModelWrapper
from sftlib.optim import adamw8bit
from sftlib.optim.optimizer import AdamW8bitSpec, OptimizerSpec


def read_loop_state(checkpoint: Path) -> dict[str, Any]:
    """Read the state of Lightning's loops and callbacks. `weights_only` keeps the file from running code."""
    try:
        return torch.load(checkpoint / layout.TRAINER, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Damaged(f"{checkpoint / layout.TRAINER} holds more than plain data, so it was not opened") from None


def restore_weights(wrapper: ModelWrapper, saved: Path) -> None:
    """Copy the weights of a checkpoint, or of a finished model, into the live model."""
    folder, live = layout.model_folder(saved), wrapper.weights()
    if wrapper.adapter:
        wrapper.adapter.load_weights(folder)
    elif wrapper.source.loaded is not None and published_names(wrapper.model, live) == live.keys():
        # The user may have added layers, which transformers' loader would not know of.
        differing = set(live)
        for name, tensor in shards.read_tensors(folder):  # one at a time, so that no second model is held
            if name in live and live[name].shape == tensor.shape:
                fill(live[name], tensor)
                differing.remove(name)
            else:
                differing.add(name)
        if differing:
            raise InputError(f"{folder} does not fit the model, as they differ in {min(differing)}; build it as before")
    else:
        # transformers' loader knows how the names and shapes in the files map to those in memory.
        loaded = load_like(wrapper, folder, torch.float32, own_config=False).weights()
        for name, tensor in live.items():
            local(tensor).copy_(local(loaded.pop(name)))


def restore_optimizer(
    wrapper: ModelWrapper, optimizer: Optimizer, kind: OptimizerSpec | dict[str, Any], checkpoint: Path
) -> None:
    """Restore one of sftlib's optimizers by its spec, or a user's by what `describe_optimizer` gave at the save.

    The rates and decays of sftlib's come from the run's settings. A user's are the checkpoint's, as in Lightning.
    """
    parameters = wrapper.trainable()
    state: dict[str, Any] = dict(shards.read_tensors(checkpoint / layout.OPTIMIZER))
    if isinstance(kind, dict):
        _restore_groups(wrapper, optimizer, kind, checkpoint)
        places = kind["places"]
        state = kind["numbers"] | state
    else:
        places = {name: _place_of(name.rpartition(".")[2], kind, optimizer) for name in state}

    optimizer.state.clear()
    for full_name, saved in state.items():
        name, _, key = full_name.rpartition(".")
        parameter, place = parameters[name], places.get(full_name)
        if place is None:  # a number
            value = saved
        elif place == "parameter":
            value = torch.empty_like(parameter.detach(), dtype=saved.dtype)  # sharded as the parameter is
            fill(value, saved)
        else:
            value = saved.to("cpu" if place == "cpu" else parameter.device, copy=True)
        optimizer.state[parameter][key] = value
    if isinstance(kind, AdamW8bitSpec):
        optimizer.state.update({parameter: adamw8bit.live_state(plain) for parameter, plain in optimizer.state.items()})


def _place_of(key: str, spec: OptimizerSpec, optimizer: Optimizer) -> str:
    if key not in spec.replicated_state:
        return "parameter"
    return "cpu" if key == "step" and not optimizer.defaults.get("fused") else "device"  # as torch keeps its steps


def _restore_groups(wrapper: ModelWrapper, optimizer: Optimizer, saved: dict[str, Any], checkpoint: Path) -> None:
    name = type(optimizer).__name__
    members = [group["params"] for group in named_groups(wrapper, optimizer)]
    if name != saved["class"] or members != [group["params"] for group in saved["groups"]]:
        raise InputError(
            f"cannot resume from {checkpoint}: it has a {saved['class']} over {len(saved['groups'])} group(s), and "
            f"configure_optimizers gives a {name} over {len(members)} or with other parameters in them"
        )
    for group, values in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update(values | {"params": group["params"]})


def describe_optimizer(wrapper: ModelWrapper, optimizer: Optimizer) -> dict[str, Any]:
    """Give all of a user's optimizer but its parameters' tensors. Refuse what could not be restored exactly."""

    def refuse(what: str) -> NoReturn:
        raise InputError(
            f"{type(optimizer).__name__} {what}, which a checkpoint could not restore exactly; use an optimizer whose "
            "state is numbers and plain tensors for each parameter"
        )

    names: dict[Tensor, str] = {parameter: name for name, parameter in wrapper.trainable().items()}
    for key in optimizer.state_dict().keys() - {"state", "param_groups"}:
        refuse(f"keeps {key} outside its parameters' state")
    numbers, places = {}, {}  # a tensor's place is like its "parameter", or whole on this kind of device
    for parameter, state in optimizer.state.items():
        if state and (not isinstance(parameter, Tensor) or parameter not in names):
            refuse(f"keeps state under {parameter!r:.40}, which is no parameter that trains")
        for key, value in state.items():
            name = f"{names[parameter]}.{key}"
            if _is_plain(value):
                numbers[name] = value
            elif _is_laid_out_like(value, parameter):
                places[name] = "parameter"
            elif type(value) is Tensor:
                places[name] = value.device.type
            else:
                refuse(f"keeps a {type(value).__name__} as {key}")
    groups = named_groups(wrapper, optimizer)
    for group in groups:
        for key, value in group.items():
            if not _is_plain(value) and type(value) is not Tensor:
                refuse(f"has a {type(value).__name__} as its groups' {key}")
    return {"class": type(optimizer).__name__, "groups": groups, "numbers": numbers, "places": places}


def _is_laid_out_like(value: object, parameter: Tensor) -> bool:
    if isinstance(value, DTensor) and isinstance(parameter, DTensor):
        return value.shape == parameter.shape and value.placements == parameter.placements
    return (
        type(value) is Tensor and value.ndim > 0 and (value.shape, value.device) == (parameter.shape, parameter.device)
    )


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.dtype)

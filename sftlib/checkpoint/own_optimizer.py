"""Save and restore an optimizer that sftlib knows nothing of. Its tensors are in the usual files."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sftlib.checkpoint import layout, shards
from sftlib.distributed.parallel_layout import fill
from sftlib.errors import InputError
from sftlib.model.wrapper import ModelWrapper


def describe(wrapper: ModelWrapper, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """All of its state but the parameters' tensors. It refuses what could not be restored exactly, by its name."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in wrapper.trainable().items()}
    for key in optimizer.state_dict().keys() - {"state", "param_groups"}:
        raise _refusal(optimizer, f"keeps {key} outside its parameters' state")
    numbers: dict[str, Any] = {}
    places: dict[str, str] = {}  # of each tensor: like its parameter, or whole on this kind of device
    for parameter, state in optimizer.state.items():
        if state and (not isinstance(parameter, Tensor) or parameter not in names):
            raise _refusal(optimizer, f"keeps state under {parameter!r:.40}, which is no parameter that trains")
        for key, value in state.items():
            name = f"{names[parameter]}.{key}"
            if _is_plain(value):
                numbers[name] = value
            elif _is_sharded_like(value, parameter):
                places[name] = "parameter"
            elif type(value) is Tensor:
                is_like = value.shape == parameter.shape and value.ndim and value.device == parameter.device
                places[name] = "parameter" if is_like else value.device.type
            else:
                raise _refusal(optimizer, f"keeps a {type(value).__name__} as {key}")
    groups = []
    for group in optimizer.param_groups:
        for key, value in group.items():
            if key != "params" and not _is_plain(value) and type(value) is not Tensor:
                raise _refusal(optimizer, f"has a {type(value).__name__} as its groups' {key}")
        groups.append(group | {"params": [names[own] for own in group["params"] if own in names]})
    return {"class": type(optimizer).__name__, "groups": groups, "numbers": numbers, "places": places}


def restore(wrapper: ModelWrapper, optimizer: torch.optim.Optimizer, saved: dict[str, Any], checkpoint: Path) -> None:
    """As in Lightning, the rates and decays are the checkpoint's too."""
    live = describe(wrapper, optimizer)
    members = [[group["params"] for group in side["groups"]] for side in (live, saved)]
    if live["class"] != saved["class"] or members[0] != members[1]:
        raise InputError(
            f"cannot resume from {checkpoint}: it has a {saved['class']} over {len(members[1])} group(s), and "
            f"configure_optimizers gives a {live['class']} over {len(members[0])} or with other parameters in them"
        )
    for group, values in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update(values | {"params": group["params"]})
    parameters = wrapper.trainable()
    optimizer.state.clear()
    for full_name, value in saved["numbers"].items():
        name, _, key = full_name.rpartition(".")
        optimizer.state[parameters[name]][key] = value
    for full_name, tensor in shards.read_folder(checkpoint / layout.OPTIMIZER):
        name, _, key = full_name.rpartition(".")
        parameter, place = parameters[name], saved["places"][full_name]
        if place == "parameter":
            value = torch.empty_like(parameter.detach(), dtype=tensor.dtype)  # sharded as the parameter is
            fill(value, tensor)
        else:
            value = tensor.to("cpu" if place == "cpu" else parameter.device, copy=True)
        optimizer.state[parameter][key] = value


def _is_sharded_like(value: Any, parameter: Tensor) -> bool:
    if not (isinstance(value, DTensor) and isinstance(parameter, DTensor)):
        return False
    return value.shape == parameter.shape and value.placements == parameter.placements


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.dtype)


def _refusal(optimizer: torch.optim.Optimizer, what: str) -> InputError:
    return InputError(
        f"{type(optimizer).__name__} {what}, which a checkpoint could not restore exactly; use an optimizer whose "
        "state is numbers and plain tensors for each parameter"
    )

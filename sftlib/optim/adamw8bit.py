"""torchao's AdamW with 8-bit moments, whose state a checkpoint keeps as the codes and scales themselves."""

import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sftlib.console import say
from sftlib.distributed.hardware import missing_compiler
from sftlib.errors import InputError

MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign


def build(groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> torch.optim.Optimizer:
    parameters = [parameter for group in groups for parameter in group["params"]]
    if importlib.util.find_spec("torchao") is None:
        raise InputError("--optimizer adamw8bit needs torchao; install it with `pip install torchao`")
    if lacking := missing_compiler(parameters[0].device):
        raise InputError(f"--optimizer adamw8bit compiles its update, and so needs {lacking}; or use adafactor")
    if any(isinstance(parameter, DTensor) for parameter in parameters):
        raise InputError(
            "--optimizer adamw8bit scales blocks of a rank's own shard, so no other layout could resume it; "
            "use --strategy ddp, LoRA or --optimizer adafactor"
        )
    from torchao.optim import AdamW8bit

    warnings.filterwarnings("ignore", "OptimState8bit does not implement _stable_hash")  # advice for torchao's authors
    say("8-bit AdamW compiles its update in the first step, which can take a minute.")
    return AdamW8bit(groups, lr=0.0, betas=betas, eps=eps)


def plain_state(state: dict[str, Any]) -> dict[str, Any]:
    """A parameter's state in plain tensors, which share the live ones' memory. A small one's moments are fp32."""
    plain = dict(state)
    for key in MOMENTS:
        if hasattr(plain.get(key), "codes"):
            moment = plain.pop(key)
            plain |= {f"{key}_codes": moment.codes, f"{key}_scale": moment.scale}
    return plain


def live_state(plain: dict[str, Tensor]) -> dict[str, Tensor]:
    """The reverse of `plain_state`."""
    from torchao.optim.subclass_8bit import OptimState8bit

    state = dict(plain)
    for key, is_signed in MOMENTS.items():
        if f"{key}_codes" in state:
            codes, scale = state.pop(f"{key}_codes"), state.pop(f"{key}_scale")
            moment = OptimState8bit.zeros(
                codes.shape, is_signed, codes.numel() // len(scale), codes.device, torch.float32
            )
            moment.codes.copy_(codes)
            moment.scale.copy_(scale)
            state[key] = moment
    return state

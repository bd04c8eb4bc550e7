"""The optimizers. To add one, write its spec, and name it in `OPTIMIZERS` and in settings/run.py."""

from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from sftlib.model.wrapper import ModelWrapper
from sftlib.optim import adamw8bit
from sftlib.optim.adafactor import FACTORS, Adafactor
from sftlib.settings.run import OptimizerSettings

Groups = list[dict[str, Any]]  # torch's parameter groups

DPO_SHARE = 0.1  # of the usual rate; docs/performance.md has the sweep


class OptimizerSpec(Protocol):
    """All that checkpoints, the memory estimate and the schedule need to know of an optimizer."""

    replicated_state: frozenset[str]  # the keys of a parameter's state that are never sharded
    state_bytes: int  # for each trained weight
    update_bytes: int  # held for a moment, for each weight of the largest tensor

    def build(self, groups: Groups, settings: OptimizerSettings) -> torch.optim.Optimizer:
        """The optimizer for these groups. The scheduler sets its learning rate."""

    def default_lr(self, width: int, is_lora: bool) -> float:
        """The learning rate for a model with this hidden size.

        An adapter needs a higher one, as it starts at zero and changes a weight only along a few directions.
        """


class AdamWSpec:
    replicated_state = frozenset({"step"})
    state_bytes = 8  # two fp32 moments
    update_bytes = 0  # the fused kernel works in place

    def build(self, groups: Groups, settings: OptimizerSettings) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, lr=0.0, betas=settings.betas, eps=settings.eps, fused=True)

    def default_lr(self, width: int, is_lora: bool) -> float:
        # Adam moves every weight by about the rate, so a layer's output moves in proportion to its width. The rate
        # therefore falls as 1 / width: 1e-4 up to a width of 600, 1.5e-5 at 4,096 (8B) and 7.3e-6 at 8,192 (70B).
        return min(3e-3, 3 / width) if is_lora else min(1e-4, 0.06 / width)


class AdamW8bitSpec(AdamWSpec):
    replicated_state = frozenset(
        {"step", *(f"{key}_{part}" for key in adamw8bit.MOMENTS for part in ("codes", "scale"))}
    )
    state_bytes = 2  # and a scale for each 256
    update_bytes = 8  # both moments of one tensor, in fp32

    def build(self, groups: Groups, settings: OptimizerSettings) -> torch.optim.Optimizer:
        return adamw8bit.build(groups, settings.betas, settings.eps)


class AdafactorSpec:
    replicated_state = frozenset({"step", *FACTORS})
    state_bytes = 0  # a row and a column for each matrix are next to nothing
    update_bytes = 8  # a tensor's squares, and the product of its factors

    def build(self, groups: Groups, settings: OptimizerSettings) -> torch.optim.Optimizer:
        return Adafactor(groups)

    def default_lr(self, width: int, is_lora: bool) -> float:
        return 1e-2 if is_lora else 1e-3  # relative to a tensor's own size, which already falls with the width


OPTIMIZERS: dict[str, OptimizerSpec] = {
    "adamw": AdamWSpec(),
    "adamw8bit": AdamW8bitSpec(),
    "adafactor": AdafactorSpec(),
}


def default_lr(width: int, optimizer: str, is_lora: bool, is_dpo: bool = False) -> float:
    """The peak learning rate when `--lr` is not given, to two significant digits."""
    rate = OPTIMIZERS[optimizer].default_lr(width, is_lora) * (DPO_SHARE if is_dpo else 1)
    return float(f"{rate:.2g}")


def make_optimizer(wrapper: ModelWrapper, settings: OptimizerSettings) -> torch.optim.Optimizer:
    return OPTIMIZERS[settings.optimizer].build(_parameter_groups(wrapper, settings.weight_decay), settings)


def _parameter_groups(wrapper: ModelWrapper, weight_decay: float) -> Groups:
    """Split by weight decay, and by device mesh, as a fused update takes only one."""
    members: dict[tuple[bool, Any], list[torch.nn.Parameter]] = {}
    for name, parameter in wrapper.trainable().items():
        decays = _takes_weight_decay(wrapper.model, name, parameter)
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        members.setdefault((decays, mesh), []).append(parameter)
    groups = []
    for (decays, _), parameters in members.items():
        decay = weight_decay if decays else 0.0
        groups.append({"params": parameters, "weight_decay": decay})
    return groups


def _takes_weight_decay(model: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> bool:
    """Matrices do. Biases and norms do not, even where they have several dimensions."""
    layer = model.get_submodule(name.rpartition(".")[0])
    is_norm = type(layer).__name__.endswith("Norm")
    return parameter.ndim > 1 and not name.endswith("bias") and not is_norm

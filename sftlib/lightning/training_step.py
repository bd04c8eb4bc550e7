"""One optimizer step of a `CausalLMModule`: the gradient over all examples and ranks, the update, and its row."""

import math
import time
from typing import Any

import numpy as np
import torch

from sftlib.checkpoint import own_optimizer
from sftlib.console import warn
from sftlib.data.batching.sampler import dropout_seed
from sftlib.data.batching.tree import MicroBatch
from sftlib.distributed.hardware import peak_memory
from sftlib.engine.gradients import LossScale, StepMetrics
from sftlib.engine.memory.out_of_memory import accumulate_within_memory
from sftlib.errors import InputError, SftlibError
from sftlib.evaluation.example_losses import ExampleLosses
from sftlib.lightning import updates
from sftlib.lightning.datamodule import Step

MOST_SKIPPED_IN_A_ROW = 3


def train_step(module: Any, step: Step) -> None:
    if not isinstance(step, Step):
        raise InputError(
            "the steps must come from SFTDataModule.train_dataloader; pass format= to read data your own way"
        )
    if sum(parameter.requires_grad for parameter in module.wrapper.parameters()) != len(module.gradients.parameters):
        raise InputError("requires_grad has changed during the fit; freeze weights before it, or start another fit")
    started = time.perf_counter()
    optimizer = module.trainer.optimizers[0]
    lr, scale, had_state = float(optimizer.param_groups[0]["lr"]), module.loss_scale, bool(optimizer.state)
    measured = _compute_gradients(module, step)
    _update(module, measured)
    if not had_state and updates.is_own(module):  # so that what cannot be saved is refused now, and not hours on
        own_optimizer.describe(module.wrapper, optimizer)
    _record_step(module, step, measured, lr, scale, step.seconds + time.perf_counter() - started)
    _count_skipped(module, measured, scale)


def _compute_gradients(module: Any, step: Step) -> StepMetrics:
    seed = dropout_seed(module.data.settings.seed, step.number, module.wrapper.parallel.data_rank)
    scale = module.loss_scale.scale if module.loss_scale else 1.0

    def accumulate(microbatches: list[MicroBatch]) -> None:
        torch.manual_seed(seed)  # so that no checkpoint needs a random generator's state
        module.gradients.accumulate(microbatches, step.target_tokens, scale, step.examples)

    packer = accumulate_within_memory(module.gradients, accumulate, step.plan, module.strategy.ranks)
    if packer != step.plan.packer:  # it ran out of memory, and went on in smaller micro-batches
        module.oom_micro_batch_tokens = module.oom_micro_batch_tokens or module.choices["micro_batch_tokens"]
        module.choices["micro_batch_tokens"] = packer.micro_batch_tokens
        module.packer = packer
    return module.gradients.reduce()


def _update(module: Any, measured: StepMetrics) -> None:
    """A gradient that is not finite changes no weight, but its step still counts."""
    if measured.is_finite:
        module.gradients.clip(measured.grad_norm, module.settings.grad_clip)
    else:
        module.gradients.drop()
    module.optimizers().step()  # even with no gradients, as it drives `global_step`
    updates.step_schedulers(module)
    module.gradients.drop()  # which makes room for a validation or a save
    if module.loss_scale and measured.is_finite:
        module.loss_scale = module.loss_scale.after_update()
    elif module.loss_scale:
        module.loss_scale = module.loss_scale.after_skip()


def _record_step(
    module: Any, step: Step, measured: StepMetrics, lr: float, scale: LossScale | None, seconds: float
) -> None:
    """`lr` and `scale` are those that the step ran with."""
    (peak,) = module.strategy.ranks.all_reduce_max([peak_memory(module.device)])
    module.last_losses = ExampleLosses(module.data.prepared.train, step.indices, np.array(measured.example_losses))
    row = _row(step, measured, module.last_losses, lr, seconds, peak)
    if module.settings.router_aux_loss:
        row["router_loss"] = measured.router_loss
    if scale and module.loss_scale:
        row["loss_scale"] = scale.scale
        row["skipped_steps"] = module.loss_scale.skipped_steps
    module.record(**row)


def _count_skipped(module: Any, measured: StepMetrics, scale: LossScale | None) -> None:
    if measured.is_finite:
        module.skipped_in_a_row = 0
        return
    if scale and scale.can_fall and math.isfinite(measured.loss):
        # That is how fp16 finds its scale, and no sign of divergence.
        warn(f"step {module.global_step} was skipped, as its gradient overflowed fp16; the loss scale is halved")
        return
    module.skipped_in_a_row += 1
    warn(f"step {module.global_step} was skipped, as its gradient is not finite")
    if module.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
        raise SftlibError(
            f"{module.skipped_in_a_row} steps in a row had a gradient that is not finite, so the run stopped. "
            "Any earlier checkpoints are kept; run again with a lower --lr, or with --precision fp32"
        )


def _row(
    step: Step, measured: StepMetrics, losses: ExampleLosses, lr: float, seconds: float, peak: int
) -> dict[str, Any]:
    row: dict[str, Any] = {
        "loss": measured.loss,
        "grad_norm": measured.grad_norm,
        "lr": lr,
        "examples": step.examples,
        "tokens": step.tokens,
        "computed_tokens": measured.computed_tokens,
        "target_tokens": step.target_tokens,
        "seconds": seconds,
        "peak_memory": peak,
    }
    if losses.dataset.is_mixed:
        row |= {f"examples/{name}": 0 for name in losses.dataset.source_names}
    for name, part in losses.by_source().items():
        row |= {f"examples/{name}": len(part.indices), f"loss/{name}": part.mean}
    if not measured.is_finite:
        row["skipped"] = True
    return row

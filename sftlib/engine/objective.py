"""What a step minimizes: the cross-entropy of each target token, plus a mixture of experts' load-balancing loss.

Each micro-batch gives a sum, and the whole step has one denominator. That is why the gradient does not depend on how a
step is cut, so another loss must keep to it too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sftlib.data.batching.tree import MicroBatch
from sftlib.data.example import TokenSequence
from sftlib.engine import moe_aux_loss
from sftlib.engine.loss import TargetLoss, summed_loss
from sftlib.errors import InputError
from sftlib.model.wrapper import ModelWrapper

TERMS = ("loss", "router_loss")  # as the metrics name them


def denominator(sequences: Sequence[TokenSequence]) -> int:
    """The target tokens. It follows from the data alone, so every rank knows the whole step's without asking."""
    return sum(int(sequence.loss_mask.sum()) for sequence in sequences)


@dataclass(frozen=True)
class Objective:
    router_weight: float = 0.0
    own_loss: TargetLoss | None = None  # in place of the cross-entropy

    @contextmanager
    def forward(
        self, wrapper: ModelWrapper, microbatch: MicroBatch, scale: float, by_example: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The sum to multiply by `scale` and differentiate, and the sum of each of `TERMS` to report.

        Run the backward pass inside, as activation checkpointing calls the model again there.
        """
        if not self.router_weight:
            loss = summed_loss(wrapper, microbatch, by_example, own_loss=self.own_loss, scale=scale)
            yield loss, torch.stack([loss, torch.zeros_like(loss)]).detach()
            return
        with moe_aux_loss.balancing_losses(wrapper.model) as reported:
            loss = summed_loss(wrapper, microbatch, by_example, own_loss=self.own_loss, scale=scale)
            if not isinstance(reported[0], Tensor):
                raise moe_aux_loss.no_router_loss(wrapper.model)
            # The model reports a mean over the micro-batch, which counts once for each of its targets.
            balancing = reported[0].float() * len(microbatch.target_ids)
            yield loss + self.router_weight * balancing, torch.stack([loss, balancing]).detach()


def check_own_loss(loss: TargetLoss, vocabulary: int, device: torch.device) -> None:
    """Refuse a function that would make the gradient depend on how a step is cut. It is tried on random logits."""
    if isinstance(loss, torch.nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
        raise InputError("loss has parameters, which would neither train nor be saved; freeze them")
    draws = torch.Generator().manual_seed(0)
    logits = (torch.randn(6, vocabulary, generator=draws) * torch.arange(1, 7)[:, None]).to(device).requires_grad_()
    targets = torch.randint(vocabulary, (6,), generator=draws).to(device)
    try:
        values = loss(logits.clone(), targets)
    except (TypeError, RuntimeError, AttributeError, KeyError, IndexError) as error:
        raise InputError(
            f"loss raised {type(error).__name__}: {error}. It must take logits of [targets, vocabulary] and ids of "
            "[targets], and return one value for each target"
        ) from error
    if not isinstance(values, Tensor) or values.shape != targets.shape:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f'loss must return one value for each target, not {found} for 6; use reduction="none"')
    if not values.requires_grad:
        raise InputError("loss returns values with no gradient; compute them from the logits, with torch")
    apart = torch.cat([loss(logits[rows].clone(), targets[rows]) for rows in (slice(2), slice(2, 6))])
    if not torch.allclose(values, apart, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise InputError(
            "a target's loss depends on the other targets beside it or on chance, so the gradient would change with "
            "the packing; compute each from its own logits alone, and leave the mean to sftlib"
        )

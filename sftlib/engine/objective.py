"""What a step minimizes: a weighted sum of named terms, over one denominator for the whole step.

Each pass gives a sum, and the denominator follows from the data alone. That is why the gradient does not depend on how
a step is cut into passes or shared out over ranks, so a new term must keep to it too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from sftlib.data.batching.tree import MicroBatch
from sftlib.data.example import TokenSequence
from sftlib.engine.loss import ROUTER_FLAG, Targets, cross_entropy, summed_loss
from sftlib.errors import InputError
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.run import ModuleSettings


def term_weights(settings: ModuleSettings) -> dict[str, float]:
    """The weight of each term that is in use. A step's row of metrics has the terms under these names."""
    weights = {"loss": 1.0, "router_loss": settings.router_aux_loss}
    only_logged = {"teacher_kl": 0.0} if settings.teacher else {}  # it is a part of `loss`
    return {name: weight for name, weight in weights.items() if weight} | only_logged


class Objective:
    """Supervised fine-tuning: each target's cross-entropy or the user's `loss`, and the routers' balancing loss."""

    sums: Tensor  # [terms], of this rank's passes in the step
    by_example: Tensor  # [examples], the same for the term `loss`

    def __init__(self, wrapper: ModelWrapper, settings: ModuleSettings) -> None:
        self.wrapper = wrapper
        self.weights = term_weights(settings)
        self.user_loss = settings.loss

    def denominator(self, sequences: Sequence[TokenSequence]) -> int:
        """The target tokens of a whole step, which every rank knows without asking."""
        return sum(int(sequence.loss_mask.sum()) for sequence in sequences)

    @contextmanager
    def stepping(self, microbatches: list[MicroBatch], examples: Sequence[int]) -> Iterator[None]:
        """The context of a step's passes. `examples` are its indices in the data set, of which a trial has none."""
        self.sums = torch.zeros(len(self.weights), dtype=torch.float64, device=self.wrapper.parallel.device)
        self.by_example = self.sums.new_zeros(len(examples))
        yield

    def target_terms(self, logits: Tensor, targets: Targets) -> dict[str, Tensor]:
        """The terms that have a value for each target. `logits` are [targets, vocabulary], a chunk at a time."""
        wrapper, count = self.wrapper, len(targets.ids)
        if self.user_loss and count:
            loss = self.user_loss(logits.float(), targets.ids)
        elif wrapper.compiled_loss and wrapper.plan.is_compiled and count > 1:  # 0 and 1 would be compiled apart
            loss = wrapper.compiled_loss(logits, targets.ids)
        else:
            loss = cross_entropy(logits, targets.ids)
        return {"loss": loss}

    def pass_loss(self, wrapper: ModelWrapper, microbatch: MicroBatch, scale: float, **inputs: Any) -> Tensor:
        """The weighted sum of all terms over one pass, to multiply by `scale` and differentiate."""
        if "router_loss" not in self.weights:
            return summed_loss(wrapper, microbatch, self._target_loss, scale, **inputs)
        with _balancing_losses(wrapper.model) as reported:
            loss = summed_loss(wrapper, microbatch, self._target_loss, scale, **inputs)
        if not isinstance(reported[0], Tensor):
            raise _no_router_loss(wrapper.model)
        # The model reports a mean over the micro-batch, which counts once for each of its targets.
        return loss + self._weighted({"router_loss": reported[0].float() * len(microbatch.target_ids)})

    def _target_loss(self, logits: Tensor, targets: Targets) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            terms = self.target_terms(logits, targets)
        if len(self.by_example):
            self.by_example.index_add_(0, targets.examples, terms["loss"].detach().double())
        return self._weighted(terms)

    def _weighted(self, terms: dict[str, Tensor]) -> Tensor:
        """Their weighted sum. Each is also added to its entry of `sums`, on the device, so nothing waits for it."""
        weighted = []
        for number, (name, weight) in enumerate(self.weights.items()):
            if name in terms:
                self.sums[number] += terms[name].detach().sum()
            if name in terms and weight:
                weighted.append(weight * terms[name])
        return sum(weighted[1:], weighted[0])


def check_user_loss(loss: Callable[[Tensor, Tensor], Tensor], vocabulary: int, device: torch.device) -> None:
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


@contextmanager
def _balancing_losses(model: Any) -> Iterator[list[Any]]:
    """Ask a mixture of experts for its own load-balancing loss, and collect what each call of it reports."""
    losses: list[Any] = []
    withheld: dict[str, Any] = {}

    def ask(_model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # The loss takes any mask for one of padding, so any other goes round it, straight to the body.
        withheld.clear()
        mask = kwargs.get("attention_mask")
        is_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
        if not is_padding_mask:
            withheld["attention_mask"] = kwargs.pop("attention_mask", None)
        return args, kwargs | {ROUTER_FLAG: True}

    def hand_over(_body: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | withheld

    def collect(_model: Any, _args: Any, output: Any) -> None:
        losses.append(output.get("aux_loss"))

    body = model.base_model
    if body is model:
        body = model.get_decoder()
    if body is model or body is None:
        raise _no_router_loss(model)
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(ask, with_kwargs=True))
        hooks.enter_context(body.register_forward_pre_hook(hand_over, with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(collect))
        yield losses


def _no_router_loss(model: Any) -> InputError:
    return InputError(f"{type(model).__name__} has no load-balancing loss for its routers; leave out --router-aux-loss")

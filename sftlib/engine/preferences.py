"""Direct preference optimization, in its sigmoid form (Rafailov et al., 2023).

    lead    = log p(chosen) - log p(rejected)
    margin  = beta * (lead - the reference's lead)
    loss    = -log sigmoid(margin), as a mean over pairs

That is no sum over targets, but its gradient is: each target's cross-entropy counts with a weight that follows from its
pair's margin. So a pair's two sums must be known before its first backward pass.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sftlib.console import counting_rows
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.example import TokenSequence
from sftlib.distributed.ranks import Ranks
from sftlib.engine.example_losses import added_to, cross_entropies
from sftlib.engine.forking import run_passes
from sftlib.engine.loss import Targets, on_device, summed_loss, without_dropout
from sftlib.engine.objective import Objective
from sftlib.errors import InputError
from sftlib.model.patches import replaced
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.run import ModuleSettings

Indices = NDArray[np.int64]
Pairs = tuple[TokenizedDataset, Indices]

PAIRS_TRIED = 8  # to tell whether a model is still the reference
ROUNDING = 0.02  # of a lead, for each square root of a target, that another precision or layout may make


@dataclass
class Reference:
    """What is kept of the model as the run began: its lead on each pair, by the pair's digest."""

    beta: float
    leads: dict[int, float] = field(default_factory=dict)

    def missing(self, dataset: TokenizedDataset, indices: Indices) -> Indices:
        return indices[[digest not in self.leads for digest in dataset.digests[indices].tolist()]]

    def add(
        self, wrapper: ModelWrapper, plan: ExecutionPlan, ranks: Ranks, dataset: TokenizedDataset, indices: Indices
    ) -> None:
        """Take the model as it is now for those of these pairs that have no lead yet."""
        if len(new := self.missing(dataset, indices)):
            leads = cross_entropies(wrapper, plan, ranks, dataset, new)
            self.leads.update(zip(dataset.digests[new].tolist(), leads.tolist(), strict=True))

    def of(self, dataset: TokenizedDataset, indices: Iterable[int]) -> NDArray[np.float64]:
        return np.array([self.leads[int(dataset.digests[index])] for index in indices])

    def as_stored(self) -> dict[str, Tensor]:
        digests, leads = np.array([*self.leads], np.uint64), np.array([*self.leads.values()])
        return {"digests": torch.from_numpy(digests.view(np.int64)), "leads": torch.from_numpy(leads)}

    def restore(self, stored: dict[str, Tensor]) -> None:
        digests = stored["digests"].numpy().view(np.uint64).tolist()
        self.leads = dict(zip(digests, stored["leads"].tolist(), strict=True))


def require_plain_loss(settings: ModuleSettings) -> None:
    """Refuse the settings that change a target's loss, or make it a matter of chance."""
    given = {"--teacher": settings.teacher, "--router-aux-loss": settings.router_aux_loss, "loss=": settings.loss}
    for flag, value in (given | {"--lora-dropout": settings.lora_dropout}).items():
        if value:
            raise InputError(f"{flag} does not apply to preference pairs; drop it, or give --response-column chosen")


class Preferences(Objective):
    """`by_example` has each pair's margin. A trial, which has no pairs, is of the cross-entropy."""

    def __init__(
        self,
        wrapper: ModelWrapper,
        settings: ModuleSettings,
        dataset: TokenizedDataset,
        reference: Reference,
        ranks: Ranks,
    ) -> None:
        super().__init__(wrapper, settings)
        self.dataset, self.reference, self.ranks = dataset, reference, ranks

    def complete_reference(self, plan: ExecutionPlan, unscored: list[Pairs]) -> None:
        """Add the leads of these pairs. Every rank must call this."""
        if self.reference.leads and unscored:
            self._require_first_model(plan)
        with counting_rows("Scoring the pairs before training", sum(len(indices) for _, indices in unscored)) as count:
            for dataset, indices in unscored:
                self.reference.add(self.wrapper, plan, self.ranks, dataset, indices)
                count(len(indices))

    def _require_first_model(self, plan: ExecutionPlan) -> None:
        """A run that has grown needs its first model again, and one that is in memory may have been trained since."""
        dataset, everything = self.dataset, np.arange(len(self.dataset))
        known = np.setdiff1d(everything, self.reference.missing(dataset, everything))[:PAIRS_TRIED]
        drift = cross_entropies(self.wrapper, plan, self.ranks, dataset, known) - self.reference.of(dataset, known)
        if not len(known) or (abs(drift) > ROUNDING * np.sqrt(dataset.targets[known])).any():
            raise InputError(
                "these pairs are new to the run, and are scored against the model that it began from, which this one "
                "no longer is; give that model to a new CausalLMModule, and the checkpoint as ckpt_path"
            )

    def denominator(self, sequences: Sequence[TokenSequence]) -> int:
        return len(sequences) // 2

    @contextmanager
    def stepping(self, microbatches: list[MicroBatch], examples: Sequence[int]) -> Iterator[None]:
        """Dropout is off, or a pair would differ from its reference by chance."""
        with super().stepping(microbatches, examples), without_dropout(self.wrapper):
            self._reference_leads = on_device(self.wrapper, self.reference.of(self.dataset, examples))
            self._entropies = self.sums.new_zeros(2 * len(examples))  # by reply
            self._is_read = np.zeros(2 * len(examples), np.bool_)  # whether that sum was taken ahead
            if examples:
                self._read_parted_pairs(microbatches)
            yield
        if examples:
            replies = np.concatenate([_replies_in(microbatch) for microbatch in microbatches])
            is_own = on_device(self.wrapper, np.isin(np.arange(len(examples)), replies // 2))
            self.by_example = torch.where(is_own, self._margins(), 0)
            self.sums[0] = torch.where(is_own, functional.softplus(-self.by_example), 0).sum()

    def _read_parted_pairs(self, microbatches: list[MicroBatch]) -> None:
        """Take the sums ahead, without gradients, in the micro-batches that are forks or hold half of a pair."""
        replies = [_replies_in(microbatch) for microbatch in microbatches]
        is_due = [
            bool(microbatch.branches) or not np.isin(own ^ 1, own).all()
            for microbatch, own in zip(microbatches, replies, strict=True)
        ]
        if self.wrapper.parallel.sharded:  # FSDP gathers in every pass
            is_due = list(map(bool, self.ranks.all_reduce_max(is_due)))
        loss_of = partial(summed_loss, target_loss=partial(added_to, self._entropies))
        with torch.no_grad(), replaced(self.wrapper, "plan", replace(self.wrapper.plan, is_compiled=False)):
            for microbatch, own, is_parted in zip(microbatches, replies, is_due, strict=True):
                if is_parted:
                    run_passes(self.wrapper, microbatch, loss_of=loss_of)
                    self._is_read[own] = True

    def pass_loss(self, wrapper: ModelWrapper, microbatch: MicroBatch, scale: float, **inputs: Any) -> Tensor:
        if not len(self.by_example):
            return super().pass_loss(wrapper, microbatch, scale, **inputs)
        preview = None if self._is_read[microbatch.target_examples].all() else partial(added_to, self._entropies)
        return summed_loss(wrapper, microbatch, self._weighted_entropy, scale, preview=preview, **inputs)

    def _weighted_entropy(self, logits: Tensor, targets: Targets) -> Tensor:
        """It has the gradient of the pair's loss, and not its value."""
        with torch.autocast(logits.device.type, enabled=False):
            entropies = self.target_terms(logits, targets)["loss"]
        pull = self.reference.beta * torch.sigmoid(-self._margins())
        by_reply = torch.stack([pull, -pull], dim=1).flatten().float()
        return by_reply[targets.examples] * entropies

    def _margins(self) -> Tensor:
        leads = self._entropies[1::2] - self._entropies[::2]
        return self.reference.beta * (leads - self._reference_leads)


def _replies_in(microbatch: MicroBatch) -> Indices:
    return np.unique(np.concatenate([one_pass.target_examples for one_pass in microbatch.passes]))

"""The loss of each example: read off forward passes, and summed up by source and by the worst rows."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sftlib.console import shortened
from sftlib.data.batching.packing import RankPlan
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.example import TokenSequence
from sftlib.distributed.ranks import Ranks
from sftlib.engine.forking import run_passes
from sftlib.engine.loss import TargetLoss, Targets, cross_entropy, summed_loss
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper

QUOTED = 200  # characters of a prompt or a reply
EXAMPLES_PER_RANK = 256  # packed at a time


@dataclass(frozen=True)
class ExampleLosses:
    dataset: TokenizedDataset
    indices: NDArray[np.int64]  # of the examples, in the data set
    sums: NDArray[np.float64]  # over each one's targets, or a preference pair's one loss
    margins: NDArray[np.float64] | None = None  # of each pair's rewards

    @classmethod
    def of(cls, dataset: TokenizedDataset, indices: NDArray[np.int64], values: NDArray[np.float64]) -> Self:
        """`values` are summed losses or, for preference pairs, margins."""
        if dataset.has_preferences:
            return cls(dataset, indices, np.logaddexp(0, -values), values)
        return cls(dataset, indices, values)

    @property
    def targets(self) -> NDArray[np.int64]:
        """What each counts for in the mean."""
        if self.margins is not None:
            return np.ones_like(self.indices)
        return self.dataset.targets[self.indices].astype(np.int64)

    def pair_scores(self) -> dict[str, NDArray[np.float64]]:
        """Each pair's own. A tie, as before the first step, is half right."""
        if self.margins is None:
            return {}
        return {"preference_accuracy": 50 + 50 * np.sign(self.margins), "reward_margin": self.margins}

    def scores(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.pair_scores().items()}

    def _part(self, is_kept: NDArray[np.bool_]) -> "ExampleLosses":
        margins = None if self.margins is None else self.margins[is_kept]
        return ExampleLosses(self.dataset, self.indices[is_kept], self.sums[is_kept], margins)

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.targets.sum())

    def by_source(self) -> dict[str, "ExampleLosses"]:
        """With several sources, the part of each that has examples here."""
        if not self.dataset.is_mixed:
            return {}
        sources = self.dataset.sources[self.indices]
        return {self.dataset.source_names[number]: self._part(sources == number) for number in np.unique(sources)}

    def without(self, places: Collection[str]) -> "ExampleLosses | None":
        """The losses of all examples but those at these places, if any is left."""
        is_kept = np.array([self.dataset.place(index) not in places for index in self.indices.tolist()])
        return self._part(is_kept) if is_kept.any() else None

    def worst_first(self) -> list[dict[str, Any]]:
        """Every example, by its loss for each target."""
        return self._rows(_descending(self.sums / self.targets))

    def most_to_blame(self, count: int) -> list[dict[str, Any]]:
        """Those that raise the mean most. A long bad reply comes before one wrong word with a higher loss."""
        excess = self.sums - self.mean * self.targets if math.isfinite(self.mean) else self.sums
        order = _descending(excess)[:count]
        rows = self._rows(order)
        for row, index in zip(rows, self.indices[order].tolist(), strict=True):
            given, learnt = (" ".join(text.split()) for text in self.dataset.texts(index))
            row["prompt"] = given if len(given) <= QUOTED else f"...{given[3 - QUOTED :]}"  # its end asks the question
            row["reply"] = shortened(learnt, QUOTED)
        return rows

    def _rows(self, order: NDArray[np.int64]) -> list[dict[str, Any]]:
        rows = []
        for index, mean in zip(self.indices[order].tolist(), (self.sums / self.targets)[order].tolist(), strict=True):
            targets = int(self.dataset.targets[index])
            loss = mean if math.isfinite(mean) else None  # JSON has no NaN
            source, place = self.dataset.source_name(index), self.dataset.place(index)
            rows.append({"source": source, "place": place, "loss": loss, "targets": targets})
        return rows


def _descending(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """A value that is no number is the worst of all."""
    return np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")


def read(wrapper: ModelWrapper, ranks: Ranks, sequences: Sequence[TokenSequence], at_targets: TargetLoss) -> None:
    """Run this rank's share of the sequences, and hand `at_targets` their logits. Call it while `evaluating`."""
    share = RankPlan.of(wrapper.plan.packer, sequences, wrapper.parallel)
    for microbatch in share.synchronized(wrapper.parallel, ranks).microbatches:
        run_passes(wrapper, microbatch, loss_of=partial(summed_loss, target_loss=at_targets))


def cross_entropies(
    wrapper: ModelWrapper, plan: ExecutionPlan, ranks: Ranks, dataset: TokenizedDataset, indices: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Each example's sum over its targets. For a preference pair it is the rejected reply's, less the chosen one's."""
    chunk, sides = EXAMPLES_PER_RANK * ranks.size, 1 + dataset.has_preferences
    with wrapper.evaluating(plan):  # which leaves inference mode, whose tensors could not be added to
        sums = torch.zeros(sides * len(indices), dtype=torch.float64, device=wrapper.parallel.device)
        for start in range(0, len(indices), chunk):
            sequences = dataset.numbered_sequences(indices[start : start + chunk])
            read(wrapper, ranks, sequences, partial(added_to, sums[sides * start :]))
    found = wrapper.parallel.add_up(sums).cpu().numpy()
    return found[1::2] - found[::2] if dataset.has_preferences else found


def added_to(by_example: Tensor, logits: Tensor, targets: Targets) -> Tensor:
    """Each target's cross-entropy, which is also added to its example's sum."""
    losses = cross_entropy(logits, targets.ids)
    by_example.index_add_(0, targets.examples, losses.double())
    return losses

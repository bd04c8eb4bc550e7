"""The loss of each example, of a step or of a validation: what each source's loss and the worst rows are taken from."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sftlib.console import shortened
from sftlib.data.corpus.dataset import TokenizedDataset

QUOTED = 200  # characters of a prompt or a reply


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

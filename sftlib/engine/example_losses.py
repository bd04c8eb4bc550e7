"""The loss of each example, of a step or of a validation: what each source's loss and the worst rows are taken from."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sftlib.console import shortened
from sftlib.data.corpus.dataset import TokenizedDataset

QUOTED = 200  # characters of a prompt or a reply


@dataclass(frozen=True)
class ExampleLosses:
    dataset: TokenizedDataset
    indices: NDArray[np.int64]  # of the examples, in the data set
    sums: NDArray[np.float64]  # over each one's targets

    @property
    def targets(self) -> NDArray[np.int64]:
        return self.dataset.targets[self.indices].astype(np.int64)

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.targets.sum())

    def by_source(self) -> dict[str, "ExampleLosses"]:
        """With several sources, the part of each that has examples here."""
        if not self.dataset.is_mixed:
            return {}
        sources = self.dataset.sources[self.indices]
        parts = {}
        for number in np.unique(sources):
            own = sources == number
            parts[self.dataset.source_names[number]] = ExampleLosses(self.dataset, self.indices[own], self.sums[own])
        return parts

    def without(self, places: Collection[str]) -> "ExampleLosses | None":
        """The losses of all examples but those at these places, if any is left."""
        is_kept = np.array([self.dataset.place(index) not in places for index in self.indices.tolist()])
        return ExampleLosses(self.dataset, self.indices[is_kept], self.sums[is_kept]) if is_kept.any() else None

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
        for index, total in zip(self.indices[order].tolist(), self.sums[order].tolist(), strict=True):
            targets = int(self.dataset.targets[index])
            loss = total / targets if math.isfinite(total) else None  # JSON has no NaN
            source, place = self.dataset.source_name(index), self.dataset.place(index)
            rows.append({"source": source, "place": place, "loss": loss, "targets": targets})
        return rows


def _descending(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """A value that is no number is the worst of all."""
    return np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")

"""The steps of a weighted mix: each source is an endless stream of shuffled passes, and a step takes from each in turn.

weights 3, 1    a a a b | a a a b | ...      with 4 examples a step
weights 1, 2    a b b b | a a b b | a b b b  the counts so far stay within about one example of the weights
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from sftlib.data.batching.sampler import BatchSampler
from sftlib.hashing import hashed
from sftlib.settings.data import StepSettings


def shares(weights: Sequence[float]) -> list[Fraction]:
    """Exact, so that 3,1 and 0.75,0.25 are one mix, and no rounding can differ between machines."""
    fractions = [Fraction(str(weight)) for weight in weights]
    return [fraction / sum(fractions) for fraction in fractions]


class Mix:
    """Like a `BatchSampler`, it finds any step from its number alone."""

    def __init__(
        self, groups: NDArray[np.int64], sources: NDArray[np.int64], weights: Sequence[float], settings: StepSettings
    ) -> None:
        self.shares = shares(weights)
        self._batch = settings.global_batch_size
        self._members = [np.flatnonzero(sources == number) for number in range(len(weights))]
        seeds = hashed(np.arange(len(weights)), settings.seed).tolist()  # or sources of one size would shuffle alike
        self._streams = [
            BatchSampler(groups[members], self._batch, settings.shuffle, seed, settings.group_size)
            for members, seed in zip(self._members, seeds, strict=True)
        ]

    def counts(self, steps: int) -> list[int]:
        """How many examples each source gives to the first `steps` steps.

        A source's example number k is due at the time (k + 1/2) / share, and examples are taken as they fall due.
        """
        total = steps * self._batch
        earlier = max(0, total - len(self.shares))  # a time by which fewer than `total` are due
        counts = [math.floor(earlier * share + Fraction(1, 2)) for share in self.shares]
        weighted = [number for number, share in enumerate(self.shares) if share]
        for _ in range(total - sum(counts)):
            counts[min(weighted, key=lambda number: (counts[number] + Fraction(1, 2)) / self.shares[number])] += 1
        return counts

    def examples(self, step: int) -> NDArray[np.int64]:
        taken = []
        bounds = zip(self.counts(step), self.counts(step + 1), strict=True)
        for members, stream, (start, end) in zip(self._members, self._streams, bounds, strict=True):
            while start < end:  # a source that runs out starts its next pass
                passes, place = divmod(start, len(members))
                taken.append(members[stream.order(passes)[place : place + end - start]])
                start += len(taken[-1])
        return np.concatenate(taken)

    def steps_to_see_all(self) -> int:
        sizes = zip(map(len, self._members), self.shares, strict=True)
        return math.ceil(max((size + 1) / share for size, share in sizes if share) / self._batch)

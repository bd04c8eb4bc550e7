"""Which examples make up each step: a pure function of the groups, the settings and the step number."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sftlib.hashing import hashed
from sftlib.settings.data import Shuffle, StepSettings

VERSION = 1  # raised whenever the same settings would give other steps; checkpoints record it


def dropout_seed(seed: int, step: int, rank: int) -> int:
    """A seed for each step and rank, so that a resumed run draws what an unbroken one would."""
    return int(hashed(np.array([rank]), 0, step, seed)[0])


def shuffled_runs(groups: NDArray[np.int64], keys: NDArray[np.uint64], longest: int) -> NDArray[np.int64]:
    """Cut each group into even runs of at most `longest`, so that one long paper cannot fill a step, and shuffle.

    groups  0 0 0 0 1 1 2      with longest = 3
    runs    [2 0] [3 1] [5 4] [6]
    result  5 4  3 1  6  2 0
    """
    order = np.lexsort((keys, groups))
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    # For each example in `order`: its place in its group, that group's size, and which of the group's runs it is in.
    place = np.arange(len(order)) - np.repeat(starts, sizes)
    size = np.repeat(sizes, sizes)
    runs = -(-size // longest)  # rounded up
    run_in_group = place * runs // size
    opens_run = (place == 0) | (run_in_group != np.roll(run_in_group, 1))
    run_keys = hashed(keys[order][opens_run], 0)  # hashed again, as a run's first key is its group's lowest
    run_number = np.cumsum(opens_run) - 1
    return order[np.argsort(run_keys[run_number], kind="stable")]


@dataclass(frozen=True)
class BatchSampler:
    """Steps count from 0. A step never depends on the run's length, so a longer run extends a shorter one."""

    groups: NDArray[np.int64]  # [examples]; those with one number, such as the questions on a passage, stay together
    global_batch_size: int
    shuffle: Shuffle
    seed: int
    group_size: int = StepSettings.group_size
    _orders: dict[int, NDArray[np.int64]] = field(default_factory=dict, init=False, repr=False)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.groups) // self.global_batch_size)  # rounded up: an epoch's last step may be short

    def steps_in(self, epochs: float) -> int:
        steps = round(epochs * self.steps_per_epoch, 6)  # 0.07 * 100 is 7.000000000000001, which must not make 8
        return max(1, math.ceil(steps))

    def examples(self, step: int) -> NDArray[np.int64]:
        """The indices of the step's examples."""
        epoch, index = divmod(step, self.steps_per_epoch)
        return self.order(epoch)[index * self.global_batch_size : (index + 1) * self.global_batch_size]

    def order(self, epoch: int) -> NDArray[np.int64]:
        """Only the order of the epoch last asked for is kept."""
        order = self._orders.get(epoch)  # held here, as another thread may drop it from the cache
        if order is None:
            order = self._order(epoch)
            self._orders.clear()
            self._orders[epoch] = order
        return order

    def _order(self, epoch: int) -> NDArray[np.int64]:
        examples = np.arange(len(self.groups))
        if self.shuffle == "none":
            return examples
        longest = self.group_size if self.shuffle == "groups" else 1
        return shuffled_runs(self.groups, hashed(examples, 0, epoch, self.seed), longest)

"""Which examples make up each step: a pure function of the data set, the settings and the step's number.

Steps count from 0. A step depends on no earlier call, so any thread may ask for any step. Nor does it depend on the
run's length, so a longer run extends a shorter one.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted
from sftlib.data.batching.packing import Packer
from sftlib.data.batching.tree import Integers, MicroBatch
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.example import TokenSequence
from sftlib.hashing import hashed
from sftlib.settings.data import Shuffle, StepSettings

STEPS_END = 16  # the last examples of a step, for which runs are chosen to fit
LOOK_AHEAD = 16  # runs that they are chosen from
EXAMPLES_PACKED = 4096  # to find the heaviest micro-batches, in steps from all over the first epoch


class StepSource:
    """The steps of a run: a data set, in the order that its sampler or its mix gives."""

    def __init__(self, dataset: TokenizedDataset, settings: StepSettings) -> None:
        self.dataset = dataset
        self.settings = settings
        groups = dataset.groups
        if dataset.weights:  # then it only counts the epochs, which a source of weight 0 must not lengthen
            groups = groups[np.array(dataset.weights)[dataset.sources] > 0]
        self.sampler = BatchSampler(
            groups,
            settings.global_batch_size,
            settings.shuffle,
            settings.seed,
            settings.group_size,
            fits_runs=not (dataset.pool.has_old_rules or dataset.weights),
        )
        self.mix = Mix(dataset.groups, dataset.sources, dataset.weights, settings) if dataset.weights else None

    @property
    def steps(self) -> int:
        """The number of steps in the whole run."""
        return self.settings.max_steps or self.steps_in(self.settings.epochs)

    def steps_in(self, epochs: float) -> int:
        return self.sampler.steps_in(epochs)

    @property
    def steps_to_see_all(self) -> int:
        """After these the run has met every example that it will."""
        return min(self.steps, self.mix.steps_to_see_all() if self.mix else self.steps_in(1))

    def indices(self, step: int) -> Integers:
        """Where the step's examples are in the data set."""
        return (self.mix or self.sampler).examples(step)

    def sequences(self, step: int) -> list[TokenSequence]:
        """The step's sequences. An example has one, unless it is a chat whose template rewrites earlier turns."""
        return self.dataset.numbered_sequences(self.indices(step))

    def mix_lines(self, steps: int) -> list[str]:
        """With several sources, what a run of `steps` takes from each. Targets are counted at the source's mean."""
        dataset = self.dataset
        if not dataset.is_mixed:
            return []
        sizes = np.bincount(dataset.sources, minlength=len(dataset.source_names))
        counts = np.array(self.mix.counts(steps)) if self.mix else self._unweighted_counts(steps, sizes)
        passes = counts / np.maximum(sizes, 1)
        targets = passes * np.bincount(dataset.sources, dataset.targets, len(sizes))
        lines = [f"Mix, over {counted(steps, 'step')}:"]
        for number, name in enumerate(dataset.source_names):
            times = f"{passes[number]:.3g} times"
            lines.append(
                f"  {name}: {counts[number] / counts.sum():.1%} of the examples, about "
                f"{targets[number] / targets.sum():.1%} of the targets, seen {'once' if times == '1 times' else times}"
            )
        return lines

    def _unweighted_counts(self, steps: int, sizes: Integers) -> Integers:
        epochs, rest = divmod(steps, self.sampler.steps_per_epoch)
        started = self.sampler.order(epochs)[: rest * self.sampler.global_batch_size]
        return epochs * sizes + np.bincount(self.dataset.sources[started], minlength=len(sizes))

    def heaviest_microbatches(self, packer: Packer, ranks: int) -> list[MicroBatch]:
        """The one with most tokens and the one with most targets, of any rank, in the whole run."""
        steps = self.steps_to_see_all
        with_longest = max(range(steps), key=lambda step: self.dataset.lengths[self.indices(step)].max())
        spread = np.linspace(0, steps - 1, max(1, EXAMPLES_PACKED // self.settings.global_batch_size)).astype(int)
        microbatches = []
        for step in sorted({with_longest, *spread.tolist()}):
            for share in packer.split_across_ranks(self.sequences(step), ranks):
                microbatches += packer.make_microbatches(share)
        most_tokens = max(microbatches, key=lambda microbatch: (microbatch.size, microbatch.targets))
        most_targets = max(microbatches, key=lambda microbatch: (microbatch.targets, microbatch.size))
        if most_tokens is most_targets:
            return [most_tokens]
        return [most_tokens, most_targets]


@dataclass(frozen=True)
class BatchSampler:
    """Each epoch is one pass over the examples, in an order of its own."""

    groups: Integers  # [examples]; those with one number, such as the questions on a passage, stay together
    global_batch_size: int
    shuffle: Shuffle
    seed: int
    group_size: int = StepSettings.group_size
    fits_runs: bool = False  # whether a step ends between two runs where it can
    _orders: dict[int, Integers] = field(default_factory=dict, init=False, repr=False)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.groups) // self.global_batch_size)  # rounded up: an epoch's last step may be short

    def steps_in(self, epochs: float) -> int:
        steps = round(epochs * self.steps_per_epoch, 6)  # 0.07 * 100 is 7.000000000000001, which must not make 8
        return max(1, math.ceil(steps))

    def examples(self, step: int) -> Integers:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self.order(epoch)[index * self.global_batch_size : (index + 1) * self.global_batch_size]

    def order(self, epoch: int) -> Integers:
        """All the examples, as the epoch takes them. Only the order last asked for is kept."""
        order = self._orders.get(epoch)  # held here, as another thread may drop it from the cache
        if order is None:
            order = np.arange(len(self.groups))
            if self.shuffle != "none":
                longest = self.group_size if self.shuffle == "groups" else 1
                order, runs = shuffled_runs(self.groups, hashed(order, 0, epoch, self.seed), longest)
                if self.fits_runs and runs[-1] + 1 < len(order):
                    places = np.argsort(fitted_runs(np.bincount(runs).tolist(), self.global_batch_size))
                    order = order[np.argsort(places[runs], kind="stable")]
            self._orders.clear()
            self._orders[epoch] = order
        return order


def shuffled_runs(groups: Integers, keys: NDArray[np.uint64], longest: int) -> tuple[Integers, Integers]:
    """Cut each group into even runs of at most `longest`, so that one long paper cannot fill a step, and shuffle.

    groups  0 0 0 0 1 1 2      with longest = 3
    runs    [2 0] [3 1] [5 4] [6]
    result  5 4  3 1  6  2 0, and the number of each one's run: 0 0  1 1  2  3 3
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
    shuffled = np.argsort(run_keys[run_number], kind="stable")
    return order[shuffled], np.cumsum(opens_run[shuffled]) - 1


def fitted_runs(sizes: list[int], batch: int) -> list[int]:
    """The runs, with a few taken early so that steps end between two. A run that is cut has its text computed twice.

    Runs of the sizes 5 4 3 4, in steps of 8, go in the order 0 2 1 3.
    """
    waiting, order, room = deque(range(len(sizes))), [], batch
    while waiting:
        taken = None
        if room <= STEPS_END and room < batch:  # a step opens with the next run in any case, so that none waits long
            taken = _adding_up_to(room, itertools.islice(waiting, LOOK_AHEAD), sizes)
        for run in taken or [waiting[0]]:
            waiting.remove(run)
            order.append(run)
            room = (room - sizes[run]) % batch or batch
    return order


def _adding_up_to(total: int, runs: Iterable[int], sizes: list[int]) -> list[int] | None:
    """The earliest of the runs whose sizes make that total, if any do."""
    by_total: dict[int, list[int]] = {0: []}
    for run in runs:
        by_total = {own + sizes[run]: [*taken, run] for own, taken in by_total.items() if own < total} | by_total
        if total in by_total:
            return by_total[total]
    return None


class Mix:
    """A weighted mix: each source is an endless stream of shuffled passes, and a step takes from each in turn.

    weights 3, 1    a a a b | a a a b | ...      with 4 examples a step
    weights 1, 2    a b b b | a a b b | a b b b  the counts so far stay within about one example of the weights
    """

    def __init__(self, groups: Integers, sources: Integers, weights: Sequence[float], settings: StepSettings) -> None:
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

    def examples(self, step: int) -> Integers:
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


def shares(weights: Sequence[float]) -> list[Fraction]:
    """Each source's exact share, so that 3,1 and 0.75,0.25 are one mix on any machine."""
    fractions = [Fraction(str(weight)) for weight in weights]
    return [fraction / sum(fractions) for fraction in fractions]


def dropout_seed(seed: int, step: int, rank: int) -> int:
    """A seed for each step and rank, so that a resumed run draws what an unbroken one would."""
    return int(hashed(np.array([rank]), 0, step, seed)[0])

"""The examples of each step of a run: a data set, in the order that its sampler gives."""

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted
from sftlib.data.batching.mix import Mix
from sftlib.data.batching.packing import Packer
from sftlib.data.batching.sampler import BatchSampler
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.example import TokenSequence
from sftlib.settings.data import StepSettings

EXAMPLES_PACKED = 4096  # to find the heaviest micro-batches, in steps from all over the first epoch


class StepSource:
    """Steps count from 0. A step depends on no earlier call, so any thread may ask for any step."""

    def __init__(self, dataset: TokenizedDataset, settings: StepSettings) -> None:
        self.dataset = dataset
        self.settings = settings
        groups = dataset.groups
        if dataset.weights:  # then it only counts the epochs, which a source of weight 0 must not lengthen
            groups = groups[np.array(dataset.weights)[dataset.sources] > 0]
        self.sampler = BatchSampler(
            groups, settings.global_batch_size, settings.shuffle, settings.seed, settings.group_size
        )
        self.mix = Mix(dataset.groups, dataset.sources, dataset.weights, settings) if dataset.weights else None

    @property
    def steps(self) -> int:
        """Of the whole run."""
        return self.settings.max_steps or self.steps_in(self.settings.epochs)

    def steps_in(self, epochs: float) -> int:
        return self.sampler.steps_in(epochs)

    def indices(self, step: int) -> NDArray[np.int64]:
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

    def _unweighted_counts(self, steps: int, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        epochs, rest = divmod(steps, self.sampler.steps_per_epoch)
        started = self.sampler.order(epochs)[: rest * self.sampler.global_batch_size]
        return epochs * sizes + np.bincount(self.dataset.sources[started], minlength=len(sizes))

    def heaviest_microbatches(self, steps: int, packer: Packer, ranks: int) -> list[MicroBatch]:
        """The one with most tokens and the one with most targets, of any rank, in a run of `steps`."""
        microbatches = []
        to_see_all = self.mix.steps_to_see_all() if self.mix else self.steps_in(1)
        for step in self._sample_of_steps(min(steps, to_see_all)):
            for share in packer.split_across_ranks(self.sequences(step), ranks):
                microbatches += packer.make_microbatches(share)
        most_tokens = max(microbatches, key=lambda microbatch: (microbatch.size, microbatch.targets))
        most_targets = max(microbatches, key=lambda microbatch: (microbatch.targets, microbatch.size))
        if most_tokens is most_targets:
            return [most_tokens]
        return [most_tokens, most_targets]

    def _sample_of_steps(self, steps: int) -> list[int]:
        """Some of the first `steps` steps: evenly spread, and always with the step of the longest example."""
        with_longest = max(range(steps), key=lambda step: self.dataset.lengths[self.indices(step)].max())
        count = max(1, EXAMPLES_PACKED // self.sampler.global_batch_size)
        spread = np.linspace(0, steps - 1, count).astype(int)
        return sorted({with_longest, *spread.tolist()})

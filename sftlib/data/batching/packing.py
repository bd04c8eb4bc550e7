"""Split a step's sequences across ranks, then each rank's share into micro-batches.

Both work on two arrays over the sequences, in tree order: `lengths`, the tokens that each must compute, and `shared`,
how many of those it has in common with the one before it. `cuts` are indices into that order, from 0 to its end.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from sftlib.data.batching import forks, tree
from sftlib.data.batching.tree import Integers, MicroBatch
from sftlib.data.example import TokenSequence
from sftlib.distributed.ranks import Ranks
from sftlib.settings.model import Packing

if TYPE_CHECKING:  # it imports torch, which `sftlib data` does without
    from sftlib.distributed.parallel_layout import ParallelLayout

PassLayout = Literal["tree", "flat", "none"]  # a fork is several passes, each in one of these
Stretch = tuple[int, int]  # the start and end of neighbouring sequences, in tree order


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What a micro-batch costs besides its tokens, in tokens. The defaults are those of a CPU."""

    overhead: int = 128  # reading the weights, and adding up their gradients
    square_equals_tokens_at: int = 3000  # the size at which attention costs as much as the tokens themselves


def costs(on_gpu: bool, sharded: bool, is_sparse: bool = False) -> Costs:
    """`is_sparse` tells whether attention has a kernel that skips what no token sees."""
    if on_gpu:  # launching a pass's kernels takes about as long as thousands of tokens do, so it gets few, large ones
        return Costs(overhead=4096, square_equals_tokens_at=30_000)
    overhead = 512 if sharded else Costs.overhead  # FSDP gathers the weights twice a pass, and reduces gradients
    return Costs(overhead=overhead, square_equals_tokens_at=30_000 if is_sparse else Costs.square_equals_tokens_at)


@dataclass(frozen=True, kw_only=True)
class Packer:
    """Turns sequences into micro-batches. It is pure, so every rank finds the same split by itself."""

    packing: PassLayout
    micro_batch_tokens: int  # the most in a micro-batch, unless it shares a long sequence; see `limit`
    alone_above: int | None = None  # a sequence longer than this gets a micro-batch of its own
    forks: bool = False  # whether passes can go on from a copy of the model's cache
    dense_limit: int | None = None  # the most tokens in a pass, if its mask is a dense square
    # A tree that saves less than this share of its tokens is laid out flat, for a faster kernel.
    flat_below: float = 0.0
    costs: Costs = Costs()

    @property
    def name(self) -> Packing:
        """The packing's name in --packing and in checkpoints."""
        if self.forks and self.packing != "tree":
            return "fork"
        return self.packing

    def within(self, other: "Packer") -> "Packer":
        """The packer that keeps to the limits of both, which have one layout."""

        def least(name: str) -> Any:
            return min((limit for own in (self, other) if (limit := getattr(own, name)) is not None), default=None)

        limits = ("micro_batch_tokens", "alone_above", "forks", "dense_limit", "flat_below")
        return replace(self, **{name: least(name) for name in limits})

    def limit(self, longest: Any) -> Any:
        """The most tokens in a micro-batch of sequences that share a trunk, by the length of the longest.

        A long sequence's memory is spent anyway, so branches may add as much again, up to `micro_batch_tokens`.
        """
        return np.maximum(self.micro_batch_tokens, longest + np.minimum(longest, self.micro_batch_tokens))

    def microbatches(self, sequences: Sequence[TokenSequence], rank: int = 0, ranks: int = 1) -> list[MicroBatch]:
        """This rank's micro-batches, at least one. Together the ranks hold each target of `sequences` once."""
        return self.make_microbatches(self.split_across_ranks(sequences, ranks)[rank])

    def make_microbatches(self, share: Sequence[TokenSequence], count: int = 1) -> list[MicroBatch]:
        """At least `count` micro-batches. To reach it the share is spread evenly, and dummies make up the rest."""
        microbatches = [tree.alone(sequence) for sequence in share if self._is_alone(sequence)]
        packable = [sequence for sequence in share if not self._is_alone(sequence)]
        if self.forks and self.packing == "tree":
            forked, packable = forks.of_trees(packable, self.limit, self.micro_batch_tokens // 2 + 1, self.dense_limit)
            microbatches += forked
        elif self.forks:
            forked, packable = forks.of_rows(packable, self.limit, self.costs.overhead)
            microbatches += forked
        if self.packing != "tree":
            microbatches += [tree.alone(sequence) for sequence in packable if self._is_oversize(sequence)]
            packable = [sequence for sequence in packable if not self._is_oversize(sequence)]
        if self.packing == "none":
            # The longest first, so that rows of like length are padded together.
            packable.sort(key=lambda sequence: -len(tree.inputs(sequence)))

        lengths, shared = self._lengths_and_shared(packable, self.packing == "tree")
        parts_pair = tree.parts_pair(packable)
        cuts = self._cheapest_cuts(lengths, shared, parts_pair)
        still_wanted = count - len(microbatches)
        # More cuts would have a long trunk computed again.
        if len(cuts) - 1 < still_wanted and self.packing != "none" and not self._shares_long(lengths, shared):
            bounds, lengths, shared = _pairs_joined(lengths, shared, parts_pair)
            cuts = bounds[split_evenly(lengths, shared, still_wanted)].tolist()
        microbatches += [self.pack(packable[start:end]) for start, end in pairwise(cuts) if start < end]
        return microbatches + [tree.dummy_microbatch()] * (count - len(microbatches))

    def split_across_ranks(self, sequences: Sequence[TokenSequence], ranks: int) -> list[list[TokenSequence]]:
        """Each rank's sequences, in tree order. Of two ways to split, it takes the one whose busiest rank does less.

        A long trunk is not repeated on a second rank for a small gain, so there the mean load counts too. A
        preference pair is always on one rank.
        """
        ordered = tree.in_tree_order(sequence for sequence in sequences if sequence.loss_mask.any())
        if ranks == 1:
            return [ordered]
        lengths, shared = self._lengths_and_shared(ordered, self.packing == "tree" or self.forks)
        bounds, lengths, shared = _pairs_joined(lengths, shared, tree.parts_pair(ordered))

        def cost(split: list[list[Stretch]]) -> float:
            loads = [sum(_tokens_in(lengths, shared, stretch) for stretch in stretches) for stretches in split]
            if self._shares_long(lengths, shared):
                return max(loads) + sum(loads) / ranks
            return max(loads)

        cut = [[stretch] for stretch in pairwise(split_evenly(lengths, shared, ranks))]
        shares = []
        for stretches in min(cut, deal_subtrees(lengths, shared, ranks), key=cost):
            share: list[TokenSequence] = []
            for start, end in sorted(stretches):
                share += ordered[bounds[start] : bounds[end]]
            shares.append(share)
        return shares

    def pack(self, sequences: Sequence[TokenSequence]) -> MicroBatch:
        if self.flat_below:
            lengths, shared = self._lengths_and_shared(sequences, True)
            shares_little = shared.sum() < self.flat_below * lengths.sum()
            if shares_little and lengths.sum() <= self.micro_batch_tokens:
                return tree.merge(sequences, "flat")
        if len(sequences) == 1:
            return tree.alone(sequences[0])
        if self.packing == "none":
            return tree.pad(sequences)
        return tree.merge(sequences, self.packing)

    def _is_alone(self, sequence: TokenSequence) -> bool:
        return self.alone_above is not None and len(sequence.input_ids) > self.alone_above

    def _is_oversize(self, sequence: TokenSequence) -> bool:
        return len(sequence.input_ids) > self.micro_batch_tokens

    def _shares_long(self, lengths: Integers, shared: Integers) -> bool:
        """Whether some trunk is shared by a sequence that takes over half of a micro-batch."""
        return bool((tree.shares_much(shared, lengths) & (2 * lengths > self.micro_batch_tokens)).any())

    def _lengths_and_shared(self, sequences: Sequence[TokenSequence], shares: bool) -> tuple[Integers, Integers]:
        lengths = tree.input_lengths(sequences)
        if not shares:
            return lengths, np.zeros_like(lengths)
        can_share = np.array([not self._is_alone(sequence) for sequence in sequences], np.bool_)
        # A sequence that runs alone shares nothing with either of its neighbours.
        both_can_share = can_share & np.roll(can_share, 1)
        return lengths, np.where(both_can_share, tree.shared_lengths(sequences), 0)

    def _cheapest_cuts(self, lengths: Integers, shared: Integers, parts_pair: NDArray[np.bool_]) -> list[int]:
        """The cuts into micro-batches that cost least and keep to the limits, by dynamic programming.

        They fall between passages where they can, as that repeats least. One that parts a preference pair has the
        micro-batches on both sides run forward twice.
        """
        computed = _tokens_before(lengths, shared)
        on_one_trunk = tree.shares_much(shared, lengths) | (parts_pair & (shared > 0))
        subtree = 0  # where the sequences start that share a trunk with the last one
        # For the first `end` sequences: their least cost, and where their last micro-batch then starts.
        cheapest = np.zeros(len(lengths) + 1)
        last_cut = [0]
        for end in range(1, len(lengths) + 1):
            # Each array has a value for every `start` below `end`: that of a micro-batch of sequences[start:end].
            if self.packing == "none":
                widths = lengths[:end]  # its first row is its longest
                sizes = (end - np.arange(end)) * widths
            else:
                sizes = computed[end] - computed[:end] + shared[:end]  # its first sequence has nothing to share with
                widths = sizes
            costs = cheapest[:end] + self.costs.overhead + sizes * (1 + widths / self.costs.square_equals_tokens_at)
            costs += parts_pair[:end] * self.micro_batch_tokens
            fits = sizes <= self.micro_batch_tokens
            if not on_one_trunk[end - 1]:
                subtree = end - 1
            longest = np.maximum.accumulate(lengths[subtree:end][::-1])[::-1]
            fits[subtree:] = sizes[subtree:] <= self.limit(longest)
            if self.dense_limit:
                fits &= sizes <= self.dense_limit
            fits[-1] = True  # a sequence by itself needs no mask
            start = int(np.where(fits, costs, np.inf).argmin())
            last_cut.append(start)
            cheapest[end] = costs[start]

        cuts = [len(lengths)]
        while cuts[-1] > 0:
            cuts.append(last_cut[cuts[-1]])
        return cuts[::-1]


@dataclass(frozen=True)
class RankPlan:
    """This rank's part of a step."""

    packer: Packer
    share: list[TokenSequence]
    microbatches: list[MicroBatch]  # of the share

    @classmethod
    def of(cls, packer: Packer, sequences: Sequence[TokenSequence], parallel: "ParallelLayout") -> Self:
        """From the whole step's `sequences`. It runs no collective, so a thread may plan ahead."""
        share = packer.split_across_ranks(sequences, parallel.data_ranks)[parallel.data_rank]
        return cls(packer, share, packer.make_microbatches(share))

    def synchronized(self, parallel: "ParallelLayout", ranks: Ranks) -> Self:
        """FSDP's collectives run in every pass, so every rank needs as many micro-batches. All ranks must call this.

        A rank that has fewer cuts its share finer. With dummy micro-batches instead, the ranks would first wait for its
        large ones, and then it would wait for theirs.
        """
        if not parallel.sharded:
            return self
        (count,) = ranks.all_reduce_max([len(self.microbatches)])
        microbatches = self.microbatches
        if count != len(microbatches):
            microbatches = self.packer.make_microbatches(self.share, count)
        if self.packer.forks:
            # A fork's passes of branches come between its trunk's two, so there too the ranks need as many.
            microbatches = sorted(microbatches, key=lambda microbatch: -len(microbatch.branches))  # so that forks meet
            counts = ranks.all_reduce_max([len(microbatch.branches) for microbatch in microbatches])
            for index, microbatch in enumerate(microbatches):
                dummies = (tree.dummy_microbatch(),) * (counts[index] - len(microbatch.branches))
                microbatches[index] = replace(microbatch, branches=microbatch.branches + dummies)
        return replace(self, microbatches=microbatches)


def deal_subtrees(lengths: Integers, shared: Integers, ranks: int) -> list[list[Stretch]]:
    """Deal out whole subtrees, such as passages: the largest first, each to the rank that has least so far.

    That balances better than cuts do where a rank gets several subtrees, and repeats less.
    """
    starts = np.flatnonzero(~tree.shares_much(shared, lengths)).tolist()
    subtrees = [(_tokens_in(lengths, shared, subtree), subtree) for subtree in pairwise([*starts, len(lengths)])]
    loads = [(0, rank) for rank in range(ranks)]  # a heap, so the first has least
    dealt: list[list[Stretch]] = [[] for _ in range(ranks)]
    for tokens, subtree in sorted(subtrees, reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tokens, rank))
        dealt[rank].append(subtree)
    return dealt


def split_evenly(lengths: Integers, shared: Integers, ranks: int) -> list[int]:
    """The `ranks + 1` cuts that leave the busiest rank least to do. A rank pays again for the prefix it starts in.

    lengths  10 10 10 4      on 2 ranks
    shared    0  8  8 0
    cuts     0, 2, 4         12 tokens and 14
    """
    computed = _tokens_before(lengths, shared)

    def cuts_within(load: int) -> list[int]:
        """Each rank in turn takes as many sequences as `load` tokens allow. Some may be left over."""
        cuts = [0]
        for _ in range(ranks):
            start = cuts[-1]
            limit = load + computed[start]
            if start < len(lengths):
                limit -= shared[start]
            cuts.append(int(computed.searchsorted(limit, side="right")) - 1)
        return cuts

    # Bisect for the least load that leaves nothing over: at least the longest sequence, at most the whole tree.
    low = int(lengths.max(initial=0))
    high = int(computed[-1])
    while low < high:
        middle = (low + high) // 2
        if cuts_within(middle)[-1] == len(lengths):
            high = middle
        else:
            low = middle + 1
    return cuts_within(low)


def _pairs_joined(
    lengths: Integers, shared: Integers, parts_pair: NDArray[np.bool_]
) -> tuple[Integers, Integers, Integers]:
    """The cuts that part no pair, and the `lengths` and `shared` of what lies between them, each as one sequence."""
    bounds = np.append(np.flatnonzero(~parts_pair), len(lengths))
    first_shared = shared[bounds[:-1]]
    return bounds, np.diff(_tokens_before(lengths, shared)[bounds]) + first_shared, first_shared


def _tokens_before(lengths: Integers, shared: Integers) -> Integers:
    """[sequences + 1]: the tokens in a tree of the first 0, 1, 2, ... sequences."""
    return np.concatenate([[0], np.cumsum(lengths - shared)])


def _tokens_in(lengths: Integers, shared: Integers, stretch: Stretch) -> int:
    """The tokens in a tree of this stretch alone, whose first sequence has nothing to share with."""
    start, end = stretch
    return int(lengths[start:end].sum() - shared[start + 1 : end].sum())

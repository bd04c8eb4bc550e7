"""Token sequences as one forward pass: a prefix tree, a flat row, or padded rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sftlib.data.example import PairedSequence, TokenSequence

Integers = NDArray[np.int64]
Layout = Literal["plain", "tree", "flat", "padded"]


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """The input of one forward pass, and the tokens that it must predict.

    With `branches` it is a fork: a trunk, and more passes that each go on from a copy of the trunk's cache.
    """

    layout: Layout
    input_ids: Integers  # [rows, width]; one row unless padded
    target_places: Integers  # where each target is predicted, as an index into the flattened input
    target_ids: Integers
    target_examples: Integers  # which of the step's examples each target belongs to
    positions: Integers | None = None  # [width], for tree and flat
    subtree_end: Integers | None = None  # [width], for tree and flat: token q sees k when k <= q < subtree_end[k]
    lengths: Integers | None = None  # [rows], for padded
    branches: tuple["MicroBatch", ...] = ()
    # For one of those branches, the trunk's tokens that it sees. They lead a tree's `positions` and `subtree_end`.
    cached: int = 0

    @property
    def passes(self) -> tuple["MicroBatch", ...]:
        return (self, *self.branches)

    @property
    def size(self) -> int:
        """The tokens whose activations are held at once."""
        return self.input_ids.size + max((branch.size for branch in self.branches), default=0)

    @property
    def computed_tokens(self) -> int:
        return sum(one_pass.input_ids.size for one_pass in self.passes)

    @property
    def targets(self) -> int:
        return sum(len(one_pass.target_ids) for one_pass in self.passes)

    @property
    def longest(self) -> int:
        """The tokens in its longest sequence."""
        own = self.cached + self.input_ids.shape[1]
        if self.positions is not None:
            own = int(self.positions.max()) + 1
        return max([own, *(branch.longest for branch in self.branches)])

    @property
    def is_one_sequence(self) -> bool:
        return self.longest == self.computed_tokens


def inputs(sequence: TokenSequence) -> NDArray[np.int32]:
    """The tokens that must be computed: those before the last target."""
    targets = np.flatnonzero(sequence.loss_mask)
    end = targets[-1] if len(targets) else 0
    return sequence.input_ids[:end]


def input_lengths(sequences: Iterable[TokenSequence]) -> Integers:
    return np.array([len(inputs(sequence)) for sequence in sequences], np.int64)


def as_prompt(ids: Sequence[int] | np.ndarray, target: int = 0) -> TokenSequence:
    """A sequence whose one target is the token that follows `ids`."""
    return TokenSequence(np.append(ids, target).astype(np.int32), np.arange(len(ids) + 1) == len(ids))


def merge_keys(sequence: TokenSequence) -> NDArray[np.int32]:
    """A key for each input token. Sequences share their start for as long as these are equal, and by nothing else."""
    return inputs(sequence)


def in_tree_order(sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
    """Sort the sequences so that those which start alike are neighbours."""
    # Big-endian bytes compare as the keys themselves do, in one call and not key by key.
    return sorted(sequences, key=lambda sequence: merge_keys(sequence).astype(">u4").tobytes())


def shared_length(one: TokenSequence, other: TokenSequence) -> int:
    """How many leading input tokens the two can share."""
    return common_length(merge_keys(one), merge_keys(other))


def shared_lengths(sequences: Sequence[TokenSequence]) -> Integers:
    """How many leading input tokens each sequence can share with the one before it."""
    shared = np.zeros(len(sequences), np.int64)
    shared[1:] = [shared_length(before, after) for before, after in pairwise(sequences)]
    return shared


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """How many leading values the two arrays have in common."""
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


def shares_much(shared: Integers, lengths: Integers) -> NDArray[np.bool_]:
    """Whether each sequence shares a quarter of its tokens: a passage or a chat, and not just a template's opening."""
    return 4 * shared >= lengths


def parts_pair(sequences: Sequence[TokenSequence]) -> NDArray[np.bool_]:
    """Whether a cut before each sequence would part the two replies of a preference pair."""
    parts = np.zeros(len(sequences), np.bool_)
    firsts: dict[int, int] = {}
    for place, sequence in enumerate(sequences):
        if isinstance(sequence, PairedSequence):
            parts[firsts.setdefault(sequence.example // 2, place) + 1 : place + 1] = True
    return parts


def tree_size(sequences: Iterable[TokenSequence]) -> int:
    """The tokens computed once every common prefix is shared."""
    ordered = in_tree_order(sequences)
    return int((input_lengths(ordered) - shared_lengths(ordered)).sum())


def merge(sequences: Sequence[TokenSequence], layout: Literal["tree", "flat"]) -> MicroBatch:
    """Lay sequences out depth-first in one row. In a tree, each shares its start with the one before it.

    For `P Q a x` and `P R b y`, with targets a x and b y:

        input_ids      P Q a R b
        positions      0 1 2 1 2
        subtree_end    5 3 3 5 5
        target_places    1 2 3 4
        target_ids       a x b y
    """
    shared = np.zeros(len(sequences), np.int64)
    if layout == "tree":
        shared = shared_lengths(sequences)
    # A branch is what a sequence adds to the row: its tokens after the shared ones.
    branches = [inputs(sequence)[start:] for sequence, start in zip(sequences, shared, strict=True)]
    size = sum(map(len, branches))
    positions = np.empty(size, np.int64)
    subtree_end = np.full(size, size)
    places = []
    path = np.empty(0, np.int64)  # the place in the row of each token of the current sequence
    filled = 0
    for sequence, start, branch in zip(sequences, shared, branches, strict=True):
        # What this sequence does not share of the one before it is seen by nothing from here on.
        subtree_end[path[start:]] = filled
        path = np.concatenate([path[:start], np.arange(filled, filled + len(branch))])
        positions[path[start:]] = np.arange(start, len(path))
        places.append(path[np.flatnonzero(sequence.loss_mask) - 1])  # a target is predicted at the token before it
        filled += len(branch)
    input_ids = np.concatenate(branches)[None]
    return replace(pass_over(layout, input_ids, sequences, places), positions=positions, subtree_end=subtree_end)


def pad(sequences: Sequence[TokenSequence], least_width: int = 1) -> MicroBatch:
    """A row for each sequence, padded on the right, where no causal model can see it."""
    rows = [inputs(sequence) for sequence in sequences]
    lengths = np.array([len(row) for row in rows])
    width = max(least_width, lengths.max())
    is_token = np.arange(width) < lengths[:, None]  # [rows, width]
    input_ids = np.zeros((len(rows), width), np.int64)
    input_ids[is_token] = np.concatenate(rows)
    places = [row * width + np.flatnonzero(sequence.loss_mask) - 1 for row, sequence in enumerate(sequences)]
    return replace(pass_over("padded", input_ids, sequences, places), lengths=lengths)


def alone(sequence: TokenSequence) -> MicroBatch:
    """One sequence with no mask. It keeps its last token, since some rotary embeddings depend on the length."""
    return pass_over("plain", sequence.input_ids[None], [sequence], [np.flatnonzero(sequence.loss_mask) - 1])


def as_tree(plain: MicroBatch) -> MicroBatch:
    """One sequence under sftlib's mask, so that a kernel serves it where the model would build a square of its own."""
    length = plain.input_ids.size
    return replace(plain, layout="tree", positions=np.arange(length), subtree_end=np.full(length, length))


def dummy_microbatch() -> MicroBatch:
    """A micro-batch with no target, for a rank that must keep step with the others' collectives."""
    return alone(TokenSequence(np.zeros(2, np.int32), np.zeros(2, np.bool_)))


def pass_over(layout: Layout, ids: NDArray, sequences: Sequence[TokenSequence], places: list[Integers]) -> MicroBatch:
    """A pass over `ids`, in which each of the sequences has its targets predicted at its `places`."""
    examples = np.array([sequence.example for sequence in sequences], np.int64)
    return MicroBatch(
        layout=layout,
        input_ids=ids.astype(np.int64),
        target_places=np.concatenate(places),
        target_ids=np.concatenate([sequence.input_ids[sequence.loss_mask] for sequence in sequences], dtype=np.int64),
        target_examples=np.repeat(examples, list(map(len, places))),
    )

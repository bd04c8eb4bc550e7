"""Forks: a trunk that is computed once, and passes of branches that each go on from a copy of its cache.

A model that takes prefix trees needs them only for a tree that outgrows a micro-batch. For any other model they are
the only way to share. All sequences here are in tree order.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from sftlib.data.batching import tree
from sftlib.data.batching.tree import Integers, MicroBatch
from sftlib.data.example import NumberedSequence, TokenSequence

Limit = Callable[[int], int]  # the most tokens to hold at once, given the longest sequence among them

NARROWEST = 2  # tokens in a row; a single one would take the model's decoding path, which need not have a gradient
KEYS_PER_TOKEN = 8  # a row's copies of so many keys and values take about the memory of one token's activations


def of_trees(
    sequences: Sequence[TokenSequence], limit: Limit, long_from: int, dense_limit: int | None
) -> tuple[list[MicroBatch], list[TokenSequence]]:
    """A fork for each tree that is too large for one pass, and the sequences that are left.

    The trunk runs along the longest sequence, which has at least `long_from` tokens. Branches leave it at any depth.
    A pass with a dense mask holds no more than `dense_limit` tokens.
    """
    lengths = tree.input_lengths(sequences)
    shared = tree.shared_lengths(sequences)
    is_open = np.ones(len(sequences), np.bool_)
    is_forked = np.zeros(len(sequences), np.bool_)
    forks = []
    for spine in np.argsort(-lengths, kind="stable").tolist():
        if lengths[spine] < long_from:
            break
        if not is_open[spine]:
            continue
        depths = _depths(shared, spine)
        is_member = is_open & tree.shares_much(depths, lengths)
        depths[spine] = trunk_length = int(depths[is_member].max(initial=0))
        most = limit(int(lengths[spine]))
        room = most - trunk_length
        is_member &= lengths - depths <= room
        is_member[spine] = True
        is_open &= ~is_member

        members = list(compress(sequences, is_member))
        most_in_one_pass = min(most, dense_limit or most)
        if trunk_length and tree.tree_size(members) > most_in_one_pass:
            fork = tree_fork(sequences[spine].input_ids[:trunk_length], members, room)
            forks.append(fork if dense_limit else tree.as_tree(fork))
            is_forked |= is_member
    return forks, list(compress(sequences, ~is_forked))


def tree_fork(trunk: np.ndarray, sequences: Sequence[TokenSequence], room: int) -> MicroBatch:
    """The trunk, and its branches as prefix trees of up to `room` tokens."""
    along_trunk = tree.as_prompt(trunk)
    depths = [tree.shared_length(along_trunk, sequence) for sequence in sequences]
    # The deepest first, so that the trunk and then these lie depth-first.
    deepest_first = sorted(zip(depths, sequences, strict=True), key=lambda pair: -pair[0])
    branching = [(depth, _past(sequence, depth)) for depth, sequence in deepest_first]
    branching = [(depth, sequence) for depth, sequence in branching if sequence.loss_mask.any()]

    passes: list[tuple[int, list[TokenSequence]]] = []  # each with the depth of its first branch
    size = 0
    for depth, sequence in branching:
        length = len(tree.inputs(sequence))
        if passes:
            size += length - tree.shared_length(sequence, passes[-1][1][-1])
        if not passes or size > room:
            passes.append((depth, []))
            size = length - depth
        passes[-1][1].append(sequence)
    branches = tuple(tree_after(trunk[:depth], members) for depth, members in passes)
    return replace(_trunk(trunk, sequences, depths), branches=branches)


def tree_after(trunk: np.ndarray, sequences: Sequence[TokenSequence]) -> MicroBatch:
    """The prefix tree of `sequences` less the `trunk`, which is cached. They have no target in it."""
    cached = len(trunk)
    whole = tree.merge([tree.as_prompt(trunk), *sequences], "tree")
    return replace(
        whole,
        input_ids=whole.input_ids[:, cached:],
        target_places=whole.target_places[1:] - cached,
        target_ids=whole.target_ids[1:],
        target_examples=whole.target_examples[1:],
        cached=cached,
    )


def of_rows(
    sequences: Sequence[TokenSequence], limit: Limit, overhead: int
) -> tuple[list[MicroBatch], list[TokenSequence]]:
    """The forks that save most, by dynamic programming, and the sequences that are left.

    A recurrent state exists only at the trunk's end, so all branches start there. A fork must save more tokens than
    the `overhead` of its extra pass.
    """
    lengths = tree.input_lengths(sequences)
    shared = tree.shared_lengths(sequences)
    # For the first `end` sequences: the most that they can save, and the start and the trunk of their last fork.
    saved = np.zeros(len(sequences) + 1)
    last = [(0, 0)]
    for end in range(1, len(sequences) + 1):
        # Each array has a value for every `start` below `end`: that of a fork of sequences[start:end].
        trunks = _depths(shared[:end], end - 1)
        longest = np.maximum.accumulate(lengths[:end][::-1])[::-1]
        savings = (end - 1 - np.arange(end)) * trunks - overhead
        is_worthwhile = (savings > 0) & (trunks >= NARROWEST) & tree.shares_much(trunks, longest)
        totals = saved[:end] + np.where(is_worthwhile, savings, -np.inf)
        totals[-1] = saved[end - 1]  # the last sequence is in no fork
        start = int(totals.argmax())
        saved[end] = totals[start]
        last.append((start, int(trunks[start])))

    forks: list[MicroBatch] = []
    left: list[TokenSequence] = []
    end = len(sequences)
    while end:
        start, trunk_length = last[end]
        if end - start == 1:
            left.append(sequences[start])
        else:
            room = limit(int(lengths[start:end].max())) - trunk_length
            forks.append(row_fork(sequences[start:end], trunk_length, room, overhead))
        end = start
    return forks[::-1], left[::-1]


def row_fork(sequences: Sequence[TokenSequence], trunk_length: int, room: int, overhead: int) -> MicroBatch:
    """The common start of `sequences`, and the rest of each as a row. Rows of like length share a pass."""
    rows = []
    for sequence in sequences:
        ids, mask = _past(sequence, trunk_length)
        if mask.any():
            rows.append(NumberedSequence.of(ids[trunk_length:], mask[trunk_length:], sequence.example))
    rows.sort(key=lambda row: -len(tree.inputs(row)))

    passes: list[list[TokenSequence]] = []
    width = 0
    for number, row in enumerate(rows):
        length = len(tree.inputs(row))
        padding_to_save = (width - length) * (len(rows) - number)
        row_size = width + trunk_length / KEYS_PER_TOKEN
        if not passes or padding_to_save > overhead or (len(passes[-1]) + 1) * row_size > room:
            passes.append([])
            width = max(length, NARROWEST)
        passes[-1].append(row)
    branches = tuple(replace(tree.pad(rows, NARROWEST), cached=trunk_length) for rows in passes)
    trunk = _trunk(sequences[0].input_ids[:trunk_length], sequences, [trunk_length] * len(sequences))
    return replace(trunk, branches=branches)


def _depths(shared: Integers, spine: int) -> Integers:
    """How many leading tokens each sequence has in common with the one at `spine`, which itself gets 0.

    shared  0 5 9 2 7    spine 2
    depths  5 9 0 2 2
    """
    before = np.minimum.accumulate(shared[spine:0:-1])[::-1]
    after = np.minimum.accumulate(shared[spine + 1 :])
    return np.concatenate([before, [0], after]).astype(np.int64)


def _trunk(ids: np.ndarray, sequences: Sequence[TokenSequence], depths: Sequence[int]) -> MicroBatch:
    """A pass over `ids`, with the targets that each sequence has before it leaves them."""
    starts = [
        NumberedSequence.of(sequence.input_ids[: depth + 1], sequence.loss_mask[: depth + 1], sequence.example)
        for sequence, depth in zip(sequences, depths, strict=True)
    ]
    return tree.pass_over("plain", ids[None], starts, [np.flatnonzero(start.loss_mask) - 1 for start in starts])


def _past(sequence: TokenSequence, depth: int) -> TokenSequence:
    """Without the targets that are predicted at its first `depth` tokens."""
    ids, mask = sequence
    return NumberedSequence.of(ids, mask & (np.arange(len(ids)) > depth), sequence.example)

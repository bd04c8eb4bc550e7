"""Find the examples that start with the same long text, from their tokens alone.

The examples make a prefix tree, a block of tokens to a level. The groups are those of its nodes that save most:

    template --+-- passage 1 --+-- What ...      the template is in every step anyway, so it saves nothing;
               |               +-- What ...      "What" would part two questions from the third;
               |               +-- Who ...       so each passage is a group
               +-- passage 2 --+-- ...

Saved runs depend on the result for their steps, so any change here needs new `data_rules`.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sftlib.hashing import hashed

Integers = NDArray[np.int64]

BLOCK = 16  # tokens
MOST_BLOCKS = 2048  # that are compared
RUN = 8  # examples of a group that the shuffle is taken to keep together
_FACTORS = hashed(np.arange(BLOCK), 0)


class Starts(NamedTuple):
    """The start of each example's first sequence, in whole blocks."""

    hashes: NDArray[np.uint32]  # of all blocks, end to end
    counts: Integers  # [examples]

    @classmethod
    def of(cls, ids: NDArray[np.int32], offsets: Integers, lengths: NDArray[np.int32]) -> "Starts":
        """For sequences that lie at these `offsets` in `ids`."""
        counts = np.minimum(lengths // BLOCK, MOST_BLOCKS).astype(np.int64)
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        blocks = ids[(np.repeat(offsets, counts) + BLOCK * within)[:, None] + np.arange(BLOCK)]
        return cls((blocks.astype(np.uint64) @ _FACTORS >> np.uint64(32)).astype(np.uint32), counts)


class _Tree(NamedTuple):
    levels: list[slice]  # of the nodes, below the roots
    parents: Integers  # [nodes]
    savings: Integers  # [nodes]: the blocks that an epoch is spared if a node's examples are a group
    deepest: Integers  # [examples]: each one's last node


def group_keys(starts: Starts, roots: Integers) -> Integers:
    """Return a key for each example, which those of a group share, or -1. Only examples of one root can meet."""
    levels, parents, savings, deepest = _tree(starts, roots)
    saved_below = np.zeros_like(savings)
    for level in reversed(levels):
        np.add.at(saved_below, parents[level], np.maximum(savings[level], saved_below[level]))
    keys = np.where(savings > saved_below, np.arange(len(savings)), -1)
    for level in levels:
        above = keys[parents[level]]
        keys[level] = np.where(above >= 0, above, keys[level])
    return keys[deepest]


def copy_numbers(digests: NDArray[np.uint64]) -> Integers:
    """Count the earlier copies of each example: 7 9 7 7 gives 0 0 1 2."""
    order = np.argsort(digests, kind="stable")
    numbers = np.empty(len(digests), np.int64)
    numbers[order] = np.arange(len(digests)) - np.searchsorted(digests[order], digests[order])
    return numbers


def _tree(starts: Starts, roots: Integers) -> _Tree:
    """A level at a time. An example leaves once it is alone, so the work grows with the shared text only."""
    hashes, counts = starts
    firsts, examples = np.cumsum(counts) - counts, np.arange(len(counts))
    _, nodes, sizes = np.unique(roots, return_inverse=True, return_counts=True)
    # For each node of the level: how many examples make a start so common that most steps share it by chance, and
    # the depth of the last such start above it.
    common_above = np.minimum(sizes / 2, np.maximum(sizes / RUN, RUN))
    common_depths = np.zeros_like(sizes)
    level, deepest = slice(0, len(sizes)), nodes.copy()
    levels, all_parents, all_savings = [], [np.zeros_like(sizes)], [np.zeros_like(sizes)]
    for depth in itertools.count(1):
        goes_on = (sizes[nodes] > 1) & (counts[examples] >= depth)
        if not goes_on.any():
            break
        examples = examples[goes_on]
        keys = nodes[goes_on] << 32 | hashes[firsts[examples] + depth - 1]
        distinct, nodes, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        parents = distinct >> 32

        common_above = common_above[parents]
        common_depths = np.where(sizes > common_above, depth, common_depths[parents])
        shared = depth - common_depths - 1  # the block after the common start may be mostly that start's end
        own = np.bincount(nodes, counts[examples]) / sizes - common_depths
        runs = -(-sizes // RUN)  # rounded up
        # A group makes steps less random, which a few words in common do not pay for.
        all_savings.append(np.where(4 * shared >= own, (sizes - runs) * shared, 0))
        all_parents.append(level.start + parents)
        level = slice(level.stop, level.stop + len(sizes))
        levels.append(level)
        deepest[examples] = level.start + nodes
    return _Tree(levels, np.concatenate(all_parents), np.concatenate(all_savings), deepest)

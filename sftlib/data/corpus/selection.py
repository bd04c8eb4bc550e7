"""Seeded choices of examples. They are orders of hashes, so no library's random generator can change them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sftlib.errors import InputError
from sftlib.hashing import hashed

# Salts, so that one choice says nothing about another, or about the order of the steps.
_HOLD_OUT, _SUBSET, _BALANCE = 101, 102, 103

MANY = 20  # examples; more than a prompt usually has replies


def number_groups(keys: NDArray[np.uint64], shared: NDArray[np.bool_]) -> NDArray[np.int64]:
    """A group number for each example, by first appearance. Only `shared` examples join others with their key.

    keys    7 9 7 5 5
    shared  1 1 1 0 0
    groups  0 1 0 2 3
    """
    # A passage's questions are mostly neighbours, and sorting one of each run takes a fraction of the memory.
    opens_run = np.ones(len(keys), np.bool_)
    opens_run[1:] = (keys[1:] != keys[:-1]) | ~shared[1:] | ~shared[:-1]
    starts = np.flatnonzero(opens_run)
    first = np.arange(len(starts))  # the first run of each one's group: itself, until it joins another
    members = np.flatnonzero(shared[starts])
    _, earliest, inverse = np.unique(keys[starts[members]], return_index=True, return_inverse=True)
    first[members] = members[earliest[inverse]]
    groups_so_far = np.cumsum(first == np.arange(len(starts)))
    return np.repeat(groups_so_far[first] - 1, np.diff(starts, append=len(keys)))


def telling_keys(prompt_keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Each example's first prompt key that is no stock opening, or else its last.

    A stock opening starts over half of the examples, or over a tenth where those are `MANY`. If 1 is "Hi":

        prompt_keys  1 5   1 5   1 6   2 7
        result       5     5     6     2
    """
    keys = prompt_keys[:, 0]
    stock_above = min(len(keys) / 2, max(len(keys) / 10, MANY))
    for later in prompt_keys.T[1:]:
        if (later != keys).any():
            is_stock = _copies(keys) > stock_above
            keys = np.where(is_stock, later, keys)
    return keys


def splittable_keys(keys: NDArray[np.uint64], finer: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """`keys`, but `finer` for a prompt that most of the data has, such as "Write a poem": no side can go without it."""
    copies = _copies(keys)
    in_all = copies == len(keys)
    in_most = copies > max(len(keys) / 2, MANY)
    return np.where(in_all | in_most, finer, keys)


def _copies(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each example, how many have its key: 7 9 7 gives 2 1 2."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse]


def hold_out(keys: NDArray[np.uint64], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Which examples validate: those with `fraction` of the distinct keys, leaving at least one key on each side."""
    distinct = np.unique(keys)
    if len(distinct) < 2:
        raise InputError(
            f"--val-fraction {fraction} cannot split data that has only one passage or one distinct example; "
            "add data, or give --val-data instead"
        )
    count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)
    shuffled = distinct[np.argsort(hashed(distinct, _HOLD_OUT, seed))]
    return np.isin(keys, shuffled[:count])


def take_groups(groups: NDArray[np.int64], limit: int, seed: int) -> NDArray[np.int64]:
    """The ascending indices of `limit` examples (0 is all): whole groups, but for the last one drawn."""
    order = _drawn(groups, seed)
    if limit:
        order = order[:limit]
    return np.sort(order)


def take_balanced(
    groups: NDArray[np.int64], values: NDArray[np.int64], limit: int, seed: int, weights: Sequence[float] = ()
) -> NDArray[np.int64]:
    """Like `take_groups`, with the values taking turns, so that what a rare value cannot fill is shared by the rest.

    With 2, 10 and 10 examples of three values, a limit of 12 takes 2, 5 and 5. With `weights`, by value, a heavier
    one has more turns.
    """
    order = _drawn(groups, seed)
    order = order[np.argsort(values[order], kind="stable")]
    sorted_values = values[order]
    # An example's turn is its place among those of its value. Within a turn, the seed orders the values.
    turn = np.arange(len(order)) - np.searchsorted(sorted_values, sorted_values)
    if weights:
        with np.errstate(divide="ignore"):  # the turn of a weight of 0 never comes
            turn = (turn + 0.5) / np.array(weights)[sorted_values]
    by_turn = np.lexsort((hashed(sorted_values, _BALANCE, seed), turn))  # the last key sorts first
    return np.sort(order[by_turn[:limit]])


def _drawn(groups: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """All indices, with the groups in a seeded order and each group in file order."""
    return np.argsort(hashed(groups, _SUBSET, seed), kind="stable")

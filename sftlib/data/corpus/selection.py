"""Hashes that tell which examples ask the same, and seeded choices of examples.

A choice is an order of hashes, so no library's random generator can change it.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from sftlib.data.example import SYSTEM_ROLES, Example, trained_replies
from sftlib.errors import InputError
from sftlib.hashing import hashed

PROMPT_KEYS = 4  # for each example; a scripted opening is seldom longer than three exchanges
_CALENDAR = (
    "(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?|Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|"
    "May|June?|July?|Aug(?:ust)?|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?"
)
_DATE = r"(?:\w{1,12}\W{1,3})?\d{1,2}\W{1,3}(?:\w{1,12}\W{1,3}){1,3}(?:19|20)\d\d"  # such as "lundi 3 mars 2025"
_STAMPS = re.compile(rf"\b(?:{_DATE}|{_CALENDAR}|[AP]M|[0-9a-fA-F-]{{0,36}}\d[\w-]{{0,36}})\b")


# Salts, so that one choice says nothing about another, or about the order of the steps.
_HOLD_OUT, _SUBSET, _BALANCE = 101, 102, 103
MANY = 20  # examples; more than a prompt usually has replies


class Keys(NamedTuple):
    """An example's hashes. `prompts` are of what precedes each of its first trained replies, and then its last:

    a pair             p p p p
    a chat of 2 turns  1 2 2 2
    a chat of 9 turns  1 2 3 9
    """

    group: int  # equal for examples on one passage, or else for identical ones
    question: int  # of a passage with its question, and else 0
    prompts: list[int]
    has_passage: bool


def keys_of(example: Example, has_old_rules: bool = False) -> Keys:
    if example.passage:  # which stands for all its prompts
        group = _hash(example.passage)
        return Keys(group, _hash(example.prompt, seed=group), [group] * PROMPT_KEYS, has_passage=True)
    group, prompts = content_key(example), []
    if example.kind == "tokens":
        prompts = _token_prompts(example)
    elif example.kind != "text":
        prompts = _turn_prompts(example, has_old_rules)
    prompts = prompts or [group]  # nothing precedes its targets
    first = prompts[: PROMPT_KEYS - 1]
    return Keys(group, 0, first + prompts[-1:] * (PROMPT_KEYS - len(first)), has_passage=False)


def content_key(example: Example) -> int:
    """Return a hash that is equal for examples that say the same, whatever their ids."""
    structure = ""
    if example.kind in ("chat", "tokens"):
        sequences = [
            [xxhash.xxh3_64_intdigest(ids.tobytes()), xxhash.xxh3_64_intdigest(mask.tobytes())]
            for ids, mask in example.sequences
        ]
        structure = json.dumps([example.messages, example.tools, sequences], sort_keys=True, default=str)
    parts = (example.kind, example.system or "", example.passage, example.prompt, example.response, structure)
    text = "\0".join(parts)
    if example.chat_template_kwargs:
        text += json.dumps(example.chat_template_kwargs, sort_keys=True)
    return _hash(text, seed=content_key(example.rejected) if example.rejected else 0)


def _turn_prompts(example: Example, has_old_rules: bool) -> list[int]:
    """Hash all that precedes each trained reply. A pair has the key of the chat that says the same."""
    digest = xxhash.xxh3_64()
    if example.tools:
        digest.update(json.dumps(example.tools, sort_keys=True, default=str).encode())

    def add(role: str, text: str) -> None:
        if role in SYSTEM_ROLES and not has_old_rules:
            text = _without_stamps(text)
        digest.update(f"{role}\0{text}\0".encode(errors="surrogatepass"))

    if example.kind != "chat":
        if example.system:
            add("system", example.system)
        add("user", example.prompt)
        return [digest.intdigest()]
    keys = []
    trained = set(trained_replies(example))
    for index, turn in enumerate(example.messages):
        if index in trained:
            keys.append(digest.intdigest())
        add(turn["role"], turn.get("content", ""))
        calls = turn.get("tool_calls")
        if calls:  # without their ids, which may differ between chats that say the same
            add("calls", json.dumps([call.get("function") for call in calls], sort_keys=True, default=str))
    return keys


@functools.lru_cache(maxsize=64)
def _without_stamps(system: str) -> str:
    """A date, a time or an id in a system prompt does not make a row another question."""
    return " ".join(re.findall(r"\w+", _STAMPS.sub("", system)))


def _token_prompts(example: Example) -> list[int]:
    """Hash the ids before the runs of targets. A run from the second token on is a text, with no prompt."""
    keys = []
    for ids, mask in example.sequences:
        opens_run = mask[2:] & ~mask[1:-1]  # for each token from the third on
        starts = (np.flatnonzero(opens_run) + 2).tolist()
        if len(starts) > PROMPT_KEYS:  # `keys_of` keeps only the first few and the last
            starts = [*starts[: PROMPT_KEYS - 1], starts[-1]]
        keys += [xxhash.xxh3_64_intdigest(ids[:start].astype("<i4").tobytes()) for start in starts]
    return keys


def _hash(text: str, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed)


def number_groups(keys: NDArray[np.uint64], shared: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return a group number for each example, by first appearance. Only `shared` examples join others of their key.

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


def splittable_keys(prompt_keys: NDArray[np.uint64], group_keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return keys that are equal for examples that ask the same: each one's first prompt key that is no stock opening.

    A stock opening starts over half of the examples, or over a tenth where those are `MANY`. If 1 is "Hi":

        prompt_keys  1 5   1 5   1 6   2 7
        result       5     5     6     2

    No side can go without a prompt that most of the data has, such as "Write a poem", so that is split by group.
    """
    keys = prompt_keys[:, 0]
    stock_above = min(len(keys) / 2, max(len(keys) / 10, MANY))
    for later in prompt_keys.T[1:]:
        if (later != keys).any():
            keys = np.where(_copies(keys) > stock_above, later, keys)
    copies = _copies(keys)
    is_in_most = (copies == len(keys)) | (copies > max(len(keys) / 2, MANY))
    return np.where(is_in_most, group_keys, keys)


def _copies(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Count, for each example, how many have its key: 7 9 7 gives 2 1 2."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse]


def hold_out(keys: NDArray[np.uint64], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Mark the examples that have `fraction` of the distinct keys, leaving at least one key on each side."""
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
    """Return the ascending indices of `limit` examples (0 is all): whole groups, but for the last one drawn."""
    return np.sort(_drawn(groups, seed)[: limit or None])


def take_balanced(
    groups: NDArray[np.int64], values: NDArray[np.int64], limit: int, seed: int, weights: Sequence[float] = ()
) -> NDArray[np.int64]:
    """Draw as `take_groups` does, with the values taking turns. What a rare one cannot fill is shared by the rest.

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
    """Return all indices, with the groups in a seeded order and each group in file order."""
    return np.argsort(hashed(groups, _SUBSET, seed), kind="stable")

"""From the ids of turns to loss-masked sequences."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sftlib.data.example import BadRow, TokenSequence


class TurnIds(NamedTuple):
    prompt: list[int]
    target: list[int]  # with its stop token, unless it was cut

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.target)


def join_turns(turns: Iterable[TurnIds], train_prompt: bool = False) -> tuple[TokenSequence, ...]:
    """A sequence for each turn, except that a turn joins the next where that one's prompt starts with all of it.

        prompt, target             ids             mask
        [1 2] [3 9]
        [1 2 3 9 4] [5 9]          1 2 3 9 4 5 9   0 0 1 1 0 1 1
        [1 2 8 4 5 9 6] [7 9]      1 2 8 4 ...     a sequence of its own: the template rewrote the first reply

    With `train_prompt`, the last sequence carries loss throughout.
    """
    sequences: list[TokenSequence] = []
    previous: list[int] = []
    for prompt, target in turns:
        ids = prompt + target
        mask = np.zeros(len(ids), np.bool_)
        mask[max(len(prompt), 1) :] = True  # a plain text may have no prompt, and nothing predicts its first token
        if sequences and prompt[: len(previous)] == previous:
            mask[: len(previous)] = sequences.pop().loss_mask
        sequences.append(TokenSequence(np.fromiter(ids, np.int32, len(ids)), mask))
        previous = ids
    if train_prompt:
        sequences[-1].loss_mask[1:] = True
    return tuple(sequences)


def check_ready_made(sequences: Iterable[TokenSequence], vocab_size: int) -> None:
    """Refuse a row's own token ids if this tokenizer lacks one of them, or if none is a target."""
    for ids, mask in sequences:
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        if len(outside):
            raise BadRow(
                f"input_ids holds {outside[0]}, but the tokenizer's ids run from 0 to {vocab_size - 1}; give the "
                "--model (and the --chat-template) that the row was tokenized with"
            )
        if not mask[1:].any():
            raise BadRow("the row has a sequence with no target after its first token; fix its loss_mask or labels")


def cut_ready_made(sequences: Iterable[TokenSequence], limit: int) -> tuple[TokenSequence, ...]:
    """Cut at the end, since nothing tells which of a prompt's ids are a template's markers."""
    cut = tuple(TokenSequence(ids[:limit], mask[:limit]) for ids, mask in sequences)
    if not all(mask.any() for _, mask in cut):
        raise BadRow(f"no target is among the first {limit} of the row's input_ids; shorten its prompt")
    return cut

"""The two sequences of a preference pair, which must answer one prompt."""

import numpy as np

from sftlib.data.example import BadRow, LeftOut, TokenSequence

Sequences = tuple[TokenSequence, ...]


def paired(chosen: Sequences, rejected: Sequences, *, is_text: bool, is_cut: bool) -> Sequences:
    """Give the chosen sequence and the rejected one. The prompt of two plain texts is their common start."""
    if len(chosen) > 1 or len(rejected) > 1:
        raise BadRow(
            "a reply has several turns, of which the chat template rewrites the earlier ones; end it after its first"
        )
    sides = [*chosen, *rejected]
    prompts = [ids[: mask.argmax()] for ids, mask in sides]
    if is_cut and not is_text:  # the longer reply has left its prompt less room
        prompt = min(prompts, key=len)
        sides = [_after(prompt, side) for side in sides]
    elif not np.array_equal(prompts[0], prompts[1]):
        raise BadRow("the chosen and the rejected reply follow different prompts; give both the same")

    better, worse = (side.input_ids for side in sides)
    length = min(len(better), len(worse))
    differing = np.flatnonzero(better[:length] != worse[:length])
    if not len(differing) and (len(better) == len(worse) or is_text):
        raise LeftOut("left out, as its two replies are equal" + " once they are cut" * is_cut)
    if is_text:
        sides = [TokenSequence(ids, mask & (np.arange(len(ids)) >= differing[0])) for ids, mask in sides]
    return tuple(sides)


def _after(prompt: np.ndarray, sequence: TokenSequence) -> TokenSequence:
    """The sequence with `prompt` in place of its own."""
    ids, mask = sequence
    start = mask.argmax()
    return TokenSequence(np.append(prompt, ids[start:]), np.append(np.zeros(len(prompt), np.bool_), mask[start:]))

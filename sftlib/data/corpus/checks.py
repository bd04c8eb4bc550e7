"""Find validation examples that are also trained on, and refuse to lose overlong examples unasked."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted
from sftlib.data.corpus.dataset import ConcatenatedSources, TokenizedDataset
from sftlib.data.corpus.selection import splittable_keys, telling_keys
from sftlib.errors import InputError, Ways

Indices = NDArray[np.int64]


def is_asked_in(train: TokenizedDataset, other: ConcatenatedSources, candidates: Indices) -> NDArray[np.bool_]:
    """For each of the `other` pool's `candidates`, whether an example that is trained on asks the same.

    Another question on the same passage does not, and neither does another reply to a prompt that most examples have.
    """
    pool, chosen = train.pool, train.chosen
    if train.weights:  # a source of weight 0 is only validated on
        chosen = chosen[np.array(train.weights)[pool.source_numbers(chosen)] > 0]

    def column(values: Any) -> np.ndarray:  # which openings are stock depends on both sides
        return np.concatenate([values(pool)[chosen], values(other)[candidates]])

    prompts = telling_keys(column(ConcatenatedSources.prompt_keys))
    keys = splittable_keys(prompts, column(lambda part: part.column("group_key")))
    questions = column(lambda part: part.column("question_key"))
    keys = np.where(questions != 0, questions, keys)
    return np.isin(keys[len(chosen) :], keys[: len(chosen)])


def is_trained_on(train: TokenizedDataset, other: TokenizedDataset) -> set[str]:
    """The places of those of the `other` examples, overlong ones included, that ask what `train` does."""
    is_asked = is_asked_in(train, other.pool, other.chosen)
    return {other.pool.place(int(index)) for index in other.chosen[is_asked]}


def require_fitting(pool: ConcatenatedSources, chosen: Indices, role: str) -> None:
    """Refuse to go on without training examples that the user has not given up, or with no example at all.

    An overlong validation example is left out of the loss, is still scored, and is counted wherever that is shown.
    """
    settings, fits = pool.sources[0].settings, pool.fits[chosen]
    has_passages = any("squad" in source.reading.kinds for source in pool.sources)
    if settings.overlong == "windows" and role == "training" and not has_passages:
        raise InputError(
            f"--overlong windows is for questions on a passage, in SQuAD's layout and with no --prompt-template, but "
            f"the data is read as {pool.sources[0].reading.format}",
            {"To cut long examples": {"overlong": "truncate"}, "To leave them out": {"overlong": "skip"}},
        )
    may_skip = settings.overlong in ("skip", "truncate") or settings.has_old_rules or role != "training"
    if not fits.all() and (settings.overlong == "error" or not may_skip or not fits.any()):
        raise overlong_refusal(pool, chosen, role)


def overlong_refusal(pool: ConcatenatedSources, chosen: Indices, role: str) -> InputError:
    encoder, policy = pool.sources[0].encoder, pool.sources[0].settings.overlong
    overlong, lengths = chosen[~pool.fits[chosen]], pool.column("length")
    longest = int(lengths[overlong].max())
    positions = encoder.position_limit or longest
    cause = (
        f"{len(overlong):,} of {counted(len(chosen), f'{role} example')} {'is' if len(overlong) == 1 else 'are'} over "
        f"the limit of {encoder.max_length:,} tokens, with {lengths[overlong].sum() / lengths[chosen].sum():.0%} of "
        f"the tokens. The first is {pool.place(int(overlong[0]))}, and the longest has {longest:,}"
    )
    ways: Ways = {}
    if longest <= positions:
        ways["To keep them whole"] = {"max_length": longest}
    else:
        cause += f", where the model has {positions:,} positions"
    kinds = {kind for source, own in pool.by_source(overlong) if len(own) for kind in source.reading.kinds}
    if kinds == {"squad"} and policy != "windows":
        ways["To read a long passage in parts"] = {"overlong": "windows"}
    if policy != "truncate":
        ways["To cut them"] = {"overlong": "truncate"}
    if len(overlong) < len(chosen):
        ways["To leave them out"] = {"overlong": "skip"}
    return InputError(cause, ways)

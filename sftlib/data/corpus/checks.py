"""Warn of validation examples that are also trained on, and decide what happens to overlong examples."""

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted
from sftlib.data.corpus.dataset import ConcatenatedSources, TokenizedDataset
from sftlib.data.corpus.selection import telling_keys
from sftlib.data.encoding import Encoder
from sftlib.errors import InputError

TOLERATED_PERCENT = 10  # of the examples, skipped without --overlong being given
_SKIP = "--overlong skip leaves them out"


def compare_train_and_val(
    pool: ConcatenatedSources, chosen: NDArray[np.int64], val_pool: ConcatenatedSources, val_chosen: NDArray[np.int64]
) -> tuple[list[str], list[str]]:
    """What the validation examples have in common with the training examples: lines for the summary, and warnings."""
    # Which openings are stock depends on all the data, so both sides go under one index.
    held_out = val_pool is pool
    if held_out:
        prompts = pool.prompt_keys()
        val = val_chosen
    else:
        prompts = np.concatenate([pool.prompt_keys(), val_pool.prompt_keys()])
        val = val_chosen + len(pool.everything)
    keys = telling_keys(prompts)
    is_trained_on = np.isin(keys[val], keys[chosen])
    shares_opening = np.isin(prompts[val, 0], prompts[chosen, 0])

    lines, warnings = [], []
    only_opening = int((shares_opening & ~is_trained_on).sum())
    if only_opening:
        lines.append(f"  sharing only a stock opening with the training data: {counted(only_opening, 'conversation')}")
    overlap = int(is_trained_on.sum())
    if overlap:
        warnings.append(_overlap_warning(overlap, len(val), held_out))
    return lines, warnings


def is_trained_on(train: TokenizedDataset, other: TokenizedDataset) -> set[str]:
    """The place of each of `other`'s examples, overlong ones included, whose prompt or passage `train` has."""
    keys = telling_keys(np.concatenate([train._pool.prompt_keys(), other._pool.prompt_keys()]))
    trained = train._kept
    if train.weights:  # a source of weight 0 is only validated on
        trained = trained[np.array(train.weights)[train.sources] > 0]
    is_shared = np.isin(keys[other._chosen + len(train._pool.everything)], keys[trained])
    return {other._pool.place(index) for index in other._chosen[is_shared].tolist()}


def _overlap_warning(overlap: int, total: int, held_out: bool) -> str:
    if held_out:
        fix = "Most of the data has one prompt, so --val-fraction split it by reply"
    else:
        fix = "Remove them from one of the two, or split one data set with --val-fraction, which keeps them apart"
    verb = "has" if overlap == 1 else "have"
    return (
        f"training and validation data overlap: {overlap:,} of {counted(total, 'validation example')} "
        f"{verb} a prompt, passage or text that is trained on, so validation will look better than it is. {fix}"
    )


def check_overlong(
    pool: ConcatenatedSources, chosen: NDArray[np.int64], *, training: bool, may_lose_all: bool = False
) -> list[str]:
    """Refuse a loss of examples that the user has not accepted, and return warnings about the rest.

    `may_lose_all` is for examples whose prompts can still be scored by generation.
    """
    policy = pool.sources[0].settings.overlong
    role = "training" if training else "validation"
    if policy == "error":
        for source in pool.sources:
            if source.reading.first_overlong:
                explanation = _explain_overlong(pool, pool.everything, "example")
                raise InputError(f"{source.reading.first_overlong}, and --overlong is error. {explanation}; {_SKIP}")

    if policy == "windows" and training and not any("squad" in source.reading.kinds for source in pool.sources):
        raise InputError(
            f"--overlong windows is for questions on a passage, in SQuAD's layout and with no --prompt-template, but "
            f"the data is read as {pool.sources[0].reading.format}; use --overlong truncate or skip"
        )

    fits = pool.fits[chosen]
    if not fits.any():
        explanation = _explain_overlong(pool, chosen, "example")
        if may_lose_all:
            return [f"no example fits whole, so there is no loss to measure. {explanation}"]
        raise InputError(f"no {role} example is usable. {explanation}")
    if policy in ("skip", "truncate"):  # the user has said what to do with them, which windows do only for passages
        return []
    if _too_many(fits):
        explanation = _explain_overlong(pool, chosen, f"{role} example")
        if training:
            raise InputError(f"{explanation}; {_SKIP}")
        return [f"{explanation}. The loss leaves out what is overlong"]

    # A small source can be lost whole while the total looks fine.
    warnings = []
    for source, part in pool.by_source(chosen):
        if _too_many(pool.fits[part]):
            warnings.append(_explain_overlong(pool, part, f"{role} example", of=f" of {source.reading.name}"))
    return warnings


def _explain_overlong(pool: ConcatenatedSources, part: NDArray[np.int64], noun: str, of: str = "") -> str:
    """How many of the examples `part` are overlong, and the flags that would keep them."""
    first = pool.sources[0]
    overlong = part[~pool.fits[part]]
    fixes = [_longer_limits(pool.column("length")[part], len(overlong), first.encoder)]
    has_passages = any("squad" in source.reading.kinds and len(own) for source, own in pool.by_source(overlong))
    if has_passages and not first.encoder.has_windows:
        fixes.append("--overlong windows reads a long passage in parts")
    if first.settings.overlong != "truncate":
        fixes.append("--overlong truncate cuts them")

    share = f"{len(overlong):,} of {counted(len(part), noun)}{of} ({len(overlong) / len(part):.1%})"
    verb = "is" if len(overlong) == 1 else "are"
    return f"{share} {verb} over the limit of {first.encoder.max_length} tokens: {'; '.join(fixes)}"


def _longer_limits(lengths: np.ndarray, overlong: int, encoder: Encoder) -> str:
    """The values of --max-length that would keep more examples, and that the model has the positions for."""
    longest = int(lengths.max())
    positions = encoder.position_limit or longest
    # A few outliers can ask for far more than the rest, so also give the limit that loses only the tolerated share.
    tolerated = len(lengths) * TOLERATED_PERCENT // 100
    enough_for_most = int(np.sort(lengths)[len(lengths) - 1 - tolerated])
    if longest <= positions:
        them = "it" if overlong == 1 else "them all"
        fix = f"--max-length {longest} would keep {them}"
        if encoder.max_length < enough_for_most < longest:
            fix += f" ({enough_for_most} would keep {100 - TOLERATED_PERCENT}%)"
        return fix
    fix = f"the longest has {longest:,}, and the model only {positions:,} positions"
    gained = np.count_nonzero((encoder.max_length < lengths) & (lengths <= positions))
    if gained:
        fix += f"; --max-length {positions} would keep {gained:,} more"
    return fix


def _too_many(fits: NDArray[np.bool_]) -> bool:
    return 100 * int(np.count_nonzero(~fits)) > TOLERATED_PERCENT * len(fits)

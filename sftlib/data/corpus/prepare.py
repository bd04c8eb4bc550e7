"""From the data settings to the examples that a run trains and validates on.

Each source is encoded whole, and cached. Holding out validation data, skipping overlong examples and drawing subsets
then only choose indices into the `Pool` of encoded sources, so another seed or subset encodes nothing again.
"""

import os
from dataclasses import dataclass

import numpy as np

from sftlib.console import counted, tell, warn
from sftlib.data.corpus import summary
from sftlib.data.corpus.dataset import Indices, Pool, TokenizedDataset
from sftlib.data.corpus.encoded import EncodedSource
from sftlib.data.corpus.examples import open_readers, unbalanced
from sftlib.data.corpus.selection import hold_out, splittable_keys, take_balanced, take_groups
from sftlib.data.encoding import Encoder
from sftlib.data.example import Kind
from sftlib.data.formats.example_reader import readers_for
from sftlib.data.readers.sources import Source
from sftlib.data.readers.train_val_sources import evaluation_sources
from sftlib.errors import InputError, Ways
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import as_mapping


@dataclass(frozen=True)
class PreparedData:
    train: TokenizedDataset
    val: TokenizedDataset | None
    kinds: tuple[Kind, ...]  # of the training examples
    warnings: list[str]
    pool: Pool  # all that was read for training, before any was skipped, held out or left out
    lines: list[str]  # the summary: what was read and what was chosen

    def summary(self) -> list[str]:
        return list(self.lines)


def prepare(
    settings: DataSettings, encoder: Encoder, seed: int, *, offline: bool = False, sources: list[Source] | None = None
) -> PreparedData:
    """Read, encode and choose. Every rank calls this by itself: one encodes, and the others wait on a file lock."""
    # Every source is opened before any is encoded, so that a misspelt name does not wait for a long job.
    readers, val_readers = open_readers(settings, offline, sources)
    pool = val_pool = Pool([EncodedSource(reader, encoder) for reader in readers])
    lines, warnings = summary.source_lines("Data", pool), summary.source_warnings(pool)

    for_training, for_validation, origin = pool.everything, pool.everything[:0], ""
    if settings.val_fraction is not None:
        keys = splittable_keys(pool.column("prompt_keys"), pool.column("group_key"))
        is_held_out = hold_out(keys, settings.val_fraction, seed)
        for_training, for_validation = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        origin = f"held out by --val-fraction {settings.val_fraction}"
    elif val_readers:
        val_pool = Pool([EncodedSource(reader, encoder) for reader in val_readers])
        for_validation = val_pool.everything
        origin = "" if settings.val_data or settings.val_split else "from the data's own validation split"
        lines += summary.source_lines("Validation data", val_pool)
        warnings += summary.source_warnings(val_pool)

    train = _training_data(pool, for_training, settings, seed)
    lines.append(summary.choice_line("Training", train, int(pool.fits[for_training].sum()), "--max-train", ""))
    if settings.balance_by:
        lines.append(summary.balance_line(settings.balance_by, train))

    val = None
    if len(for_validation):
        unseen, overlap_lines = _unseen(val_pool, for_validation, train, settings)
        val = _validation_data(val_pool, unseen, settings, seed)
        if val.overlong and (settings.overlong == "error" or not len(val)):
            raise summary.overlong_refusal(val_pool, val.chosen, "validation", settings.overlong)
        val.is_mixed |= train.is_mixed  # so that it is plain which source the loss is of
        lines += [summary.choice_line("Validation", val, len(unseen), "--max-val", origin), *overlap_lines]
    else:
        lines.append("Validation: none; give --val-data or --val-fraction to measure progress")

    if not settings.val_data:
        lines += summary.unvalidated_lines(train, val)
    lines += dict.fromkeys(f"Prompt: {encoder.prompt_format.describe(kind)}" for kind in pool.kinds)
    for own in map(as_mapping, settings.data):
        if template := own.get("prompt_template"):
            lines.append(f"  {own.get('name') or own['source']} has a prompt template of its own, {template!r}")
    if not settings.data:
        lines.append(summary.SAMPLE_NOTE)
    return PreparedData(train, val, pool.kinds, warnings, pool, lines)


def prepare_evaluation(
    settings: DataSettings, encoder: Encoder, seed: int, *, offline: bool = False
) -> TokenizedDataset:
    """Return `settings.data` as validation data. What was read, and any warning, goes to standard error.

    Where no example fits whole the data set is empty, but has its evaluation prompts, which may still fit.
    """
    readers = unbalanced(readers_for(evaluation_sources(settings, offline), settings))
    pool = Pool([EncodedSource(reader, encoder) for reader in readers])
    dataset = _validation_data(pool, pool.everything, settings, seed)
    if dataset.overlong and (settings.overlong == "error" or not (len(dataset) or pool.has_prompts)):
        raise summary.overlong_refusal(pool, dataset.chosen, "evaluation", settings.overlong)
    for line in summary.source_lines("Data", pool):
        tell(line)
    for warning in summary.source_warnings(pool):
        warn(warning)
    return dataset


def _training_data(pool: Pool, candidates: Indices, settings: DataSettings, seed: int) -> TokenizedDataset:
    """Draw --max-train examples in whole groups. No overlong example is lost unless the user has given it up."""
    if settings.overlong == "windows" and "squad" not in pool.kinds:
        raise InputError(
            f"--overlong windows is for questions on a passage, in SQuAD's layout and with no --prompt-template, but "
            f"the data is read as {pool.sources[0].format}",
            {"To cut long examples": {"overlong": "truncate"}, "To leave them out": {"overlong": "skip"}},
        )
    chosen = candidates[pool.fits[candidates]]
    may_skip = settings.overlong in ("skip", "truncate") or (settings.has_old_rules and settings.overlong != "error")
    if len(chosen) < len(candidates) and not (may_skip and len(chosen)):
        raise summary.overlong_refusal(pool, candidates, "training", settings.overlong)

    limit, weights = settings.max_train, settings.weights
    if settings.balance_by:
        chosen = chosen[take_balanced(pool.groups(chosen), pool.balance_values()[chosen], limit, seed)]
    elif limit and weights:
        chosen = chosen[take_balanced(pool.groups(chosen), pool.source_numbers(chosen), limit, seed, weights)]
    elif limit:
        chosen = chosen[take_groups(pool.groups(chosen), limit, seed)]
    train = TokenizedDataset(pool, chosen, weights)
    for number, weight in enumerate(weights or ()):
        if weight and number not in train.sources:
            raise InputError(
                f"{train.source_names[number]} has a weight, but no example left to train on; raise --max-train or "
                "--max-length, or give it the weight 0"
            )
    return train


def _validation_data(pool: Pool, candidates: Indices, settings: DataSettings, seed: int) -> TokenizedDataset:
    """Draw --max-val examples. Overlong ones take part, so that every model is scored on the same prompts."""
    return TokenizedDataset(pool, candidates[take_groups(pool.groups(candidates), settings.max_val, seed)])


def _unseen(
    pool: Pool, candidates: Indices, train: TokenizedDataset, settings: DataSettings
) -> tuple[Indices, list[str]]:
    """Return the candidates that are not trained on, and lines for the summary. A source named for both stays whole."""
    if pool is train.pool:  # they were held out
        return candidates, []
    is_seen = train.asks(pool, candidates)
    trained = [_identity(encoded) for encoded in train.pool.sources]
    in_both = [number for number, encoded in enumerate(pool.sources) if _identity(encoded) in trained]
    is_meant = np.isin(pool.source_numbers(candidates), in_both) | settings.has_old_rules
    is_left_out = is_seen & ~is_meant
    if is_left_out.all():
        ways: Ways = {"To hold out a tenth of the data": {"val_data": None, "val_split": None, "val_fraction": 0.1}}
        if settings.data and all(isinstance(name, str) for name in settings.data):
            same = {"val_data": list(settings.data), "val_split": settings.split}
            ways["To score the rows that are trained on"] = same
        cause = "every validation example is trained on too, so its scores would say nothing of new rows"
        raise InputError(cause, ways)
    lines = []
    if count := int((is_seen & is_meant).sum()):
        lines.append(f"  trained on too, so that their scores measure only recall: {counted(count, 'example')}")
    if count := int(is_left_out.sum()):
        first = pool.place(candidates[is_left_out][0])
        lines.append(f"  left out, as they are trained on too: {counted(count, 'example')}, the first at {first}")
    return candidates[~is_left_out], lines


def _identity(encoded: EncodedSource) -> object:
    """Return what is equal for the same rows of the same files, or of the same Python object."""
    given = encoded.source.own["source"]
    place = os.path.realpath(given) if isinstance(given, str | os.PathLike) else id(given)
    return place, encoded.inputs["source"]

"""From the data settings to the examples that a run trains and validates on."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sftlib.console import warn
from sftlib.data import summary
from sftlib.data.corpus import Corpus, Pool
from sftlib.data.encoded import EncodedSource
from sftlib.data.encoding import Encoder
from sftlib.data.example import BadRow, Example, Kind
from sftlib.data.intake import BadRows, Intake, counted, group_key
from sftlib.data.overlong import check_overlong
from sftlib.data.selection import hold_out, number_groups, take_balanced, take_groups
from sftlib.data.sides import evaluation_sources, training_sources, validation_sources
from sftlib.data.sources import Source
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings


@dataclass(frozen=True)
class PreparedData:
    train: Corpus
    val: Corpus | None
    kinds: tuple[Kind, ...]  # of the training examples
    warnings: list[str]
    pool: Pool  # all that was read for training, before any was skipped, held out or left out
    lines: list[str]

    def summary(self) -> list[str]:
        return list(self.lines)


def prepare(settings: DataSettings, encoder: Encoder, seed: int, *, offline: bool = False) -> PreparedData:
    """Read, encode and choose. Every rank calls this by itself: one encodes, and the others wait on a file lock."""
    _refuse_clashes(settings)
    # Every source is opened before any is encoded, so that a misspelt name does not wait for a long job.
    sources = training_sources(settings, offline)
    val_sources = validation_sources(settings, sources, offline)

    pool = Pool([EncodedSource(source, settings, encoder) for source in sources])
    lines, warnings = summary.source_lines("Data", pool), summary.bad_row_warnings(pool)
    val_pool, candidates, val_candidates, origin = pool, pool.everything, pool.everything[:0], ""
    if settings.val_fraction is not None:
        held = hold_out(pool.column("group_key"), settings.val_fraction, seed)
        candidates, val_candidates = np.flatnonzero(~held), np.flatnonzero(held)
        origin = f"held out by --val-fraction {settings.val_fraction}"
    elif val_sources:
        val_pool = _validation_pool(val_sources, settings, encoder)
        val_candidates = val_pool.everything
        origin = "" if settings.val_data or settings.val_split else "from the data's own validation split"
        lines += summary.source_lines("Validation data", val_pool)
        warnings += summary.bad_row_warnings(val_pool)

    warnings += check_overlong(pool, candidates, training=True)
    candidates = candidates[pool.fits[candidates]]
    chosen = _choose_training(pool, candidates, settings, seed)
    train, val = Corpus(pool, chosen), None
    lines.append(summary.choice_line("Training", train, len(candidates), "--max-train", ""))
    if settings.balance_by:
        lines.append(summary.balance_line(settings.balance_by, pool, chosen))
    if len(val_candidates):
        val_chosen = _choose_validation(val_pool, val_candidates, settings, seed)
        warnings += check_overlong(val_pool, val_chosen, training=False)
        warnings += _overlap(pool.column("group_key")[chosen], val_pool.column("group_key")[val_chosen])
        val = Corpus(val_pool, val_chosen)
        lines.append(summary.choice_line("Validation", val, len(val_candidates), "--max-val", origin))
    else:
        lines.append("Validation: none; give --val-data or --val-fraction to measure progress")

    kinds = tuple(dict.fromkeys(kind for source in pool.sources for kind in source.reading.kinds))
    lines += dict.fromkeys(f"Prompt: {encoder.prompt_format.describe(kind)}" for kind in kinds)
    lines += [] if settings.data else [summary.SAMPLE_NOTE]
    return PreparedData(train, val, kinds, warnings, pool, lines)


def prepare_evaluation(settings: DataSettings, encoder: Encoder, seed: int, *, offline: bool = False) -> Corpus:
    """`settings.data` as validation data. What was read, and any warning, goes to standard error."""
    pool = _validation_pool(evaluation_sources(settings, offline), settings, encoder)
    chosen = _choose_validation(pool, pool.everything, settings, seed)
    warnings = summary.bad_row_warnings(pool) + check_overlong(pool, chosen, training=False)
    for line in summary.source_lines("Data", pool):
        summary.tell(line)
    for warning in warnings:
        warn(warning)
    return Corpus(pool, chosen)


def examples(settings: DataSettings, seed: int, *, offline: bool = False) -> Iterator[Example]:
    """The examples that `prepare_evaluation` chooses, with the same ids, read without a tokenizer."""
    found = _read(dataclasses.replace(settings, balance_by=None), offline)
    if not settings.max_val:
        return found
    every = list(found)
    keys = np.array([group_key(example) for example in every], np.uint64)
    groups = number_groups(keys, np.array([bool(example.passage) for example in every]))
    return (every[index] for index in take_groups(groups, settings.max_val, seed))


def _read(settings: DataSettings, offline: bool) -> Iterator[Example]:
    rows = 0
    for source in evaluation_sources(settings, offline):
        bad, before = BadRows(), rows
        for _, place, example, _ in Intake(source, settings):
            rows += 1
            if isinstance(example, BadRow):
                bad.add(f"{place}: {example}")
                bad.enforce(settings)
            else:
                yield dataclasses.replace(example, id=str(rows)) if example.id is None else example
        if bad.count == rows - before:
            raise InputError(f"{source.name} has no usable example; {bad.warnings('it')[0]}")
        for note in source.notes:
            summary.tell(note)
        for warning in bad.warnings(source.name):
            warn(warning)


def _refuse_clashes(settings: DataSettings) -> None:
    if settings.val_fraction is not None and (settings.val_data or settings.val_split):
        other = "--val-data" if settings.val_data else "--val-split"
        raise InputError(f"--val-fraction and {other} each choose the validation data; give only one of them")
    if settings.balance_by and not settings.max_train:
        raise InputError(f"--balance-by {settings.balance_by} shares out --max-train, which is not given; add it")


def _validation_pool(sources: list[Source], settings: DataSettings, encoder: Encoder) -> Pool:
    unbalanced = dataclasses.replace(settings, balance_by=None)  # validation rows need not have that field
    return Pool([EncodedSource(source, unbalanced, encoder) for source in sources])


def _choose_training(pool: Pool, candidates: NDArray[np.int64], settings: DataSettings, seed: int) -> NDArray[np.int64]:
    if not settings.max_train:
        return candidates
    groups = pool.groups(candidates)
    if settings.balance_by:
        return candidates[take_balanced(groups, pool.balance_values()[1][candidates], settings.max_train, seed)]
    return candidates[take_groups(groups, settings.max_train, seed)]


def _choose_validation(
    pool: Pool, candidates: NDArray[np.int64], settings: DataSettings, seed: int
) -> NDArray[np.int64]:
    """Overlong examples take part in the draw, so that every model is scored on the same questions."""
    return candidates[take_groups(pool.groups(candidates), settings.max_val, seed)]


def _overlap(train_keys: NDArray[np.uint64], val_keys: NDArray[np.uint64]) -> list[str]:
    seen = int(np.isin(val_keys, train_keys).sum())
    if not seen:
        return []
    return [
        f"training and validation data overlap: {seen:,} of {counted(len(val_keys), 'validation example')} "
        "are trained on, or share a passage with one that is, so validation will look better than it is. "
        "Give separate --val-data, or split the data with --val-fraction"
    ]

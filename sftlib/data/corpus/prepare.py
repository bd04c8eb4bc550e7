"""From the data settings to the examples that a run trains and validates on.

Each source is encoded whole, and cached. Holding out validation data, skipping overlong examples and drawing subsets
then only choose indices into the encoded sources, so another seed or subset encodes nothing again.

The sources, laid end to end, are called the pool. `chosen` and `candidates` are ascending indices into one.
"""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted, tell, warn
from sftlib.data.corpus import summary
from sftlib.data.corpus.checks import is_asked_in, overlong_refusal, require_fitting
from sftlib.data.corpus.dataset import ConcatenatedSources, TokenizedDataset
from sftlib.data.corpus.encoded import EncodedSource
from sftlib.data.corpus.keys import group_key
from sftlib.data.corpus.selection import (
    hold_out,
    number_groups,
    splittable_keys,
    take_balanced,
    take_groups,
    telling_keys,
)
from sftlib.data.encoding import Encoder
from sftlib.data.example import Example, Kind, LeftOut
from sftlib.data.formats.example_reader import BadRows, ExampleReader, readers_for
from sftlib.data.readers.sources import Source
from sftlib.data.readers.train_val_sources import evaluation_sources, training_sources, validation_sources
from sftlib.errors import InputError, Ways
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import as_mapping


@dataclass(frozen=True)
class PreparedData:
    train: TokenizedDataset
    val: TokenizedDataset | None
    kinds: tuple[Kind, ...]  # of the training examples
    warnings: list[str]
    pool: ConcatenatedSources  # all that was read for training, before any was skipped, held out or left out
    lines: list[str]  # the summary: what was read and what was chosen

    def summary(self) -> list[str]:
        return list(self.lines)


@dataclass(frozen=True)
class _Candidates:
    """The examples from which those for training, or those for validation, are chosen."""

    pool: ConcatenatedSources
    indices: NDArray[np.int64]  # into the pool, ascending
    origin: str = ""  # for the summary


def prepare(settings: DataSettings, encoder: Encoder, seed: int, *, offline: bool = False) -> PreparedData:
    """Read, encode and choose. Every rank calls this by itself: one encodes, and the others wait on a file lock."""
    refuse_clashes(settings)
    return prepare_sources(training_sources(settings, offline), settings, encoder, seed, offline=offline)


def prepare_sources(
    sources: list[Source], settings: DataSettings, encoder: Encoder, seed: int, *, offline: bool = False
) -> PreparedData:
    """`prepare`, for a caller that has called `refuse_clashes` and opened the training sources already."""
    # Every source is opened before any is encoded, so that a misspelt name does not wait for a long job.
    val_sources = validation_sources(settings, sources, offline)

    readers = readers_for(sources + val_sources, settings)
    pool = ConcatenatedSources([EncodedSource(reader, encoder) for reader in readers[: len(sources)]])
    lines = summary.source_lines("Data", pool)
    warnings = summary.source_warnings(pool)

    for_training = pool.everything
    for_validation = None
    if settings.val_fraction is not None:
        keys = splittable_keys(telling_keys(pool.prompt_keys()), pool.column("group_key"))
        is_held_out = hold_out(keys, settings.val_fraction, seed)
        for_training = np.flatnonzero(~is_held_out)
        origin = f"held out by --val-fraction {settings.val_fraction}"
        for_validation = _Candidates(pool, np.flatnonzero(is_held_out), origin)
    elif val_sources:
        val_pool = _encode_for_validation(readers[len(sources) :], encoder)
        was_asked_for = settings.val_data or settings.val_split
        origin = "" if was_asked_for else "from the data's own validation split"
        for_validation = _Candidates(val_pool, val_pool.everything, origin)
        lines += summary.source_lines("Validation data", val_pool)
        warnings += summary.source_warnings(val_pool)

    require_fitting(pool, for_training, "training")
    fitting = for_training[pool.fits[for_training]]
    chosen = _choose_training(pool, fitting, settings, seed)
    train = TokenizedDataset(pool, chosen, settings.weights)
    _require_weighted_sources(train)
    lines.append(summary.choice_line("Training", train, len(fitting), "--max-train", ""))
    if settings.balance_by:
        lines.append(summary.balance_line(settings.balance_by, pool, chosen))

    val = None
    if for_validation and len(for_validation.indices):
        val_pool = for_validation.pool
        unseen, overlap_lines = _unseen(for_validation, train, settings)
        val_chosen = _choose_validation(val_pool, unseen, settings, seed)
        require_fitting(val_pool, val_chosen, "validation")
        val = TokenizedDataset(val_pool, val_chosen)
        val.is_mixed |= train.is_mixed  # so that it is plain which source the loss is of
        lines.append(summary.choice_line("Validation", val, len(unseen), "--max-val", for_validation.origin))
        lines += overlap_lines
    else:
        lines.append("Validation: none; give --val-data or --val-fraction to measure progress")

    if not settings.val_data:
        lines += _sources_without_validation(train, val)
    kinds = _kinds_in(pool)
    lines += dict.fromkeys(f"Prompt: {encoder.prompt_format.describe(kind)}" for kind in kinds)
    for own in map(as_mapping, settings.data):
        if template := own.get("prompt_template"):
            lines.append(f"  {own.get('name') or own['source']} has a prompt template of its own, {template!r}")
    if not settings.data:
        lines.append(summary.SAMPLE_NOTE)
    return PreparedData(train, val, kinds, warnings, pool, lines)


def _unseen(
    candidates: _Candidates, train: TokenizedDataset, settings: DataSettings
) -> tuple[NDArray[np.int64], list[str]]:
    """The candidates that are not trained on, with lines for the summary. A source named for both stays whole."""
    pool, indices = candidates.pool, candidates.indices
    if pool is train.pool:  # they were held out
        return indices, []
    is_seen = is_asked_in(train, pool, indices)
    trained = [_identity(encoded) for encoded in train.pool.sources]
    in_both = [number for number, encoded in enumerate(pool.sources) if _identity(encoded) in trained]
    is_meant = np.isin(pool.source_numbers(indices), in_both) | settings.has_old_rules
    lines = []
    if count := int((is_seen & is_meant).sum()):
        lines.append(f"  trained on too, so that their scores measure only recall: {counted(count, 'example')}")
    is_left_out = is_seen & ~is_meant
    if is_left_out.all():
        ways: Ways = {"To hold out a tenth of the data": {"val_data": None, "val_split": None, "val_fraction": 0.1}}
        if settings.data and all(isinstance(name, str) for name in settings.data):
            ways["To score the rows that are trained on"] = {
                "val_data": list(settings.data),
                "val_split": settings.split,
            }
        raise InputError(
            "every validation example is trained on too, so its scores would say nothing of new rows", ways
        )
    if count := int(is_left_out.sum()):
        first = pool.place(int(indices[is_left_out][0]))
        lines.append(f"  left out, as they are trained on too: {counted(count, 'example')}, the first at {first}")
    return indices[~is_left_out], lines


def _identity(encoded: EncodedSource) -> tuple[Any, ...]:
    """Equal for the same rows of the same files, or of the same Python object."""
    given = encoded.source.own["source"]
    place = os.path.realpath(given) if isinstance(given, str | os.PathLike) else id(given)
    return place, encoded.inputs["source"]


def _sources_without_validation(train: TokenizedDataset, val: TokenizedDataset | None) -> list[str]:
    """A line where some sources are validated and others not, or one is neither validated nor trained on."""
    validated = {val.source_names[number] for number in np.unique(val.sources)} if val else set()
    weights = dict(zip(train.source_names, train.weights or (), strict=False))
    names = [name for name in train.source_names if name not in validated and (validated or weights.get(name) == 0)]
    if not names:
        return []
    return [f"  none from {' or '.join(names)}; give each source a val_split, or a --val-fraction that is large enough"]


def _kinds_in(pool: ConcatenatedSources) -> tuple[Kind, ...]:
    """Each kind of example once, in the order of the sources."""
    kinds = []
    for source in pool.sources:
        kinds += source.reading.kinds
    return tuple(dict.fromkeys(kinds))


def prepare_evaluation(
    settings: DataSettings, encoder: Encoder, seed: int, *, offline: bool = False
) -> TokenizedDataset:
    """`settings.data` as validation data. What was read, and any warning, goes to standard error.

    Where no example fits whole the data set is empty, but has its evaluation prompts, which may still fit.
    """
    pool = _encode_for_validation(readers_for(evaluation_sources(settings, offline), settings), encoder)
    chosen = _choose_validation(pool, pool.everything, settings, seed)
    has_prompts = any(source.has_prompts for source in pool.sources)
    fits = pool.fits[chosen]
    if not fits.all() and (settings.overlong == "error" or not (fits.any() or has_prompts)):
        raise overlong_refusal(pool, chosen, "evaluation")
    for line in summary.source_lines("Data", pool):
        tell(line)
    for warning in summary.source_warnings(pool):
        warn(warning)
    return TokenizedDataset(pool, chosen)


def examples(settings: DataSettings, seed: int, *, offline: bool = False) -> Iterator[Example]:
    """The examples that `prepare_evaluation` chooses, with the same ids, read without a tokenizer."""
    return examples_of(evaluation_sources(settings, offline), settings, seed)


def examples_of(sources: list[Source], settings: DataSettings, seed: int) -> Iterator[Example]:
    """`examples`, for a caller that has opened the sources already."""
    found = _read(sources, dataclasses.replace(settings, balance_by=None))
    if not settings.max_val:
        return found
    every = list(found)
    keys = np.array([group_key(example) for example in every], np.uint64)
    groups = number_groups(keys, np.array([bool(example.passage) for example in every]))
    return (every[index] for index in take_groups(groups, settings.max_val, seed))


def _read(sources: list[Source], settings: DataSettings) -> Iterator[Example]:
    """The usable examples. One with no id gets its row's number, counted across the sources, bad rows included."""
    rows = 0
    for reader in readers_for(sources, settings):
        source = reader.source
        bad = BadRows()
        usable = 0
        for _, place, example, _ in reader.read():
            rows += 1
            if isinstance(example, Example):
                usable += 1
                yield dataclasses.replace(example, id=str(rows)) if example.id is None else example
            elif not isinstance(example, LeftOut):
                bad.add(f"{place}: {example}")
                bad.enforce(settings)
        if not usable:
            raise InputError(bad.why_none_is_left(source.name))
        for note in source.notes:
            tell(note)
        for warning in bad.warnings(source.name):
            warn(warning)


def refuse_clashes(settings: DataSettings) -> None:
    if settings.val_fraction is not None and (settings.val_data or settings.val_split):
        other = "--val-data" if settings.val_data else "--val-split"
        raise InputError(f"--val-fraction and {other} each choose the validation data; give only one of them")
    has_own_split = any("val_split" in as_mapping(item) for item in settings.data)
    if has_own_split and (settings.val_data or settings.val_fraction is not None):
        other = "--val-data" if settings.val_data else "--val-fraction"
        raise InputError(f"a source's val_split and {other} each choose the validation data; give only one of them")
    if settings.balance_by and not settings.max_train:
        raise InputError(f"--balance-by {settings.balance_by} shares out --max-train, which is not given; add it")


def _encode_for_validation(readers: list[ExampleReader], encoder: Encoder) -> ConcatenatedSources:
    """Encode without --balance-by, whose field validation rows need not have."""
    encoded = []
    for reader in readers:
        unbalanced = dataclasses.replace(reader.settings, balance_by=None)
        encoded.append(EncodedSource(ExampleReader(reader.source, unbalanced), encoder))
    return ConcatenatedSources(encoded)


def _choose_training(
    pool: ConcatenatedSources, candidates: NDArray[np.int64], settings: DataSettings, seed: int
) -> NDArray[np.int64]:
    """Draw --max-train examples in whole groups, so that the questions on a passage can still share it."""
    if not settings.max_train:
        return candidates
    groups = pool.groups(candidates)
    if settings.balance_by:
        _, values = pool.balance_values()
        return candidates[take_balanced(groups, values[candidates], settings.max_train, seed)]
    if settings.weights:
        sources = pool.source_numbers(candidates)
        return candidates[take_balanced(groups, sources, settings.max_train, seed, settings.weights)]
    return candidates[take_groups(groups, settings.max_train, seed)]


def _require_weighted_sources(train: TokenizedDataset) -> None:
    for number, weight in enumerate(train.weights or ()):
        if weight and number not in train.sources:
            raise InputError(
                f"{train.source_names[number]} has a weight, but no example left to train on; raise --max-train or "
                "--max-length, or give it the weight 0"
            )


def _choose_validation(
    pool: ConcatenatedSources, candidates: NDArray[np.int64], settings: DataSettings, seed: int
) -> NDArray[np.int64]:
    """Draw --max-val examples. Overlong ones take part, so that every model is scored on the same prompts."""
    return candidates[take_groups(pool.groups(candidates), settings.max_val, seed)]

"""From the data settings to the examples that a run trains and validates on.

Each source is encoded whole, and cached. Holding out validation data, skipping overlong examples and drawing subsets
then only choose indices into the `Pool` of encoded sources, so another seed or subset encodes nothing again.
"""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted, tell, warn
from sftlib.data.corpus.dataset import Indices, Pool, TokenizedDataset
from sftlib.data.corpus.encoded import EncodedSource
from sftlib.data.corpus.examples import open_readers, unbalanced
from sftlib.data.corpus.selection import hold_out, splittable_keys, take_balanced, take_groups
from sftlib.data.encoding import Encoder
from sftlib.data.example import Kind
from sftlib.data.formats.reader import readers_for
from sftlib.data.readers.sources import Source, evaluation_sources
from sftlib.errors import InputError, Ways
from sftlib.hashing import hashed
from sftlib.settings.data import DataSettings
from sftlib.settings.sources import as_mapping

SAMPLE_NOTE = (
    "The bundled sample is a small model-written set in SQuAD's layout. "
    "To train on real SQuAD, add --data rajpurkar/squad"
)
NAMED_VALUES = 8  # of the --balance-by field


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
    lines, warnings = _source_lines("Data", pool), _source_warnings(pool)

    for_training, for_validation, origin = pool.everything, pool.everything[:0], ""
    if settings.val_fraction is not None:
        is_held_out = hold_out(_held_out_together(pool, settings.val_fraction), settings.val_fraction, seed)
        for_training, for_validation = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        origin = f"held out by --val-fraction {settings.val_fraction}"
    elif val_readers:
        val_pool = Pool([EncodedSource(reader, encoder) for reader in val_readers])
        for_validation = val_pool.everything
        origin = "" if settings.val_data or settings.val_split else "from the data's own validation split"
        lines += _source_lines("Validation data", val_pool)
        warnings += _source_warnings(val_pool)
        if val_pool.has_preferences and not pool.has_preferences:
            raise InputError(
                f"{val_pool.sources[0].source.name} has preference pairs, and the training data has none; validate on "
                "other data, or name the reply to score with --response-column"
            )

    train = _training_data(pool, for_training, settings, seed)
    lines.append(choice_line("Training", train, int(pool.fits[for_training].sum()), "--max-train", ""))
    if settings.balance_by:
        lines.append(_balance_line(settings.balance_by, train))

    val = None
    if len(for_validation):
        unseen, overlap_lines = _unseen(val_pool, for_validation, train, settings)
        val = _validation_data(val_pool, unseen, settings, seed)
        if val.overlong and (settings.overlong == "error" or not len(val)):
            raise _overlong_refusal(val_pool, val.chosen, "validation", settings.overlong)
        val.is_mixed |= train.is_mixed  # so that it is plain which source the loss is of
        lines += [choice_line("Validation", val, len(unseen), "--max-val", origin), *overlap_lines]
    else:
        lines.append("Validation: none; give --val-data or --val-fraction to measure progress")

    if not settings.val_data:
        lines += _unvalidated_lines(train, val)
    prompts = {kind: encoder.prompt_format.describe(kind) for kind in pool.kinds}
    if pool.has_preferences and "text" in prompts:
        prompts["text"] = "what both replies start with, as plain text and in no chat template"
    lines += dict.fromkeys(f"Prompt: {words}" for words in prompts.values())
    for own in map(as_mapping, settings.data):
        if template := own.get("prompt_template"):
            lines.append(f"  {own.get('name') or own['source']} has a prompt template of its own, {template!r}")
    if not settings.data:
        lines.append(SAMPLE_NOTE)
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
        raise _overlong_refusal(pool, dataset.chosen, "evaluation", settings.overlong)
    for line in _source_lines("Data", pool):
        tell(line)
    for warning in _source_warnings(pool):
        warn(warning)
    return dataset


def _held_out_together(pool: Pool, fraction: float) -> NDArray[np.uint64]:
    """Return a key for each example. A text file is one document, if there are enough of them to hold one out."""
    keys = splittable_keys(pool.column("prompt_keys"), pool.column("group_key"))
    for number, source in enumerate(pool.sources):
        if source.has_prose and len(source.source.origins) * fraction >= 1 and not pool.has_old_rules:
            keys[pool.starts[number] : pool.starts[number + 1]] = hashed(source.table.column("origin"), number)
    return keys


def _training_data(pool: Pool, candidates: Indices, settings: DataSettings, seed: int) -> TokenizedDataset:
    """Draw --max-train examples in whole passages. No overlong example is lost unless the user has given it up."""
    if settings.overlong == "windows" and {"squad", "text"}.isdisjoint(pool.kinds):
        raise InputError(
            "--overlong windows is for plain text, and for questions on a passage in SQuAD's layout with no "
            f"--prompt-template, but the data is read as {pool.sources[0].format}",
            {"To cut long examples": {"overlong": "truncate"}, "To leave them out": {"overlong": "skip"}},
        )
    if settings.system and not pool.has_prompts:
        cause = f"--system goes before a prompt, but the data is read as {pool.sources[0].format}, which has none"
        raise InputError(cause, {"To train without it": {"system": None}})
    chosen = candidates[pool.fits[candidates]]
    may_skip = settings.overlong in ("skip", "truncate") or (settings.has_old_rules and settings.overlong != "error")
    if len(chosen) < len(candidates) and not (may_skip and len(chosen)):
        raise _overlong_refusal(pool, candidates, "training", settings.overlong)

    limit, weights = settings.max_train, settings.weights
    if settings.balance_by:
        chosen = chosen[take_balanced(pool.passages(chosen), pool.balance_values()[chosen], limit, seed)]
    elif limit and weights:
        chosen = chosen[take_balanced(pool.passages(chosen), pool.source_numbers(chosen), limit, seed, weights)]
    elif limit:
        chosen = chosen[take_groups(pool.passages(chosen), limit, seed)]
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
    return TokenizedDataset(pool, candidates[take_groups(pool.passages(candidates), settings.max_val, seed)])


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


def _source_lines(label: str, pool: Pool) -> list[str]:
    """Return a line for each source, in which every row read is kept, skipped or bad, then the reader's notes."""
    lines = []
    for source in pool.sources:
        truncated, lengths, kept_lengths = map(source.table.column, ("truncated", "length", "longest"))
        kept, cut = np.count_nonzero(kept_lengths), np.count_nonzero(truncated)
        counts = [f"{source.rows_read:,} read", f"{kept - source.further_parts:,} kept"]
        if source.further_parts:
            counts[-1] += f" (the long ones in parts, which makes {kept:,} examples)"
        if cut and source.encoder.has_windows:
            counts[-1] += f" ({cut:,} cut into windows)"
        elif cut:
            lost = int((lengths - kept_lengths)[truncated].sum())
            counts[-1] += f" ({cut:,} truncated, by {counted(lost, 'token')} in all)"
        if kept < len(lengths):
            counts.append(f"{len(lengths) - kept:,} skipped as over {source.encoder.max_length} tokens")
        if source.left_out:
            counts.append(f"{source.left_out:,} left out")
        if source.bad.count:
            counts.append(f"{source.bad.count:,} skipped as bad")
        lines.append(f"{label}: {source.source.name}, as {source.format}: {', '.join(counts)}")
        lines += [f"  {note}" for note in source.notes]
    return lines


def _source_warnings(pool: Pool) -> list[str]:
    return [warning for encoded in pool.sources for warning in encoded.bad.warnings(encoded.source.name)]


def choice_line(label: str, dataset: TokenizedDataset, available: int, flag: str, origin: str) -> str:
    """Return "Training: 80 examples in 16 groups, 9,000 tokens (4.0% targets), drawn by --max-train from 500".

    `flag` is the one that chose among the `available` examples. `origin` ends the line, and may be empty.
    """
    line = f"{label}: {counted(len(dataset), 'pair' if dataset.has_preferences else 'example')}"
    groups = int(dataset.groups.max()) + 1
    if groups < len(dataset):
        line += f" in {counted(groups, 'group')}"
    parts = [line, f"{dataset.tokens:,} tokens ({dataset.target_tokens / dataset.tokens:.1%} targets)"]
    if dataset.overlong:
        parts.append(f"and {dataset.overlong:,} overlong")
    if len(dataset) + dataset.overlong < available:
        parts.append(f"drawn by {flag} from {available:,}")
    if origin:
        parts.append(origin)
    return ", ".join(parts)


def _balance_line(field: str, train: TokenizedDataset) -> str:
    """Say how many of the examples have each value of the --balance-by field."""
    values = train.pool.balance_values()
    _, firsts = np.unique(values, return_index=True)
    counts = np.bincount(values[train.chosen], minlength=len(firsts))
    shares = []
    for first, count in zip(firsts[:NAMED_VALUES], counts, strict=False):
        source, within = train.pool.locate(first)
        shares.append(f"{count:,} {source.table.texts(within).balance_value[:30]!r}")
    if len(firsts) > NAMED_VALUES:
        shares.append(f"and {counted(len(firsts) - NAMED_VALUES, 'more value')}")
    return f"  balanced by {field}: {', '.join(shares)}"


def _unvalidated_lines(train: TokenizedDataset, val: TokenizedDataset | None) -> list[str]:
    """Say where some sources are validated and others not, or one is neither validated nor trained on."""
    validated = {val.source_names[number] for number in np.unique(val.sources)} if val else set()
    weights = dict(zip(train.source_names, train.weights or (), strict=False))
    names = [name for name in train.source_names if name not in validated and (validated or weights.get(name) == 0)]
    if not names:
        return []
    return [f"  none from {' or '.join(names)}; give each source a val_split, or a --val-fraction that is large enough"]


def _overlong_refusal(pool: Pool, chosen: Indices, role: str, policy: str | None) -> InputError:
    encoder = pool.encoder
    overlong, lengths = chosen[~pool.fits[chosen]], pool.column("length")
    longest = int(lengths[overlong].max())
    positions = encoder.position_limit or longest
    cause = (
        f"{len(overlong):,} of {counted(len(chosen), f'{role} example')} {'is' if len(overlong) == 1 else 'are'} over "
        f"the limit of {encoder.max_length:,} tokens, with {lengths[overlong].sum() / lengths[chosen].sum():.0%} of "
        f"the tokens. The first is {pool.place(overlong[0])}, and the longest has {longest:,}"
    )
    ways: Ways = {}
    if longest <= positions:
        ways["To keep them whole"] = {"max_length": longest}
    else:
        cause += f", where the model has {positions:,} positions"
    kinds = {kind for source, own in pool.by_source(overlong) if len(own) for kind in source.kinds}
    if pool.has_preferences:  # a reply is judged whole
        kinds.clear()
    if kinds == {"squad"} and policy != "windows":
        ways["To read a long passage in parts"] = {"overlong": "windows"}
    if kinds == {"text"} and policy == "error":
        ways["To train on them in parts"] = {"overlong": "windows"}
    if policy != "truncate":
        ways["To cut them"] = {"overlong": "truncate"}
    if len(overlong) < len(chosen):
        ways["To leave them out"] = {"overlong": "skip"}
    return InputError(cause, ways)

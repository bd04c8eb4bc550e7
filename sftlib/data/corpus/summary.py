"""The lines that tell a user what was read and what was chosen, or why the examples do not fit."""

import numpy as np

from sftlib.console import counted
from sftlib.data.corpus.dataset import Indices, Pool, TokenizedDataset
from sftlib.errors import InputError, Ways

SAMPLE_NOTE = (
    "The bundled sample is a small model-written set in SQuAD's layout. "
    "To train on real SQuAD, add --data rajpurkar/squad"
)
NAMED_VALUES = 8  # of the --balance-by field


def source_lines(label: str, pool: Pool) -> list[str]:
    """Return a line for each source, in which every row read is kept, skipped or bad, then the reader's notes."""
    lines = []
    truncated, lengths, kept_lengths = (pool.column(name) for name in ("truncated", "length", "longest"))
    for source, part in pool.by_source(pool.everything):
        kept = int(pool.fits[part].sum())
        cut = int(truncated[part].sum())
        counts = [f"{source.rows_read:,} read", f"{kept:,} kept"]
        if cut and source.encoder.has_windows:
            counts[-1] += f" ({cut:,} cut into windows)"
        elif cut:
            lost = int((lengths - kept_lengths)[part][truncated[part]].sum())
            counts[-1] += f" ({cut:,} truncated, by {counted(lost, 'token')} in all)"
        if kept < len(part):
            counts.append(f"{len(part) - kept:,} skipped as over {source.encoder.max_length} tokens")
        if source.left_out:
            counts.append(f"{source.left_out:,} left out")
        if source.bad.count:
            counts.append(f"{source.bad.count:,} skipped as bad")
        lines.append(f"{label}: {source.source.name}, as {source.format}: {', '.join(counts)}")
        lines += [f"  {note}" for note in source.notes]
    return lines


def source_warnings(pool: Pool) -> list[str]:
    return [warning for encoded in pool.sources for warning in encoded.bad.warnings(encoded.source.name)]


def choice_line(label: str, dataset: TokenizedDataset, available: int, flag: str, origin: str) -> str:
    """Return "Training: 80 examples in 16 groups, 9,000 tokens (4.0% targets), drawn by --max-train from 500".

    `flag` is the one that chose among the `available` examples. `origin` ends the line, and may be empty.
    """
    line = f"{label}: {counted(len(dataset), 'example')}"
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


def balance_line(field: str, train: TokenizedDataset) -> str:
    """Say how many of the examples have each value of the --balance-by field."""
    values = train.pool.balance_values()
    _, firsts = np.unique(values, return_index=True)
    counts = np.bincount(values[train.chosen], minlength=len(firsts))
    shares = []
    for first, count in zip(firsts[:NAMED_VALUES], counts, strict=False):
        source, within = train.pool.locate(first)
        shares.append(f"{count:,} {source.table.texts(within)[2][:30]!r}")
    if len(firsts) > NAMED_VALUES:
        shares.append(f"and {counted(len(firsts) - NAMED_VALUES, 'more value')}")
    return f"  balanced by {field}: {', '.join(shares)}"


def unvalidated_lines(train: TokenizedDataset, val: TokenizedDataset | None) -> list[str]:
    """Say where some sources are validated and others not, or one is neither validated nor trained on."""
    validated = {val.source_names[number] for number in np.unique(val.sources)} if val else set()
    weights = dict(zip(train.source_names, train.weights or (), strict=False))
    names = [name for name in train.source_names if name not in validated and (validated or weights.get(name) == 0)]
    if not names:
        return []
    return [f"  none from {' or '.join(names)}; give each source a val_split, or a --val-fraction that is large enough"]


def overlong_refusal(pool: Pool, chosen: Indices, role: str, policy: str | None) -> InputError:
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
    if kinds == {"squad"} and policy != "windows":
        ways["To read a long passage in parts"] = {"overlong": "windows"}
    if policy != "truncate":
        ways["To cut them"] = {"overlong": "truncate"}
    if len(overlong) < len(chosen):
        ways["To leave them out"] = {"overlong": "skip"}
    return InputError(cause, ways)

"""The lines that tell a user what was read and what was chosen."""

import numpy as np
from numpy.typing import NDArray

from sftlib.console import counted
from sftlib.data.corpus.dataset import ConcatenatedSources, TokenizedDataset

SAMPLE_NOTE = (
    "The bundled sample is a small model-written set in SQuAD's layout. "
    "To train on real SQuAD, add --data rajpurkar/squad"
)
NAMED_VALUES = 8  # of the --balance-by field


def source_lines(label: str, pool: ConcatenatedSources) -> list[str]:
    """A line for each source, in which every row read is kept, skipped or bad, then the reader's notes."""
    lines = []
    truncated, lengths, kept_lengths = (pool.column(name) for name in ("truncated", "length", "longest"))
    for source, part in pool.by_source(pool.everything):
        reading = source.reading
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
        if reading.left_out:
            counts.append(f"{reading.left_out:,} left out")
        if reading.bad.count:
            counts.append(f"{reading.bad.count:,} skipped as bad")
        lines.append(f"{label}: {reading.name}, as {reading.format}: {', '.join(counts)}")
        lines += [f"  {note}" for note in reading.notes]
    return lines


def source_warnings(pool: ConcatenatedSources) -> list[str]:
    warnings = []
    for source in pool.sources:
        warnings += source.reading.bad.warnings(source.reading.name)
    return warnings


def choice_line(label: str, dataset: TokenizedDataset, available: int, flag: str, origin: str) -> str:
    """A line such as "Training: 80 examples in 16 groups, 9,000 tokens (4.0% targets), drawn by --max-train from 500".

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


def balance_line(field: str, pool: ConcatenatedSources, chosen: NDArray[np.int64]) -> str:
    """How many of the examples `chosen` have each value of the --balance-by field."""
    names, values = pool.balance_values()
    counts = np.bincount(values[chosen], minlength=len(names))
    shares = [f"{count:,} {name[:30]!r}" for name, count in zip(names[:NAMED_VALUES], counts, strict=False)]
    if len(names) > NAMED_VALUES:
        shares.append(f"and {counted(len(names) - NAMED_VALUES, 'more value')}")
    return f"  balanced by {field}: {', '.join(shares)}"

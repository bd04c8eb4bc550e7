"""The pages that `sftlib data` shows. The data's text goes through `printable` into `Text`, so it is never markup."""

import itertools
import json
import math
import re
from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from sftlib.console import columns, counted, printable, shortened
from sftlib.data.batching.sampler import StepSource
from sftlib.data.batching.tree import tree_size
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.corpus.prepare import PreparedData
from sftlib.data.encoding import Encoder
from sftlib.data.example import TokenSequence
from sftlib.settings.data import StepSettings

TARGET_STYLE = "bold green"
SHOWN_CHARACTERS = 300  # at each end of a long stretch of text
SHOWN_TARGET = 70  # characters, in the list of a step's rows
SHOWN_SEQUENCES = 4  # of one example
SIDES = ("chosen", "rejected")
BINS = 8
BAR_WIDTH = 40  # characters of the longest bar
MEASURED_STEPS = 200  # most steps that prefix sharing is counted over


def render(prepared: PreparedData, encoder: Encoder, steps: StepSettings, *, show: int, full: bool) -> str:
    """Write `show` examples with their target tokens marked, a histogram of lengths, and the summary."""
    console = Console(soft_wrap=True, markup=False, emoji=False, highlight=False)
    marks, bar = ("⟦", "⟧"), "█"
    if console.options.ascii_only:
        marks, bar = ("[[", "]]"), "#"
    blocks = [
        *_examples(prepared.train, encoder.tokenizer, show, marks, full),
        _histogram(prepared, encoder.max_length, bar),
        Text(printable("\n".join([*prepared.summary(), _sharing(prepared.train, steps)]))),
    ]
    with console.capture() as page:
        console.print(Text("\n\n").join(blocks))
    return page.get()


def _examples(
    dataset: TokenizedDataset, tokenizer: PreTrainedTokenizerBase, show: int, marks: tuple[str, str], full: bool
) -> Iterator[Text]:
    """Give the examples to show, spread from the first to the last, so that several sources are all seen."""
    if show:
        learns = "to prefer the chosen" if dataset.has_preferences else "to produce the"
        yield Text.assemble(f"The model learns {learns} ", ("target tokens".join(marks), TARGET_STYLE), ".")
    for index in dataset.spread(min(show, len(dataset))):
        sequences = dataset.sequences(index)
        shown = sequences if full else sequences[:SHOWN_SEQUENCES]
        for number, sequence in enumerate(shown, 1):
            title = f"Example {index + 1:,} of {len(dataset):,}"
            if dataset.has_preferences:
                title += f", {SIDES[number - 1]}"
            elif len(sequences) > 1:
                title += f", sequence {number} of {len(sequences)}"
            sizes = f"{counted(len(sequence.input_ids), 'token')}, {counted(int(sequence.loss_mask.sum()), 'target')}"
            yield Text.assemble((f"{title}: {sizes}", "bold"), "\n", _marked(sequence, tokenizer, marks, full))
        if len(shown) < len(sequences):
            yield Text(f"and {counted(len(sequences) - len(shown), 'more sequence')}; --full shows them", "dim")


def _marked(sequence: TokenSequence, tokenizer: PreTrainedTokenizerBase, marks: tuple[str, str], full: bool) -> Text:
    """Write the sequence's text with its targets between `marks`. Unless `full`, a long stretch loses its middle."""
    text = Text()
    for span, is_target in _spans(sequence, tokenizer):
        hidden = len(span) - 2 * SHOWN_CHARACTERS
        if hidden > SHOWN_CHARACTERS and not full:
            span = f"{span[:SHOWN_CHARACTERS]} (... {hidden:,} characters not shown ...) {span[-SHOWN_CHARACTERS:]}"
        span = _without_marks(printable(span), marks)
        if is_target:
            text.append(span.join(marks), TARGET_STYLE)
        else:
            text.append(span)
    return text


def _without_marks(text: str, marks: tuple[str, str]) -> str:
    """The data's own marks are spelt out, or parted by a backslash, so that they do not pass for a target's."""
    if marks[0].isascii():
        return re.sub(r"([\[\]])(?=\1)", r"\1\\", text)  # [[ becomes [\[
    return re.sub("|".join(marks), lambda mark: ascii(mark.group())[1:-1], text)  # ⟦ becomes \u27e6


def _spans(sequence: TokenSequence, tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, bool]]:
    """Give each stretch of targets or of context as text, and whether it is a target."""
    ids = sequence.input_ids.tolist()
    mask = sequence.loss_mask
    changes = np.flatnonzero(mask[1:] != mask[:-1]) + 1

    def decoded(part: list[int]) -> str:
        return str(tokenizer.decode(part, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    before = ""
    for start, end in itertools.pairwise([0, *changes.tolist(), len(ids)]):
        # Decoded behind what precedes it, as a tokenizer may drop the space that a text starts with.
        whole = decoded(ids[:end])
        if whole.startswith(before):
            yield whole[len(before) :], bool(mask[start])
        else:  # the new tokens changed the earlier text, as when they complete a character's bytes
            yield decoded(ids[start:end]), bool(mask[start])
        before = whole


def _histogram(prepared: PreparedData, limit: int, bar: str) -> Text:
    """Draw equal ranges of length from the shortest example to the longest, then those skipped as over `limit`."""
    lengths = prepared.train.lengths
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // BINS + 1
    labels = [f"{first:,} to {min(first + width - 1, longest):,}" for first in range(shortest, longest + 1, width)]
    counts = np.bincount((lengths - shortest) // width).tolist()
    skipped = prepared.pool.column("length")[~prepared.pool.fits]
    if len(skipped):
        labels.append(f"over {limit:,}")
        counts.append(len(skipped))

    label_width, count_width = max(map(len, labels)), len(f"{max(counts):,}")
    text = Text.assemble((f"Length in tokens (median {np.median(lengths):,.0f})", "bold"))
    for label, count in zip(labels, counts, strict=True):
        text.append(f"\n  {label:>{label_width}}  {count:>{count_width},} ")
        colour = "red" if label.startswith("over") else "cyan"
        text.append(bar * math.ceil(BAR_WIDTH * count / max(counts)), colour)  # up, so that one example shows
    if len(skipped):
        text.append(f" skipped; the longest has {skipped.max():,}")
    return text


def _sharing(dataset: TokenizedDataset, steps: StepSettings) -> str:
    """Say what prefix trees save, measured on the run's own first steps, as only a step's examples can share."""
    source = StepSource(dataset, steps)
    epoch = source.steps_in(1)
    measured = min(epoch, MEASURED_STEPS)
    apart = 0  # tokens computed if each sequence runs on its own
    shared = 0  # and if each step is one prefix tree
    for step in range(measured):
        sequences = source.sequences(step)
        apart += sum(tree_size([sequence]) for sequence in sequences)
        shared += tree_size(sequences)
    scope = f"an epoch of {counted(epoch, 'step')}"
    if measured < epoch:
        scope = f"the first {measured} steps of {scope}"
    return (
        f"Sharing: {scope} computes {counted(shared, 'token')} instead of {apart:,} ({1 - shared / apart:.1%} fewer)\n"
        "  these counts leave out each sequence's last token, which is predicted but never fed in"
    )


def as_row(dataset: TokenizedDataset, index: int) -> dict[str, object]:
    """An example's ids and masks, as a row that is itself valid --data."""
    written = [sequence.as_json() for sequence in dataset.sequences(index)]
    return dict(zip(SIDES, written, strict=True)) if dataset.has_preferences else {"sequences": written}


def step_lines(source: StepSource, step: int, *, as_json: bool, full: bool) -> Iterator[str]:
    """List the rows of one step, which counts from 1, as in the metrics."""
    dataset, indices = source.dataset, source.indices(step - 1).tolist()
    if as_json:
        for index in indices:
            row = {"source": dataset.source_name(index), "place": dataset.place(index)}
            yield json.dumps(row | as_row(dataset, index)) + "\n"
        return
    rows = [["Row", "Tokens", "Targets", "Target"]]
    for index in indices:
        sequences = dataset.sequences(index)
        target = " ".join(dataset.encoder.tokenizer.decode(ids[mask]) for ids, mask in sequences).strip()
        if not full:
            target = shortened(target, SHOWN_TARGET)
        tokens = sum(len(ids) for ids, _ in sequences)
        rows.append([dataset.place(index), f"{tokens:,}", f"{dataset.targets[index]:,}", target])
    yield f"Step {step}: {counted(len(indices), 'example')}, {counted(int(dataset.targets[indices].sum()), 'target')}\n"
    yield columns(rows) + "\n"

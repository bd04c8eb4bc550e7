"""`sftlib data --step N`: the rows of one step."""

import json
from collections.abc import Iterator

from sftlib.console import columns, counted, shortened
from sftlib.data.batching.steps import StepSource

SHOWN_CHARACTERS = 70  # of a row's target


def step_lines(source: StepSource, step: int, *, as_json: bool, full: bool) -> Iterator[str]:
    """`step` counts from 1, as in the metrics."""
    dataset, indices = source.dataset, source.indices(step - 1).tolist()
    if as_json:
        for index in indices:
            written = [sequence.as_json() for sequence in dataset.sequences(index)]
            row = {"source": dataset.source_name(index), "place": dataset.place(index), "sequences": written}
            yield json.dumps(row) + "\n"
        return
    rows = [["Row", "Tokens", "Targets", "Target"]]
    for index in indices:
        sequences = dataset.sequences(index)
        target = " ".join(dataset.encoder.tokenizer.decode(ids[mask]) for ids, mask in sequences).strip()
        if not full:
            target = shortened(target, SHOWN_CHARACTERS)
        tokens = sum(len(ids) for ids, _ in sequences)
        rows.append([dataset.place(index), f"{tokens:,}", f"{dataset.targets[index]:,}", target])
    yield f"Step {step}: {counted(len(indices), 'example')}, {counted(int(dataset.targets[indices].sum()), 'target')}\n"
    yield columns(rows) + "\n"

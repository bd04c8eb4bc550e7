"""Measure what an export's rounding has lost: its loss on a few examples, beside that of the weights as trained."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from sftlib.checkpoint import layout
from sftlib.checkpoint.portable import PROBES
from sftlib.checkpoint.verify import load_plain
from sftlib.console import counted, say
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.encoding import load_tokenizer
from sftlib.errors import first_line

Sample = list[tuple[list[int], list[int]]]  # each sequence's ids, and the places of its targets

EXAMPLES = 16
LONGEST = 512  # tokens of one sequence, from its end
MOST_WORK = 3e11  # weights times tokens, after which no further sequence is run; a few seconds on a CPU
ALLOWED_SHARE, ALLOWED_NATS = 0.02, 0.01  # the loss may rise by the larger of these, beyond chance


@dataclass(frozen=True)
class Lost:
    trained: float  # the loss before the rounding
    exported: float
    chance: float  # three standard errors of their difference

    @property
    def is_too_much(self) -> bool:
        return not self.exported - self.trained <= max(ALLOWED_SHARE * self.trained, ALLOWED_NATS) + self.chance

    def __str__(self) -> str:
        return f"a loss of {self.exported:.4f}, against {self.trained:.4f} as trained"


def sample_of(dataset: TokenizedDataset) -> Sample:
    sample = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, EXAMPLES).astype(int)):
        ids, mask = dataset.sequences(index)[0]
        end = np.flatnonzero(mask)[-1] + 1
        start = max(0, end - LONGEST)
        sample.append((ids[start:end].tolist(), (np.flatnonzero(mask[start + 1 : end]) + 1).tolist()))
    return sample


def saved_sample(source: Path) -> Sample:
    """That of the run which `source` lies in. It is empty if there is none."""
    run = layout.run_of(source)
    try:
        return json.loads((run / layout.SAMPLE).read_bytes()) if run else []
    except (OSError, ValueError):
        return []


def measure(trained: Path, exported: Path, sample: Sample, trust_remote_code: bool) -> Lost | None:
    """Both are model folders, and run in fp32 on the CPU. None, with a line that says why, if they cannot."""
    weights = sum(path.stat().st_size for path in layout.weight_files(exported)) // 2
    if 5 * weights > psutil.virtual_memory().available:
        say("What the rounding has lost is not measured, as the host's memory does not hold the model in fp32.")
        return None
    what = "the run's own rows" if sample else "test texts"
    try:
        sample = _affordable(sample or _test_texts(exported, trust_remote_code), weights)
        before, after = (
            _losses(load_plain(folder, trust_remote_code, torch.float32), sample) for folder in (trained, exported)
        )
    except Exception as error:  # a model's own code may need a GPU, and that must not cost the export
        say(f"What the rounding has lost is not measured, as the model does not run on the CPU ({first_line(error)}).")
        return None
    chance = 3 * (after - before).std(correction=0) / len(before) ** 0.5
    lost = Lost(before.mean().item(), after.mean().item(), chance.item())
    say(f"Rounded to 16 bits, the model has {lost}, on {counted(len(before), 'token')} of {what}.")
    return lost


def _test_texts(folder: Path, trust_remote_code: bool) -> Sample:
    tokenizer = load_tokenizer(str(folder), trust_remote_code=trust_remote_code, offline=True)
    return [(ids, list(range(1, len(ids)))) for ids in tokenizer(list(PROBES))["input_ids"]]


def _affordable(sample: Sample, weights: int) -> Sample:
    tokens_before = np.cumsum([0, *(len(ids) for ids, _ in sample)])
    return [sequence for sequence, tokens in zip(sample, tokens_before, strict=False) if tokens * weights < MOST_WORK]


@torch.no_grad()
def _losses(model: Any, sample: Iterable[tuple[list[int], list[int]]]) -> Tensor:
    """Of each target."""
    losses = []
    for ids, places in sample:
        tokens, targets = torch.tensor(ids), torch.tensor(places)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, targets - 1]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), tokens[targets], reduction="none"))
    return torch.cat(losses)

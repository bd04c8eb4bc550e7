"""Turn the compute settings' `auto` into values that all ranks share."""

import re
from typing import Any

import numpy as np
import torch

from sftlib.console import say
from sftlib.data.corpus import Corpus
from sftlib.data.packing import Packer
from sftlib.model import hardware
from sftlib.model.budget import default_budget
from sftlib.model.network import Network
from sftlib.model.placement import Placement
from sftlib.model.probe import PACKINGS, choose_packing
from sftlib.ranks import Ranks
from sftlib.settings.execution import ComputeSettings

_PACKINGS_IN_WORDS = {
    "tree": "prefix trees, so shared text is computed once",
    "flat": "flat, with no padding and no sharing",
    "none": "none; padded batches",
}


def settle(settings: ComputeSettings, recorded: dict[str, Any], placement: Placement, ranks: Ranks) -> dict[str, Any]:
    """What the user gave, else what a checkpoint `recorded`, else what suits the machine. Sets up the process too."""
    device = placement.device
    automatic = {
        "precision": "bf16" if all(ranks.gather(hardware.has_bf16(device))) else "fp32",
        "threads": min(ranks.gather(hardware.threads_per_rank(ranks))),
        "micro_batch_tokens": None,  # see `budget`
        "packing": PACKINGS[0],
    }
    given = {name: value for name in automatic if (value := getattr(settings, name)) not in (None, "auto")}
    chosen: dict[str, Any] = automatic | recorded | given
    torch.set_num_threads(chosen["threads"])
    if device.type == "cpu":
        hardware.tune_allocator(returns_memory=placement.sharded)
    if settings.deterministic:
        hardware.use_deterministic_kernels()
    return chosen


def budget(network: Network, settings: ComputeSettings, chosen: dict[str, Any], ranks: Ranks) -> int:
    """The one choice that needs the loaded model.

    A pack with more tokens than the model is wide has activations that outweigh the weights. Faulting those in for
    every pass would take as long as the pass, so then the heap is kept under FSDP too.
    """
    recomputes = settings.activation_checkpointing
    tokens = chosen["micro_batch_tokens"] or min(ranks.gather(default_budget(network, recomputes)))
    if network.placement.device.type == "cpu" and tokens > network.width and not recomputes:
        hardware.tune_allocator(returns_memory=False)
    return tokens


def sample_text(corpus: Corpus) -> np.ndarray:
    spread = np.linspace(0, len(corpus) - 1, 8).astype(int)
    return np.concatenate([corpus.sequences(index)[0].input_ids for index in spread])


def probe(
    network: Network, settings: ComputeSettings, chosen: dict[str, Any], corpora: list[Corpus], ranks: Ranks
) -> Packer:
    """Probe with the run's own text and lengths, from the chosen packing down, and say which passed and why."""
    first = PACKINGS.index(chosen["packing"])
    candidates = PACKINGS[first:] if settings.packing == "auto" else (settings.packing,)
    tokens, longest = sample_text(corpora[0]), max(corpus.longest for corpus in corpora)
    verdict = choose_packing(network, candidates, chosen["micro_batch_tokens"], tokens, longest, ranks)
    packer = verdict.packer
    how = "none; one sequence at a time" if packer.alone_above == 0 else _PACKINGS_IN_WORDS[packer.packing]
    say(f"Packing: {how}; up to {packer.budget:,} tokens a pass. It matches separate forward passes.")
    for packing, reason in verdict.refused.items():
        say(f"  not {packing if packing != 'none' else 'padded'}: {reason}")
    for line in verdict.attention:
        say(line)
    config = network.model.config.get_text_config().to_dict()
    for name in (name for name in config if re.fullmatch(r"att\w*drop\w*", name) and config[name] and network.kernels):
        say(f"  Training uses the slower dense mask, as the model's {name} is {config[name]} and not 0.")
    return packer

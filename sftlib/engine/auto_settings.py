"""Turn the compute settings' `auto` into values that all ranks share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sftlib.console import say, warn
from sftlib.data.batching.packing import Packer
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed import hardware
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine.packing_check import PACKINGS, CheckMemoryError, Verdict, attention_dropouts, choose_packing
from sftlib.errors import InputError
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.execution import ComputeSettings, Precision
from sftlib.settings.module import ModuleSettings
from sftlib.waiting import waiting_for

SMALLEST_CHECK = 128  # tokens; if so few run out of memory, it is not the micro-batch that is too large

_PACKINGS_IN_WORDS = {
    "tree": "prefix trees, so shared text is computed once",
    "fork": "forks of the model's cache, so a shared start is computed once",
    "flat": "flat, with no padding and no sharing",
    "none": "none, so batches are padded",
}


def resolve_auto_settings(
    settings: ComputeSettings, recorded: dict[str, Any], parallel: ParallelLayout, ranks: Ranks
) -> dict[str, Any]:
    """What the user gave, else what a checkpoint `recorded`, else what suits the machine. Sets up the process too."""
    device = parallel.device
    automatic = {
        "precision": _common_precision(ranks.gather(hardware.best_precision(device))),
        "threads": min(ranks.gather(hardware.threads_per_rank(ranks))),
        "micro_batch_tokens": None,  # depends on the model
        "packing": PACKINGS[0],
    }
    chosen: dict[str, Any] = automatic | recorded
    for name in automatic:
        given = getattr(settings, name)
        if given not in (None, "auto"):
            chosen[name] = given

    torch.set_num_threads(chosen["threads"])
    if device.type == "cpu":
        hardware.tune_allocator(returns_memory=parallel.sharded)
    if settings.deterministic:
        hardware.use_deterministic_kernels()
    return chosen


def _common_precision(best: list[Precision]) -> Precision:
    """What every rank has. A device with bf16 can do whatever one without it does."""
    for precision in best:
        if precision != "bf16":
            return precision
    return "bf16"


def spend_memory(wrapper: ModelWrapper, settings: ComputeSettings, tokens: int, has_room: Callable[[], bool]) -> None:
    """Let FSDP keep the heap and, if it `has_room`, the gathered weights, unless the run is set up to save memory.

    A micro-batch with more tokens than the model is wide has activations that outweigh the weights, and faulting those
    in for every pass would take as long as the pass.
    """
    is_frugal = settings.activation_checkpointing or tokens <= wrapper.width
    if wrapper.parallel.device.type == "cpu" and not is_frugal:
        hardware.tune_allocator(returns_memory=False)
    wrapper.keeps_gathered = not is_frugal and has_room()


def sample_text(dataset: TokenizedDataset) -> np.ndarray:
    """The tokens of 8 examples from across the data set, end to end, for the start-up checks to run on."""
    spread = np.linspace(0, len(dataset) - 1, 8).astype(int)
    return np.concatenate([dataset.sequences(index)[0].input_ids for index in spread])


@waiting_for("checking the packing")
def checked_packer(
    wrapper: ModelWrapper,
    settings: ModuleSettings,
    chosen: dict[str, Any],
    datasets: list[TokenizedDataset],
    ranks: Ranks,
    oom_size: int | None,
) -> Packer:
    """Run the packing check on the run's own text and lengths, and say what passed. All ranks must call this.

    If the check runs out of memory, `micro_batch_tokens` is lowered in `chosen`. `oom_size` is the size that an
    earlier start ran out with.
    """
    # A resumed run starts from the packing that its checkpoint recorded, and not from the fastest.
    first = PACKINGS.index(chosen["packing"])
    candidates = PACKINGS[first:] if settings.packing == "auto" else (settings.packing,)
    text = sample_text(datasets[0])
    longest = max(dataset.longest for dataset in datasets)
    asked = chosen["micro_batch_tokens"]
    no_forks = settings.why_no_forks
    if settings.packing == "fork" and no_forks:
        raise InputError(f"--packing fork cannot be used here: {no_forks}; drop one of them")
    say("Checking on the model itself how its examples can be packed.")
    while True:
        size = chosen["micro_batch_tokens"]
        try:
            verdict = choose_packing(
                wrapper, candidates, size, text, longest, ranks, no_forks=no_forks, first_size=oom_size or asked
            )
            break
        except CheckMemoryError:
            if size <= SMALLEST_CHECK:
                raise
        chosen["micro_batch_tokens"] //= 2
        torch.cuda.empty_cache()
    if chosen["micro_batch_tokens"] < asked:
        warn(
            f"out of memory in the packing check, so a micro-batch has up to {chosen['micro_batch_tokens']:,} tokens, "
            f"not {asked:,}; the gradient is the same, and checkpoints record that size"
        )
    _report(wrapper, verdict)
    return verdict.packer


def _report(wrapper: ModelWrapper, verdict: Verdict) -> None:
    """One line that says what is used, and under it one for each faster way that is not."""
    packer, dropouts = verdict.packer, attention_dropouts(wrapper)
    attention = "the model's own attention"
    if wrapper.kernels and not dropouts:
        names = ", ".join(kernel.name for kernel in wrapper.kernels.values())
        attention = f"fast attention ({names} kernel)"

    if packer.alone_above == 0:
        say("Packing: none, so each sequence runs alone.")
    else:
        say(
            f"Packing: {_PACKINGS_IN_WORDS[packer.name]}; up to {packer.micro_batch_tokens:,} tokens a micro-batch; "
            f"{attention}. The packing check passed."
        )
    for line in verdict.fallbacks():
        say(f"  {line}")
    if wrapper.kernels:
        for name, rate in dropouts.items():
            say(f"  Not using fast attention in training: the model's {name} is {rate} and not 0")

"""Make an `ExecutionPlan` that all ranks share: from the settings, a checkpoint's choices, the machine and the model.

Nothing here depends on timing or load, so the same run on the same machine always gets the same plan.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from sftlib.console import note, say, waiting_for, warn
from sftlib.data.corpus.cache import cache_folder
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed import hardware
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine.checks import CheckMemoryError
from sftlib.engine.packing_check import PACKINGS, choose_packing, with_teacher
from sftlib.errors import InputError
from sftlib.model.patches import noting_missing_kernels
from sftlib.model.plan import Choices, ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ComputeSettings, Packing
from sftlib.settings.run import ModuleSettings

SMALLEST_CHECK = 128  # tokens; if so few run out of memory, it is not the micro-batch that is too large


def first_plan(settings: ComputeSettings, earlier: Choices, parallel: ParallelLayout, ranks: Ranks) -> ExecutionPlan:
    """What the user gave, else what was chosen `earlier`, else what suits the machine. It sets up the process too."""
    on_cpu = parallel.device.type == "cpu"
    # A device with bf16 can do whatever one without it does.
    lesser = [best for best in ranks.gather(hardware.best_precision(parallel.device)) if best != "bf16"]
    precision = earlier.precision or (lesser[0] if lesser else "bf16")
    threads = min(ranks.gather(hardware.threads_per_rank(ranks)))
    plan = ExecutionPlan(
        precision=precision if settings.precision == "auto" else settings.precision,
        threads=settings.threads or earlier.threads or threads,
        micro_batch_tokens=settings.micro_batch_tokens or earlier.micro_batch_tokens or 0,
        on_gpu=not on_cpu,
        recomputes=on_cpu and not parallel.sharded,  # on a GPU that would be a larger share of the time
    )
    torch.set_num_threads(plan.threads)
    if on_cpu:
        hardware.tune_allocator(returns_memory=parallel.sharded)
    _keep_compiled_code()
    if settings.deterministic:
        hardware.use_deterministic_kernels()
    return plan


def _keep_compiled_code() -> None:
    """In sftlib's cache, as torch's default is a temporary folder, which a restart or the end of a job empties.

    Machines may share the cache, and code for one kind of processor can crash another, so each kind has a folder.
    """
    variable = "TORCHINDUCTOR_CACHE_DIR"
    if os.environ.get(variable) not in (None, default_cache_dir()):  # torch sets it to its default as it is imported
        return
    kind = xxhash.xxh3_64_hexdigest(repr(sorted(torch.cpu.get_capabilities().items())).encode())
    with suppress(OSError, InputError):  # a model can be run where there is no cache
        folder = cache_folder() / f"compiled-{os.getuid()}-{kind}"
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK):  # it holds code that will be run
            os.environ[variable] = str(folder)


def spending_memory(
    plan: ExecutionPlan, wrapper: ModelWrapper, settings: ComputeSettings, has_room: Callable[[int], bool]
) -> ExecutionPlan:
    """Let FSDP keep the heap and, if it `has_room`, the gathered weights, unless the run is set up to save memory.

    A micro-batch with more tokens than the model is wide has activations that outweigh the weights, and faulting those
    in for every pass would take as long as the pass.
    """
    if settings.activation_checkpointing or plan.micro_batch_tokens <= wrapper.width:
        return plan
    if wrapper.parallel.device.type == "cpu":
        hardware.tune_allocator(returns_memory=False)
    return replace(plan, keeps_gathered=has_room(plan.micro_batch_tokens))


def sample_text(dataset: TokenizedDataset) -> np.ndarray:
    """The tokens of 8 examples from across the data set, end to end, for the start-up checks to run on."""
    return np.concatenate([dataset.sequences(index)[0].input_ids for index in dataset.spread(8)])


@waiting_for("checking the packing")
def with_packing(
    plan: ExecutionPlan,
    wrapper: ModelWrapper,
    settings: ModuleSettings,
    earlier: Packing | None,
    datasets: list[TokenizedDataset],
    ranks: Ranks,
    teacher: ModelWrapper | None,
) -> ExecutionPlan:
    """Run the packing check on the run's own text and lengths, and say what passed. Every rank must call this."""
    # A resumed run starts from the packing that its checkpoint recorded, and not from the fastest.
    candidates = PACKINGS[PACKINGS.index(earlier or "tree") :] if settings.packing == "auto" else (settings.packing,)
    no_forks = "--router-aux-loss is taken over a single pass" if settings.router_aux_loss else None
    if settings.packing == "fork" and no_forks:
        raise InputError(f"--packing fork cannot be used here: {no_forks}; drop one of them")
    text, longest = sample_text(datasets[0]), max(dataset.longest for dataset in datasets)
    asked = plan.micro_batch_tokens
    note("Checking on the model itself how its examples can be packed.")
    while True:
        try:
            with noting_missing_kernels() as missing:
                choose = partial(choose_packing, tokens=text, longest=longest, ranks=ranks, no_forks=no_forks)
                verdict = choose(wrapper, plan, candidates)
                if teacher:
                    verdict = with_teacher(verdict, choose, wrapper, teacher, plan, candidates)
            break
        except CheckMemoryError:
            if plan.micro_batch_tokens <= SMALLEST_CHECK:
                raise
        plan = plan.after_out_of_memory(plan.micro_batch_tokens // 2)
        torch.cuda.empty_cache()
    if plan.micro_batch_tokens < asked:
        warn(
            f"out of memory in the packing check, so a micro-batch has up to {plan.micro_batch_tokens:,} tokens, "
            f"not {asked:,}; the gradient is the same, and checkpoints record that size"
        )
    packing, *reasons = verdict.in_words(wrapper)
    (note if verdict.plan.packer.name in ("tree", "fork") else say)(packing)  # the others are much slower
    for line in reasons:
        note(line)
    if missing and plan.on_gpu:  # they have no kernels for a CPU
        say(f"  Some layers run slow reference code; for their kernels, run: pip install {' '.join(sorted(missing))}")
    return verdict.plan


def packed_for_inference(
    plan: ExecutionPlan,
    wrapper: ModelWrapper,
    settings: ComputeSettings,
    texts: Sequence[Sequence[int] | np.ndarray],
    ranks: Ranks,
) -> ExecutionPlan:
    """Run the packing check on sequences like `texts`, for a model that is not to train."""
    candidates = PACKINGS if settings.packing == "auto" else (settings.packing,)
    sample, longest = np.concatenate(texts[:8]), max(map(len, texts))
    verdict = choose_packing(wrapper, plan, candidates, sample, longest, ranks, training=False)
    for line in verdict.fallbacks():
        say(line)
    return verdict.plan

"""Make an `ExecutionPlan` that all ranks share: from the settings, a checkpoint's choices, the machine and the model.

Nothing here depends on timing or load, so the same run on the same machine always gets the same plan.

Some architectures are silently wrong when packed, and which ones depends on the back end and the device too. So the
packing check tries each packing and attention kernel on the live model, with the checks of `checks.py`. Every rank runs
them together, and a failure on one counts for all.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from sftlib.console import note, say, waiting_for, warn
from sftlib.data.batching.packing import Packer, PassLayout, costs
from sftlib.data.corpus.cache import cache_folder
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.distributed import hardware
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine.checks import SHORT, Check, CheckMemoryError, ForkChecks, ModelChecks, run_check
from sftlib.errors import InputError
from sftlib.model.attention import kernels, masks
from sftlib.model.attention.masks import Kernel
from sftlib.model.patches import noting_missing_kernels
from sftlib.model.plan import EACH_ALONE, Choices, ExecutionPlan, HeadUse
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ComputeSettings, Packing
from sftlib.settings.run import ModuleSettings

SMALLEST_CHECK = 128  # tokens; if so few run out of memory, it is not the micro-batch that is too large
PACKINGS: tuple[Packing, ...] = ("tree", "fork", "flat", "none")  # the fastest first
# A tree that saves less than this share of its tokens is laid out flat, if that has a faster kernel.
LITTLE_SHARED = 0.1

_IN_WORDS = {
    "tree": "prefix trees",
    "fork": "forks of the model's cache",
    "flat": "flat packing",
    "none": "padded batches",
}
_IN_TRAINING = "fast attention in training"
_LEAN_HEAD_USES: dict[HeadUse, str] = {"chunked": "in chunks", "targets": "for the target tokens alone"}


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
    text, longest = sample_text(datasets[0]), max(dataset.longest for dataset in datasets)
    choose = partial(choose_packing, tokens=text, longest=longest, ranks=ranks, no_forks=no_forks)
    asked = plan.micro_batch_tokens
    note("Checking on the model itself how its examples can be packed.")
    while True:
        try:
            with noting_missing_kernels() as missing:
                verdict = choose(wrapper, plan, candidates)
                if teacher:
                    verdict = _with_teacher(verdict, choose, wrapper, teacher, plan)
            break
        except CheckMemoryError:
            if plan.micro_batch_tokens <= SMALLEST_CHECK:
                raise
        plan = plan.after_out_of_memory(plan.micro_batch_tokens // 2)
        torch.cuda.empty_cache()
    verdict.require(settings.packing, wrapper.source.name)
    if plan.micro_batch_tokens < asked:
        warn(
            f"out of memory in the packing check, so a micro-batch has up to {plan.micro_batch_tokens:,} tokens, "
            f"not {asked:,}; the gradient is the same, and checkpoints record that size"
        )
    is_shared = verdict.plan.packer.name in ("tree", "fork")  # the others are much slower
    (note if is_shared else say)(verdict.summary())
    for line in verdict.fallbacks():
        note(f"  {line}")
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
    verdict.require(settings.packing, wrapper.source.name)
    for line in verdict.fallbacks():
        say(line)
    return verdict.plan


@dataclass(frozen=True)
class Verdict:
    plan: ExecutionPlan
    refused: dict[str, str]  # each packing or other faster way that failed, and why

    def summary(self) -> str:
        packer, attention = self.plan.packer, "the model's own attention"
        if packer.alone_above == 0:
            return "Packing: none, so each sequence runs alone."
        if self.plan.kernels and _IN_TRAINING not in self.refused:
            attention = f"fast attention ({', '.join(kernel.name for kernel in self.plan.kernels.values())} kernel)"
        return (
            f"Packing: {_IN_WORDS[packer.name]}; up to {packer.micro_batch_tokens:,} tokens a micro-batch; "
            f"{attention}. The packing check passed."
        )

    def fallbacks(self) -> list[str]:
        return [f"Not using {_IN_WORDS.get(way, way)}: {why}" for way, why in self.refused.items()]

    def require(self, packing: Literal["auto", Packing], model: str) -> None:
        """Refuse a --packing that has not passed."""
        if packing not in ("auto", self.plan.packer.name):
            why = self.refused.get(packing) or self.refused["none"]  # a fork needs at least padding
            raise InputError(f"--packing {packing} would be wrong for {model}: {why}; use --packing auto")


def choose_packing(
    wrapper: ModelWrapper,
    plan: ExecutionPlan,
    candidates: tuple[Packing, ...],
    tokens: np.ndarray,
    longest: int,
    ranks: Ranks,
    *,
    training: bool = True,
    no_forks: str | None = None,
) -> Verdict:
    """`plan` with the first candidate that passes on all ranks, and with its use of the head and its kernels.

    `tokens` is some of the run's text, and `longest` the length of its longest sequence. `no_forks` is why the run's
    settings rule forks out, if they do.
    """
    packed_tokens = min(plan.micro_batch_tokens, masks.DENSE_MASK_TOKENS)
    rope_threshold = masks.rope_threshold(wrapper.model.config)
    longest = min(max(SHORT, longest), rope_threshold or sys.maxsize)  # past that threshold a sequence runs alone
    # Most models that fail do so on short sequences, so the long ones wait until a packing has passed.
    checks = ModelChecks(wrapper, tokens, min(longest, max(SHORT, packed_tokens)), packed_tokens)
    trials = _Trials(checks, longest, ranks, training, no_forks)
    plan = trials.with_leanest_head(replace(plan, head_use="whole", kernels={}))

    # What a fork leaves over is packed flat or padded, so those are tried for it.
    layouts: Sequence[PassLayout] = [packing for packing in candidates if packing != "fork"] or ["flat", "none"]
    device_costs = costs(wrapper.parallel.device.type == "cuda", wrapper.parallel.sharded)
    refused: dict[str, str] = {}
    for layout in layouts:
        size = plan.micro_batch_tokens if layout == "none" else packed_tokens
        packer = Packer(packing=layout, micro_batch_tokens=size, alone_above=rope_threshold, costs=device_costs)
        trials.refused.clear()
        with_kernel = trials.with_kernel(plan, packer)
        if not with_kernel and (failure := trials.failure(partial(checks.packing, packer), plan)):
            refused[layout] = failure
            continue
        plan = replace(with_kernel or plan, packer=packer)
        if plan.kernels and training and (dropout := _attention_dropout(wrapper)):
            trials.refused[_IN_TRAINING] = dropout
        if layout == "tree":
            plan = trials.with_longest_trees(plan)
        elif "fork" in candidates:
            plan = trials.with_forks(plan)
        return Verdict(plan, refused | trials.refused)
    alone = replace(EACH_ALONE, micro_batch_tokens=plan.micro_batch_tokens)  # even padding changes this model's output
    return Verdict(replace(plan, packer=alone), refused)


def _with_teacher(
    verdict: Verdict, choose: Callable[..., Verdict], student: ModelWrapper, teacher: ModelWrapper, plan: ExecutionPlan
) -> Verdict:
    """The student's `verdict`, slowed to what its teacher gets right too. `choose` is `choose_packing` on the text."""
    own_plan = replace(plan, keeps_gathered=False, recomputes=False)
    taught = choose(teacher, own_plan, _no_faster_than(verdict.plan.packer), training=False)
    refused = {way: f"in the teacher, {why}" for way, why in taught.refused.items()} | verdict.refused
    if taught.plan.packer.packing != verdict.plan.packer.packing:
        slower = choose(student, plan, _no_faster_than(taught.plan.packer))
        return _with_teacher(Verdict(slower.plan, refused | slower.refused), choose, student, teacher, plan)
    packer = verdict.plan.packer.within(taught.plan.packer)
    return Verdict(replace(verdict.plan, packer=packer, teacher=taught.plan), refused)


def _no_faster_than(packer: Packer) -> tuple[Packing, ...]:
    layouts = PACKINGS[PACKINGS.index(packer.packing) :]
    return ("fork", *layouts) if packer.name == "fork" else layouts


def _attention_dropout(wrapper: ModelWrapper) -> str | None:
    """Names a rate of the config that is above 0, such as `attention_dropout` or GPT-2's `attn_pdrop`.

    The sparse kernels have no dropout. The checks run with dropout off, so they cannot see that training has it.
    """
    for name, rate in wrapper.model.config.get_text_config().to_dict().items():
        if re.fullmatch(r"att\w*drop\w*", name) and rate:
            return f"the model's {name} is {rate} and not 0"
    return None


@dataclass
class _Trials:
    """Runs the checks under one plan after another. A `failure` is what is wrong, in words, or None."""

    checks: ModelChecks
    longest: int  # tokens in the run's longest sequence, which may be more than `checks` tries
    ranks: Ranks
    training: bool
    no_forks: str | None
    refused: dict[str, str] = field(default_factory=dict)  # as in `Verdict`, under the layout that was tried last

    def failure(self, check: Check, plan: ExecutionPlan, tf32: bool = False) -> str | None:
        try:
            return run_check(check, self.checks.wrapper, plan, self.ranks, tf32)
        finally:
            self.checks.wrapper.zero_grad()

    def with_leanest_head(self, plan: ExecutionPlan) -> ExecutionPlan:
        """Take the way of computing logits that needs the least memory and still gives the model's own."""
        if failure := self.failure(self.checks.causality, plan):
            name = self.checks.wrapper.source.name
            raise InputError(f"--model {name} cannot be used as a causal language model: {failure}")
        for head_use, in_words in _LEAN_HEAD_USES.items():
            lean = replace(plan, head_use=head_use)
            failure = self.failure(self.checks.loss, lean)
            if failure is None:
                return lean
            note(f"The loss needs more memory, as logits cannot be computed {in_words}: {failure}")
        return plan

    def with_kernel(
        self, plan: ExecutionPlan, packer: Packer, besides: type[Kernel] | None = None
    ) -> ExecutionPlan | None:
        """`plan` with the fastest kernel that passes on the micro-batches of `packer`, if any does."""
        wrapper = self.checks.wrapper
        for kernel in kernels.candidates(wrapper.parallel.device, packer.packing, wrapper.compute_dtype):
            if kernel is besides:
                continue
            tried = replace(plan, kernels={**plan.kernels, packer.packing: kernel})
            failure = self._kernel_failure(partial(self.checks.packing, packer), tried)
            if failure is None:
                return tried
            self.refused[f"fast attention ({kernel.name})"] = failure
        return None

    def with_longest_trees(self, plan: ExecutionPlan) -> ExecutionPlan:
        """Trees have passed at a size that a dense mask can have. See how far beyond that they can go."""
        packer, tree_kernel = plan.packer, plan.kernels.get("tree")
        if tree_kernel and (with_flat := self.with_kernel(plan, replace(packer, packing="flat"), besides=tree_kernel)):
            plan, packer = with_flat, replace(packer, flat_below=LITTLE_SHARED)
        dense = replace(packer, dense_limit=masks.DENSE_MASK_TOKENS)
        if tree_kernel and _IN_TRAINING not in self.refused:
            sparse = costs(plan.on_gpu, self.checks.wrapper.parallel.sharded, is_sparse=True)
            packer = replace(packer, micro_batch_tokens=plan.micro_batch_tokens, costs=sparse)
        else:
            packer = dense
        plan = replace(plan, packer=packer)

        if failure := self._long_tree_failure(plan):
            self.refused[f"prefix trees for sequences of over {self.checks.longest:,} tokens"] = failure
            return replace(plan, packer=replace(dense, alone_above=self.checks.longest))
        # Whether a trunk is long enough for a fork goes by the first size, or a resume would pack in another way.
        first_size = plan.oom_micro_batch_tokens or plan.micro_batch_tokens
        if 2 * self.longest > min(first_size, packer.dense_limit or first_size):
            return self.with_forks(plan)
        return plan

    def with_forks(self, plan: ExecutionPlan) -> ExecutionPlan:
        """`plan` with forks, if they pass."""
        wrapper, tokens = self.checks.wrapper, self.checks.tokens
        parameters: list[Tensor] = list(wrapper.trainable().values())
        checks = ForkChecks(wrapper, tokens, self.longest, plan.micro_batch_tokens, plan.packer, parameters)
        failure = self.no_forks or self.failure(checks.positions, plan) or self.failure(checks.reads_every_state, plan)
        if self.training:
            failure = failure or self.failure(checks.gradients, plan)
        if failure := failure or self.failure(checks.output, plan):
            self.refused["fork"] = failure
        return replace(plan, packer=replace(plan.packer, forks=not failure))

    def _long_tree_failure(self, plan: ExecutionPlan) -> str | None:
        """At the run's own lengths and micro-batch size, where those are beyond what has been checked."""
        packer = plan.packer
        longest = min(self.longest, packer.dense_limit or self.longest)
        if (longest, packer.micro_batch_tokens) == (self.checks.longest, self.checks.micro_batch_tokens):
            return None
        checks = replace(self.checks, longest=longest, micro_batch_tokens=packer.micro_batch_tokens)
        check = partial(checks.long_tree, replace(packer, flat_below=0.0))
        if packer.dense_limit:
            return self.failure(check, plan)
        return self._kernel_failure(check, plan)

    def _kernel_failure(self, check: Check, plan: ExecutionPlan) -> str | None:
        """The kernel must pass inside the model, and then by itself in the shapes that the model called it with."""
        with masks.recording() as calls:
            failure = self.failure(check, plan)
        return failure or self.failure(partial(_replay, calls), plan, tf32=True)


def _replay(calls: list[masks.Call]) -> str | None:
    """Compare the kernel with dense attention, once for each mask, which all layers of one type share."""
    if not calls:
        return "the model computes attention in its own way, not with a plain scaled_dot_product_attention"
    by_mask = {id(call[0]): call for call in calls}
    for call in by_mask.values():
        if failure := kernels.failure(call):
            return failure
    return None

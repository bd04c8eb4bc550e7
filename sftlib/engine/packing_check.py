"""Choose the fastest packing and attention kernel that a model gets right, by trying each at start-up.

Some architectures are silently wrong when packed, and which ones depends on the back end and the device too. So the
checks of `checks.py` run on the live model. Every rank runs them together, and a failure on one counts for all.
"""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from sftlib.console import note
from sftlib.data.batching.packing import Packer, PassLayout, costs
from sftlib.distributed.ranks import Ranks
from sftlib.engine.checks import SHORT, Check, ForkChecks, ModelChecks, run_check
from sftlib.errors import InputError
from sftlib.model.attention import kernels, masks
from sftlib.model.attention.masks import Kernel
from sftlib.model.plan import EACH_ALONE, ExecutionPlan, HeadUse
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import Packing

PACKINGS: tuple[Packing, ...] = ("tree", "fork", "flat", "none")  # the fastest first
# A tree that saves less than this share of its tokens is laid out flat, if that has a faster kernel.
LITTLE_SHARED = 0.1

_PACKING_NAMES: dict[Packing, str] = {
    "tree": "prefix trees",
    "fork": "forks of the model's cache",
    "flat": "flat packing",
    "none": "padded batches",
}
_LEAN_HEAD_USES: dict[HeadUse, str] = {"chunked": "in chunks", "targets": "for the target tokens alone"}
_PACKINGS_IN_WORDS = {
    "tree": "prefix trees, so shared text is computed once",
    "fork": "forks of the model's cache, so a shared start is computed once",
    "flat": "flat, with no padding and no sharing",
    "none": "none, so batches are padded",
}


@dataclass(frozen=True)
class Verdict:
    plan: ExecutionPlan
    refused: dict[Packing, str]  # the faster packings that failed, and why
    refused_kernels: dict[str, str]  # the attention kernels that failed under the chosen packing, by name, and why
    long_trees: str | None = None  # a line on what long sequences cannot share

    def fallbacks(self) -> list[str]:
        """A line for the user about each faster way that failed. With all checks passed there is none."""
        lines = [f"Not using {_PACKING_NAMES[name]}: {self.refused[name]}" for name in PACKINGS if name in self.refused]
        lines += [f"Not using fast attention ({name}): {reason}" for name, reason in self.refused_kernels.items()]
        if self.long_trees:
            lines.append(self.long_trees)
        return lines

    def in_words(self, wrapper: ModelWrapper) -> list[str]:
        """One line that says how training packs, and under it one for each faster way that it cannot."""
        packer, used, dropouts = self.plan.packer, self.plan.kernels.values(), _attention_dropouts(wrapper)
        attention = "the model's own attention"
        if used and not dropouts:
            attention = f"fast attention ({', '.join(kernel.name for kernel in used)} kernel)"
        first = (
            f"Packing: {_PACKINGS_IN_WORDS[packer.name]}; up to {packer.micro_batch_tokens:,} tokens a micro-batch; "
            f"{attention}. The packing check passed."
        )
        if packer.alone_above == 0:
            first = "Packing: none, so each sequence runs alone."
        notes = self.fallbacks()
        for name, rate in dropouts.items() if used else ():
            notes.append(f"Not using fast attention in training: the model's {name} is {rate} and not 0")
        return [first, *(f"  {note}" for note in notes)]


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
    trials = _Trials(checks, ranks, training, no_forks)
    plan = trials.with_leanest_head(replace(plan, head_use="whole", kernels={}))

    # What a fork leaves over is packed flat or padded, so those are tried for it.
    layouts: Sequence[PassLayout] = [packing for packing in candidates if packing != "fork"] or ["flat", "none"]
    device_costs = costs(wrapper.parallel.device.type == "cuda", wrapper.parallel.sharded)
    refused: dict[Packing, str] = {}
    failure = None
    for layout in layouts:
        size = plan.micro_batch_tokens if layout == "none" else packed_tokens
        packer = Packer(packing=layout, micro_batch_tokens=size, alone_above=rope_threshold, costs=device_costs)
        trials.refused_kernels.clear()
        with_kernel = trials.with_kernel(plan, packer)
        failure = None if with_kernel else trials.failure(partial(checks.packing, packer), plan)
        if failure is None:
            plan = replace(with_kernel or plan, packer=packer)
            break
        refused[layout] = failure
    else:  # even padding changes this model's output
        plan = replace(plan, packer=replace(EACH_ALONE, micro_batch_tokens=plan.micro_batch_tokens))

    if plan.packer.packing == "tree":
        return _for_trees(trials, plan, longest)
    if "fork" in candidates and failure is None:
        failure = trials.fork_failure(plan, longest)
        plan = replace(plan, packer=replace(plan.packer, forks=failure is None))
        if failure:
            refused["fork"] = failure
    if failure and "none" not in candidates:  # the user named a packing
        raise InputError(
            f"--packing {candidates[0]} would be wrong for {wrapper.source.name}: {failure}; use --packing auto"
        )
    return Verdict(plan, refused, trials.refused_kernels)


def with_teacher(
    verdict: Verdict,
    choose: Callable[..., Verdict],
    student: ModelWrapper,
    teacher: ModelWrapper,
    plan: ExecutionPlan,
    candidates: tuple[Packing, ...],
) -> Verdict:
    """The student's `verdict`, slowed to what its teacher gets right too. `choose` is `choose_packing` on the text."""

    def from_layout_of(packer: Packer) -> tuple[Packing, ...]:
        if "none" not in candidates:  # the user named a packing
            return (*candidates, packer.packing) if packer.packing not in candidates else candidates
        slower = PACKINGS[PACKINGS.index(packer.packing) :]
        return ("fork", *slower) if packer.name == "fork" else slower

    own_plan = replace(plan, keeps_gathered=False, recomputes=False)
    taught = choose(teacher, own_plan, from_layout_of(verdict.plan.packer), training=False)
    if taught.plan.packer.packing != verdict.plan.packer.packing:
        slower = choose(student, plan, from_layout_of(taught.plan.packer))
        slower = replace(slower, refused={name: f"in the teacher, {why}" for name, why in taught.refused.items()})
        return with_teacher(slower, choose, student, teacher, plan, candidates)
    packer = verdict.plan.packer.within(taught.plan.packer)
    return replace(verdict, plan=replace(verdict.plan, packer=packer, teacher=taught.plan))


def _for_trees(trials: "_Trials", plan: ExecutionPlan, longest: int) -> Verdict:
    """Trees have passed at a size that a dense mask can have. See how far beyond that they can go."""
    packer, tree_kernel = plan.packer, plan.kernels.get("tree")
    if tree_kernel and (with_flat := trials.with_kernel(plan, replace(packer, packing="flat"), besides=tree_kernel)):
        plan, packer = with_flat, replace(packer, flat_below=LITTLE_SHARED)
    dense = replace(packer, dense_limit=masks.DENSE_MASK_TOKENS)
    if tree_kernel and not (trials.training and _attention_dropouts(trials.checks.wrapper)):
        sparse = costs(plan.on_gpu, trials.checks.wrapper.parallel.sharded, is_sparse=True)
        packer = replace(packer, micro_batch_tokens=plan.micro_batch_tokens, costs=sparse)
    else:
        packer = dense
    plan = replace(plan, packer=packer)

    # Whether a trunk is long enough for a fork goes by the first size, or a resume would pack in another way.
    first_size = plan.oom_micro_batch_tokens or plan.micro_batch_tokens
    note = None
    if failure := trials.long_tree_failure(plan, longest):
        packer = replace(dense, alone_above=trials.checks.longest)
        note = f"Not sharing sequences of over {trials.checks.longest:,} tokens: {failure}"
    elif 2 * longest > min(first_size, packer.dense_limit or first_size):
        failure = trials.fork_failure(plan, longest)
        packer = replace(packer, forks=failure is None)
        note = failure and f"A long shared text is computed again for each micro-batch of what follows it: {failure}"
    return Verdict(replace(plan, packer=packer), {}, trials.refused_kernels, note)


def _attention_dropouts(wrapper: ModelWrapper) -> dict[str, float]:
    """The config's rates above 0, such as `attention_dropout` or GPT-2's `attn_pdrop`.

    The sparse kernels have no dropout. The checks run with dropout off, so they cannot see that training has it.
    """
    config = wrapper.model.config.get_text_config().to_dict()
    return {name: rate for name, rate in config.items() if re.fullmatch(r"att\w*drop\w*", name) and rate}


@dataclass
class _Trials:
    """Runs the checks under one plan after another. A `failure` is what is wrong, in words, or None."""

    checks: ModelChecks
    ranks: Ranks
    training: bool
    no_forks: str | None
    refused_kernels: dict[str, str] = field(default_factory=dict)  # under the packing that was tried last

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
            self.refused_kernels[kernel.name] = failure
        return None

    def long_tree_failure(self, plan: ExecutionPlan, longest: int) -> str | None:
        """At the run's own lengths and micro-batch size, where those are beyond what has been checked."""
        packer = plan.packer
        longest = min(longest, packer.dense_limit or longest)
        if (longest, packer.micro_batch_tokens) == (self.checks.longest, self.checks.micro_batch_tokens):
            return None
        checks = replace(self.checks, longest=longest, micro_batch_tokens=packer.micro_batch_tokens)
        check = partial(checks.long_tree, replace(packer, flat_below=0.0))
        if packer.dense_limit:
            return self.failure(check, plan)
        return self._kernel_failure(check, plan)

    def fork_failure(self, plan: ExecutionPlan, longest: int) -> str | None:
        if self.no_forks:
            return self.no_forks
        parameters: list[Tensor] = list(self.checks.wrapper.trainable().values())
        checks = ForkChecks(self.checks.wrapper, self.checks.tokens, longest, 0, plan.packer, parameters)
        failure = self.failure(checks.positions, plan) or self.failure(checks.reads_every_state, plan)
        if self.training:
            failure = failure or self.failure(checks.gradients, plan)
        return failure or self.failure(checks.output, plan)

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

"""Choose the fastest packing and attention kernel that a model gets right, by trying each at start-up.

Some architectures are silently wrong when packed, and which ones depends on the back end and the device too. So the
checks of `model_checks.py` run on the live model. Every rank runs them together, and a failure on one counts for all.
"""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sftlib.console import say
from sftlib.data.batching.packing import Packer, PassLayout
from sftlib.distributed.ranks import Ranks
from sftlib.engine.fork_checks import ForkChecks
from sftlib.engine.memory.micro_batch_size import costs
from sftlib.engine.model_checks import SHORT, ModelChecks, first_failure, without_tf32
from sftlib.errors import InputError
from sftlib.failures import first_line, is_machine_failure, is_out_of_memory
from sftlib.model.attention import fast_mask, kernels, masks
from sftlib.model.attention.fast_mask import Kernel
from sftlib.model.loading import quietly
from sftlib.model.wrapper import HeadUse, ModelWrapper
from sftlib.settings.execution import Packing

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
_OUT_OF_MEMORY = "out of memory"


class CheckMemoryError(MemoryError):
    """Some rank ran out of memory in a check. Every rank raises this, so they can all try a smaller size."""


@dataclass(frozen=True)
class Verdict:
    packer: Packer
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


def choose_packing(
    wrapper: ModelWrapper,
    candidates: tuple[Packing, ...],
    micro_batch_tokens: int,
    tokens: np.ndarray,
    longest: int,
    ranks: Ranks,
    *,
    training: bool = True,
    no_forks: str | None = None,
    first_size: int | None = None,
) -> Verdict:
    """The first candidate that passes on all ranks. It also sets the wrapper's `head_use` and `kernels`.

    `tokens` is some of the run's text, and `longest` the length of its longest sequence. `no_forks` is why the run's
    settings rule forks out, if they do. `first_size` is the `micro_batch_tokens` that it had before memory ran out.
    """
    packed_tokens = min(micro_batch_tokens, masks.DENSE_MASK_TOKENS)
    rope_threshold = masks.rope_threshold(wrapper.model.config)
    longest = min(max(SHORT, longest), rope_threshold or sys.maxsize)  # past that threshold a sequence runs alone
    # Most models that fail do so on short sequences, so the long ones wait until a packing has passed.
    checks = ModelChecks(wrapper, tokens, min(longest, max(SHORT, packed_tokens)), packed_tokens)
    trials = _Trials(wrapper, checks, ranks, training, no_forks)
    trials.require_causal()
    trials.choose_head_use()

    # What a fork leaves over is packed flat or padded, so those are tried for it.
    layouts: Sequence[PassLayout] = [packing for packing in candidates if packing != "fork"] or ["flat", "none"]
    device_costs = costs(wrapper.parallel.device.type == "cuda", wrapper.parallel.sharded)
    refused: dict[Packing, str] = {}
    for layout in layouts:
        size = micro_batch_tokens if layout == "none" else packed_tokens
        packer = Packer(packing=layout, micro_batch_tokens=size, alone_above=rope_threshold, costs=device_costs)
        failure = trials.try_packing(packer)
        if failure is None:
            break
        refused[layout] = failure
    else:  # even padding changes this model's output
        packer = Packer(packing="none", micro_batch_tokens=micro_batch_tokens, alone_above=0)

    if packer.packing == "tree":
        return _for_trees(trials, packer, micro_batch_tokens, longest, first_size or micro_batch_tokens)
    if "fork" in candidates and failure is None:
        failure = trials.try_forks(packer, longest)
        packer = replace(packer, forks=failure is None)
        if failure:
            refused["fork"] = failure
    if failure and "none" not in candidates:  # the user named a packing
        raise InputError(
            f"--packing {candidates[0]} would be wrong for {wrapper.source.name}: {failure}; use --packing auto"
        )
    return Verdict(packer, refused, trials.refused_kernels)


def attention_dropouts(wrapper: ModelWrapper) -> dict[str, float]:
    """The config's rates above 0, such as `attention_dropout` or GPT-2's `attn_pdrop`.

    The sparse kernels have no dropout. The checks run with dropout off, so they cannot see that training has it.
    """
    config = wrapper.model.config.get_text_config().to_dict()
    return {name: rate for name, rate in config.items() if re.fullmatch(r"att\w*drop\w*", name) and rate}


def _for_trees(trials: "_Trials", packer: Packer, micro_batch_tokens: int, longest: int, first_size: int) -> Verdict:
    """Trees have passed at a size that a dense mask can have. See how far beyond that they can go."""
    wrapper = trials.wrapper
    if trials.adopt_faster_flat_kernel(packer):
        packer = replace(packer, flat_below=LITTLE_SHARED)
    short = replace(packer, dense_limit=masks.DENSE_MASK_TOKENS)
    if "tree" in wrapper.kernels and not (trials.training and attention_dropouts(wrapper)):
        packer = replace(packer, micro_batch_tokens=micro_batch_tokens)
    else:
        packer = short

    if failure := trials.try_long_trees(packer, longest):
        checked = trials.checks.longest
        line = f"Not sharing sequences of over {checked:,} tokens: {failure}"
        return Verdict(replace(short, alone_above=checked), {}, trials.refused_kernels, line)
    # Whether a trunk is long enough for a fork goes by the first size, or a resume would pack in another way.
    if 2 * longest <= min(first_size, packer.dense_limit or first_size):
        return Verdict(packer, {}, trials.refused_kernels)
    if failure := trials.try_forks(packer, longest):
        line = f"A long shared text is computed again for each micro-batch of what follows it: {failure}"
        return Verdict(packer, {}, trials.refused_kernels, line)
    return Verdict(replace(packer, forks=True), {}, trials.refused_kernels)


@dataclass
class _Trials:
    """Sets the wrapper up in one way after another, runs the checks on all ranks, and leaves in place what passes."""

    wrapper: ModelWrapper
    checks: ModelChecks
    ranks: Ranks
    training: bool
    no_forks: str | None
    refused_kernels: dict[str, str] = field(default_factory=dict)  # under the packing that was tried last

    def require_causal(self) -> None:
        self.wrapper.head_use = "whole"  # the model's own way, as no other has been checked yet
        if failure := self._run(self.checks.causality):
            raise InputError(f"--model {self.wrapper.source.name} cannot be used as a causal language model: {failure}")

    def choose_head_use(self) -> None:
        """Take the way of computing logits that needs the least memory and still gives the model's own."""
        for head_use, in_words in _LEAN_HEAD_USES.items():
            self.wrapper.head_use = head_use
            failure = self._run(self.checks.loss)
            if failure is None:
                return
            say(f"The loss needs more memory, as logits cannot be computed {in_words}: {failure}")
        self.wrapper.head_use = "whole"

    def try_packing(self, packer: Packer) -> str | None:
        """With each sparse kernel, and then with none. Gives why that fails too, or None if one of them passes."""
        self.wrapper.kernels.clear()
        self.refused_kernels.clear()
        if self._adopt_kernel(packer):
            return None
        return self._run(lambda: self.checks.packing(packer))

    def try_long_trees(self, packer: Packer, longest: int) -> str | None:
        """At the run's own lengths and micro-batch size, where those are beyond what has been checked."""
        longest = min(longest, packer.dense_limit or longest)
        checks = replace(self.checks, longest=longest, micro_batch_tokens=packer.micro_batch_tokens)
        if (longest, packer.micro_batch_tokens) == (self.checks.longest, self.checks.micro_batch_tokens):
            return None
        check = partial(checks.long_tree, replace(packer, flat_below=0.0))
        if packer.dense_limit:
            return self._run(check)
        return self._kernel_failure(check)

    def try_forks(self, packer: Packer, longest: int) -> str | None:
        if self.no_forks:
            return self.no_forks
        checks = ForkChecks(replace(self.checks, longest=longest), packer, list(self.wrapper.trainable().values()))
        failure = self._run(checks.positions) or self._run(checks.reads_every_state)
        if self.training:
            failure = failure or self._run(checks.gradients)
        return failure or self._run(checks.logits)

    def adopt_faster_flat_kernel(self, packer: Packer) -> bool:
        """Whether flat micro-batches have a kernel that passes, other than the one that trees got."""
        tree_kernel = self.wrapper.kernels.get("tree")
        if tree_kernel is None:
            return False
        return self._adopt_kernel(replace(packer, packing="flat"), besides=tree_kernel)

    def _adopt_kernel(self, packer: Packer, besides: type[Kernel] | None = None) -> bool:
        """Leave the fastest kernel that passes in the wrapper. Gives whether there was one."""
        wrapper = self.wrapper
        for kernel in kernels.candidates(wrapper.parallel.device, packer.packing, wrapper.compute_dtype):
            if kernel is besides:
                continue
            wrapper.kernels[packer.packing] = kernel
            failure = self._kernel_failure(lambda: self.checks.packing(packer))
            if failure is None:
                return True
            self.refused_kernels[kernel.name] = failure
            del wrapper.kernels[packer.packing]
        return False

    def _kernel_failure(self, check: Callable[[], str | None]) -> str | None:
        """The kernel must pass inside the model, and then by itself in the shapes that the model called it with."""
        with fast_mask.recording() as calls:
            failure = self._run(check)
        if failure:
            return failure
        return self._run(lambda: _replay(calls), as_in_training=True)

    def _run(self, check: Callable[[], str | None], as_in_training: bool = False) -> str | None:
        """What is wrong on any rank. `as_in_training` leaves TF32 as the user has set it."""
        arithmetic = nullcontext() if as_in_training else without_tf32(self.wrapper)
        try:
            with quietly(), arithmetic, self.wrapper.evaluating():
                failure = check()
        except Exception as error:
            parallel = self.wrapper.parallel
            has_collectives = parallel.sharded or parallel.tensor_ranks > 1  # in which the other ranks are waiting
            if is_out_of_memory(error) and not has_collectives:
                failure = _OUT_OF_MEMORY
            elif is_machine_failure(error) or isinstance(error, InputError):
                raise  # these say nothing about what was tried
            else:
                failure = f"the model raises {first_line(error)}"
        finally:
            self.wrapper.zero_grad()
        failure = first_failure(failure, self.ranks)
        if failure == _OUT_OF_MEMORY:
            raise CheckMemoryError
        return failure


def _replay(calls: list[fast_mask.Call]) -> str | None:
    """Compare the kernel with dense attention, once for each mask, which all layers of one type share."""
    if not calls:
        return "the model computes attention in its own way, not with a plain scaled_dot_product_attention"
    by_mask = {id(call[0]): call for call in calls}
    for call in by_mask.values():
        if failure := kernels.failure(call):
            return failure
    return None

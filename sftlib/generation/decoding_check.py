"""Find the fastest way of decoding that a model gets right. The packing check sees no cache and no left padding."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch

from sftlib.console import note
from sftlib.distributed.ranks import Ranks
from sftlib.engine.checks import SAME_ARITHMETIC, TOLERANCE, logit_errors, overall_error, run_check
from sftlib.engine.loss import logits_at, on_device
from sftlib.errors import InputError
from sftlib.generation import decoders
from sftlib.generation.decoders import Prompt, Reply, Step
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper

# The fastest first: the tree decoder; the model's own `generate` on left-padded batches, with the fork decoder for
# prompts that share much, or without it; and `generate` on single prompts.
Method = Literal["tree", "fork", "padded", "alone"]


def choose_method(wrapper: ModelWrapper, plan: ExecutionPlan, text: Prompt, ranks: Ranks) -> Method:
    """Every rank calls this together, with the same `text`: some tokens from the run."""
    tokens = np.resize(text, 16).astype(np.int64)
    short = tokens[:10]
    sibling = np.concatenate([tokens[:3], tokens[10:13]])  # starts as `short` does
    # A model's own cache may go wrong only past its window, so it gets a prompt of the run's length.
    long = np.resize(text, max(10, len(text)))

    def failure_of(check: Callable[[ModelWrapper, list[np.ndarray]], str | None], *prompts: np.ndarray) -> str | None:
        return run_check(lambda: wrapper(lambda wrapper: check(wrapper, list(prompts))), wrapper, plan, ranks)

    def can(action: str, failure: str | None) -> bool:
        if failure:
            note(f"Generation cannot {action}, so it is slower: {failure}")
        return not failure

    if plan.packer.packing == "tree" and can("use prefix trees", failure_of(_tree, short, sibling)):
        return "tree"
    if plan.packer.alone_above != 0 and can("use batches", failure_of(_padded, long, sibling)):
        branches = np.append(long, short[:2]), np.append(long, sibling[1:])
        if plan.packer.name == "fork" and can("share a prompt's start", failure_of(_forked, *branches)):
            return "fork"
        return "padded"
    failure = failure_of(_alone, long)
    if failure is None:
        return "alone"
    raise InputError(f"{wrapper.source.name} cannot generate: {failure}; train it with --max-new-tokens 0")


def _alone(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> str | None:
    """This is the model's own way, so it only has to run."""
    reply = Reply(prompts[0], 2, ())
    decoders.padded(wrapper, [reply])
    return None if reply.is_finished else "its generate does not give the logits of each new token"


def _tree(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> str | None:
    """The first reply ends at once, so that a branch is dropped. The third prompt goes on from the first one's keys."""
    steps: list[Step] = []
    first, second = Reply(prompts[0], 1, ()), Reply(prompts[1], 3, (), steps=steps)
    third = Reply(np.concatenate([prompts[0][:7], prompts[1][3:]]), 2, (), steps=steps)
    decoders.as_trees(wrapper, [[first, second], [third]], cache_tokens=100)
    return _mismatch(wrapper, steps[1:])  # the first step used no cache, and would only water down a median


def _forked(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> str | None:
    """The shorter prompt's reply ends while the longer one is still being read."""
    steps: list[Step] = []
    decoders.as_fork(wrapper, prompts[0][:-2], [[Reply(prompt, 2, (), steps=steps) for prompt in prompts]])
    return _mismatch(wrapper, steps)


def _padded(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> str | None:
    """Generate two tokens, the second from the cache, and then again with another token as the padding."""
    logits = []
    for padding in (1, 0):
        steps: list[Step] = []
        decoders.padded(wrapper, [Reply(prompt, 2, (), steps=steps) for prompt in prompts], padding)
        logits.append(torch.stack([own for _, own in steps]))
    mismatch = _mismatch(wrapper, steps)
    # Exact in any precision, where bf16's rounding could hide a small leak from the comparison above.
    if logit_errors(logits[0], logits[1]).max() > SAME_ARITHMETIC:
        return "padding changes the model's output"
    return mismatch


def _mismatch(wrapper: ModelWrapper, steps: list[Step]) -> str | None:
    """Each step's logits must be what its sequence's last token gets in a plain forward pass, with no cache."""
    expected = []
    for ids, _ in steps:
        inputs = {"input_ids": on_device(wrapper, ids[None]), "use_cache": False}
        expected.append(logits_at(wrapper, [len(ids) - 1], inputs))
    logits = torch.stack([own for _, own in steps])
    error = overall_error(logit_errors(logits, torch.cat(expected)), wrapper.precision)
    if error <= TOLERANCE[wrapper.precision]:
        return None
    return f"a prompt's output would differ from a plain forward pass's (relative error {error:.2g})"

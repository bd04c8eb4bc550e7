"""Find the fastest way of decoding that a model gets right. The packing check sees no cache and no left padding."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sftlib.console import note
from sftlib.distributed.ranks import Ranks
from sftlib.engine.checks import SAME_ARITHMETIC, TOLERANCE, logit_errors, overall_error, run_check
from sftlib.engine.loss import logits_at, on_device
from sftlib.errors import InputError
from sftlib.generation import hf_generate
from sftlib.generation.fork_decoder import ForkDecoder
from sftlib.generation.tree_decoder import Prompt, TreeDecoder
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

    if plan.packer.packing == "tree":
        failure = failure_of(_tree, short, sibling)
        if failure is None:
            return "tree"
        note(f"Generation cannot use prefix trees, so it is slower: {failure}")
    if plan.packer.alone_above != 0:
        failure = failure_of(_padded, long, sibling)
        if failure is None and plan.packer.name == "fork":
            failure = failure_of(_forked, np.append(long, short[:2]), np.append(long, sibling[1:]))
            if failure is None:
                return "fork"
            note(f"Generation cannot share a prompt's start, so it is slower: {failure}")
            return "padded"
        if failure is None:
            return "padded"
        note(f"Generation cannot use batches, so it is slower: {failure}")
    failure = failure_of(_alone, long)
    if failure is None:
        return "alone"
    raise InputError(f"{wrapper.source.name} cannot generate: {failure}; train it with --max-new-tokens 0")


def _alone(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> None:
    """This is the model's own way, so it only has to run."""
    hf_generate.generate(wrapper, prompts, max_new_tokens=2)


def _tree(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> str | None:
    """Do all that `tree_decoder.decode` does: prefill, drop a branch, decode, and go on from an earlier trunk."""
    first, second = prompts
    third = np.concatenate([first[:7], second[3:]])
    token = int(first[-1])
    decoder = TreeDecoder(wrapper)
    decoder.prefill([first, second])
    decoder.keep([1])
    logits = [decoder.decode_step([token]), decoder.prefill([third]), decoder.decode_step([token, token])]
    sequences: list[Prompt] = [[*second, token], third, [*second, token, token], [*third, token]]
    return _mismatch(wrapper, torch.cat(logits), sequences)


def _forked(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> str | None:
    """The shorter prompt's reply ends while the longer one is still being read."""
    sequences, asked, logits = [list(prompt) for prompt in prompts], [], []
    for number, token, own in ForkDecoder(wrapper, prompts[0][:-2]).steps(prompts, 2, stops=()):
        asked.append(np.array(sequences[number]))
        logits.append(own)
        sequences[number].append(token)
    return _mismatch(wrapper, torch.stack(logits), list(asked))


def _padded(wrapper: ModelWrapper, prompts: list[np.ndarray]) -> str | None:
    """Generate two tokens, the second from the cache, and then again with another token as the padding."""
    output = hf_generate.generate(wrapper, prompts, padding=0, max_new_tokens=2, output_logits=True)
    other_padding = hf_generate.generate(wrapper, prompts, padding=1, max_new_tokens=2, output_logits=True)
    logits = torch.cat(output.logits)
    first_tokens = output.sequences[:, -2].tolist()
    extended = [[*prompt, token] for prompt, token in zip(prompts, first_tokens, strict=True)]
    mismatch = _mismatch(wrapper, logits, [*prompts, *extended])
    # Exact in any precision, where bf16's rounding could hide a small leak from the comparison above.
    if logit_errors(torch.cat(other_padding.logits), logits).max() > SAME_ARITHMETIC:
        return "padding changes the model's output"
    return mismatch


def _mismatch(wrapper: ModelWrapper, logits: Tensor, sequences: list[Prompt]) -> str | None:
    """Each row of `logits` must be what its sequence's last token gets in a plain forward pass, with no cache."""
    expected = []
    for ids in sequences:
        inputs = {"input_ids": on_device(wrapper, np.array([ids])), "use_cache": False}
        expected.append(logits_at(wrapper, [len(ids) - 1], inputs))
    error = overall_error(logit_errors(logits, torch.cat(expected)), wrapper.precision)
    if error <= TOLERANCE[wrapper.precision]:
        return None
    return f"a prompt's output would differ from a plain forward pass's (relative error {error:.2g})"

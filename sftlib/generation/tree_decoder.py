"""Greedy decoding of many prompts in one row, over a KV cache in which shared text is held once."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from sftlib.data.batching import forks, tree
from sftlib.engine.loss import logits_at, model_inputs, on_device
from sftlib.model.attention import masks
from sftlib.model.caches import first_keys
from sftlib.model.wrapper import ModelWrapper

Prompt = Sequence[int] | np.ndarray


class Reply(NamedTuple):
    tokens: list[int]  # the new ones, stop token included
    log_probabilities: list[float]  # of each, under the model


class TreeDecoder:
    """Each branch is a prompt and its reply so far. Use it inside the wrapper's forward pass.

    After a prefill of `P Q` and `P R`, and a decode step with `a` and `b`:

        cache       P Q R a b
        positions   0 1 1 2 2
        sees        1 1 0 1 0
                    1 0 1 0 1
    """

    def __init__(self, wrapper: ModelWrapper) -> None:
        self.wrapper = wrapper
        self.cache: Any = DynamicCache()  # given a config, a window's layers would drop keys by row, not by position
        self.sees = on_device(wrapper, torch.zeros((0, 0), dtype=torch.bool))  # [branch, key]
        self.positions = on_device(wrapper, torch.zeros(0, dtype=torch.int64))  # [key]
        # The first prompt of the last prefill, and a cache that starts with its keys. The next may go on from it.
        self._trunk = np.empty(0, np.int32)
        self._trunk_cache: Any = None

    @property
    def keys_in_use(self) -> int:
        return int(self.sees.any(0).sum())

    def prefill(self, prompts: Sequence[Prompt]) -> Tensor:
        """Add a branch for each prompt, and return their logits. Neighbours share what they start with."""
        wrapper = self.wrapper
        sequences = [tree.as_prompt(prompt) for prompt in prompts]
        cache = DynamicCache()  # of its own, as the new prompts see nothing of the live branches
        microbatch = tree.merge(sequences, "tree")
        # A prompt's last token must be computed, for its logits.
        known = min(tree.common_length(self._trunk, np.asarray(prompt)[:-1]) for prompt in prompts)
        # Past a cache the mask is dense, so that pays only for a trunk which is most of the tree.
        if microbatch.size - known <= min(known, masks.DENSE_MASK_TOKENS):
            cache = first_keys(self._trunk_cache, known)
            microbatch = forks.tree_after(self._trunk[:known], sequences)
        self._trunk, self._trunk_cache = np.asarray(prompts[0]), cache

        inputs = model_inputs(wrapper, microbatch) | {"use_cache": True, "cache": cache}
        logits = logits_at(wrapper, microbatch.target_places, inputs)
        for index, (keys, values, *_) in enumerate(cache):
            self.cache.update(keys, values, index)
        last_tokens = on_device(wrapper, microbatch.target_places + microbatch.cached)
        visible = masks.visible(on_device(wrapper, microbatch.subtree_end), last_tokens)
        self.sees = torch.block_diag(self.sees, visible)
        self.positions = torch.cat([self.positions, on_device(wrapper, microbatch.positions)])
        return logits

    def decode_step(self, tokens: Sequence[int]) -> Tensor:
        """Extend each branch by its token, and return their logits."""
        wrapper = self.wrapper
        positions = self.sees.sum(1)  # a new token's position is the length of its branch
        own_keys = torch.eye(len(tokens), dtype=torch.bool, device=positions.device)
        self.sees = torch.cat([self.sees, own_keys], 1)
        self.positions = torch.cat([self.positions, positions])
        mask = masks.attention_masks(wrapper.model.config, self.sees, positions, self.positions, wrapper.compute_dtype)
        inputs = {"input_ids": on_device(wrapper, [tokens]), "position_ids": positions[None], "attention_mask": mask}
        return logits_at(wrapper, np.arange(len(tokens)), inputs | {"use_cache": True, "cache": self.cache})

    def keep(self, branches: list[int]) -> None:
        """Drop the other branches. Their keys go too, once they are enough to pay for copying the cache."""
        self.sees = self.sees[branches]
        used = self.sees.any(0).nonzero()[:, 0]
        if len(used) < 0.8 * len(self.positions):
            self.sees = self.sees[:, used]
            self.positions = self.positions[used]
            for layer in self.cache.layers:
                layer.keys = layer.keys.index_select(-2, used)
                layer.values = layer.values.index_select(-2, used)


def of_likeliest(logits: Tensor) -> Tensor:
    """[row]: the log-probability of the token that greedy decoding takes."""
    return logits.amax(-1).float() - logits.float().logsumexp(-1)


def decode(
    wrapper: ModelWrapper,
    microbatches: Sequence[dict[int, Prompt]],
    max_new_tokens: int,
    stops: Collection[int],
    cache_tokens: int,
) -> dict[int, Reply]:
    """The reply to each numbered prompt.

    A micro-batch joins whenever fewer than `cache_tokens` keys are spoken for, so one long reply never has the weights
    to itself. That is continuous batching.
    """
    decoder = TreeDecoder(wrapper)
    waiting = deque(microbatches)
    replies: dict[int, Reply] = {}
    live: list[int] = []  # the number of the prompt in each of the decoder's branches

    def has_room() -> bool:
        still_to_come = len(live) * max_new_tokens // 2  # a guess: half the limit for each reply
        return decoder.keys_in_use + still_to_come < cache_tokens

    def is_finished(reply: Reply) -> bool:
        return reply.tokens[-1] in stops or len(reply.tokens) >= max_new_tokens

    while waiting or live:
        if waiting and has_room():
            prompts = waiting.popleft()
            logits = decoder.prefill(list(prompts.values()))
            advanced = list(prompts)
            live = live + advanced
        else:
            logits = decoder.decode_step([replies[number].tokens[-1] for number in live])
            advanced = live
        tokens = logits.argmax(-1).tolist()
        for number, token, log_probability in zip(advanced, tokens, of_likeliest(logits).tolist(), strict=True):
            reply = replies.setdefault(number, Reply([], []))
            reply.tokens.append(token)
            reply.log_probabilities.append(log_probability)

        unfinished = [branch for branch, number in enumerate(live) if not is_finished(replies[number])]
        if len(unfinished) < len(live):
            decoder.keep(unfinished)
            live = [live[branch] for branch in unfinished]
    return replies

"""The ways to decode: as a prefix tree, as a fork, and by the model's own `generate`.

Each extends the replies that it is given until they are finished. Call them inside the wrapper's forward pass.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList
from transformers.generation import BaseStreamer

from sftlib.data.batching import forks, tree
from sftlib.engine.forking import row_positions, with_its_cache
from sftlib.engine.loss import logits_at, model_inputs, on_device
from sftlib.model import caches
from sftlib.model.attention import masks
from sftlib.model.loading import quietly
from sftlib.model.wrapper import ModelWrapper

Prompt = Sequence[int] | np.ndarray
Step = tuple[np.ndarray, Tensor]  # a sequence, and the logits that its next token was taken from


@dataclass
class Reply:
    """A prompt's greedy reply, as far as it has been decoded."""

    prompt: Prompt
    limit: int  # on its tokens
    stops: Collection[int]
    tokens: list[int] = field(default_factory=list)  # stop token included
    log_probabilities: list[float] = field(default_factory=list)  # of each, under the model
    steps: list[Step] | None = None  # the decoding check gives a list to keep them in

    @property
    def sequence(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.tokens, np.int64)])

    @property
    def is_finished(self) -> bool:
        has_stopped = bool(self.tokens) and self.tokens[-1] in self.stops
        return has_stopped or len(self.tokens) >= self.limit


def _extend(replies: Sequence[Reply], logits: Tensor) -> None:
    """Give each unfinished reply the likeliest token of its row of `logits`."""
    tokens = logits.argmax(-1).tolist()
    log_probabilities = (logits.amax(-1).float() - logits.float().logsumexp(-1)).tolist()
    for row, reply in enumerate(replies):
        if reply.is_finished:
            continue
        if reply.steps is not None:
            reply.steps.append((reply.sequence, logits[row]))
        reply.tokens.append(tokens[row])
        reply.log_probabilities.append(log_probabilities[row])


def as_trees(wrapper: ModelWrapper, microbatches: Sequence[list[Reply]], cache_tokens: int) -> None:
    """Decode many prompts in one row, over a KV cache in which shared text is held once.

    A micro-batch joins whenever fewer than `cache_tokens` keys are spoken for, so one long reply never has the weights
    to itself. That is continuous batching.
    """
    decoder = TreeDecoder(wrapper)
    waiting = deque(microbatches)
    live: list[Reply] = []  # in each of the decoder's branches
    while waiting or live:
        still_to_come = sum(reply.limit for reply in live) // 2  # a guess: half the limit for each reply
        if waiting and decoder.keys_in_use + still_to_come < cache_tokens:
            joining = waiting.popleft()
            _extend(joining, decoder.prefill([reply.prompt for reply in joining]))
            live += joining
        else:
            _extend(live, decoder.decode_step([reply.tokens[-1] for reply in live]))

        unfinished = [branch for branch, reply in enumerate(live) if not reply.is_finished]
        if len(unfinished) < len(live):
            decoder.keep(unfinished)
            live = [live[branch] for branch in unfinished]


class TreeDecoder:
    """Each branch is a prompt and its reply so far.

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
            cache = caches.first_keys(self._trunk_cache, known)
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


def as_fork(wrapper: ModelWrapper, trunk: Prompt, batches: Sequence[list[Reply]]) -> None:
    """Run the `trunk` that every prompt starts with, and go on from copies of the model's cache.

    A recurrent state would take in any padding, so the rows have none. They move in step, and a row whose prompt is
    longer still reads it while the others write:

        trunk   P
        rows      Q a x      a and b are generated
                  R S b
    """
    trunk_inputs = {"input_ids": on_device(wrapper, np.array([trunk], np.int64)), "use_cache": True}
    _, trunk_cache = with_its_cache(wrapper, lambda: logits_at(wrapper, [0], trunk_inputs))
    for live in batches:
        cache: Any = caches.for_each_row(trunk_cache, len(live))
        done = len(trunk)
        while live:
            rows = [reply.sequence for reply in live]
            end = min(map(len, rows))
            ids = np.array([row[done:end] for row in rows])
            inputs = {"input_ids": on_device(wrapper, ids), "use_cache": True, "cache": cache}
            last_places = np.arange(ids.size).reshape(ids.shape)[:, -1]
            logits = logits_at(wrapper, last_places, inputs | row_positions(wrapper, ids.shape, done))
            writing = [place for place, row in enumerate(rows) if len(row) == end]
            _extend([live[place] for place in writing], logits[writing])

            unfinished = [place for place, reply in enumerate(live) if not reply.is_finished]
            if 0 < len(unfinished) < len(live):
                cache.reorder_cache(torch.tensor(unfinished))
            live, done = [live[place] for place in unfinished], end


def padded(wrapper: ModelWrapper, batch: list[Reply], padding: int = 0) -> None:
    """Decode with the model's own `generate`, which knows the cache of every architecture. A batch has one limit."""

    def record(_ids: Tensor, logits: Tensor) -> Tensor:
        _extend(batch, logits)
        return logits

    options = {"max_new_tokens": batch[0].limit, "eos_token_id": list(batch[0].stops) or None}
    prompts = [reply.prompt for reply in batch]
    generate(wrapper, prompts, padding, logits_processor=LogitsProcessorList([record]), **options)


def generate(wrapper: ModelWrapper, prompts: Sequence[Prompt], padding: int = 0, **options: Any) -> Any:
    """transformers' output for the prompts, padded on the left with the token `padding`. It is greedy by default."""
    lengths = np.array([len(prompt) for prompt in prompts])
    is_text = np.arange(lengths.max())[::-1] < lengths[:, None]  # [prompt, width]
    ids = np.full(is_text.shape, padding, np.int64)
    ids[is_text] = np.concatenate(prompts)

    model = wrapper.model
    own_config = model.generation_config
    # Whatever a call leaves unset is taken from the model's config, such as a published repetition penalty.
    model.generation_config = GenerationConfig(use_cache=True, pad_token_id=padding, return_dict_in_generate=True)
    try:
        with quietly():
            inputs = {"input_ids": on_device(wrapper, ids), "attention_mask": on_device(wrapper, is_text).long()}
            return model.generate(**inputs, synced_gpus=False, **options)
    finally:
        model.generation_config = own_config


class Streamer(BaseStreamer):
    """Writes a reply's text as it is generated.

    Unlike transformers' TextStreamer, it does not wait for a space, and keeps special tokens other than stops.
    """

    def __init__(self, tokenizer: Any, stops: Collection[int], write: Callable[[str], object]) -> None:
        self.tokenizer = tokenizer
        self.stops = stops
        self.write = write
        self._ids: list[int] | None = None  # until the prompt, which comes first, has passed
        self._written = 0  # characters

    def put(self, value: Any) -> None:
        if self._ids is None:
            self._ids = []
            return
        self._ids += [token for token in value.flatten().tolist() if token not in self.stops]
        self._flush(self._text().rstrip("\ufffd").rstrip())  # the next token may complete a character

    def end(self) -> None:
        self._flush(self._text())

    def _text(self) -> str:
        return self.tokenizer.decode(self._ids, clean_up_tokenization_spaces=False).strip()

    def _flush(self, text: str) -> None:
        if len(text) > self._written:
            self.write(text[self._written :])
            self._written = len(text)

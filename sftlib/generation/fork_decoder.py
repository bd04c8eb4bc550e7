"""Greedy decoding for a model that takes no trees: prompts with a common start go on from copies of its cache.

A recurrent state would take in any padding, so the rows have none. They move in step, and a row whose prompt is longer
still reads it while the others write:

    trunk   P
    rows      Q a x      a and b are generated
              R S b
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sftlib.engine.forking import row_positions, with_its_cache
from sftlib.engine.loss import logits_at, on_device
from sftlib.generation.tree_decoder import Prompt, Reply, of_likeliest
from sftlib.model import caches
from sftlib.model.wrapper import ModelWrapper


class ForkDecoder:
    """Making one runs the trunk. Use it inside the wrapper's forward pass."""

    def __init__(self, wrapper: ModelWrapper, trunk: Prompt) -> None:
        self.wrapper = wrapper
        self._cached = len(trunk)
        inputs = {"input_ids": on_device(wrapper, np.array([trunk], np.int64)), "use_cache": True}
        _, self._cache = with_its_cache(wrapper, lambda: logits_at(wrapper, [0], inputs))

    def replies(self, prompts: Sequence[Prompt], max_new_tokens: int, stops: Collection[int]) -> list[Reply]:
        """Each prompt starts with the trunk, and is longer."""
        replies = [Reply([], []) for _ in prompts]
        for number, token, logits in self.steps(prompts, max_new_tokens, stops):
            replies[number].tokens.append(token)
            replies[number].log_probabilities.append(float(of_likeliest(logits)))
        return replies

    def steps(
        self, prompts: Sequence[Prompt], max_new_tokens: int, stops: Collection[int]
    ) -> Iterator[tuple[int, int, Tensor]]:
        """For each new token: its prompt's number, the token, and the logits that it was taken from."""
        wrapper, done = self.wrapper, self._cached
        rows = {number: list(map(int, prompt)) for number, prompt in enumerate(prompts)}
        cache: Any = caches.for_each_row(self._cache, len(rows))
        while rows:
            end = min(map(len, rows.values()))
            ids = np.array([row[done:end] for row in rows.values()])
            inputs = {"input_ids": on_device(wrapper, ids), "use_cache": True, "cache": cache}
            last_places = np.arange(ids.size).reshape(ids.shape)[:, -1]
            logits = logits_at(wrapper, last_places, inputs | row_positions(wrapper, ids.shape, done))
            done, kept = end, []
            for place, (number, token) in enumerate(zip(list(rows), logits.argmax(-1).tolist(), strict=True)):
                if len(rows[number]) == end:
                    rows[number].append(token)
                    yield number, token, logits[place]
                    if token in stops or end + 1 - len(prompts[number]) == max_new_tokens:
                        del rows[number]
                        continue
                kept.append(place)
            if 0 < len(kept) < len(ids):
                cache.reorder_cache(torch.tensor(kept))

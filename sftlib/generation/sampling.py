"""Replies that are drawn or streamed, a prompt at a time. The caller's random numbers are left as they were."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sftlib.data.encoding import Encoder
from sftlib.distributed.ranks import Ranks
from sftlib.generation import hf_generate
from sftlib.generation.generator import room, stop_tokens
from sftlib.generation.hf_generate import Streamer
from sftlib.generation.tree_decoder import Prompt
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.inference import GenerationSettings


@dataclass(frozen=True)
class Sampler:
    """Every rank makes the same calls, and gets every reply."""

    wrapper: ModelWrapper
    encoder: Encoder
    plan: ExecutionPlan
    ranks: Ranks
    settings: GenerationSettings

    def reply(self, prompt: Prompt, on_text: Callable[[str], object] | None) -> list[int]:
        return self._draw(prompt, self._seed(), on_text)

    def replies(self, prompts: dict[int, Prompt], first: int) -> dict[int, list[int]]:
        """The ranks take turns at the numbered prompts. Each has a seed of its own, by `first` plus its number."""
        seed, parallel = self._seed() + first, self.wrapper.parallel
        own = list(prompts)[parallel.data_rank :: parallel.data_ranks]
        replies = {number: self._draw(prompts[number], seed + number) for number in own}
        return {number: reply for part in self.ranks.gather(replies) for number, reply in part.items()}

    def _seed(self) -> int:
        if self.settings.seed is not None:
            return self.settings.seed
        return self.ranks.gather(int.from_bytes(os.urandom(4)))[0]  # rank 0's, as tensor ranks must draw alike

    def _draw(self, prompt: Prompt, seed: int, on_text: Callable[[str], object] | None = None) -> list[int]:
        wrapper, device = self.wrapper, self.wrapper.parallel.device
        stops = stop_tokens(wrapper, self.encoder)
        limit = room(wrapper, self.encoder, prompt, self.settings.max_new_tokens)
        options = self.settings.options()
        if on_text:
            options["streamer"] = Streamer(self.encoder.tokenizer, stops, on_text)
        with wrapper.evaluating(self.plan), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            return wrapper(lambda wrapper: hf_generate.replies(wrapper, [prompt], limit, stops, **options))[0]

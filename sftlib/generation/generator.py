"""Replies to many prompts, shared out over the ranks. Each is what the prompt alone would get."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch

from sftlib.data.batching import tree
from sftlib.data.batching.packing import Packer
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.encoding import Encoder
from sftlib.data.example import NO_ANSWER
from sftlib.distributed.ranks import Ranks
from sftlib.engine.loss import logits_at, on_device
from sftlib.generation import hf_generate, tree_decoder
from sftlib.generation.decoding_check import Method, choose_method
from sftlib.generation.fork_decoder import ForkDecoder
from sftlib.generation.hf_generate import Streamer
from sftlib.generation.tree_decoder import Prompt, Reply
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.inference import GenerationSettings

# The KV cache's size, in micro-batches. A wider one spreads the reading of the weights over more tokens, but in a tree
# every token also pays for every key.
CACHED_MICROBATCHES = {"cpu": 1, "cuda": 2}
# Tokens that a fork must save, as its few rows are decoded by themselves. A GPU would decode many more in that time.
FORK_OVERHEAD = {"cpu": 256, "cuda": 65_536}
FIRST_ROUND = 256  # new tokens. Replies that have not stopped go on in longer rounds


class ReplyText(str):
    """A reply without its reasoning and its stop token."""

    cut_short = False  # whether it met the limit on new tokens, or the model's last position, before it stopped
    probability: float | None = None  # among the labels, if it was chosen from those

    @classmethod
    def of(cls, tokens: list[int], stops: Collection[int], encoder: Encoder) -> Self:
        has_stopped = tokens[-1] in stops
        text = cls(encoder.reply_text(tokens[:-1] if has_stopped else tokens))
        text.cut_short = not has_stopped
        return text


class Answer(NamedTuple):
    prompt: Prompt  # of the window that gave it
    tokens: list[int]  # stop token included


@dataclass(eq=False)
class Generator:
    """Decodes greedily. Every rank makes the same calls, and gets every reply."""

    wrapper: ModelWrapper
    encoder: Encoder
    plan: ExecutionPlan
    ranks: Ranks
    method: Method | None = None  # the decoding check chooses it, on the first prompt

    @cached_property
    def stops(self) -> tuple[int, ...]:
        """Read on first use, as a model that cannot generate may have no generation config."""
        return stop_tokens(self.wrapper, self.encoder)

    def answers(self, questions: Sequence[Sequence[Prompt]], max_new_tokens: int | None) -> list[Answer | None]:
        """A question is one prompt, or one for each window of a passage. None for one that is too long to run."""
        limit = self.encoder.max_length
        fitting = {number: prompts for number, prompts in enumerate(questions) if max(map(len, prompts)) < limit}
        replies = iter(self.replies(list(itertools.chain(*fitting.values())), max_new_tokens))
        found = {}
        for number, prompts in fitting.items():
            candidates = [reply for reply in itertools.islice(replies, len(prompts)) if reply]
            prompt, best = max(zip(prompts, candidates, strict=True), key=lambda pair: self._merit(pair[1]))
            found[number] = Answer(prompt, best.tokens)
        return [found.get(number) for number in range(len(questions))]

    def _merit(self, reply: Reply) -> tuple[bool, float]:
        """Most windows lack the answer and say so with confidence, so any answer comes before that."""
        is_answer = self.encoder.reply_text(reply.tokens).strip(" .").lower() not in ("", NO_ANSWER)
        return is_answer, sum(reply.log_probabilities)

    def replies(self, prompts: Sequence[Prompt], max_new_tokens: int | None) -> list[Reply | None]:
        """None for a prompt that is too long to run. With no limit, a reply may go on to the model's last position."""
        fitting = {number: prompt for number, prompt in enumerate(prompts) if len(prompt) < self.encoder.max_length}
        if fitting and self.method is None:
            first_prompt = next(iter(fitting.values()))
            self.method = choose_method(self.wrapper, self.plan, first_prompt, self.ranks)
        replies = self._shared_out(fitting, min(max_new_tokens or FIRST_ROUND, FIRST_ROUND))
        self._finish(fitting, replies, max_new_tokens)
        return [replies.get(number) for number in range(len(prompts))]

    def _finish(self, prompts: dict[int, Prompt], replies: dict[int, Reply], most: int | None) -> None:
        """Extend the replies that have not stopped. A batch is sized by its limit, so a high one would batch none."""
        limits = {number: room(self.wrapper, self.encoder, prompt, most) for number, prompt in prompts.items()}
        length = FIRST_ROUND
        while True:
            unfinished: dict[int, Prompt] = {}
            for number, reply in replies.items():
                if reply.tokens[-1] not in self.stops and len(reply.tokens) < limits[number]:
                    unfinished[number] = [*map(int, prompts[number]), *reply.tokens]
            if not unfinished:
                return
            left = max(limits[number] - len(replies[number].tokens) for number in unfinished)
            for number, more in self._shared_out(unfinished, min(length, left)).items():
                replies[number].tokens.extend(more.tokens)
                replies[number].log_probabilities.extend(more.log_probabilities)
            length *= 2

    def _shared_out(self, prompts: dict[int, Prompt], max_new_tokens: int) -> dict[int, Reply]:
        def work(wrapper: ModelWrapper) -> dict[int, Reply]:
            with _in_lockstep(wrapper, self.ranks):
                return self._own_replies(prompts, max_new_tokens)

        with self.wrapper.evaluating(self.plan):
            own = self.wrapper(work)
        return {number: reply for part in self.ranks.gather(own) for number, reply in part.items()}

    def _own_replies(self, prompts: dict[int, Prompt], max_new_tokens: int) -> dict[int, Reply]:
        """The replies to this rank's share of the prompts. Both are keyed by the prompt's number."""
        wrapper, device = self.wrapper, self.wrapper.parallel.device.type
        packer = replace(self.plan.packer, forks=False)  # the tree decoder keeps a trunk by itself
        alone = {number: ids for number, ids in prompts.items() if not self._can_be_batched(ids, max_new_tokens)}
        together = {number: ids for number, ids in prompts.items() if number not in alone}

        cache_tokens = CACHED_MICROBATCHES[device] * packer.micro_batch_tokens
        # As many replies as fit the cache, if on average they are half as long as they may be.
        most_prompts = max(1, 2 * cache_tokens // max_new_tokens)
        replies: dict[int, Reply] = {}
        hf_batches = _in_groups(self._own_microbatches(alone, packer), prompts, 1)
        if self.method == "tree":
            trees = _in_groups(self._own_microbatches(together, packer), prompts, most_prompts)
            replies = tree_decoder.decode(wrapper, trees, max_new_tokens, self.stops, cache_tokens)
        else:
            packer = replace(packer, packing="none", micro_batch_tokens=cache_tokens, flat_below=0.0)
            if self.method == "fork":
                packer = replace(packer, forks=True, costs=replace(packer.costs, overhead=FORK_OVERHEAD[device]))
            microbatches = self._own_microbatches(together, packer)
            hf_batches += _in_groups(microbatches, prompts, most_prompts)
            for fork in (microbatch for microbatch in microbatches if microbatch.branches):
                decoder = ForkDecoder(wrapper, fork.input_ids[0])
                for batch in _in_groups(fork.branches, prompts, most_prompts):
                    new = decoder.replies(list(batch.values()), max_new_tokens, self.stops)
                    replies.update(zip(batch, new, strict=True))

        for batch in hf_batches:
            batch_prompts = list(batch.values())
            limit = room(wrapper, self.encoder, batch_prompts[0], max_new_tokens)  # the same for all of a batch
            new = hf_generate.greedy_replies(wrapper, batch_prompts, limit, self.stops)
            replies.update(zip(batch, new, strict=True))
        return replies

    def _can_be_batched(self, prompt: Prompt, max_new_tokens: int) -> bool:
        if self.method == "alone":
            return False
        packer = self.plan.packer
        too_long = packer.micro_batch_tokens if self.method == "padded" else packer.dense_limit
        if too_long and len(prompt) >= too_long:
            return False
        if room(self.wrapper, self.encoder, prompt, max_new_tokens) < max_new_tokens:
            return False  # a batch has one limit for all its replies
        # Past `alone_above` the rotary embedding would change for the neighbours too.
        return packer.alone_above is None or len(prompt) + max_new_tokens <= packer.alone_above

    def _own_microbatches(self, prompts: dict[int, Prompt], packer: Packer) -> list[MicroBatch]:
        """This rank's prompts, as training would pack them. Each carries its number as its one target."""
        sequences = [tree.as_prompt(prompt, target=number) for number, prompt in prompts.items()]
        return packer.microbatches(sequences, self.wrapper.parallel.data_rank, self.wrapper.parallel.data_ranks)


def _in_groups(passes: Iterable[MicroBatch], prompts: dict[int, Prompt], most: int) -> list[dict[int, Prompt]]:
    """The prompts of each pass by their numbers, up to `most` at a time."""
    groups = []
    for one_pass in passes:
        numbers = one_pass.target_ids.tolist()
        for start in range(0, len(numbers), most):
            groups.append({number: prompts[number] for number in numbers[start : start + most]})
    return groups


def stop_tokens(wrapper: ModelWrapper, encoder: Encoder) -> tuple[int, ...]:
    """The prompt format's and the model's own, as in an export's generation config."""
    own = wrapper.model.generation_config.eos_token_id
    if not isinstance(own, list):  # one token, or None
        own = [own]
    stops = [*encoder.stop_token_ids, *own]
    return tuple(token for token in dict.fromkeys(stops) if token is not None)


def room(wrapper: ModelWrapper, encoder: Encoder, prompt: Prompt, max_new_tokens: int | None) -> int:
    """How many new tokens fit before the model's last position. One that has none may write --max-length of them."""
    limit = wrapper.source.position_limit
    if not limit:
        return max_new_tokens or encoder.max_length
    left = max(limit, encoder.max_length) - len(prompt)
    return min(max_new_tokens or left, left)


@contextmanager
def _in_lockstep(wrapper: ModelWrapper, ranks: Ranks) -> Iterator[None]:
    """FSDP gathers each block in every pass, so a rank that has finished runs dummy passes while another works.

    Before each pass the ranks tell each other whether any of them still has work. If the blocks stay gathered, one
    dummy pass together is enough.
    """

    def dummy_pass() -> None:
        logits_at(wrapper, [0], {"input_ids": on_device(wrapper, [[0, 0]]), "use_cache": False})

    if not wrapper.parallel.sharded or ranks.size == 1:
        yield
        return
    if wrapper.plan.keeps_gathered:
        dummy_pass()
        yield
        return

    def announce(*_: object) -> None:
        ranks.all_reduce_max([True])

    with wrapper.model.register_forward_pre_hook(announce, prepend=True):
        yield
    while ranks.all_reduce_max([False])[0]:
        dummy_pass()


@dataclass(frozen=True)
class Sampler:
    """Draws or streams replies, a prompt at a time, and leaves the caller's random numbers as they were."""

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

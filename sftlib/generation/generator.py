"""Replies to many prompts, shared out over the ranks. Each is what the prompt alone would get."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from sftlib.data.batching import tree
from sftlib.data.batching.packing import Packer
from sftlib.data.batching.tree import MicroBatch
from sftlib.data.encoding import Encoder
from sftlib.data.example import NO_ANSWER
from sftlib.distributed.ranks import Ranks
from sftlib.engine.loss import logits_at, on_device
from sftlib.generation import decoders
from sftlib.generation.decoders import Prompt, Reply, Streamer
from sftlib.generation.decoding_check import Method, choose_method
from sftlib.model.plan import ExecutionPlan
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.inference import CUT_MARK, GenerationSettings

OnText = Callable[[str], object] | None  # gets each piece of a reply as it is generated, reasoning included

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

    def marked(self) -> str:
        return self + CUT_MARK * self.cut_short

    def as_row(self) -> dict[str, object]:
        """A line of `sftlib generate --json`."""
        if self.probability is not None:
            return {"text": self, "probability": round(self.probability, 4)}
        return {"text": self, "cut_short": True} if self.cut_short else {"text": self}


@dataclass(eq=False)
class Generator:
    """Every rank makes the same calls, and gets every reply. Only greedy replies need a `plan` with a packing."""

    wrapper: ModelWrapper
    encoder: Encoder
    plan: ExecutionPlan
    ranks: Ranks
    method: Method | None = None  # the decoding check chooses it, on the first prompt

    @cached_property
    def stops(self) -> tuple[int, ...]:
        """Read on first use, as a model that cannot generate may have no generation config."""
        return stop_tokens(self.wrapper, self.encoder)

    def text(self, tokens: list[int]) -> ReplyText:
        has_stopped = tokens[-1] in self.stops
        text = ReplyText(self.encoder.reply_text(tokens[:-1] if has_stopped else tokens))
        text.cut_short = not has_stopped
        return text

    def answers(self, questions: Sequence[Sequence[Prompt]], max_new_tokens: int | None) -> list[Reply | None]:
        """A question is one prompt, or one for each window of a passage. None for one that is too long to run."""
        to_run = [prompts if max(map(len, prompts)) < self.encoder.max_length else () for prompts in questions]
        replies = iter(self.replies(list(itertools.chain(*to_run)), max_new_tokens))
        return [max(itertools.islice(replies, len(prompts)), key=self._merit, default=None) for prompts in to_run]

    def _merit(self, reply: Reply) -> tuple[bool, float]:
        """Most windows lack the answer and say so with confidence, so any answer comes before that."""
        is_answer = self.encoder.reply_text(reply.tokens).strip(" .").lower() not in ("", NO_ANSWER)
        return is_answer, sum(reply.log_probabilities)

    def replies(self, prompts: Sequence[Prompt], max_new_tokens: int | None) -> list[Reply]:
        """The greedy replies to prompts that fit. With no limit, they may go on to the model's last position."""
        if prompts and self.method is None:
            self.method = choose_method(self.wrapper, self.plan, prompts[0], self.ranks)
        replies = [Reply(prompt, self._room(prompt, max_new_tokens), self.stops) for prompt in prompts]
        while unfinished := [reply for reply in replies if not reply.is_finished]:
            self._run_round(unfinished)
        return replies

    def _run_round(self, replies: list[Reply]) -> None:
        """Make replies of one length up to twice as long. A batch is sized by its limit, so a high one batches none."""
        done = len(replies[0].tokens)
        length = max(FIRST_ROUND, done)
        parts = [Reply(reply.sequence, min(length, reply.limit - done), self.stops) for reply in replies]

        def work(wrapper: ModelWrapper) -> None:
            with _in_lockstep(wrapper, self.ranks):
                self._decode_own_share(parts)

        with self.wrapper.evaluating(self.plan):
            self.wrapper(work)
        own = {number: replace(part, prompt=()) for number, part in enumerate(parts) if part.tokens}
        found = {number: part for share in self.ranks.gather(own) for number, part in share.items()}
        for number, reply in enumerate(replies):
            reply.tokens += found[number].tokens
            reply.log_probabilities += found[number].log_probabilities

    def _decode_own_share(self, replies: list[Reply]) -> None:
        wrapper, device = self.wrapper, self.wrapper.parallel.device.type
        packer = replace(self.plan.packer, forks=False)  # the tree decoder keeps a trunk by itself
        limit = max(reply.limit for reply in replies)
        cache_tokens = CACHED_MICROBATCHES[device] * packer.micro_batch_tokens
        # As many replies as fit the cache, if on average they are half as long as they may be.
        most = max(1, 2 * cache_tokens // limit)

        together = [reply for reply in replies if self._can_be_batched(reply, limit)]
        alone = [reply for reply in replies if not self._can_be_batched(reply, limit)]
        batches = _in_groups(self._own_microbatches(alone, packer), alone, 1)
        if self.method == "tree":
            trees = _in_groups(self._own_microbatches(together, packer), together, most)
            decoders.as_trees(wrapper, trees, cache_tokens)
        else:
            packer = replace(packer, packing="none", micro_batch_tokens=cache_tokens, flat_below=0.0)
            if self.method == "fork":
                packer = replace(packer, forks=True, costs=replace(packer.costs, overhead=FORK_OVERHEAD[device]))
            microbatches = self._own_microbatches(together, packer)
            batches += _in_groups(microbatches, together, most)
            for fork in (microbatch for microbatch in microbatches if microbatch.branches):
                decoders.as_fork(wrapper, fork.input_ids[0], _in_groups(fork.branches, together, most))
        for batch in batches:
            decoders.padded(wrapper, batch)

    def _can_be_batched(self, reply: Reply, limit: int) -> bool:
        if self.method == "alone" or reply.limit < limit:  # a batch has one limit for all its replies
            return False
        packer = self.plan.packer
        too_long = packer.micro_batch_tokens if self.method == "padded" else packer.dense_limit
        if too_long and len(reply.prompt) >= too_long:
            return False
        # Past `alone_above` the rotary embedding would change for the neighbours too.
        return packer.alone_above is None or len(reply.prompt) + limit <= packer.alone_above

    def _own_microbatches(self, replies: list[Reply], packer: Packer) -> list[MicroBatch]:
        """This rank's prompts, as training would pack them. Each carries its number as its one target."""
        sequences = [tree.as_prompt(reply.prompt, target=number) for number, reply in enumerate(replies)]
        return packer.microbatches(sequences, self.wrapper.parallel.data_rank, self.wrapper.parallel.data_ranks)

    def _room(self, prompt: Prompt, max_new_tokens: int | None) -> int:
        """How many new tokens fit before the model's last position. One that has none may write --max-length."""
        limit = self.wrapper.source.position_limit
        if not limit:
            return max_new_tokens or self.encoder.max_length
        left = max(limit, self.encoder.max_length) - len(prompt)
        return min(max_new_tokens or left, left)

    def draw(self, prompt: Prompt, settings: GenerationSettings, on_text: OnText, seed: int | None = None) -> list[int]:
        """Sample or stream one reply with the model's own `generate`, and leave the caller's random numbers alone."""
        wrapper, device = self.wrapper, self.wrapper.parallel.device
        options = settings.options()
        options |= {"max_new_tokens": self._room(prompt, settings.max_new_tokens), "eos_token_id": list(self.stops)}
        if on_text:
            options["streamer"] = Streamer(self.encoder.tokenizer, self.stops, on_text)
        with wrapper.evaluating(self.plan), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(self._seed(settings) if seed is None else seed)
            output = wrapper(lambda wrapper: decoders.generate(wrapper, [prompt], **options))
        return output.sequences[0, len(prompt) :].tolist()

    def draw_each(self, prompts: dict[int, Prompt], settings: GenerationSettings, first: int) -> dict[int, list[int]]:
        """The ranks take turns at the prompts. Each has a seed of its own, by `first` plus its number."""
        seed, parallel = self._seed(settings) + first, self.wrapper.parallel
        own = list(prompts)
        if not parallel.sharded:  # or else every pass gathers the weights, and needs all ranks
            own = own[parallel.data_rank :: parallel.data_ranks]
        replies = {number: self.draw(prompts[number], settings, None, seed + number) for number in own}
        return {number: reply for part in self.ranks.gather(replies) for number, reply in part.items()}

    def _seed(self, settings: GenerationSettings) -> int:
        if settings.seed is not None:
            return settings.seed
        return self.ranks.gather(int.from_bytes(os.urandom(4)))[0]  # rank 0's, as tensor ranks must draw alike


def _in_groups(passes: Iterable[MicroBatch], replies: list[Reply], most: int) -> list[list[Reply]]:
    """The replies to the prompts of each pass, up to `most` at a time."""
    groups = []
    for one_pass in passes:
        numbers = one_pass.target_ids.tolist()
        for start in range(0, len(numbers), most):
            groups.append([replies[number] for number in numbers[start : start + most]])
    return groups


def stop_tokens(wrapper: ModelWrapper, encoder: Encoder) -> tuple[int, ...]:
    """The prompt format's and the model's own, as in an export's generation config."""
    own = wrapper.model.generation_config.eos_token_id
    if not isinstance(own, list):  # one token, or None
        own = [own]
    stops = [*encoder.stop_token_ids, *own]
    return tuple(token for token in dict.fromkeys(stops) if token is not None)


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

"""Answer a question from a long passage: generate a reply in every window, and keep the likeliest."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from sftlib.data.example import NO_ANSWER
from sftlib.generation.generator import Generator
from sftlib.generation.tree_decoder import Prompt, Reply


class Answer(NamedTuple):
    prompt: Prompt  # of the window that gave it
    tokens: list[int]  # stop token included


def answers(
    generator: Generator, questions: Sequence[Sequence[Prompt]], max_new_tokens: int | None
) -> list[Answer | None]:
    """Each question is its one prompt, or one for each window. None for a question that is too long to run."""
    limit = generator.encoder.max_length
    fitting = {number: prompts for number, prompts in enumerate(questions) if max(map(len, prompts)) < limit}
    replies = iter(generator.replies(list(itertools.chain(*fitting.values())), max_new_tokens))
    found = {}
    for number, prompts in fitting.items():
        candidates = [reply for reply in itertools.islice(replies, len(prompts)) if reply]
        best = max(range(len(prompts)), key=[_merit(generator, reply) for reply in candidates].__getitem__)
        found[number] = Answer(prompts[best], candidates[best].tokens)
    return [found.get(number) for number in range(len(questions))]


def _merit(generator: Generator, reply: Reply) -> tuple[bool, float]:
    """Most windows lack the answer and say so with confidence, so any answer comes before that."""
    text = generator.encoder.reply_text(reply.tokens)
    is_answer = text.strip(" .").lower() not in ("", NO_ANSWER)
    return is_answer, sum(reply.log_probabilities)

"""Shorten the prompt of an overlong turn. Only the data's text is cut, before the template is applied."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

from sftlib.data.encoding.sequences import TurnIds
from sftlib.data.example import SYSTEM_ROLES, Example

LONGEST_WORD = 30  # characters; a space further away than this is not worth the text that it would cost
_INTERPOLATIONS = 4  # tries, before the search falls back to halving


class Cut(NamedTuple):
    """A way to shorten an example, in units of its own: characters, or exchanges."""

    size: int  # how many units the whole example has
    keeping: Callable[[int], Example]  # the example with only so many of them


def truncated(example: Example, whole: TurnIds, limit: int, tokenize: Callable[[Example], TurnIds]) -> TurnIds:
    """A turn within the limit: its prompt is shortened, and its target only if no prompt leaves room for it.

    A prompt that cannot be made short enough gets no target at all.
    """
    # Tokenizing is nearly all of the work, so no version is tokenized twice, least of all the whole one.
    known = [(example, whole)]

    def ids_of(version: Example) -> TurnIds:
        for earlier, ids in known:
            if earlier is version:
                return ids
        known.append((version, tokenize(version)))
        return known[-1][1]

    turn = whole
    if turn.length > limit and example.kind != "text":
        if len(turn.target) < limit:
            turn = ids_of(_shorten(example, limit, lambda version: ids_of(version).length))
        if turn.length > limit:  # the target loses its end anyway, so it leaves the prompt up to half
            turn = ids_of(_shorten(example, limit // 2, lambda version: len(ids_of(version).prompt)))
    return TurnIds(turn.prompt, turn.target[: max(0, limit - len(turn.prompt))])


def _shorten(example: Example, limit: int, measure: Callable[[Example], int]) -> Example:
    """`example` with as much of its prompt as fits `limit` tokens, or with the least prompt if none does.

    A chat must end on the turn to be trained. The cuts are tried in order, each only if the one before is not enough.
    """
    cuts_of_kind = {
        "squad": (_cut_passage, _cut_prompt),
        "pairs": (_cut_prompt,),
        "chat": (_cut_oldest_turns, _cut_messages),
    }
    length = measure(example)
    for make_cut in cuts_of_kind[example.kind]:
        if length <= limit:
            break
        example, length = longest_that_fits(make_cut(example), length, limit, measure)
    return example


def find_answer(passage: str, answer: str, start: int | None) -> tuple[int, int]:
    """Where the answer is: the occurrence nearest to `start`, which may be wrong. (0, 0) if there is none.

    find_answer("a cat, a cat", "cat", 8) == (9, 12)
    """
    pattern = r"\s+".join(map(re.escape, answer.split()))  # its words, with any whitespace between them
    expected_start = start or 0
    for flags in (re.NOFLAG, re.IGNORECASE):
        spans = [match.span() for match in re.finditer(pattern, passage, flags)]
        if spans:
            return min(spans, key=lambda span: abs(span[0] - expected_start))
    return 0, 0


def window(passage: str, span: tuple[int, int], extra: int, before_share: float) -> str:
    """`span` with up to `extra` characters around it, in whole words where the text has spaces.

    window("one two three four five", (8, 13), 12, 0.5) == "two three four"
    """
    span_start, span_end = span
    room_after = len(passage) - span_end
    # What one side has no room for goes to the other.
    before = max(int(extra * before_share), extra - room_after)
    before = min(before, span_start)
    start = span_start - before
    end = span_end + extra - before

    # Move each edge inwards to a space, but never into the span.
    if start > 0:
        space = passage.find(" ", start - 1, min(span_start, start + LONGEST_WORD))
        if space >= 0:
            start = space + 1
    if end < len(passage):
        space = passage.rfind(" ", max(span_end, end - LONGEST_WORD), end + 1)
        if space >= 0:
            end = space
    return passage[start:end]


def cut_middle(text: str, keep: int) -> str:
    """Both ends of a text, as an instruction tends to stand at one end and its cue at the other.

    cut_middle("Translate: a b c d e. French:", 20) == "Translate:e. French:"
    """
    if keep >= len(text):
        return text
    head = keep // 2
    tail = keep - head
    return text[:head] + text[len(text) - tail :]


def _cut_passage(example: Example) -> Cut:
    """The answer stays whole. The units are the passage's other characters."""
    span = (0, 0)
    if example.references:
        span = find_answer(example.passage, example.response, example.answer_start)
    spare = len(example.passage) - (span[1] - span[0])
    # The answer keeps its relative place. Were it always central, the model would learn to look there.
    before_share = span[0] / max(spare, 1)

    def keeping(extra: int) -> Example:
        return dataclasses.replace(example, passage=window(example.passage, span, extra, before_share))

    return Cut(spare, keeping)


def _cut_prompt(example: Example) -> Cut:
    """The prompt and the system text are held to one length: a character more than asked, so neither is emptied."""

    def keeping(size: int) -> Example:
        system = example.system
        if system:
            system = cut_middle(system, size + 1)
        return dataclasses.replace(example, prompt=cut_middle(example.prompt, size + 1), system=system)

    return Cut(max(len(example.prompt), len(example.system or "")), keeping)


def _cut_oldest_turns(example: Example) -> Cut:
    """Whole exchanges go, so that roles still alternate and a tool's result keeps its call. System turns stay."""
    messages = example.messages
    # Where each exchange starts, the latest first. The latest is always kept.
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    starts.reverse()
    if not starts:
        starts = [0]

    def keeping(earlier_exchanges: int) -> Example:
        start = 0
        if earlier_exchanges < len(starts):
            start = starts[earlier_exchanges]
        system = [message for message in messages[:start] if message["role"] in SYSTEM_ROLES]
        return dataclasses.replace(example, messages=(*system, *messages[start:]))

    return Cut(len(starts), keeping)


def _cut_messages(example: Example) -> Cut:
    """Every earlier message is held to one length, so the longest are cut first."""
    *history, reply = example.messages

    def keeping(size: int) -> Example:
        cut = [message | {"content": cut_middle(message["content"], size + 1)} for message in history]
        return dataclasses.replace(example, messages=(*cut, reply))

    return Cut(max(len(message["content"]) for message in history), keeping)


def longest_that_fits(cut: Cut, length: int, limit: int, measure: Callable[[Example], int]) -> tuple[Example, int]:
    """The longest version that fits, to within 1%, and its length. The uncut example has `length` tokens.

    The search narrows the units between `low`, which fits unless nothing does, and `high`, which does not.
    """
    best = cut.keeping(0)
    low, low_length = 0, measure(best)
    high, high_length = cut.size, length
    slack = limit // 100
    tries = 0
    while high - low > 1 and low_length < limit - slack:
        # Tokens grow about evenly with text, so interpolation needs few tries. Halving bounds the worst case.
        tries += 1
        share = 0.5
        if tries <= _INTERPOLATIONS:
            aim = limit - slack / 2
            share = (aim - low_length) / (high_length - low_length)
        guess = low + int(share * (high - low))
        middle = min(max(guess, low + 1), high - 1)

        candidate = cut.keeping(middle)
        measured = measure(candidate)
        if measured <= limit:
            best = candidate
            low, low_length = middle, measured
        else:
            high, high_length = middle, measured
    return best, low_length

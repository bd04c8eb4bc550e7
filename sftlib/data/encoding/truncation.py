"""Shorten the prompt of an overlong turn. Only the data's text is cut, before the template is applied."""

import dataclasses
import re
from collections.abc import Callable

from sftlib.data.example import Example

# A way to shorten an example: how many units it has, and the example with only so many of them kept.
Cut = tuple[int, Callable[[int], Example]]


def shorten(example: Example, limit: int, measure: Callable[[Example], int]) -> Example:
    """`example` with as much of its prompt as fits `limit` tokens, or with the least prompt if none does.

    A chat must end on the turn to be trained. The cuts are tried in order, each only if the one before is not enough.
    """
    steps = {"squad": (_passage, _prompt), "pairs": (_prompt,), "chat": (_oldest_turns, _contents)}[example.kind]
    length = measure(example)
    for step in steps:
        if length <= limit:
            break
        size, keeping = step(example)
        example, length = _largest(keeping, size, length, limit, measure)
    return example


def find_answer(passage: str, answer: str, start: int | None) -> tuple[int, int]:
    """Where the answer is: the occurrence nearest to `start`, which may be wrong. (0, 0) if there is none.

    find_answer("a cat, a cat", "cat", 8) == (9, 12)
    """
    words = r"\s+".join(map(re.escape, answer.split()))
    for flags in (re.NOFLAG, re.IGNORECASE):
        if spans := [match.span() for match in re.finditer(words, passage, flags)]:
            return min(spans, key=lambda span: abs(span[0] - (start or 0)))
    return 0, 0


def window(passage: str, span: tuple[int, int], extra: int, before_share: float) -> str:
    """`span` with up to `extra` characters around it, in whole words where the text has spaces.

    window("one two three four five", (8, 13), 12, 0.5) == "two three four"
    """
    before = min(span[0], max(int(extra * before_share), extra - (len(passage) - span[1])))
    start, end = span[0] - before, span[1] + extra - before
    if start > 0 and (space := passage.find(" ", start - 1, min(span[0], start + 30))) >= 0:
        start = space + 1
    if end < len(passage) and (space := passage.rfind(" ", max(span[1], end - 30), end + 1)) >= 0:
        end = space
    return passage[start:end]


def cut_middle(text: str, keep: int) -> str:
    """Both ends of a text, as an instruction tends to stand at one end and its cue at the other.

    cut_middle("Translate: a b c d e. French:", 20) == "Translate:e. French:"
    """
    return text if keep >= len(text) else text[: keep // 2] + text[len(text) - (keep + 1) // 2 :]


def _passage(example: Example) -> Cut:
    span = find_answer(example.passage, example.response, example.answer_start) if example.references else (0, 0)
    # The answer keeps its relative place. Were it always central, the model would learn to look there.
    spare = len(example.passage) - (span[1] - span[0])
    share = span[0] / max(spare, 1)
    return spare, lambda extra: dataclasses.replace(example, passage=window(example.passage, span, extra, share))


def _prompt(example: Example) -> Cut:
    def keeping(size: int) -> Example:
        system = example.system and cut_middle(example.system, size + 1)
        return dataclasses.replace(example, prompt=cut_middle(example.prompt, size + 1), system=system)

    return max(len(example.prompt), len(example.system or "")), keeping


def _oldest_turns(example: Example) -> Cut:
    """Whole exchanges go, so that roles still alternate and a tool's result keeps its call. System turns stay."""
    messages = example.messages
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"][::-1] or [0]

    def keeping(earlier: int) -> Example:
        start = starts[earlier] if earlier < len(starts) else 0
        system = [message for message in messages[:start] if message["role"] in ("system", "developer")]
        return dataclasses.replace(example, messages=(*system, *messages[start:]))

    return len(starts), keeping


def _contents(example: Example) -> Cut:
    """Every earlier message is held to one length, so the longest are cut first."""
    *history, reply = example.messages

    def keeping(size: int) -> Example:
        cut = [message | {"content": cut_middle(message["content"], size + 1)} for message in history]
        return dataclasses.replace(example, messages=(*cut, reply))

    return max(len(message["content"]) for message in history), keeping


def _largest(
    keeping: Callable[[int], Example], size: int, length: int, limit: int, measure: Callable[[Example], int]
) -> tuple[Example, int]:
    """The longest version that fits, to within 1%, and its length. Keeping all `size` units gives `length` tokens."""
    best = keeping(0)
    low, low_length, high, high_length = 0, measure(best), size, length
    slack, tries = limit // 100, 0
    while high - low > 1 and low_length < limit - slack:
        # Tokens grow about evenly with text, so interpolation needs few tries. Halving bounds the worst case.
        tries += 1
        share = (limit - slack / 2 - low_length) / (high_length - low_length) if tries <= 4 else 0.5
        middle = min(max(low + int(share * (high - low)), low + 1), high - 1)
        candidate = keeping(middle)
        if (measured := measure(candidate)) <= limit:
            best, low, low_length = candidate, middle, measured
        else:
            high, high_length = middle, measured
    return best, low_length

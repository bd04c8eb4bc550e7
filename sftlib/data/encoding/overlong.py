"""Fit an overlong example into --max-length: cut its prompt, read its passage in windows, or part its text."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import xxhash

from sftlib.data.encoding.turns import TurnIds
from sftlib.data.example import NO_ANSWER, SYSTEM_ROLES, BadRow, Example

Span = tuple[int, int]  # a start and an end, in characters of the passage

LONGEST_WORD = 30  # characters; a space further away than this is not worth the text that it would cost
_INTERPOLATIONS = 4  # tries, before the search falls back to halving
OVERLAP = 0.25  # the share of a window that the next one repeats
NEGATIVES = 2  # the most windows without its answer that a question trains on
MOST_RESERVED = 512  # tokens
SMALLEST = 16  # tokens of a passage in a window
CHARACTERS_PER_TOKEN = 6  # a first guess, on the high side


class Cut(NamedTuple):
    """A way to shorten an example, in units of its own: characters, or exchanges."""

    size: int  # how many units the whole example has
    keeping: Callable[[int], Example]  # the example with only so many of them


def truncated(example: Example, whole: TurnIds, limit: int, tokenize: Callable[[Example], TurnIds]) -> TurnIds:
    """Return the turn within the limit: its prompt is shortened, and its target only if no prompt leaves room for it.

    Only the data's text is cut, before the template is applied. A prompt that cannot be made short enough gets no
    target at all.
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


def find_answer(passage: str, answer: str, start: int | None) -> Span:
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


def _answer_span(example: Example) -> Span:
    return find_answer(example.passage, example.response, example.answer_start) if example.references else (0, 0)


def window(passage: str, span: Span, extra: int, before_share: float) -> str:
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
    span = _answer_span(example)
    spare = len(example.passage) - (span[1] - span[0])
    # The answer keeps its relative place. Were it always central, the model would learn to look there.
    before_share = span[0] / max(spare, 1)

    def keeping(extra: int) -> Example:
        return replace(example, passage=window(example.passage, span, extra, before_share))

    return Cut(spare, keeping)


def _cut_prompt(example: Example) -> Cut:
    """The prompt and the system text are held to one length: a character more than asked, so neither is emptied."""

    def keeping(size: int) -> Example:
        system = example.system and cut_middle(example.system, size + 1)
        return replace(example, prompt=cut_middle(example.prompt, size + 1), system=system)

    return Cut(max(len(example.prompt), len(example.system or "")), keeping)


def _cut_oldest_turns(example: Example) -> Cut:
    """Whole exchanges go, so that roles still alternate and a tool's result keeps its call. System turns stay."""
    messages = example.messages
    # Where each exchange starts, the latest first. The latest is always kept.
    starts = [index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"] or [0]

    def keeping(earlier_exchanges: int) -> Example:
        start = starts[earlier_exchanges]
        system = [message for message in messages[:start] if message["role"] in SYSTEM_ROLES]
        return replace(example, messages=(*system, *messages[start:]))

    return Cut(len(starts), keeping)


def _cut_messages(example: Example) -> Cut:
    """Every earlier message is held to one length, so the longest are cut first."""
    *history, reply = example.messages

    def keeping(size: int) -> Example:
        cut = [message | {"content": cut_middle(message["content"], size + 1)} for message in history]
        return replace(example, messages=(*cut, reply))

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


def in_parts(text: TurnIds, limit: int) -> list[TurnIds]:
    """A plain text in even parts, which have each of its targets once. A part opens with the token before its first.

    <s> a b c d e f </s>   gives   <s> [a b c]   <s> c [d e]   <s> e [f </s>]
    """
    start = text.prompt if len(text.prompt) + 1 < limit else []
    ids = text.prompt + text.target
    first = max(1, len(text.prompt))  # nothing predicts a text's first token
    count = math.ceil((len(ids) - first) / (limit - len(start) - 1))
    bounds = [first + math.ceil((len(ids) - first) * number / count) for number in range(count + 1)]
    return [
        TurnIds(ids[:begin] if begin == first else [*start, ids[begin - 1]], ids[begin:end])
        for begin, end in itertools.pairwise(bounds)
    ]


def reserved_tokens(room: int) -> int:
    """Of the `room` that the prompt's own wording leaves, what is kept for the question and the answer."""
    return min(room // 3, MOST_RESERVED)


class Cutter:
    """Cuts a passage into overlapping windows. It remembers the last, as a passage's questions are mostly neighbours.

    The windows follow from the passage alone, so inference finds the same ones, and its questions share them. Only a
    question that is too long for the room kept for it gets smaller ones of its own.

        passage    a b c d e f g h i j
        windows    a b c d
                         d e f g
                               g h i j
    """

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._last: tuple[object, list[Span]] = (None, [])

    def spans(self, example: Example, prompt_length: Callable[[Example], int]) -> list[Span]:
        """The windows of the example's passage, in order. There are none if its question leaves them no room."""
        bare, asked = replace(example, passage="", prompt=""), replace(example, passage="")
        wording, with_question = prompt_length(bare), prompt_length(asked)
        if self._limit(wording) - wording < SMALLEST:
            raise BadRow(
                f"the prompt's own wording takes {wording} tokens, which leaves a window no room in --max-length "
                f"{self._max_length}; shorten its system prompt"
            )
        if with_question - wording > reserved_tokens(self._max_length - wording) / 2:
            bare, wording = asked, with_question
        if self._limit(wording) - wording < SMALLEST:
            return []
        key = example.passage, bare.prompt, example.system, wording
        if self._last[0] != key:
            self._last = key, _cut(example.passage, bare, self._limit(wording), prompt_length)
        return self._last[1]

    def _limit(self, wording: int) -> int:
        return self._max_length - reserved_tokens(self._max_length - wording)


def _cut(passage: str, bare: Example, limit: int, prompt_length: Callable[[Example], int]) -> list[Span]:
    """Windows that cover the passage, each of which makes a prompt of at most `limit` tokens with `bare`."""
    spaced = re.sub(r"\s", " ", passage)  # in which to look for the ends of words

    def size_from(start: int) -> int:
        """The characters of the window that starts there."""

        def keeping(size: int) -> Example:
            stretch = spaced[start : start + size + 1]  # one more, which tells whether a word ends there
            return replace(bare, passage=passage[start : start + len(window(stretch, (0, 0), size, 0))])

        # The rest of the passage is not tokenized, or the work would grow with the square of its length.
        size = CHARACTERS_PER_TOKEN * limit
        while (length := prompt_length(keeping(size))) <= limit:
            if start + size >= len(passage):
                return len(passage) - start
            size *= 2
        longest, _ = longest_that_fits(Cut(min(size, len(passage) - start), keeping), length, limit, prompt_length)
        return max(1, len(longest.passage))

    spans = [(0, size_from(0))]
    while spans[-1][1] < len(passage):
        start, end = spans[-1]
        start = _start_of_word(spaced, end - int(OVERLAP * (end - start)), earliest=start + 1)
        spans.append((start, start + size_from(start)))
    return spans


def _start_of_word(passage: str, place: int, earliest: int) -> int:
    """At or a little before `place`, where the text has spaces."""
    space = passage.rfind(" ", max(earliest, place - LONGEST_WORD), place)
    return place if space < 0 else space + 1


def in_window(example: Example, span: Span) -> Example:
    start, end = span
    return replace(example, passage=example.passage[start:end], answer_start=None)


def with_answer(example: Example, spans: list[Span]) -> list[Example]:
    """The example in each window that holds its whole answer. One that is longer than the overlap may be in none."""
    if not example.references:
        return []
    first, last = _answer_span(example)
    if first == last:
        raise BadRow(
            "the answer is not in the passage, so --overlong windows cannot tell which window holds it; "
            "quote it as the passage has it"
        )
    return [in_window(example, (start, end)) for start, end in spans if start <= first and last <= end]


def without_answer(example: Example, spans: list[Span]) -> list[Example]:
    """The example in a few windows that have no part of its answer, with the target that declines the question.

    They are drawn by the question, so that one window is answered for some questions and declined for others.
    """
    first, last = _answer_span(example)
    question = example.prompt.encode(errors="surrogatepass")
    declined = replace(example, response=NO_ANSWER, references=())
    chosen: list[Example] = []
    for start, end in sorted(spans, key=lambda span: xxhash.xxh3_64_intdigest(question, seed=span[0])):
        candidate = in_window(declined, (start, end))
        has_part = start < last and first < end
        # An answer's words may stand elsewhere too, where declining would be wrong.
        has_copy = any(find_answer(candidate.passage, text, None) != (0, 0) for text in example.references)
        if not has_part and not has_copy:
            chosen.append(candidate)
        if len(chosen) == NEGATIVES:
            break
    return chosen

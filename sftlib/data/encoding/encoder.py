"""Examples to token sequences, and to the prompts that inference gives for them."""

import copy
import datetime
import functools
import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from sftlib.data.encoding import limits, overlong
from sftlib.data.encoding.call_syntax import CallSyntax, Unreadable
from sftlib.data.encoding.prompt_format import NO_PREAMBLE, Preamble, PromptFormat
from sftlib.data.encoding.template import Template
from sftlib.data.encoding.tokenizer import fingerprint, install_template
from sftlib.data.encoding.tokens import Tokens
from sftlib.data.encoding.turns import TrainedTurns, TurnIds, Turns, join_turns, tokenize_trained
from sftlib.data.example import (
    BadRow,
    EvalPrompt,
    Example,
    Kind,
    LeftOut,
    TokenSequence,
    choice_replies,
    last_user_text,
)
from sftlib.errors import InputError
from sftlib.settings.data import DataSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REPLY_TOKENS = 64  # the room that advice leaves after a prompt
Sequences = tuple[TokenSequence, ...]


class Encoded(NamedTuple):
    sequences: Sequences  # none for an overlong example that is not to be truncated
    length: int  # of the longest sequence, before any cut
    truncated: bool = False  # or cut into windows
    remarks: tuple[str, ...] = ()


class Encoder:
    """Turns examples into sequences whose targets follow the tokens that inference gives, and end with a stop token.

    It puts the chat template, and any tokens that this needs, into `tokenizer`, which may then outgrow the model's
    embeddings.

    A chat template that prints today's date is given `date` (ISO; default today), and `prompt_format.date` records
    it. To get the same ids and fingerprint on a later day, a resumed run passes its checkpoint's `PromptFormat.date`.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        settings: DataSettings,
        max_length: int,
        *,
        offline: bool = False,
        date: str | None = None,
        closes_reasoning: bool = True,
        position_limit: int | None = None,
    ) -> None:
        self.tokenizer: Any = tokenizer  # whose own types leave it open whether a result is one text or a list
        self.max_length = max_length
        self.position_limit = position_limit  # the model's, past which no --max-length is advised
        self.has_windows = settings.overlong == "windows"
        self.preamble = Preamble(system=settings.system) if settings.system else NO_PREAMBLE
        self._train_on = settings.train_on
        self._truncates = settings.overlong == "truncate"
        self._cuts_text = settings.cuts_text_in_parts
        self._cutter = overlong.Cutter(max_length)

        day = datetime.date.fromisoformat(date) if date else datetime.date.today()
        known = len(tokenizer)
        # This may add tokens, so it comes before all that reads the vocabulary.
        with limits.watchdog.watching():
            self._replies = install_template(tokenizer, settings, day, offline, closes_reasoning)
            self._tokens = Tokens(tokenizer, max_length)
            self._turns = Turns(self._tokens, self._replies)
        self.added_token_ids = range(known, len(tokenizer))
        self._has_old_rules = settings.has_old_rules
        self._vocab_size = max(tokenizer.get_vocab().values()) + 1
        self.stop_token_ids: tuple[int, ...] = tuple(self._turns.stop_ids.values())

        self.prompt_format = PromptFormat(
            style="chat" if self.template else "plain",
            date=self.template.date if self.template else None,
            chat_template_kwargs=dict(settings.chat_template_kwargs or {}),
            prompt_template=settings.prompt_template,
            stop_token_ids=self.stop_token_ids,
            closes_reasoning=closes_reasoning,
        )

    def with_preamble(self, preamble: Preamble) -> Self:
        """A copy that adds this system prompt and these tools to the examples that it is given."""
        if not self._replies:  # a plain prompt has no roles, and no place for tools
            preamble = replace(preamble, system_role="system", tools=())
        other = copy.copy(self)
        other.preamble = preamble
        other.prompt_format = self.prompt_format.with_preamble(preamble)
        return other

    @property
    def template(self) -> Template | None:
        return self._replies.template if self._replies else None

    @property
    def marker_ids(self) -> list[int]:
        """The added tokens that the chat template writes, and its stop token."""
        if not self.template:
            return []
        written = [id for token, id in self.tokenizer.get_added_vocab().items() if self.template.mentions(token)]
        return sorted({*written, self.stop_token_ids[0]})

    @functools.cached_property
    def call_syntax(self) -> CallSyntax:
        """How the template writes tool calls. It raises `Unreadable` if they cannot be read back."""
        if not self._replies:
            raise Unreadable("there is no chat template")
        return CallSyntax(self._replies)

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for two encoders that give every example the same ids and mask."""
        return f"{self._fingerprint} {json.dumps(asdict(self.preamble))}"

    @functools.cached_property
    def _fingerprint(self) -> str:
        wording = self.template and self.template.sources, self.prompt_format.chat_template_kwargs
        markers = self._tokens.start, self._turns.sanitizes, self.prompt_format.closes_reasoning
        kept = self._train_on, self.max_length, self._truncates, self.has_windows, self._cuts_text
        return fingerprint(self.tokenizer, wording, markers, kept)

    @limits.watchdog.watching()
    def encode(self, examples: list[Example]) -> list[Encoded | BadRow]:
        """One result for each example. A `BadRow` is returned and not raised, so that the others are still encoded."""
        results = self._encode_each(examples)
        rejected = {number: example.rejected for number, example in enumerate(examples) if example.rejected}
        for number, other in zip(rejected, self._encode_each([*rejected.values()]), strict=True):
            results[number] = self._as_pair(results[number], other, examples[number].kind)
        return results

    def _as_pair(self, chosen: Encoded | BadRow, rejected: Encoded | BadRow, kind: Kind) -> Encoded | BadRow:
        if isinstance(chosen, BadRow):
            return chosen
        if isinstance(rejected, BadRow):
            return BadRow(f"with the rejected reply, {rejected}")
        length, is_cut = max(chosen.length, rejected.length), chosen.truncated or rejected.truncated
        if not (chosen.sequences and rejected.sequences) or (is_cut and not self._truncates):
            return Encoded((), length)
        try:
            sequences = paired(chosen.sequences, rejected.sequences, is_text=kind == "text", is_cut=is_cut)
        except BadRow as error:
            return error
        return Encoded(sequences, length, is_cut, tuple(dict.fromkeys(chosen.remarks + rejected.remarks)))

    def _encode_each(self, examples: list[Example]) -> list[Encoded | BadRow]:
        results: list[Encoded | BadRow] = []
        for example, turns in zip(examples, self._tokenize(examples, self._train_on), strict=True):
            try:
                if isinstance(turns, BadRow):
                    raise turns
                if self._turns.rendered and not self._has_old_rules:
                    self._turns.rendered.check(example)
                if example.kind == "tokens":
                    encoded = self._encode_ready_made(example)
                else:
                    encoded = self._encode_turns(example, turns)
            except BadRow as error:
                results.append(self._turns.remarker.naming_token(example, error))
                continue
            if remarks := self._turns.remarker.remarks(example):
                encoded = encoded._replace(remarks=tuple(remarks))
            results.append(encoded)
        return results

    @limits.watchdog.watching()
    def eval_prompts(self, examples: list[Example]) -> list[EvalPrompt | None]:
        """Each example up to its last reply, uncut. None for text, tokens, and a row that `encode` refuses."""
        prompts: list[EvalPrompt | None] = []
        for example, turns in zip(examples, self._tokenize(examples, "last"), strict=True):
            if isinstance(turns, BadRow) or example.kind in ("text", "tokens"):
                prompts.append(None)
            else:
                prompts.append(self._eval_prompt(example, turns))
        return prompts

    @limits.watchdog.watching()
    def prompt_ids(self, example: Example) -> list[int]:
        """The ids that inference gives for an example's reply. It need not have one; a text is its own prompt."""
        if example.kind == "tokens":
            ids, mask = example.sequences[0]
            return (ids[: mask.argmax()] if mask.any() else ids).tolist()
        try:
            limits.check_size(example)
            return self._turns.prompt_ids(self._turns.after_preamble(example, self.preamble))
        except BadRow as error:
            raise InputError(str(error)) from error

    def reply_ids(self, reply: str, ending: str, variables: dict[str, Any] | None = None) -> list[int]:
        """The targets that a reply trains as, stop token included, after a prompt whose text has this `ending`."""
        example = Example(kind="pairs", prompt=f"a{ending}", response=reply, chat_template_kwargs=variables)
        try:
            turn = self._turns.ids(example)
            self._turns.check(example, turn)
        except BadRow as error:
            raise InputError(f"the label {reply!r} cannot be a reply: {error}") from error
        return turn.target

    def prompt_text(self, example: Example) -> str:
        """The text that a server tokenizes for a whole example's reply. One that cannot train is a `BadRow`."""
        turn = self._turns.write(self._turns.after_preamble(example, self.preamble))
        return turn.prompt or turn.target

    def prompts(self, example: Example) -> list[list[int]]:
        """What inference runs for an example: its one prompt, or one for each window of a long passage."""
        whole = self.prompt_ids(example)
        return self._window_prompts(example, len(whole)) or [whole]

    def remedy(self, prompt_length: int, kind: Kind | None = None) -> str:
        """What would let a prompt of this length run. It never advises more positions than the model has."""
        wanted = prompt_length + _REPLY_TOKENS
        limit = self.position_limit or wanted
        ways = []
        if kind == "squad" and not self.has_windows:
            ways.append("--overlong windows, which reads a long passage in parts")
        if prompt_length < limit:
            ways.append(f"--max-length {min(wanted, limit)}")
        if ways:
            return f"use {', or '.join(ways)}"
        return f"the model has only {limit:,} positions, so use shorter text or another model"

    def reply_text(self, generated_ids: Iterable[int]) -> str:
        """What was generated before the first stop token, without reasoning or the template's markers."""
        ids = itertools.takewhile(lambda id: id not in self.stop_token_ids, map(int, generated_ids))
        return self._answer(self._tokens.decode(list(ids)))

    def as_reference(self, reply: str) -> str:
        """A reply of the data as it is scored: without reasoning, or a stop token that the data spells."""
        for stop in self._turns.stops:
            reply = reply.partition(stop)[0]
        return self._answer(reply)

    def _window_prompts(self, example: Example, whole_length: int) -> list[list[int]]:
        """None unless the whole prompt leaves the answer too little room."""
        if not self.has_windows or example.kind != "squad":
            return []
        if whole_length + overlong.reserved_tokens(self.max_length) // 2 <= self.max_length:
            return []
        try:
            spans = self._windows_of(example)
        except BadRow as error:
            raise InputError(str(error)) from error
        return [self.prompt_ids(overlong.in_window(example, span)) for span in spans]

    def _answer(self, target: str) -> str:
        return self._replies.answer(target) if self._replies else target.strip()

    def _eval_prompt(self, example: Example, turns: TrainedTurns) -> EvalPrompt:
        shown, asked = example.prompt, turns.examples[-1]
        calls: Iterable[dict[str, Any]] = ()
        if example.kind == "chat":
            shown = last_user_text(asked)
            calls = asked.messages[-1].get("tool_calls", ())
        references = example.references
        if example.kind != "squad":
            references = (self._answer(turns.texts[-1].target),)
        whole = turns.ids[-1].prompt
        return EvalPrompt(
            id=example.id or "",
            kind=example.kind,
            prompt=shown,
            prompt_ids=np.array(whole, np.int32),
            windows=tuple(np.array(ids, np.int32) for ids in self._window_prompts(example, len(whole))),
            references=references,
            tools=asked.tools,
            calls=tuple(call["function"] for call in calls),
            choices=choice_replies(example),
            chat_template_kwargs=example.chat_template_kwargs,
        )

    def _tokenize(self, examples: list[Example], train_on: str) -> list[TrainedTurns | BadRow]:
        skip_above = None if self._truncates else self.max_length
        return tokenize_trained(self._turns, examples, self.preamble, train_on, skip_above)

    def _encode_turns(self, example: Example, turns: TrainedTurns) -> Encoded:
        for part, turn in zip(turns.examples, turns.ids, strict=True):
            self._turns.check(part, turn)
        length = max(turn.length for turn in turns.ids)
        train_prompt = self._train_on == "all"
        if length <= self.max_length:
            return Encoded(join_turns(turns.ids, train_prompt), length)
        if self.has_windows and example.kind == "squad":
            return self._encode_windows(example, length)
        if self._cuts_text and example.kind == "text" and not self._turns.is_rendered(example):
            return self._encode_parts(turns.texts[0].target, turns.ids[0])
        if not self._truncates or self._turns.is_rendered(example):  # a cut could go through the template's markers
            return Encoded((), length)
        cut = [self._truncated(part, turn) for part, turn in zip(turns.examples, turns.ids, strict=True)]
        return Encoded(join_turns(cut, train_prompt), length, truncated=True)

    def _truncated(self, example: Example, turn: TurnIds) -> TurnIds:
        turn = overlong.truncated(example, turn, self.max_length, self._turns.ids)
        if not turn.target:
            raise BadRow(
                f"the prompt takes {len(turn.prompt)} tokens even with its text cut, which leaves the reply no room "
                f"in --max-length {self.max_length}; {self.remedy(len(turn.prompt))}"
            )
        return turn

    def _encode_parts(self, text: str, turn: TurnIds) -> Encoded:
        whole = TurnIds(turn.prompt, [*self._tokens.encode_exactly([text])[0], turn.target[-1]])
        parts = [join_turns([part])[0] for part in overlong.in_parts(whole, self.max_length)]
        return Encoded(tuple(parts), whole.length, truncated=True)

    def _encode_windows(self, example: Example, length: int) -> Encoded:
        """A sequence for each window that holds the answer, and for a few that do not."""
        spans = self._windows_of(example)
        least = self.preamble.added_to(replace(example, passage=f" {example.response} "))
        if not spans or self._turns.ids(least).length > self.max_length:  # the question or the answer would be cut
            return Encoded((), length)
        versions = overlong.with_answer(example, spans)
        if example.references and not versions:
            versions = [example]  # the answer straddles two windows, so truncation cuts one round it
        sequences: list[TokenSequence] = []
        for version in versions + overlong.without_answer(example, spans):
            part = self.preamble.added_to(version)
            turn = self._truncated(part, self._turns.ids(part))  # which trims the window round a long answer
            sequences += join_turns([turn], self._train_on == "all")
        return Encoded(tuple(sequences), length, truncated=True)

    def _windows_of(self, example: Example) -> list[overlong.Span]:
        return self._cutter.spans(example, lambda part: len(self.prompt_ids(part)))

    def _encode_ready_made(self, example: Example) -> Encoded:
        """Check a row's own ids. They are cut at the end, as nothing tells which of them are a template's markers."""
        for ids, mask in example.sequences:
            outside = ids[(ids < 0) | (ids >= self._vocab_size)]
            if len(outside):
                raise BadRow(
                    f"input_ids holds {outside[0]}, but the tokenizer's ids run from 0 to {self._vocab_size - 1}; give "
                    "the --model (and the --chat-template) that the row was tokenized with"
                )
            if not mask[1:].any():
                raise BadRow("the row has a sequence with no target after its first token; fix its loss_mask or labels")
        length, limit = max(len(ids) for ids, _ in example.sequences), self.max_length
        if length <= limit:
            return Encoded(example.sequences, length)
        if not self._truncates:
            return Encoded((), length)
        cut = tuple(TokenSequence(ids[:limit], mask[:limit]) for ids, mask in example.sequences)
        if not all(mask.any() for _, mask in cut):
            raise BadRow(f"no target is among the first {limit} of the row's input_ids; shorten its prompt")
        return Encoded(cut, length, truncated=True)


def paired(chosen: Sequences, rejected: Sequences, *, is_text: bool, is_cut: bool) -> Sequences:
    """Give the chosen sequence and the rejected one. The prompt of two plain texts is their common start."""
    if len(chosen) > 1 or len(rejected) > 1:
        raise BadRow(
            "a reply has several turns, of which the chat template rewrites the earlier ones; end it after its first"
        )
    sides = [*chosen, *rejected]
    prompts = [ids[: mask.argmax()] for ids, mask in sides]
    if is_cut and not is_text:  # the longer reply has left its prompt less room
        prompt = min(prompts, key=len)
        sides = [_after(prompt, side) for side in sides]
    elif not np.array_equal(prompts[0], prompts[1]):
        raise BadRow("the chosen and the rejected reply follow different prompts; give both the same")

    better, worse = (side.input_ids for side in sides)
    length = min(len(better), len(worse))
    differing = np.flatnonzero(better[:length] != worse[:length])
    if not len(differing) and (len(better) == len(worse) or is_text):
        raise LeftOut("left out, as its two replies are equal" + " once they are cut" * is_cut)
    if is_text:
        sides = [TokenSequence(ids, mask & (np.arange(len(ids)) >= differing[0])) for ids, mask in sides]
    return tuple(sides)


def _after(prompt: np.ndarray, sequence: TokenSequence) -> TokenSequence:
    """The sequence with `prompt` in place of its own."""
    ids, mask = sequence
    start = mask.argmax()
    return TokenSequence(np.append(prompt, ids[start:]), np.append(np.zeros(len(prompt), np.bool_), mask[start:]))

"""The turns of an example that carry loss, each as a prompt and a target: first as text and then as ids."""

import dataclasses
import itertools
import json
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from sftlib.data.encoding import limits
from sftlib.data.encoding.limits import TemplateTooSlow
from sftlib.data.encoding.markers import Remarker, Rendered, without_stops
from sftlib.data.encoding.prompt_format import NO_PREAMBLE, Preamble, as_messages, plain_prompt, plain_target
from sftlib.data.encoding.replies import Replies, Turn
from sftlib.data.encoding.template import Template, no_template, with_tools_as_text
from sftlib.data.encoding.tokens import Tokens
from sftlib.data.example import BadRow, Example, TokenSequence, trained_replies
from sftlib.errors import InputError

_KEPT_VARIANTS = 32  # of the template, for rows that have variables of their own
_MANY_TURNS = 8  # above this, a chat's length is checked first, and its history is written and tokenized once


class TurnIds(NamedTuple):
    prompt: list[int]
    target: list[int]  # with its stop token, unless it was cut

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.target)


def join_turns(turns: Iterable[TurnIds], train_prompt: bool = False) -> tuple[TokenSequence, ...]:
    """A sequence for each turn, except that a turn joins the next where that one's prompt starts with all of it.

        prompt, target             ids             mask
        [1 2] [3 9]
        [1 2 3 9 4] [5 9]          1 2 3 9 4 5 9   0 0 1 1 0 1 1
        [1 2 8 4 5 9 6] [7 9]      1 2 8 4 ...     a sequence of its own: the template rewrote the first reply

    With `train_prompt`, the last sequence carries loss throughout.
    """
    sequences: list[TokenSequence] = []
    previous: list[int] = []
    for prompt, target in turns:
        ids = prompt + target
        mask = np.zeros(len(ids), np.bool_)
        mask[max(len(prompt), 1) :] = True  # a plain text may have no prompt, and nothing predicts its first token
        if sequences and prompt[: len(previous)] == previous:
            mask[: len(previous)] = sequences.pop().loss_mask
        sequences.append(TokenSequence(np.frombuffer(array("I", ids), np.int32), mask))  # twice as fast as fromiter
        previous = ids
    if train_prompt:
        sequences[-1].loss_mask[1:] = True
    return tuple(sequences)


class Turns:
    """Writes and tokenizes turns in one style: under the chat template of `replies`, or else plain."""

    def __init__(self, tokens: Tokens, replies: Replies | None) -> None:
        self.tokens = tokens
        self.replies = replies
        tokenizer = tokens.tokenizer
        stops = list(replies.stops if replies else ())
        if tokenizer.eos_token:
            stops.append(tokenizer.eos_token)
        if not stops:
            raise InputError(
                "the tokenizer has no end-of-sequence token, so the model could not learn to stop; "
                "set eos_token in its tokenizer_config.json, or give a --chat-template"
            )
        self.stop_ids = {stop: cast(int, tokenizer.convert_tokens_to_ids(stop)) for stop in stops}
        self.stops = tuple(self.stop_ids)
        self._padding = tokenizer.all_special_tokens
        self.rendered = Rendered(replies.template, self.stops) if replies else None
        self._variants: dict[tuple[str, bool], Replies] = {}
        self._end_of_text: str = tokenizer.eos_token or stops[0]
        # Some tokenizers, such as GPT-2's, name their end token as the unknown token too.
        self._unknown_id: int | None = None
        if tokenizer.unk_token is not None and tokenizer.unk_token not in stops:
            self._unknown_id = tokenizer.unk_token_id
        # Such a tokenizer keeps special tokens in the data as text, but only when it is handed the messages.
        self.sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        self.remarker = Remarker(tokenizer, self.stops, self.rendered, self.sanitizes)

    def is_rendered(self, example: Example) -> bool:
        return self.rendered is not None and self.rendered.is_example(example)

    def after_preamble(self, example: Example, preamble: Preamble) -> Example:
        """A prompt that the chat template has written already has no place for one."""
        if preamble is NO_PREAMBLE or self.is_rendered(example):
            return example
        return preamble.added_to(example)

    def write(self, example: Example, goes_on: bool = False) -> Turn:
        """The last turn of an example, as text. For `goes_on`, see `Replies.turn`."""
        if example.kind == "text":
            text, stop = without_stops(example.response, self.stops, self._padding)
            turn = Turn("", text, stop or self._end_of_text)
        elif self.replies and self.rendered and self.rendered.is_example(example):
            turn = self.replies.with_reasoning_closed(self.rendered.turn(example))
        elif self.replies:
            turn = self._templated(example, goes_on)
        else:
            turn = Turn(self._plain_prompt(example), plain_target(example), self._end_of_text)
            if turn.target.rstrip().endswith(turn.stop):  # the data spells it, and `tokenize` adds it again
                turn = turn._replace(target=turn.target.rstrip().removesuffix(turn.stop))
        _check_unicode(turn.prompt + turn.target)
        return turn

    def _templated(self, example: Example, goes_on: bool) -> Turn:
        replies = self._replies_for(example)
        try:
            return replies.turn(as_messages(example), example.tools, goes_on)
        except BadRow as error:
            if not self._takes_tools_as_text(example):
                raise
            cause = str(error).rpartition(";")[0]
            raise BadRow(
                f"{cause}; pass --tools-as-text, which writes tools, calls and results as the text of ordinary turns "
                "in this model's template, or give another --chat-template"
            ) from error

    def _takes_tools_as_text(self, example: Example) -> bool:
        if not example.tools and not any(turn["role"] == "tool" or turn.get("tool_calls") for turn in example.messages):
            return False
        try:
            self._replies_for(example, tools_as_text=True).turn(as_messages(example), example.tools)
        except BadRow:
            return False
        return True

    def _replies_for(self, example: Example, tools_as_text: bool = False) -> Replies:
        """Under the row's own variables, which win over the flag's. They may change all that a template writes."""
        assert self.replies is not None
        variables = example.chat_template_kwargs or {}
        if not variables and not tools_as_text:
            return self.replies
        key = json.dumps(variables), tools_as_text
        if key not in self._variants:
            if len(self._variants) >= _KEPT_VARIANTS:
                self._variants.clear()
            self._variants[key] = _variant(self.replies, variables, tools_as_text)
        return self._variants[key]

    def tokenize(self, examples: list[Example], turns: list[Turn], of_one_chat: bool = False) -> list[TurnIds]:
        """The ids of the turns that `write` gave for `examples`."""
        texts = [turn.prompt for turn in turns]
        prompts = self.tokens.chat_prompts(texts, self.stops[0]) if of_one_chat else self.tokens.prompts(texts)
        if self.replies and self.sanitizes:
            for row, example in enumerate(examples):
                if example.kind != "text":
                    prompts[row] = self.prompt_ids(example)
        targets = self.tokens.continuations(prompts, [turn.target for turn in turns])
        result = []
        for example, turn, prompt, target in zip(examples, turns, prompts, targets, strict=True):
            start = self._start_before(example, target if example.kind == "text" else prompt)
            if start:  # else spare the copy
                prompt = start + prompt
            result.append(TurnIds(prompt, [*target, self.stop_ids[turn.stop]]))
        return result

    def _start_before(self, example: Example, ids: list[int]) -> list[int]:
        """A chat template writes its own start token. Anything else gets the tokenizer's, unless it spells that."""
        is_templated = self.replies and example.kind != "text"
        if is_templated or ids[: len(self.tokens.start)] == self.tokens.start:
            return []
        return self.tokens.start

    def ids(self, example: Example) -> TurnIds:
        """The last turn of one example, written and tokenized."""
        return self.tokenize([example], [self.write(example)])[0]

    def check(self, example: Example, turn: TurnIds) -> None:
        """Refuse a target that the model could not produce as the data has it."""
        body = turn.target[:-1]  # without the stop token
        if example.kind == "text":
            if not body:
                raise BadRow("the text is empty; remove the row")
            return
        if self._unknown_id is not None and self._unknown_id in body:
            unknown = self.tokens.tokenizer.unk_token
            raise BadRow(
                f"the reply has characters that the tokenizer reads as its unknown token {unknown}; remove them"
            )
        if not turn.prompt:
            raise BadRow("the prompt is empty, so nothing comes before the first target; give it some text")
        for stop, id in self.stop_ids.items():
            if id in body:
                raise BadRow(f"the reply spells the stop token {stop}, where generation would end; remove it")

    def prompt_ids(self, example: Example) -> list[int]:
        """The ids that inference gives for the example's reply, whether it has one or not."""
        if example.kind == "text":  # a row of plain text, or text that a user gives to be continued
            text = example.response or example.prompt
        elif self.rendered and self.rendered.is_example(example):
            text = self.rendered.turn(example).prompt
        elif self.replies:
            history = as_messages(example)
            if history and history[-1]["role"] == "assistant":
                history = history[:-1]
            template = self._replies_for(example).template
            if self.sanitizes:
                return template.prompt_ids(history, example.tools)
            text = template.prompt(history, example.tools)
        else:
            text = self._plain_prompt(example)
        _check_unicode(text)
        ids = self.tokens.encode([text])[0]
        return self._start_before(example, ids) + ids

    def _plain_prompt(self, example: Example) -> str:
        if example.kind != "chat":
            return plain_prompt(example)
        if self.tokens.tokenizer.chat_template:
            raise InputError("conversations need the chat template, and the style is plain; give --prompt-style chat")
        raise InputError(f"the data is conversations, but {no_template(self.tokens.tokenizer)}")


def _variant(usual: Replies, variables: dict[str, Any], tools_as_text: bool) -> Replies:
    template = usual.template
    for name in variables:
        if template.reserves(name):
            raise BadRow(f"chat_template_kwargs cannot set {name}, which comes from sftlib or the row; remove it")
    source = with_tools_as_text(template.sources[0]) if tools_as_text else None
    try:
        varied = Template(template.tokenizer, template.variables | variables, template.day, source)
        replies = Replies(varied, usual.closes_reasoning)
    except TemplateTooSlow:
        raise
    except InputError as error:
        raise BadRow(f"the chat template fails under the row's chat_template_kwargs: {error.__cause__}") from error
    if not set(replies.stops) <= set(usual.stops):
        raise BadRow("the row's chat_template_kwargs change the stop token; pass them as --chat-template-kwargs")
    return replies


def _check_unicode(text: str) -> None:
    """One lone surrogate would make the tokenizer refuse the whole batch."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"the text holds {text[error.start]!a}, which is half of a character; remove it") from error


class TrainedTurns(NamedTuple):
    """An example's trained turns, in three forms. Each list has an item for each turn."""

    examples: list[Example]  # the example up to that turn
    texts: list[Turn]
    ids: list[TurnIds]


def trained_turns(example: Example, train_on: str) -> list[Example]:
    """An example for each turn that carries loss, ending on that turn. Only a chat has more than one."""
    if example.kind != "chat":
        return [example]
    return [up_to(example, index) for index in _trained_indices(example, train_on)]


def up_to(chat: Example, index: int) -> Example:
    return dataclasses.replace(chat, messages=chat.messages[: index + 1])


def _trained_indices(chat: Example, train_on: str) -> list[int]:
    """Those of the `trained_replies` that --train-on keeps. A chat with none is a `BadRow`."""
    trained = trained_replies(chat)
    if not trained:
        raise BadRow("messages has no assistant turn to train on: none follows another turn without having weight 0")
    replies = sum(message["role"] == "assistant" for message in chat.messages[1:])
    if train_on == "all" and len(trained) < replies:
        raise BadRow("a turn has weight 0, but --train-on all puts loss on every turn; drop one of the two")
    return trained[-1:] if train_on == "last" else trained


def tokenize_trained(
    turns: Turns, examples: list[Example], preamble: Preamble, train_on: str, skip_above: int | None
) -> list[TrainedTurns | BadRow]:
    """Every example's trained turns. They are written one by one, and then tokenized in one batch.

    `skip_above` is the length past which an example will be left out, unless such examples are cut.
    """
    results: list[TrainedTurns | BadRow] = []
    for example in examples:
        try:
            parts = _turns_to_write(turns, example, preamble, train_on, skip_above)
            is_long = len(parts) > _MANY_TURNS
            texts = write_turns(turns, parts) if is_long else list(map(turns.write, parts))
        except BadRow as error:
            results.append(error)
            continue
        except TemplateTooSlow as error:
            error.example = example
            raise
        ids = turns.tokenize(parts, texts, of_one_chat=True) if is_long else []
        results.append(TrainedTurns(parts, texts, ids))

    waiting = [trained for trained in results if not isinstance(trained, BadRow) and not trained.ids]
    all_parts = [part for trained in waiting for part in trained.examples]
    all_ids = iter(turns.tokenize(all_parts, [text for trained in waiting for text in trained.texts]))
    for trained in waiting:
        trained.ids.extend(itertools.islice(all_ids, len(trained.texts)))
    return results


def _turns_to_write(
    turns: Turns, example: Example, preamble: Preamble, train_on: str, skip_above: int | None
) -> list[Example]:
    if example.kind == "tokens":
        return []
    limits.check_size(example)
    example = turns.after_preamble(example, preamble)
    if example.kind != "chat":
        return [example]
    trained = _trained_indices(example, train_on)
    if len(trained) > _MANY_TURNS:
        # If the last turn is overlong, so is the example, and the others need not be rendered.
        last = up_to(example, trained[-1])
        if skip_above is not None and turns.ids(last).length > skip_above:
            return [last]
        limits.check_turns(example, len(trained))
    return [up_to(example, index) for index in trained]


def write_turns(turns: Turns, parts: list[Example]) -> list[Turn]:
    """Return what `turns.write` gives for each of `parts`, which are one chat up to each of its trained replies.

    The time grows with their number, and not with its square. Most templates only append: a turn's prompt is the one
    before it, and then what they write for the messages in between. So that is rendered behind the chat's opening
    alone, and the result is checked against whole renderings.

        prompt 1     OPENING
        rendered     OPENING  reply 7, question 8
        prompt 8     prompt 7 reply 7, question 8
    """
    last = turns.write(parts[-1])
    appended = _appended(turns, parts)
    middle = len(parts) // 2
    if appended and appended[-1] == last and appended[middle] == turns.write(parts[middle], goes_on=True):
        return appended
    limits.check_turns(parts[-1], len(parts), most=limits.MAX_REWRITTEN_TURNS)
    return [*(turns.write(part, goes_on=True) for part in parts[:-1]), last]


def _appended(turns: Turns, parts: list[Example]) -> list[Turn] | None:
    opening = parts[0].messages[:-1]
    written = [turns.write(parts[0])]
    for before, part in itertools.pairwise(parts):
        since = part.messages[len(before.messages) - 1 :]
        try:
            short = turns.write(dataclasses.replace(part, messages=opening + since))
        except BadRow:
            turns.write(part)  # if the fault is the row's, this names it by the right message
            return None
        if not short.prompt.startswith(written[0].prompt):
            return None
        written.append(short._replace(prompt=written[-1].prompt + short.prompt.removeprefix(written[0].prompt)))
    return written

"""An example's last turn as a prompt, a target and a stop token: first as text and then as ids."""

import json
from collections.abc import Sequence
from typing import Any

from sftlib.data.encoding.limits import TemplateTooSlow
from sftlib.data.encoding.plain import plain_prompt, plain_target, squad_prompt
from sftlib.data.encoding.rendered import Rendered, without_stops
from sftlib.data.encoding.replies import Replies, Turn
from sftlib.data.encoding.sequences import TurnIds
from sftlib.data.encoding.template import Message, Template
from sftlib.data.encoding.template_setup import no_template
from sftlib.data.encoding.tokens import Tokens
from sftlib.data.encoding.tools_as_text import has_tools, with_tools_as_text
from sftlib.data.example import BadRow, Example
from sftlib.errors import InputError

_KEPT_VARIANTS = 32  # of the template, for rows that have variables of their own


def as_messages(example: Example) -> Sequence[Message]:
    """An example as a chat template takes it. A pair or a SQuAD question is one exchange."""
    if example.kind == "chat":
        return example.messages
    if example.kind == "squad":
        prompt = squad_prompt(example.passage, example.prompt)
        reply = example.response.strip()
    else:
        prompt = example.prompt
        reply = example.response
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    if example.system:
        messages.insert(0, {"role": "system", "content": example.system})
    return messages


class Turns:
    """Writes and tokenizes turns in one style: under the chat template of `replies`, or else plain."""

    def __init__(self, tokens: Tokens, replies: Replies | None) -> None:
        self.tokens = tokens
        self.replies = replies
        tokenizer = tokens.tokenizer
        stops: list[str] = []
        if replies:
            stops += replies.stops
        if tokenizer.eos_token:
            stops.append(tokenizer.eos_token)
        if not stops:
            raise InputError(
                "the tokenizer has no end-of-sequence token, so the model could not learn to stop; "
                "set eos_token in its tokenizer_config.json, or give a --chat-template"
            )
        self.stop_ids: dict[str, int] = {stop: tokenizer.convert_tokens_to_ids(stop) for stop in stops}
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

    def is_rendered(self, example: Example) -> bool:
        return self.rendered is not None and self.rendered.is_example(example)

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
        _check_unicode(turn.prompt)
        _check_unicode(turn.target)
        return turn

    def _templated(self, example: Example, goes_on: bool) -> Turn:
        replies = self._replies_for(example)
        try:
            return replies.turn(as_messages(example), example.tools, goes_on)
        except BadRow as error:
            if not has_tools(example) or not self._takes_tools_as_text(example):
                raise
            cause = str(error).rpartition(";")[0]
            raise BadRow(
                f"{cause}; pass --tools-as-text, which writes tools, calls and results as the text of ordinary turns "
                "in this model's template, or give another --chat-template"
            ) from error

    def _takes_tools_as_text(self, example: Example) -> bool:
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
            # A chat template writes its own start token. Anything else gets the tokenizer's.
            if example.kind == "text":
                prompt = self.tokens.start_before(target)
            elif not self.replies:
                start = self.tokens.start_before(prompt)
                if start:  # else spare the copy
                    prompt = start + prompt
            result.append(TurnIds(prompt, [*target, self.stop_ids[turn.stop]]))
        return result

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
        if self.rendered and self.rendered.is_example(example):
            return self.tokens.encode([self.rendered.turn(example).prompt])[0]
        if self.replies and example.kind != "text":
            history = as_messages(example)
            if history and history[-1]["role"] == "assistant":
                history = history[:-1]
            template = self._replies_for(example).template
            if self.sanitizes:
                return template.prompt_ids(history, example.tools)
            text = template.prompt(history, example.tools)
            _check_unicode(text)
            return self.tokens.encode([text])[0]
        if example.kind != "text":
            text = self._plain_prompt(example)
        elif example.response:  # a row of plain text
            text = example.response
        else:  # text that a user gives to be continued
            text = example.prompt
        _check_unicode(text)
        ids = self.tokens.encode([text])[0]
        return self.tokens.start_before(ids) + ids

    def _plain_prompt(self, example: Example) -> str:
        if example.kind != "chat":
            return plain_prompt(example)
        if self.tokens.tokenizer.chat_template:
            raise InputError("conversations need the chat template, which --prompt-style plain turns off; drop it")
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

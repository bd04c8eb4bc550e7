"""What a model must write after its prompt to produce an assistant's turn, under any chat template."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from sftlib.data.encoding import sentinels
from sftlib.data.encoding.sentinels import NEXT_USER, REPLY, USER, sentinel, with_sentinels
from sftlib.data.encoding.template import Message, Template, shared_start
from sftlib.data.example import BadRow
from sftlib.errors import InputError

_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_OPEN_BLOCK = re.compile(r"\s*<(?P<tag>\w+)>(?P<space>\s*)")  # such as "<think>\n"
_HALF_MARKER = re.compile(r"<[^<>\s]*\Z")  # at the end of a text, such as "<|assi"
_THINKING_ON = (
    """turn thinking on, as with --chat-template-kwargs '{"enable_thinking": true}', or remove the reasoning"""
)
_LONG_CHAT = 16  # messages


class Turn(NamedTuple):
    """An assistant's turn as text: what the model is given, what it must write, and the token that it ends with."""

    prompt: str
    target: str  # without its stop token
    stop: str


class Replies:
    """Splits a conversation at its last turn. All that it knows of a template, it learns by rendering sentinels."""

    def __init__(self, template: Template, closes_reasoning: bool = True) -> None:
        self.template = template
        self.closes_reasoning = closes_reasoning  # see `PromptFormat`
        self._checked_shapes: set[int] = set()  # hashes of the conversation shapes of which the template drops nothing
        # What the template writes around reasoning. `_split` reads these while they are still being found.
        self._empty_block = ""
        self._before_reasoning = ""
        self._after_reasoning = ""
        try:
            self._find_stops()
            self._find_text_around_reply()
        except BadRow as error:
            cause = error.__cause__ or error
            raise InputError(
                f"the chat template cannot be trained with, even for one question and its answer: {cause}\n"
                "Give another --chat-template, or use --prompt-style plain."
            ) from error

    def _find_stops(self) -> None:
        """Find the tokens that end a reply and a tool call. The first of `stops` is the reply's."""
        template = self.template
        keeps_question = USER["content"] in template.prompt([USER])
        if not keeps_question or REPLY["content"] not in template.transcript([USER, REPLY]):
            raise BadRow("it leaves out the text of the turns, as templates for images do")
        self._reply_ending = sentinels.reply_ending(template)
        self._call_ending = sentinels.call_ending(template, self._reply_ending)
        self.stops: tuple[str, ...] = tuple(dict.fromkeys([self._reply_ending.stop, self._call_ending.stop]))

    def _find_text_around_reply(self) -> None:
        """Find what the template itself writes inside a target.

        without reasoning    {_before_reply}REPLY{_after_reply}
        with reasoning       {_before_reasoning}REASONING{_after_reasoning}REPLY...
        """
        reply = REPLY["content"]
        target = self._split([USER], REPLY, ()).target
        self._before_reply, _, self._after_reply = target.partition(reply)

        # Qwen3 puts an empty reasoning block before the last reply only, so it is no part of a reply.
        continued = self.template.sample([USER, REPLY, NEXT_USER], as_prompt=True)
        if continued.startswith(self.template.prompt([USER]) + reply):
            self._empty_block = self._before_reply

        reasoning = sentinel("r")
        with contextlib.suppress(BadRow):  # a template may rule out reasoning
            target = self._split([USER], REPLY | {"reasoning_content": reasoning}, ()).target
            if reasoning in target:
                before_reply = target.partition(reply)[0]
                self._before_reasoning, _, self._after_reasoning = before_reply.partition(reasoning)

    def turn(self, messages: Sequence[Message], tools: Sequence[Message], goes_on: bool = False) -> Turn:
        """The prompt and target of the last of `messages`. A `BadRow` if the template would lose any of the data.

        `goes_on` says that a later turn of this chat will be asked for, whose check covers all of the history.
        """
        history = messages[:-1]
        reply = self._with_reasoning_apart(messages[-1])
        turn = self._split(history, reply, tools)
        if not (goes_on and len(messages) > _LONG_CHAT and self._keeps_the_ends(history, reply, tools)):
            self._check_shape([*history, reply], tools)
        self._check_reply_text(reply, turn, len(messages))
        return turn

    def with_reasoning_closed(self, turn: Turn) -> Turn:
        """Return a ready-made turn whose reply first closes the reasoning that its prompt opens, if it does not yet."""
        closing = re.match(r"\s*</(\w+)>", self._before_reply)
        is_open = closing and turn.prompt.rstrip().endswith(f"<{closing[1]}>") and f"</{closing[1]}>" not in turn.target
        return turn._replace(target=self._before_reply + turn.target) if is_open and self.closes_reasoning else turn

    def answer(self, target: str) -> str:
        """A reply as a person reads it: without its reasoning, and without the template's markers around it."""
        for before in (self._after_reasoning.strip(), self._before_reply.strip()):
            if before and before in target:
                target = target.partition(before)[2]
                break
        return target.strip().removesuffix(self._after_reply.strip()).strip()

    def _with_reasoning_apart(self, reply: Message) -> Message:
        """Reasoning that the data keeps in the content, between the template's own tags, as a field of its own."""
        uses_tags = "</think>" in self._after_reasoning or self.template.mentions("</think>")
        inline = _INLINE_REASONING.fullmatch(reply["content"])
        if not (inline and uses_tags) or reply.get("reasoning_content"):
            return reply
        return reply | {"reasoning_content": inline[1].strip(), "content": inline[2]}

    def _keeps_the_ends(self, history: Sequence[Message], reply: Message, tools: Sequence[Message]) -> bool:
        """Check a chat's opening and its last exchange alone. Such shapes repeat, so few are rendered."""
        replies = [index for index, message in enumerate(history) if index and message["role"] == "assistant"]
        if not replies:
            return False
        try:
            self._check_shape([*history[: replies[0]], *history[replies[-1] :], reply], tools)
        except BadRow:  # whose message would have the wrong numbers
            return False
        return True

    def _check_shape(self, messages: Sequence[Message], tools: Sequence[Message]) -> None:
        """Refuse a conversation of which the template drops a part. Each shape of conversation is rendered once."""
        copy = with_sentinels(messages, tools)
        shape = hash(repr((copy.messages, len(tools))))
        if shape in self._checked_shapes:
            return
        turn = self._split(copy.messages[:-1], copy.messages[-1], copy.tools)
        lost = [what for text, what in copy.in_prompt.items() if text not in turn.prompt]
        lost += [what for text, what in copy.in_reply.items() if text not in turn.target]
        if lost:
            first_few = list(dict.fromkeys(lost))[:3]
            raise _dropped(" and ".join(first_few))
        self._checked_shapes.add(shape)

    def _check_reply_text(self, reply: Message, turn: Turn, number: int) -> None:
        """Refuse a reply, message `number`, whose own words are not all in the target. Whitespace may differ.

        The shape cannot tell this, as what is lost here depends on the text: a stop token or a tag inside it.
        """
        for field in ("content", "reasoning_content"):
            text = reply.get(field, "").strip().removesuffix(turn.stop)
            if text in turn.target or _without_whitespace(text) in _without_whitespace(turn.target):
                continue
            for stop in self.stops:
                if stop in text:
                    raise BadRow(f"the reply spells the stop token {stop}, where generation would end; remove it")
            is_reasoning = field == "reasoning_content" or "</think>" in text
            lost = "the reasoning" if is_reasoning else "part of the reply"
            raise _dropped(f"{lost} (message {number})")

    def _split(self, history: Sequence[Message], reply: Message, tools: Sequence[Message]) -> Turn:
        """The target is what the finished conversation has after the prompt."""
        prompt = self.template.prompt(history, tools)
        transcript = self.template.transcript([*history, reply], tools)
        if transcript.startswith(prompt):
            text = transcript[len(prompt) :]
            if not reply.get("reasoning_content", "").strip():
                text = text.removeprefix(self._empty_block)
        else:
            text = self._realign(history, reply, tools)
        # Generation ends at the first stop token, so what the template writes after it is no target.
        found = [(text.index(stop), stop) for stop in self.stops if stop in text]
        if found:
            end, stop = min(found)
            return Turn(prompt, text[:end], stop)

        what, ending = "reply", self._reply_ending
        if reply.get("tool_calls"):
            what, ending = "tool_calls", self._call_ending
        if ending.written:
            raise BadRow(
                f"the chat template writes no stop token after the {what} (message {len(history) + 1}); "
                "give another --chat-template"
            )
        return Turn(prompt, text.rstrip(), ending.stop)

    def _realign(self, history: Sequence[Message], reply: Message, tools: Sequence[Message]) -> str:
        """The turn's text, where the finished conversation does not start with the turn's prompt.

        Either the history is written differently, or the prompt ends with something of its own. So compare the two
        only from the end of the history, where a sentinel is put:

            prompt      ...END<|Assistant|><think>
            finished    ...END<|Assistant|>Paris<eos>        opening "<think>", text "Paris<eos>"
        """
        prompt, sample, finished = self._after_history(history, reply, tools)
        before_sample = sample.partition(REPLY["content"])[0]
        # The header is what both start the turn with, "<|Assistant|>" above. It never ends inside a marker.
        header = _HALF_MARKER.sub("", shared_start(prompt, before_sample))
        opening = prompt[len(header) :]  # what only the prompt goes on with
        lead = before_sample[len(header) :]  # what only a finished turn has before the reply's words
        text = finished[len(header) :]
        has_header = finished.startswith(header)
        block = _OPEN_BLOCK.fullmatch(opening)
        reasoning = reply.get("reasoning_content", "").strip()

        if reasoning and not block and (opening.strip() or not has_header):
            raise BadRow(f"message {len(history) + 1} has reasoning, but the prompt rules it out; {_THINKING_ON}")
        if has_header:
            closes_block = block and text.lstrip().startswith(f"</{block['tag']}>")
            if not opening.strip() or closes_block:
                return text
        if not has_header or lead.strip():
            raise BadRow(
                f"the chat template prompts for a reply with {prompt[-60:]!r} but writes message {len(history) + 1} "
                f"as {finished[:80]!r}; give a --chat-template in which the two agree"
            )

        # The prompt has an opening that the finished turn lacks.
        if not reasoning and not self.closes_reasoning:
            return text
        if block:
            # These templates keep no reasoning in a finished turn, though their prompt asks for it.
            space = block["space"]
            return f"{reasoning}{space}</{block['tag']}>{space}{space}{text}"
        if opening.strip() == self._before_reasoning.strip():
            return self._after_reasoning + text
        return text

    def _after_history(self, history: Sequence[Message], reply: Message, tools: Sequence[Message]) -> list[str]:
        """What follows the history's last word: in the prompt, with a sentinel as the reply, and with `reply`."""
        end = sentinel("end")
        last = history[-1]
        history = [*history[:-1], last | {"content": last["content"] + end}]
        rendered = [
            self.template.prompt(history, tools),
            self.template.transcript([*history, REPLY], tools),
            self.template.transcript([*history, reply], tools),
        ]
        if not all(end in text for text in rendered):
            raise _dropped(f"the {last['role']} turn (message {len(history)})")
        return [text.rpartition(end)[2] for text in rendered]


def _dropped(what: str) -> BadRow:
    fix = "give --chat-template a template that writes it, or remove it from the data"
    return BadRow(f"the chat template drops {what}; {fix}")


def _without_whitespace(text: str) -> str:
    return "".join(text.split())

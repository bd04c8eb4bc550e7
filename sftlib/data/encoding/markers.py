"""The chat template's markers and special tokens, where the data itself has them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sftlib.data.encoding import sentinels
from sftlib.data.encoding.replies import Turn
from sftlib.data.encoding.sentinels import NEXT_USER, REPLY, USER, any_of
from sftlib.data.encoding.template import Template, shared_start
from sftlib.data.example import BadRow, Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# How the best-known families open a user's turn.
USER_HEADER = re.compile(
    r"<\|im_start\|>user|<\|start_header_id\|>user|<start_of_turn>user|<\|start\|>user|<\|user\|>|<｜User｜>|\[INST\]"
)
_OPENS_WITH_A_MARKER = re.compile(r"\s*(<[|｜]|<(s|bos|start_of_turn)>|\[(INST|SYSTEM_PROMPT|gMASK)\])")
_ROLES = ("user", "system")
_TEXT_IS_A_CHAT = (
    "the text is a rendered chat, so the user's turns carry loss too; to train on the replies alone, give the turns "
    "as messages"
)


def without_stops(text: str, stops: Sequence[str], padding: Sequence[str] = ()) -> tuple[str, str | None]:
    """A text up to the stop tokens at its end, and the first of those. With none there, the text stays whole.

    `padding` are further tokens that may follow a stop, such as the base model's end of text.

    without_stops("Seven.<|im_end|>\\n<eos>", ["<|im_end|>", "<eos>"]) == ("Seven.", "<|im_end|>")
    """
    found: tuple[str, str | None] = text, None
    endings = (*stops, *padding)
    while text.rstrip().endswith(endings):
        last = next(filter(text.rstrip().endswith, endings))
        text = text.rstrip().removesuffix(last)
        if last in stops:
            found = text, last
    return found


class Rendered:
    r"""Tells data that the template has written already, and that must not go through it again.

    prompt      <|im_start|>user\nName a prime.<|im_end|>\n<|im_start|>assistant\n
                `-user header-'               `------------bridge-------------'
    response    Seven.<|im_end|>
    """

    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self.template = template
        self._stops = stops
        self._padding = template.tokenizer.all_special_tokens
        markers = sentinels.marker_pattern(template)
        self._own_prompt = template.prompt([USER])
        before, _, after = self._own_prompt.partition(USER["content"])
        finished = template.transcript([USER, REPLY]).partition(USER["content"])[2].partition(REPLY["content"])[0]
        self._whole_bridge = shared_start(after, finished)
        self.bridge = self._whole_bridge.strip()

        bos = template.tokenizer.bos_token
        self._start = bos if bos and before.startswith(bos) else ""
        header = before.removeprefix(self._start)
        if continued := template.sample([USER, REPLY, NEXT_USER], as_prompt=True):
            header = continued.rpartition(REPLY["content"])[2].partition(NEXT_USER["content"])[0]
            for stop in stops:
                header = header.rpartition(stop)[2] or header
        self._user_header = header.strip()
        if not markers.search(self._user_header):  # such as "User:", which a prompt may well have of its own
            self._user_header = self._start
        openings = [markers.match(text.lstrip()) for text in (before, before.removeprefix(self._start), header)]
        self._endings: tuple[str, ...] = ()  # which tell instead, under a template that opens with a bare system prompt
        with_system = template.sample([{"role": "system", "content": NEXT_USER["content"]}, USER], as_prompt=True)
        if with_system.removeprefix(self._start).startswith(NEXT_USER["content"]):
            self._endings = (after.strip(),)
        # A system turn's own marker, where it has one, starts as the user's does.
        self._openings = tuple({match[0].replace("user", role) for match in openings if match for role in _ROLES})

    def is_prompt(self, text: str) -> bool:
        """Whether a prompt has a user's turn, and opens as the template's prompts do."""
        if not self._user_header or not self.bridge or self._user_header not in text:
            return False
        return text.lstrip().startswith(self._openings) or text.rstrip().endswith(self._endings)

    def is_example(self, example: Example) -> bool:
        """A pair with such a prompt, or a chat that holds such a pair as its one exchange."""
        if example.kind == "pairs":
            return self.is_prompt(example.prompt)
        if example.kind != "chat" or len(example.messages) > 3:
            return False
        asked = [turn["content"] for turn in example.messages if turn["role"] == "user"]
        return len(asked) == 1 and self.is_prompt(asked[0])

    def check(self, example: Example) -> None:
        """Refuse an example that another chat template has written, or that has a misspelt variable."""
        texts = [turn["content"] for turn in example.messages if turn["role"] == "user"]
        for text in texts or [example.response if example.kind == "text" else example.prompt]:
            header = USER_HEADER.search(text) if _OPENS_WITH_A_MARKER.match(text) else None
            if header and header[0] not in self._own_prompt:
                fix = "" if texts else ", or pass --prompt-style plain to train on it as it is"
                raise BadRow(
                    f"the text is written in another model's chat template, with {header[0]}; take the markers out{fix}"
                )
        for name in example.chat_template_kwargs or ():
            if not self.template.reads(name) and (meant := self.template.meant_by(name)):
                raise BadRow(f"the chat template never reads {name}, of chat_template_kwargs; did you mean {meant}?")

    def turn(self, example: Example) -> Turn:
        """The text as it is, with the template's start token if it lacks that, and with one stop token."""
        prompt, response = _texts(example)
        bridge_at = (prompt + response).find(self.bridge, max(0, prompt.rfind(self._user_header)))
        if bridge_at < 0:
            raise BadRow(
                f"the prompt has the chat template's {self._user_header!r} but not its {self.bridge!r}, which opens "
                "the reply; give the text alone, or all that the template writes"
            )
        # Some data has the reply's header in the response. At inference it ends the prompt.
        header_end = bridge_at + len(self.bridge)
        if header_end >= len(prompt):
            text = prompt + response
            space = self._whole_bridge.partition(self.bridge)[2]
            prompt, response = text[:header_end] + space, text[header_end:].removeprefix(space)
        if not prompt.lstrip().startswith(self._start):
            prompt = self._start + prompt
        target, stop = without_stops(response, self._stops, self._padding)
        return Turn(prompt, target, stop or self._stops[0])


def _texts(example: Example) -> tuple[str, str]:
    prompt, response = example.prompt, example.response
    has_more = bool(example.tools) or (example.system or "") not in prompt
    if example.kind == "chat":
        prompt = example.messages[0]["content"]
        has_more = has_more or example.messages[0]["role"] != "user" or len(example.messages) > 2
        for reply in example.messages[1:]:
            response = reply["content"]
            has_more = has_more or bool(reply.get("tool_calls") or reply.get("reasoning_content"))
    if has_more:
        raise BadRow(
            "the prompt has the chat template's markers already, so a system prompt, tools or reasoning cannot be "
            "added to it; take the markers out"
        )
    return prompt, response


class Remarker:
    """Finds what the user should know of an example that is trained on all the same."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stops: Sequence[str], rendered: Rendered | None, sanitizes: bool
    ) -> None:
        self._stops = stops
        self._rendered = rendered
        stay_text = sanitizes or tokenizer.split_special_tokens
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = any_of(token for token in special if len(token.strip()) > 1 and not stay_text)

    def remarks(self, example: Example) -> list[str]:
        rendered = self._rendered
        if example.kind == "tokens":
            return []
        if example.kind == "text":
            is_chat = (rendered and rendered.is_prompt(example.response)) or USER_HEADER.search(example.response)
            return [_TEXT_IS_A_CHAT] if is_chat else []
        remarks = []
        for name in example.chat_template_kwargs or ():
            if not rendered:
                remarks = ["chat_template_kwargs has no effect, as the prompt style is plain"]
            elif not rendered.template.reads(name):
                remarks.append(f"the chat template never reads {name[:40]}, of chat_template_kwargs")
        if rendered and rendered.is_example(example):
            remarks.append("the prompt has the chat template's markers already, so it is used as it is")
        elif token := self._spelt(example):
            remarks.append(
                f"a turn spells the special token {token}, and the model is given that token, not its letters"
            )
        return remarks

    def naming_token(self, example: Example, error: BadRow) -> BadRow:
        """Add the token that a turn spells, since a template that meets one fails in ways that hide the cause."""
        if self._rendered and self._rendered.is_example(example):
            return error
        token = self._spelt(example)
        if not token or token in str(error):
            return error
        return BadRow(f"{error} (a turn spells the token {token})")

    def _spelt(self, example: Example) -> str | None:
        """Return the first special token in the example, where a reply's own stop token does not count."""
        texts = [example.system or "", example.passage, example.prompt, without_stops(example.response, self._stops)[0]]
        for turn in example.messages:
            is_reply = turn["role"] == "assistant"
            texts.append(without_stops(turn["content"], self._stops)[0] if is_reply else turn["content"])
            if len(turn) > 2:
                texts.append(f"{turn.get('reasoning_content')} {turn.get('tool_calls')}")
        found = self._special.search("\0".join(texts))
        return found[0] if found else None

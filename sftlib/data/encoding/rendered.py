"""Data that a chat template has written already, and that must not go through it again.

prompt      <|im_start|>user\\nName a prime.<|im_end|>\\n<|im_start|>assistant\\n
            `-user header-'               `------------bridge-------------'
response    Seven.<|im_end|>
"""

import contextlib
import re
from collections.abc import Sequence

from sftlib.data.encoding import stop_tokens
from sftlib.data.encoding.replies import Turn
from sftlib.data.encoding.stop_tokens import NEXT_USER, REPLY, USER
from sftlib.data.encoding.template import Template, shared_start
from sftlib.data.example import BadRow, Example

# How the best-known families open a user's turn.
USER_HEADER = re.compile(
    r"<\|im_start\|>user|<\|start_header_id\|>user|<start_of_turn>user|<\|start\|>user|<\|user\|>|<｜User｜>|\[INST\]"
)
_ROLES = ("user", "system")


def without_stops(text: str, stops: Sequence[str], padding: Sequence[str] = ()) -> tuple[str, str | None]:
    """A text up to the stop tokens at its end, and the first of those. With none there, the text stays whole.

    `padding` are further tokens that may follow a stop, such as the base model's end of text.

    without_stops("Seven.<|im_end|>\\n<eos>", ["<|im_end|>", "<eos>"]) == ("Seven.", "<|im_end|>")
    """
    found: tuple[str, str | None] = text, None
    while last := next((stop for stop in (*stops, *padding) if text.rstrip().endswith(stop)), None):
        text = text.rstrip().removesuffix(last)
        if last in stops:
            found = text, last
    return found


class Rendered:
    """Tells a template's own output by the text that it writes around a user's turn."""

    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self._stops = stops
        self._padding = template.tokenizer.all_special_tokens
        markers = stop_tokens.marker_pattern(template.tokenizer.get_added_vocab())
        before, _, after = template.prompt([USER]).partition(USER["content"])
        finished = template.transcript([USER, REPLY]).partition(USER["content"])[2].partition(REPLY["content"])[0]
        self._whole_bridge = shared_start(after, finished)
        self.bridge = self._whole_bridge.strip()

        bos = template.tokenizer.bos_token
        self._start = bos if bos and before.startswith(bos) else ""
        header = before.removeprefix(self._start)
        with contextlib.suppress(BadRow):  # a template may take one exchange only
            between = template.prompt([USER, REPLY, NEXT_USER]).rpartition(REPLY["content"])[2]
            header = between.partition(NEXT_USER["content"])[0]
            for stop in stops:
                header = header.rpartition(stop)[2] or header
        self._user_header = header.strip()
        if not markers.search(self._user_header):  # such as "User:", which a prompt may well have of its own
            self._user_header = self._start
        openings = [markers.match(text.lstrip()) for text in (before, before.removeprefix(self._start), header)]
        self._endings: tuple[str, ...] = ()  # which tell instead, under a template that opens with a bare system prompt
        with contextlib.suppress(BadRow):
            with_system = template.prompt([{"role": "system", "content": NEXT_USER["content"]}, USER])
            if with_system.removeprefix(self._start).startswith(NEXT_USER["content"]):
                self._endings = (after.strip(),)
        # A system turn's own marker, where it has one, starts as the user's does.
        self._openings = tuple({match[0].replace("user", role) for match in openings if match for role in _ROLES})

    def is_prompt(self, text: str) -> bool:
        """Whether a prompt has a user's turn, and opens as the template's prompts do."""
        if not self._user_header or not self.bridge:
            return False
        if self._user_header not in text:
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

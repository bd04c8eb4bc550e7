"""The markers and variables that an example holds: those that make it a bad row, and those that are only noted."""

import re
from collections.abc import Iterable, Iterator

from sftlib.data.encoding.rendered import USER_HEADER, without_stops
from sftlib.data.encoding.stop_tokens import USER
from sftlib.data.encoding.turns import Turns
from sftlib.data.example import BadRow, Example

_NOTHING = re.compile(r"(?!)")
_OPENS_WITH_A_MARKER = re.compile(r"\s*(<[|｜]|<(s|bos|start_of_turn)>|\[(INST|SYSTEM_PROMPT|gMASK)\])")


class Remarker:
    def __init__(self, turns: Turns, has_old_rules: bool) -> None:
        self._turns = turns
        self._has_old_rules = has_old_rules  # see `DataSettings`
        self._own_prompt = turns.replies.template.prompt([USER]) if turns.replies else ""
        tokenizer = turns.tokens.tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        self._added = _any_of(token.content for token in added)
        self._special = _any_of(token.content for token in added if token.special)
        if turns.sanitizes or tokenizer.split_special_tokens:  # then they stay text
            self._special = _NOTHING

    def check(self, example: Example) -> None:
        """Refuse an example that another chat template has written, or that has a misspelt variable."""
        replies = self._turns.replies
        if not replies or self._has_old_rules:
            return
        texts = [turn["content"] for turn in example.messages if turn["role"] == "user"]
        for text in texts or [example.response if example.kind == "text" else example.prompt]:
            header = USER_HEADER.search(text) if _OPENS_WITH_A_MARKER.match(text) else None
            if header and header[0] not in self._own_prompt:
                fix = "" if texts else ", or pass --prompt-style plain to train on it as it is"
                raise BadRow(
                    f"the text is written in another model's chat template, with {header[0]}; take the markers out{fix}"
                )
        for name in example.chat_template_kwargs or ():
            if not replies.template.reads(name) and (meant := replies.template.meant_by(name)):
                raise BadRow(f"the chat template never reads {name}, of chat_template_kwargs; did you mean {meant}?")

    def remarks(self, example: Example) -> tuple[str, ...]:
        if example.kind == "tokens":
            return ()
        if example.kind == "text":
            return self._on_text(example.response)
        remarks = self._on_variables(example) if example.chat_template_kwargs else ()
        if self._turns.is_rendered(example):
            return (*remarks, "the prompt has the chat template's markers already, so it is used as it is")
        if token := self._spelt(self._special, example):
            remarks += (f"a turn spells the special token {token}, and the model is given that token, not its letters",)
        return remarks

    def naming_token(self, example: Example, error: BadRow) -> BadRow:
        """A template that meets its own marker in a turn fails in ways that do not show the cause."""
        if self._turns.is_rendered(example):
            return error
        token = self._spelt(self._special, example)
        if not token and "part of the reply" in str(error):
            token = self._spelt(self._added, example)
        if not token or token in str(error):
            return error
        return BadRow(f"{error} (a turn spells the token {token})")

    def _on_text(self, text: str) -> tuple[str, ...]:
        rendered = self._turns.rendered
        if (rendered and rendered.is_prompt(text)) or USER_HEADER.search(text):
            return (
                "the text is a rendered chat, so the user's turns carry loss too; to train on the replies alone, give "
                "the turns as messages",
            )
        return ()

    def _on_variables(self, example: Example) -> tuple[str, ...]:
        replies = self._turns.replies
        if not replies:
            return ("chat_template_kwargs has no effect, as the prompt style is plain",)
        unread = [name for name in example.chat_template_kwargs or () if not replies.template.reads(name)]
        return tuple(f"the chat template never reads {name[:40]}, of chat_template_kwargs" for name in unread)

    def _spelt(self, tokens: re.Pattern[str], example: Example) -> str | None:
        for text in self._texts(example):
            if found := tokens.search(text):
                return found[0]
        return None

    def _texts(self, example: Example) -> Iterator[str]:
        """A reply may end with its stop token, which is then written once."""
        stops = self._turns.stops
        if example.kind != "chat":
            yield from (
                example.system or "",
                example.passage,
                example.prompt,
                without_stops(example.response, stops)[0],
            )
        for turn in example.messages:
            is_reply = turn["role"] == "assistant"
            yield without_stops(turn["content"], stops)[0] if is_reply else turn["content"]
            if len(turn) > 2:
                yield f"{turn.get('reasoning_content')} {turn.get('tool_calls')}"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    if not longest_first:
        return _NOTHING
    return re.compile("|".join(map(re.escape, longest_first)))

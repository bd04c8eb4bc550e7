"""Ollama's Modelfile, with the chat template in Go's syntax.

Ollama runs that before 0.30. Later ones may prefer the GGUF file's own template, which writes the same prompt.
The text round each turn is read off conversations of sentinels under the real template, so no template is listed.
"""

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.encoding.sentinels import sentinel
from sftlib.data.encoding.template import Message
from sftlib.data.example import BadRow

OLLAMA_CONTEXT = 4096  # its default, past which it cuts a prompt

_SYSTEM, _USER, _REPLY, _NEXT = map(sentinel, ("system", "user", "reply", "next"))


class Modelfile:
    """`trained` is the format that the model's run saved. `differs` is told of what Ollama cannot do as in training."""

    def __init__(self, encoder: Encoder, trained: PromptFormat | None, differs: Callable[[str], None]) -> None:
        self._encoder, self._trained = encoder, trained
        self._format = replace(encoder.prompt_format, kind=trained.kind if trained else None)
        self._is_chat = bool(encoder.template) and self._format.has_prompts
        # The text up to the first user turn, the same round a system prompt, round each reply, and after the last turn.
        self._opening, self._before_reply, self._after_reply, self._closing = "", "", "\n\n", ""
        self._round_system: list[str] | None = ["", "\n\n"]
        if self._is_chat:
            self._read_template(differs)

    @property
    def is_unusual(self) -> bool:
        """Whether the prompt is more than the model's chat template makes of the turns."""
        return not self._is_chat or bool(self._format.chat_template_kwargs or self._format.tools)

    def _read_template(self, differs: Callable[[str], None]) -> None:
        self._opening, self._closing = self._around(_USER)
        self._round_system = None
        with contextlib.suppress(BadRow):  # the template takes no system prompt
            self._round_system = self._around(_SYSTEM, _USER, system=True)[:2]
        try:
            exchange = self._around(_USER, _REPLY, _NEXT)[1:3]
        except BadRow:  # a template for one exchange only
            self._before_reply, self._after_reply = self._closing, self._opening
            return
        self._before_reply, self._after_reply = exchange
        longer = self._around(_USER, _REPLY, _NEXT, sentinel("second"), sentinel("last"))
        if longer != [self._opening, *exchange, *exchange, self._closing]:
            differs("the chat template writes a turn by its place in the chat, so the Modelfile's fits only the first")

    def _around(self, *texts: str, system: bool = False) -> list[str]:
        """Give what the template writes before, between and after these turns."""
        template, preamble = self._encoder.template, self._encoder.preamble
        assert template is not None
        roles = [preamble.system_role] * system + ["user", "assistant"] * len(texts)
        messages: list[Message] = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        rest, parts = template.prompt(messages, preamble.tools), []
        for text in texts:
            before, found, rest = rest.partition(text)
            if not found:
                raise BadRow("the template leaves a turn out")
            parts.append(before)
        return [*parts, rest]

    def text(self, gguf: str, generation: dict[str, Any], added_start: str) -> str:
        """`added_start` is what Ollama puts before a prompt by itself."""
        encoder, trained, system = self._encoder, self._trained, self._format.system or ""
        lines = [f"FROM ./{gguf}"]
        if not self._is_chat:
            lines.append(f"# The prompt is passed on as it is. In training: {self._format.describe()}")
        # A Modelfile has no escapes, so a system prompt that it cannot quote becomes the template's own.
        is_printable = system.replace("\n", "").isprintable()
        is_quotable = is_printable and '"""' not in system and system == system.strip().strip('"')
        lines.append(f'TEMPLATE """{self._go_template("" if is_quotable else system, added_start)}"""')
        if system and is_quotable:
            lines.append(f'SYSTEM """{system}"""')
        lines += [f'PARAMETER stop "{encoder.tokenizer.decode([token])}"' for token in encoder.stop_token_ids]
        # As transformers would decode. Ollama's defaults sample, and penalize copying from the prompt.
        parameters = {"temperature": 0, "repeat_penalty": generation.get("repetition_penalty") or 1}
        if generation.get("do_sample"):
            defaults = {"temperature": 1, "top_k": 50, "top_p": 1}
            parameters |= defaults | {name: generation[name] for name in defaults if generation.get(name) is not None}
        # Ollama allocates the whole context, so it gets what training used and not all the model's positions.
        parameters["num_ctx"] = max(OLLAMA_CONTEXT, (trained.max_length or trained.longest or 0) if trained else 0)
        lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
        return "\n".join(lines) + "\n"

    def _go_template(self, default_system: str, added_start: str) -> str:
        opening = _go_string(self._opening.removeprefix(added_start))
        if self._round_system:
            before, after = self._round_system[0].removeprefix(added_start), self._round_system[1]
            if default_system:
                opening = _go_string(before + default_system + after)
            with_system = _go_string(before) + "{{ .System }}" + _go_string(after)
            opening = "{{ if .System }}" + with_system + "{{ else }}" + opening + "{{ end }}"
        return (
            opening
            + '{{ $later := false }}{{ range .Messages }}{{ if eq .Role "assistant" }}'
            + _go_string(self._before_reply)
            + '{{ .Content }}{{ else if ne .Role "system" }}{{ if $later }}'
            + _go_string(self._after_reply)
            + "{{ end }}{{ $later = true }}{{ .Content }}{{ end }}{{ end }}"
            + _go_string(self._closing)
        )


def _go_string(text: str) -> str:
    """Quote it, so that braces and quotes stay text. Ollama drops what is not printable, such as a no-break space."""
    quoted = json.dumps(text, ensure_ascii=False)
    escaped = "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in quoted)
    return "{{ " + escaped + " }}" if text else ""

"""Ollama's Modelfile, with the chat template in Go's syntax, which is the only one that Ollama runs.

The text round each turn is read off conversations of sentinels under the real template, so no template is listed.
"""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sftlib.console import warn
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.encoding.sentinels import sentinel
from sftlib.data.encoding.template import Message
from sftlib.data.example import BadRow

OLLAMA_CONTEXT = 4096  # its default, past which it cuts a prompt

_SYSTEM, _USER, _REPLY, _NEXT = map(sentinel, ("system", "user", "reply", "next"))


@dataclass(frozen=True)
class Frame:
    """The text that a template writes round the turns."""

    opening: str  # up to the first user turn, with no system prompt
    round_system: tuple[str, str] | None  # the same with one, before and after it; None if the template takes none
    before_reply: str
    after_reply: str  # up to the next user turn
    closing: str  # after the last user turn


def modelfile(
    gguf: str, encoder: Encoder, trained: PromptFormat | None, generation: dict[str, Any], added_start: str
) -> str:
    """`trained` is the format that its run saved. `added_start` is what Ollama puts before a prompt by itself."""
    saved = replace(encoder.prompt_format, kind=trained.kind if trained else None)
    lines = [f"FROM ./{gguf}"]
    if encoder.template and saved.kind not in ("text", "tokens"):
        frame = _chat_frame(encoder)
    else:
        frame = Frame("", ("", "\n\n"), "", "\n\n", "")
        lines.append(f"# The prompt is passed on as it is. In training: {saved.describe()}")
    # A Modelfile has no escapes, so a system prompt that it cannot quote becomes the template's own.
    system = saved.system or ""
    is_quotable = '"""' not in system and "\r" not in system and system == system.strip().strip('"')
    lines.append(f'TEMPLATE """{_go_template(frame, "" if is_quotable else system, added_start)}"""')
    if system and is_quotable:
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{encoder.tokenizer.decode([token])}"' for token in encoder.stop_token_ids]
    # Ollama allocates the whole context, so it gets what training used and not all the model's positions.
    longest = (trained.max_length or trained.longest or 0) if trained else 0
    parameters = _sampling(generation) | {"num_ctx": max(OLLAMA_CONTEXT, longest)}
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _sampling(generation: dict[str, Any]) -> dict[str, Any]:
    """As transformers would decode. Ollama's defaults sample, and penalize copying from the prompt."""
    parameters = {"temperature": 0, "repeat_penalty": generation.get("repetition_penalty") or 1}
    if generation.get("do_sample"):
        defaults = {"temperature": 1, "top_k": 50, "top_p": 1}
        parameters |= defaults | {name: generation[name] for name in defaults if generation.get(name) is not None}
    return parameters


def _chat_frame(encoder: Encoder) -> Frame:
    template, preamble = encoder.template, encoder.preamble
    assert template is not None

    def around(*texts: str, system: bool = False) -> Sequence[str]:
        """What the template writes before, between and after these turns."""
        roles = [preamble.system_role] * system + ["user", "assistant"] * len(texts)
        messages: list[Message] = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        rest, parts = template.prompt(messages, preamble.tools), []
        for text in texts:
            before, found, rest = rest.partition(text)
            if not found:
                raise BadRow("the template leaves a turn out")
            parts.append(before)
        return [*parts, rest]

    opening, closing = around(_USER)
    round_system = None
    with contextlib.suppress(BadRow):
        before, after, _ = around(_SYSTEM, _USER, system=True)
        round_system = before, after
    try:
        _, before_reply, after_reply, _ = around(_USER, _REPLY, _NEXT)
    except BadRow:  # a template for one exchange only
        return Frame(opening, round_system, closing, opening, closing)
    expected = [opening, before_reply, after_reply, before_reply, after_reply, closing]
    if around(_USER, _REPLY, _NEXT, sentinel("second"), sentinel("last")) != expected:
        warn("the chat template writes a turn by its place in the chat, so the Modelfile's is exact only for the first")
    if preamble.tools:
        warn("the Modelfile's template offers the trained tools as text; Ollama's own `tools` do not work with it")
    return Frame(opening, round_system, before_reply, after_reply, closing)


def _go_template(frame: Frame, default_system: str, added_start: str) -> str:
    opening = _text(frame.opening.removeprefix(added_start))
    if frame.round_system:
        before, after = frame.round_system[0].removeprefix(added_start), frame.round_system[1]
        if default_system:
            opening = _text(before + default_system + after)
        opening = (
            "{{ if .System }}" + _text(before) + "{{ .System }}" + _text(after) + "{{ else }}" + opening + "{{ end }}"
        )
    return (
        opening
        + '{{ $later := false }}{{ range .Messages }}{{ if eq .Role "assistant" }}'
        + _text(frame.before_reply)
        + '{{ .Content }}{{ else if ne .Role "system" }}{{ if $later }}'
        + _text(frame.after_reply)
        + "{{ end }}{{ $later = true }}{{ .Content }}{{ end }}{{ end }}"
        + _text(frame.closing)
    )


def _text(text: str) -> str:
    """As a string of Go's, so that braces and quotes in it stay text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""

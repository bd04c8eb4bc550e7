"""The chat template that an export has, so that a server with no flags writes the prompt that training wrote.

It is the model's own, after a few lines that give it the trained variables, tools and system prompt. For the plain
style it only passes the text on. sftlib reads all that from prompt_format.json, and takes these lines off again.
"""

import json
from typing import Any

from sftlib.data.encoding.prompt_format import PromptFormat
from sftlib.data.encoding.template import SERVED_END, SERVED_START

# llama.cpp and Ollama give these values of their own, which a template cannot tell from a client's.
SET_BY_SERVERS = ("enable_thinking", "date_string", "datetime")

# A reply is written as training had it: after a space unless the join has one, and before the end token.
_PLAIN = """\
{%- set passed = namespace(gap='', space='') %}
{%- for message in messages %}
    {%- set text = message['content'] %}
    {%- if message['role'] == 'assistant' %}
        {{- (passed.space if text[:1] | trim else '') ~ text ~ eos_token }}
    {%- else %}
        {{- passed.gap ~ text }}
    {%- endif %}
    {%- set passed.gap = '\\n\\n' %}
    {%- set passed.space = ' ' if text[-1:] | trim else '' %}
{%- endfor %}"""


def with_defaults(own: str, trained: PromptFormat, fixed: tuple[str, ...] = ()) -> str:
    """A client's own variables, tools or system turn win, but for the `fixed` variables."""
    lines = []
    for name, value in trained.chat_template_kwargs.items():
        if name.isidentifier():  # no template can read any other
            lines.append(_set(name, _literal(value), "true" if name in fixed else f"{name} is not defined"))
    if trained.tools:
        lines.append(_set("tools", _literal(trained.tools), "not tools"))
    lines += _system_turn(trained.system_role, trained.system)
    if not lines:
        return own
    return "\n".join([SERVED_START, *lines, SERVED_END + own])


def passing_on(trained: PromptFormat, start: str) -> str:
    """`start` is the text of the tokens that came before each prompt, for a server that would add none."""
    system = _system_turn("system", trained.system) if trained.has_prompts else []
    return "\n".join([SERVED_START, *system, f"{{{{- {_literal(start)} }}}}", _PLAIN, SERVED_END])


def _system_turn(role: str, system: str | None) -> list[str]:
    if not system:
        return []
    turn = _literal([{"role": role, "content": system}])
    return [_set("messages", f"{turn} + messages", "messages[0]['role'] not in ['system', 'developer']")]


def _set(name: str, value: str, condition: str) -> str:
    return f"{{%- if {condition} %}}{{%- set {name} = {value} %}}{{%- endif %}}"


def _literal(value: Any) -> str:
    """A JSON value in Jinja, which has another word for null. The spaces keep `}}` from ending a tag."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)

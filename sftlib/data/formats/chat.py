"""A row that holds a conversation, with the system prompt and the tools that stand beside it.

`dialects/` reads the turns and the tools themselves.
"""

from typing import Any

from sftlib.data.example import BadRow, Example
from sftlib.data.formats.dialects.parts import content_of
from sftlib.data.formats.dialects.tools import tools
from sftlib.data.formats.dialects.turns import is_turns, turns
from sftlib.data.formats.dialects.unread import Unread, is_empty
from sftlib.data.formats.fields import (
    SYSTEM,
    Fields,
    as_list,
    get,
    has_any,
    has_field,
    if_structured,
    lookup,
    row_id,
    template_variables,
)

CHAT_SYSTEM = (*SYSTEM, "systemInstruction", "system_instruction")  # Gemini has both spellings
TOOLS = ("tools", "functions", "toolConfig", "tool_config")
_TOOL_NAMES = frozenset(name.lower() for name in TOOLS)
COHERE_LAST = ("message", "tool_results", "text", "tool_calls")


def chat(fields: Fields, unread: Unread, *, column: str) -> Example:
    return conversation(
        with_request(fields, column), turns(lookup(fields, column), column, unread), unread, system_names(column)
    )


def system_names(column: str) -> tuple[str, ...]:
    """Beside turns in this column. Elsewhere than in OpenAI's Responses, `instructions` may mean anything."""
    return (*CHAT_SYSTEM, "instructions") if column == "input" else CHAT_SYSTEM


def with_request(fields: Fields, column: str) -> Fields:
    """With the system prompt and tools of Gemini's `config`, or of the object that holds the turns."""
    holder = "config" if column == "contents" else column.rpartition(".")[0]
    request = if_structured(lookup(fields, holder)) if holder and has_field(fields, holder) else None
    if not isinstance(request, dict):
        return fields
    return {name: request[name] for name in (*CHAT_SYSTEM, *TOOLS) if name in request} | fields


def responses(fields: Fields, unread: Unread) -> Example:
    """A request to OpenAI's Responses API with its output. Together they are one conversation."""
    asked = if_structured(lookup(fields, "input"))
    if not is_turns(asked):
        asked = [{"role": "user", "content": lookup(fields, "input")}]
    return conversation(
        fields,
        turns(asked, "input", unread) + turns(lookup(fields, "output"), "output", unread),
        unread,
        system_names("input"),
    )


def is_responses(fields: Fields) -> bool:
    output = if_structured(get(fields, "output"))
    if isinstance(output, list) and any(isinstance(item, dict) and item.get("type") == "message" for item in output):
        return True
    return is_turns(output) and ("type" in output[0] or get(fields, "instructions") is not None)


def cohere(fields: Fields, unread: Unread) -> Example:
    """Version 1 of Cohere's API keeps the last question, and its reply, apart from the history."""
    listed = get(fields, "chat_history")
    history = [] if is_empty(if_structured(listed)) else as_list(listed, "chat_history")
    question, results, reply, calls = (get(fields, name) for name in COHERE_LAST)
    last = [
        {"role": "user", "message": question},
        {"role": "tool", "tool_results": results},
        {"role": "chatbot", "message": reply, "tool_calls": calls},
    ]
    last = [turn for turn in last if not all(is_empty(turn[key]) for key in turn.keys() - {"role"})]
    messages = turns(history, "chat_history", unread) if history else []
    added = turns(last, "message", unread) if last else []
    if messages[-len(added) :] != added:  # a response's own history has them already
        messages += added
    if not messages:
        raise BadRow("the field chat_history has no turns")
    return conversation(fields, messages, unread, (*CHAT_SYSTEM, "preamble"))


def conversation(fields: Fields, messages: list[Fields], unread: Unread, system_columns: tuple[str, ...]) -> Example:
    """The example of a row with these messages."""
    given = {name: get(fields, name) for name in system_columns}
    texts = {name: _system_text(value, name, unread) for name, value in given.items() if not is_empty(value)}
    if system := "\n\n".join(dict.fromkeys(texts.values())):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            name = next(iter(texts))
            raise BadRow(
                f"the field {name} differs from the conversation's own system turn; keep one, or pass "
                f"--ignore-field {name}"
            )
    return Example(
        kind="chat",
        id=row_id(fields),
        messages=tuple(messages),
        tools=tuple(row_tools(fields)),
        chat_template_kwargs=template_variables(fields),
    )


def row_tools(fields: Fields) -> list[Fields]:
    found = []
    for name in TOOLS if has_any(fields, _TOOL_NAMES) else ():
        listed = get(fields, name)
        # Bedrock lists its tools in a config. Gemini's config only says how the model is to choose among them.
        is_only_a_choice = "onfig" in name and isinstance(listed, dict) and "tools" not in listed
        if not is_empty(listed) and not is_only_a_choice:
            found += tools(listed, name)
    return found


def _system_text(value: Any, name: str, unread: Unread) -> str:
    """Text, a list of parts, or Gemini's turn with parts. In a table's cell the last two are JSON text."""
    parsed = if_structured(value)
    if isinstance(parsed, dict) and "parts" in parsed:
        value, name = parsed["parts"], f"{name}.parts"
    elif isinstance(parsed, list) and parsed and isinstance(parsed[0], dict) and "text" in parsed[0]:
        value = parsed
    content = content_of(value, name, unread)
    if content.calls or content.results or content.reasoning:
        raise BadRow(f"the field {name} has a part that is not text; a system prompt is text alone")
    return content.text

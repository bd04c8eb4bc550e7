"""Conversations, as OpenAI's `messages` or ShareGPT's `conversations`, in the one shape that `Example` describes."""

import json
from typing import Any

from sftlib.data.example import BadRow, Example
from sftlib.data.formats.fields import (
    Fields,
    as_list,
    as_object,
    as_text,
    get,
    is_blank,
    lookup,
    row_id,
    structure,
    system_text,
)

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function_call")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "tool_call": "function_call",
}
REASONING = ("reasoning_content", "reasoning", "thinking")
TOOLS = ("tools", "functions")
TURN_FIELDS = {"role", "from", "content", "value", "weight", "tool_calls", "function_call", "tool_call_id", *REASONING}


def chat(fields: Fields, *, column: str) -> Example:
    return conversation(fields, turns(lookup(fields, column), column))


def conversation(fields: Fields, messages: list[Fields]) -> Example:
    """The example of a row with these messages, and with its own `system` and `tools` fields."""
    if system := system_text(fields):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            raise BadRow("the field system differs from the conversation's own system turn; keep one")
    tools = [
        _tool(tool, f"{name}.{index}")
        for name in TOOLS
        if not is_blank(listed := get(fields, name))
        for index, tool in enumerate(as_list(listed, name))
    ]
    return Example(kind="chat", id=row_id(fields), messages=tuple(messages), tools=tuple(tools))


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def turns(value: Any, name: str) -> list[Fields]:
    messages: list[Fields] = []
    for index, item in enumerate(as_list(value, name)):
        place = f"{name}.{index}"
        turn = as_object(item, place)
        role = _role(turn, place)
        if role != "function_call":
            messages.append(_message(turn, role, place))
            continue
        # ShareGPT gives calls a turn of their own; they belong to the reply that they follow or make up.
        key = "value" if "value" in turn else "content"
        calls = _calls(get(turn, key), f"{place}.{key}")
        if not calls:
            raise BadRow(f"the field {place}.{key} holds no call; give it a name and arguments")
        weight = _weight(turn, place)
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("weight") != weight.get("weight"):
            messages.append({"role": "assistant", "content": ""} | weight)
        messages[-1].setdefault("tool_calls", []).extend(calls)
    if not messages:
        raise BadRow(f"the field {name} has no turns")
    for message in messages:
        if message["role"] == "assistant" and is_blank(message["content"]) and message.keys() == {"role", "content"}:
            raise BadRow(f"the field {name} has an assistant turn with no content and no tool_calls; fill or remove it")
    return messages


def _role(turn: Fields, place: str) -> str:
    key = "from" if get(turn, "role") is None and get(turn, "from") is not None else "role"
    role = get(turn, key)
    if role is None:
        raise BadRow(f"the field {place}.role is missing; a turn has role and content, or from and value")
    if str(role).strip().lower() not in ROLES:
        raise BadRow(f"the field {place}.{key} is {str(role)[:40]!r}; use system, developer, user, assistant or tool")
    return ROLES[str(role).strip().lower()]


def _message(turn: Fields, role: str, place: str) -> Fields:
    key = "value" if get(turn, "content") is None and get(turn, "value") is not None else "content"
    content, thoughts = _content(get(turn, key), role, f"{place}.{key}")
    thoughts += [as_text(value, f"{place}.{name}") for name in REASONING if not is_blank(value := turn.get(name))]
    calls = [call for name in ("tool_calls", "function_call") for call in _calls(turn.get(name), f"{place}.{name}")]
    message: Fields = {"role": role, "content": content}
    if role == "assistant":
        if thoughts:
            message["reasoning_content"] = "\n\n".join(dict.fromkeys(thoughts))
        return message | ({"tool_calls": calls} if calls else {}) | _weight(turn, place)
    if calls or thoughts:
        raise BadRow(f"the field {place} is a {role} turn with tool calls or reasoning; only an assistant's has them")
    if role == "tool":
        for name in ("name", "tool_call_id"):
            if not is_blank(turn.get(name)):
                message[name] = as_text(turn[name], f"{place}.{name}")
    elif role == "user" and is_blank(content):
        raise BadRow(f"the field {place}.{key} is empty; give it text")
    return message


def _content(value: Any, role: str, name: str) -> tuple[str, list[str]]:
    """A turn's text, and any reasoning among its parts."""
    if value is None and role == "assistant":
        return "", []
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if role == "tool" and isinstance(value, dict | list) and not (value and is_parts and "text" in value[0]):
        return _json_text(value, name), []
    if not isinstance(value, list):
        return as_text(value, name), []
    texts, thoughts = [], []
    for index, part in enumerate(value):
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind in ("text", "input_text", "output_text"):
            texts.append(as_text(part.get("text") if isinstance(part, dict) else part, f"{name}.{index}.text"))
        elif kind in ("thinking", "reasoning"):
            thoughts.append(as_text(part.get(kind) or part.get("text"), f"{name}.{index}.{kind}"))
        else:
            raise BadRow(f"the field {name}.{index} is a part of type {kind}; only text can be trained on")
    return "".join(texts), thoughts


def _weight(turn: Fields, place: str) -> Fields:
    weight = turn.get("weight")
    if weight not in (None, 0, 1):
        raise BadRow(f"the field {place}.weight is {str(weight)[:40]!r}; use the number 0 (no loss) or 1")
    return {"weight": 0} if weight == 0 else {}


def _calls(value: Any, name: str) -> list[Fields]:
    if is_blank(value):
        return []
    value = structure(value, name)
    if isinstance(value, list):
        return [_call(as_object(call, f"{name}.{index}"), f"{name}.{index}") for index, call in enumerate(value)]
    return [_call(as_object(value, name), name)]


def _call(call: Fields, place: str) -> Fields:
    function, inner = _function(call, place)
    key = "parameters" if "arguments" not in function and "parameters" in function else "arguments"
    arguments = {} if is_blank(function.get(key)) else as_object(function[key], f"{inner}.{key}")
    _json_text(arguments, f"{inner}.{key}")
    identity = {} if is_blank(call.get("id")) else {"id": as_text(call["id"], f"{place}.id")}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(value: Any, place: str) -> Fields:
    tool = as_object(value, place)
    function, inner = _function(tool, place)
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": as_object(function["parameters"], f"{inner}.parameters")}
    _json_text(tool, place)
    if inner == place:
        tool, function = {}, {key: item for key, item in function.items() if key != "type"}
    return {"type": "function"} | tool | {"function": function}


def _function(holder: Fields, place: str) -> tuple[Fields, str]:
    """The named function of a call or a tool, with or without OpenAI's wrapper, and its dotted name."""
    if holder.get("function") is not None:
        holder, place = as_object(holder["function"], f"{place}.function"), f"{place}.function"
    if not isinstance(holder.get("name"), str) or is_blank(holder["name"]):
        raise BadRow(f"the field {place}.name is missing; give the function's name")
    as_text(holder["name"], f"{place}.name")
    return holder, place


def _json_text(value: Any, name: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False), name)
    except TypeError as error:
        raise BadRow(f"the field {name} cannot be written as JSON ({error}); store it as JSON text") from None

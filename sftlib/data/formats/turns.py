"""A list of turns, in any dialect, as the messages that `Example` describes.

Dialects mix within a file, as when LangChain keeps Anthropic's content blocks. So none is detected as a whole: each
turn, part, call and tool shows its own by its fields. A part says what it is by its `type`, or in Gemini and Bedrock
by the name of its one field:

    {"type": "tool_use", "name": ...}        {"functionCall": {"name": ...}}        {"toolUse": {"name": ...}}
"""

import re
from dataclasses import dataclass, field

from sftlib.data.example import BadRow
from sftlib.data.formats import tools
from sftlib.data.formats.fields import as_list, as_text, is_blank, is_empty
from sftlib.data.formats.unread import HARMLESS, Element, Unread
from sftlib.data.readers.rows import Fields

# A role as data spells it: the role that it stands for. Turns of calls and of reasoning become part of a reply.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function_call", "reasoning")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "function_call_output": "tool",
    "tool_call": "function_call",
}
ROLE = ("role", "from", "type")  # LangChain's messages and the items of OpenAI's Responses have only a type
CONTENT = ("content", "value", "parts", "message", "output")
REASONING = ("reasoning_content", "reasoning", "thinking", "tool_plan")
CALLS = ("tool_calls", "function_call")
LOSS_SWITCHES = ("weight", "loss_weight", "train", "training", "loss")

_THINKS_FIRST = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_AWAITS_REPLY = "awaits reply"  # marks a message that so far is only an item of reasoning
_PART_FIELDS = (
    "function_call",
    "function_response",
    "tool_use",
    "tool_result",
    "reasoning_content",
    "guard_content",
    "cache_point",
    "text",
)


@dataclass
class Content:
    """All that a turn says."""

    text: str = ""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Fields] = field(default_factory=list)
    results: list[Fields] = field(default_factory=list)  # whole messages of the role `tool`


def is_turns(value: object) -> bool:
    """Tell whether a value is a list of turns, judging by its first item."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    first = value[0]
    return not first.keys().isdisjoint(("role", "from", "parts", "lc")) or str(first.get("type")) in ROLES


def role_of(turn: Fields) -> str | None:
    return ROLES.get(str(turn.get("role", turn.get("from"))))


def is_cut(ending: object) -> bool:
    """Tell whether a provider's reason for the end of a reply says that the model had not finished it."""
    return str(ending).lower() in ("length", "max_tokens", "max_output_tokens", "model_length", "content_filter")


def turns(value: object, name: str, unread: Unread) -> list[Fields]:
    messages: list[Fields] = []
    for index, given in enumerate(as_list(value, name)):
        if isinstance(given, list) and len(given) == 2 and str(given[0]) in ROLES:  # LangChain's (role, text)
            given = {"role": given[0], "content": given[1]}
        turn = _unwrapped(Element(given, f"{name}.{index}", "turn", unread))
        _add(turn, messages)
        turn.close()
    if not messages:
        raise BadRow(f"the field {name} has no turns")
    # Only now, since an empty reply may have got its calls from the turn after it.
    for message in messages:
        message.pop(_AWAITS_REPLY, None)
        if message["role"] == "assistant" and is_blank(message["content"]) and message.keys() == {"role", "content"}:
            raise BadRow(f"the field {name} has an assistant turn with no content and no tool_calls; fill or remove it")
    _put_results_in_order(messages)
    return messages


def _put_results_in_order(messages: list[Fields]) -> None:
    """Most templates print no ids, so only its place tells which call a result answers."""
    for index, message in enumerate(messages, 1):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        if len(ids) > 1:
            results = {result.get("tool_call_id"): result for result in messages[index : index + len(ids)]}
            if None not in ids and results.keys() == set(ids) and len(results) == len(ids):
                messages[index : index + len(ids)] = map(results.__getitem__, ids)


def _unwrapped(turn: Element) -> Element:
    """LangChain keeps a message's fields under `kwargs` or `data`, and a provider's own under `additional_kwargs`."""
    if turn.take("lc") and "kwargs" in turn:
        path = turn.take("id")  # such as ["langchain", "schema", "messages", "AIMessage"]
        turn.fields["type"] = re.sub("Message(Chunk)?$", "", str(path[-1] if isinstance(path, list) and path else path))
        turn.lift("kwargs")
    elif "type" in turn and "role" not in turn and isinstance(turn.fields.get("data"), dict):
        turn.lift("data")
    if "additional_kwargs" in turn:
        turn.lift("additional_kwargs")
    if turn.fields.get("example") is False:
        turn.take("example")
    if not is_empty(turn.take("invalid_tool_calls")):
        raise BadRow(f"the field {turn.at('invalid_tool_calls')} has a call that could not be parsed; correct it")
    return turn


def _add(turn: Element, messages: list[Fields]) -> None:
    role = _role(turn)
    weight = _weight(turn, is_reply=role in ("assistant", "function_call", "reasoning"))
    if role == "reasoning":
        reasoning = _summarized_reasoning(turn)
        if reasoning:
            _join(messages, Content(reasoning=reasoning), weight)
            messages[-1][_AWAITS_REPLY] = True
        return
    if role == "function_call":
        _join(messages, _calls_of(turn), weight, follows_text=True)
        return

    content = _content(turn, role)
    if role == "assistant":
        _join(messages, content, weight)
        if turn.fields and not weight:
            _note_cut(turn)
    elif content.calls or content.reasoning:
        raise BadRow(
            f"the field {turn.place} is a {role} turn with tool calls or reasoning; only an assistant's has them"
        )
    elif content.results:  # which Anthropic, Gemini and Bedrock put in a user's turn
        messages += content.results
        if not is_blank(content.text):
            messages.append({"role": role, "content": content.text})
    elif role == "tool":
        messages.append(tools.result(turn, content.text))
    else:
        messages.append({"role": role, "content": content.text})


def _note_cut(turn: Element) -> None:
    """LangChain keeps the reason for a reply's end in its `response_metadata`."""
    metadata = turn.fields.get("response_metadata")
    fields = turn.fields | metadata if isinstance(metadata, dict) else turn.fields
    for name in ("finish_reason", "stop_reason"):
        if name in fields and is_cut(fields[name]) and name not in turn.unread.ignored:
            turn.unread.cut = name, fields[name]


def _role(turn: Element) -> str:
    key = turn.which(*ROLE)
    role = turn.take(key)
    if str(turn.fields.get("type")) in ("message", "chat", *ROLES):
        turn.take("type")
    if role is None and "parts" in turn:  # Gemini's default
        return "user"
    if role is None:
        raise BadRow(f"the field {turn.place}.role is missing; a turn has role and content, or from and value")
    spelling = re.sub("(?<=.)message(chunk)?$", "", str(role).strip().lower())  # as in LangChain's AIMessageChunk
    if spelling not in ROLES:
        raise BadRow(f"the field {turn.at(key)} is {str(role)[:40]!r}; use system, developer, user, assistant or tool")
    return ROLES[spelling]


def _weight(turn: Element, is_reply: bool) -> Fields:
    """Give what the turn's switches add to its message, which is nothing if the loss is on."""
    given = {name: turn.take(name) for name in LOSS_SWITCHES if name in turn.fields}
    if not is_reply:  # only --train-on puts loss on another turn
        for name in filter(given.get, given):
            turn.note(name)
        return {}
    for name, value in given.items():
        if value not in (0, 1):
            raise BadRow(
                f"the field {turn.at(name)} is {str(value)[:40]!r}; use the number 0 (no loss) or 1, or pass "
                f"--ignore-field {name}"
            )
    if len(set(given.values())) > 1:
        raise BadRow(f"the fields {' and '.join(map(turn.at, given))} disagree on the turn's loss; keep one")
    return {"weight": 0} if 0 in given.values() else {}


def _content(turn: Element, role: str) -> Content:
    """Read a turn's content and the fields beside that."""
    key = turn.which(*CONTENT, *["result"] * (role == "tool"))
    value, place = turn.take(key), turn.at(key)
    if "tool_results" in turn:
        content = Content()
        for block in turn.each("tool_results", "result"):
            content.results.append(tools.cohere_result(block))
            block.close()
    elif value is None and role == "assistant":
        content = Content()
    elif role == "tool" and key != "parts":
        content = Content(tools.result_text(value, place, turn.unread))
    else:
        content = content_of(value, place, turn.unread)

    if role == "assistant" and not is_blank(refusal := turn.take("refusal")):
        content.text += as_text(refusal, turn.at("refusal"))
    for name in REASONING:
        if isinstance(turn.fields.get(name), dict):  # as LangChain keeps OpenAI's
            content.reasoning += _summarized_reasoning(turn.inner(name, "part"))
        elif not is_blank(reasoning := turn.take(name)):
            content.reasoning.append(as_text(reasoning, turn.at(name)))
    for name in CALLS:
        known = [call["function"] for call in content.calls]  # LangChain has each also as its provider wrote it
        listed = tools.calls(turn.take(name), turn.at(name), turn.unread)
        content.calls += [call for call in listed if call["function"] not in known]

    if role == "assistant" and content.results:
        raise BadRow(f"the field {place} has a tool's result in an assistant's turn; give it a turn of its own")
    if role == "user" and is_blank(content.text) and not content.results:
        raise BadRow(f"the field {place} is empty; give it text")
    return content


def _calls_of(turn: Element) -> Content:
    """Read a turn that is a call itself, as in OpenAI's Responses, or whose text is calls, as in ShareGPT."""
    key = turn.which("value", "content")
    if key not in turn and "name" in turn:
        return Content(calls=[tools.call(turn)])
    content, value = Content(), turn.take(key)
    if isinstance(value, str) and (thought := _THINKS_FIRST.fullmatch(value)):  # as LLaMA-Factory allows
        content.reasoning, value = [thought[1].strip()], thought[2]
    content.calls = tools.calls(value, turn.at(key), turn.unread)
    if not content.calls:
        raise BadRow(f"the field {turn.at(key)} holds no call; give it a name and arguments")
    return content


def _join(messages: list[Fields], content: Content, weight: Fields, follows_text: bool = False) -> None:
    """Add a reply, or go on with the last: its reasoning, its text and its calls may each have come as a turn."""
    last = messages[-1] if messages else {}
    # A message carries loss whole or not at all, so what has another weight cannot join it.
    may_join = last.get("role") == "assistant" and last.get("weight") == weight.get("weight")
    if last.pop(_AWAITS_REPLY, False) or (follows_text and may_join):
        weight = weight or {key: last[key] for key in last.keys() & {"weight"}}
        messages.pop()
    else:
        last = {}
    message: Fields = {"role": "assistant", "content": last.get("content", "") + content.text}
    # The same text under two of the names counts once.
    if reasoning := dict.fromkeys(filter(None, [last.get("reasoning_content"), *content.reasoning])):
        message["reasoning_content"] = "\n\n".join(reasoning)
    if all_calls := last.get("tool_calls", []) + content.calls:
        message["tool_calls"] = all_calls
    messages.append(message | weight)


def content_of(value: object, place: str, unread: Unread) -> Content:
    """Read plain text, or a list of parts, each of which is text, reasoning, a call or a result."""
    if isinstance(value, dict) and place.endswith("parts"):  # Gemini lets a lone part stand for a list
        value = [value]
    if not isinstance(value, list):
        return Content(as_text(value, place))
    content = Content()
    for index, given in enumerate(value):
        part = Element(given if isinstance(given, dict) else {"text": given}, f"{place}.{index}", "part", unread)
        _add_part(part, content)
        part.close()
    return content


def _add_part(part: Element, content: Content) -> None:
    kind = part.take("type")
    is_wrapped = kind is None  # in its one field
    if is_wrapped:
        names = [name for name in _PART_FIELDS if name in part] + [name for name in part.fields if name not in HARMLESS]
        kind = names[0] if names else "text"
    match kind:
        case "text" | "input_text" | "output_text" | "refusal":
            if part.take("thought"):  # Gemini's mark
                content.reasoning.append(part.words("text", "refusal"))
            else:
                content.text += part.words("text", "refusal")
        case "thinking" | "reasoning" if "summary" in part:
            content.reasoning += _summarized_reasoning(part)
        case "thinking" | "reasoning":
            content.reasoning.append(part.words("thinking", "reasoning", "text"))
        case "reasoning_content":  # Bedrock's
            part.lift("reasoning_content")
            if "reasoning_text" in part:
                part.lift("reasoning_text")
            if "redacted_content" not in part:  # which has no text, and is named in the note
                content.reasoning.append(part.words("text"))
        case "redacted_thinking":
            part.take("data")
            part.note("redacted_thinking")
        case "tool_use" | "function_call" if is_wrapped:
            content.calls.append(tools.call(part.inner(kind, "call")))
        case "tool_use" | "function_call" | "tool_call" if "value" in part:
            content.calls += tools.calls(part.take("value"), part.at("value"), part.unread)
        case "tool_use" | "function_call" | "tool_call":
            content.calls.append(tools.call(part))
        case "invalid_tool_call":
            raise BadRow(f"the field {part.place} is a call that could not be parsed; correct or remove it")
        case "tool_result" | "function_response" if is_wrapped:
            block = part.inner(kind, "result")
            block.take("type")
            content.results.append((tools.bedrock_result if kind == "tool_result" else tools.gemini_result)(block))
            block.close()
        case "tool_result":
            content.results.append(tools.anthropic_result(part))
        case "document" if isinstance(source := part.take("source"), dict) and source.get("type") == "text":
            content.text += as_text(source.get("data"), part.at("source")) + "\n\n"  # Anthropic's
        case "guard_content" if is_wrapped:  # Bedrock's text for its guardrail to check
            part.lift("guard_content")
            content.text += part.inner("text", "part").words("text")
        case "cache_point" if is_wrapped:
            part.take("cache_point")
        case _:
            raise tools.not_text(part, kind)


def _summarized_reasoning(item: Element) -> list[str]:
    """OpenAI's Responses give the reasoning itself, or else only a summary of it."""
    whole, summary = item.each("content", "part"), item.each("summary", "part")
    return [part.words("text") for part in whole or summary]

"""The formats that are or may become a conversation: a list of turns, and a prompt with its reply."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sftlib.data.example import BadRow, Example
from sftlib.data.formats.fields import (
    SYSTEM,
    VARIABLES,
    as_list,
    filled_text,
    find,
    get,
    if_structured,
    is_blank,
    is_empty,
    json_text,
    lookup,
    optional_texts,
    required_text,
    row_id,
    spellings,
    template_variables,
)
from sftlib.data.formats.tools import ARGUMENTS, calls, is_tools, tools
from sftlib.data.formats.turns import content_of, is_turns, turns
from sftlib.data.formats.unread import Unread
from sftlib.data.readers.rows import Fields, plain_name


class TurnsIn(NamedTuple):
    """A column that holds turns, not yet read."""

    value: object
    name: str


Prompt = Callable[[Fields], str | TurnsIn]

CHAT_SYSTEM = (*SYSTEM, "systemInstruction", "system_instruction")  # Gemini has both spellings
TOOLS = ("tools", "functions", "toolConfig", "tool_config")
COHERE_LAST = ("message", "tool_results", "text", "tool_calls")
CONTEXT = ("input", "context")  # what an instruction is about, in Alpaca's word and in Dolly's

_EXTRAS = frozenset((*SYSTEM, "tools", "functions", "history", VARIABLES))
# Where a log of requests keeps the reply to each.
_REPLIES = (
    *("completion", "response", "answer", "reply", "output", "output.message", "output_text", "candidates.0.content"),
    *(f"{holder}choices.0.message" for holder in ("", "response.", "response.body.")),
)


def chat(fields: Fields, unread: Unread, *, column: str) -> Example:
    messages = turns(lookup(fields, column), column, unread)
    return _conversation(_with_request(fields, column), messages, unread, system_names(column))


def system_names(column: str) -> tuple[str, ...]:
    """Give those beside turns in this column. Elsewhere than in OpenAI's Responses, `instructions` may be anything."""
    return (*CHAT_SYSTEM, "instructions") if column == "input" else CHAT_SYSTEM


def _with_request(fields: Fields, column: str) -> Fields:
    """Add the system prompt and tools of Gemini's `config`, or of the object that holds the turns."""
    holder = "config" if column == "contents" else column.rpartition(".")[0]
    request = if_structured(find(fields, holder)) if holder else None
    if not isinstance(request, dict):
        return fields
    return {name: request[name] for name in (*CHAT_SYSTEM, *TOOLS) if name in request} | fields


def responses(fields: Fields, unread: Unread) -> Example:
    """Read a request to OpenAI's Responses API and its output as one conversation."""
    asked = if_structured(lookup(fields, "input"))
    if not is_turns(asked):
        asked = [{"role": "user", "content": lookup(fields, "input")}]
    messages = turns(asked, "input", unread) + turns(lookup(fields, "output"), "output", unread)
    return _conversation(fields, messages, unread, system_names("input"))


def is_responses(fields: Fields) -> bool:
    output = if_structured(find(fields, "output"))
    if isinstance(output, list) and any(isinstance(item, dict) and item.get("type") == "message" for item in output):
        return True
    return is_turns(output) and ("type" in output[0] or find(fields, "instructions") is not None)


def cohere(fields: Fields, unread: Unread) -> Example:
    """Read version 1 of Cohere's API, which keeps the last question and its reply apart from the history."""
    history = get(fields, "chat_history")
    question, results, reply, made = (get(fields, name) for name in COHERE_LAST)
    last = [
        {"role": "user", "message": question},
        {"role": "tool", "tool_results": results},
        {"role": "chatbot", "message": reply, "tool_calls": made},
    ]
    last = [turn for turn in last if not all(is_empty(turn[key]) for key in turn.keys() - {"role"})]
    messages = [] if is_empty(if_structured(history)) else turns(history, "chat_history", unread)
    added = turns(last, "message", unread) if last else []
    if messages[-len(added) :] != added:  # a response's own history has them already
        messages += added
    if not messages:
        raise BadRow("the field chat_history has no turns")
    return _conversation(fields, messages, unread, (*CHAT_SYSTEM, "preamble"))


def _conversation(fields: Fields, messages: list[Fields], unread: Unread, system_columns: tuple[str, ...]) -> Example:
    given = {name: get(fields, name) for name in system_columns}
    texts = {name: _system_text(value, name, unread) for name, value in given.items() if not is_empty(value)}
    if system := "\n\n".join(dict.fromkeys(texts.values())):
        messages = with_system_turn(messages, system, next(iter(texts)))
    found = []
    for name in TOOLS:
        listed = get(fields, name)
        # Bedrock lists its tools in a config. Gemini's config only says how the model is to choose among them.
        is_only_a_choice = "onfig" in name and isinstance(listed, dict) and "tools" not in listed
        if not is_empty(listed) and not is_only_a_choice:
            found += tools(listed, name)
    variables = template_variables(fields)
    return Example(
        kind="chat", id=row_id(fields), messages=tuple(messages), tools=tuple(found), chat_template_kwargs=variables
    )


def with_system_turn(messages: list[Fields], system: str, name: str) -> list[Fields]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        fix = f"keep one, or pass --ignore-field {name}"
        raise BadRow(f"the field {name} differs from the conversation's own system turn; {fix}")
    return messages


def _system_text(value: object, name: str, unread: Unread) -> str:
    """Read text, a list of parts, or Gemini's turn with parts. In a table's cell the last two are JSON text."""
    parsed = if_structured(value)
    if isinstance(parsed, dict) and "parts" in parsed:
        value, name = parsed["parts"], f"{name}.parts"
    elif isinstance(parsed, list) and parsed and isinstance(parsed[0], dict) and "text" in parsed[0]:
        value = parsed
    content = content_of(value, name, unread)
    if content.calls or content.results or content.reasoning:
        raise BadRow(f"the field {name} has a part that is not text; a system prompt is text alone")
    return content.text


def pair(
    fields: Fields,
    unread: Unread,
    *,
    prompt: Prompt,
    response: str,
    passage: str | None = None,
    writes_json: bool = False,
) -> Example:
    """Read a pair, which is a chat if its prompt or response is a list of turns, or if it has a `history` or tools.

    The text of the column `passage` goes before the prompt. With `writes_json`, a reply may be an object.
    """
    asked = prompt(fields)
    before = optional_texts(fields, (passage,)) if passage else []
    if isinstance(asked, TurnsIn):
        fields = _with_request(fields, asked.name)
    elif before:
        asked = "\n\n".join([*before, asked])
    has_extras = not _EXTRAS.isdisjoint(spellings(tuple(fields)))  # most rows are spared a search for each
    has_tools = has_extras and (is_tools(get(fields, "tools")) or is_tools(get(fields, "functions")))
    answered = _reply(fields, response, has_tools, unread, writes_json)
    earlier = _history(get(fields, "history"), unread) if has_extras else []
    if isinstance(asked, str) and isinstance(answered, str) and not earlier and not has_tools:
        system, variables = None, None
        if has_extras:
            system = "\n\n".join(dict.fromkeys(optional_texts(fields, SYSTEM))) or None
            variables = template_variables(fields)
        return Example(
            kind="pairs",
            id=row_id(fields),
            system=system,
            prompt=asked,
            response=answered,
            chat_template_kwargs=variables,
        )
    if isinstance(asked, str):
        context = [{"role": "user", "content": asked}]
    else:  # replies inside a prompt are context: only the response is the row's target
        cut = unread.cut
        context = [_without_loss(turn) for turn in turns(*asked, unread)]
        unread.cut = cut
        if first := next((turn for turn in context if turn["role"] == "user"), None):
            first["content"] = "\n\n".join([*before, first["content"]])
    if isinstance(answered, str):
        answered = [{"role": "assistant", "content": answered}]
        if has_tools and (made := calls(get(fields, "tool_calls"), "tool_calls", unread)):
            answered[0]["tool_calls"] = made
    system_columns = SYSTEM if isinstance(asked, str) else system_names(asked.name)
    return _conversation(fields, earlier + context + answered, unread, system_columns)


def with_reply_beside(example: Example, fields: Fields, unread: Unread) -> tuple[Example, list[str]]:
    """Give a chat that ends before its reply together with that reply, if a column has it, and that column."""
    for name in _REPLIES if example.messages[-1]["role"] != "assistant" else ():
        value = find(fields, name)
        if is_turns(value) or is_turns([value]) or (isinstance(value, str | int | float) and not is_blank(value)):
            reply = _reply(fields, name, bool(example.tools), unread)
            added = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            column = next(key for key in fields if plain_name(key) in (name, name.partition(".")[0]))
            return replace(example, messages=(*map(_without_loss, example.messages), *added)), [column]
    return example, []


def _reply(fields: Fields, name: str, has_tools: bool, unread: Unread, writes_json: bool = False) -> str | list[Fields]:
    """Read text or turns. Beside tools a reply may also be calls, even as JSON text."""
    if has_tools:
        value = if_structured(lookup(fields, name))
        first = value[0] if isinstance(value, list) and value else value
        keys = first.keys() if isinstance(first, dict) and "role" not in first else set()
        if "function" in keys or ("name" in keys and not keys.isdisjoint(ARGUMENTS)):
            return [{"role": "assistant", "content": "", "tool_calls": calls(value, name, unread)}]
    if writes_json and isinstance(value := lookup(fields, name), dict | list):
        items = [value] if isinstance(value, dict) else value
        if all(isinstance(item, dict) for item in items) and not is_turns(items):
            return json_text(value, name)
    reply = column_prompt(fields, column=name)
    return reply if isinstance(reply, str) else turns(*reply, unread)


def _without_loss(turn: Fields) -> Fields:
    return turn | {"weight": 0} if turn["role"] == "assistant" else turn


def column_prompt(fields: Fields, *, column: str, unexpected: tuple[str, ...] = ()) -> str | TurnsIn:
    """Give the text or the turns in one column. A row that fills any of the `unexpected` columns is refused."""
    for name in unexpected:
        if not is_blank(get(fields, name)):
            raise BadRow(f"the field {name} would be left out of the prompt; use --prompt-template or --prompt-column")
    value = lookup(fields, column)
    listed = [value] if isinstance(value, dict) else value  # one turn by itself
    return TurnsIn(listed, column) if is_turns(listed) else filled_text(value, column)


def instruction_prompt(fields: Fields) -> str:
    """Give the instruction, then its input or context after a blank line."""
    return "\n\n".join([required_text(fields, "instruction"), *optional_texts(fields, CONTEXT)])


def instance_prompt(fields: Fields) -> str:
    """Self-Instruct keeps the input and the output in a list of `instances`."""
    instances = as_list(lookup(fields, "instances"), "instances")
    if len(instances) != 1:
        raise BadRow(f"the field instances has {len(instances)} items; give each instance a row of its own")
    context = optional_texts(instances[0], CONTEXT) if isinstance(instances[0], dict) else []
    return "\n\n".join([instruction_prompt(fields), *context])


def _history(value: object, unread: Unread) -> list[Fields]:
    """Read earlier exchanges, which are turns or [prompt, response] pairs."""
    history = [] if is_blank(value) else as_list(value, "history")
    if is_turns(history):
        return turns(history, "history", unread)
    exchanges = []
    for index, exchange in enumerate(history):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow(f"the field history.{index} is not a list of a prompt and its response")
        exchanges += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return turns(exchanges, "history", unread) if exchanges else []

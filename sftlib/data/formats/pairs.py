"""A prompt and its response: two columns, Alpaca's and Dolly's instructions, or a template over columns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from sftlib.data.example import BadRow, Example
from sftlib.data.formats import chat
from sftlib.data.formats.dialects.calls import ARGUMENTS, calls
from sftlib.data.formats.dialects.tools import is_tools
from sftlib.data.formats.dialects.turns import is_turns, turns
from sftlib.data.formats.dialects.unread import Unread
from sftlib.data.formats.fields import (
    SYSTEM,
    VARIABLES,
    Fields,
    as_list,
    get,
    has_any,
    has_field,
    if_structured,
    is_blank,
    lookup,
    optional_texts,
    required_text,
    row_id,
    system_text,
    template_variables,
)
from sftlib.data.formats.prompt_template import Template
from sftlib.data.formats.squad import squad
from sftlib.data.readers.table import plain_name


class TurnsIn(NamedTuple):
    """A column that holds turns, not yet read."""

    value: Any
    name: str


Prompt = Callable[[Fields], str | TurnsIn]

CONTEXT = ("input", "context")  # what an instruction is about, in Alpaca's word and in Dolly's
_EXTRAS = frozenset((*SYSTEM, "tools", "functions", "history", VARIABLES))
# Where a log of requests keeps the reply to each.
_REPLIES = (
    *("completion", "response", "answer", "reply", "output", "output.message", "output_text", "candidates.0.content"),
    *(f"{holder}choices.0.message" for holder in ("", "response.", "response.body.")),
)


def pair(fields: Fields, unread: Unread, *, prompt: Prompt, response: str, passage: str | None = None) -> Example:
    """A chat if the prompt or the response is a list of turns, or if the row has a `history` or tools.

    The text of the column `passage` goes before the prompt.
    """
    asked = prompt(fields)
    if passage and isinstance(asked, str):
        asked = "\n\n".join([*optional_texts(fields, (passage,)), asked])
    if isinstance(asked, str) and not has_any(fields, _EXTRAS):  # as most rows, which are spared a search for each
        reply = _text_or_turns(fields, response)
        if isinstance(reply, str):
            return Example(kind="pairs", id=row_id(fields), prompt=asked, response=reply)
    if not isinstance(asked, str):
        fields = chat.with_request(fields, asked.name)
    has_tools = is_tools(get(fields, "tools")) or is_tools(get(fields, "functions"))
    answered = _reply(fields, response, has_tools, unread)
    earlier = _history(get(fields, "history"), unread)
    if isinstance(asked, str) and isinstance(answered, str) and not earlier and not has_tools:
        return Example(
            kind="pairs",
            id=row_id(fields),
            system=system_text(fields),
            prompt=asked,
            response=answered,
            chat_template_kwargs=template_variables(fields),
        )
    if isinstance(asked, str):
        context = [{"role": "user", "content": asked}]
    else:  # replies inside a prompt are context: only the response is the row's target
        cut = unread.cut
        context = [_without_loss(turn) for turn in turns(*asked, unread)]
        unread.cut = cut
        first = next((turn for turn in context if turn["role"] == "user"), None)
        if passage and first:
            first["content"] = "\n\n".join([*optional_texts(fields, (passage,)), first["content"]])
    if isinstance(answered, str):
        answered = [{"role": "assistant", "content": answered}]
        if has_tools and (made := calls(get(fields, "tool_calls"), "tool_calls", unread)):
            answered[0]["tool_calls"] = made
    system_columns = SYSTEM if isinstance(asked, str) else chat.system_names(asked.name)
    return chat.conversation(fields, earlier + context + answered, unread, system_columns)


def with_reply_beside(example: Example, fields: Fields, unread: Unread) -> tuple[Example, list[str]]:
    """Return a chat that ends before its reply together with that reply, if a column has it, and that column."""
    if example.messages[-1]["role"] == "assistant":
        return example, []
    for name in _REPLIES:
        value = lookup(fields, name) if has_field(fields, name) else None
        if is_turns(value) or is_turns([value]) or (isinstance(value, str | int | float) and not is_blank(value)):
            reply = _reply(fields, name, bool(example.tools), unread)
            added = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            column = next(key for key in fields if plain_name(key) in (name, name.partition(".")[0]))
            return replace(example, messages=(*map(_without_loss, example.messages), *added)), [column]
    return example, []


def _reply(fields: Fields, name: str, has_tools: bool, unread: Unread) -> str | list[Fields]:
    """Text or turns. Beside tools it may also be calls, even as JSON text."""
    value = lookup(fields, name)
    if has_tools and _is_calls(if_structured(value)):
        return [{"role": "assistant", "content": "", "tool_calls": calls(value, name, unread)}]
    reply = _text_or_turns(fields, name)
    return reply if isinstance(reply, str) else turns(*reply, unread)


def _is_calls(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict) or "role" in first:
        return False
    return "function" in first or ("name" in first and not first.keys().isdisjoint(ARGUMENTS))


def _without_loss(turn: Fields) -> Fields:
    if turn["role"] == "assistant":
        return turn | {"weight": 0}
    return turn


def templated_squad(fields: Fields, *, prompt: Template, column: str) -> Example:
    """SQuAD under the user's own wording. The passage is kept, so that its questions stay one group."""
    return replace(squad(fields, column=column), kind="pairs", prompt=prompt(fields), answer_start=None)


def column_prompt(fields: Fields, *, column: str, unexpected: tuple[str, ...] = ()) -> str | TurnsIn:
    """The prompt in one column. A row that fills any of the `unexpected` columns is refused."""
    for name in unexpected:
        if not is_blank(get(fields, name)):
            raise BadRow(f"the field {name} would be left out of the prompt; use --prompt-template or --prompt-column")
    return _text_or_turns(fields, column)


def instruction_prompt(fields: Fields) -> str:
    """The instruction, then its input or context after a blank line."""
    return "\n\n".join([required_text(fields, "instruction"), *optional_texts(fields, CONTEXT)])


def instance_prompt(fields: Fields) -> str:
    """Self-Instruct keeps the input and the output in a list of `instances`."""
    instances = as_list(lookup(fields, "instances"), "instances")
    if len(instances) != 1:
        raise BadRow(f"the field instances has {len(instances)} items; give each instance a row of its own")
    context = []
    if isinstance(instances[0], dict):
        context = optional_texts(instances[0], CONTEXT)
    return "\n\n".join([instruction_prompt(fields), *context])


def _text_or_turns(fields: Fields, name: str) -> str | TurnsIn:
    value = lookup(fields, name)
    if is_turns(value):
        return TurnsIn(value, name)
    if is_turns([value]):  # one turn by itself
        return TurnsIn([value], name)
    return required_text(fields, name)


def _history(value: Any, unread: Unread) -> list[Fields]:
    """Earlier exchanges, as turns or as [prompt, response] pairs."""
    if is_blank(value):
        return []
    history = as_list(value, "history")
    if not history:
        return []
    if is_turns(history):
        return turns(history, "history", unread)
    exchanges = []
    for index, exchange in enumerate(history):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow(f"the field history.{index} is not a list of a prompt and its response")
        exchanges += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return turns(exchanges, "history", unread)

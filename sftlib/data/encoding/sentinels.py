"""Conversations whose every text is a unique sentinel. They show what a template drops, and which token ends a turn.

Searching for a row's own text would not do: "A" occurs in any template, and a template may escape what it prints.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sftlib.data.encoding.template import Message, Template, shared_start
from sftlib.data.example import BadRow


def sentinel(name: object) -> str:
    """Letters and digits, which no template trims or escapes, and which no other sentinel contains."""
    return f"Zq{name}qZ"


def tool(name: str) -> Message:
    """The definition of a tool with one argument, `key`."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    function = {"name": name, "description": "A tool", "parameters": parameters | {"required": ["key"]}}
    return {"type": "function", "function": function}


def call(name: str, value: str, id: str | None) -> Message:
    """A call of such a tool, with `value` as its argument."""
    function = {"name": name, "arguments": {"key": value}}
    result: Message = {"type": "function", "function": function}
    if id:
        result["id"] = id
    return result


def calling(calls: list[Message]) -> Message:
    """An assistant's turn that makes these calls and says nothing."""
    return {"role": "assistant", "content": "", "tool_calls": calls}


TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # how a marker looks, for one that the tokenizer does not have

# The turns that a template is tried out on.
USER: Message = {"role": "user", "content": sentinel("user")}
REPLY: Message = {"role": "assistant", "content": sentinel("reply")}
NEXT_USER: Message = {"role": "user", "content": sentinel("next")}
TOOLS = [tool("lookup")]
CALLS = [call("lookup", sentinel(number), f"call0000{number}") for number in (1, 2)]
RESULT: Message = {"role": "tool", "content": sentinel("result"), "name": "lookup", "tool_call_id": "call00001"}


class SentinelChat(NamedTuple):
    messages: list[Message]
    tools: list[Message]
    in_prompt: dict[str, str]  # a sentinel that must show there: what it stands for, in the words of an error
    in_reply: dict[str, str]


def with_sentinels(messages: Sequence[Message], tools: Sequence[Message]) -> SentinelChat:
    """A conversation of the same shape, and the sentinels that must show before its last turn and in it."""
    copy = SentinelChat(messages=[], tools=[], in_prompt={}, in_reply={})
    for index in range(len(tools)):
        name = sentinel(f"t{index}")
        copy.tools.append(tool(name))
        copy.in_prompt[name] = "the row's tools"
    call_ids: dict[str, str] = {}
    for index, message in enumerate(messages):
        is_last = index == len(messages) - 1
        turn, expected = _sentinel_turn(message, index, is_last, call_ids)
        copy.messages.append(turn)
        (copy.in_reply if is_last else copy.in_prompt).update(expected)
    return copy


def _sentinel_turn(
    message: Message, index: int, is_last: bool, call_ids: dict[str, str]
) -> tuple[Message, dict[str, str]]:
    """A turn of the same shape as `message`, and those of its sentinels that must show.

    An earlier turn's reasoning need not show, nor its words beside a tool call, which some templates treat as
    reasoning: inference leaves them out too.
    """
    place = f"(message {index + 1})"
    calls = message.get("tool_calls") or ()
    turn: Message = {"role": message["role"], "content": ""}
    expected = {}
    if message["content"].strip():
        turn["content"] = sentinel(index)
        if not calls:
            expected[turn["content"]] = f"the {message['role']} turn {place}"
        elif is_last:
            expected[turn["content"]] = f"the text beside tool_calls {place}"
    if message.get("reasoning_content", "").strip():
        turn["reasoning_content"] = sentinel(f"r{index}")
        if is_last:
            expected[turn["reasoning_content"]] = f"the reasoning {place}"
    for number, given in enumerate(calls):
        name = sentinel(f"c{index}n{number}")
        value = sentinel(f"c{index}v{number}")
        call_id = _call_id(given.get("id"), call_ids)
        turn.setdefault("tool_calls", []).append(call(name, value, call_id))
        expected[name] = expected[value] = f"the tool_calls {place}"
    if message.get("tool_call_id"):
        turn["tool_call_id"] = _call_id(message["tool_call_id"], call_ids)
    if message.get("name"):
        turn["name"] = "name"
    return turn, expected


def _call_id(given: str | None, call_ids: dict[str, str]) -> str | None:
    """One stand-in for a call's id and for its result's: nine letters and digits, as Mistral's templates demand."""
    if not given:
        return None
    return call_ids.setdefault(given, f"call{len(call_ids):05}")


class Ending(NamedTuple):
    stop: str
    written: bool = True  # false where a finished turn lacks it, and it has to be added


def any_of(tokens: Iterable[str], *patterns: str) -> re.Pattern[str]:
    """Return a pattern for these tokens, or else the `patterns`. Longer ones go first, as one may start another."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longest_first), *patterns]) or "(?!)")


def marker_pattern(template: Template) -> re.Pattern[str]:
    """Return a pattern for a marker, which is an added token or a `TAG`."""
    return any_of(filter(str.strip, template.tokenizer.get_added_vocab()), TAG)


def reply_ending(template: Template) -> Ending:
    """The stop token of a reply: the last marker that follows it both at the end and before another turn.

    at the end                   before another turn            stop
    <|end|><|endoftext|>         <|end|><|user|>                <|end|>
    <|END_TEXT|><|END_TURN|>     <|END_TEXT|><|END_TURN|>...    <|END_TURN|>
    <|return|>                   <|end|><|start|>user           <|return|>, as they share none
    (nothing)                    <|user|>                       <|user|>, which the model writes to yield the turn
    (a newline)                  User:                          the tokenizer's end-of-sequence token
    """
    markers, eos = marker_pattern(template), template.tokenizer.eos_token
    at_end = template.transcript([USER, REPLY]).rpartition(REPLY["content"])[2]
    onward = template.sample([USER, REPLY, NEXT_USER], as_prompt=True).rpartition(REPLY["content"])[2] or at_end
    first = markers.search(at_end)
    if first is None:
        next_header = markers.match(onward.lstrip())
        stop = next_header[0] if next_header else eos
        if not stop:
            raise BadRow("it writes no token that ends a turn, and the tokenizer has no end-of-sequence token")
        return Ending(stop, written=False)

    common = shared_start(at_end, onward)
    shared = _adjacent_markers(markers, at_end, first.start(), len(common))
    if eos in shared:
        return Ending(eos)
    # Some templates open a new assistant turn whether asked to or not, and its markers end nothing.
    always_prompts = template.transcript([USER]) == template.prompt([USER])
    if always_prompts or not shared:
        return Ending(first[0])
    return Ending(shared[-1])


def _adjacent_markers(markers: re.Pattern[str], text: str, start: int, end: int) -> list[str]:
    """The markers that follow one another without a gap from `start` on, as far as they lie whole before `end`."""
    found = []
    match = markers.match(text, start)
    while match and match.end() <= end:
        found.append(match[0])
        match = markers.match(text, match.end())
    return found


def call_ending(template: Template, reply: Ending) -> Ending:
    """The stop token of a tool call, such as gpt-oss's <|call|>. It is the `reply`'s if the template has no other."""
    markers = marker_pattern(template)
    one_call = [USER, calling(CALLS[:1])]
    argument = sentinel(1)
    _, found, at_end = template.sample(one_call, TOOLS).rpartition(argument)
    if not found:
        return reply
    if reply.stop in at_end:
        return Ending(reply.stop)
    if not reply.written:
        # Where the next turn's header ends a reply, the result's header ends a call, as GLM's <|observation|>.
        onward = template.sample([*one_call, RESULT], TOOLS, as_prompt=True).rpartition(argument)[2]
        result_header = markers.match(onward.removeprefix(at_end).lstrip())
        if result_header and markers.fullmatch(reply.stop):
            return Ending(result_header[0], written=False)
        return reply

    written = markers.findall(at_end)
    if not written or not at_end.rstrip().endswith(written[-1]):
        return reply
    # A marker that also stands between two calls closes a call, and not the turn.
    after_first = template.sample([USER, calling(CALLS)], TOOLS).rpartition(argument)[2]
    between, found, _ = after_first.partition(sentinel(2))
    return reply if found and written[-1] in between else Ending(written[-1])

"""Preference pairs: a row is read twice in one layout, with its chosen reply and with its rejected one."""

from collections.abc import Collection
from dataclasses import replace

from sftlib.data.example import BadRow, Example
from sftlib.data.formats import builtin
from sftlib.data.formats.fields import as_object, find, has_field, if_structured, is_blank, lookup
from sftlib.data.formats.registry import CHAT_COLUMNS, PAIRS, Layout, reading
from sftlib.data.formats.turns import ROLES, is_turns
from sftlib.data.formats.unread import Unread
from sftlib.data.readers.rows import Fields

_REPLIES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
)


def reply_columns(columns: Collection[str]) -> tuple[str, str] | None:
    """Give the columns of the chosen and the rejected reply, if there are both."""
    return next((names for names in _REPLIES if {*names} <= {*columns}), None)


def way_to_read(rows: list[Fields], columns: dict[str, str], replies: tuple[str, str]) -> dict[str, str | None]:
    """Give the settings that read the prompt and the chosen reply alone."""
    chosen, rejected = replies
    response = columns[chosen]
    reply = if_structured(next((value for row in rows if not is_blank(value := find(row, chosen))), None))
    if isinstance(reply, dict) and "input_ids" in reply:
        return reading(response=response, format="tokens")
    if is_turns(reply) and ROLES.get(str(reply[0].get("role", reply[0].get("from")))) in ("system", "user"):
        return reading(response=response, format="chat")
    if "instruction" in columns:
        return reading(response=response, format="alpaca")
    usual = ("input.messages", *CHAT_COLUMNS, *PAIRS)
    prompt = next((columns.get(name, name) for name in usual if any(has_field(row, name) for row in rows)), None)
    are_whole_texts = 2 * sum(_start_alike(find(row, chosen), find(row, rejected)) for row in rows) > len(rows)
    return reading(response=response, format="text") if are_whole_texts and not prompt else reading(prompt, response)


def _start_alike(one: object, other: object) -> bool:
    return isinstance(one, str) and isinstance(other, str) and one.split()[:1] == other.split()[:1]


def tokens_layout(column: str) -> Layout:
    """Read a reply as `sftlib data --json` writes it."""
    return Layout("tokens", (column,), lambda fields, _: builtin.tokens(as_object(lookup(fields, column), column)))


def preference_layout(chosen: Layout, rejected: Layout) -> Layout:
    def adapt(fields: Fields, unread: Unread) -> Example:
        better, worse = chosen.adapt(fields, unread), rejected.adapt(fields, unread)
        if chosen.format == "chat":
            better, worse = _after_common_turns(better, worse), _after_common_turns(worse, better)
        if chosen.format == "text" and not _start_alike(better.response, worse.response):
            raise BadRow("the two texts have no common start to be their prompt; name one with --prompt-column")
        return replace(better, rejected=worse)

    return replace(chosen, format="preference", columns=(*chosen.columns, rejected.columns[-1]), adapt=adapt)


def _after_common_turns(chat: Example, other: Example) -> Example:
    """The turns that both conversations start with are the prompt, and carry no loss."""
    messages = list(chat.messages)
    for index, (own, theirs) in enumerate(zip(messages[:-1], other.messages[:-1], strict=False)):
        if own != theirs:
            break
        if own["role"] == "assistant":
            messages[index] = own | {"weight": 0}
    return replace(chat, messages=tuple(messages))

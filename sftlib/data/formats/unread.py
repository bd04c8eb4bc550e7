"""Nothing in a turn, a part or a call is dropped unseen: a field is read, known to be harmless, named, or refused."""

import re
from collections.abc import Collection
from typing import Any

from sftlib.data.example import BadRow
from sftlib.data.formats.fields import as_list, as_object, as_text, is_empty, snake_case
from sftlib.data.readers.rows import Fields

# Ids, times, costs and what a provider keeps for itself. No model is shown them.
HARMLESS = frozenset(
    {"id", "uuid", "index", "message_id", "parent_id", "turn_id", "object", "model", "status", "phase", "caller"}
    | {"time", "timestamp", "created", "created_at", "updated_at", "create_time", "date"}
    | {"usage", "usage_metadata", "response_metadata", "finish_reason", "stop_reason", "stop_sequence", "logprobs"}
    | {"cache_control", "prompt_cache_breakpoint", "signature", "thought_signature", "encrypted_content", "extras"}
    | {"annotations", "citations", "artifact"}
)
# A name switches the loss if it has nothing but these words: `compute_loss` does, and `weight_kg` does not.
_ABOUT = (
    r"(is|do|no|not|has|use|should|compute|calculate|include|on|in|for|to|from|this|turn|message|sample|token|flag)"
)
_LOSS = r"(loss|(un)?train(ed|ing|able)?|(un)?mask(ed)?|weights?|learn(able)?|supervised?)"
_SWITCHES_LOSS = re.compile(rf"(\w+_)?loss(_\w+)?|({_ABOUT}_)*{_LOSS}(_({_ABOUT}|{_LOSS}|eos|detail))*")
_SWITCH = r"(label|skip(ped)?|ignored?|excluded?|target|context_only|(requires_|stop_)?grad(ient)?s?|backprop)"
_SWITCHES_IF_BOOLEAN = re.compile(rf"({_ABOUT}_)*{_SWITCH}(_{_ABOUT})*")
_HOLDS_ARGUMENTS = re.compile(
    r"(\w+_)?(calls?|args?|arguments?|tool_uses?|invocations?|(tool|action)_input)|function"
    r"|((tool|function|api|call)_)?(kwargs|params|parameters)"
)
_MEDIA = ("inline_data", "file_data", "image", "image_url", "video", "audio")


def _may_switch_loss(name: str, value: object) -> bool:
    if is_empty(value):
        return False
    return bool(_SWITCHES_LOSS.fullmatch(name) or (value in (0, 1) and _SWITCHES_IF_BOOLEAN.fullmatch(name)))


class Unread:
    """Keeps account, over one row, of the fields that were not read. `ignored` are the names of --ignore-field."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self.ignored = set(map(snake_case, ignored))
        self.cut: tuple[str, str] | None = None  # the field and value by which a trained reply was cut short
        self.names: dict[str, None] = {}  # in order, and in the words of a note, such as "a turn's language"


class Element:
    """A turn, a part or a call. Each field is taken out as it is read, and `close` accounts for those that are left."""

    def __init__(self, given: object, place: str, noun: str, unread: Unread) -> None:
        self.place = place  # a dotted path into the row
        self.noun = noun  # what a note calls it
        self.unread = unread
        self.fields: Fields = {}  # without nulls, which SDKs and Arrow write for what is absent
        self._spellings: dict[str, str] = {}
        for key, value in as_object(given, place).items():
            name = snake_case(str(key))
            is_ignored = name in unread.ignored and (name, noun) != ("name", "call")
            if value is None or is_ignored:
                continue
            if self.fields.setdefault(name, value) is not value and self.fields[name] != value:
                raise BadRow(f"the fields {self.at(name)} and {place}.{key} could both be {name}; keep one")
            self._spellings[name] = key

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def at(self, name: str) -> str:
        return f"{self.place}.{self._spellings.get(name, name)}"

    def which(self, *names: str) -> str:
        """Give the first of a field's names that is filled, or else there at all, or else the one for errors."""
        present = [name for name in names if name in self.fields]
        if len(present) > 1:
            present = [name for name in present if not is_empty(self.fields[name])] or present
        return (present or names)[0]

    def take(self, name: str) -> Any:
        return self.fields.pop(name, None)

    def words(self, *names: str) -> str:
        key = self.which(*names, "value")  # LLaMA-Factory has every part's payload under `value`
        return as_text(self.take(key), self.at(key))

    def inner(self, name: str, noun: str) -> "Element":
        """Take out a field that is an object itself."""
        return Element(self.take(name), self.at(name), noun, self.unread)

    def each(self, name: str, noun: str) -> "list[Element]":
        """Take out a field that is a list of objects. It may be absent."""
        values = as_list(self.take(name) or [], self.at(name))
        return [Element(value, f"{self.at(name)}.{index}", noun, self.unread) for index, value in enumerate(values)]

    def lift(self, name: str) -> None:
        """Take the fields of a wrapper as this item's own, where it has none of the same name."""
        inner = self.inner(name, self.noun)
        for key, value in inner.fields.items():
            if is_empty(self.fields.get(key)):
                self.fields[key] = value
                self._spellings[key] = inner.at(key).removeprefix(f"{self.place}.")

    def note(self, name: str) -> None:
        self.unread.names[f"a {self.noun}'s {self._spellings.get(name, name).rpartition('.')[2]}"] = None

    def close(self, *, lacks_arguments: bool = False) -> None:
        """Account for the fields that are left. In a call that `lacks_arguments`, any of them may be one."""
        for name, value in self.fields.items():
            inside = value.items() if isinstance(value, dict) and name in ("metadata", "meta", "extras") else ()
            if any(_may_switch_loss(snake_case(str(key)), item) for key, item in ((name, value), *inside)):
                raise self._refusal(name, "may switch the loss", "give the turn train: true or false in its place")
            if name in HARMLESS or is_empty(value):
                continue
            if name in _MEDIA and self.noun == "part":
                raise BadRow(f"the field {self.at(name)} is not text; only text can be trained on")
            is_named_so = _HOLDS_ARGUMENTS.fullmatch(name) and not isinstance(value, int | float)
            is_structured = isinstance(value, dict | list) or str(value).lstrip().startswith(("{", "["))
            if lacks_arguments or is_named_so or (self.noun == "call" and is_structured):
                fix = "write calls under tool_calls, each with its name and arguments"
                raise self._refusal(name, "may hold a call's arguments", fix)
            self.note(name)

    def _refusal(self, name: str, danger: str, fix: str) -> BadRow:
        return BadRow(f"the field {self.at(name)} is not known, and {danger}; {fix}, or pass --ignore-field {name}")

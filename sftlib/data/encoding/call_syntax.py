"""Read tool calls from a model's output, in whatever syntax its chat template writes them.

The syntax is learnt by rendering calls whose every part is a sentinel. What stands between the parts is the grammar:

    <tool_call>\\n{"name": "  NAME  ", "arguments": {"  KEY  ":   VALUE  , "  KEY  ":   VALUE  }}\\n</tool_call>
    `-------opening------'        `------first------'      `set'        `more'                  `----last-----'
"""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sftlib.data.encoding import sentinels
from sftlib.data.encoding.replies import Replies
from sftlib.data.encoding.sentinels import REPLY, USER, sentinel
from sftlib.data.encoding.template import Message, shared_start
from sftlib.data.example import BadRow

Call = dict[str, Any]  # its `name` and `arguments`, which are both None where a call is begun and cannot be read

MALFORMED: Call = {"name": None, "arguments": None}

_NAMES = sentinel("one"), sentinel("two")
_KEYS = sentinel("ka"), sentinel("kb")
_TEXTS = sentinel("va"), sentinel("vb")
_NUMBERS = 7654321, 8765432
_AWKWARD = "Zq'\"\\\nqZ"  # a text that a template either escapes or does not
_NESTED = {"a": [1.5, True, None, {"b": "c"}], "d": False, "e": "two words"}
_NAME = r"[\w.:/ -]{1,200}?"
_KEY = r"""[^\n"'<>=]{1,200}?"""
_CONSTANTS = {"true": True, "false": False, "null": None}


class Unreadable(Exception):
    """The template writes no calls, or none that can be read back."""


class _Form(NamedTuple):
    """What stands around one kind of value. Where a call has no arguments, `next` and `last` follow its name."""

    set: str
    more: str  # before another key
    next: str | None  # before another call's name, if the template takes two
    last: str


class CallSyntax:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        try:
            self._learn()
            for calls in self._trials():
                if not same_calls(self.calls(self.written(calls)), calls):
                    raise Unreadable("its own calls do not read back")
        except BadRow as error:
            raise Unreadable(str(error).partition(";")[0]) from error

    def written(self, calls: Sequence[Call], **fields: str) -> str:
        """A reply that makes these calls, as a saved answer has it."""
        made = [{"id": f"call0000{number}", "type": "function", "function": call} for number, call in enumerate(calls)]
        tools = [sentinels.tool(name) for name in dict.fromkeys(call["name"] for call in calls)]
        return self._replies.answer(self._replies.turn([USER, sentinels.calling(made) | fields], tools).target)

    def calls(self, text: str, tools: Sequence[Message] = ()) -> list[Call]:
        """The calls in a reply. Where the syntax does not tell 5 from "5", the `tools` do."""
        calls: list[Call] = []
        position = 0
        while mark := self._mark.search(text, position):
            opening = self._opening.search(text, position)
            read = opening and self._read_calls(text, opening.end(), tools)
            if not read or opening.start() > mark.start():  # type: ignore[union-attr]
                return [*calls, MALFORMED]
            calls += read[0]
            position = read[1]
        return calls

    def before_calls(self, text: str) -> str:
        return self._mark.split(text, maxsplit=1)[0].strip()

    def _learn(self) -> None:
        self._texts = self._form(_TEXTS)
        self._others = self._form(_NUMBERS)
        bare = [{"name": name, "arguments": {}} for name in _NAMES]
        self._bare = _Form(
            "", "", self._between_calls(bare, _NAMES[0]), self.written(bare[:1]).rpartition(_NAMES[0])[2]
        )

        call = [{"name": _NAMES[0], "arguments": {_KEYS[0]: _AWKWARD}}]
        written = self.written(call)
        self._escapes = _AWKWARD not in written
        self._first = written.partition(_KEYS[0])[0].rpartition(_NAMES[0])[2]
        # The opening is what always comes just before the name, also after text or reasoning.
        starts = [written]
        for field in ("content", "reasoning_content"):
            with contextlib.suppress(BadRow):
                starts.append(self.written(call, **{field: sentinel("words")}))
        starts = [start.partition(_KEYS[0])[0].split(_NAMES[0])[-2][::-1] for start in starts]
        opening = shared_start(*starts)[::-1].strip()
        if not opening:
            raise Unreadable("nothing marks the start of a call")
        self._opening = re.compile(_pattern(opening))
        plain = self._replies.turn([USER, REPLY], ()).target
        markers = sentinels.marker_pattern(self._replies.template).findall(opening)
        self._mark = re.compile(_pattern(next((marker for marker in markers if marker not in plain), opening)))
        nested = self.written([{"name": _NAMES[0], "arguments": _NESTED}])
        self._is_json = json.dumps(_NESTED["a"]).replace(" ", "") in nested.replace(" ", "") and "false" in nested

    def _form(self, values: Sequence[Any]) -> _Form:
        call = {"name": _NAMES[0], "arguments": dict(zip(_KEYS, values, strict=True))}
        parts = re.split("|".join(map(str, (*_KEYS, *values))), self.written([call]))
        if len(parts) != 5:
            raise Unreadable("it does not write each argument once")
        between = self._between_calls([call, call | {"name": _NAMES[1]}], str(values[1]))
        return _Form(set=parts[1], more=parts[2], next=between, last=parts[4])

    def _between_calls(self, two: list[Call], end_of_first: str) -> str | None:
        try:
            written = self.written(two)
        except BadRow:
            return None
        return written.rpartition(_NAMES[1])[0].rpartition(end_of_first)[2]

    def _trials(self) -> Iterator[list[Call]]:
        calls = [{"name": "get_tide", "arguments": _NESTED}, {"name": "ping", "arguments": {}}]
        yield from ([call] for call in calls)
        if self._bare.next is not None:
            yield calls + calls

    def _read_calls(self, text: str, position: int, tools: Sequence[Message]) -> tuple[list[Call], int] | None:
        """The calls from the first one's name on, and where they end."""
        after_name = f"(?P<name>{_NAME})(?:{self._ends(self._bare)}|(?P<more>{_pattern(self._first)}))"
        calls: list[Call] = []
        while True:
            end = re.compile(after_name).match(text, position)
            if not end:
                return None
            call: Call = {"name": end["name"].strip(), "arguments": {}}
            while end["more"] is not None:
                read = self._read_argument(text, end.end(), _text_keys(call["name"], tools))
                if not read:
                    return None
                key, value, end = read
                call["arguments"][key] = value
            calls.append(call)
            position = end.end()
            if end["last"] is not None:
                return calls, position

    def _read_argument(self, text: str, position: int, text_keys: set[str]) -> tuple[str, Any, re.Match[str]] | None:
        """A key, its value, and what follows that."""
        is_ambiguous = self._texts == self._others
        forms = [self._others] if self._escapes or is_ambiguous else [self._texts, self._others]
        # One form's `set` may stand further on, for a later key, so the nearest counts.
        starts = [(re.compile(f"({_KEY}){_pattern(form.set)}").match(text, position), form) for form in forms]
        found = [(start, form) for start, form in starts if start]
        if not found:
            return None
        start, form = min(found, key=lambda pair: len(pair[0][1]))
        key = start[1].strip()
        another = f"(?P<more>{_pattern(form.more)})(?={_KEY}(?:{'|'.join(_pattern(form.set) for form in forms)}))"
        ends = re.compile(f"{another}|{self._ends(form)}")
        is_text = not self._escapes and not is_ambiguous and form is self._texts
        end = ends.search(text, start.end())
        while end:  # a nested value may hold what looks like its own end
            raw = text[start.end() : end.start()]
            if is_text or (is_ambiguous and key in text_keys):
                return key, raw, end
            with contextlib.suppress(ValueError):
                return key, self._value(raw), end
            if is_ambiguous:
                return key, raw, end
            end = ends.search(text, end.start() + 1)
        return None

    def _ends(self, form: _Form) -> str:
        following = "(?!)" if form.next is None else _pattern(form.next)
        return rf"(?P<next>{following})(?=\w)|(?P<last>{_pattern(form.last) or '$'})"

    def _value(self, raw: str) -> Any:
        """JSON or, under a template that writes something else, Python's literals with bare keys and its own quotes."""
        try:
            with contextlib.suppress(ValueError):
                return json.loads(raw, parse_constant=_refuse)
            if self._is_json and not self._texts.set.endswith("'"):
                raise ValueError(raw)
            quote = self._texts.set.removeprefix(self._others.set)
            if len(quote) > 1:
                raw = re.sub("(?s){0}(.*?){0}".format(re.escape(quote)), lambda text: repr(text[1]), raw)
            with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
                return _literal(ast.parse(raw.strip(), mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(raw) from error


def same_calls(made: Sequence[Call], expected: Sequence[Call], key: str | None = None) -> bool:
    """Equal as JSON, in any order; with a `key`, in that alone. 1.0 is 1, and neither is true or "1"."""

    def texts(calls: Sequence[Call]) -> list[str]:
        values = [call[key] if key else [call["name"], call["arguments"]] for call in calls]
        return sorted(json.dumps(_whole(value), sort_keys=True) for value in values)

    return texts(made) == texts(expected)


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _pattern(literal: str) -> str:
    """Spacing may differ between its words, and so may a call's name, id or number in it.

    Space at either end is taken only as the template writes it, since any more belongs to a value.
    """
    core = literal.strip()
    before, _, after = literal.partition(core) if core else (literal, "", "")
    pieces = []
    for piece in re.findall(rf"{'|'.join(_NAMES)}|call0000\d|\d+|[^\W\d]+?(?=Zq|call0000|[\W\d]|$)|\S", core):
        if piece in _NAMES or piece.startswith("call0000"):
            pieces.append(_NAME)
        else:
            pieces.append(r"\d+" if piece.isdecimal() else re.escape(piece))
    edges = [f"(?:{re.escape(space)})?" * bool(space) for space in (before, after)]
    return edges[0] + r"\s*".join(pieces) + edges[1]


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in _CONSTANTS:
        return _CONSTANTS[node.id]
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Dict) and all(node.keys):
        keys = [key.id if isinstance(key, ast.Name) else str(_literal(key)) for key in node.keys if key]
        return dict(zip(keys, map(_literal, node.values), strict=True))
    if isinstance(node, ast.Constant | ast.UnaryOp):
        value = ast.literal_eval(node)
        if isinstance(value, str | int | float | None):
            return value
    raise ValueError(ast.dump(node))


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def _text_keys(name: str, tools: Sequence[Message]) -> set[str]:
    """The arguments that the tool's schema calls strings."""
    for tool in tools:
        function = tool.get("function", tool)
        if function.get("name") == name:
            with contextlib.suppress(AttributeError, KeyError, TypeError):  # a schema can be anything
                properties = function["parameters"]["properties"]
                return {key for key, schema in properties.items() if schema.get("type") in ("string", "str")}
    return set()

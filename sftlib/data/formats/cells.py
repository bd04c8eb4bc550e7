"""Lists and objects that a table holds as text, in JSON or as pandas and `Dataset.to_csv` write them.

[{'role': 'user', 'content': 'Hi'}]        {'text': array(['Fen End'], dtype=object)}        ['a' 'b']
"""

import ast
import json
import re
from typing import Any

from sftlib.data.formats.dialects.turns import CONTENT, ROLES
from sftlib.data.formats.fields import Fields, if_structured
from sftlib.data.readers.json_rows import parse_json
from sftlib.data.readers.table import plain_name

_NEVER_TEXT = re.compile(
    r"messages|conversations?|contents|(chat_)?history|tools|functions|tool_calls|answers|instances|choices|options"
    r"|endings|contexts|passages|paragraphs|documents|chat_template_kwargs"
)
_OPENS_TURNS = re.compile(r"""\[\s*\{\s*["'](role|from|content|value)["']""")
# Strings are matched too, so that nothing inside one is changed. NumPy parts an array's items by spaces alone.
_PIECE = re.compile(
    r"""(?P<dropped>\barray(?=\()|,\s*dtype=[^)]*)"""
    r"""|(?P<end>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\])}\d])(?P<gap>\s+(?=['"{\[\d]|array))?"""
)


def with_parsed_cells(fields: Fields) -> Fields:
    """Return the row with each list or object that it holds as text parsed, unless that may be the text to train on."""
    for name, value in fields.items():
        if isinstance(value, str) and value.startswith(("[", "{")):
            fields = fields | {name: _parsed(name, value)}
    return fields


def _parsed(name: str, text: str) -> Any:
    is_never_text = _NEVER_TEXT.fullmatch(plain_name(name))
    if not is_never_text and not _OPENS_TURNS.match(text):
        return text
    value = if_structured(text)
    is_json = value is not text
    if not is_json:
        value = _from_python(text)
    if is_never_text:
        return text if is_json else value  # a format parses JSON itself
    roles = [_role(turn) for turn in value] if isinstance(value, list) else [None]
    is_whole_chat = "user" in roles and roles[-1] == "assistant"  # which a model may be asked to write
    return text if None in roles or (is_json and is_whole_chat) else value


def _role(turn: Any) -> str | None:
    if not isinstance(turn, dict) or turn.keys().isdisjoint((*CONTENT, "tool_calls")):
        return None
    return ROLES.get(str(turn.get("role", turn.get("from"))))


def _from_python(text: str) -> Any:
    """Return the value that Python prints as `text`, or the text itself if there is none."""
    literal = _PIECE.sub(lambda piece: (piece["end"] or "") + ("," if piece["gap"] else ""), text)
    try:
        return parse_json(json.dumps(ast.literal_eval(literal)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text

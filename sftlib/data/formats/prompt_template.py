"""`--prompt-template`: text with {field} in it. Names may be dotted, and {{ and }} are literal braces.

{choices}      a list, one item to a line; an object, as "(key) value" for each field; and likewise
               choices that have labels of their own
{choices:A}    "(A) a brick (B) a cork"; a, 0 and 1 count likewise
{notes:?}      nothing, and not the spaces after it either, in a row that lacks the field
"""

import functools
import string
from typing import Any

from sftlib.data.example import BadRow
from sftlib.data.formats.fields import Fields, as_text, has_field, if_structured, is_blank, lookup
from sftlib.errors import InputError

FIRST_LABELS = ("A", "a", "0", "1")


class Template:
    def __init__(self, text: str) -> None:
        fix = "write fields as {name}, and a literal brace twice"
        try:
            # Each piece is (literal text, name, format spec, conversion). The name is None where no field follows.
            self._pieces = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"--prompt-template {text!r} has an unmatched brace ({error}); {fix}") from None
        for _, name, spec, conversion in self._pieces:
            if name == "" or conversion or (spec or "").removesuffix("?") not in ("", *FIRST_LABELS):
                raise InputError(f"--prompt-template {text!r} has braces that hold more or less than a name; {fix}")
        names = {(name, "?" in (spec or "")): None for _, name, spec, _ in self._pieces if name}
        self.names = [name for name, is_optional in names if not is_optional]  # those that every row must have
        self.optional = [name for name, is_optional in names if is_optional]
        if not names:
            raise InputError(f"--prompt-template {text!r} names no field, so all prompts would be the same; {fix}")

    def __call__(self, fields: Fields) -> str:
        parts, values = [], []
        is_absent = False
        for literal, name, spec, _ in self._pieces:
            parts.append(literal.lstrip(" ") if is_absent else literal)
            if not name:
                continue
            is_absent = "?" in (spec or "") and (not has_field(fields, name) or is_blank(lookup(fields, name)))
            if not is_absent:
                values.append(_written(lookup(fields, name), name, (spec or "").removesuffix("?")))
                parts.append(values[-1])
        if all(map(is_blank, values)):
            raise BadRow(f"every field of --prompt-template ({', '.join(self.names)}) is empty; give one text")
        return "".join(parts)


def _written(value: Any, name: str, first_label: str | None) -> str:
    if first_label:
        value = if_structured(value)
    value = labelled(value) or value
    if isinstance(value, list):
        value = [item.get("text", item) if isinstance(item, dict) else item for item in value]
        if not first_label:
            return "\n".join(as_text(item, f"{name}.{index}") for index, item in enumerate(value))
        value = {_label(first_label, index): item for index, item in enumerate(value)}
    if isinstance(value, dict):
        return " ".join(f"({label}) {as_text(item, f'{name}.{label}')}" for label, item in value.items())
    return as_text(value, name)


def labelled(choices: Any) -> dict[str, Any] | None:
    """By label, from {"label": [...], "text": [...]} or from a list of objects that each have the two."""
    for label, text in (("label", "text"), ("key", "value")):
        if isinstance(choices, dict) and all(isinstance(choices.get(key), list) for key in (label, text)):
            return dict(zip(map(str, choices[label]), choices[text], strict=False))
        if isinstance(choices, list) and all(
            isinstance(item, dict) and {label, text} <= item.keys() for item in choices
        ):
            return {str(item[label]): item[text] for item in choices}
    return None


@functools.cache
def labels_from(first: str) -> tuple[str, ...]:
    """Return more labels than any question has choices, such as A, B, C and so on."""
    return tuple(_label(first, index) for index in range(10_000))


def _label(first: str, index: int) -> str:
    if first.isdecimal():
        return str(int(first) + index)
    return chr(ord(first) + index % 26) * (1 + index // 26)

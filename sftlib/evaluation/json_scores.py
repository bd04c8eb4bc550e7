"""A reply as JSON. The order of keys, white space and the spelling of a number do not count."""

import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

Fields = Counter[tuple[str, str, Any]]  # each value that holds no others: its path, its type, and itself


class Parsed(NamedTuple):
    fields: Fields  # with `[]` in the path of a list's items, in whatever order
    exact: Fields  # with their positions


def parsed(text: str | None) -> Parsed | None:
    """None unless the whole text is a JSON object or list."""
    if not text or not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=_refuse)
        leaves = list(_leaves(value, "", ()))
    except (ValueError, ArithmeticError, RecursionError):
        return None
    fields = Counter((path, type(leaf).__name__, leaf) for path, _, leaf in leaves if path)
    return Parsed(fields, Counter((repr(keys), type(leaf).__name__, leaf) for _, keys, leaf in leaves))


def json_scores(output: Parsed | None, reference: Parsed) -> dict[str, float]:
    if output is None:
        return {"json_valid": 0.0, "json_match": 0.0, "json_field_f1": 0.0}
    is_equal, total = output.exact == reference.exact, output.fields.total() + reference.fields.total()
    f1 = 2 * (output.fields & reference.fields).total() / total if total else is_equal
    return {"json_valid": 100.0, "json_match": 100.0 * is_equal, "json_field_f1": 100.0 * f1}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _leaves(value: Any, path: str, keys: tuple[str | int, ...]) -> Iterator[tuple[str, tuple[str | int, ...], Any]]:
    """{"a": [{"b": 1}]} has one: ("a[].b", ("a", 0, "b"), 1). An empty object or list is one too."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key, (*keys, key))
    elif isinstance(value, list) and value:
        for position, item in enumerate(value):
            yield from _leaves(item, f"{path}[]", (*keys, position))
    elif isinstance(value, dict | list):
        yield path, keys, frozenset() if isinstance(value, dict) else ()
    else:
        yield path, keys, value

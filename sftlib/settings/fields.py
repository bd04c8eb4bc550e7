"""How a setting is declared and checked. Flags, the fiddle config and the public classes all read these fields.

    lora_r: int | None = option(None, "train LoRA adapters of this rank", at_least=1)

That one line makes the flag `--lora-r N`, the config's `lora.lora_r` and the keyword `lora_r`, and checks their values.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import operator
import os
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from sftlib.errors import InputError, did_you_mean
from sftlib.settings.sources import is_plain_dict, is_rows

P = ParamSpec("P")
S = TypeVar("S", bound="Settings")
T = TypeVar("T")

MAX_DEPTH = 40  # of a value's lists and mappings
LARGEST = 10**12  # of a whole number that has no bound of its own

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a JSON object"}
_READERS: dict[type, Callable[[str], Any]] = {
    int: int,
    float: float,
    bool: lambda text: {"true": True, "false": False}[text.lower()],
    dict: json.loads,
}


def option(default: Any, help: str, *, metavar: str | None = None, flag: bool = True, **bounds: float) -> Any:
    """Declare a setting, with any of the `_BOUNDS`. With `flag=False` only `--set`, a file and Python reach it."""
    metadata = {"help": help, "metavar": metavar, "flag": flag, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings that checks each value's type and bounds as it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name = as_flag(field.name) if field.metadata["flag"] else field.name
            given = getattr(self, field.name)
            try:
                value = _convert(given, field.type)
            except TypeError:
                raise InputError(f"{name} must be {_describe(field.type)}, not {given!r:.200}") from None
            for item in value if isinstance(value, tuple) else [value]:
                if isinstance(item, int | float):
                    _check_bounds(name, item, field.metadata["bounds"])
            if isinstance(value, dict):
                _check_depth(name, value)
            object.__setattr__(self, field.name, value)  # the class is frozen


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def hints(settings: type) -> dict[str, Any]:
    """Give each field's type, by name."""
    return {field.name: field.type for field in dataclasses.fields(settings)}


def alternatives(hint: Any) -> tuple[Any, ...]:
    """Give the members of a union, or the one type."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return typing.get_args(hint)
    return (hint,)


def from_text(value: Any, hint: Any) -> Any:
    """Read text as the first type of `hint` that it spells, as "1e-4" does a float. All else stays as it is."""
    for kind in alternatives(hint):
        read = _READERS.get(typing.get_origin(kind) or kind)
        if read and isinstance(value, str):
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                return read(value)
    return value


def _convert(value: Any, hint: Any) -> Any:
    """Give `value` as the type `hint`, or raise a TypeError. Only lossless changes are made, as a path to its text."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else from_text(value, hint)
    for kind in alternatives(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if kind is Any:
            return value
        if origin is Literal:
            if isinstance(value, str) and value in arguments:
                return value
        elif origin is tuple:
            items = _as_items(value)
            if ... in arguments or len(items) == len(arguments):  # `tuple[X, ...]` has any length
                return tuple(_convert(item, arguments[0]) for item in items)
        elif isinstance(value, bool) and kind is not bool:
            continue  # to Python True is an int, but it is no count or rate
        elif kind is float and isinstance(value, int | float):
            if abs(value) <= sys.float_info.max:
                return float(value)
        elif isinstance(value, origin or kind):
            return value
    raise TypeError


def _as_items(value: Any) -> list[Any]:
    """A setting that takes several items may be given none, one or a list."""
    if value is None:
        return []
    if isinstance(value, list | tuple) and not is_rows(value):
        return list(value)
    return [value]


def _describe(hint: Any) -> str:
    """Put a type into a message's words: `int | Literal["all"] | None` is "a whole number or all"."""
    words: list[str] = []
    for kind in alternatives(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is Literal:
            words += arguments
        elif origin is tuple:
            words.append("a list" if ... in arguments else f"a list of {len(arguments)} numbers")
        elif kind is not type(None):
            words.append(_KINDS.get(origin or kind, "a function"))
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def _check_bounds(name: str, value: float, bounds: dict[str, float]) -> None:
    if isinstance(value, int):
        bounds = {"below": LARGEST} | bounds
    for relation, limit in bounds.items():
        if not _BOUNDS[relation](value, limit):
            raise InputError(f"{name} must be {relation.replace('_', ' ')} {limit:,}, not {value}")


def _check_depth(name: str, value: Any, depth: int = 1) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{name} nests too deeply, past the limit of {MAX_DEPTH} levels; flatten it")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(name, item, depth + 1)


def as_keywords(*groups: Settings) -> dict[str, Any]:
    """Give the groups' values by name. Unlike `dataclasses.asdict`, it copies no data set."""
    return {name: getattr(group, name) for group in groups for name in hints(type(group))}


def part_of(settings: Settings, group: type[S]) -> S:
    """Take one group's settings from a class that inherits from several groups."""
    return group(**{name: getattr(settings, name) for name in hints(group)})


def as_plain(value: Any) -> Any:
    """Give `value` in JSON's types, for a record. Anything else, such as a data set or a function, is only named."""
    if is_plain_dict(value):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return f"<{len(value)} rows>" if is_rows(value) else [as_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>"


def takes(settings: Callable[P, S]) -> Callable[[Callable[[T, S], None]], Callable[Concatenate[T, P], None]]:
    """Give `__init__(self, settings)` the signature of the settings class, so that callers pass plain keywords."""
    return lambda init: _with_keywords(init, settings, leading=1)


def builds(settings: Callable[P, S]) -> Callable[[Callable[[S], T]], Callable[P, T]]:
    """Like `takes`, for a function whose one argument is the settings."""
    return lambda function: _with_keywords(function, settings, leading=0)


def _with_keywords(function: Callable[..., Any], settings: Callable[..., Any], leading: int) -> Any:
    """Make `function` build its settings from keywords. The first `leading` arguments, as `self`, pass through."""
    own = inspect.signature(function)
    fields = inspect.signature(settings).parameters

    @functools.wraps(function)
    def with_keywords(*args: Any, **kwargs: Any) -> Any:
        unknown = [name for name in kwargs if name not in fields]
        if unknown:
            owner = function.__qualname__.removesuffix(".__init__")
            raise InputError(f"{owner} has no setting {unknown[0]}; {did_you_mean(unknown[0], fields)}")
        return function(*args[:leading], settings(*args[leading:], **kwargs))

    # `inspect.signature` reads this, and so `help` and fiddle see the settings' keywords and defaults.
    passed_through = list(own.parameters.values())[:leading]
    vars(with_keywords)["__signature__"] = own.replace(parameters=[*passed_through, *fields.values()])
    return with_keywords

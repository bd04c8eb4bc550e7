"""How a setting is declared and checked. Flags, the fiddle config and the public classes all read these fields.

    lora_r: int | None = option(None, "train LoRA adapters of this rank", at_least=1)

That one line makes the flag `--lora-r N`, the config's `lora.lora_r` and the keyword `lora_r`, and checks their values.
"""

import dataclasses
import functools
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from sftlib.errors import InputError, did_you_mean
from sftlib.settings import keywords
from sftlib.settings.sources import is_mapping

P = ParamSpec("P")
S = TypeVar("S", bound="Settings")
T = TypeVar("T")

MAX_DEPTH = 40  # of a value's lists and mappings
LARGEST = 10**12  # of a whole number that has no bound of its own

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a JSON object"}


def option(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    flag: bool = True,
    aliases: tuple[str, ...] = (),
) -> Any:
    """A dataclass field with its help and bounds.

    `at_least` allows its own value; `above` and `below` do not. `metavar` stands for the value in the help, and
    `aliases` are further flags for the same field. With `flag=False` only `--set`, a config file and Python reach it.
    """
    bounds = {"at_least": at_least, "above": above, "below": below}
    spelling = {"help": help, "metavar": metavar, "flag": flag, "aliases": aliases}
    return dataclasses.field(default=default, metadata=bounds | spelling)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_name(field: dataclasses.Field) -> str:
    """What a message calls the setting: its flag, or its bare name if it has none."""
    if field.metadata["flag"]:
        return as_flag(field.name)
    return field.name


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return typing.get_args(hint)
    return (hint,)


def describe(hint: Any) -> str:
    """A type in the words of an error message.

    int | Literal["all"] | None  ->  "a whole number or all"
    """
    words: list[str] = []
    for kind in alternatives(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin is Literal:
            words += arguments
        elif origin is tuple and ... in arguments:
            words.append("a list")
        elif origin is tuple:
            words.append(f"a list of {len(arguments)} numbers")
        elif kind is not type(None):
            words.append(_KINDS.get(origin or kind, "a function"))
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} or {words[-1]}"


def _convert(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a TypeError. Only lossless changes are made, such as a path to its text."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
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
    """The items of a setting that takes several, which may be given none, one or a list."""
    if value is None:
        return []
    if isinstance(value, list | tuple) and not _is_rows(value):
        return list(value)
    return [value]


def _is_rows(items: list[Any] | tuple[Any, ...]) -> bool:
    """A list of dicts is one source of rows, not a list of sources, unless they describe sources."""
    return len(items) > 0 and isinstance(items[0], dict) and not is_mapping(items[0])


def hints(settings: type) -> dict[str, Any]:
    """Each field's type, by name."""
    return {field.name: field.type for field in dataclasses.fields(settings)}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings that checks each value's type and bounds as it is made."""

    def __init_subclass__(cls) -> None:
        for name, hint in inspect.get_annotations(cls).items():
            keywords.TYPES.setdefault(name, hint)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name = flag_name(field)
            value = getattr(self, field.name)
            if isinstance(value, dict) and _is_too_deep(value):
                raise InputError(f"{name} nests too deeply, past the limit of {MAX_DEPTH} levels; flatten it")
            try:
                value = _convert(value, field.type)
            except TypeError:
                raise InputError(f"{name} must be {describe(field.type)}, not {value!r:.200}") from None
            object.__setattr__(self, field.name, value)  # the class is frozen
            items = value if isinstance(value, tuple) else (value,)
            for item in items:
                if isinstance(item, int | float):
                    _check_bounds(name, item, field)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        level = [item for container in containers for item in container]
    return bool(level)


def _check_bounds(name: str, value: float, field: dataclasses.Field) -> None:
    at_least, above, below = (field.metadata[rule] for rule in ("at_least", "above", "below"))
    if at_least is not None and value < at_least:
        raise InputError(f"{name} must be at least {at_least}, not {value}")
    if above is not None and value <= above:
        raise InputError(f"{name} must be above {above}, not {value}")
    if below is None and isinstance(value, int):
        below = LARGEST
    if below is not None and value >= below:
        raise InputError(f"{name} must be below {below:,}, not {value}")


def as_keywords(*groups: Settings) -> dict[str, Any]:
    """The groups' values by name. Unlike `dataclasses.asdict`, it copies no data set."""
    return {field.name: getattr(group, field.name) for group in groups for field in dataclasses.fields(group)}


def part_of(settings: Settings, group: type[S]) -> S:
    """One group's settings, taken from a class that inherits from several groups."""
    return group(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(group)})


def as_plain(value: Any) -> Any:
    """`value` in JSON's types, for a record. Anything else, such as a data set or a function, is only named."""
    if isinstance(value, dict):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if _is_rows(value):
            return f"<{len(value)} rows>"
        return [as_plain(item) for item in value]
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
    @keywords.in_python()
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

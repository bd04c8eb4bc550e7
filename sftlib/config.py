"""A run as one fiddle config: its default, its edits by name, and its record. Nothing here imports torch."""

import copy
import dataclasses
import pkgutil
import re
from typing import Any

import fiddle as fdl
from fiddle.experimental import serialization

from sftlib.errors import InputError, did_you_mean
from sftlib.settings.fields import as_plain, hints
from sftlib.settings.run import GROUPS, Run

EXTRAS = ("loggers", "callbacks")
_SECRET = re.compile(r"(^|_)(key|token|secret|password|credentials?|auth)s?$", re.IGNORECASE)


def default_config() -> fdl.Config[Run]:
    """The run that `sftlib train` makes with no flags. A recipe changes a few of its fields."""
    groups = {name: fdl.Config(settings) for name, settings in GROUPS.items()}
    return fdl.Config(Run, **groups, loggers=[], callbacks=[])


def set_field(config: fdl.Config[Run], path: str, value: Any) -> None:
    """`path` is `group.field`, or a field's name alone."""
    if path in EXTRAS:
        setattr(config, path, [_configured(path, item) for item in (value if isinstance(value, list) else [value])])
    else:
        group, name = find_field(path)
        setattr(getattr(config, group), name, value)


def find_field(path: str) -> tuple[str, str]:
    places = {f"{group}.{name}": (group, name) for group, settings in GROUPS.items() for name in hints(settings)}
    bare = {name: (group, name) for group, name in places.values()}
    name = path.replace("-", "_")
    if found := places.get(name) or bare.get(name):
        return found
    if found := bare.get(name.rpartition(".")[2]):
        raise InputError(f"the config has no field {path}; did you mean {'.'.join(found)}?")
    hint = did_you_mean(name, places if "." in name else bare, "--dry-run lists them all")
    raise InputError(f"the config has no field {path}; {hint}")


def build(config: fdl.Config[Run], *, with_extras: bool = True) -> Run:
    """Check every setting and make the run. Group by group, since fiddle would wrap a message in its own."""
    groups = {name: settings(**fdl.ordered_arguments(getattr(config, name))) for name, settings in GROUPS.items()}
    extras = {name: _build_extras(config, name) for name in EXTRAS} if with_extras else {}
    parts: dict[str, Any] = {**groups, **extras}
    return Run(**parts)


def recorded(config: fdl.Config[Run]) -> fdl.Config[Run]:
    """A copy with every default spelt out, only plain values, and no secrets."""
    run, record = build(config, with_extras=False), copy.copy(config)
    for name, settings in GROUPS.items():
        values = {f.name: as_plain(getattr(getattr(run, name), f.name)) for f in dataclasses.fields(settings)}
        setattr(record, name, fdl.Config(settings, **values))
    for name in EXTRAS:
        setattr(record, name, [_describe(item) for item in getattr(config, name)])
    return record


def as_json(config: fdl.Config[Run]) -> str:
    return serialization.dump_json(recorded(config), indent=1)


def as_dict(config: fdl.Config[Run]) -> dict[str, Any]:
    parts = fdl.ordered_arguments(recorded(config))
    return {str(name): part if name in EXTRAS else fdl.ordered_arguments(part) for name, part in parts.items()}


def _configured(path: str, item: Any) -> fdl.Config[Any]:
    if not isinstance(item, dict) or "class" not in item:
        raise InputError(f"each of {path} needs a class and its arguments, as in {{class: package.Name, argument: 1}}")
    arguments = dict(item)
    try:
        return fdl.Config(pkgutil.resolve_name(arguments.pop("class")), **arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cannot use {item['class']}: {error}") from error


def _build_extras(config: fdl.Config[Run], name: str) -> list[Any]:
    try:
        return [fdl.build(item) if isinstance(item, fdl.Buildable) else item for item in getattr(config, name)]
    except (TypeError, ValueError, ImportError) as error:
        raise InputError(f"{name}: {str(error).partition(chr(10))[0]}") from error


def _describe(item: Any) -> Any:
    if not isinstance(item, fdl.Buildable):
        return as_plain(item)
    made = fdl.get_callable(item)
    return {"class": f"{made.__module__}.{made.__qualname__}"} | _without_secrets(fdl.ordered_arguments(item))


def _without_secrets(arguments: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(name): "<hidden>"
        if _SECRET.search(str(name))
        else _without_secrets(value)
        if isinstance(value, dict)
        else as_plain(value)
        for name, value in arguments.items()
    }

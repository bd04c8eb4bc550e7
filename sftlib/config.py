"""A run as one fiddle config: its default, its edits by name, and its record. Nothing here imports torch.

config = default_config()
config.optimizer.lr = 2e-4       # as a recipe edits it
set_field(config, "lr", 2e-4)    # the same, as the command line does
run = build(config)              # the checked settings
"""

import copy
import inspect
import pkgutil
import re
from typing import Any

import fiddle as fdl
from fiddle.experimental import serialization

from sftlib.errors import InputError, did_you_mean
from sftlib.paths import HIDDEN, without_credentials
from sftlib.settings.fields import alternatives, as_keywords, as_plain, hints
from sftlib.settings.run import GROUPS, Run

EXTRAS = {"loggers": "Logger", "callbacks": "Callback"}  # the fields of a run that hold Lightning's objects
# Names such as `api_key`, `hf_token` and `password`.
_SECRET = re.compile(r"(^|_)(key|token|secret|password|credentials?|auth)s?$", re.IGNORECASE)


def default_config() -> fdl.Config[Run]:
    """The run that `sftlib train` makes with no flags. A recipe changes a few of its fields."""
    groups = {name: fdl.Config(settings) for name, settings in GROUPS.items()}
    return fdl.Config(Run, **groups, loggers=[], callbacks=[])


def set_field(config: fdl.Config[Run], path: str, value: Any) -> None:
    """Edit `config` in place. `path` is `group.field`, a field's name alone, or one of `EXTRAS`."""
    if path in EXTRAS:
        items = value if isinstance(value, list) else [value]
        setattr(config, path, [_configured(path, item) for item in items])
    else:
        group, name = find_field(path)
        setattr(getattr(config, group), name, value)


def find_field(path: str) -> tuple[str, str]:
    """The group and the field that `path` names: "max-steps" and "steps.max_steps" give ("steps", "max_steps")."""
    by_path = {}
    by_name = {}
    for group, settings in GROUPS.items():
        for name in hints(settings):
            by_path[f"{group}.{name}"] = (group, name)
            by_name[name] = (group, name)
    wanted = path.replace("-", "_")
    known = by_path if "." in wanted else by_name
    if wanted in known:
        return known[wanted]
    field = wanted.rpartition(".")[2]
    if field in by_name:  # a real field, under the wrong group
        raise InputError(f"the config has no field {path}; did you mean {'.'.join(by_name[field])}?")
    hint = did_you_mean(wanted, known, "--dry-run lists them all")
    raise InputError(f"the config has no field {path}; {hint}")


def build(config: fdl.Config[Run], *, with_extras: bool = True) -> Run:
    """Check every setting and make the run. Group by group, since fiddle would wrap a message in its own."""
    parts = {name: settings(**fdl.ordered_arguments(getattr(config, name))) for name, settings in GROUPS.items()}
    if with_extras:
        parts |= {name: _build_extras(config, name) for name in EXTRAS}
    return Run(**parts)


def recorded(config: fdl.Config[Run]) -> fdl.Config[Run]:
    """A copy with every default spelt out, only plain values, and no secrets."""
    run = build(config, with_extras=False)
    record = copy.copy(config)
    for name, settings in GROUPS.items():
        values = as_keywords(getattr(run, name))
        setattr(record, name, fdl.Config(settings, **as_plain(values)))
    if run.output.ckpt_mirror:
        record.output.ckpt_mirror = without_credentials(run.output.ckpt_mirror)
    for name in EXTRAS:
        setattr(record, name, [_describe(item) for item in getattr(config, name)])
    return record


def as_json(config: fdl.Config[Run]) -> str:
    """The record in fiddle's own format, which a checkpoint keeps as context/io.json."""
    return serialization.dump_json(recorded(config), indent=1)


def as_dict(config: fdl.Config[Run]) -> dict[str, Any]:
    """The record as `{group: {field: value}}`, with a list for each of `EXTRAS`. `--dry-run` prints it."""
    plain = {}
    for name, part in fdl.ordered_arguments(recorded(config)).items():
        if name in EXTRAS:
            plain[str(name)] = part
        else:
            plain[str(name)] = fdl.ordered_arguments(part)
    return plain


def as_flat_dict(config: fdl.Config[Run]) -> dict[str, Any]:
    """The same by field name alone, as a run's record and W&B have it."""
    flat: dict[str, Any] = {}
    for name, part in as_dict(config).items():
        flat |= {name: part} if name in EXTRAS else part
    return flat


def _configured(path: str, item: Any) -> fdl.Config[Any]:
    """A logger or a callback, not yet built, from `{class: package.Name, argument: value}`."""
    if not isinstance(item, dict) or "class" not in item:
        raise InputError(f"each of {path} needs a class and its arguments, as in {{class: package.Name, argument: 1}}")
    arguments = dict(item)
    name = arguments.pop("class")
    if "." not in str(name) and ":" not in str(name):
        raise InputError(f"{path}: give {name} with its package, as in lightning.pytorch.callbacks.EarlyStopping")
    try:
        made = pkgutil.resolve_name(name)
        # By name, as importing Lightning takes seconds.
        bases = [base.__name__ for base in getattr(made, "__mro__", ()) if base.__module__.startswith("lightning.")]
        if EXTRAS[path] not in bases:
            raise TypeError(f"it is no subclass of Lightning's {EXTRAS[path]}, and a config calls nothing else")
        return fdl.Config(made, **_with_numbers(made, arguments))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cannot use {name}: {error}") from error


def _with_numbers(made: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """YAML takes `1e-3` for text. Here it is a number wherever the class asks for a float and not for text."""
    converted = dict(arguments)
    for name, parameter in inspect.signature(made).parameters.items():
        kinds = alternatives(parameter.annotation)
        if isinstance(arguments.get(name), str) and float in kinds and str not in kinds:
            converted[name] = float(arguments[name])
    return converted


def _build_extras(config: fdl.Config[Run], name: str) -> list[Any]:
    """The loggers or the callbacks. A recipe may give each as a config or as a finished object."""
    built = []
    try:
        for item in getattr(config, name):
            if isinstance(item, fdl.Buildable):
                item = fdl.build(item)
            built.append(item)
    except (TypeError, ValueError, ImportError) as error:
        cause = str(error).partition("\n")[0]  # fiddle adds lines about where in the config it was
        raise InputError(f"{name}: {cause}") from error
    return built


def _describe(item: Any) -> Any:
    """A logger or a callback for the record: a config as `_configured` takes it, and a finished object by its type."""
    if not isinstance(item, fdl.Buildable):
        return as_plain(item)
    made = fdl.get_callable(item)
    return {"class": f"{made.__module__}.{made.__qualname__}"} | _without_secrets(fdl.ordered_arguments(item))


def _without_secrets(arguments: dict[Any, Any]) -> dict[str, Any]:
    redacted: dict[str, Any] = {}
    for key, value in arguments.items():
        name = str(key)
        if _SECRET.search(name):
            redacted[name] = HIDDEN
        elif isinstance(value, str):  # such as a tracking server's URL
            redacted[name] = without_credentials(value)
        elif isinstance(value, dict):
            redacted[name] = _without_secrets(value)
        else:
            redacted[name] = as_plain(value)
    return redacted

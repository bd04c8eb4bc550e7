"""A run as one fiddle config: its default, its edits by name, and its record. Nothing here imports torch.

config = default_config()
config.optimizer.lr = 2e-4       # as a recipe edits it
set_field(config, "lr", "2e-4")  # the same, as the command line does
run = build(config)              # the checked settings
"""

import inspect
import pkgutil
import re
from typing import Any

import fiddle as fdl
from fiddle.experimental import serialization

from sftlib.errors import InputError
from sftlib.paths import HIDDEN, without_credentials
from sftlib.settings.fields import alternatives, as_keywords, as_plain, from_text
from sftlib.settings.run import EXTRAS, GROUP_OF, GROUPS, TYPE_OF, Run, setting_at

# Names such as `api_key`, `hf_token` and `password`.
_SECRET = re.compile(r"(^|_)(key|token|secret|password|credentials?|auth)s?$", re.IGNORECASE)
_EXAMPLES = {
    "loggers": "{class: lightning.pytorch.loggers.CSVLogger, save_dir: logs}",
    "callbacks": "{class: lightning.pytorch.callbacks.EarlyStopping, monitor: val_loss}",
}


def default_config() -> fdl.Config[Run]:
    """Give the run that `sftlib train` makes with no flags. A recipe changes a few of its fields."""
    groups = {name: fdl.Config(settings) for name, settings in GROUPS.items()}
    return fdl.Config(Run, **groups, loggers=[], callbacks=[])


def set_field(config: fdl.Config[Run], path: str, value: Any) -> None:
    """Edit `config` in place. `path` is `group.field`, a field's name alone, or one of `EXTRAS`."""
    name = setting_at(path)
    if name in EXTRAS:
        items = value if isinstance(value, list | tuple) else [value]
        setattr(config, name, [_extra(name, item) for item in items])
    else:
        setattr(getattr(config, GROUP_OF[name]), name, from_text(value, TYPE_OF[name]))


def build(config: fdl.Config[Run], *, with_extras: bool = True) -> Run:
    """Check every setting and make the run. It goes group by group, since fiddle would wrap a message in its own."""
    parts = {name: settings(**fdl.ordered_arguments(getattr(config, name))) for name, settings in GROUPS.items()}
    for name in EXTRAS if with_extras else ():
        try:
            items = getattr(config, name)  # a recipe may give each as a config or as a finished object
            parts[name] = [fdl.build(item) if isinstance(item, fdl.Buildable) else item for item in items]
        except (TypeError, ValueError, ImportError) as error:
            cause = str(error).partition("\n")[0]  # fiddle adds lines about where in the config it was
            raise InputError(f"{name}: {cause}") from error
    return Run(**parts)


def as_dict(config: fdl.Config[Run]) -> dict[str, Any]:
    """Record the config as `{group: {field: value}}`, with every default, only plain values, and no secrets."""
    run = build(config, with_extras=False)
    record = {name: as_plain(as_keywords(getattr(run, name))) for name in GROUPS}
    if run.output.ckpt_mirror:
        record["output"]["ckpt_mirror"] = without_credentials(run.output.ckpt_mirror)
    return record | {name: [_describe(item) for item in getattr(config, name)] for name in EXTRAS}


def as_flat_dict(config: fdl.Config[Run]) -> dict[str, Any]:
    """Record it by field name alone, as run.json and W&B have it."""
    record = as_dict(config)
    return {name: record[group][name] for name, group in GROUP_OF.items()} | {name: record[name] for name in EXTRAS}


def as_json(config: fdl.Config[Run]) -> str:
    """Record it in fiddle's own format, which a checkpoint keeps as context/io.json."""
    record = as_dict(config)
    record |= {name: fdl.Config(settings, **record[name]) for name, settings in GROUPS.items()}
    return serialization.dump_json(fdl.Config(Run, **record))


def _extra(field: str, item: Any) -> Any:
    """Take a logger or a callback as it is, or make the config of one from `{class: package.Name, argument: value}`."""
    kind = EXTRAS[field]
    if _is_lightnings(type(item), kind):
        return item
    if not isinstance(item, dict) or "." not in str(item.get("class")):
        raise InputError(
            f"each of {field} must be a Lightning {kind}, or a class with its package and its arguments, as in "
            f"{_EXAMPLES[field]}; {item!r:.60} is neither"
        )
    arguments = dict(item)
    name = arguments.pop("class")
    try:
        made = pkgutil.resolve_name(name)
        if not _is_lightnings(made, kind):
            raise TypeError(f"it is no subclass of Lightning's {kind}, and a config calls nothing else")
        for parameter in inspect.signature(made).parameters.values():  # YAML takes `1e-3` for text
            kinds = alternatives(parameter.annotation)
            if parameter.name in arguments and float in kinds and str not in kinds:
                arguments[parameter.name] = from_text(arguments[parameter.name], float)
        return fdl.Config(made, **arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{field}: cannot use {name}: {error}") from error


def _is_lightnings(made: object, kind: str) -> bool:
    """The base class is known by its name, as importing Lightning takes seconds."""
    bases = getattr(made, "__mro__", ())
    return any(base.__name__ == kind and base.__module__.startswith("lightning.") for base in bases)


def _describe(item: Any) -> Any:
    """Record a logger or a callback: a config as `_extra` takes it, and a finished object by its type."""
    if not isinstance(item, fdl.Buildable):
        return as_plain(item)
    made = fdl.get_callable(item)
    return {"class": f"{made.__module__}.{made.__qualname__}"} | _without_secrets(fdl.ordered_arguments(item))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): HIDDEN if _SECRET.search(str(key)) else _without_secrets(item) for key, item in value.items()}
    if isinstance(value, str):  # such as a tracking server's URL
        return without_credentials(value)
    return as_plain(value)

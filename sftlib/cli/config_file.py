"""The settings that `--config` and `--set` give, by name. Values may still be text, which the settings read."""

import typing
from pathlib import Path
from typing import Any

import yaml

from sftlib.errors import InputError, did_you_mean
from sftlib.settings.fields import MAX_DEPTH, alternatives
from sftlib.settings.run import EXTRAS, GROUPS, TYPE_OF, setting_at
from sftlib.settings.sources import KEYS

MAX_VALUES = 100_000  # once aliases are written out; a config with every setting has about 200


def read_config(path: Path) -> dict[str, Any]:
    """Read a YAML file whose keys are flag names. They may also stand under their group, as `--dry-run` prints."""
    try:
        values = _from_yaml(path.read_text(encoding="utf-8-sig"), f"--config {path}") or {}
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read --config {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(values, dict):
        raise InputError(f"--config {path} must map flag names to values, as in `lr: 1e-4`")
    settings: dict[str, Any] = {}
    for key, value in values.items():
        if key in GROUPS and isinstance(value, dict):  # `model`, `data` and `optimizer` also name a field
            settings |= {setting_at(f"{key}.{name}"): item for name, item in value.items()}
        else:
            settings[setting_at(str(key).lstrip("-"))] = value
    for sources in (settings.get("data"), settings.get("val_data")):
        if isinstance(sources, list):
            _require_source_keys(sources, path)
    return settings


def read_assignment(text: str) -> tuple[str, Any]:
    """Read the `PATH=VALUE` of `--set`, such as `lora_r=None` or `optimizer.betas=[0.9, 0.95]`."""
    path, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text} has no value; write --set {text}=VALUE")
    name = setting_at(path)
    takes_list = any(typing.get_origin(kind) is tuple for kind in alternatives(TYPE_OF.get(name)))
    if value in ("None", "null"):
        return name, None
    if name in EXTRAS or (takes_list and value.startswith("[")):
        return name, _from_yaml(value, f"--set {path}")
    return name, value


def _require_source_keys(sources: list[Any], path: Path) -> None:
    """In Python, a dict with other keys would be a row of data. A config file holds no rows."""
    for key in (str(key) for source in sources if isinstance(source, dict) for key in source):
        if key.replace("-", "_") not in KEYS:
            raise InputError(f"--config {path}: a source cannot have {key}; {did_you_mean(key, KEYS)}")


def _from_yaml(text: str, origin: str) -> Any:
    try:
        _check_size(yaml.compose(text, yaml.SafeLoader), origin)
        return yaml.safe_load(text)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise InputError(f"{origin} nests too deeply to be read; flatten it") from None


def _check_size(root: yaml.Node | None, origin: str) -> None:
    """Count the values as if each alias were written out: nine lists of nine aliases make hundreds of millions."""
    count = 1
    waiting = [(root, 1)] if root else []
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{origin} nests too deeply, past the limit of {MAX_DEPTH} levels; flatten it")
        if isinstance(node.value, str):
            count += len(node.value) // 100  # a long text is repeated too
            children = []
        elif isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        else:
            children = node.value
        count += len(children)
        waiting += [(child, depth + 1) for child in children]
        if count > MAX_VALUES:
            raise InputError(
                f"{origin}, line {node.start_mark.line + 1}: with its aliases written out, it is over the limit of "
                f"{MAX_VALUES:,} values; remove the aliases that repeat others"
            )

"""A source that is given as a mapping, with settings of its own, and the weights of a mix.

data:
  - {source: gsm8k.jsonl, weight: 3}
  - {source: rajpurkar/squad, name: squad, weight: 1, split: "train[:5000]"}
"""

import difflib
import math
from typing import Any

from sftlib.errors import InputError, did_you_mean

COLUMN_KEYS = ("format", "prompt_column", "response_column", "prompt_template")
READING_KEYS = (*COLUMN_KEYS, "ignore_field", "encoding")
KEYS = ("source", "name", "weight", "split", "val_split", *READING_KEYS)


def is_plain_dict(item: Any) -> bool:
    """A `DatasetDict` is a dict too, but is a whole source. It is told without importing `datasets`, which is slow."""
    return isinstance(item, dict) and not hasattr(item, "column_names")


def is_mapping(item: Any) -> bool:
    """A row of data may have a `source` too, but it then has columns that are nothing like these keys."""
    if not is_plain_dict(item) or "source" not in item:
        return False
    return all(difflib.get_close_matches(str(key), KEYS, cutoff=0.8) for key in item)


def is_rows(items: list[Any] | tuple[Any, ...]) -> bool:
    """A list of dicts is one source of rows, not a list of sources, unless they describe sources."""
    return len(items) > 0 and is_plain_dict(items[0]) and not is_mapping(items[0])


def as_mapping(item: Any) -> dict[str, Any]:
    """Give any item of `data` as a mapping, with keys spelt as fields are, and none that is null."""
    if not is_mapping(item):
        return {"source": item}
    return {str(key).replace("-", "_"): value for key, value in item.items() if value is not None}


def names_objects(settings: dict[str, Any], items: Any) -> bool:
    """Tell whether recorded settings only name what a record cannot hold, as in "<Dataset>"."""
    mappings = [settings, *map(as_mapping, [items] if isinstance(items, str) else items)]
    return any(str(mapping.get(key)).startswith("<") for mapping in mappings for key in ("source", "format"))


def check_mapping(item: Any, field: str) -> None:
    mapping = as_mapping(item)
    allowed = [key for key in KEYS if field == "data" or key not in ("weight", "val_split")]
    if "source" not in mapping:
        raise InputError(f"an item of {field} has an empty source; give a file, a folder, a glob or a hub id")
    for key, value in mapping.items():
        if key not in allowed:
            raise InputError(f"an item of {field} cannot have {key}; {did_you_mean(key, allowed)}")
        if key in ("name", "split", "val_split") and not (isinstance(value, str) and value.strip()):
            raise InputError(f"a source's {key} must be text, not {value!r}")


def weights_of(data: tuple[Any, ...], flag: str | tuple[float, ...] | None) -> tuple[float, ...] | None:
    """Give each source's weight, from --data-weights or from the mappings, or None if neither has any."""
    own = [as_mapping(item).get("weight") for item in data]
    given: list[Any] = [weight for weight in own if weight is not None]
    if isinstance(flag, str):
        given = flag.replace(":", ",").split(",")
    elif flag:  # a flag wins over a config file
        given = list(flag)
    elif not given:
        return None
    elif len(given) < len(own):
        raise InputError(f"only {len(given)} of the {len(own)} sources have a weight; give each one, or none")
    weights = tuple(map(_as_weight, given))
    if len(weights) != len(data):
        raise InputError(f"--data-weights has {len(weights)} for {len(data)} --data; give one for each, as in 3,1")
    if not any(weights):
        raise InputError("every source has the weight 0, so there is nothing to train on; raise one")
    return weights


def _as_weight(value: Any) -> float:
    try:
        weight = float(value)
    except (TypeError, ValueError):
        weight = math.nan
    if isinstance(value, bool) or not 0 <= weight < math.inf:
        raise InputError(f"a source's weight must be a number of at least 0, as in --data-weights 3,1, not {value!r}")
    return weight

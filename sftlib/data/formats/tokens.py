"""Ready-made token ids with a loss mask or labels, such as the output of `sftlib data --json`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sftlib.data.example import BadRow, Example, TokenSequence
from sftlib.data.formats.fields import Fields, as_list, as_object, get, lookup, row_id

IGNORED = -100  # the label of a token with no loss
MASKS = ("loss_mask", "completion_mask", "assistant_masks")


def tokens(fields: Fields) -> Example:
    if get(fields, "sequences") is None:
        return Example(kind="tokens", id=row_id(fields), sequences=(_sequence(fields, ""),))
    items = enumerate(as_list(lookup(fields, "sequences"), "sequences"))
    sequences = tuple(_sequence(as_object(item, f"sequences.{index}"), f"sequences.{index}.") for index, item in items)
    if not sequences:
        raise BadRow("the field sequences is empty")
    return Example(kind="tokens", id=row_id(fields), sequences=sequences)


def _sequence(fields: Fields, prefix: str) -> TokenSequence:
    ids = _integers(get(fields, "input_ids"), f"{prefix}input_ids")
    if ids.min() < 0 or ids.max() >= 2**31:
        raise BadRow(f"the field {prefix}input_ids holds {ids.min() if ids.min() < 0 else ids.max()}, which is no id")
    given = {
        name: _integers(value, prefix + name, len(ids))
        for name in (*MASKS, "labels", "attention_mask")
        if (value := get(fields, name)) is not None
    }
    for name, values in given.items():
        if name != "labels" and (values.min() < 0 or values.max() > 1):
            raise BadRow(f"the field {prefix}{name} holds values other than 0 and 1")
    attended = given.pop("attention_mask", np.ones_like(ids)) == 1
    if not given:
        raise BadRow(f"the field {prefix}loss_mask is missing; give it, or labels, to say which tokens carry loss")
    named = " and ".join(prefix + name for name in given)
    if "labels" in given:
        labels = given["labels"]
        if ((labels != IGNORED) & (labels != ids) & attended).any():
            raise BadRow(f"the field {prefix}labels differs from input_ids; each is its own id or -100, not shifted")
        given["labels"] = labels != IGNORED
    kept = np.flatnonzero(attended)
    if len(kept) and kept[-1] - kept[0] >= len(kept):
        raise BadRow(f"the field {prefix}attention_mask has a 0 between 1s; only padding at the ends can be removed")
    mask = np.all(list(given.values()), axis=0)[kept]
    mask[:1] = False  # nothing comes before the first token, so no causal loss counts it
    if not mask.any():
        raise BadRow(f"no token after the first carries loss by the field {named}")
    return TokenSequence(ids[kept].astype(np.int32), mask)


def _integers(value: Any, name: str, length: int | None = None) -> NDArray[np.int64]:
    items = as_list(value, name)
    if not items:
        raise BadRow(f"the field {name} is empty")
    if length is not None and len(items) != length:
        raise BadRow(f"the field {name} has {len(items):,} items and input_ids has {length:,}; they must be equal")
    whole = set(map(type, items)) <= {int, bool} or all(isinstance(x, int | float) and x % 1 == 0 for x in items)
    if not whole or max(items) >= 2**63 or min(items) < -(2**63):
        raise BadRow(f"the field {name} must be a flat list of whole numbers")
    return np.array(items, dtype=np.int64)

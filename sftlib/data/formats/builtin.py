"""The formats with no turns: plain text, SQuAD and ready-made tokens."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sftlib.data.example import NO_ANSWER, BadRow, Example, TokenSequence
from sftlib.data.formats.fields import (
    as_list,
    as_object,
    as_text,
    get,
    is_blank,
    lookup,
    required_text,
    row_id,
    structure,
    template_variables,
)
from sftlib.data.readers.rows import Fields

# Where a row has several of these, a token carries loss only if all of them say so.
MASKS = ("loss_mask", "completion_mask", "assistant_masks", "labels", "attention_mask")

_IGNORED = -100  # the label of a token with no loss
_STRUCTURED = re.compile(r"""\s*(\{\s*["']|\[\s*[\]{"'])""")  # a cell that holds a list or an object, not an answer


def text(fields: Fields, column: str) -> Example:
    """Read plain text, all of which carries loss."""
    return Example(kind="text", id=row_id(fields), response=required_text(fields, column))


def squad(fields: Fields, column: str, context: str = "context") -> Example:
    """Read a question on a passage. The first answer in `column` is the target, and all of them are the references."""
    passage = required_text(fields, context)
    question = required_text(fields, "question")
    is_impossible = str(get(fields, "is_impossible")).strip().lower()  # which SQuAD v2.0 has
    answers = []
    if is_impossible not in ("true", "1") or not is_blank(get(fields, column)):
        answers = _answers(lookup(fields, column), column, passage)
    if answers and is_impossible in ("true", "1"):
        raise BadRow(f"the field is_impossible is true, but {column} is not empty; correct one of them")
    if not answers and is_impossible in ("false", "0"):
        raise BadRow(f"the field {column} is empty, but is_impossible is false; correct one of them")
    references = tuple([as_text(answer, column).strip() for answer, _ in answers])
    if "" in references:
        raise BadRow(f"the field {column} has an empty answer; a question with no answer takes an empty list")
    return Example(
        kind="squad",
        id=row_id(fields),
        passage=passage,
        prompt=question,
        response=references[0] if answers else NO_ANSWER,
        references=references,
        answer_start=_offset(*answers[0]) if answers else None,
        chat_template_kwargs=template_variables(fields),
    )


def _answers(value: Any, name: str, passage: str) -> list[tuple[object, object]]:
    """Give each answer's text and start, unchecked, from any of these shapes, also as JSON text in a table's cell.

    the hub's       {"text": ["Paris"], "answer_start": [7]}
    the official    [{"text": "Paris", "answer_start": 7}]
    bare text       "Paris" or ["Paris"]
    """
    # What looks like JSON but stands in the passage is an answer that happens to start with a bracket.
    if isinstance(value, str) and name == "answers" and _STRUCTURED.match(value) and value not in passage:
        value = structure(value, name)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        texts, starts = value["text"], value.get("answer_start")
        if not isinstance(starts, list) or len(starts) != len(texts):
            starts = [None] * len(texts)
        return list(zip(texts, starts, strict=True))
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict) and "text" not in item for item in items):
        raise BadRow(f"the field {name} has an answer with no text; give it a field named text")
    return [(item["text"], item.get("answer_start")) if isinstance(item, dict) else (item, None) for item in items]


def _offset(answer: object, start: object) -> int | None:
    """Give where the stripped answer starts. It only guides truncation, which checks it, so a bad one is no fault."""
    if isinstance(start, str) and start.isdecimal() and len(start) < 12:
        start = int(start)
    if not isinstance(start, int) or start < 0:
        return None
    return start + len(str(answer)) - len(str(answer).lstrip())


def tokens(fields: Fields) -> Example:
    """Read token ids with a loss mask or labels. A row is one sequence, or has a list of them in `sequences`."""
    if get(fields, "sequences") is None:
        return Example(kind="tokens", id=row_id(fields), sequences=(_sequence(fields, ""),))
    items = as_list(lookup(fields, "sequences"), "sequences")
    if not items:
        raise BadRow("the field sequences is empty")
    sequences = [_sequence(as_object(item, f"sequences.{at}"), f"sequences.{at}.") for at, item in enumerate(items)]
    return Example(kind="tokens", id=row_id(fields), sequences=tuple(sequences))


def _sequence(fields: Fields, prefix: str) -> TokenSequence:
    """Give one sequence without its padding. `prefix` is where `fields` lie in the row, such as "sequences.0."."""
    ids = _integers(get(fields, "input_ids"), f"{prefix}input_ids")
    for extreme in (ids.min(), ids.max()):
        if not 0 <= extreme < 2**31:  # ids are kept as int32
            raise BadRow(f"the field {prefix}input_ids holds {extreme}, which is no id")
    masks = {name: _integers(get(fields, name), prefix + name) for name in MASKS if get(fields, name) is not None}
    for name, values in masks.items():
        if len(values) != len(ids):
            sizes = f"has {len(values):,} items and input_ids has {len(ids):,}"
            raise BadRow(f"the field {prefix}{name} {sizes}; they must be equal")
        if name != "labels" and (values.min() < 0 or values.max() > 1):
            raise BadRow(f"the field {prefix}{name} holds values other than 0 and 1")
    kept = np.flatnonzero(masks.pop("attention_mask", np.ones_like(ids)))
    if not masks:
        raise BadRow(f"the field {prefix}loss_mask is missing; give it, or labels, to say which tokens carry loss")
    if len(kept) and kept[-1] - kept[0] >= len(kept):
        raise BadRow(f"the field {prefix}attention_mask has a 0 between 1s; only padding at the ends can be removed")
    if "labels" in masks:
        if ((masks["labels"] != _IGNORED) & (masks["labels"] != ids))[kept].any():
            raise BadRow(f"the field {prefix}labels differs from input_ids; each is its own id or -100, not shifted")
        masks["labels"] = masks["labels"] != _IGNORED
    loss_mask = np.all(list(masks.values()), axis=0)[kept]
    loss_mask[:1] = False  # nothing comes before the first token, so no causal loss counts it
    if not loss_mask.any():
        names = " and ".join(prefix + name for name in masks)
        raise BadRow(f"no token after the first carries loss by the field {names}")
    return TokenSequence(ids[kept].astype(np.int32), loss_mask)


def _integers(value: object, name: str) -> NDArray[np.int64]:
    items = as_list(value, name)
    if not items:
        raise BadRow(f"the field {name} is empty")
    are_ints = set(map(type, items)) <= {int, bool}  # the usual case, without a Python step for each token
    are_whole = are_ints or all(isinstance(item, int | float) and item % 1 == 0 for item in items)
    if not are_whole or max(items) >= 2**63 or min(items) < -(2**63):
        raise BadRow(f"the field {name} must be a flat list of whole numbers")
    return np.array(items, dtype=np.int64)

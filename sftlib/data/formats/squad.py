"""SQuAD: a question on a passage, answered by a span of it."""

import re
from typing import Any

from sftlib.data.example import NO_ANSWER, BadRow, Example
from sftlib.data.formats.fields import (
    Fields,
    as_text,
    get,
    is_blank,
    lookup,
    refuse_merged,
    required_text,
    row_id,
    structure,
)

_STRUCTURED = re.compile(r"""\s*(\{\s*["']|\[\s*[\]{"'])""")  # a cell that holds a list or an object, not an answer


def squad(fields: Fields, *, column: str) -> Example:
    context, answer = lookup(fields, "context"), get(fields, column)
    refuse_merged(context, "context")
    refuse_merged(answer, column)
    if isinstance(context, str) and is_blank(context) and isinstance(answer, str) and not _STRUCTURED.match(answer):
        raise BadRow(
            "the field context is empty, and SQuAD needs a passage; give it text, or read the rows as pairs with "
            f"--prompt-template '{{context}} {{question}}' --response-column {column}"
        )
    passage, question = required_text(fields, "context"), required_text(fields, "question")
    impossible = str(get(fields, "is_impossible")).strip().lower() in ("true", "1")
    value = get(fields, column) if impossible else lookup(fields, column)
    answers = [] if impossible and is_blank(value) else _answers(value, column, passage)
    if impossible and answers:
        raise BadRow(f"the field is_impossible is true, but {column} is not empty; correct one of them")
    if not answers and str(get(fields, "is_impossible")).strip().lower() in ("false", "0"):
        raise BadRow(f"the field {column} is empty, but is_impossible is false; correct one of them")
    references = tuple([as_text(text, column).strip() for text, _ in answers])
    if "" in references:
        raise BadRow(f"the field {column} has an empty answer; a question with no answer takes an empty list")
    return Example(
        kind="squad",
        id=row_id(fields),
        passage=passage,
        prompt=question,
        response=references[0] if references else NO_ANSWER,
        references=references,
        answer_start=_offset(*answers[0]) if answers else None,
    )


def _answers(value: Any, name: str, passage: str) -> list[tuple[Any, Any]]:
    """(text, offset) pairs from the hub's object of lists, the official list of objects, or bare text."""
    if isinstance(value, str) and name == "answers" and _STRUCTURED.match(value) and value not in passage:
        value = structure(value, name)
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        starts = value.get("answer_start")
        starts = starts if isinstance(starts, list) and len(starts) == len(texts) else [None] * len(texts)
        return list(zip(texts, starts, strict=True))
    answers = []
    for answer in value if isinstance(value, list) else [value]:
        if isinstance(answer, dict) and "text" not in answer:
            raise BadRow(f"the field {name} has an answer with no text; give it a field named text")
        answers.append((answer["text"], answer.get("answer_start")) if isinstance(answer, dict) else (answer, None))
    return answers


def _offset(text: Any, start: Any) -> int | None:
    """Where the stripped answer starts. It only guides truncation, which checks it, so a bad one is no fault."""
    if isinstance(start, str) and start.isdecimal() and len(start) < 12:
        start = int(start)
    if not isinstance(start, int) or start < 0:
        return None
    return start + (len(text) - len(text.lstrip()) if isinstance(text, str) else 0)

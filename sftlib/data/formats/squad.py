"""SQuAD: a question on a passage, answered by a span of it."""

import re
from typing import Any, NamedTuple

from sftlib.data.example import NO_ANSWER, BadRow, Example
from sftlib.data.formats.fields import (
    Fields,
    as_text,
    get,
    is_blank,
    lookup,
    required_text,
    row_id,
    structure,
    template_variables,
)

_STRUCTURED = re.compile(r"""\s*(\{\s*["']|\[\s*[\]{"'])""")  # a cell that holds a list or an object, not an answer


class _Answer(NamedTuple):
    """An answer as the row gives it, not yet checked."""

    text: Any
    start: Any = None


def squad(fields: Fields, *, column: str, context: str = "context") -> Example:
    """The first answer in `column` is the target, and all of them are the references."""
    _require_passage(fields, column, context)
    passage = required_text(fields, context)
    question = required_text(fields, "question")
    answers = _row_answers(fields, column, passage)
    references = tuple([as_text(answer.text, column).strip() for answer in answers])
    if "" in references:
        raise BadRow(f"the field {column} has an empty answer; a question with no answer takes an empty list")

    if answers:
        response = references[0]
        answer_start = _offset(answers[0])
    else:
        response = NO_ANSWER
        answer_start = None
    return Example(
        kind="squad",
        id=row_id(fields),
        passage=passage,
        prompt=question,
        response=response,
        references=references,
        answer_start=answer_start,
        chat_template_kwargs=template_variables(fields),
    )


def _require_passage(fields: Fields, column: str, name: str) -> None:
    """Refuse a plain question and answer that have no passage."""
    context = lookup(fields, name)
    answer = get(fields, column)
    has_no_passage = isinstance(context, str) and is_blank(context)
    if has_no_passage and isinstance(answer, str) and not _STRUCTURED.match(answer):
        raise BadRow(
            f"the field {name} is empty, and SQuAD needs a passage; give it text, or read the rows as pairs with "
            f"--prompt-template '{{{name}}} {{question}}' --response-column {column}"
        )


def _row_answers(fields: Fields, column: str, passage: str) -> list[_Answer]:
    """The row's answers, which must agree with SQuAD v2.0's `is_impossible` where the row has that field."""
    is_impossible = str(get(fields, "is_impossible")).strip().lower()
    if is_impossible in ("true", "1"):
        value = get(fields, column)
        if not is_blank(value) and _parse_answers(value, column, passage):
            raise BadRow(f"the field is_impossible is true, but {column} is not empty; correct one of them")
        return []
    answers = _parse_answers(lookup(fields, column), column, passage)
    if not answers and is_impossible in ("false", "0"):
        raise BadRow(f"the field {column} is empty, but is_impossible is false; correct one of them")
    return answers


def _parse_answers(value: Any, name: str, passage: str) -> list[_Answer]:
    """The answers in any of these shapes, also as JSON text in a table's cell.

    the hub's       {"text": ["Paris"], "answer_start": [7]}
    the official    [{"text": "Paris", "answer_start": 7}]
    bare text       "Paris" or ["Paris"]
    """
    # What looks like JSON but stands in the passage is an answer that happens to start with a bracket.
    if isinstance(value, str) and name == "answers" and _STRUCTURED.match(value) and value not in passage:
        value = structure(value, name)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        texts = value["text"]
        starts = value.get("answer_start")
        if not isinstance(starts, list) or len(starts) != len(texts):
            starts = [None] * len(texts)
        return [_Answer(text, start) for text, start in zip(texts, starts, strict=True)]

    if not isinstance(value, list):
        value = [value]
    answers = []
    for item in value:
        if not isinstance(item, dict):
            answers.append(_Answer(item))
        elif "text" in item:
            answers.append(_Answer(item["text"], item.get("answer_start")))
        else:
            raise BadRow(f"the field {name} has an answer with no text; give it a field named text")
    return answers


def _offset(answer: _Answer) -> int | None:
    """Where the stripped answer starts. It only guides truncation, which checks it, so a bad one is no fault."""
    text, start = answer
    if isinstance(start, str) and start.isdecimal() and len(start) < 12:
        start = int(start)
    if not isinstance(start, int) or start < 0:
        return None
    leading_space = 0
    if isinstance(text, str):
        leading_space = len(text) - len(text.lstrip())
    return start + leading_space

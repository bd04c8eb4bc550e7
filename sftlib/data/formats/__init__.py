"""From rows to examples: one adapter for each layout of a row."""

from dataclasses import dataclass
from typing import Any

from sftlib.data.example import NO_ANSWER, BadRow, Example
from sftlib.data.readers.row import Row
from sftlib.settings.data import DataSettings


def lookup(fields: dict[str, Any], name: str) -> Any:
    value: Any = fields
    try:
        for part in name.split("."):
            value = value[int(part)] if isinstance(value, list) else value[part]
    except (LookupError, TypeError, ValueError):
        raise BadRow(f"{name} is missing") from None
    return value


@dataclass(frozen=True)
class Adapter:
    description: str

    def __call__(self, row: Row) -> Example:
        answers = lookup(row.fields, "answers")
        if isinstance(answers, list):
            answers = {key: [answer[key] for answer in answers] for key in ("text", "answer_start")}
        references = tuple(text.strip() for text in answers["text"])
        return Example(
            kind="squad",
            id=str(row.fields["id"]) if "id" in row.fields else None,
            passage=lookup(row.fields, "context"),
            prompt=lookup(row.fields, "question"),
            response=references[0] if references else NO_ANSWER,
            references=references,
            answer_start=answers["answer_start"][0] if references else None,
        )


def choose_format(first_rows: list[Row], settings: DataSettings, source_name: str) -> Adapter:
    return Adapter("SQuAD (context, question, answers)")

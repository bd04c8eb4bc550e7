"""The columns that have a usual meaning beside any prompt: a system prompt, a passage, choices and reasoning.

document     A cork weighs little.
question     Which floats?             prompt      A cork weighs little.\\n\\nWhich floats? (A) brick (B) cork
choices      ["brick", "cork"]
reasoning    It is the lighter.        response    <think>\\nIt is the lighter.\\n</think>\\n\\nB
answer       B
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from sftlib.data.example import BadRow, Example, asked_text, reply_text
from sftlib.data.formats.dialects.unread import snake_case
from sftlib.data.formats.fields import Fields, as_text, if_structured, is_blank, is_sentence
from sftlib.data.formats.prompt_template import labelled, labels_from

AllRows = Callable[[], Iterable[tuple[Fields, Example]]]  # starts a pass over a source's usable rows

_MEANINGS = {
    "system": re.compile(r"system|sys(tem)?_(prompt|message|msg|instructions?)"),
    "passage": re.compile(r"(sql_|retrieved_)?(context|passage|paragraph|document|article)s?|story|background|schema"),
    "choices": re.compile(r"(answer_|mc\d?_)?(choices|options|endings)"),
    "choice": re.compile(r"(answer_)?[a-e]|(option|choice|op|ending|sol)_?[a-j\d]"),
    "reasoning": re.compile(r"reasoning(_content|_trace)?|thinking|thoughts?|chain_of_thought|(complex_)?co_?t"),
}
_ID_OR_LINK = re.compile(r"[\w./:#-]+|https?://\S+", re.ASCII)


def is_id_or_link(text: str) -> bool:
    return not text.isalpha() and bool(_ID_OR_LINK.fullmatch(text))


@functools.lru_cache(maxsize=256)
def _by_meaning(names: tuple[str, ...], taken: frozenset[str]) -> dict[str, list[str]]:
    free = [name for name in names if snake_case(name) not in taken]
    found = {key: [name for name in free if usual.fullmatch(snake_case(name))] for key, usual in _MEANINGS.items()}
    return found if any(found.values()) else {}


class Beside:
    """Adds such columns to a source's examples. What one row leaves open is settled by a pass over all of them.

    `taken` are the columns that the format reads. A template is the whole prompt, so nothing is added to one.
    """

    def __init__(self, taken: Collection[str], all_rows: AllRows, has_template: bool, may_be_squad: bool) -> None:
        self._taken = frozenset(snake_case(name.partition(".")[0]) for name in taken)
        self._all_rows = all_rows
        self._has_template = has_template
        self._may_be_squad = may_be_squad
        self._holds_text: dict[str, bool] = {}
        self._first_labels: list[str] = []
        # What has gone into prompts, for a message that writes the same as a --prompt-template.
        self.passages: dict[str, None] = {}
        self.choices: list[str] = []
        self.first_label = "A"

    @property
    def may_count_from_either(self) -> bool:
        """Whether the answers are numbers of choices that could start at 0 or at 1."""
        return len(self._first_labels) > 1

    def add(self, example: Example, fields: Fields) -> tuple[Example, list[str]]:
        """Return the example with these columns of its row, and their names."""
        names = _by_meaning(tuple(fields), self._taken)
        if not names or example.kind in ("text", "tokens"):
            return example, []
        asked, reply = asked_text(example), reply_text(example)
        systems = {name: fields[name] for name in names["system"] if isinstance(fields[name], str)}
        reasoning = self._texts(fields, names["reasoning"] if reply else [], f"{asked}\n{reply}")
        passages: dict[str, str] = {}
        choices, choice_columns = "", list[str]()
        if not self._has_template:
            if example.kind != "squad":
                passages = self._texts(fields, names["passage"], asked)
            choices, choice_columns = self._choices(fields, names, asked, reply)
        self.passages |= dict.fromkeys(passages)

        for name, system in systems.items():
            if not is_blank(system) and system not in asked:
                example = _with_system(example, as_text(system, name), name)
        passage, thoughts = "\n\n".join(passages.values()), "\n\n".join(reasoning.values())
        is_squad = self._may_be_squad and example.kind == "pairs" and (not example.system or "context" in passages)
        if passage and is_squad and not (choices or thoughts):
            example = replace(example, kind="squad", passage=passage, response=reply.strip())
            example = replace(example, references=(example.response,))
        elif passage or choices or thoughts:
            example = _with_texts(example, passage, choices, thoughts)
        return example, [*systems, *passages, *choice_columns, *reasoning]

    def _texts(self, fields: Fields, names: list[str], known: str) -> dict[str, str]:
        """Return those of these columns whose text is not `known` yet, and is more than an id, a link or a title."""
        texts = {}
        for name in names:
            parts = _parts(fields, name)
            text = "\n\n".join(parts)
            if is_blank(text) or all(part in known for part in parts):
                continue
            is_wanted = _is_no_id if snake_case(name) in ("context", "passage", "schema") else is_sentence
            if any(map(is_wanted, parts)) or self._any_row(name, is_wanted):
                texts[name] = as_text(text, name)
        return texts

    def _any_row(self, name: str, is_wanted: Callable[[str], bool]) -> bool:
        if name not in self._holds_text:
            parts = (part for fields, _ in self._all_rows() for part in _parts(fields, name))
            self._holds_text[name] = any(map(is_wanted, parts))
        return self._holds_text[name]

    def _choices(self, fields: Fields, names: dict[str, list[str]], asked: str, reply: str) -> tuple[str, list[str]]:
        """Return the choices as they follow the prompt, labelled as the answers are, and their columns."""
        choices, columns = _listed(fields, names)
        if isinstance(choices, str):
            return ("" if choices in asked else choices), columns
        texts = list(choices.values() if isinstance(choices, dict) else choices)
        if all(text in asked and re.search(rf"\b\w[).:]\s*{re.escape(text)}", asked) for text in texts):
            return "", columns
        if isinstance(choices, list):
            self.first_label = self._first_label(reply.strip(), texts)
            choices = dict(zip(labels_from(self.first_label), texts, strict=False))
        self.choices = columns
        return " ".join(f"({label}) {text}" for label, text in choices.items() if text), columns

    def _first_label(self, answer: str, texts: list[str]) -> str:
        if not answer.isdecimal():
            return "a" if re.fullmatch("[a-j]", answer) and answer not in texts else "A"
        if not self._first_labels:
            self._first_labels = self._fitting_labels()
        return self._first_labels[0]

    def _fitting_labels(self) -> list[str]:
        """Return the first labels under which each answer names a choice, or a letter if the answers quote them."""
        fitting, is_quoted = ["0", "1"], True
        for fields, example in self._all_rows():
            names = _by_meaning(tuple(fields), self._taken)
            choices = _listed(fields, names)[0] if names else None
            if isinstance(choices, list) and choices:
                answer = reply_text(example).strip()
                is_quoted = is_quoted and answer in choices
                fitting = [first for first in fitting if answer in labels_from(first)[: len(choices)]]
        return fitting if fitting and not is_quoted else ["A"]


def _is_no_id(text: str) -> bool:
    return not is_blank(text) and not is_id_or_link(text)


def _parts(fields: Fields, name: str) -> list[str]:
    """Return the texts of a column that has one text, a list of them, or a list of objects with `text`."""
    value = fields.get(name)
    items: list[Any] = value if isinstance(value, list) else [value]
    items = [item.get("text") if isinstance(item, dict) else item for item in items]
    return items if all(isinstance(item, str) for item in items) else []


def _listed(fields: Fields, names: dict[str, list[str]]) -> tuple[str | list[str] | dict[str, str], list[str]]:
    """Return a row's choices, as one text, as a list or by their own labels, and their columns."""
    for name in names["choices"]:
        value = if_structured(fields[name])
        value = labelled(value) or value
        if isinstance(value, dict) and isinstance(value.get("text"), list):
            value = value["text"]
        if isinstance(value, list) and len(value) > 1:
            value = [item.get("text") if isinstance(item, dict) else item for item in value]
            if all(isinstance(item, str | int | float) for item in value):
                return [as_text(item, name) for item in value], [name]
        elif isinstance(value, dict) and len(value) > 1 and all(len(str(label)) <= 2 for label in value):
            return {label: as_text(item, name) for label, item in value.items() if item is not None}, [name]
        elif isinstance(value, str) and not is_blank(value) and not _ID_OR_LINK.fullmatch(value):
            return as_text(value, name), [name]
    columns = sorted(names["choice"], key=snake_case)
    texts = ["" if is_blank(fields[name]) else as_text(fields[name], name) for name in columns]  # each keeps its label
    are_operands = all(len(name) == 1 for name in columns) and len(columns) == 2 and all(map(str.isdecimal, texts))
    if sum(map(bool, texts)) < 2 or columns[0][-1] not in "aA01" or are_operands:
        return [], []
    return texts, columns


def _with_system(example: Example, system: str, name: str) -> Example:
    if example.kind != "chat":
        return replace(example, system="\n\n".join(filter(None, [example.system, system])))
    if example.messages[0]["role"] == "system":
        raise BadRow(
            f"the field {name} differs from the conversation's own system turn; keep one, or pass --ignore-field {name}"
        )
    return replace(example, messages=({"role": "system", "content": system}, *example.messages))


def _with_texts(example: Example, passage: str, choices: str, thoughts: str) -> Example:
    """Put the passage before the first question, the choices after the last, and the reasoning before the reply."""
    before, after = passage and f"{passage}\n\n", choices and f" {choices}"
    # A template that has a place for reasoning moves it there from these tags. Under any other it trains as text.
    thinking = thoughts and f"<think>\n{thoughts}\n</think>\n\n"
    if example.kind != "chat":
        if example.kind == "squad":
            before = f"{example.passage}\n\n"
            example = replace(example, kind="pairs", passage="", references=(), answer_start=None)
        return replace(example, prompt=before + example.prompt + after, response=thinking + example.response)
    messages = [dict(message) for message in example.messages]
    questions = [message for message in messages if message["role"] == "user"]
    if questions:
        questions[0]["content"] = before + questions[0]["content"]
        questions[-1]["content"] += after
    elif before or after:
        raise BadRow("the conversation has no user's turn to put the passage or the choices in; give it one")
    if not messages[-1].get("reasoning_content"):
        messages[-1]["content"] = thinking + messages[-1]["content"]
    return replace(example, messages=tuple(messages))

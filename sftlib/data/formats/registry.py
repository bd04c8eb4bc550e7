"""Every way in which a set of columns can be read, format by format."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from sftlib.data.example import Example
from sftlib.data.formats import chat, pairs, tokens
from sftlib.data.formats.dialects.tools import is_tools
from sftlib.data.formats.dialects.turns import is_turns
from sftlib.data.formats.dialects.unread import Unread
from sftlib.data.formats.fields import SYSTEM, VARIABLES, Fields, get, has_field, if_structured, is_blank, is_sentence
from sftlib.data.formats.prompt_template import Template
from sftlib.data.formats.squad import squad
from sftlib.data.formats.text import text

CHAT_COLUMNS = ("messages", "conversations", "conversation")
RESPONSES = ("completion", "response", "answer", "output", "solution", "reply", "target")
# prompt column: its response columns. `source` is as often a row's origin, so it pairs only with its usual partners.
PAIRS = {
    **dict.fromkeys(("prompt", "question", "query", "problem", "input"), RESPONSES),
    **dict.fromkeys(("src", "source"), ("dst", "tgt", "trg", "target")),
    **dict.fromkeys(("input_text", "source_text"), ("output_text", "target_text")),
    **dict.fromkeys(("user", "human"), ("assistant", "bot", "gpt")),
    "inputs": ("targets", "outputs"),
    "questions": ("answers",),
    "prompts": ("completions", "responses"),
    "context": ("response",),
}
# Beside one of these, `text` is more likely a prompt than a document.
TARGETS = (*RESPONSES, "label", "labels", "summary", "translation", "answers")
# The names of columns that say where a row is from, and so are no prompt, reply or label.
NOT_CONTENT = re.compile(
    r"(.*_)?(ids?|uuid|index|url|uri|link|date|time|timestamp|at|year|source|title|meta|metadata|count|tags?"
    r"|lang|language|author|licen[cs]e|domain|split|subset|file|path|page|score)|unnamed.*|"
)
# What each format needs, for the error when `--format` names one whose columns are not there.
NEEDS = {
    "squad": "context, question and answers",
    "pairs": "a prompt and a response, such as prompt and completion",
    "alpaca": "instruction and output (or response)",
    "chat": "messages, conversations or contents",
    "text": "text",
    "tokens": "input_ids with loss_mask or labels",
}
# Other names for a question's passage. All but the first are as often an id or a title, so their text must show it.
PASSAGES = ("passage", "paragraph", "article", "story", "document")
_PAIR_EXTRAS = (*SYSTEM, "history", VARIABLES)
_SQUAD_EXTRAS = ("is_impossible", VARIABLES)
_CHAT_EXTRAS = (*chat.CHAT_SYSTEM, *chat.TOOLS, VARIABLES)


@dataclass(frozen=True)
class Layout:
    """A format together with the columns that it reads. One format has many, such as pairs of different names."""

    format: str  # its name in `--format`
    columns: tuple[str, ...]  # those that it needs
    adapt: Callable[[Fields, Unread], Example]
    optional: tuple[str, ...] = ()  # those that it reads where a row has them
    passage: str | None = None  # the one of those that goes before the prompt


def layouts(columns: Collection[str], rows: list[Fields], has_old_rules: bool = False) -> list[Layout]:
    """The layouts whose columns are all there. The rows settle what a column's name leaves open."""
    if "input" in columns and any(map(chat.is_responses, rows)):
        return [Layout("chat", ("input", "output"), chat.responses, (*_CHAT_EXTRAS, "instructions"))]
    found = list(_by_name(columns, passage_column(columns, rows, has_old_rules)))
    if all(layout.format == "text" for layout in found):
        found += _by_value(columns, rows)
    if not found and {"q", "a"} <= {*columns} and "b" not in columns:  # beside B, A is a choice
        found.append(pair_layout("q", "a", guessed=True))
    return found


def _by_name(columns: Collection[str], passage: str | None) -> Iterator[Layout]:
    if "input_ids" in columns or "sequences" in columns:
        column = "sequences" if "sequences" in columns else "input_ids"
        yield Layout("tokens", (column,), _without_turns(tokens.tokens), (*tokens.MASKS, "labels", "attention_mask"))
    yield from (chat_layout(column) for column in CHAT_COLUMNS if column in columns)
    answers = squad_answers(columns)
    if answers:
        yield Layout("squad", ("context", "question", answers), partial(_on_context, answers=answers), _SQUAD_EXTRAS)
    elif passage and (answers := squad_answers({*columns, "context"})):
        adapt = partial(_on_passage, passage=passage, answers=answers)
        yield Layout("squad", (passage, "question", answers), adapt, (*_SQUAD_EXTRAS, *_PAIR_EXTRAS))
    if "instruction" in columns:
        yield from (
            alpaca_layout(response, passage if passage == PASSAGES[0] else None)
            for response in RESPONSES
            if response in columns
        )
        if "instances" in columns:
            yield alpaca_layout("instances.0.output")
    for prompt, responses in PAIRS.items():
        if prompt in columns:
            present = [response for response in responses if response in columns]
            own = passage if passage == PASSAGES[0] or prompt in ("question", "query") else None
            yield from (pair_layout(prompt, response, guessed=True, passage=own) for response in present)
    if "text" in columns:
        yield text_layout("text")


def _by_value(columns: Collection[str], rows: list[Fields]) -> Iterator[Layout]:
    """Layouts whose columns have everyday names, so that they count only where no other fits."""

    def holds(name: str, is_wanted: Callable[[Any], bool]) -> bool:
        return name in columns and any(is_wanted(if_structured(get(row, name))) for row in rows)

    yield from (chat_layout(name) for name in ("contents", "input") if holds(name, is_turns))
    cohere_extras = (*chat.COHERE_LAST, "preamble", *_CHAT_EXTRAS)
    if holds("chat_history", is_turns) or {"chat_history", "message"} <= {*columns}:
        yield Layout("chat", ("chat_history",), chat.cohere, cohere_extras)
    elif {"preamble", "message", "text"} <= {*columns}:
        yield Layout("chat", ("message",), chat.cohere, cohere_extras)
    if holds("tools", is_tools) or holds("functions", is_tools):
        for prompt, response in product(("query", "question", "prompt"), ("answers", "tool_calls", "function_call")):
            if prompt in columns and response in columns:
                yield pair_layout(prompt, response)


def prompt_columns(columns: Collection[str]) -> list[str]:
    """Those with a usual name for a prompt. `source` and `context` count only where there is no other."""
    found = [name for name in PAIRS if name in columns]
    likelier = [name for name in found if name not in ("source", "context")]
    return likelier or found


def passage_column(columns: Collection[str], rows: list[Fields], has_old_rules: bool = False) -> str | None:
    is_passage = (lambda text: len(text.split()) > 6 or len(text) > 100) if has_old_rules else is_sentence
    for name in PASSAGES:
        texts = [value for row in rows if name in columns and isinstance(value := get(row, name), str)]
        if any(name == PASSAGES[0] or is_passage(text) for text in texts):
            return name
    return None


def _on_context(fields: Fields, unread: Unread, *, answers: str) -> Example:
    """As SQuAD, or as a pair where the row is a plain question and answer."""
    if answers == "answer" and not unread.has_old_rules and not has_field(fields, "context"):
        return pair_layout("question", answers).adapt(fields, unread)
    return squad(fields, column=answers)


def _on_passage(fields: Fields, unread: Unread, *, passage: str, answers: str) -> Example:
    """As SQuAD where the row has a passage and nothing that SQuAD has no place for, and else as a pair."""
    if is_blank(get(fields, passage)) or any(not is_blank(get(fields, name)) for name in (*SYSTEM, "history")):
        return pair_layout("question", answers, passage=passage).adapt(fields, unread)
    return squad(fields, column=answers, context=passage)


def _without_turns(adapt: Callable[[Fields], Example]) -> Callable[[Fields, Unread], Example]:
    return lambda fields, _: adapt(fields)


def squad_answers(columns: Collection[str]) -> str | None:
    """The answers' column, if these are SQuAD's columns."""
    if "context" not in columns or "question" not in columns:
        return None
    return next((name for name in ("answers", "answer") if name in columns), None)


def chat_layout(column: str) -> Layout:
    extras = (*chat.system_names(column), *_CHAT_EXTRAS, *["config"] * (column == "contents"))
    return Layout("chat", (column,), partial(chat.chat, column=column), extras)


def text_layout(column: str) -> Layout:
    return Layout("text", (column,), _without_turns(partial(text, column=column)))


def alpaca_layout(response: str, passage: str | None = None) -> Layout:
    prompt = pairs.instruction_prompt
    context = list(pairs.CONTEXT)
    if response.startswith("instances.0."):  # Self-Instruct
        prompt = pairs.instance_prompt
        context += [f"instances.0.{name}" for name in pairs.CONTEXT]
    adapt = partial(pairs.pair, prompt=prompt, response=response, passage=passage)
    return Layout("alpaca", ("instruction", response), adapt, (*context, *_pair_extras(passage)), passage)


def pair_layout(prompt: str, response: str, *, guessed: bool = False, passage: str | None = None) -> Layout:
    """A prompt column that was only guessed refuses a row whose `input` it would leave out."""
    unexpected = tuple(name for name in pairs.CONTEXT if guessed and name not in (prompt, response))
    old = partial(pairs.column_prompt, column=prompt, unexpected=unexpected)
    new = partial(pairs.column_prompt, column=prompt, unexpected=tuple({*unexpected} - {"context"}))

    def adapt(fields: Fields, unread: Unread) -> Example:
        return pairs.pair(
            fields, unread, prompt=old if unread.has_old_rules else new, response=response, passage=passage
        )

    return Layout("pairs", (prompt, response), adapt, _pair_extras(passage), passage)


def _pair_extras(passage: str | None) -> tuple[str, ...]:
    return (passage, *_PAIR_EXTRAS) if passage else _PAIR_EXTRAS


def template_layout(template: Template, response: str) -> Layout:
    adapt = partial(pairs.pair, prompt=template, response=response)
    return Layout("pairs", (*template.names, response), adapt, (*template.optional, *_PAIR_EXTRAS))


def templated_squad_layout(template: Template, answers: str) -> Layout:
    adapt = _without_turns(partial(pairs.templated_squad, prompt=template, column=answers))
    return Layout("pairs", (*template.names, answers), adapt, (*template.optional, VARIABLES))

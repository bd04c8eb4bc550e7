"""Every way in which a set of columns can be read. A new format goes into `FORMATS`, and its columns into `layouts`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from sftlib.data.example import Example
from sftlib.data.formats import builtin, chats
from sftlib.data.formats.columns import is_passage
from sftlib.data.formats.fields import SYSTEM, VARIABLES, Template, find, get, if_structured, is_blank
from sftlib.data.formats.tools import is_tools
from sftlib.data.formats.turns import is_turns
from sftlib.data.formats.unread import Unread
from sftlib.data.readers.rows import Fields


class Format(NamedTuple):
    title: str  # as it is announced
    needs: str  # its columns, for a message
    flags: tuple[str, ...] = ()  # the column flags that apply to it


FORMATS = {
    "squad": Format("SQuAD", "context, question and answers", ("prompt_template",)),
    "pairs": Format("pairs", "a prompt and a response", ("prompt_column", "prompt_template", "response_column")),
    "alpaca": Format("Alpaca", "instruction and output (or response)", ("prompt_template", "response_column")),
    "chat": Format("chat", "messages, conversations or contents", ("response_column",)),
    "preference": Format("preferences", "chosen and rejected", ("prompt_column", "prompt_template")),
    "text": Format("plain text", "text", ("response_column",)),
    "tokens": Format("tokens", "input_ids with loss_mask or labels"),
}
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_RESPONSES = ("completion", "response", "answer", "output", "solution", "reply", "target")
# prompt column: its response columns. `source` is as often a row's origin, so it pairs only with its usual partners.
PAIRS = {
    **dict.fromkeys(("prompt", "question", "query", "problem", "input"), _RESPONSES),
    **dict.fromkeys(("src", "source"), ("dst", "tgt", "trg", "target")),
    **dict.fromkeys(("input_text", "source_text"), ("output_text", "target_text")),
    **dict.fromkeys(("user", "human"), ("assistant", "bot", "gpt")),
    "inputs": ("targets", "outputs"),
    "questions": ("answers",),
    "prompts": ("completions", "responses"),
    "context": ("response",),
}
_PAIR_EXTRAS = (*SYSTEM, "history", VARIABLES)
_CHAT_EXTRAS = (*chats.CHAT_SYSTEM, *chats.TOOLS, VARIABLES)


@dataclass(frozen=True)
class Layout:
    """A format together with the columns that it reads. One format has many, such as pairs of different names."""

    format: str  # its name in `--format`
    columns: tuple[str, ...]  # those that it needs, with the reply's last
    adapt: Callable[[Fields, Unread], Example]
    optional: tuple[str, ...] = ()  # those that it reads where a row has them
    copies: tuple[str, ...] = ()  # those of another layout that gave way, as they only repeat its text

    @property
    def way(self) -> dict[str, str | None]:
        """Give the settings that choose it."""
        if self.format == "pairs":
            return reading(*self.columns[-2:])
        takes_column = "response_column" in FORMATS[self.format].flags
        return reading(response=self.columns[-1] if takes_column else None, format=self.format)


def reading(
    prompt: str | None = None, response: str | None = None, format: str | None = None, template: str | None = None
) -> dict[str, str | None]:
    """Give the settings that read these columns, in place of any that were given."""
    return {"format": format, "prompt_column": prompt, "prompt_template": template, "response_column": response}


def layouts(columns: Collection[str], rows: list[Fields], has_old_rules: bool = False) -> list[Layout]:
    """Give the layouts whose columns are all there. The rows settle what a column's name leaves open."""
    if "input" in columns and any(map(chats.is_responses, rows)):
        return [Layout("chat", ("input", "output"), chats.responses, (*_CHAT_EXTRAS, "instructions"))]
    found = []
    if "input_ids" in columns or "sequences" in columns:
        column = "sequences" if "sequences" in columns else "input_ids"
        found.append(Layout("tokens", (column,), lambda fields, _: builtin.tokens(fields), builtin.MASKS))
    found += [chat_layout(column) for column in CHAT_COLUMNS if column in columns]
    passage = passage_column(columns, rows, has_old_rules)
    if (context := "context" if "context" in columns else passage) and (answers := squad_answers(columns)):
        found.append(_squad_layout(context, answers, has_old_rules))
    any_prompts = passage if passage == "passage" else None  # the other names go only with a question
    if "instruction" in columns:
        found += [alpaca_layout(response, any_prompts) for response in _RESPONSES if response in columns]
        found += [alpaca_layout("instances.0.output")] if "instances" in columns else []
    for prompt, responses in PAIRS.items():
        own = passage if prompt in ("question", "query") else any_prompts
        present = [response for response in responses if prompt in columns and response in columns]
        found += [guessed_pair_layout(prompt, response, has_old_rules, own) for response in present]
    found = found or _by_value(columns, rows)
    if "text" in columns:
        found.append(text_layout("text"))
    if not found and {"q", "a"} <= {*columns} and "b" not in columns:  # beside B, A is a choice
        found.append(guessed_pair_layout("q", "a", has_old_rules))
    return found


def _by_value(columns: Collection[str], rows: list[Fields]) -> list[Layout]:
    """Give the layouts whose columns have everyday names, so that they count only where no other fits."""

    def holds(name: str, is_wanted: Callable[[object], bool]) -> bool:
        return name in columns and any(is_wanted(if_structured(find(row, name))) for row in rows)

    found = [chat_layout(name) for name in ("contents", "input") if holds(name, is_turns)]
    cohere_extras = (*chats.COHERE_LAST, "preamble", *_CHAT_EXTRAS)
    if holds("chat_history", is_turns) or {"chat_history", "message"} <= {*columns}:
        found.append(Layout("chat", ("chat_history",), chats.cohere, cohere_extras))
    elif {"preamble", "message", "text"} <= {*columns}:
        found.append(Layout("chat", ("message",), chats.cohere, cohere_extras))
    if holds("tools", is_tools) or holds("functions", is_tools):
        names = product(("query", "question", "prompt"), ("answers", "tool_calls", "function_call"))
        found += [pair_layout(prompt, response) for prompt, response in names if {prompt, response} <= {*columns}]
    return found


def prompt_columns(columns: Collection[str]) -> list[str]:
    """Give those with a usual name for a prompt. `source` and `context` count only where there is no other."""
    found = [name for name in PAIRS if name in columns]
    return [name for name in found if name not in ("source", "context")] or found


def passage_column(columns: Collection[str], rows: list[Fields], has_old_rules: bool = False) -> str | None:
    """Give a passage's column. Any name but `passage` is as often an id or a title, so its text must show it."""
    shows_it = (lambda text: len(text.split()) > 6 or len(text) > 100) if has_old_rules else is_passage
    for name in ("passage", "paragraph", "article", "story", "document"):
        texts = [value for row in rows if name in columns and isinstance(value := find(row, name), str)]
        if any(name == "passage" or shows_it(text) for text in texts):
            return name
    return None


def squad_answers(columns: Collection[str]) -> str | None:
    return next((name for name in ("answers", "answer") if name in columns and "question" in columns), None)


def _squad_layout(passage: str, answers: str, has_old_rules: bool) -> Layout:
    """Read a row as SQuAD, or as a pair where it has no passage, or has something that SQuAD has no place for."""
    as_pair = pair_layout("question", answers, passage=passage).adapt
    is_official = passage == "context" and (answers == "answers" or has_old_rules)
    extras = (VARIABLES,) if passage == "context" else _PAIR_EXTRAS

    def adapt(fields: Fields, unread: Unread) -> Example:
        has_more = passage != "context" and any(not is_blank(get(fields, name)) for name in (*SYSTEM, "history"))
        if has_more or (not is_official and is_blank(get(fields, passage))):
            return as_pair(fields, unread)
        return builtin.squad(fields, answers, passage)

    return Layout("squad", (passage, "question", answers), adapt, ("is_impossible", *extras))


def chat_layout(column: str) -> Layout:
    extras = (*chats.system_names(column), *_CHAT_EXTRAS, *["config"] * (column == "contents"))
    return Layout("chat", (column,), partial(chats.chat, column=column), extras)


def text_layout(column: str) -> Layout:
    return Layout("text", (column,), lambda fields, _: builtin.text(fields, column))


def alpaca_layout(response: str, passage: str | None = None) -> Layout:
    prompt, context = chats.instruction_prompt, list(chats.CONTEXT)
    if response.startswith("instances.0."):  # Self-Instruct
        prompt = chats.instance_prompt
        context += [f"instances.0.{name}" for name in chats.CONTEXT]
    adapt = partial(chats.pair, prompt=prompt, response=response, passage=passage)
    optional = (*context, *filter(None, [passage]), *_PAIR_EXTRAS)
    return Layout("alpaca", ("instruction", response), adapt, optional)


def pair_layout(prompt: str, response: str, passage: str | None = None, unexpected: tuple[str, ...] = ()) -> Layout:
    read_prompt = partial(chats.column_prompt, column=prompt, unexpected=unexpected)
    adapt = partial(chats.pair, prompt=read_prompt, response=response, passage=passage)
    return Layout("pairs", (prompt, response), adapt, (*filter(None, [passage]), *_PAIR_EXTRAS))


def guessed_pair_layout(prompt: str, response: str, has_old_rules: bool, passage: str | None = None) -> Layout:
    """A prompt column that was only guessed refuses a row whose `input` it would leave out."""
    names = chats.CONTEXT if has_old_rules else ("input",)
    return pair_layout(prompt, response, passage, tuple(name for name in names if name not in (prompt, response)))


def template_layout(template: Template, response: str) -> Layout:
    adapt = partial(chats.pair, prompt=template, response=response)
    return Layout("pairs", (*template.names, response), adapt, (*template.optional, *_PAIR_EXTRAS))


def with_json_replies(layout: Layout) -> Layout:
    """For a pair whose reply the user has named. In a column that was only guessed, an object may wrap the reply."""
    adapt: Callable[..., Example] = layout.adapt
    return replace(layout, adapt=partial(adapt, writes_json=True))


def templated_squad_layout(template: Template, answers: str) -> Layout:
    """Read SQuAD under the user's own wording. The passage is kept, so that its questions stay one group."""

    def adapt(fields: Fields, _: Unread) -> Example:
        return replace(builtin.squad(fields, answers), kind="pairs", prompt=template(fields), answer_start=None)

    return Layout("pairs", (*template.names, answers), adapt, (*template.optional, VARIABLES))

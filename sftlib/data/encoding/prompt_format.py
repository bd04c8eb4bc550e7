"""How a prompt is worded, what comes before it, and the record of both that is saved beside a model's weights."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from sftlib.console import counted, shortened
from sftlib.data.encoding.template import Message
from sftlib.data.example import SYSTEM_ROLES, Example, Kind
from sftlib.errors import InputError
from sftlib.settings.sources import COLUMN_KEYS

FILE_NAME = "prompt_format.json"
QUESTION_LABEL = " Question:"
_SHOWN_CHARACTERS = 80


def squad_prompt(passage: str, question: str) -> str:
    """A passage and its question. The passage comes first, so that its questions share it."""
    return f"Context: {passage}{QUESTION_LABEL} {question}"


def plain_prompt(example: Example) -> str:
    """A pair's prompt is kept as it is, after its system text and a blank line if it has one."""
    prompt = example.prompt
    if example.kind == "squad":
        prompt = f"{squad_prompt(example.passage, example.prompt)} Answer:"
    if example.system:
        return f"{example.system}\n\n{prompt}"
    return prompt


def plain_target(example: Example) -> str:
    """The response, after a space unless the pair has whitespace of its own at the join.

    "2+2?", "4" -> " 4"        "Answer: ", "Paris" -> "Paris"        "Poem:", "\\nRoses" -> "\\nRoses"
    """
    if example.kind == "squad":
        return " " + example.response.strip()
    would_touch = example.prompt[-1:].strip() and example.response[:1].strip()
    if would_touch:
        return " " + example.response
    return example.response


def as_messages(example: Example) -> Sequence[Message]:
    """An example as a chat template takes it. A pair or a SQuAD question is one exchange."""
    if example.kind == "chat":
        return example.messages
    prompt, reply = example.prompt, example.response
    if example.kind == "squad":
        prompt, reply = squad_prompt(example.passage, prompt), reply.strip()
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    if example.system:
        messages.insert(0, {"role": "system", "content": example.system})
    return messages


@dataclass(frozen=True, kw_only=True)
class Preamble:
    """A system prompt and tools. A tuned model is prompted with those that its training rows had in common."""

    system: str | None = None
    system_role: str = "system"
    tools: tuple[dict[str, Any], ...] = ()
    overrides: bool = False  # whether `system` also replaces an example's own
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template; saved among those of the flag

    @classmethod
    def of(cls, example: Example) -> Self:
        """The example's own system prompt and tools."""
        own = cls(system=example.system or None, tools=example.tools, variables=example.chat_template_kwargs or {})
        if _has_system_turn(example):
            first = example.messages[0]
            return replace(own, system=first["content"] or None, system_role=first["role"])
        return own

    def with_system(self, system: str | None) -> Self:
        """With the user's own system prompt, if there is one. The empty text asks for none."""
        if system is None:
            return self
        return replace(self, system=system or None, overrides=True)

    def added_to(self, example: Example) -> Example:
        """The example with these tools and this system prompt, where it has none of its own. See also `overrides`."""
        if example.kind in ("text", "tokens") or self == NO_PREAMBLE:
            return example
        example = replace(example, tools=example.tools or self.tools)
        has_system_turn = _has_system_turn(example)
        if (has_system_turn or example.system) and not self.overrides:
            return example
        if example.kind != "chat":
            if self.system_role == "system" or not self.system:
                return replace(example, system=self.system)
            # `Example.system` has no role, so only a chat can open with a developer's turn.
            exchange = as_messages(replace(example, system=None))
            example = replace(example, kind="chat", messages=tuple(exchange))

        messages = example.messages
        if has_system_turn:
            messages = messages[1:]
        if self.system:
            messages = ({"role": self.system_role, "content": self.system}, *messages)
        return replace(example, messages=tuple(messages))

    def describe(self) -> str:
        """Words for a message, such as "system prompt 'Be brief' and 2 tools". Empty if there is neither."""
        parts = []
        if self.system:
            parts.append(f"{self.system_role} prompt {shortened(self.system, _SHOWN_CHARACTERS)!r}")
        if self.tools:
            parts.append(counted(len(self.tools), "tool"))
        return " and ".join(parts)


NO_PREAMBLE = Preamble()


def in_common(preambles: Iterable[Preamble]) -> Preamble | None:
    """The system prompt if all have the same, and likewise the rest. It is None if there are none."""
    shared = None
    for other in preambles:
        if shared is None:
            shared = other
        if (other.system, other.system_role) != (shared.system, shared.system_role):
            shared = replace(shared, system=None, system_role="system")
        if other.tools != shared.tools:
            shared = replace(shared, tools=())
        if other.variables != shared.variables:
            shared = replace(shared, variables={})
        if not shared.system and not shared.tools and not shared.variables:
            return NO_PREAMBLE
    return shared


def _has_system_turn(example: Example) -> bool:
    return bool(example.messages) and example.messages[0]["role"] in SYSTEM_ROLES


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """The fields are the keys of `prompt_format.json`. The chat template itself is saved with the tokenizer."""

    style: Literal["plain", "chat"]
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    prompt_template: str | None = None
    stop_token_ids: tuple[int, ...] = ()
    kind: Kind | None = None  # of the training data, where known
    date: str | None = None  # the day that the chat template printed in training, if it prints one; see `Encoder`
    # Whether a reply without reasoning first closes a block that its prompt opens. Runs of format 1 left it open.
    closes_reasoning: bool = True
    greedy: bool = False  # whether the replies copy from their prompts or are labels, so that sampling only harms them
    first_label: str = "A"  # of the choices in its prompts: A, a, 0 or 1
    labels: tuple[str, ...] = ()  # the closed set of its replies, if they have one
    chooses_by: Literal["label", "text"] | None = None  # how its replies name one of a row's choices
    longest: int | None = None  # of the sequences that it was trained on
    # What the training rows had in common.
    system: str | None = None
    system_role: str = "system"
    tools: tuple[dict[str, Any], ...] = ()
    # The flags of these names, where the run was given them.
    added_system: str | None = None  # --system
    format: str = "auto"
    prompt_column: str | None = None
    response_column: str | None = None
    ignore_field: tuple[str, ...] = ()
    max_length: int | None = None
    windows: bool = False  # --overlong windows

    @property
    def has_prompts(self) -> bool:
        return self.kind not in ("text", "tokens")

    @property
    def preamble(self) -> Preamble:
        return Preamble(system=self.system, system_role=self.system_role, tools=self.tools)

    def with_preamble(self, preamble: Preamble) -> Self:
        return replace(self, system=preamble.system, system_role=preamble.system_role, tools=preamble.tools)

    def encodes_like(self, other: Self) -> bool:
        """Whether the two agree in all that a run may take from an earlier one."""
        names = ("style", "chat_template_kwargs", "date", "closes_reasoning", *COLUMN_KEYS)
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def save(self, folder: str | os.PathLike[str]) -> None:
        text = json.dumps(asdict(self), indent=2)
        Path(folder, FILE_NAME).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if saved["style"] not in ("plain", "chat"):
            raise ValueError(f"unknown style {saved['style']!r}")
        values: dict[str, Any] = {"closes_reasoning": False, "greedy": saved.get("kind") == "squad"}  # as in format 1
        lists = ("stop_token_ids", "labels", "tools", "ignore_field")
        values |= saved | {name: tuple(saved.get(name, ())) for name in lists}
        return cls(**values)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self | None:
        """The format saved in `folder`, or None where there is none, as for a model that was trained elsewhere."""
        path = Path(folder, FILE_NAME)
        if not path.is_file():
            return None
        try:
            return cls.from_json(json.loads(path.read_text(encoding="utf-8")))
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{path} is damaged or from a newer sftlib ({type(error).__name__}: {error}); "
                "restore it, or delete it and give the prompt flags"
            ) from error

    def describe(self, kind: Kind | None = None) -> str:
        """The prompt for data of this kind, in one line."""
        kind = kind or self.kind
        if kind == "tokens":
            return "none; the rows' own ids and masks"
        if kind == "text":
            return "none; the whole text is the target"
        prompt = self.prompt_template or "{prompt}"
        if kind == "squad":
            prompt = squad_prompt("{context}", "{question}") + " Answer:" * (self.style == "plain")

        line = f"plain, {prompt!r}"
        if self.style == "chat":
            line = "chat template"
            if self.chat_template_kwargs:
                line += f" with {json.dumps(self.chat_template_kwargs)}"
            if self.date:
                line += f", dated {self.date}"
            if kind != "chat":
                line += f", user turn {prompt!r}"
        if preamble := self.preamble.describe():
            line += f", after the {preamble}"
        return line

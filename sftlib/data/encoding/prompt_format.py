"""How a model was prompted in training, saved beside its weights so that inference can do the same."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from sftlib.data.encoding.plain import squad_prompt
from sftlib.data.encoding.preamble import Preamble
from sftlib.data.example import Kind
from sftlib.errors import InputError
from sftlib.settings.sources import COLUMN_KEYS

FILE_NAME = "prompt_format.json"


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
    longest: int | None = None  # of the sequences that it was trained on
    # What the training rows had in common.
    system: str | None = None
    system_role: str = "system"
    tools: tuple[dict[str, Any], ...] = ()
    # The flags of these names, where the run was given them.
    format: str = "auto"
    prompt_column: str | None = None
    response_column: str | None = None
    ignore_field: tuple[str, ...] = ()
    max_length: int | None = None
    windows: bool = False  # --overlong windows

    @property
    def preamble(self) -> Preamble:
        return Preamble(system=self.system, system_role=self.system_role, tools=self.tools)

    def with_preamble(self, preamble: Preamble) -> Self:
        return dataclasses.replace(self, system=preamble.system, system_role=preamble.system_role, tools=preamble.tools)

    def encodes_like(self, other: Self) -> bool:
        """Whether the two agree in all that a run may take from an earlier one."""
        names = ("style", "chat_template_kwargs", "date", "closes_reasoning", *COLUMN_KEYS)
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def save(self, folder: str | os.PathLike[str]) -> None:
        text = json.dumps(dataclasses.asdict(self), indent=2)
        Path(folder, FILE_NAME).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if saved["style"] not in ("plain", "chat"):
            raise ValueError(f"unknown style {saved['style']!r}")
        values: dict[str, Any] = {"closes_reasoning": False, "greedy": saved.get("kind") == "squad"}  # as in format 1
        values |= saved | {name: tuple(saved.get(name, ())) for name in ("stop_token_ids", "tools", "ignore_field")}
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
            prompt = squad_prompt("{context}", "{question}")

        if self.style == "plain":
            if kind == "squad":
                prompt += " Answer:"
            line = f"plain, {prompt!r}"
        else:
            line = self._describe_template()
            if kind != "chat":
                line += f", user turn {prompt!r}"
        preamble = self.preamble.describe()
        if preamble:
            line += f", after the {preamble}"
        return line

    def _describe_template(self) -> str:
        words = "chat template"
        if self.chat_template_kwargs:
            words += f" with {json.dumps(self.chat_template_kwargs)}"
        if self.date:
            words += f", dated {self.date}"
        return words

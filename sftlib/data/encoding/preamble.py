"""The system prompt and the tools that come before a prompt: finding those that examples share, and adding them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from sftlib.data.encoding.turns import as_messages
from sftlib.data.example import Example

_ROLES = ("system", "developer")
_SHOWN_CHARACTERS = 80


@dataclass(frozen=True, kw_only=True)
class Preamble:
    system: str | None = None
    system_role: str = "system"
    tools: tuple[dict[str, Any], ...] = ()
    overrides: bool = False  # whether `system` also replaces an example's own

    @classmethod
    def of(cls, example: Example) -> Self:
        if example.messages and (first := example.messages[0])["role"] in _ROLES:
            return cls(system=first["content"] or None, system_role=first["role"], tools=example.tools)
        return cls(system=example.system or None, tools=example.tools)

    def with_system(self, system: str | None) -> Self:
        """With the user's own system prompt, if there is one. The empty text asks for none."""
        return self if system is None else replace(self, system=system or None, overrides=True)

    def added_to(self, example: Example) -> Example:
        if example.kind in ("text", "tokens") or self == NO_PREAMBLE:
            return example
        example = replace(example, tools=example.tools or self.tools)
        has_turn = bool(example.messages) and example.messages[0]["role"] in _ROLES
        if (has_turn or example.system) and not self.overrides:
            return example
        if example.kind != "chat":
            if self.system_role == "system" or not self.system:
                return replace(example, system=self.system)
            example = replace(example, kind="chat", messages=tuple(as_messages(replace(example, system=None))))
        opening = [{"role": self.system_role, "content": self.system}] if self.system else []
        return replace(example, messages=(*opening, *example.messages[has_turn:]))

    def describe(self) -> str:
        """Such as "system prompt 'Be brief' and 2 tools"."""
        parts, text = [], self.system or ""
        if text:
            cut = text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
            parts.append(f"{self.system_role} prompt {cut!r}")
        if self.tools:
            parts.append(f"{len(self.tools)} tool{'s' * (len(self.tools) > 1)}")
        return " and ".join(parts)


NO_PREAMBLE = Preamble()


def in_common(preambles: Iterable[Preamble]) -> Preamble:
    """The system prompt if all have the same, and likewise the tools. It reads no further once neither is left."""
    shared = None
    for other in preambles:
        shared = shared or other
        if (other.system, other.system_role) != (shared.system, shared.system_role):
            shared = Preamble(tools=shared.tools)
        if other.tools != shared.tools:
            shared = replace(shared, tools=())
        if not shared.system and not shared.tools:
            return NO_PREAMBLE
    return shared or NO_PREAMBLE

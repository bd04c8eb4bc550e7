"""The system prompt and the tools that come before a prompt: finding those that examples share, and adding them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sftlib.console import shortened
from sftlib.data.encoding.turns import as_messages
from sftlib.data.example import SYSTEM_ROLES, Example

_SHOWN_CHARACTERS = 80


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
            text = shortened(self.system, _SHOWN_CHARACTERS)
            parts.append(f"{self.system_role} prompt {text!r}")
        if self.tools:
            noun = "tool" if len(self.tools) == 1 else "tools"
            parts.append(f"{len(self.tools)} {noun}")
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

"""The one type that every data format is adapted to, and what it becomes once encoded."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Kind = Literal["squad", "pairs", "chat", "text", "tokens"]

# The fields of `Example` that each kind may set, besides `id`.
FIELDS_OF = {
    "squad": ("passage", "prompt", "response", "system", "references", "answer_start", "chat_template_kwargs"),
    "pairs": ("prompt", "response", "system", "chat_template_kwargs"),
    "chat": ("messages", "tools", "chat_template_kwargs"),
    "text": ("response",),
    "tokens": ("sequences",),
}

SYSTEM_ROLES = ("system", "developer")
LONGEST_LABEL = 80  # characters
NO_ANSWER = "unanswerable"  # the target of a SQuAD v2.0 question that has no answer


class BadRow(Exception):
    """A row that cannot be used. The message names the field and the fix; whoever reads the row adds its place."""


class LeftOut(BadRow):
    """A sound row that its own data says not to train on. It is counted, and never stops a run."""


class TokenSequence(NamedTuple):
    """Whole, unshifted ids. The mask is true on each token that the model must produce, so never on the first."""

    input_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]

    @property
    def example(self) -> int:
        return 0

    def as_json(self) -> dict[str, list[int]]:
        """As the `tokens` format reads it."""
        return {"input_ids": self.input_ids.tolist(), "loss_mask": self.loss_mask.astype(int).tolist()}


class NumberedSequence(TokenSequence):
    """One that knows which of a step's examples it belongs to, so that its loss can be told apart after packing."""

    _example: int

    @classmethod
    def of(cls, input_ids: NDArray[np.int32], loss_mask: NDArray[np.bool_], example: int) -> "NumberedSequence":
        sequence = cls(input_ids, loss_mask)
        sequence._example = example
        return sequence

    @property
    def example(self) -> int:
        return self._example


class PairedSequence(NumberedSequence):
    """One side of a preference pair. In pair `n`, the chosen reply has the number `2n`, and the rejected `2n + 1`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    """One row of data. `kind` says which fields are set.

    squad   `passage`, `prompt` (the question), `response`, and where the row has them `references` and `answer_start`
    pairs   `prompt`, `response`, and `system` where the row has one
    chat    `messages` and `tools`
    text    `response`
    tokens  `sequences`, which a format of your own gives as `{"input_ids", "loss_mask"}`

    The first three may set `chat_template_kwargs`: variables for the chat template that hold for this row alone.

    A message is `{"role", "content"}` with role system, developer, user, assistant or tool, and text content. An
    assistant's may add `reasoning_content`, `weight` (0 for no loss) and `tool_calls`, each
    `{"type": "function", "function": {"name", "arguments": <object>}}` with its `id` if it has one. A tool's may add
    `name` and `tool_call_id`.
    """

    kind: Kind
    id: str | None = None
    system: str | None = None
    passage: str = ""
    prompt: str = ""
    response: str = ""
    references: tuple[str, ...] = ()  # every accepted answer; none for an unanswerable question
    answer_start: int | None = None  # in characters of `passage`, as the row gives it; may be wrong
    messages: tuple[dict[str, Any], ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    sequences: tuple[Any, ...] = ()  # each a TokenSequence, once it is read
    chat_template_kwargs: dict[str, Any] | None = None
    choices: tuple[tuple[str, str], ...] = ()  # that sftlib has put in the prompt, each as its label and its text
    rejected: "Example | None" = None  # in a preference pair, the same prompt with the worse reply


@dataclass(frozen=True, kw_only=True, slots=True)
class EvalPrompt:
    """What generation is scored on: an example up to a reply. Its prompt is never cut with the answer's help."""

    id: str
    kind: Kind
    prompt: str  # as a person would read it in a table: the question, or the last user turn
    prompt_ids: NDArray[np.int32]  # whole, even where that is too long to run
    references: tuple[str, ...]
    windows: tuple[NDArray[np.int32], ...] = ()  # the prompt on each window of a passage that is read in windows
    tools: tuple[dict[str, Any], ...] = ()
    calls: tuple[dict[str, Any], ...] = ()  # that the reference makes, each a `name` and `arguments`
    is_last: bool = True  # false for an earlier turn of a chat, which is scored because it calls a tool
    is_unspaced: bool = False  # whether its passage is in a script with no spaces between words
    choices: tuple[str, ...] = ()  # the replies that it can have, spelt as its reference is: by label or by text
    chat_template_kwargs: dict[str, Any] | None = None
    source: str = ""
    place: str = ""

    @property
    def to_run(self) -> tuple[NDArray[np.int32], ...]:
        return self.windows or (self.prompt_ids,)

    @property
    def longest(self) -> int:
        return max(map(len, self.to_run))


def trained_replies(example: Example) -> list[int]:
    """Return the indices of the messages that carry loss. A reply that opens the chat has no prompt, and is history."""
    return [
        index
        for index, message in enumerate(example.messages)
        if index > 0 and message["role"] == "assistant" and message.get("weight", 1)
    ]


def last_user_text(chat: Example) -> str:
    for message in reversed(chat.messages):
        if message["role"] == "user":
            return message["content"]
    return ""


def reply_text(example: Example) -> str:
    """Return the last reply's text, which is empty for a chat that ends on another turn."""
    if not example.messages:
        return example.response
    last = example.messages[-1]
    return last["content"] if last["role"] == "assistant" else ""


def asked_text(example: Example) -> str:
    """Return all the text that comes before the last reply, a part to a line."""
    messages = example.messages
    if messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    parts = [example.system, example.passage, example.prompt, *(message["content"] for message in messages)]
    return "\n".join(filter(None, parts))


def choice_replies(example: Example) -> tuple[str, ...]:
    """Return the choices' labels or their texts, whichever the example's reply is one of."""
    reply = reply_text(example).strip()
    spellings = [tuple(dict.fromkeys(part.strip() for part in parts)) for parts in zip(*example.choices, strict=True)]
    return next((replies for replies in spellings if reply in replies), ())


def short_reply(example: Example) -> str:
    """Return the example's one reply if it could be a label, or else the empty text."""
    if example.kind in ("text", "tokens") or example.choices or example.rejected:
        return ""
    if example.messages:
        last = example.messages[-1]
        if len(trained_replies(example)) != 1 or last.get("tool_calls") or last.get("reasoning_content"):
            return ""
    reply = reply_text(example).strip()
    return reply if len(reply) <= LONGEST_LABEL and "\n" not in reply else ""

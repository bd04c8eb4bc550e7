"""Examples to token sequences."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from sftlib.data.encoding.plain import plain_prompt, plain_target
from sftlib.data.encoding.prompt_format import PromptFormat
from sftlib.data.encoding.tokens import Tokens
from sftlib.data.example import BadRow, Example, Question, TokenSequence
from sftlib.settings.data import DataSettings


@dataclass(frozen=True, slots=True)
class Encoded:
    sequences: tuple[TokenSequence, ...]  # none for an overlong example that is not to be truncated
    length: int  # of the longest sequence, before any cut
    truncated: bool = False


class Encoder:
    """Turns examples into sequences whose targets follow the tokens that inference gives.

    A chat template that prints today's date is given `date` (ISO; default today), and `prompt_format.date` records
    it. To get the same ids and fingerprint on a later day, a resumed run passes its checkpoint's `PromptFormat.date`.
    """

    def __init__(
        self, tokenizer: Any, settings: DataSettings, max_length: int, *, offline: bool = False, date: str | None = None
    ) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self._tokens = Tokens(tokenizer)
        self.stop_token_ids: tuple[int, ...] = (tokenizer.eos_token_id,)
        self.prompt_format = PromptFormat(
            style="plain", prompt_template=settings.prompt_template, stop_token_ids=self.stop_token_ids
        )
        self.fingerprint = hashlib.sha256(
            repr((sorted(tokenizer.get_vocab().items()), max_length)).encode()
        ).hexdigest()

    def encode(self, examples: list[Example]) -> list[Encoded | BadRow]:
        prompts = self._tokens.prompts([plain_prompt(example) for example in examples])
        targets = self._tokens.continuations(prompts, [plain_target(example) for example in examples])
        results: list[Encoded | BadRow] = []
        for prompt, target in zip(prompts, targets, strict=True):
            ids = np.array([*self._tokens.start, *prompt, *target, *self.stop_token_ids], np.int32)
            mask = np.arange(len(ids)) >= len(self._tokens.start) + len(prompt)
            results.append(Encoded((TokenSequence(ids, mask),) if len(ids) <= self.max_length else (), len(ids)))
        return results

    def questions(self, examples: list[Example]) -> list[Question | None]:
        return [
            Question(
                id=example.id or "",
                kind=example.kind,
                prompt=example.prompt,
                prompt_ids=np.array(self.prompt_ids(example), np.int32),
                references=example.references if example.kind == "squad" else (example.response,),
            )
            for example in examples
        ]

    def prompt_ids(self, example: Example) -> list[int]:
        return self._tokens.start + self._tokens.of([plain_prompt(example)])[0]

    def reply_text(self, generated_ids: list[int]) -> str:
        return self.tokenizer.decode(generated_ids, skip_special_tokens=True).strip()

"""Hand a reply's text on while it is being generated."""

from collections.abc import Callable, Collection
from typing import Any

from transformers.generation import BaseStreamer


class Streamer(BaseStreamer):
    """Unlike transformers' TextStreamer, it does not wait for a space, and keeps special tokens other than stops."""

    def __init__(self, tokenizer: Any, stops: Collection[int], write: Callable[[str], object]) -> None:
        self.tokenizer, self.stops, self.write = tokenizer, stops, write
        self._ids: list[int] | None = None  # until the prompt, which comes first, has passed
        self._written = 0

    def put(self, value: Any) -> None:
        new = [token for token in value.flatten().tolist() if token not in self.stops]
        self._ids = [] if self._ids is None else self._ids + new
        self._flush(self._text().rstrip("\ufffd").rstrip())  # the next token may complete a character

    def end(self) -> None:
        self._flush(self._text())

    def _text(self) -> str:
        return self.tokenizer.decode(self._ids, clean_up_tokenization_spaces=False).strip()

    def _flush(self, text: str) -> None:
        if len(text) > self._written:
            self.write(text[self._written :])
            self._written = len(text)

"""Text to ids, in batches: prompts exactly as inference tokenizes them, and targets as their continuations."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sftlib.data.encoding.prompt_format import QUESTION_LABEL

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A target is tokenized behind this many of its prompt's last tokens, which is all that decides how it starts.
_CONTEXT_TOKENS = 3
# Stand-ins for a prompt whose last token would merge with the target's first. No token spans all of these joins.
_NEUTRAL_CONTEXTS = ("\n", "a", "0", ".")

# The tokenizer holds some 200 bytes for each character, so a text of more than two such pieces goes through in pieces.
_PIECE = 250_000
_PIECE_PER_TOKEN = 8  # so that a piece holds all that --max-length could keep


def start_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """What the tokenizer puts before a prompt, such as BOS. An end token that it appends is no part of one."""
    bare, with_special = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    if not bare or bare[0] not in with_special:
        return []
    return with_special[: with_special.index(bare[0])]


class Tokens:
    """A tokenizer's batch calls. Make it after the last token has been added to the tokenizer."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self.tokenizer = tokenizer
        self._max_length = max_length
        self._piece = max(_PIECE, _PIECE_PER_TOKEN * max_length)
        self._last_pieces: dict[str, list[int]] = {}  # the questions on a long passage are mostly neighbours
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self.start = start_ids(tokenizer)
        self._label = self.encode([QUESTION_LABEL])[0] if self._label_is_a_word() else []

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with nothing added."""
        if not texts:
            return []
        if max(map(len, texts)) > 2 * self._piece:
            return [self._encode_long(text) for text in texts]
        return self.encode_exactly(texts)

    def _encode_long(self, text: str) -> list[int]:
        """Ids may differ at the cuts between pieces, so they are only good for a text that is far too long to run."""
        if len(text) <= 2 * self._piece:
            return self.encode_exactly([text])[0]
        ids: list[int] = []
        known, self._last_pieces = self._last_pieces, {}
        for piece in re.findall(rf"(?s).{{1,{self._piece}}}\S{{0,100}}", text):
            self._last_pieces[piece] = known.get(piece) or self.encode_exactly([piece])[0]
            ids += self._last_pieces[piece]
        if len(ids) <= 2 * self._max_length:
            return self.encode_exactly([text])[0]
        return ids

    def encode_exactly(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        # transformers leaves the options of its last call on the backend.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def prompts(self, texts: list[str]) -> list[list[int]]:
        """The same as `encode`, but a passage that several prompts share is tokenized once.

        A passage is tokenized with its " Question:", and each prompt from that label on. If the label has the same
        ids behind the passage as alone, what comes before them is the passage's for all: no token crosses a word.
        """
        if not self._label:
            return self.encode(texts)
        heads = [text.rpartition(QUESTION_LABEL)[0] for text in texts]  # empty for a prompt with no label
        shared = [head for head, count in Counter(heads).items() if head and count > 1]
        head_ids = {}
        for head, ids in zip(shared, self.encode([head + QUESTION_LABEL for head in shared]), strict=True):
            if ids[-len(self._label) :] == self._label:
                head_ids[head] = ids[: -len(self._label)]
        rests = [text[len(head) :] if head in head_ids else text for text, head in zip(texts, heads, strict=True)]
        return [head_ids.get(head, []) + ids for head, ids in zip(heads, self.encode(rests), strict=True)]

    def chat_prompts(self, texts: list[str], marker: str) -> list[list[int]]:
        """The same as `encode` for the prompts of one chat, but the history that they repeat is tokenized once.

        No token crosses the start of `marker`, an added token that ends each turn. The last prompt proves that.
        """
        split = []
        known: dict[str, str] = {}
        for text in texts:
            head, *rest = text.split(marker)
            split.append((head, [known.setdefault(part, part) for part in rest]))
        heads = list({head for head, _ in split})
        head_ids = dict(zip(heads, self.encode(heads), strict=True))
        part_ids = dict(zip(known, self.encode([marker + part for part in known]), strict=True))
        prompts = [list(itertools.chain(head_ids[head], *map(part_ids.__getitem__, rest))) for head, rest in split]
        if prompts[-1:] == self.encode(texts[-1:]):
            return prompts
        return [self.encode([text])[0] for text in texts]

    def continuations(self, prompts: list[list[int]], texts: list[str]) -> list[list[int]]:
        """The ids that spell each text after its prompt's ids, which stay as they are.

        Tokenizing a target alone would be wrong where the tokenizer puts a space before a text, and tokenizing it
        with its prompt would be wrong where a token spans the join: "Answer: " + "Paris" has the token " Paris".
        """
        ends = [tuple(prompt[-_CONTEXT_TOKENS:]) for prompt in prompts]
        # Many prompts end alike, so each end is decoded, and tokenized again by itself, only once.
        end_texts = {end: self.decode(end) for end in set(ends)}
        end_ids = dict(zip(end_texts, self.encode(list(end_texts.values())), strict=True))
        joined = self.encode([end_texts[end] + text for end, text in zip(ends, texts, strict=True)])

        result = []
        for end, text, ids in zip(ends, texts, joined, strict=True):
            before = end_ids[end]
            if ids[: len(before)] == before:
                result.append(ids[len(before) :])
            else:  # a token spans the join
                result.append(self._after_neutral_context(text))
        return result

    def _after_neutral_context(self, text: str) -> list[int]:
        """The ids of a text that continues another, with no token across the join."""
        for context in _NEUTRAL_CONTEXTS:
            before, ids = self.encode([context, context + text])
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode([text])[0]

    def _label_is_a_word(self) -> bool:
        """Whether the tokenizer splits text on both sides of the question's label before it looks for tokens."""
        if self._backend is None or self._backend.pre_tokenizer is None:
            return False
        words = self._backend.pre_tokenizer.pre_tokenize_str(f"a{QUESTION_LABEL} b")
        word_ends = {end for _, (_, end) in words}  # in characters
        return 1 in word_ends and 1 + len(QUESTION_LABEL) in word_ends

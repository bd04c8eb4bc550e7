"""Text to ids, in batches: prompts exactly as inference tokenizes them, and targets as their continuations."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sftlib.data.encoding.plain import QUESTION_LABEL

# A target is tokenized behind this many of its prompt's last tokens, which is all that decides how it starts.
_CONTEXT_TOKENS = 3
# Stand-ins for a prompt whose last token would merge with the target's first. No token spans all of these joins.
_NEUTRAL_CONTEXTS = ("\n", "a", "0", ".")


class Tokens:
    """A tokenizer's batch calls. Make it after the last token has been added to the tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # What the tokenizer puts before a prompt. An end token that it appends is no part of one.
        bare, whole = self.of(["a"])[0], tokenizer.encode("a")
        self.start: list[int] = whole[: whole.index(bare[0])] if bare and bare[0] in whole else []
        self._splits_at_label = self._label_is_a_word()

    def start_before(self, ids: list[int]) -> list[int]:
        """What to put before a plain text: nothing if the text itself spells the tokenizer's start token."""
        return [] if ids[: len(self.start)] == self.start else self.start

    def of(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with nothing added."""
        if not texts:
            return []
        if self._backend is None:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        # transformers leaves the options of its last call on the backend.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def prompts(self, texts: list[str]) -> list[list[int]]:
        """The same as `of`, but a passage that several prompts share is tokenized once.

        The first prompt on a passage is tokenized whole, and every one from its " Question:" on. If the first ends
        with its own question's ids, what comes before them is the passage's ids for all: no token crosses a word.
        """
        if not self._splits_at_label:
            return self.of(texts)
        heads = [text[: max(text.rfind(QUESTION_LABEL), 0)] for text in texts]
        counts = Counter(heads)
        shared = [row for row, head in enumerate(heads) if head and counts[head] > 1]
        tails = dict(zip(shared, self.of([texts[row][len(heads[row]) :] for row in shared]), strict=True))
        firsts = {heads[row]: row for row in reversed(shared)}
        passages = {}
        for (head, row), ids in zip(firsts.items(), self.of([texts[row] for row in firsts.values()]), strict=True):
            if ids[-len(tails[row]) :] == tails[row]:
                passages[head] = ids[: -len(tails[row])]
        others = iter(self.of([text for text, head in zip(texts, heads, strict=True) if head not in passages]))
        return [passages[head] + tails[row] if head in passages else next(others) for row, head in enumerate(heads)]

    def continuations(self, prompts: list[list[int]], texts: list[str]) -> list[list[int]]:
        """The ids that spell each text after its prompt's ids, which stay as they are.

        Tokenizing a target alone would be wrong where the tokenizer puts a space before a text, and tokenizing it
        with its prompt would be wrong where a token spans the join: "Answer: " + "Paris" has the token " Paris".
        """
        ends = [tuple(prompt[-_CONTEXT_TOKENS:]) for prompt in prompts]
        spelt = {end: self.text(end) for end in set(ends)}
        alone = dict(zip(spelt, self.of(list(spelt.values())), strict=True))
        contexts = [(spelt[end], alone[end]) for end in ends]
        joined = self.of([context + text for (context, _), text in zip(contexts, texts, strict=True)])
        return [
            ids[len(before) :] if ids[: len(before)] == before else self._apart(text)
            for ids, (_, before), text in zip(joined, contexts, texts, strict=True)
        ]

    def _apart(self, text: str) -> list[int]:
        for context in _NEUTRAL_CONTEXTS:
            before, ids = self.of([context, context + text])
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        return self.of([text])[0]

    def _label_is_a_word(self) -> bool:
        """Whether the tokenizer splits text on both sides of the question's label before it looks for tokens."""
        if self._backend is None or self._backend.pre_tokenizer is None:
            return False
        words = self._backend.pre_tokenizer.pre_tokenize_str(f"a{QUESTION_LABEL} b")
        return {1, 1 + len(QUESTION_LABEL)} <= {end for _, (_, end) in words}

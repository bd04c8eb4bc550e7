"""A source's encoded examples on disk. They are read as they are asked for, so memory does not grow with the tokens.

facts.bin   a record of `FACTS` for each example
tokens.bin  its sequences as int32: each is its length and then its ids, of which the targets are inverted (~id)
texts.bin   its place within its file, a zero byte, and its value of the --balance-by field
"""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from sftlib.data.corpus.selection import PROMPT_KEYS, Keys
from sftlib.data.encoding.encoder import Encoded
from sftlib.data.example import TokenSequence

FACTS = np.dtype(
    [
        ("group_key", "<u8"),  # this and the next three are its `Keys`
        ("question_key", "<u8"),
        ("prompt_keys", "<u8", PROMPT_KEYS),
        ("has_passage", "?"),
        ("balance_key", "<u8"),
        ("row", "<i8"),  # in the source, from 1
        ("origin", "<i4"),  # which of the source's files
        ("digest", "<u8"),  # a checksum of the ids and masks
        ("length", "<i8"),  # as the encoder reports it, also when overlong
        ("truncated", "?"),
        ("longest", "<i4"),  # of the kept sequences; 0 when overlong
        ("tokens", "<i4"),
        ("target_tokens", "<i4"),
        ("in_tokens", "<i8", 2),  # its start and its end in that file, in bytes
        ("in_texts", "<i8", 2),
    ]
)
_FILES = ("facts", "tokens", "texts")
_CHUNK = 512  # examples that are read at once


class EncodedRow(NamedTuple):
    number: int
    origin: int
    place: str
    balance_value: str
    keys: Keys
    encoded: Encoded  # an overlong example has no sequence, but keeps its row, as it can be scored


class Block(NamedTuple):
    """Some examples as the three files have them, with positions counted from the block's start."""

    facts: np.ndarray
    tokens: bytes
    texts: bytes

    @classmethod
    def of(cls, rows: list[EncodedRow]) -> "Block":
        facts, ids, masks, texts = [], bytearray(), bytearray(), bytearray()
        for number, origin, place, value, keys, (sequences, length, truncated, _) in rows:
            # A data set's fingerprint is made of the digests and stored in checkpoints, so their bytes must not change.
            digest = xxhash.xxh3_64()
            ids_start, texts_start, longest, tokens, targets = len(ids), len(texts), 0, 0, 0
            for sequence, mask in sequences:
                counted = len(sequence).to_bytes(4, "little") + sequence.astype("<i4", copy=False).tobytes()
                flags = mask.tobytes()
                digest.update(counted + flags)
                ids += counted
                masks += b"\0" + flags
                longest, tokens, targets = max(longest, len(flags)), tokens + len(flags), targets + flags.count(1)
            texts += f"{place}\0{value}".encode()
            whence = xxhash.xxh3_64_intdigest(value.encode()), number, origin
            sizes = length, truncated and tokens > 0, longest, tokens, targets
            facts.append((*keys, *whence, digest.intdigest(), *sizes, (ids_start, len(ids)), (texts_start, len(texts))))
        flat = np.frombuffer(ids, "<i4")
        np.invert(flat, out=flat, where=np.frombuffer(masks, np.bool_))
        return cls(np.array(facts, FACTS), bytes(ids), bytes(texts))

    def append_to(self, folder: Path) -> None:
        facts = self.facts.copy()
        for name, content in (("tokens", self.tokens), ("texts", self.texts)):
            with (folder / f"{name}.bin").open("ab") as file:
                facts[f"in_{name}"] += file.tell()
                file.write(content)
        with (folder / "facts.bin").open("ab") as file:
            file.write(facts.tobytes())


class Table:
    """It keeps its files open, so a run goes on if someone deletes the cache."""

    def __init__(self, folder: Path) -> None:
        self._files = {name: os.open(folder / f"{name}.bin", os.O_RDONLY) for name in _FILES}
        for descriptor in self._files.values():
            weakref.finalize(self, os.close, descriptor)
        self._count = os.fstat(self._files["facts"]).st_size // FACTS.itemsize

    def __len__(self) -> int:
        return self._count

    def column(self, name: str) -> np.ndarray:
        """Return one of the `FACTS` for every example."""
        values = np.empty(len(self), FACTS[name])
        for start in range(0, len(self), _CHUNK):
            values[start : start + _CHUNK] = self._facts(start, _CHUNK)[name]
        return values

    def sequences(self, index: int) -> tuple[TokenSequence, ...]:
        stored = np.frombuffer(self._read("tokens", *self._facts(index)["in_tokens"][0]), "<i4")
        sequences = []
        while len(stored):
            ids, stored = stored[1 : 1 + stored[0]], stored[1 + stored[0] :]
            sequences.append(TokenSequence(np.maximum(ids, ~ids), ids < 0))
        return tuple(sequences)

    def texts(self, index: int) -> tuple[int, str, str]:
        """Return the number of an example's file, its place in there, and its value of the --balance-by field."""
        (facts,) = self._facts(index)
        place, _, value = self._read("texts", *facts["in_texts"]).decode().partition("\0")
        return int(facts["origin"]), place, value

    def targets(self, is_chosen: NDArray[np.bool_]) -> Iterator[NDArray[np.int32]]:
        """Yield the ids of the chosen examples' targets, a chunk at a time."""
        for start in range(0, len(self), _CHUNK):
            starts, ends = self._facts(start, _CHUNK)["in_tokens"].T
            stored = np.frombuffer(self._read("tokens", starts[0], ends[-1]), "<i4")
            is_wanted = np.repeat(is_chosen[start : start + len(starts)], (ends - starts) // stored.itemsize)
            yield ~stored[is_wanted & (stored < 0)]

    def _facts(self, start: int, count: int = 1) -> np.ndarray:
        return np.frombuffer(self._read("facts", start * FACTS.itemsize, (start + count) * FACTS.itemsize), FACTS)

    def _read(self, name: str, start: int, end: int) -> bytes:
        return os.pread(self._files[name], end - start, start)

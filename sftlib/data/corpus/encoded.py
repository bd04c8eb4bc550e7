"""One source, encoded into the cache: all its usable rows, before any are chosen for training or validation.

facts.bin     a record of `FACTS` for each example
tokens.bin    its sequences as int32: each is its length and then its ids, of which the targets are inverted (~id)
texts.bin     its place within its file, its value of the --balance-by field and its short reply, as a JSON list
reading.json  what was learnt while reading, so that every start reports the same
"""

import dataclasses
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from sftlib.console import counting_rows
from sftlib.data.corpus.cache import cached
from sftlib.data.corpus.groups import Starts
from sftlib.data.corpus.selection import PROMPT_KEYS, Keys, content_key, keys_of
from sftlib.data.corpus.workers import map_batches
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.encoder import Encoded
from sftlib.data.encoding.limits import TemplateTooSlow, characters
from sftlib.data.encoding.prompt_format import Preamble, in_common
from sftlib.data.example import BadRow, Example, Kind, LeftOut, TokenSequence, short_reply
from sftlib.data.formats.reader import BadRows, ExampleReader, Item, UnusableRows
from sftlib.data.readers.rows import Remarks, split_place
from sftlib.errors import InputError

FACTS = np.dtype(
    [
        ("group_key", "<u8"),  # this and the next three are its `Keys`
        ("question_key", "<u8"),
        ("prompt_keys", "<u8", PROMPT_KEYS),
        ("has_passage", "?"),
        ("balance_key", "<u8"),
        ("reply_key", "<u8"),  # of its `short_reply`, and else 0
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
PART = ", part "  # after the place of a long text, and before the number of one of its parts
_FILES = ("facts", "tokens", "texts")
_CHUNK = 512  # examples that are read at once


# A batch ends at whichever comes first. While it works, the tokenizer holds about 100 bytes for each token.
BATCH_ROWS = 512
BATCH_CHARACTERS = 500_000

# These choose among encoded rows, or are in a fingerprint. Any other setting is part of the cache's key.
_NOT_IN_KEY = (
    *("data", "data_weights", "split", "val_data", "val_split", "val_fraction"),
    *("max_train", "max_val", "on_bad_row", "overlong", "labels"),
)


class EncodedRow(NamedTuple):
    number: int
    origin: int
    place: str
    balance_value: str
    short_reply: str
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
        for number, origin, place, value, reply, keys, (sequences, length, truncated, _) in rows:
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
            texts += json.dumps([place, value, reply]).encode()
            reply_key = xxhash.xxh3_64_intdigest(reply.encode()) if reply else 0
            whence = xxhash.xxh3_64_intdigest(value.encode()), reply_key, number, origin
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


class Texts(NamedTuple):
    origin: int  # the number of the example's file
    place: str  # in there
    balance_value: str
    short_reply: str


class Table:
    """Reads examples as they are asked for. Its files stay open, so a run goes on if someone deletes the cache."""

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

    def texts(self, index: int) -> Texts:
        (facts,) = self._facts(index)
        return Texts(int(facts["origin"]), *json.loads(self._read("texts", *facts["in_texts"])))

    def targets(self, is_chosen: NDArray[np.bool_]) -> Iterator[NDArray[np.int32]]:
        """Yield the ids of the chosen examples' targets, a chunk at a time."""
        for stored, offsets, is_wanted in self._chunks(is_chosen):
            yield ~stored[np.repeat(is_wanted, np.diff(offsets)) & (stored < 0)]

    def starts(self, is_chosen: NDArray[np.bool_]) -> Iterator[Starts]:
        """Yield how the chosen examples start, a chunk at a time."""
        for stored, offsets, is_wanted in self._chunks(is_chosen):
            offsets = offsets[:-1][is_wanted]
            yield Starts.of(np.maximum(stored, ~stored), offsets + 1, stored[offsets])

    def _chunks(self, is_chosen: NDArray[np.bool_]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield a chunk's stored tokens, the bounds of its examples in them, and which of those are chosen."""
        for start in range(0, len(self), _CHUNK):
            is_wanted = is_chosen[start : min(start + _CHUNK, len(self))]
            if is_wanted.any():
                starts, ends = self._facts(start, _CHUNK)["in_tokens"].T
                stored = np.frombuffer(self._read("tokens", starts[0], ends[-1]), "<i4")
                yield stored, (np.append(starts, ends[-1]) - starts[0]) // stored.itemsize, is_wanted

    def _facts(self, start: int, count: int = 1) -> np.ndarray:
        return np.frombuffer(self._read("facts", start * FACTS.itemsize, (start + count) * FACTS.itemsize), FACTS)

    def _read(self, name: str, start: int, end: int) -> bytes:
        return os.pread(self._files[name], end - start, start)


class Note(NamedTuple):
    """What is said of a source, apart from the name of its file, which may have moved by the next start."""

    about: int | None  # a position among the source's origins, after which comes its own name
    text: str

    @classmethod
    def of(cls, line: str, names: list[str]) -> "Note":
        name = max(filter(line.startswith, names), key=len, default=None)
        return cls(None, line) if name is None else cls(names.index(name), line.removeprefix(name))

    def line(self, names: list[str]) -> str:
        return self.text if self.about is None else names[self.about] + self.text


class EncodedSource:
    """A source's entry in the cache, which is written first if it is not there."""

    def __init__(self, reader: ExampleReader, encoder: Encoder) -> None:
        self.reader = reader  # for later passes, which then need not inspect the source again
        self.source = reader.source
        self.encoder = encoder
        self.notes = list(self.source.notes)  # so far about its surroundings, such as files not read, so not cached
        self._names = [*self.source.origins, self.source.name]
        self.inputs = _inputs(reader, encoder)
        self._entry = cached(self.inputs, self._write)  # which is not evicted for as long as this object lives
        self.table = Table(self._entry.folder)

        reading = json.loads((self._entry.folder / "reading.json").read_text())
        self.format: str = reading["format"]
        self.kinds: list[Kind] = reading["kinds"]
        self.left_out: int = reading["left_out"]  # rows that their own data says not to train on
        self.notes += [Note(*note).line(self._names) for note in reading["notes"]]
        self.bad = BadRows(reading["bad"], [Note(*note).line(self._names) for note in reading["first_bad"]])
        self.preamble: Preamble | None = None  # what all its rows with a prompt share, if any has one
        if shared := reading["preamble"]:
            self.preamble = Preamble(**shared | {"tools": tuple(shared["tools"])})
        self.has_prose: bool = reading["has_prose"]
        self.has_preferences: bool = reading["has_preferences"]
        self.further_parts: int = len(self.table) - reading["usable"]  # of long texts, beyond one for each
        self.rows_read: int = reading["usable"] + self.bad.count + self.left_out
        self.bad.enforce(reader.settings)  # the entry may have been written under --on-bad-row skip
        if not len(self.table):
            raise UnusableRows(self.bad.why_none_is_left(self.source.name))

    def place(self, index: int) -> str:
        """Return where an example is, such as "train.csv, line 7"."""
        texts = self.table.texts(index)
        return self._names[texts.origin] + texts.place

    def check_unchanged(self) -> None:
        """Refuse, after a pass over the source, what is no longer the content that the cache's key describes."""
        if self.source.fingerprint() != self.inputs["source"]:
            raise InputError(f"{self.source.name} changed while it was in use; run again once it is complete")

    def _write(self, folder: Path) -> None:
        """Encode the source into `folder`. If this raises, the cache keeps none of it."""
        settings, items, outputs = self.reader.settings, self.reader.read(), xxhash.xxh3_128()
        if "outputs" in self.inputs:
            items = _hashed(items, outputs)
        encode = partial(_encode, self.encoder, self.source.origins, settings.has_old_rules)
        bad, remarks, kinds, left_out, preamble = BadRows(), Remarks(), set[Kind](), 0, None
        usable = 0
        with (
            counting_rows(f"Encoding {self.source.name}") as count,
            closing(map_batches(encode, batched(items))) as done,
        ):
            for batch in done:
                kinds |= batch.kinds
                for message in batch.bad:
                    bad.add(message)
                bad.enforce(settings, any_usable=bool(kinds))
                for remark, place in batch.remarks:
                    remarks.add(remark, place)
                left_out += batch.left_out
                usable += batch.usable
                preamble = in_common(filter(None, (preamble, batch.preamble)))
                batch.block.append_to(folder)
                count(batch.usable + len(batch.bad))
        self.check_unchanged()
        if "outputs" in self.inputs and outputs.hexdigest() != self.inputs["outputs"]:
            raise InputError(
                "the format function gave different examples for the same rows, so ranks and resumed runs would "
                "disagree; make its result depend on the row alone"
            )
        notes = [note for note in self.source.notes if note not in self.notes] + remarks.notes()
        reading = {
            "format": self.reader.format,
            "kinds": sorted(kinds),
            "left_out": left_out,
            "usable": usable,
            "has_prose": self.reader.has_prose,
            "has_preferences": self.reader.has_preferences,
            "notes": [Note.of(note, self._names) for note in notes],
            "bad": bad.count,
            "first_bad": [Note.of(message, self._names) for message in bad.first],
            "preamble": preamble and dataclasses.asdict(preamble),
        }
        (folder / "reading.json").write_text(json.dumps(reading))


def _inputs(reader: ExampleReader, encoder: Encoder) -> dict[str, str | None]:
    """Return everything that the encoded rows depend on."""
    names = [field.name for field in dataclasses.fields(reader.settings) if field.name not in _NOT_IN_KEY]
    settings = {name: getattr(reader.settings, name) for name in names}
    inputs = {"source": reader.source.fingerprint(), "encoder": encoder.fingerprint, "date": encoder.prompt_format.date}
    if callable(settings["format"]):
        # Neither a function's name nor its code says what it returns, so it is run and its results are the key.
        outputs = xxhash.xxh3_128()
        with counting_rows(f"Reading {reader.source.name}") as count:
            for _ in _hashed(reader.read(), outputs):
                count(1)
        settings["format"], inputs["outputs"] = reader.format, outputs.hexdigest()
    return inputs | {"settings": repr(settings)}


def _hashed(items: Iterable[Item], checksum: xxhash.xxh3_128) -> Iterator[Item]:
    """Yield the items as they are, each added to `checksum` on its way."""
    for item in items:
        example = item.example
        if isinstance(example, BadRow):
            facts = ascii(str(example))
        else:
            facts = ascii((content_key(example), example.id, example.references, example.answer_start))
        checksum.update(facts.encode())
        yield item


def batched(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield lists that are bounded in rows and in characters, so that long rows do not fill the tokenizer's memory."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        if isinstance(item.example, Example):
            size += characters(item.example)
        if len(batch) >= BATCH_ROWS or size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Batch(NamedTuple):
    """What a worker sends back for one batch of rows."""

    block: Block
    kinds: set[Kind]
    preamble: Preamble | None
    bad: list[str]  # a message for each bad row
    remarks: list[tuple[str, str]]  # each with its row's place
    left_out: int
    usable: int  # rows


def _encode(encoder: Encoder, origins: list[str], has_old_rules: bool, items: list[Item]) -> _Batch:
    """Encode one batch, possibly in a worker process."""
    try:
        results = iter(encoder.encode([item.example for item in items if isinstance(item.example, Example)]))
    except TemplateTooSlow as error:
        place = next((item.place for item in items if item.example is error.example), items[0].place)
        raise InputError(f"{place}: {error}") from None
    kept, bad, remarks = [], [], []
    rows: list[EncodedRow] = []
    origin = 0
    for number, place, example, balance_value in items:
        result = next(results) if isinstance(example, Example) else example
        if isinstance(example, Example) and isinstance(result, Encoded):
            kept.append(example)
            for remark in result.remarks:
                remarks.append((remark, place))
            origin, within = split_place(place, origins, origin)
            keys = keys_of(example, has_old_rules)
            row = EncodedRow(number, origin, within, balance_value, short_reply(example), keys, result)
            is_in_parts = example.kind == "text" and not example.rejected and len(result.sequences) > 1
            rows += _parts_of(row) if is_in_parts else [row]
        elif not isinstance(result, LeftOut):
            bad.append(f"{place}: {result}")
        elif result is not example:  # the reader has counted those that it left out
            remarks.append((str(result), place))
    preamble = in_common(Preamble.of(example) for example in kept if example.kind not in ("text", "tokens"))
    kinds = {example.kind for example in kept}
    return _Batch(Block.of(rows), kinds, preamble, bad, remarks, len(items) - len(kept) - len(bad), len(kept))


def _parts_of(document: EncodedRow) -> Iterator[EncodedRow]:
    """Each part is an example, so that a book does not make one step. With the same keys, they are held out as one."""
    for number, sequence in enumerate(document.encoded.sequences, 1):
        encoded = Encoded((sequence,), len(sequence.input_ids))
        yield document._replace(place=f"{document.place}{PART}{number}", encoded=encoded)

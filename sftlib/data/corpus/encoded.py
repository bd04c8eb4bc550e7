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


class Texts(NamedTuple):
    origin: int  # the number of the example's file
    place: str  # in there
    balance_value: str
    short_reply: str


class _Batch:
    """What a worker sends back for some rows: what they showed, and their examples as the three files have them."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.usable = 0  # rows
        self.kinds = set[Kind]()
        self.preamble: Preamble | None = None
        self.bad: list[str] = []  # a message for each bad row
        self.remarks: list[tuple[str, str]] = []  # each with its row's place
        self._facts = bytearray()  # with positions that count from the batch's start
        self._ids, self._masks, self._texts = bytearray(), bytearray(), bytearray()

    def add(self, row: int, texts: Texts, keys: Keys, encoded: Encoded) -> None:
        """Add one example. An overlong one has no sequence, but keeps its record, as it can be scored."""
        # A data set's fingerprint is made of the digests and stored in checkpoints, so their bytes must not change.
        digest = xxhash.xxh3_64()
        ids_start, texts_start, longest, tokens, targets = len(self._ids), len(self._texts), 0, 0, 0
        for sequence, mask in encoded.sequences:
            counted = len(sequence).to_bytes(4, "little") + sequence.astype("<i4", copy=False).tobytes()
            flags = mask.tobytes()
            digest.update(counted + flags)
            self._ids += counted
            self._masks += b"\0" + flags
            longest, tokens, targets = max(longest, len(flags)), tokens + len(flags), targets + flags.count(1)
        self._texts += json.dumps([texts.place, texts.balance_value, texts.short_reply]).encode()
        reply_key = xxhash.xxh3_64_intdigest(texts.short_reply.encode()) if texts.short_reply else 0
        whence = xxhash.xxh3_64_intdigest(texts.balance_value.encode()), reply_key, row, texts.origin
        sizes = encoded.length, encoded.truncated and tokens > 0, longest, tokens, targets
        positions = (ids_start, len(self._ids)), (texts_start, len(self._texts))
        self._facts += np.array((*keys, *whence, digest.intdigest(), *sizes, *positions), FACTS).tobytes()

    def append_to(self, folder: Path) -> None:
        facts, ids = np.frombuffer(self._facts, FACTS), np.frombuffer(self._ids, "<i4")
        np.invert(ids, out=ids, where=np.frombuffer(self._masks, np.bool_))
        for name, content in (("tokens", self._ids), ("texts", self._texts)):
            with (folder / f"{name}.bin").open("ab") as file:
                facts[f"in_{name}"] += file.tell()
                file.write(content)
        with (folder / "facts.bin").open("ab") as file:
            file.write(self._facts)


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

    def targets(self, indices: NDArray[np.int64]) -> Iterator[NDArray[np.int32]]:
        """Yield the ids of these examples' targets, a chunk at a time."""
        for stored, offsets, is_wanted in self._chunks(indices):
            yield ~stored[np.repeat(is_wanted, np.diff(offsets)) & (stored < 0)]

    def starts(self, indices: NDArray[np.int64]) -> Iterator[Starts]:
        """Yield how these examples start, a chunk at a time."""
        for stored, offsets, is_wanted in self._chunks(indices):
            offsets = offsets[:-1][is_wanted]
            yield Starts.of(np.maximum(stored, ~stored), offsets + 1, stored[offsets])

    def _chunks(self, indices: NDArray[np.int64]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield a chunk's stored tokens, the bounds of its examples in them, and which of those are among `indices`."""
        is_chosen = np.isin(np.arange(len(self)), indices)
        for start in range(0, len(self), _CHUNK):
            is_wanted = is_chosen[start : start + _CHUNK]
            if is_wanted.any():
                starts, ends = self._facts(start, _CHUNK)["in_tokens"].T
                stored = np.frombuffer(self._read("tokens", starts[0], ends[-1]), "<i4")
                yield stored, (np.append(starts, ends[-1]) - starts[0]) // stored.itemsize, is_wanted

    def _facts(self, start: int, count: int = 1) -> np.ndarray:
        return np.frombuffer(self._read("facts", start * FACTS.itemsize, (start + count) * FACTS.itemsize), FACTS)

    def _read(self, name: str, start: int, end: int) -> bytes:
        return os.pread(self._files[name], end - start, start)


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
        self.notes += [self._renamed(note, reading["names"]) for note in reading["notes"]]
        self.bad = BadRows(reading["bad"], [self._renamed(line, reading["names"]) for line in reading["first_bad"]])
        self.preamble: Preamble | None = None  # what all its rows with a prompt share, if any has one
        if shared := reading["preamble"]:
            self.preamble = Preamble(**shared | {"tools": tuple(shared["tools"])})
        self.has_prose: bool = reading["has_prose"]
        self.has_preferences: bool = reading["has_preferences"]
        self.further_parts: int = len(self.table) - reading["usable"]  # of long texts, beyond one for each
        self.rows_read: int = reading["rows"]
        self.left_out: int = self.rows_read - reading["usable"] - self.bad.count  # as their own data says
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

    def _renamed(self, line: str, old_names: list[str]) -> str:
        """Return a cached line with its file's present name, since the data may have moved."""
        old = max(filter(line.startswith, old_names), key=len, default=None)
        return line if old is None else self._names[old_names.index(old)] + line.removeprefix(old)

    def _write(self, folder: Path) -> None:
        """Encode the source into `folder`. If this raises, the cache keeps none of it."""
        settings, items, outputs = self.reader.settings, self.reader.read(), xxhash.xxh3_128()
        if "outputs" in self.inputs:
            items = _hashed(items, outputs)
        encode = partial(_encode, self.encoder, self.source.origins, settings.has_old_rules)
        bad, remarks, kinds, preamble = BadRows(), Remarks(), set[Kind](), None
        rows = usable = 0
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
                rows += batch.rows
                usable += batch.usable
                preamble = in_common(filter(None, (preamble, batch.preamble)))
                batch.append_to(folder)
                count(batch.rows)
        self.check_unchanged()
        if "outputs" in self.inputs and outputs.hexdigest() != self.inputs["outputs"]:
            raise InputError(
                "the format function gave different examples for the same rows, so ranks and resumed runs would "
                "disagree; make its result depend on the row alone"
            )
        reading = {
            "format": self.reader.format,
            "kinds": sorted(kinds),
            "rows": rows,
            "usable": usable,
            "has_prose": self.reader.has_prose,
            "has_preferences": self.reader.has_preferences,
            "names": self._names,
            "notes": [note for note in self.source.notes if note not in self.notes] + remarks.notes(),
            "bad": bad.count,
            "first_bad": bad.first,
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


def _encode(encoder: Encoder, origins: list[str], has_old_rules: bool, items: list[Item]) -> _Batch:
    """Encode one batch, possibly in a worker process."""
    try:
        results = iter(encoder.encode([item.example for item in items if isinstance(item.example, Example)]))
    except TemplateTooSlow as error:
        place = next((item.place for item in items if item.example is error.example), items[0].place)
        raise InputError(f"{place}: {error}") from None
    batch, kept, origin = _Batch(len(items)), [], 0
    for number, place, example, balance_value in items:
        result = next(results) if isinstance(example, Example) else example
        if isinstance(example, Example) and isinstance(result, Encoded):
            kept.append(example)
            batch.remarks += [(remark, place) for remark in result.remarks]
            origin, within = split_place(place, origins, origin)
            keys, reply = keys_of(example, has_old_rules), short_reply(example)
            for suffix, part in _parts_of(example, result):
                batch.add(number, Texts(origin, within + suffix, balance_value, reply), keys, part)
        elif not isinstance(result, LeftOut):
            batch.bad.append(f"{place}: {result}")
        elif result is not example:  # the reader has counted those that it left out
            batch.remarks.append((str(result), place))
    batch.usable = len(kept)
    batch.kinds = {example.kind for example in kept}
    batch.preamble = in_common(Preamble.of(example) for example in kept if example.kind not in ("text", "tokens"))
    return batch


def _parts_of(example: Example, encoded: Encoded) -> Iterator[tuple[str, Encoded]]:
    """Yield a row's examples, each with what follows the row's place.

    A long text has one for each part, so that a book does not make one step. Their equal keys hold them out together.
    """
    if example.kind != "text" or example.rejected or len(encoded.sequences) < 2:
        yield "", encoded
        return
    for number, sequence in enumerate(encoded.sequences, 1):
        yield f"{PART}{number}", Encoded((sequence,), len(sequence.input_ids))

"""One source, encoded into the cache: all its usable rows, before any are chosen for training or validation."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from sftlib.data.corpus.cache import cached
from sftlib.data.corpus.selection import content_key, keys_of
from sftlib.data.corpus.table import Block, EncodedRow, Table
from sftlib.data.corpus.workers import Progress, map_batches
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.encoder import Encoded
from sftlib.data.encoding.limits import TemplateTooSlow, characters
from sftlib.data.encoding.prompt_format import Preamble, in_common
from sftlib.data.example import BadRow, Example, Kind, LeftOut
from sftlib.data.formats.example_reader import BadRows, ExampleReader, Item, UnusableRows
from sftlib.data.readers.row import Remarks, split_place
from sftlib.errors import InputError

# A batch ends at whichever comes first. While it works, the tokenizer holds about 100 bytes for each token.
BATCH_ROWS = 512
BATCH_CHARACTERS = 500_000

# These choose among encoded rows, or are in a fingerprint. Any other setting is part of the cache's key.
_NOT_IN_KEY = (
    *("data", "data_weights", "split", "val_data", "val_split", "val_fraction"),
    *("max_train", "max_val", "on_bad_row", "overlong"),
)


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
    """A source's entry in the cache, which is written first if it is not there.

    Beside the `Table`, reading.json has what was learnt while reading, so that every start reports the same.
    """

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
        self.rows_read = len(self.table) + self.bad.count + self.left_out
        self.bad.enforce(reader.settings)  # the entry may have been written under --on-bad-row skip
        if not len(self.table):
            raise UnusableRows(self.bad.why_none_is_left(self.source.name))

    def place(self, index: int) -> str:
        """Return where an example is, such as "train.csv, line 7"."""
        origin, place, _ = self.table.texts(index)
        return self._names[origin] + place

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
        with Progress(f"Encoding {self.source.name}") as progress, closing(map_batches(encode, batched(items))) as done:
            for batch in done:
                kinds |= batch.kinds
                for message in batch.bad:
                    bad.add(message)
                bad.enforce(settings, any_usable=bool(kinds))
                for remark, place in batch.remarks:
                    remarks.add(remark, place)
                left_out += batch.left_out
                preamble = in_common(filter(None, (preamble, batch.preamble)))
                batch.block.append_to(folder)
                progress.update(len(batch.block.facts) + len(batch.bad))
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
        with Progress(f"Reading {reader.source.name}") as progress:
            for _ in _hashed(reader.read(), outputs):
                progress.update()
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


def _encode(encoder: Encoder, origins: list[str], has_old_rules: bool, items: list[Item]) -> _Batch:
    """Encode one batch, possibly in a worker process."""
    try:
        results = iter(encoder.encode([item.example for item in items if isinstance(item.example, Example)]))
    except TemplateTooSlow as error:
        place = next((item.place for item in items if item.example is error.example), items[0].place)
        raise InputError(f"{place}: {error}") from None
    kept, rows, bad, remarks = [], [], [], []
    origin = 0
    for number, place, example, balance_value in items:
        result = next(results) if isinstance(example, Example) else example
        if isinstance(example, Example) and isinstance(result, Encoded):
            kept.append(example)
            for remark in result.remarks:
                remarks.append((remark, place))
            origin, within = split_place(place, origins, origin)
            rows.append(EncodedRow(number, origin, within, balance_value, keys_of(example, has_old_rules), result))
        elif not isinstance(result, LeftOut):
            bad.append(f"{place}: {result}")
    preamble = in_common(Preamble.of(example) for example in kept if example.kind not in ("text", "tokens"))
    kinds = {example.kind for example in kept}
    return _Batch(Block.of(rows), kinds, preamble, bad, remarks, len(items) - len(kept) - len(bad))

"""One source, encoded into the cache: all its usable rows, before any are chosen for training or validation."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from sftlib.data.corpus.cache import cached
from sftlib.data.corpus.keys import content_key, group_key, prompt_keys, question_key
from sftlib.data.corpus.progress import Progress
from sftlib.data.corpus.tables import INDEX, TOKENS, TokenTable, map_table, token_batch
from sftlib.data.corpus.workers import map_batches
from sftlib.data.encoding import Encoder
from sftlib.data.encoding.encoder import Encoded
from sftlib.data.encoding.limits import TemplateTooSlow, characters
from sftlib.data.encoding.preamble import Preamble, in_common
from sftlib.data.example import BadRow, Example, Kind, LeftOut
from sftlib.data.formats.example_reader import BadRows, ExampleReader, Item, UnusableRows
from sftlib.data.readers.row import Remarks, split_place
from sftlib.errors import InputError

# A batch ends at whichever comes first. While it works, the tokenizer holds about 100 bytes for each token.
BATCH_ROWS = 512
BATCH_CHARACTERS = 500_000

# These choose among encoded rows, or are in the source's fingerprint. Any other setting is part of the cache's key.
NOT_IN_KEY = {
    "data",
    "data_weights",
    "split",
    "val_data",
    "val_split",
    "val_fraction",
    "max_train",
    "max_val",
    "on_bad_row",
}


@dataclass
class Reading:
    """What was learnt while reading a source. It is cached too, so that every start reports the same."""

    name: str
    format: str
    kinds: list[Kind] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    bad: BadRows = field(default_factory=BadRows)
    left_out: int = 0  # rows that their own data says not to train on
    preamble: Preamble | None = None  # what all its rows with a prompt share, if it has any


class EncodedSource:
    """A source's entry in the cache, which is written first if it is not there.

    tokens.arrow has each example's ids and masks, index.arrow its lengths and keys, and reading.json the `Reading`.
    """

    def __init__(self, reader: ExampleReader, encoder: Encoder) -> None:
        source = reader.source
        self.reader = reader  # for later passes, which then need not inspect the source again
        self.source = source
        self.settings = reader.settings
        self.encoder = encoder
        self._opening_notes = list(source.notes)  # about its surroundings, such as files not read, so never cached
        self.inputs = _inputs(reader, encoder)
        self.entries = [cached(self.inputs, self._write)]  # none is evicted for as long as this object lives
        folder = self.entries[0].folder
        self.reading = _load_reading(folder / "reading.json", source.name)
        self.reading.notes[:0] = self._opening_notes
        self.reading.bad.enforce(self.settings)  # the entry may have been written under --on-bad-row skip
        batches = map_table(folder / "index.arrow")
        self.index: pa.Table = batches.read_all()
        sizes = [batches.get_batch(number).num_rows for number in range(batches.num_record_batches)]
        self.tokens = TokenTable(folder / "tokens.arrow", sizes)
        if not len(self):
            raise UnusableRows(self.reading.bad.why_none_is_left(source.name))

    def __len__(self) -> int:
        return self.index.num_rows

    @property
    def rows_read(self) -> int:
        return len(self) + self.reading.bad.count + self.reading.left_out

    @property
    def has_prompts(self) -> bool:
        """Plain text and ready-made tokens are trained on as they are, with no prompt."""
        return any(kind not in ("text", "tokens") for kind in self.reading.kinds)

    def place(self, index: int) -> str:
        """Where an example is, such as "train.csv, line 7". The file's name is today's, though it may have moved."""
        return self.source.origins[self.index["origin"][index].as_py()] + self.index["place"][index].as_py()

    def check_unchanged(self) -> None:
        """After a pass over the source: what was read must be what the cache's key describes."""
        if self.source.fingerprint() != self.inputs["source"]:
            raise InputError(f"{self.source.name} changed while it was in use; run again once it is complete")

    def _write(self, folder: Path) -> None:
        """Encode the source into `folder`. If this raises, the cache keeps none of it."""
        items = self.reader.read()
        reading = Reading(self.source.name, self.reader.format)
        remarks = Remarks()
        outputs = xxhash.xxh3_128()
        has_format_function = "outputs" in self.inputs
        if has_format_function:
            items = _hashed(items, outputs)
        with (
            pa.OSFile(str(folder / "tokens.arrow"), "wb") as token_file,
            pa.OSFile(str(folder / "index.arrow"), "wb") as index_file,
            pa.ipc.new_file(token_file, TOKENS) as tokens,
            pa.ipc.new_file(index_file, INDEX) as index,
            Progress(f"Encoding {self.source.name}") as progress,
            closing(
                map_batches(
                    functools.partial(_encode, self.encoder, self.source.origins, self.settings.has_old_rules),
                    batched(items),
                )
            ) as batches,
        ):
            for batch in batches:
                for message in batch.bad:
                    reading.bad.add(message)
                reading.bad.enforce(self.settings, any_usable=bool(reading.kinds or batch.kinds))
                for remark, place in batch.remarks:
                    remarks.add(remark, place)
                reading.left_out += batch.left_out
                reading.kinds = sorted({*reading.kinds, *batch.kinds})
                reading.preamble = in_common(filter(None, (reading.preamble, batch.preamble)))
                tokens.write_batch(batch.tokens)
                index.write_batch(batch.index)
                progress.advance(batch.index.num_rows + len(batch.bad))
        self.check_unchanged()
        if has_format_function and outputs.hexdigest() != self.inputs["outputs"]:
            raise InputError(
                "the format function gave different examples for the same rows, so ranks and resumed runs would "
                "disagree; make its result depend on the row alone"
            )
        reading.notes = [note for note in self.source.notes if note not in self._opening_notes] + remarks.notes()
        (folder / "reading.json").write_text(json.dumps(dataclasses.asdict(reading)))


def _inputs(reader: ExampleReader, encoder: Encoder) -> dict[str, Any]:
    """Everything that the encoded rows depend on."""
    source = reader.source
    settings = reader.settings
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    values = {name: value for name, value in values.items() if name not in NOT_IN_KEY}
    del values["overlong"]  # a way to cut is in the encoder's fingerprint, and the others choose among encoded rows
    inputs: dict[str, Any] = {"source": source.fingerprint(), "encoder": encoder.fingerprint}
    inputs["date"] = encoder.prompt_format.date  # which some chat templates print
    if callable(values["format"]):
        # Neither a function's name nor its code says what it returns, so it is run and its results are the key.
        items = reader.read()
        outputs = xxhash.xxh3_128()
        values["format"] = reader.format
        with Progress(f"Reading {source.name}") as progress:
            for _ in _hashed(items, outputs):
                progress.advance(1)
        inputs["outputs"] = outputs.hexdigest()
    return inputs | {"settings": repr(values)}


def _hashed(items: Iterable[Item], checksum: xxhash.xxh3_128) -> Iterator[Item]:
    """The items as they are, each added to `checksum` on its way."""
    for item in items:
        example = item.example
        if isinstance(example, BadRow):
            facts = ascii(str(example))
        else:
            facts = ascii((content_key(example), example.id, example.references, example.answer_start))
        checksum.update(facts.encode())
        yield item


def _load_reading(path: Path, name: str) -> Reading:
    """A cached `Reading`, with `name` in its messages: the same content may have been cached under another."""
    saved = json.loads(path.read_text())

    def renamed(message: str) -> str:
        if message.startswith(saved["name"]):
            return name + message.removeprefix(saved["name"])
        if name == saved["name"]:
            return message
        return f"{message} (in a copy read as {saved['name']})"

    return Reading(
        name,
        saved["format"],
        saved["kinds"],
        [renamed(note) for note in saved["notes"]],
        BadRows(saved["bad"]["count"], [renamed(message) for message in saved["bad"]["first"]]),
        saved["left_out"],
        saved["preamble"] and Preamble(**saved["preamble"] | {"tools": tuple(saved["preamble"]["tools"])}),
    )


def batched(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Lists of items, bounded in rows and in characters, so that long rows do not fill the tokenizer's memory."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        if not isinstance(item.example, BadRow):
            size += characters(item.example)
        if len(batch) >= BATCH_ROWS or size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


class _Batch(NamedTuple):
    """What a worker sends back for one batch of rows."""

    tokens: pa.RecordBatch
    index: pa.RecordBatch
    kinds: set[Kind]
    bad: list[str]  # a message for each bad row
    preamble: Preamble | None
    remarks: list[tuple[str, str]]  # each with its row's place
    left_out: int


def _encode(encoder: Encoder, origins: list[str], has_old_rules: bool, items: list[Item]) -> _Batch:
    """Encode one batch, possibly in a worker process. A bad row comes back as its message."""
    try:
        results = iter(encoder.encode([item.example for item in items if isinstance(item.example, Example)]))
    except TemplateTooSlow as error:
        place = next((item.place for item in items if item.example is error.example), items[0].place)
        raise InputError(f"{place}: {error}") from None
    left_out = sum(isinstance(item.example, LeftOut) for item in items)
    remarks = []
    sequences = []
    index = []
    kinds = set()
    bad = []
    prompted = []
    origin = 0
    for item in items:
        if isinstance(item.example, LeftOut):
            continue
        if isinstance(item.example, BadRow):
            bad.append(f"{item.place}: {item.example}")
            continue
        result = next(results)
        if isinstance(result, BadRow):
            bad.append(f"{item.place}: {result}")
            continue
        remarks += [(remark, item.place) for remark in result.remarks]
        kinds.add(item.example.kind)
        if item.example.kind not in ("text", "tokens"):
            prompted.append(item.example)
        sequences.append(result.sequences)  # an overlong example has none, but keeps its row, as it can be scored
        origin, place = split_place(item.place, origins, origin)
        index.append(_index_row(item, item.example, result, origin, place, has_old_rules))
    tables = token_batch(sequences), pa.RecordBatch.from_pylist(index, INDEX)
    return _Batch(*tables, kinds, bad, in_common(map(Preamble.of, prompted)), remarks, left_out)


def _index_row(
    item: Item, example: Example, encoded: Encoded, origin: int, place: str, has_old_rules: bool
) -> dict[str, Any]:
    # A data set's fingerprint is made of these checksums and stored in checkpoints, so their bytes must not change.
    checksum = xxhash.xxh3_64()
    lengths, targets = [], 0
    for ids, mask in encoded.sequences:
        checksum.update(len(ids).to_bytes(4, "little") + ids.astype("<i4", copy=False).tobytes() + mask.tobytes())
        lengths.append(len(ids))
        targets += int(np.count_nonzero(mask))
    return {
        "row": item.number,
        "origin": origin,
        "place": place,
        "group_key": group_key(example),
        "question_key": question_key(example),
        "prompt_keys": prompt_keys(example, has_old_rules),
        "has_passage": bool(example.passage),
        "digest": checksum.intdigest(),
        "length": encoded.length,
        "truncated": bool(encoded.truncated and lengths),
        "longest": max(lengths, default=0),
        "tokens": sum(lengths),
        "target_tokens": targets,
        "balance_value": item.balance_value,
    }

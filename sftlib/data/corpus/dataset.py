"""Encoded sources laid end to end, and the examples chosen from them for training or for validation."""

import bisect
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from sftlib.console import counting_rows
from sftlib.data.corpus.cache import cached
from sftlib.data.corpus.encoded import EncodedSource, batched
from sftlib.data.corpus.groups import Starts, copy_numbers, group_keys
from sftlib.data.corpus.selection import number_groups, splittable_keys
from sftlib.data.encoding.limits import MAX_TURNS
from sftlib.data.encoding.turns import up_to
from sftlib.data.example import EvalPrompt, Example, NumberedSequence, PairedSequence, TokenSequence, trained_replies
from sftlib.data.formats.reader import Item
from sftlib.errors import InputError
from sftlib.paths import are_private

Indices = NDArray[np.int64]  # into a pool, ascending

_EARLIER = "an earlier turn"
# Thai, Lao, Tibetan, Burmese, Khmer, the Japanese kana and the Chinese characters.
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af"
)
CHARACTER_OR_WORD = re.compile(f"[{_UNSPACED}]|[^{_UNSPACED}\\s]+")


class Pool:
    """Every example of some sources, overlong ones included, under one index."""

    def __init__(self, sources: Sequence[EncodedSource]) -> None:
        self.sources = sources
        self.encoder = sources[0].encoder
        self.starts = [0, *itertools.accumulate(len(source.table) for source in sources)]  # and then the total
        self.everything = np.arange(self.starts[-1])  # the indices of all examples
        self.fits = self.column("longest") > 0  # false for an overlong example, which has no sequence
        self.kinds = tuple(dict.fromkeys(kind for source in sources for kind in source.kinds))
        self.has_old_rules = sources[0].reader.settings.has_old_rules
        self.has_prompts = any(source.preamble for source in sources)  # which plain text and tokens have not
        self.has_preferences = sources[0].has_preferences
        if other := next((source for source in sources if source.has_preferences != self.has_preferences), None):
            raise InputError(
                f"only one of {sources[0].source.name} and {other.source.name} has preference pairs, and their losses "
                "cannot be mixed; use one after the other"
            )

    def column(self, name: str) -> np.ndarray:
        """Return one of the `encoded.FACTS` for every example."""
        return np.concatenate([source.table.column(name) for source in self.sources])

    def passages(self, chosen: Indices) -> NDArray[np.int64]:
        """Return a number for each of the examples `chosen`, by first appearance. Those on one passage share theirs."""
        return number_groups(self.column("group_key")[chosen], self.column("has_passage")[chosen])

    def starts_of(self, chosen: Indices) -> Starts:
        chunks: list[Starts] = []
        for source, within in self.by_source(chosen):
            chunks += source.table.starts(within)
        return Starts(*map(np.concatenate, zip(*chunks, strict=True)))

    def balance_values(self) -> NDArray[np.int64]:
        """Number each example's value of the --balance-by field, by first appearance."""
        return number_groups(self.column("balance_key"), np.ones_like(self.fits))

    def by_source(self, chosen: Indices) -> list[tuple[EncodedSource, Indices]]:
        """Return each source with its part of `chosen`, as indices within that source."""
        parts = np.split(chosen, np.searchsorted(chosen, self.starts[1:-1]))
        return [(source, part - start) for source, part, start in zip(self.sources, parts, self.starts, strict=False)]

    def source_numbers(self, chosen: Indices) -> NDArray[np.int64]:
        return np.searchsorted(self.starts[1:], chosen, side="right")

    def locate(self, index: int | np.integer) -> tuple[EncodedSource, int]:
        """Return an example's source, and its index within that."""
        number = bisect.bisect_right(self.starts, int(index)) - 1
        return self.sources[number], int(index) - self.starts[number]

    def place(self, index: int | np.integer) -> str:
        source, within = self.locate(index)
        return source.place(within)


class TokenizedDataset:
    """The kept examples, in file order. Their tokens stay on disk."""

    def __init__(self, pool: Pool, chosen: Indices, weights: tuple[float, ...] | None = None) -> None:
        fits = pool.fits[chosen]
        kept = chosen if fits.all() else chosen[fits]
        self.pool = pool
        self.chosen = chosen  # with the overlong ones
        self._kept = kept
        self._passages = pool.passages(kept)
        self.lengths: NDArray[np.int32] = pool.column("longest")[kept]  # of each example's longest sequence
        self.has_passage: NDArray[np.bool_] = pool.column("has_passage")[kept]
        self.longest = int(self.lengths.max(initial=0))
        self.tokens = int(pool.column("tokens")[kept].sum(dtype=np.int64))
        self.targets: NDArray[np.int32] = pool.column("target_tokens")[kept]
        self.target_tokens = int(self.targets.sum(dtype=np.int64))
        self.source_names = [encoded.source.label for encoded in pool.sources]
        self.sources = pool.source_numbers(kept)  # of each example, as an index into those names
        self.weights = weights  # of the sources, in a weighted mix
        self.is_mixed = len(pool.sources) > 1  # whether each source gets metrics of its own
        self.encoder = pool.encoder
        self.has_preferences = pool.has_preferences  # then each example has its chosen sequence, and its rejected one
        self.overlong = len(chosen) - len(kept)  # not among the examples, but among `eval_prompts`

    def __len__(self) -> int:
        return len(self._kept)

    @functools.cached_property
    def groups(self) -> NDArray[np.int64]:
        """A number for each example, by first appearance. Those on one passage or with one long start share theirs."""
        others = np.flatnonzero(~self.has_passage)
        if self.pool.has_old_rules or not len(others):
            return self._passages
        # A row that is repeated is meant to be learnt in several steps, and a weighted mix shuffles each source apart.
        roots = copy_numbers(self.digests[others])
        if self.weights:
            roots = roots * len(self.weights) + self.sources[others]
        found = group_keys(self.pool.starts_of(self._kept[others]), roots)
        keys = self._passages.copy()
        keys[others] = np.where(found < 0, keys[others], len(self) + found)
        return number_groups(keys.astype(np.uint64), np.ones(len(self), np.bool_))

    @property
    def by_group(self) -> NDArray[np.int64]:
        """All the indices, with those together that share text."""
        return np.argsort(self.groups, kind="stable")

    def spread(self, count: int) -> list[int]:
        """The indices of up to `count` examples, evenly from the first to the last."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int)).tolist()

    def sequences(self, index: int) -> tuple[TokenSequence, ...]:
        source, within = self.pool.locate(self._kept[index])
        return source.table.sequences(within)

    def numbered_sequences(self, indices: Iterable[int]) -> list[TokenSequence]:
        """Return the sequences of these examples, each marked with its example's position among them."""
        sequences: list[TokenSequence] = []
        for number, index in enumerate(indices):
            own = self.sequences(index)
            if self.has_preferences:
                sequences += (PairedSequence.of(*sequence, 2 * number + side) for side, sequence in enumerate(own))
            else:
                sequences += (NumberedSequence.of(*sequence, number) for sequence in own)
        return sequences

    @functools.cached_property
    def digests(self) -> NDArray[np.uint64]:
        """A hash of each example's ids and masks."""
        return self.pool.column("digest")[self._kept]

    def source_name(self, index: int) -> str:
        return self.source_names[self.sources[index]]

    def place(self, index: int) -> str:
        """Return where an example is in its source, such as "train.csv, line 7"."""
        return self.pool.place(self._kept[index])

    def texts(self, index: int) -> tuple[str, str]:
        """Return what an example's first sequence gives the model and what it has it learn, with no special tokens."""
        ids, mask = self.sequences(index)[0]
        given, learnt = (
            self.encoder.tokenizer.decode(part.tolist(), skip_special_tokens=True) for part in (ids[~mask], ids[mask])
        )
        return given, learnt

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the ids, masks and passages alone: the same for the same examples in any file or container."""
        return xxhash.xxh3_128_hexdigest(self.digests.tobytes() + self._passages.astype("<i8").tobytes())

    @property
    def source_fingerprints(self) -> dict[str, str]:
        """By each source's name, a hash of the ids and masks of its examples here."""
        parts = {name: self.digests[self.sources == number] for number, name in enumerate(self.source_names)}
        return {name: xxhash.xxh3_64_hexdigest(part.tobytes()) for name, part in parts.items()}

    def is_private(self, folder: Path) -> bool:
        """Whether a file in `folder` that quotes these rows must be. Who may read a Python object is not known."""
        sources = [encoded.source for encoded in self.pool.sources]
        if not all(isinstance(source.own.get("source"), str | os.PathLike) for source in sources):
            return True
        named = [Path(origin) for source in sources for origin in (source.name, *source.origins)]
        return are_private([path for path in named if os.path.exists(path)], folder)  # noqa: PTH110 (it never raises)

    def rename_sources(self, names: dict[str, str]) -> None:
        """Call the sources by other names in metrics. It must come before the prompts are asked for."""
        self.source_names = [names.get(name, name) for name in self.source_names]

    @functools.cached_property
    def target_counts(self) -> NDArray[np.int64]:
        """How often each token is a target, by its id."""
        counts = np.zeros(max(self.encoder.tokenizer.get_vocab().values()) + 1, np.int64)
        for source, within in self.pool.by_source(self._kept):
            for ids in source.table.targets(within):
                np.add.at(counts, ids, 1)
        return counts

    def asks(self, other: Pool, candidates: Indices) -> NDArray[np.bool_]:
        """Return, for each of the `other` pool's `candidates`, whether a trained example here asks the same.

        Another question on the same passage does not, nor does another reply to a prompt that most examples have.
        """
        trained = self.chosen
        if self.weights:  # a source of weight 0 is only validated on
            trained = trained[np.array(self.weights)[self.pool.source_numbers(trained)] > 0]

        def column(name: str) -> np.ndarray:  # which openings are stock depends on both sides
            return np.concatenate([self.pool.column(name)[trained], other.column(name)[candidates]])

        questions = column("question_key")
        keys = np.where(questions != 0, questions, splittable_keys(column("prompt_keys"), column("group_key")))
        return np.isin(keys[len(trained) :], keys[: len(trained)])

    def eval_prompts(self) -> list[EvalPrompt]:
        """Return what generation is scored on, in file order. Examples skipped as overlong are included."""
        return list(self._eval_prompts)

    @functools.cached_property
    def _eval_prompts(self) -> list[EvalPrompt]:
        prompts: list[EvalPrompt] = []
        rows_before = 0  # in the earlier sources; a row with no id is named by its number across them all
        for name, (source, within) in zip(self.source_names, self.pool.by_source(self.chosen), strict=True):
            if len(within):
                prompts += _load_prompts(source, within, name, rows_before)
            rows_before += source.rows_read
        return prompts


def is_trained_on(train: TokenizedDataset, other: TokenizedDataset) -> set[str]:
    """Return the places of those of the `other` examples, overlong ones included, that ask what `train` does."""
    return set(map(other.pool.place, other.chosen[train.asks(other.pool, other.chosen)]))


def is_unspaced(passage: str) -> bool:
    """Whether it has more characters of such a script than other words. English that quotes a Chinese name has not."""
    characters = len(re.findall(f"[{_UNSPACED}]", passage))
    return characters > 0 and 2 * characters > len(CHARACTER_OR_WORD.findall(passage))


def _load_prompts(source: EncodedSource, chosen: Indices, name: str, rows_before: int) -> Iterator[EvalPrompt]:
    """Yield these examples' prompts, which have an entry of their own so that no training row is encoded twice."""
    indices = dict(zip(source.table.column("row")[chosen].tolist(), chosen.tolist(), strict=True))  # by row number
    inputs = source.inputs | {"questions": xxhash.xxh3_128_hexdigest(chosen.tobytes())}
    entry = cached(inputs, lambda folder: _write_prompts(folder / "questions.jsonl", source, set(indices)))
    with (entry.folder / "questions.jsonl").open() as lines:
        for row, row_id, turn, fields in map(json.loads, lines):
            row_id = str(rows_before + row) if row_id is None else row_id
            fields |= {key: tuple(fields[key]) for key in ("references", "tools", "calls", "choices")}
            fields["prompt_ids"] = np.array(fields["prompt_ids"], np.int32)
            fields["windows"] = tuple(np.array(ids, np.int32) for ids in fields["windows"])
            fields["id"] = f"{row_id}#{turn}" if turn else row_id
            yield EvalPrompt(**fields | {"is_last": not turn, "source": name, "place": source.place(indices[row])})


def _write_prompts(path: Path, source: EncodedSource, rows: set[int]) -> None:
    with path.open("w") as file, counting_rows(f"Encoding the questions of {source.source.name}") as count:
        for batch in batched(_scored_turns(item for item in source.reader.read() if item.number in rows)):
            examples = [item.example for item in batch if isinstance(item.example, Example)]
            for item, example, prompt in zip(batch, examples, source.encoder.eval_prompts(examples), strict=True):
                if prompt:  # plain text and tokens have nothing to answer
                    fields = dataclasses.asdict(prompt) | {"is_unspaced": is_unspaced(example.passage)}
                    turn = len(example.messages) if item.place == _EARLIER else None
                    print(json.dumps([item.number, example.id, turn, fields], default=np.ndarray.tolist), file=file)
            count(len(batch))
    source.check_unchanged()


def _scored_turns(items: Iterable[Item]) -> Iterator[Item]:
    """Yield each example, for its last reply, after the same up to each earlier reply that calls a tool."""
    for item in items:
        example = item.example
        if isinstance(example, Example):
            for index in trained_replies(example)[:-1][:MAX_TURNS]:
                if example.messages[index].get("tool_calls"):
                    yield item._replace(example=up_to(example, index), place=_EARLIER)
            yield item

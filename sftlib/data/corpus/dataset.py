"""Encoded sources laid end to end, and the examples chosen from them for training or for validation."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from sftlib.data.corpus.encoded import EncodedSource
from sftlib.data.corpus.eval_prompts import load_eval_prompts
from sftlib.data.corpus.keys import PROMPT_KEYS
from sftlib.data.corpus.selection import number_groups
from sftlib.data.example import EvalPrompt, NumberedSequence, TokenSequence
from sftlib.paths import are_private


class ConcatenatedSources:
    """Every example of some sources, overlong ones included, under one index."""

    def __init__(self, sources: Sequence[EncodedSource]) -> None:
        self.sources = sources
        self.starts = [0, *itertools.accumulate(len(source) for source in sources)]  # and then the total
        self.everything = np.arange(self.starts[-1])  # the indices of all examples
        self.fits = self.column("longest") > 0  # false for an overlong example, which has no sequence
        self._index = pa.concat_tables(source.index for source in sources)

    def column(self, name: str) -> np.ndarray:
        """A column of `tables.INDEX`, with a value for each example."""
        return np.concatenate([source.index[name].to_numpy() for source in self.sources])

    def groups(self, chosen: NDArray[np.int64]) -> NDArray[np.int64]:
        """A group number for each of the examples `chosen`. Those on one passage share theirs."""
        return number_groups(self.column("group_key")[chosen], self.column("has_passage")[chosen])

    def prompt_keys(self) -> NDArray[np.uint64]:
        """Each example's `keys.prompt_keys`, as [examples, PROMPT_KEYS]."""
        return self._index["prompt_keys"].combine_chunks().flatten().to_numpy().reshape(-1, PROMPT_KEYS)

    def balance_values(self) -> tuple[list[str], NDArray[np.int64]]:
        """The distinct values of the `--balance-by` field, and each example's position among them."""
        values = self._index["balance_value"].combine_chunks().dictionary_encode()
        return values.dictionary.to_pylist(), values.indices.to_numpy().astype(np.int64)

    def by_source(self, chosen: NDArray[np.int64]) -> list[tuple[EncodedSource, NDArray[np.int64]]]:
        """Each source with its part of the ascending indices `chosen`."""
        boundaries = np.searchsorted(chosen, self.starts[1:-1])
        return list(zip(self.sources, np.split(chosen, boundaries), strict=True))

    def source_numbers(self, chosen: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.starts[1:], chosen, side="right")

    def sequences(self, index: int) -> tuple[TokenSequence, ...]:
        source = bisect.bisect_right(self.starts, index) - 1
        return self.sources[source].tokens[index - self.starts[source]]

    def glance(self, index: int) -> tuple[TokenSequence, ...]:
        source = bisect.bisect_right(self.starts, index) - 1
        return self.sources[source].tokens.glance(index - self.starts[source])

    def place(self, index: int) -> str:
        source = bisect.bisect_right(self.starts, index) - 1
        return self.sources[source].place(index - self.starts[source])


class TokenizedDataset:
    """The kept examples, in file order. Their tokens stay on disk, memory-mapped and read-only."""

    def __init__(
        self, pool: ConcatenatedSources, chosen: NDArray[np.int64], weights: tuple[float, ...] | None = None
    ) -> None:
        fits = pool.fits[chosen]
        kept = chosen if fits.all() else chosen[fits]
        self.pool = pool
        self.chosen = chosen  # as indices into the pool, with the overlong ones
        self._kept = kept
        self.groups = pool.groups(kept)  # numbered by first appearance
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
        self.encoder = pool.sources[0].encoder
        self.overlong = len(chosen) - len(kept)  # not among the examples, but among `eval_prompts`

    def __len__(self) -> int:
        return len(self._kept)

    def sequences(self, index: int) -> tuple[TokenSequence, ...]:
        return self.pool.sequences(int(self._kept[index]))

    def glance(self, index: int) -> tuple[TokenSequence, ...]:
        """`sequences`, for a few examples from all over the data. See `TokenTable.glance`."""
        return self.pool.glance(int(self._kept[index]))

    def numbered_sequences(self, indices: Iterable[int]) -> list[TokenSequence]:
        """The sequences of these examples, each marked with its example's position among them."""
        sequences: list[TokenSequence] = []
        for number, index in enumerate(indices):
            sequences += (NumberedSequence.of(*sequence, number) for sequence in self.sequences(index))
        return sequences

    def source_name(self, index: int) -> str:
        return self.source_names[self.sources[index]]

    def place(self, index: int) -> str:
        """Where an example is in its source, such as "train.csv, line 7"."""
        return self.pool.place(int(self._kept[index]))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the ids, masks and groups alone: the same for the same examples in any file or container."""
        checksums = self.pool.column("digest")[self._kept]
        return xxhash.xxh3_128_hexdigest(checksums.astype("<u8").tobytes() + self.groups.astype("<i8").tobytes())

    @functools.cached_property
    def source_fingerprints(self) -> dict[str, str]:
        """By each source's name, a hash of the ids and masks of its examples here."""
        checksums = self.pool.column("digest")[self._kept].astype("<u8")
        parts = {name: checksums[self.sources == number] for number, name in enumerate(self.source_names)}
        return {name: xxhash.xxh3_64_hexdigest(part.tobytes()) for name, part in parts.items()}

    def is_private(self, folder: Path) -> bool:
        """Whether a file in `folder` that quotes these rows must be. Who may read a Python object is not known."""
        sources = [encoded.source for encoded in self.pool.sources]
        if not all(isinstance(source.own.get("source"), str | os.PathLike) for source in sources):
            return True
        named = [Path(origin) for source in sources for origin in (source.name, *source.origins)]
        return are_private([path for path in named if os.path.exists(path)], folder)  # noqa: PTH110 (it never raises)

    def rename_sources(self, names: dict[str, str]) -> None:
        """In metrics. It must come before the prompts are asked for."""
        self.source_names = [names.get(name, name) for name in self.source_names]
        for encoded, name in zip(self.pool.sources, self.source_names, strict=True):
            encoded.source.label = name
        vars(self).pop("source_fingerprints", None)

    @functools.cached_property
    def target_counts(self) -> NDArray[np.int64]:
        """How often each token is a target, by its id."""
        counts = np.zeros(max(self.encoder.tokenizer.get_vocab().values()) + 1, np.int64)
        is_kept = np.isin(self.pool.everything, self._kept)
        for source, start in zip(self.pool.sources, self.pool.starts, strict=False):
            for ids in source.tokens.targets(is_kept[start:]):
                counts += np.bincount(ids, minlength=len(counts))
        return counts

    def eval_prompts(self) -> list[EvalPrompt]:
        """What generation is scored on, in file order. Examples skipped as overlong are included."""
        return list(self._eval_prompts)

    @functools.cached_property
    def _eval_prompts(self) -> list[EvalPrompt]:
        rows = self.pool.column("row")
        rows_before = 0  # in the earlier sources; a row with no id is named by its number across them all
        prompts = []
        for source, chosen in self.pool.by_source(self.chosen):
            if len(chosen):
                prompts += load_eval_prompts(source, rows[chosen], rows_before)
            rows_before += source.rows_read
        return prompts

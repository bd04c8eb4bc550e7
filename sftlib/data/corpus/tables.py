"""The two Arrow tables that encoded examples are kept in: their tokens, and a small index of facts about them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sftlib.data.corpus.keys import PROMPT_KEYS
from sftlib.data.example import TokenSequence

# A row is an example: a list of sequences, empty if it is overlong. Masks are bytes, so they are read without a copy.
TOKENS = pa.schema({"input_ids": pa.list_(pa.list_(pa.int32())), "loss_mask": pa.list_(pa.list_(pa.uint8()))})

INDEX = pa.schema(
    {
        "row": pa.int64(),  # in the source, from 1
        "origin": pa.int32(),  # which of the source's files
        "place": pa.string(),  # in that file, such as ", line 7"
        "group_key": pa.uint64(),
        "question_key": pa.uint64(),  # of a passage with its question, and else 0
        "prompt_keys": pa.list_(pa.uint64(), PROMPT_KEYS),
        "has_passage": pa.bool_(),
        "digest": pa.uint64(),  # a checksum of the ids and masks
        "length": pa.int64(),  # as the encoder reports it, also when overlong
        "truncated": pa.bool_(),
        "longest": pa.int32(),  # of the kept sequences; 0 when overlong
        "tokens": pa.int32(),
        "target_tokens": pa.int32(),
        "balance_value": pa.large_string(),
    }
)


def token_batch(examples: Sequence[Sequence[TokenSequence]]) -> pa.RecordBatch:
    """Rows of `TOKENS`. Arrow keeps a list of lists as one flat array and two arrays of offsets.

    examples           [[1 2 3]]  []  [[4 5] [6 7]]
    example_offsets    0 1 1 3    into the sequences
    sequence_offsets   0 3 5 7    into the tokens
    """
    sequences = list(itertools.chain.from_iterable(examples))
    example_offsets = _offsets([len(example) for example in examples])
    sequence_offsets = _offsets([len(sequence.input_ids) for sequence in sequences])

    def column(arrays: list[np.ndarray], dtype: type) -> pa.ListArray:
        # NumPy refuses to concatenate nothing, and every example of a batch may be overlong.
        flat: np.ndarray = np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)
        return pa.ListArray.from_arrays(example_offsets, pa.ListArray.from_arrays(sequence_offsets, flat))

    input_ids = column([sequence.input_ids for sequence in sequences], np.int32)
    loss_mask = column([sequence.loss_mask for sequence in sequences], np.uint8)
    return pa.record_batch([input_ids, loss_mask], schema=TOKENS)


def _offsets(lengths: list[int]) -> NDArray[np.int32]:
    return np.cumsum([0, *lengths], dtype=np.int32)


def map_table(path: Path) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(pa.memory_map(str(path)))


class TokenTable:
    """Random access to a file of token batches. A batch is not touched until one of its examples is asked for."""

    def __init__(self, path: Path, batch_sizes: Sequence[int]) -> None:
        self._path, self._batch_sizes = path, batch_sizes
        self._file = map_table(path)
        self._starts = [0, *itertools.accumulate(batch_sizes)]
        self._views: dict[int, list[np.ndarray]] = {}

    def __getitem__(self, index: int) -> tuple[TokenSequence, ...]:
        """An example's sequences, as read-only views of the file."""
        batch = bisect.bisect_right(self._starts, index) - 1
        example_offsets, sequence_offsets, ids, masks = self._view(batch)
        row = index - self._starts[batch]
        offsets = sequence_offsets[example_offsets[row] : example_offsets[row + 1] + 1]
        bounds = itertools.pairwise(offsets.tolist())
        return tuple(TokenSequence(ids[start:end], masks[start:end].view(np.bool_)) for start, end in bounds)

    def glance(self, index: int) -> tuple[TokenSequence, ...]:
        """The same from a map that goes with the result. One read may map megabytes, which a lasting map would keep."""
        return TokenTable(self._path, self._batch_sizes)[index]

    def targets(self, is_chosen: NDArray[np.bool_]) -> Iterator[np.ndarray]:
        """The ids of the chosen examples' targets, a batch at a time."""
        for batch, (start, end) in enumerate(itertools.pairwise(self._starts)):
            if is_chosen[start:end].any():
                example_offsets, sequence_offsets, ids, masks = self._view(batch)
                lengths = np.diff(sequence_offsets[example_offsets])
                yield ids[masks.view(np.bool_) & np.repeat(is_chosen[start:end], lengths)]

    def _view(self, batch: int) -> list[np.ndarray]:
        if batch not in self._views:
            ids, masks = self._file.get_batch(batch).columns
            arrays = (ids.offsets, ids.values.offsets, ids.values.values, masks.values.values)
            self._views[batch] = [array.to_numpy() for array in arrays]
        return self._views[batch]

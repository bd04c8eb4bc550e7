"""Checksums of live tensors that come out the same however the tensors are sharded.

A checksum is the sum of `bits[row, column] * r(row) * c(column)` modulo 2**64, where `r` and `c` are odd pseudo-random
numbers. Shards add up, so nothing is gathered; and as odd numbers have inverses, one changed element always shows.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sftlib.distributed.parallel_layout import local, local_indices
from sftlib.distributed.ranks import Ranks
from sftlib.hashing import hashed

COPIES_DIFFER = "not the same on every rank"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by an element's bytes
_CHUNK = {"cpu": 2**17, "cuda": 2**24}  # elements widened to 64 bits at a time


class _Part(NamedTuple):
    """What one rank reports of one tensor."""

    kind: str  # the whole tensor's dtype and shape, such as "float32[8, 4]"
    start: tuple[int, ...]  # the index of this part's first element, or (-1,) if it has none
    total: int


def tensor_checksums(tensors: Mapping[str, Tensor], ranks: Ranks) -> dict[str, str]:
    """`dtype[shape]:sum` for each tensor, or `COPIES_DIFFER`. Every rank's copy of a replicated one is looked at."""
    by_rank = ranks.gather({name: _own_part(tensor) for name, tensor in tensors.items()})
    names = set[str]().union(*by_rank)
    return {name: _checksum([parts.get(name) for parts in by_rank]) for name in sorted(names)}


def differences(live: Mapping[str, str], saved: Mapping[str, str]) -> list[str]:
    """A phrase for each tensor that is not as it was saved."""
    found = [f"{name} is missing" for name in saved if name not in live]
    found += [f"{name} was not saved" for name in live if name not in saved]
    for name in saved:
        if name in live and live[name] != saved[name]:
            found.append(f"{name} is {live[name]}, but was saved as {saved[name]}")
    return found


def _checksum(reports: list[_Part | None]) -> str:
    """Add up the ranks' parts of one tensor. A rank that lacks the tensor reports None."""
    if None in reports:
        return COPIES_DIFFER
    # Equal copies count once. So two parts that still start at the same index are copies that differ.
    parts = list({part for part in reports if part is not None})
    if len({part.start for part in parts}) < len(parts):
        return COPIES_DIFFER
    total = sum(part.total for part in parts) % 2**64
    return f"{parts[0].kind}:{total:016x}"


def _own_part(tensor: Tensor) -> _Part:
    """Sum this rank's part of a tensor, seen as a matrix whose columns are the last dimension."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    kind = f"{dtype}{list(tensor.shape)}"
    values = local(tensor)
    if not values.numel():
        return _Part(kind, (-1,), 0)
    indices = [index.numpy() for index in local_indices(tensor)]
    if not indices:  # a scalar counts as a vector of one
        indices = [np.zeros(1, np.int64)]
    # In a tensor of shape [2, 3, 8], the row at [1, 2] is number 5.
    all_rows = np.arange(tensor.shape[:-1].numel()).reshape(tensor.shape[:-1])
    rows = all_rows[np.ix_(*indices[:-1])].ravel()
    row_factors = _odd_factors(rows, salt=1).to(values.device)
    column_factors = _odd_factors(indices[-1], salt=2).to(values.device)

    # int64 wraps round, which takes the products and the sums modulo 2**64.
    bits = values.reshape(len(rows), -1).view(_INTEGERS[values.element_size()])
    chunk_elements = _CHUNK.get(values.device.type, _CHUNK["cpu"])
    chunk_rows = max(1, chunk_elements // bits.shape[1])
    row_sums = torch.cat([(chunk * column_factors).sum(1) for chunk in bits.split(chunk_rows)])
    start = tuple(int(index[0]) for index in indices)
    return _Part(kind, start, int((row_sums * row_factors).sum()))


def _odd_factors(indices: np.ndarray, salt: int) -> Tensor:
    odd = hashed(indices, 0, salt) | np.uint64(1)
    return torch.from_numpy(odd.view(np.int64))

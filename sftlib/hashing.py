"""Hashes that no library's version can change: the keys behind shuffles and subsets, and a file's checksum."""

import hashlib
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray


def hashed(values: NDArray[np.integer], *salts: int) -> NDArray[np.uint64]:
    """A pseudo-random key for each value: one round of SplitMix64 for each salt, in wrapping 64-bit arithmetic.

    Saved runs depend on these numbers, for the order of their data and for their checksums, so they must never change.
    """
    keys = values.astype(np.uint64)
    for salt in salts:
        keys = keys + np.uint64((salt + 0x9E3779B97F4A7C15) % 2**64)
        keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        keys = keys ^ (keys >> np.uint64(31))
    return keys


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()

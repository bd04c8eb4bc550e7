"""Round trained weights to 16 bits so that training's changes survive.

A base's weights lie on the 16-bit grid, so rounding to the nearest sends each small change back to where it started.
Stochastic rounding keeps it on average. With steps of 1, the value 4.25 becomes 4 three times in four, and else 5.
"""

import numpy as np
import torch
import xxhash
from torch import Tensor

from sftlib.hashing import hashed

_CHUNK = 2**17  # elements at a time, which fit a processor's cache
_DRAW_BITS = 24  # which fp32 holds exactly


def to_dtype(name: str, tensor: Tensor, dtype: torch.dtype, computed_in: torch.dtype | None = None) -> Tensor:
    """The weight `name` in `dtype`. A value that `dtype` holds stays as it is.

    A run that `computed_in` this dtype has trained and validated the nearest values, and so gets those. Otherwise each
    draw follows from the name and the element's place, so the result is the same on any machine and layout.
    """
    if dtype.itemsize > 2 or dtype in (tensor.dtype, computed_in):
        return tensor.to(dtype)
    exact = tensor.reshape(-1)
    result = exact.to(dtype)
    salt = xxhash.xxh3_64_intdigest(name.encode())
    for start in range(0, len(exact), _CHUNK):
        nearest = result[start : start + _CHUNK]
        error = exact[start : start + _CHUNK].float() - nearest.float()
        if not error.any():
            continue
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
        chance = error / (other.float() - nearest.float())
        keys = hashed(np.arange(start, start + len(nearest)), salt) >> np.uint64(64 - _DRAW_BITS)
        draws = torch.from_numpy(keys.astype(np.float32) / 2**_DRAW_BITS).to(tensor.device)
        nearest.copy_(other.where(draws < chance, nearest))
    return result.view(tensor.shape)

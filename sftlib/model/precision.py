"""From fp32 master weights to 16 bits: the copies that a pass computes with, and the rounding of a saved model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from sftlib.distributed.parallel_layout import fill, whole
from sftlib.hashing import hashed
from sftlib.model.patches import replaced

# A CPU adds a 16-bit tensor by way of an fp32 copy, and one of a whole head seldom finds a hole in the heap.
CPU_PIECE = 2**20  # elements
_CHUNK = 2**17  # elements rounded at a time, which fit a processor's cache
_DRAW_BITS = 24  # which fp32 holds exactly


@contextmanager
def working_weights(model: PreTrainedModel, dtype: torch.dtype) -> Iterator[None]:
    """Swap the fp32 weights that are whole on this rank for stand-ins in `dtype`, each of which is cast only once.

    A stand-in's gradient is added to the master's as soon as a layer has made it. Autograd would keep a cast's
    gradient, and that of a head which is tied to the embedding, until the end of the backward pass. So each use of a
    weight is a leaf of its own. FSDP does the like for the weights that it shards.
    """
    uses = []
    for path, module in model.named_modules():
        for name, master in module.named_parameters(recurse=False):
            if master.dtype == torch.float32 and not isinstance(master, DTensor):
                uses.append((module, name, master, _dtype_of(model, f"{path}.{name}", dtype)))
    use_count = Counter(master for _, _, master, _ in uses)
    embedding = model.get_input_embeddings()
    casts: dict[Tensor, Tensor] = {}  # by master, so that tied weights share one
    with ExitStack() as restore:
        for module, name, master, own_dtype in uses:
            is_cast = own_dtype != master.dtype
            if is_cast and master not in casts:
                casts[master] = master.detach().to(dtype)
            is_sparse = module is embedding and _gains_from_sparse_gradient(module)
            if is_cast or use_count[master] > 1 or is_sparse:
                stand_in = nn.Parameter(casts[master] if is_cast else master.detach(), master.requires_grad)
                if master.requires_grad:
                    stand_in.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                module._parameters[name] = stand_in
                restore.callback(module._parameters.__setitem__, name, master)
            if is_sparse:
                restore.enter_context(replaced(module, "sparse", True))
        yield


def _dtype_of(model: PreTrainedModel, name: str, dtype: torch.dtype) -> torch.dtype:
    """`dtype`, unless the model says that this weight needs fp32. Some always do, and some only in place of fp16."""
    parts = list(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        parts += model._keep_in_fp32_modules or ()
    return torch.float32 if any(part in name for part in parts) else dtype


def _gains_from_sparse_gradient(layer: nn.Module) -> bool:
    """A dense one is a table of zeros for each micro-batch. A GPU fills that at once, but waits for a sparse one."""
    return isinstance(layer, nn.Embedding) and layer.weight.is_cpu and not layer.scale_grad_by_freq


def _move_gradient(master: Tensor, stand_in: Tensor) -> None:
    """Add the stand-in's gradient to its master's, in fp32, and free it."""
    gradient = stand_in.grad
    stand_in.grad = None
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    if gradient is None:
        return
    if gradient.is_sparse:
        # It has a row for each input token, repeats included, which `index_add_` sums.
        master.grad.index_add_(0, gradient._indices()[0], gradient._values().float())
    elif gradient.is_cpu and (pieces := gradient.numel() // CPU_PIECE) > 1:
        for total, piece in zip(master.grad.chunk(pieces), gradient.chunk(pieces), strict=True):
            total.add_(piece)
    else:
        master.grad.add_(gradient)


def cast_in_place(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast a frozen model to `dtype` a weight at a time, so that two whole copies are never held."""
    for name, parameter in model.named_parameters():
        if quant_state := getattr(parameter, "quant_state", None):
            quant_state.dtype = dtype  # what bitsandbytes dequantizes to
        elif parameter.is_floating_point():
            cast = nn.Parameter(parameter.detach().to(_dtype_of(model, name, dtype)))
            torch.utils.swap_tensors(parameter, cast)  # the object stays, and so does a tie


def round_as_exported(model: PreTrainedModel) -> None:
    """Give fp32 weights the bf16 values that an export would. For a sharded model, every rank must call this."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            fill(parameter, to_dtype(name, whole(parameter), _dtype_of(model, name, torch.bfloat16)))


def to_dtype(name: str, tensor: Tensor, dtype: torch.dtype, computed_in: torch.dtype | None = None) -> Tensor:
    """The weight `name` in `dtype`, rounded so that training's changes survive. A value that `dtype` holds stays.

    A base's weights lie on the 16-bit grid, so the nearest value would send each small change back to where it started.
    Stochastic rounding keeps it on average. With steps of 1, the value 4.25 becomes 4 three times in four, and else 5.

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

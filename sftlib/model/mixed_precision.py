"""What a model computes with in place of its fp32 master weights, for as long as those do not change."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

# A CPU adds a 16-bit tensor by way of an fp32 copy, and one of a whole head seldom finds a hole in the heap.
CPU_PIECE = 2**20  # elements


class _Use(NamedTuple):
    """One place where a module holds a master weight. A tied weight has several."""

    module: nn.Module
    name: str  # within the module
    master: nn.Parameter
    needs_fp32: bool


@contextmanager
def working_weights(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Swap the master weights for stand-ins in `dtype`, each of which is cast only once.

    A stand-in's gradient is added to the master's as soon as a layer has made it. Autograd would keep a cast's
    gradient, and that of a head which is tied to the embedding, until the end of the backward pass. So each use of a
    weight is a leaf of its own. FSDP does the like for the weights that it shards.
    """
    uses = _uses_of_masters(model, dtype)
    use_count = Counter(use.master for use in uses)
    embedding = model.get_input_embeddings()
    casts: dict[Tensor, Tensor] = {}  # by master, so that tied weights share one
    with ExitStack() as restore:
        for module, name, master, needs_fp32 in uses:
            if needs_fp32:
                value = master.detach()
            else:
                if master not in casts:
                    casts[master] = master.detach().to(dtype)
                value = casts[master]
            is_cast = value.dtype != master.dtype
            is_tied = use_count[master] > 1
            is_sparse = module is embedding and _gains_from_sparse_gradient(module)
            if is_cast or is_tied or is_sparse:
                module._parameters[name] = _stand_in(master, value)
                restore.callback(module._parameters.__setitem__, name, master)
            if is_sparse:
                restore.enter_context(mock.patch.object(module, "sparse", True))
        yield


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Parts of the names of weights that the model says need fp32: some always, and some only in place of fp16."""
    names = list(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        names += model._keep_in_fp32_modules or ()
    return names


def _uses_of_masters(model: Any, dtype: torch.dtype) -> list[_Use]:
    """The masters are the fp32 weights that are whole on this rank."""
    fp32_parts = kept_in_fp32(model, dtype)
    uses = []
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dtype == torch.float32 and not isinstance(parameter, DTensor):
                needs_fp32 = any(part in f"{path}.{name}" for part in fp32_parts)
                uses.append(_Use(module, name, parameter, needs_fp32))
    return uses


def _gains_from_sparse_gradient(layer: nn.Module) -> bool:
    """A dense one is a table of zeros for each micro-batch. A GPU fills that at once, but waits for a sparse one."""
    return isinstance(layer, nn.Embedding) and layer.weight.is_cpu and not layer.scale_grad_by_freq


def _stand_in(master: Tensor, value: Tensor) -> nn.Parameter:
    stand_in = nn.Parameter(value, master.requires_grad)
    if master.requires_grad:
        stand_in.register_post_accumulate_grad_hook(partial(_move_gradient, master))
    return stand_in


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

"""Where a model's parameters live, and which part of each this rank holds."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor


@dataclass(frozen=True)
class Placement:
    device: torch.device
    mesh: DeviceMesh | None = None  # the data-parallel ranks, which each get their own share of a step
    sharded: bool = False

    @property
    def data_rank(self) -> int:
        return self.mesh.get_local_rank() if self.mesh else 0

    @property
    def data_ranks(self) -> int:
        return self.mesh.size() if self.mesh else 1

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the data-parallel ranks, in place."""
        if self.mesh and self.data_ranks > 1:
            dist.all_reduce(tensor, group=self.mesh.get_group())
        return tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one, every rank must call this."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def copies(tensor: Tensor, world_size: int) -> int:
    """How many ranks hold each element."""
    if not isinstance(tensor, DTensor):
        return world_size
    for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
        world_size //= 1 if placement.is_replicate() else size
    return world_size


def local_indices(tensor: Tensor) -> list[Tensor]:
    """For each dimension, the indices into the whole tensor that this rank holds, however it is sharded."""
    indices = []
    for dim, size in enumerate(tensor.shape):
        index = torch.arange(size)
        if isinstance(tensor, DTensor):
            along = [
                p if getattr(p, "dim", None) in (dim, dim - tensor.ndim) else Replicate() for p in tensor.placements
            ]
            index = index.view([size if other == dim else 1 for other in range(tensor.ndim)])
            index = distribute_tensor(index, tensor.device_mesh, along, src_data_rank=None).to_local().flatten().cpu()
        indices.append(index)
    return indices


def fill(tensor: Tensor, source: Tensor) -> None:
    """Copy this rank's part of the whole tensor `source` into `tensor`."""
    for dim, index in enumerate(local_indices(tensor)):
        if len(index) < source.shape[dim]:
            source = source.index_select(dim, index.to(source.device))
    local(tensor).copy_(source)

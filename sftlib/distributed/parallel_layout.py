"""How a run's processes join into a mesh, and which part of each parameter this rank holds."""

import os
import sys
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from sftlib.distributed.hardware import count_gpus
from sftlib.distributed.ranks import PATIENCE, Ranks
from sftlib.errors import InputError, SftlibError


@dataclass(frozen=True)
class ParallelLayout:
    """The mesh is replicas x shards x tensor ranks. Neighbouring ranks, which talk most, split the tensors.

    With 8 ranks, 2 replicas and 2 tensor ranks, each pair below works on one share of the step:

                    shard 0   shard 1
        replica 0   0 1       2 3
        replica 1   4 5       6 7
    """

    device: torch.device
    mesh: DeviceMesh | None = None  # None for a process on its own
    sharded: bool = False  # by FSDP
    offloaded: bool = False  # whether the shards are kept in host memory
    replicas: int = 1
    shards: int = 1  # under DDP the mesh has this axis too, but nothing is split
    tensor_ranks: int = 1

    @classmethod
    def over_all_ranks(
        cls,
        device: torch.device,
        timeout: timedelta,
        *,
        sharded: bool,
        replicas: int = 1,
        tensor_ranks: int = 1,
        offloaded: bool = False,
    ) -> "ParallelLayout":
        shards = dist.get_world_size() // replicas // tensor_ranks
        shape = (replicas, shards, tensor_ranks)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "shards", "tensor"))
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # public from 2.14
        for group in mesh.get_all_groups():
            set_timeout(timeout, group)  # a new group gets the backend's default, which is 10 minutes for NCCL
        return cls(device, mesh, sharded, offloaded, replicas, shards, tensor_ranks)

    @property
    def all_ranks(self) -> int:
        return self.data_ranks * self.tensor_ranks

    @property
    def shard_ranks(self) -> int:
        """How many parts FSDP splits each weight into."""
        return self.shards if self.sharded else 1

    @property
    def data_ranks(self) -> int:
        """How many shares a step is split into."""
        return self.replicas * self.shards

    @property
    def data_rank(self) -> int:
        """Which share of a step is this rank's."""
        if self.mesh is None:
            return 0
        return self.mesh.get_local_rank("replicas") * self.shards + self.mesh.get_local_rank("shards")

    @property
    def tensor_mesh(self) -> DeviceMesh:
        assert self.mesh is not None
        return self.mesh["tensor"]

    @property
    def fsdp_mesh(self) -> DeviceMesh:
        """Given two dimensions, FSDP replicates over the first and shards over the second, which is HSDP."""
        assert self.mesh is not None
        return self.mesh["replicas", "shards"] if self.replicas > 1 else self.mesh["shards"]

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the step's shares, in place. Ranks that hold the same share count once between them."""
        if self.all_ranks > 1:
            dist.all_reduce(tensor)
        if self.tensor_ranks > 1:
            tensor.div_(self.tensor_ranks)
        return tensor


def require_divisible(processes: int, tensor_ranks: int, replicas: int = 1) -> None:
    """Refuse a mesh that `processes` ranks cannot fill."""
    _require_divisor("--tensor-parallel", tensor_ranks, processes, "process(es)")
    groups = "tensor-parallel group(s)" if tensor_ranks > 1 else "process(es)"
    _require_divisor("--replicas", replicas, processes // tensor_ranks, groups)


def _require_divisor(flag: str, value: int, total: int, what: str) -> None:
    if total % value:
        divisors = " or ".join(str(number) for number in range(1, total + 1) if total % number == 0)
        raise InputError(f"{flag} {value} does not divide the {total} {what}; use {divisors}, or start more")


def keep_to_loopback() -> None:
    """Connect one machine's ranks over loopback. gloo would use what the host's name resolves to, and fail offline."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def join_for_inference(accelerator: str, tensor_ranks: int) -> tuple[ParallelLayout, Ranks]:
    """This process's device. Under torchrun it joins the others, in groups that each hold the model."""
    world, on_node = int(os.getenv("WORLD_SIZE", "1")), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    device, backend = torch.device("cpu"), "gloo"
    if count_gpus(accelerator, on_node):
        device, backend = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0"))), "nccl"
        torch.cuda.set_device(device)
    if not dist.is_torchelastic_launched():
        world = 1  # whatever WORLD_SIZE says, as only torchrun's ranks are known to run this same command
    require_divisible(world, tensor_ranks)
    if world == 1:
        return ParallelLayout(device), Ranks()
    if world == on_node:
        keep_to_loopback()
    if not dist.is_initialized():
        dist.init_process_group(backend, timeout=PATIENCE)
    parallel = ParallelLayout.over_all_ranks(device, PATIENCE, sharded=False, tensor_ranks=tensor_ranks)
    return parallel, Ranks.connect()


def join_under_torchrun(device: torch.device, patience: timedelta) -> None:
    """Join the process group through keys of this attempt's own. Under any other launcher, this does nothing.

    torchrun keeps its store across a restart, so a quick rank would read the address of a rank that has died.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or dist.is_initialized():
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store = dist.PrefixStore(agree_on_attempt(store, rank, size, patience), store)
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience, device_id=device_id)


def agree_on_attempt(store: dist.Store, rank: int, size: int, patience: timedelta) -> str:
    """A new name that all ranks share. Rank 0 sends it to an address that each other rank has just made up.

    The number of restarts would not do, as each node keeps its own count.
    """
    if rank > 0:
        address = uuid.uuid4().hex
        store.set(f"sftlib/address/{rank}", address)
        name = store.get(f"sftlib/letter/{address}").decode()  # `get` waits until the key is set
        store.add(f"sftlib/received/{name}", 1)
        return name
    name = uuid.uuid4().hex
    deadline = time.monotonic() + patience.total_seconds()
    # An address may still be that of an earlier attempt, so send again until every rank has answered.
    while store.add(f"sftlib/received/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise SftlibError(f"not all {size} ranks started within {patience}; their own logs say why")
        for other in range(1, size):
            address = store.get(f"sftlib/address/{other}").decode()
            store.set(f"sftlib/letter/{address}", name)
        time.sleep(0.05)
    return name


def all_reduce(tensor: Tensor, mesh: DeviceMesh, dim: int = 0) -> Tensor:
    """Sum over one dimension of `mesh`, in place. An offloaded tensor goes by way of the GPU, where NCCL needs it."""
    on_device = tensor.to(mesh.device_type)
    dist.all_reduce(on_device, group=mesh.get_group(dim))
    if on_device is not tensor:
        tensor.copy_(on_device)
    return tensor


def add_up_shards(partial: Tensor, like: Tensor) -> Tensor:
    """Sum, in place, what each rank has computed from its own part of `like`."""
    if isinstance(like, DTensor):
        for dim, placement in enumerate(like.placements):
            if not placement.is_replicate() and like.device_mesh.size(dim) > 1:
                all_reduce(partial, like.device_mesh, dim)
    return partial


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one, every rank must call this."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    on_device = cast(DTensor, tensor.to(tensor.device_mesh.device_type))  # the shard may be offloaded
    return on_device.full_tensor()


def copies(tensor: Tensor, world_size: int) -> int:
    """How many ranks hold each element."""
    count = world_size
    if isinstance(tensor, DTensor):
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
            if not placement.is_replicate():
                count //= size
    return count


def local_indices(tensor: Tensor) -> list[Tensor]:
    """For each dimension, the indices into the whole tensor that this rank holds, however it is sharded.

    Of a tensor of shape [5, 2] whose rows are split over two ranks, rank 1 holds [3, 4] and [0, 1].
    """
    if not isinstance(tensor, DTensor):
        return [torch.arange(size) for size in tensor.shape]
    return [_local_indices_along(tensor, dim) for dim in range(tensor.ndim)]


def _local_indices_along(tensor: DTensor, dim: int) -> Tensor:
    """Have torch shard 0, 1, 2, ... as it shards that dimension, so that its rules need not be repeated here."""
    placements = []
    for placement in tensor.placements:
        splits_dim = getattr(placement, "dim", None) in (dim, dim - tensor.ndim)  # it may count from the end
        placements.append(placement if splits_dim else Replicate())
    shape = [1] * tensor.ndim
    shape[dim] = tensor.shape[dim]
    index = torch.arange(tensor.shape[dim]).view(shape)
    # With no source rank, each rank takes its part of its own copy, and nothing is sent.
    sharded = distribute_tensor(index, tensor.device_mesh, placements, src_data_rank=None)
    return sharded.to_local().flatten().cpu()


def fill(tensor: Tensor, source: Tensor) -> None:
    """Copy this rank's part of the whole tensor `source` into `tensor`."""
    for dim, index in enumerate(local_indices(tensor)):
        if len(index) < source.shape[dim]:
            source = source.index_select(dim, index.to(source.device))
    local(tensor).copy_(source)

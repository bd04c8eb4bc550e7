"""What the machine offers. No choice that affects a result depends on timing or load."""

import ctypes
import importlib.util
import os
import platform
import resource
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from sftlib.distributed import cgroups
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.settings.model import Precision

T = TypeVar("T")

CPU = torch.device("cpu")

# Parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1  # free bytes at the top of the heap above which they go back to the kernel
_M_MMAP_THRESHOLD = -3  # bytes above which a block gets a mapping of its own, which goes back when it is freed
_LARGEST_INT = 2**31 - 1


def is_ampere_or_newer(device: torch.device) -> bool:
    """Older GPUs, such as the T4 and the V100, have no flash attention, and Triton does not use their tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def best_precision(device: torch.device) -> Precision:
    """bf16 where the device has instructions for it. Emulation does not count."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Switch off TF32, which keeps 10 bits of a product's operands. It is on by default in a GPU's convolutions."""
    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    with ExitStack() as restore:
        for operation in operations:
            restore.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # torch has an older switch too, and raises on reading it unless the two agree.
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield


def missing_compiler(device: torch.device) -> str | None:
    """What torch.compile needs here and lacks."""
    if device.type == "cuda":
        has_both = importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc"))
        return None if has_both else "Triton and a C compiler"
    default = "clang++" if platform.system() == "Darwin" else "g++"
    return None if shutil.which(os.environ.get("CXX", default)) else "a C++ compiler"


def count_gpus(accelerator: str, processes: int = 1) -> int:
    """The GPUs that `--accelerator` allows. If there are any, each of the node's `processes` must get one."""
    if accelerator == "cpu":
        return 0
    gpus = torch.cuda.device_count()
    if accelerator == "gpu" and not gpus:
        raise InputError("--accelerator gpu needs a CUDA GPU, and torch finds none; use --accelerator cpu")
    if 0 < gpus < processes:
        raise InputError(
            f"{processes} processes on a node need {processes} GPUs, and there are {gpus}; use {gpus} or fewer"
        )
    return gpus


def usable_cpus() -> list[int]:
    """The numbers of the logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads_per_rank(ranks: Ranks) -> int:
    """This rank's share of the physical cores that it may run on, within its container's quota."""
    cpus = usable_cpus()
    neighbours = _gather_on_host(cpus, ranks)
    # Ranks that a launcher has pinned to other CPUs do not compete for these.
    threads = _physical_cores(cpus) // neighbours.count(cpus)
    if quota := cgroups.cpu_quota():
        threads = min(threads, int(quota / len(neighbours)))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 when it starts several ranks on a node and the user has not set it.
    set_by_torchrun = asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ and len(neighbours) > 1
    if asked.isdigit() and not set_by_torchrun:
        threads = min(threads, int(asked))
    return max(1, threads)


def capacity(device: torch.device, ranks: Ranks) -> int:
    """The bytes that this rank has: all of a GPU's memory, or its share of the machine's, swap included."""
    ranks_on_host = len(_gather_on_host(None, ranks))
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    memory = min(psutil.virtual_memory().total, cgroups.memory_limit())
    return int(memory + psutil.swap_memory().total) // ranks_on_host


def can_spare(size: int, ranks: Ranks) -> bool:
    """Whether every rank can take `size` more bytes of host memory, and leave as much again free on its machine."""
    neighbours = _gather_on_host((size, psutil.Process().memory_info().rss), ranks)
    wanted = sum(wants for wants, _ in neighbours)
    held = sum(holds for _, holds in neighbours)
    free = min(psutil.virtual_memory().available, cgroups.memory_limit() - held)  # psutil sees the whole machine
    return all(ranks.gather(2 * wanted < free))


def peak_memory(device: torch.device) -> int:
    """The most bytes that the GPU's tensors have taken, or the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if platform.system() == "Darwin" else peak * 1024  # Linux counts it in KiB


def tune_allocator(returns_memory: bool) -> None:
    """Stop glibc from handing large blocks back to the kernel, only to fault them in again for the next micro-batch.

    With `returns_memory` it is told the opposite. FSDP's gathered blocks leave holes in the heap that add up to the
    whole model, and take back what sharding saves.

    oneDNN also keeps a kernel for each of the last 1,024 shapes. Micro-batches seldom repeat a shape, and those small
    blocks would split up the heap so that it grew by 300 MB a step. 48 still serve all the layers of one micro-batch.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "48")
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 2**26 if returns_memory else _LARGEST_INT)
    mallopt(_M_MMAP_THRESHOLD, 2**20 if returns_memory else _LARGEST_INT)


def use_deterministic_kernels() -> None:
    # cuBLAS repeats its results only with workspaces of a fixed size.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def _gather_on_host(value: T, ranks: Ranks) -> list[T]:
    """The `value` of each rank on this machine, this one included. Every rank must call this."""
    host = socket.gethostname()
    return [their_value for their_host, their_value in ranks.gather((host, value)) if their_host == host]


def _physical_cores(cpus: list[int]) -> int:
    """The hyperthreads of one core all list the same siblings. A CPU with no such list counts as a core."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({cgroups.read(Path(siblings.format(cpu))) or cpu for cpu in cpus})

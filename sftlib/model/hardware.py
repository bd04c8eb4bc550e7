"""Automatic choices that follow from the machine. None of them depends on timing or load."""

import contextlib
import ctypes
import os
import platform
import socket
from pathlib import Path

import torch

from sftlib.ranks import Ranks


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def threads_per_rank(ranks: Ranks) -> int:
    """This rank's share of the physical cores that it may run on, within its container's quota."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    host = socket.gethostname()
    neighbours = [their_cpus for their_host, their_cpus in ranks.gather((host, cpus)) if their_host == host]
    threads = _physical_cores(cpus) // neighbours.count(cpus)
    if quota := cpu_quota():
        threads = min(threads, int(quota / len(neighbours)))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    set_by_torchrun = asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ and len(neighbours) > 1
    if asked.isdigit() and not set_by_torchrun:
        threads = min(threads, int(asked))
    return max(1, threads)


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float | None:
    """The tightest limit, in cores, of this process's control group and those above it."""
    groups = [Path(line.rpartition(":")[2].lstrip("/")) for line in _read(membership).splitlines()] or [Path()]
    limits = []
    for group in {above for group in groups for above in (group, *group.parents)}:
        version_1 = [_read(root / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        for limit in (_read(root / group / "cpu.max").split(), version_1):
            if len(limit) == 2 and all(map(str.isdigit, limit)):
                limits.append(int(limit[0]) / int(limit[1]))
    return min(limits, default=None)


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, only to fault them in again for the next pack."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**31 - 1)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def _physical_cores(cpus: list[int]) -> int:
    return len({_read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus})


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""

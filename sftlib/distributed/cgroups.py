"""The limits that a container puts on this process: the tightest of its control groups and their parents."""

import math
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quota() -> float | None:
    """How many cores' worth of time this process may use, or None if there is no limit.

    A quota of 450,000 microseconds in each period of 100,000 is 4.5 cores.
    """
    limits = []
    for group in _groups():
        version_2 = read(CGROUPS / group / "cpu.max").split()
        version_1 = [read(CGROUPS / "cpu" / group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for fields in (version_2, version_1):
            # With no limit, the quota is "max" in version 2 and "-1" in version 1.
            if len(fields) == 2 and all(field.isdigit() for field in fields):
                quota, period = fields
                limits.append(int(quota) / int(period))
    return min(limits, default=None)


def memory_limit() -> float:
    """The bytes of memory that this process's container may use, or infinity if no group gives a number."""
    limits = []
    for group in _groups():
        version_2 = read(CGROUPS / group / "memory.max")
        version_1 = read(CGROUPS / "memory" / group / "memory.limit_in_bytes")
        limits += [int(limit) for limit in (version_2, version_1) if limit.isdigit()]
    return min(limits, default=math.inf)


def read(path: Path) -> str:
    """The text of a file under /sys or /proc, or an empty string on a system that lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _groups() -> set[Path]:
    """This process's groups and all their parents. The line `0::/job/step` gives `job/step`, `job` and `.`."""
    groups = {Path()}
    for line in read(MEMBERSHIP).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.add(group)
        groups.update(group.parents)
    return groups

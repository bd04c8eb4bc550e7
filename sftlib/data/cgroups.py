"""The limits that a container puts on this process."""

from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_quota() -> float | None:
    """The tightest limit, in cores, of this process's control groups and their parents."""
    own = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(MEMBERSHIP).splitlines()]
    limits = []
    for group in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        version_1 = [_read(CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        for limit in (_read(CGROUPS / group / "cpu.max").split(), version_1):
            if len(limit) == 2 and all(map(str.isdigit, limit)):
                limits.append(int(limit[0]) / int(limit[1]))
    return min(limits, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # each version of control groups has only its own files
        return ""

"""How many threads the kernels use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxinfer.errors import UsageError

MAX_THREADS = 1024


def thread_count() -> int:
    """`JAXINFER_NUM_THREADS`, or else the CPUs that this process may run on, within its cgroup's quota."""
    if forced := os.environ.get("JAXINFER_NUM_THREADS", "").strip():
        with suppress(ValueError):
            if 1 <= int(forced) <= MAX_THREADS:
                return int(forced)
        raise UsageError(f"JAXINFER_NUM_THREADS is {forced!r}. Unset it, or give a number from 1 to {MAX_THREADS}.")
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down: threads that overdraw the quota are all stopped until the period ends.
    return max(1, math.floor(min(cpus, cpu_quota())))


def cpu_quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that the tightest cgroup around this process allows; infinite if none limits it."""
    return min(map(_quota_of, _cgroup_folders(root)), default=math.inf)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container may see its own group at the mount's root, under a path that does not exist there.
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _quota_of(folder: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if quota > 0:
                return quota / period
    return math.inf

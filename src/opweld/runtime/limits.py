"""How many threads and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from opweld.errors import require

MOST_THREADS = 1024
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def thread_count(requested: object = None) -> int:
    """The caller's choice, or the environment's, or else one for each CPU that can be kept busy."""
    name = "threads"
    if requested is None and (text := os.environ.get("OPWELD_NUM_THREADS")):
        name, requested = "OPWELD_NUM_THREADS", int(text) if text.isdecimal() else text
    if requested is None:
        shared = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # not ours to refuse
        return min(
            int(shared) if shared.isdecimal() and int(shared) else usable_cpus(), MOST_THREADS
        )
    count = int(requested) if isinstance(requested, int | np.integer) else 0
    rule = f"it must be a whole number from 1 to {MOST_THREADS}"
    require(1 <= count <= MOST_THREADS, f"{name} is {requested!r}; {rule}")
    return count


def usable_cpus() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return min(len(allowed) or os.cpu_count() or 1, _quota())


@cache
def _quota() -> int:
    count = MOST_THREADS
    for folder in _cgroups("cpu"):
        numbers = _numbers(folder, "cpu.max") or _numbers(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(numbers) == 2 and min(numbers) > 0:
            count = min(count, math.ceil(numbers[0] / numbers[1]))
    return count


@cache
def memory_limit() -> float:
    """Bytes. Systems hand out more than they have, and end the process once it is touched."""
    try:
        limit: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        limit = math.inf
    for folder in _cgroups("memory"):
        limit = min(
            [limit, *_numbers(folder, "memory.max"), *_numbers(folder, "memory.limit_in_bytes")]
        )
    return limit


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups, of either version, and those above them."""
    try:
        lines = [line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in lines:
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / level for level in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Nothing, if a file is missing or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []

"""How many threads and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from opweld.errors import require
from opweld.support.hardware import allowed_cpus, performance_cores, physical_memory

MOST_THREADS = 1024
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def thread_count(requested: object = None) -> int:
    return default_threads()[0] if requested is None else _checked("threads", requested)


def default_threads() -> tuple[int, str]:
    """The environment's choice, or one for each core that can be kept busy, and what decided it."""
    if text := os.environ.get(name := "OPWELD_NUM_THREADS"):
        return _checked(name, int(text) if text.isdecimal() else text), name
    shared = os.environ.get(name := "OMP_NUM_THREADS", "").split(",")[0].strip()
    if shared.isdecimal() and int(shared):  # any other value is not ours to refuse
        return min(int(shared), MOST_THREADS), name
    count, reason = _cpu_limit()
    cores = performance_cores(frozenset(allowed_cpus())) or count
    return (cores, "the number of performance cores") if cores < count else (count, reason)


def usable_cpus() -> int:
    return _cpu_limit()[0]


def _checked(name: str, requested: object) -> int:
    count = int(requested) if isinstance(requested, int | np.integer) else 0
    rule = f"it must be a whole number from 1 to {MOST_THREADS}"
    require(1 <= count <= MOST_THREADS, f"{name} is {requested!r}; {rule}")
    return count


def _cpu_limit() -> tuple[int, str]:
    cpus = os.cpu_count() or 1
    allowed = len(allowed_cpus())
    if _quota() < allowed:
        return _quota(), "the control group's CPU quota"
    return allowed, "the CPU affinity" if allowed < cpus else "the number of CPUs"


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
    limit = physical_memory() or math.inf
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
            for mount in _mounts(controller) if controllers else [CGROUPS]:
                yield from (mount / level for level in (own, *own.parents))


def _mounts(controller: str) -> list[Path]:
    """Of version 1. A mount is named after its controllers, but not in the kernel's order."""
    return [mount for mount in CGROUPS.glob("*") if controller in mount.name.split(",")]


def _numbers(folder: Path, *names: str) -> list[int]:
    """Nothing, if a file is missing or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []

"""What Linux, macOS and Windows say of the machine: its cores, caches and memory.

Each answer is None where the system does not tell.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

DEVICES = Path("/sys/devices")
# On Arm, the share of the fastest core's capacity that a core needs in order to count. Middle
# cores have it. Little ones would hold the rest up.
LEAST_CAPACITY = 0.6

# The kinds of Windows's processor information, and one of its kinds of cache.
_CORE, _CACHE, _INSTRUCTIONS = 0, 2, 1


def allowed_cpus() -> Collection[int]:
    """The logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    if sys.platform == "win32":
        own, system = ctypes.c_size_t(), ctypes.c_size_t()
        _kernel32().GetProcessAffinityMask(ctypes.c_void_p(-1), *map(ctypes.byref, (own, system)))
        if own.value != system.value:
            return _bits(own.value)
    return range(os.cpu_count() or 1)


@cache
def performance_cores(cpus: frozenset[int]) -> int | None:
    """How many physical cores these CPUs belong to, leaving out efficiency cores beside faster
    ones."""
    if sys.platform == "darwin":
        return sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu")
    speeds = windows_cores(_processors(), cpus) if sys.platform == "win32" else _linux_cores(cpus)
    return sum(speed >= LEAST_CAPACITY * max(speeds) for speed in speeds) or None


def cache_bytes(level: int) -> int | None:
    """A performance core's share of its data cache at that level."""
    if sys.platform == "darwin":
        name = "l1dcachesize" if level == 1 else f"l{level}cachesize"
        size = sysctl(f"hw.perflevel0.{name}") or sysctl(f"hw.{name}")
        return size and size // (sysctl(f"hw.perflevel0.cpusperl{level}") or 1)
    if sys.platform == "win32":
        return windows_cache_bytes(_processors(), level)
    cpus = (DEVICES / f"system/cpu/cpu{number}" for number in range(os.cpu_count() or 1))
    cpu = max(cpus, key=_capacity)  # on Arm, the first is often a little core
    for entry in cpu.glob("cache/index*"):
        if _text(entry / "level") == str(level) and _text(entry / "type") != "Instruction":
            sharing = len(_listed(entry / "shared_cpu_list"))
            cores = max(sharing // max(len(_listed(cpu / "topology/thread_siblings_list")), 1), 1)
            with suppress(ValueError):
                return int(_text(entry / "size").removesuffix("K")) * 1024 // cores
    return None


def physical_memory() -> int | None:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        return status[1] if _kernel32().GlobalMemoryStatusEx(status) else None
    with suppress(ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


# ---- Linux ----


def _linux_cores(cpus: Collection[int]) -> list[float]:
    """The relative speed of each core. Intel's hybrid CPUs list their efficiency cores instead."""
    slow, cores = _listed(DEVICES / "cpu_atom/cpus"), dict[str, float]()
    for number in cpus:
        cpu = DEVICES / f"system/cpu/cpu{number}"
        siblings = _text(cpu / "topology/thread_siblings_list") or str(number)
        if siblings not in cores:
            cores[siblings] = 0 if number in slow else _capacity(cpu)
    return list(cores.values())


def _capacity(cpu: Path) -> float:
    return float(_text(cpu / "cpu_capacity") or 1)


def _listed(path: Path) -> set[int]:
    """From text such as "0-3,8"."""
    ranges = (part.split("-") for part in _text(path).split(",") if part)
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


# ---- macOS ----


def sysctl(name: str) -> int | None:
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    call = ctypes.CDLL(None).sysctlbyname
    failed = call(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return None if failed else value.value


# ---- Windows ----


def windows_cores(information: bytes, cpus: Collection[int]) -> list[float]:
    """1 for each core of the highest class, and 0 for the others."""
    is_limited, classes = len(cpus) < (os.cpu_count() or 1), []
    for record in _records(information, _CORE):
        efficiency_class, mask, group = struct.unpack_from("<xB22xQH", record)
        # An affinity mask covers one group of up to 64 CPUs, and every group numbers them from 0.
        if not is_limited or (group == 0 and not _bits(mask).isdisjoint(cpus)):
            classes.append(efficiency_class)
    return [float(own == max(classes)) for own in classes]


def windows_cache_bytes(information: bytes, level: int) -> int | None:
    """That of the first core, which is a performance core."""
    cores = [struct.unpack_from("<24xQH", record) for record in _records(information, _CORE)]
    for record in _records(information, _CACHE):
        at, size, kind, mask, group = struct.unpack_from("<B3xII20xQH", record)
        if at == level and kind != _INSTRUCTIONS:
            sharing = sum(own == group and core & mask != 0 for core, own in cores)
            return int(size // max(sharing, 1))
    return None


def _records(information: bytes, wanted: int) -> Iterator[bytes]:
    while information:
        kind, size = struct.unpack_from("<II", information)
        if kind == wanted:
            yield information[8:size]
        information = information[size:]


@cache
def _processors() -> bytes:
    """Every SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX record."""
    ask, size, everything = _kernel32().GetLogicalProcessorInformationEx, ctypes.c_uint32(), 0xFFFF
    ask(everything, None, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    return buffer.raw if ask(everything, buffer, ctypes.byref(size)) else b""


def _bits(mask: int) -> set[int]:
    return {bit for bit in range(64) if mask >> bit & 1}


def _kernel32() -> Any:
    return ctypes.CDLL("kernel32")

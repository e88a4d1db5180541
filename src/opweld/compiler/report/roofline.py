"""Measure this machine's roofline: multiply-adds a second, and bytes read from memory."""

import time
from dataclasses import dataclass, replace
from functools import cache

from opweld.jit.control import Var, loop
from opweld.jit.target import host
from opweld.jit.values import Val, fma
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.runtime.schedule import Schedule
from opweld.tensor.dims import Argument, Dim
from opweld.tensor.dtypes import f32
from opweld.tensor.memory import Buffer

TRIPS = 200_000  # in a task of multiply-adds: half a millisecond
TASK_BYTES, ALL_BYTES = 1 << 20, 256 << 20  # more than a last-level cache holds
SECONDS = 0.15


@dataclass(frozen=True)
class Peaks:
    flops: float
    bandwidth: float


@dataclass(frozen=True, kw_only=True)
class _PeakProbe(Kernel):
    """Independent chains of multiply-adds, on registers alone or on what is read from `data`."""

    data: Buffer
    count: Argument
    chains: int
    lanes: int
    reads: bool

    @property
    def tasks(self) -> Dim:
        return self.count

    @property
    def scratch_bytes(self) -> Dim:
        return 4 * self.chains * self.lanes

    def emit(self, frame: Frame, task: Val) -> None:
        data, step = frame.pointer(self.data, f32), self.chains * self.lanes
        starts, x = range(0, step, self.lanes), data.load(self.lanes)
        sums = [Var((data + start).load(self.lanes)) for start in starts]
        with loop(0, TASK_BYTES // 4 if self.reads else TRIPS * step, step) as at:
            row = data + (task * (TASK_BYTES // 4) + at)
            for start, total in zip(starts, sums, strict=True):
                total.value = fma(
                    (row + start).load(self.lanes) if self.reads else x, x, total.value
                )
        for start, total in zip(starts, sums, strict=True):
            (frame.scratch.cast(f32) + start).store(total.value)


def fma_peak(threads: int) -> float:
    chains, tasks = host().registers * 3 // 4, 8 * threads
    return 2 * TRIPS * chains * host().lanes * tasks / _best(tasks, chains, False, threads)


@cache
def measure_peaks(threads: int) -> Peaks:
    return Peaks(fma_peak(threads), ALL_BYTES / _best(ALL_BYTES // TASK_BYTES, 8, True, threads))


def _best(tasks: int, chains: int, reads: bool, threads: int) -> float:
    memory, data = aligned_bytes(ALL_BYTES if reads else TASK_BYTES), Buffer("external")
    memory.fill(0)
    probe = _PeakProbe(
        data=data, count=Argument(tasks), chains=chains, lanes=host().lanes, reads=reads
    )
    target = replace(host(), checks_bounds=False)
    schedule, times = Schedule([probe], [data], target, threads), list[float]()
    while sum(times) < SECONDS or len(times) < 3:
        start = time.perf_counter()
        schedule.run([address_of(memory)], {})
        times.append(time.perf_counter() - start)
    return min(times)

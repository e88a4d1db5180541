"""A list of kernels, compiled and laid out as a table that one foreign call runs."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from opweld.errors import InternalError, InvalidError
from opweld.jit.bounds import Miss
from opweld.jit.target import Target
from opweld.runtime.arena import share_slots
from opweld.runtime.arrays import address_of, aligned, aligned_bytes
from opweld.runtime.checking import POISON, out_of_bounds
from opweld.runtime.kernel import REPORT, Kernel
from opweld.runtime.pool import pool
from opweld.runtime.team import Job, counter_words
from opweld.runtime.timeline import Timeline, recorder
from opweld.support.recent import ByShape
from opweld.tensor.dims import Atom, Dim, resolve
from opweld.tensor.dtypes import Array
from opweld.tensor.memory import Buffer

Sizes = Mapping[Atom, int]
# Another library's threads: each calls a C function with one argument, and all have returned after.
Fork = Callable[[int, int], None]

# What a workspace may hold beyond its needs, so that one huge input is not paid for for ever.
SPARE_BYTES = 256 << 20


@dataclass(frozen=True)
class Sizing:
    """What a schedule comes to at one shape. Offsets are into a workspace's memory."""

    numbers: Array  # for the slots of `Schedule.sized`: sizes, and then offsets of temporaries
    threads: int
    counter_bytes: int  # the counters come first, and then each thread's scratch
    scratch_bytes: int
    nbytes: int


class Schedule:
    """Every argument of every kernel is a slot in one table of values.

    The `externals` come first, and are all that a run has to fill in. Several threads may run a
    schedule at once: each takes a workspace of its own.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        externals: Sequence[Buffer],
        target: Target,
        threads: int,
        flush_denormals: bool = True,
    ) -> None:
        self.kernels, self.threads, self.flush_denormals = kernels, threads, flush_denormals
        self.externals, self.target = len(externals), target
        self.slots: dict[Buffer | Dim, int] = {buffer: i for i, buffer in enumerate(externals)}
        self._codes = [kernel.compile(target) for kernel in kernels]
        self._arguments = [_words(list(map(self._slot, k.parameters(target)))) for k in kernels]
        self.tasks, self.scratch = [k.tasks for k in kernels], {k.scratch_bytes for k in kernels}
        steps = zip(self._codes, self._arguments, self.tasks, strict=True)
        self.steps = _words(
            [w for c, a, n in steps for w in (c.address, ctypes.addressof(a), self._slot(n))]
        )
        self.arena = share_slots([kernel.buffers for kernel in kernels])
        self._dims = [slot for slot in self.slots if not isinstance(slot, Buffer)]
        temporaries = [buffer for sharers in self.arena for buffer in sharers]
        self.sized = np.array([self.slots[slot] for slot in (*self._dims, *temporaries)], np.intp)
        self.is_offset = np.arange(len(self.sized)) >= len(self._dims)
        self._sizings = ByShape[Sizing]()
        self._idle: list[Workspace] = []
        constants = (slot for slot in self.slots if isinstance(slot, Buffer))
        self._constant_bytes = sum(b.data.nbytes for b in constants if b.data is not None)

    @property
    def nbytes(self) -> int:
        """Of its constants, and of the workspaces that are not in use."""
        return self._constant_bytes + sum(space.nbytes for space in self._idle.copy())

    def _slot(self, argument: Buffer | Dim) -> int:
        return self.slots.setdefault(argument, len(self.slots))

    def sizing(self, sizes: Sizes) -> Sizing:
        """Work out every size and offset for a shape. No code is generated."""
        if found := self._sizings.get(key := tuple(sizes.items())):
            return found
        number: Callable[[Dim], int] = cache(lambda dim: resolve(dim, sizes.__getitem__))
        threads = min(self.threads, max([1, *map(number, self.tasks)]))
        counters = 8 * counter_words(len(self.tasks), threads)
        scratch = aligned(max([0, *map(number, self.scratch)]))
        numbers, end = list(map(number, self._dims)), counters + threads * scratch
        for sharers in self.arena:
            numbers += [end] * len(sharers)
            end += aligned(max(0, *(number(buffer.nbytes) for buffer in sharers)))
        words = np.frombuffer(_words(numbers), np.int64)
        return self._sizings.keep(key, Sizing(words, threads, counters, scratch, end))

    def run(self, addresses: Sequence[int], sizes: Sizes, fork: Fork | None = None) -> None:
        """`addresses` are those of the external buffers, which the caller has checked."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self)
        try:
            if workspace.sizes != sizes:
                workspace.resize(self, sizes)
            workspace.values[: self.externals] = addresses
            if (timelines := recorder.get()) is None:
                workspace.run(fork)
            else:
                timelines.append(Timeline(self.kernels, dict(sizes), workspace.run_timed(fork)))
            if workspace.report and workspace.report[Miss.CALLER]:
                raise self._miss(workspace.report, workspace.values)
            workspace.raise_fault()
        finally:
            self._idle.append(workspace)

    def _miss(self, report: Sequence[int], values: Sequence[int]) -> InternalError:
        """The error for a report. The address of its slots tells which step filled it in."""
        step = [ctypes.addressof(slots) for slots in self._arguments].index(report[Miss.CALLER])
        kernel = self.kernels[step]
        return out_of_bounds(kernel, report, [values[self.slots[n]] for n in kernel.limits])


class Workspace:
    """The memory that one run changes. It grows with the shapes that it sees."""

    def __init__(self, schedule: Schedule) -> None:
        self.sizes: Sizes | None = None
        self.values = _words([0] * len(schedule.slots))
        self._pool, self._threads, self._memory = pool(), 1, aligned_bytes(0)
        buffers = [slot for slot in schedule.slots if isinstance(slot, Buffer)]
        self._faults = [buffer for buffer in buffers if buffer.role == "fault"]
        self._flags = np.zeros(len(self._faults), np.uint8)
        for number, fault in enumerate(self._faults):
            self.values[schedule.slots[fault]] = address_of(self._flags) + number
        for buffer in buffers:
            if buffer.data is not None and schedule.slots[buffer] >= schedule.externals:
                self.values[schedule.slots[buffer]] = address_of(buffer.data)
        self.report = _words([0] * Miss.WORDS) if REPORT in schedule.slots else None
        if self.report:
            self.values[schedule.slots[REPORT]] = ctypes.addressof(self.report)
        self._job = _words([0] * Job.WORDS)
        self._job[Job.STEP_COUNT] = len(schedule.kernels)
        self._job[Job.STEPS] = ctypes.addressof(schedule.steps)
        self._job[Job.VALUES] = ctypes.addressof(self.values)
        self._job[Job.POOL] = self._pool.address
        self._seats = _words([0] * schedule.threads)
        self._job[Job.SEATS] = ctypes.addressof(self._seats)
        self._job[Job.FLUSH] = schedule.flush_denormals

    @property
    def nbytes(self) -> int:
        return self._memory.size

    def resize(self, schedule: Schedule, sizes: Sizes) -> None:
        self.sizes, sizing = None, schedule.sizing(sizes)
        if not sizing.nbytes <= self.nbytes <= sizing.nbytes + SPARE_BYTES:
            self._memory = aligned_bytes(0)  # let go of the old block first
            self._memory = aligned_bytes(sizing.nbytes)
        start = address_of(self._memory)
        values = np.frombuffer(self.values, np.int64)
        values[schedule.sized] = sizing.numbers + schedule.is_offset * start
        self._job[Job.COUNTERS], self._job[Job.SCRATCH] = start, start + sizing.counter_bytes
        self._job[Job.SCRATCH_BYTES], self._job[Job.THREADS] = sizing.scratch_bytes, sizing.threads
        self._threads, self._counter_bytes, self.sizes = sizing.threads, sizing.counter_bytes, sizes

    def run(self, fork: Fork | None = None) -> None:
        if self._faults:
            self._flags.fill(0)
        if self.report:
            self.report[Miss.CALLER] = 0
            self._memory.fill(POISON)
        if fork and self._threads > 1:
            ctypes.memset(self._job[Job.COUNTERS], 0, self._counter_bytes)
            self._job[Job.JOINED] = 0
            fork(self._pool.join.address, ctypes.addressof(self._job))
        else:
            if self._threads > 1:
                self._pool.staff(self._threads)
            self._pool.run(self._job)

    def raise_fault(self) -> None:
        """Raise the error for any bad input that the last run met."""
        if self._faults and self._flags.any():
            raise InvalidError(self._faults[int(self._flags.argmax())].label)

    def run_timed(self, fork: Fork | None) -> Array:
        """The counter's rate is found from the length of the run itself."""
        ticks = np.zeros((self._job[Job.STEP_COUNT], self._threads, 3), np.int64)
        self._job[Job.TIMES], start = address_of(ticks), time.perf_counter()
        try:
            self.run(fork)
        finally:
            seconds, self._job[Job.TIMES] = time.perf_counter() - start, 0
        noted = ticks[ticks > 0] if ticks.any() else np.ones(1)
        return np.where(ticks > 0, ticks - noted.min(), np.nan) * seconds / max(np.ptp(noted), 1)


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)

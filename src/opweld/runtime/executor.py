"""Run an `Executable`: work out its sizes, give it memory, and make one foreign call."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweld.errors import InternalError, InvalidError
from opweld.jit.code import Violation
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.executable import THREADS, Executable, MemoryPlan
from opweld.runtime.stopping import NEVER, current_stop
from opweld.runtime.structures import Job
from opweld.runtime.thread_pool import thread_pool
from opweld.runtime.timeline import Timeline, recorder
from opweld.tensor.dims import SymbolValues
from opweld.tensor.dtypes import Array
from opweld.tensor.evaluation import resolve
from opweld.tensor.size_text import SizeSpeller

# Another library's threads: each calls a C function with one argument, and all have returned after.
ParallelRegion = Callable[[int, int], None]

# What a workspace may hold beyond its needs, so that one huge input is not paid for for ever.
SPARE_BYTES = 256 << 20
# The checking mode fills a workspace with this, so that reading what no kernel wrote gives NaN.
POISON = 0xFF


class Executor:
    """Several threads may call `run` at once: each takes a workspace of its own."""

    def __init__(self, executable: Executable, threads: int | None = None) -> None:
        self.executable, steps = executable, executable.launches
        self.threads = threads or executable.threads
        self.slot_lists = [_words(step.slots) for step in steps]
        rows = zip(steps, map(ctypes.addressof, self.slot_lists), strict=True)
        self.step_table = _words([w for s, slots in rows for w in (s.code.address, slots, s.tasks)])
        self.sized_slots = np.array([*executable.size_slots, *executable.arena_slots], np.intp)
        self._idle: list[Workspace] = []

    @property
    def workspace_bytes(self) -> int:
        """Of those that are not in use."""
        return sum(workspace.nbytes for workspace in self._idle.copy())

    def run(
        self, addresses: Sequence[int], sizes: SymbolValues, parallel: ParallelRegion | None = None
    ) -> None:
        """`addresses` are those of the external buffers, which the caller has checked."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self)
        try:
            if workspace.sizes != sizes:
                workspace.resize(self, sizes)
            workspace.values[: self.executable.external_count] = addresses
            workspace.job[Job.STOP] = (stop := current_stop.get()).address
            if (timelines := recorder.get()) is None:
                workspace.run(parallel)
            else:
                times = workspace.run_timed(parallel)
                timelines.append(Timeline(self.executable.steps.value, dict(sizes), times))
            if stop is not NEVER:
                stop.check()
            if workspace.violation and workspace.violation[Violation.CALLER]:
                raise self._out_of_bounds(workspace.violation, sizes)
            workspace.raise_fault(sizes)
        finally:
            self._idle.append(workspace)

    def _out_of_bounds(self, violation: Sequence[int], sizes: SymbolValues) -> InternalError:
        """Steps may share their code, so the address of its slots tells which one failed."""
        callers = list(map(ctypes.addressof, self.slot_lists))
        step = self.executable.steps.value[callers.index(violation[Violation.CALLER])]
        buffers = [(f"{role} buffer", nbytes) for role, nbytes in step.buffers]
        name, nbytes = [*buffers, ("scratch memory", step.scratch_bytes)][
            violation[Violation.BUFFER]
        ]
        verb = "write" if violation[Violation.IS_STORE] else "read"
        first, count = violation[Violation.OFFSET], violation[Violation.BYTES]
        described = SizeSpeller({}, sizes).text(step.description)
        return InternalError(
            f"the kernel {step.kind} '{described}' was about to {verb} bytes {first} to "
            f"{first + count - 1} of its {name} of {resolve(nbytes, sizes.__getitem__)} bytes; "
            "this is a bug, please report it"
        )


class Workspace:
    """The memory that one run changes. It grows with the shapes that it sees.

    Once it has had to grow, it reserves as much again. Pages cost nothing until they are used, and
    a slightly larger shape then faults in only the pages that it adds.
    """

    def __init__(self, executor: Executor) -> None:
        executable = executor.executable
        self.sizes: SymbolValues | None = None
        self.values = _words([0] * executable.slot_count)
        self._pool = thread_pool(executable.scheduler)
        self._threads, self._memory = 1, aligned_bytes(0)
        for slot, array in executable.constants.items():
            self.values[slot] = address_of(array)
        self._faults = list(executable.faults.values())
        self._fault_flags = (ctypes.c_char * len(self._faults))()
        for number, slot in enumerate(executable.faults):
            self.values[slot] = ctypes.addressof(self._fault_flags) + number
        self.violation = None
        if executable.violation_report is not None:
            self.violation = _words([0] * Violation.WORDS)
            self.values[executable.violation_report] = ctypes.addressof(self.violation)
        self._members = _words([0] * executor.threads)
        self.job = _words([0] * Job.WORDS)
        self.job[Job.STEP_COUNT] = len(executable.launches)
        self.job[Job.STEPS] = ctypes.addressof(executor.step_table)
        self.job[Job.VALUES] = ctypes.addressof(self.values)
        self.job[Job.POOL] = self._pool.address
        self.job[Job.MEMBERS] = ctypes.addressof(self._members)
        self.job[Job.FLUSH] = executable.flush_denormals

    @property
    def nbytes(self) -> int:
        return self._memory.size

    def resize(self, executor: Executor, sizes: SymbolValues) -> None:
        self.sizes, executable = None, executor.executable
        found = executable.sizes.evaluate({**sizes, THREADS: executor.threads})
        plan = MemoryPlan(*found[: len(MemoryPlan._fields)].tolist())
        if not plan.nbytes <= self.nbytes <= plan.nbytes + SPARE_BYTES:
            spare = min(plan.nbytes, SPARE_BYTES // 2) if self.nbytes else 0
            self._memory = aligned_bytes(0)  # let go of the old block first
            self._memory = aligned_bytes(plan.nbytes, spare)
        start = address_of(self._memory)
        found[len(found) - len(executable.arena_slots) :] += start
        np.frombuffer(self.values, np.int64)[executor.sized_slots] = found[len(plan) :]
        self.job[Job.COUNTERS], self.job[Job.SCRATCH] = start, start + plan.counter_bytes
        self.job[Job.SCRATCH_BYTES], self.job[Job.THREADS] = plan.scratch_bytes, plan.threads
        self._threads, self._counter_bytes, self.sizes = plan.threads, plan.counter_bytes, sizes

    def run(self, parallel: ParallelRegion | None = None) -> None:
        if self._faults:
            self._fault_flags.raw = bytes(len(self._faults))
        if self.violation:
            self.violation[Violation.CALLER] = 0
            self._memory.fill(POISON)
        if parallel and self._threads > 1:
            ctypes.memset(self.job[Job.COUNTERS], 0, self._counter_bytes)
            self.job[Job.JOINED] = 0
            parallel(self._pool.code.join_job.address, ctypes.addressof(self.job))
        else:
            if self._threads > 1:
                self._pool.ensure_workers(self._threads)
            self._pool.run_job(self.job)

    def raise_fault(self, sizes: SymbolValues) -> None:
        """Raise the error for any bad input that the last run met."""
        if self._faults and (from_first := self._fault_flags.raw.lstrip(b"\0")):
            raise InvalidError(SizeSpeller({}, sizes).text(self._faults[-len(from_first)]))

    def run_timed(self, parallel: ParallelRegion | None) -> Array:
        """Run, and give the seconds at which each thread began, finished and left each step.

        The cycle counter's rate is found from the length of the run itself.
        """
        ticks = np.zeros((self.job[Job.STEP_COUNT], self._threads, 3), np.int64)
        self.job[Job.TIMES], start = address_of(ticks), time.perf_counter()
        try:
            self.run(parallel)
        finally:
            seconds, self.job[Job.TIMES] = time.perf_counter() - start, 0
        noted = ticks[ticks > 0] if ticks.any() else np.ones(1)
        return np.where(ticks > 0, ticks - noted.min(), np.nan) * seconds / max(np.ptp(noted), 1)


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)

"""Run schedules with every buffer on pages of its own, between unreadable ones.

A program keeps its temporaries in one arena and its packed weights in one block, where a stray
access lands in a neighbour and goes unseen. Here it is a segmentation fault. So is a write to a
buffer that the kernel does not list in `writes`. Whatever nothing has written yet holds poison.
"""

import ctypes
import mmap
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pytest

from opweld.errors import InvalidError
from opweld.jit.code import Violation
from opweld.runtime.arrays import address_of
from opweld.runtime.executor import Executor
from opweld.runtime.kernel import VIOLATION_REPORT
from opweld.runtime.link import Linker
from opweld.tensor.evaluation import resolve
from opweld.tensor.memory import Buffer
from tests.helpers import NOTHING, READ, WRITE, protect

GUARD_BYTES = 1 << 20  # so that a step of a whole row or panel still lands in it
PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
Task = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # slots, values, task and scratch


class Fence:
    """Bytes that end, or start, at an unreadable page."""

    def __init__(self, count, at_end, fill):
        size = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD_BYTES, **PRIVATE), np.uint8)
        protect(address_of(memory), memory.size, NOTHING)
        self._pages = address_of(memory) + GUARD_BYTES, size
        self.allow(WRITE)
        start = GUARD_BYTES + (size - count) * at_end
        self.address, self.bytes = address_of(memory) + start, memory[start : start + count]
        self.bytes[:] = fill

    def allow(self, access):
        protect(*self._pages, access)


@dataclass
class Guards:
    at_end: bool
    poison: int
    kernels: list = field(default_factory=list)  # those that have run a task
    _given: dict = field(default_factory=dict)
    _linked: list = field(default_factory=list)

    def copy(self, array):
        """For an input."""
        copy = self.blank(array)
        copy[...] = array
        return copy

    def blank(self, array):
        """For an output."""
        fence = Fence(array.nbytes, self.at_end, self.poison)
        self._given[fence.address] = fence
        return fence.bytes.view(array.dtype).reshape(array.shape)

    @contextmanager
    def installed(self):
        """In place of the pool and the arena, also for the kernels that run while compiling."""
        link = Linker.link

        def recording(linker, kernels, *rest):
            executable = link(linker, kernels, *rest)
            self._linked.append((executable, kernels, linker.target))
            return executable

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Linker, "link", recording)
            patch.setattr(Executor, "run", lambda own, *given: self._run(own.executable, *given))
            yield self

    def _run(self, executable, addresses, sizes):
        def number(dim):
            return resolve(dim, sizes.__getitem__)

        kernels, target = next(rest for own, *rest in self._linked if own is executable)
        steps = list(zip(kernels, executable.launches, strict=True))
        slots = {
            buffer: slot
            for kernel, step in steps
            for buffer, slot in zip(kernel.arguments, step.slots, strict=False)
            if isinstance(buffer, Buffer)
        }
        written = {buffer for kernel in kernels for buffer in kernel.writes}
        given, fences = dict(enumerate(addresses)), {}
        for buffer, slot in slots.items():
            data = None if buffer in written else executable.constants.get(slot)
            fences[buffer] = self._fence(buffer, given.get(slot), data, number)
        fences[VIOLATION_REPORT] = report = Fence(8 * Violation.WORDS, self.at_end, 0)
        for kernel, step in steps:
            self._run_kernel(kernel, target, Task(step.code.address), fences, number)
            assert not report.bytes.any(), f"{kernel.describe()} failed a bounds check"
        for buffer, slot in slots.items():
            fences[buffer].allow(WRITE)
            if slot in executable.faults and fences[buffer].bytes[0]:
                raise InvalidError(executable.faults[slot])
            if slot in executable.constants and buffer in written:
                executable.constants[slot][:] = fences[buffer].bytes

    def _fence(self, buffer, address, data, number):
        if buffer.role == "external":  # NumPy gives an empty array any address
            return self._given.get(address) or self._empty(buffer, number)
        if buffer.role == "fault":
            return Fence(1, self.at_end, 0)
        if data is None:
            return Fence(number(buffer.nbytes), self.at_end, self.poison)
        return Fence(data.nbytes, self.at_end, np.frombuffer(data.tobytes(), "u1"))

    def _empty(self, buffer, number):
        assert number(buffer.nbytes) == 0, "pass arrays from `copy` and `blank`"
        return Fence(0, self.at_end, 0)

    def _run_kernel(self, kernel, target, call, fences, number):
        """Tasks may run in any order, and none may count on what another left in scratch."""
        for buffer in kernel.buffers:
            may_write = buffer in kernel.writes or buffer.role == "fault"
            fences[buffer].allow(WRITE if may_write else READ)
        parameters = kernel.parameters(target)
        values = np.int64(
            [fences[p].address if isinstance(p, Buffer) else number(p) for p in parameters]
        )
        slots, tasks = np.arange(values.size, dtype=np.int64), range(number(kernel.tasks))
        scratch = Fence(number(kernel.scratch_bytes), self.at_end, self.poison)
        for task in tasks if self.at_end else reversed(tasks):
            call(address_of(slots), address_of(values), task, scratch.address)
            scratch.bytes[:] = self.poison
        self.kernels += [kernel] * bool(tasks)


def both_ends():
    """One poison is NaN or -1. The other is huge, since a maximum may pass over a NaN."""
    return Guards(at_end=True, poison=0xFF), Guards(at_end=False, poison=0x7F)

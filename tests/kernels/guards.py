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
from opweld.jit.bounds import Miss
from opweld.runtime.arrays import address_of
from opweld.runtime.kernel import REPORT
from opweld.runtime.schedule import Schedule
from opweld.tensor.dims import resolve
from opweld.tensor.memory import Buffer

GUARD_BYTES = 1 << 20  # so that a step of a whole row or panel still lands in it
NOTHING, READ, WRITE = 0, mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE
Task = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # slots, values, task and scratch

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Fence:
    """Bytes that end, or start, at an unreadable page."""

    def __init__(self, count, at_end, fill):
        size = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
        assert mprotect(address_of(memory), memory.size, NOTHING) == 0
        self._pages = address_of(memory) + GUARD_BYTES, size
        self.allow(WRITE)
        start = GUARD_BYTES + (size - count) * at_end
        self.address, self.bytes = address_of(memory) + start, memory[start : start + count]
        self.bytes[:] = fill

    def allow(self, access):
        assert mprotect(*self._pages, access) == 0


@dataclass
class Guards:
    at_end: bool
    poison: int
    kernels: list = field(default_factory=list)  # those that have run a task
    _given: dict = field(default_factory=dict)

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
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Schedule, "run", lambda schedule, *given: self._run(schedule, *given))
            yield self

    def _run(self, schedule, addresses, sizes):
        def number(dim):
            return resolve(dim, sizes.__getitem__)

        written = {buffer for kernel in schedule.kernels for buffer in kernel.writes}
        given, fences = dict(zip(schedule.slots, addresses, strict=False)), {}
        for buffer in (buffer for kernel in schedule.kernels for buffer in kernel.buffers):
            if buffer not in fences:
                fences[buffer] = self._fence(buffer, given.get(buffer), buffer in written, number)
        fences[REPORT] = Fence(8 * Miss.WORDS, self.at_end, 0)
        for kernel, code in zip(schedule.kernels, schedule._codes, strict=True):
            self._run_kernel(kernel, schedule.target, Task(code.address), fences, number)
            assert not fences[REPORT].bytes.any(), f"{kernel.describe()} failed a bounds check"
        for buffer, fence in fences.items():
            fence.allow(WRITE)
            if buffer.role == "fault" and fence.bytes[0]:
                raise InvalidError(buffer.label)
            if buffer.role == "constant" and buffer in written:
                buffer.data[:] = fence.bytes

    def _fence(self, buffer, address, is_written, number):
        if buffer.role == "external":  # NumPy gives an empty array any address
            return self._given.get(address) or self._empty(buffer, number)
        if buffer.role == "fault":
            return Fence(1, self.at_end, 0)
        if buffer.data is None or is_written:
            return Fence(number(buffer.nbytes), self.at_end, self.poison)
        return Fence(buffer.data.nbytes, self.at_end, np.frombuffer(buffer.data.tobytes(), "u1"))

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

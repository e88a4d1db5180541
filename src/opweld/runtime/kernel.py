"""The base class of kernels, and their calling convention.

A kernel is a frozen dataclass that holds every decision of its planner, with an `emit` method that
traces one task. Its code depends on that plan alone, and is cached by the plan's `Fingerprint`:

    void entry(slots, values, task, scratch)      argument i is values[slots[i]]

The cache knows the source of opweld's own classes only. A plan that holds any other class may run
any code while it is traced, so it is traced at each compile and known by its LLVM text.
"""

from __future__ import annotations

from opweld.jit import cache
from opweld.jit.bounds import Bounds, Reporter
from opweld.jit.code import Code
from opweld.jit.machine import Source
from opweld.jit.memory import Pointer
from opweld.jit.target import Target
from opweld.jit.trace import at_entry
from opweld.jit.values import Val
from opweld.runtime.fingerprint import Fingerprint
from opweld.runtime.frame import Frame
from opweld.support.cached import cached_property
from opweld.tensor.dims import Atom, Dim
from opweld.tensor.dtypes import s64, u8
from opweld.tensor.memory import Buffer

VIOLATION_REPORT = Buffer("external")  # where the checking mode reports an access out of bounds


class Kernel:
    @property
    def tasks(self) -> Dim:
        """How many independent pieces the work has. Any thread may run any of them."""
        raise NotImplementedError

    @property
    def scratch_bytes(self) -> Dim:
        """Private memory that a task needs."""
        return 0

    @property
    def writes(self) -> tuple[Buffer, ...]:
        raise NotImplementedError

    @property
    def operations(self) -> Dim:
        """Multiplications and additions, where they are what takes the time."""
        return 0

    def emit(self, frame: Frame, task: Val) -> None:
        """Trace one task. The code may depend on nothing but the kernel's fields and the target."""
        raise NotImplementedError

    def describe(self) -> str:
        """One line for `explain()`."""
        return type(self).__name__

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self)

    @property
    def arguments(self) -> list[Buffer | Atom]:
        return list(self.fingerprint.arguments)

    @cached_property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]

    @property
    def buffer_bytes(self) -> list[Dim]:
        """The bytes in each buffer, and then in a task's scratch memory."""
        return [*(buffer.nbytes for buffer in self.buffers), self.scratch_bytes]

    def parameters(self, target: Target) -> list[Buffer | Dim]:
        """What the code finds through its slots. The checking mode adds to the arguments."""
        if target.checks_bounds:
            return [*self.arguments, *self.buffer_bytes, VIOLATION_REPORT]
        return [*self.arguments]

    def source(self, target: Target) -> Source:
        def body(slots: Val, values: Val, task: Val, scratch: Val) -> None:
            with at_entry():
                numbers, table = Pointer.at(slots, s64), Pointer.at(values, s64)
                words = [table[numbers[i]] for i in range(len(self.parameters(target)))]
            found = dict(zip(self.arguments, words, strict=False))
            starts = [*(found[buffer] for buffer in self.buffers), scratch]
            if target.checks_bounds:
                *buffer_bytes, report = words[len(found) :]
                pointers = _checked(starts, buffer_bytes, Reporter(report, caller=slots))
            else:
                pointers = [Pointer.at(start, u8) for start in starts]
            buffers = dict(zip(self.buffers, pointers, strict=False))
            sizes = {atom: value for atom, value in found.items() if isinstance(atom, Atom)}
            self.emit(Frame(buffers, sizes, scratch=pointers[-1]), task)

        return Source(body, 4, target)

    def is_cached(self, target: Target) -> bool:
        return self.fingerprint.determines_code and cache.holds(self.fingerprint.text, target)

    def compile(self, target: Target, traced: Source | None = None) -> Code:
        if not self.fingerprint.determines_code:
            source = traced or self.source(target)
            return cache.compiled(source.text, target, lambda: source)
        return cache.compiled(self.fingerprint.text, target, lambda: traced or self.source(target))


def _checked(starts: list[Val], buffer_bytes: list[Val], reporter: Reporter) -> list[Pointer]:
    return [
        Pointer.at(start, u8, Bounds(start, nbytes, number, reporter))
        for number, (start, nbytes) in enumerate(zip(starts, buffer_bytes, strict=True))
    ]

"""What the runtime needs of a kernel, and how a kernel finds its arguments.

A kernel is a frozen dataclass that holds every decision of its planner, with an `emit` method that
traces one task. Its code depends on that plan alone. The buffers and run-time sizes in the plan
are numbered in order of appearance and become arguments, so all plans that differ only in those
share one piece of code.

The cache knows the source of opweld's own classes only. A plan that holds any other class may run
any code while it is traced, so it is traced at each compile and known by its LLVM text.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from opweld.formula.expr import Expr, walk
from opweld.jit import cache
from opweld.jit.bounds import Bounds, Reporter
from opweld.jit.control import word
from opweld.jit.machine import Code, Source
from opweld.jit.memory import Pointer
from opweld.jit.target import Target
from opweld.jit.trace import at_entry
from opweld.jit.values import Int, Val, larger, select, smaller
from opweld.support.cached import cached_property
from opweld.tensor.dims import Atom, Call, Dim, Index, Sym, at_most, evaluate
from opweld.tensor.dtypes import DType, s64, u8
from opweld.tensor.memory import Buffer

REPORT = Buffer("external")  # where the checking mode reports a miss; each workspace has its own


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
        """Trace one task. Every decision has been made."""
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

    @property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]

    @property
    def limits(self) -> list[Dim]:
        """The bytes in each buffer, and then in a task's scratch memory."""
        sizes = (b.nbytes if b.data is None else b.data.nbytes for b in self.buffers)
        return [*sizes, self.scratch_bytes]

    def parameters(self, target: Target) -> list[Buffer | Dim]:
        """What the code finds through its slots. The checking mode adds to the arguments."""
        return (
            [*self.arguments, *self.limits, REPORT] if target.checks_bounds else [*self.arguments]
        )

    def source(self, target: Target) -> Source:
        def body(slots: Val, values: Val, task: Val, scratch: Val) -> None:
            with at_entry():
                numbers, table = Pointer.at(slots, s64), Pointer.at(values, s64)
                words = [table[numbers[i]] for i in range(len(self.parameters(target)))]
            found = dict(zip(self.arguments, words, strict=False))
            starts = [*(found[buffer] for buffer in self.buffers), scratch]
            if target.checks_bounds:
                *limits, report = words[len(found) :]
                pointers = _checked(starts, limits, Reporter(report, caller=slots))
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


def _checked(starts: list[Val], limits: list[Val], reporter: Reporter) -> list[Pointer]:
    return [
        Pointer.at(start, u8, Bounds(start, limit, number, reporter))
        for number, (start, limit) in enumerate(zip(starts, limits, strict=True))
    ]


class Frame:
    """A kernel's arguments while it is traced."""

    def __init__(
        self, buffers: Mapping[Buffer, Pointer], sizes: Mapping[Atom, Val], scratch: Pointer
    ) -> None:
        self._buffers, self.scratch = buffers, scratch
        self._sizes: dict[Dim, Int] = dict(sizes.items())

    def pointer(self, buffer: Buffer, dtype: DType) -> Pointer:
        return self._buffers[buffer].cast(dtype)

    def value(self, dim: Dim, at: Mapping[Index, Int] | None = None) -> Int:
        """A size or position, given the loop indices in it. It stays an `int` if it can.

        Sizes are computed once, on entry, since LLVM would leave a division inside its loop.
        """
        if isinstance(dim, int):
            return dim
        if dim.indices:
            position: Int = self._evaluate(dim, at or {})
            return position
        if dim not in self._sizes:
            with at_entry():
                self._sizes[dim] = self._evaluate(dim, {})
        return self._sizes[dim]

    def _evaluate(self, dim: Sym, at: Mapping[Index, Int]) -> Any:
        if isinstance(dim, Index):
            return at[dim]
        if isinstance(dim, Call):
            return _called(dim, self.value(dim.left, at), self.value(dim.right, at))
        assert not isinstance(dim, Atom), dim
        return evaluate(dim, lambda atom: self.value(atom, at))


def _called(call: Call, left: Int, right: Int) -> Any:
    if call.function != "floor":
        return (smaller if call.function == "min" else larger)(left, right)
    right = larger(right, 1)
    if at_most(0, call.left) or (isinstance(left, int) and isinstance(right, int)):
        return left // right
    return select(word(left) < 0, left - right + 1, left) / right


class Fingerprint:
    """A plan as text that is free of identities, and the arguments that stand for those."""

    def __init__(self, plan: Kernel) -> None:
        self.arguments: dict[Buffer | Atom, int] = {}
        self._names: dict[object, str] = {}
        self._lines: list[str] = []
        self._classes: set[type] = set()
        self._lines.append(self._fields(plan))
        self.text = "\n".join(self._lines)
        self.determines_code = all(map(cache.covers, self._classes))

    def _spell(self, item: Any) -> str:
        if type(item) is int:  # the commonest cases come first
            return repr(item)
        self._classes.add(type(item))
        if isinstance(item, tuple):
            return f"({','.join(map(self._spell, item))})"
        if isinstance(item, Expr):
            if item not in self._names:
                for expr in walk([item]):
                    if expr not in self._names:
                        self._define(expr, self._fields(expr))
            return self._names[item]
        if isinstance(item, Index):
            return self._names.get(item) or self._define(item, f"index {self._spell(item.extent)}")
        if isinstance(item, Call):
            return item.function + self._spell((item.left, item.right))
        if isinstance(item, (Buffer, Atom)):
            sign = "" if isinstance(item, Buffer) or item.nonnegative else "signed"
            return f"{sign}${self.arguments.setdefault(item, len(self.arguments))}"
        if isinstance(item, Sym):
            return "sum" + self._spell(tuple(item.terms.items()))
        if dataclasses.is_dataclass(item) and not isinstance(item, DType):
            return self._fields(item)
        assert item is None or isinstance(item, int | float | str | DType), item
        return repr(item)

    def _fields(self, item: Any) -> str:
        values = tuple(getattr(item, name) for name in item.__dataclass_fields__)
        self._classes.add(kind := type(item))
        return f"{kind.__module__}.{kind.__name__}{self._spell(values)}"

    def _define(self, item: object, text: str) -> str:
        self._names[item] = f"%{len(self._lines)}"
        self._lines.append(text)
        return self._names[item]

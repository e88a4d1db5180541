"""Assemble `Dim`s into a `SizeProgram`, and generate the loop that executes one."""

import operator
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import lru_cache, reduce

import numpy as np

from opweld.jit import cache
from opweld.jit.code import Code
from opweld.jit.control import Var, loop, when
from opweld.jit.machine import Source
from opweld.jit.memory import Pointer
from opweld.jit.target import Target
from opweld.jit.values import Val, const, larger, select, smaller, with_overflow
from opweld.runtime.size_program import OVERFLOWED, SizeProgram
from opweld.tensor.dims import Argument, Atom, Call, Dim, Symbol
from opweld.tensor.dtypes import boolean, s64


class Opcode(IntEnum):
    """`FLOOR` gives 0 for a divisor below 1, as `resolve` does. Comparisons give 0 or 1."""

    ADD, MUL, FLOOR, MIN, MAX, AND, LESS, DIFFERS = range(8)


_ON_NUMBERS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MUL: operator.mul,
    Opcode.FLOOR: lambda a, b: a // b if b > 0 else 0,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.AND: operator.and_,
    Opcode.LESS: operator.lt,
    Opcode.DIFFERS: operator.ne,
}


class SizeAssembler:
    """Builds a `SizeProgram`. Methods return registers, and fold what is constant."""

    def __init__(self) -> None:
        self._contents: list[int | None] = [None]  # of each register, if it is constant
        self._symbols: dict[Atom, int] = {}
        self._of_dim: dict[Dim, int] = {}
        self._of_instruction: dict[tuple[Opcode, int, int], int] = {}

    def of(self, dim: Dim) -> int:
        if dim not in self._of_dim:
            self._of_dim[dim] = self._translate(dim)
        return self._of_dim[dim]

    def named(self, register: int) -> Dim:
        """A size that stands for the register, so that formulas on sizes can use it."""
        self._of_dim[name := Symbol(f"register {register} of a size program")] = register
        return name

    def apply(self, opcode: Opcode, left: int, right: int) -> int:
        a, b = self._contents[left], self._contents[right]
        if a is not None and b is not None:
            return self.of(int(_ON_NUMBERS[opcode](a, b)))
        if (key := (opcode, left, right)) not in self._of_instruction:
            self._of_instruction[key] = self._new_register()
        return self._of_instruction[key]

    def fold(self, opcode: Opcode, dims: Iterable[Dim]) -> int:
        """For a minimum or a maximum, so repeats count once."""
        return self.combine(opcode, map(self.of, dict.fromkeys(dims)))

    def combine(self, opcode: Opcode, registers: Iterable[int]) -> int:
        return reduce(lambda left, right: self.apply(opcode, left, right), registers)

    def program(self, results: Sequence[int], target: Target) -> SizeProgram:
        low, high = s64.limits
        numbers = [number or 0 for number in self._contents]
        numbers[OVERFLOWED] = not all(low <= number <= high for number in numbers)
        rows = [(op, result, a, b) for (op, a, b), result in self._of_instruction.items()]
        return SizeProgram(
            code=_interpreter(target) if self._symbols else None,
            symbols=tuple(self._symbols),
            symbol_registers=np.array(list(self._symbols.values()), np.intp),
            registers=np.array([min(max(n, low), high) for n in numbers], np.int64),
            instructions=np.array(rows, np.int64),
            results=np.array(results, np.intp),
        )

    def _translate(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return self._new_register(dim)
        if isinstance(dim, Argument):
            return self.of(dim.value)
        if isinstance(dim, Call):
            return self.apply(Opcode[dim.function.upper()], self.of(dim.left), self.of(dim.right))
        if isinstance(dim, Atom):
            return self._symbols.setdefault(dim, self._new_register())
        terms: list[Sequence[Dim]] = [
            atoms if n == 1 and atoms else (*atoms, n) for atoms, n in dim.terms.items()
        ]
        products = [self.combine(Opcode.MUL, [self.of(x) for x in term]) for term in terms]
        return self.combine(Opcode.ADD, products)

    def _new_register(self, contents: int | None = None) -> int:
        self._contents.append(contents)
        return len(self._contents) - 1


@lru_cache
def _interpreter(target: Target) -> Code:
    return cache.compiled("sizes", target, lambda: Source(_execute, 3, target))


def _execute(instructions: Val, count: Val, first_register: Val) -> None:
    registers, overflowed = Pointer.at(first_register, s64), Var(const(False, boolean))
    with loop(0, count) as number:
        row = Pointer.at(instructions, s64) + 4 * number
        opcode, a, b = row[0], registers[row[2]], registers[row[3]]
        result = Var(0)

        def is_(case: Opcode) -> Val:
            return opcode.equals(int(case))

        for case, name in (Opcode.ADD, "sadd"), (Opcode.MUL, "smul"):
            with when(is_(case)):
                result.value, overflow = with_overflow(name, a, b)
                overflowed.value |= overflow
        with when(is_(Opcode.FLOOR) & (b > 0)):
            truncated = a / b
            result.value = truncated - (truncated * b > a).to(s64)
        for case, value in {
            Opcode.MIN: smaller(a, b),
            Opcode.MAX: larger(a, b),
            Opcode.AND: a & b,
            Opcode.LESS: (a < b).to(s64),
            Opcode.DIFFERS: a.differs(b).to(s64),
        }.items():
            result.value = select(is_(case), value, result.value)
        registers[row[1]] = result.value
    registers[OVERFLOWED] |= overflowed.value.to(s64)

"""Sizes as native code: many `Dim`s become one list of three-address instructions.

Equal subexpressions share a register, so the work is linear in the number of distinct ones. One
generated loop executes the list, at a few nanoseconds an instruction. A model's sizes thus take no
time in LLVM, and stay plain data.
"""

import ctypes
from dataclasses import dataclass

from opweld.errors import UnsupportedError
from opweld.jit.code import Code
from opweld.runtime.arrays import address_of
from opweld.tensor.dims import Atom, SymbolValues
from opweld.tensor.dtypes import Array, s64

OVERFLOWED = 0  # the register that reports it
# It keeps the GIL, which would take longer to release than the loop takes to run.
_Loop = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)


class SizeOverflow(UnsupportedError):
    def __init__(self, *_: object) -> None:
        super().__init__(f"a size overflows 64 bits: this needs over {s64.limits[1]:,} bytes")


@dataclass(frozen=True, kw_only=True, eq=False)
class SizeProgram:
    code: Code | None  # the loop, unless every result is a constant
    symbols: tuple[Atom, ...]
    symbol_registers: Array
    registers: Array  # as they start: the constants are in place
    instructions: Array  # rows of an opcode, and the registers of its result and its operands
    results: Array  # registers

    def evaluate(self, sizes: SymbolValues) -> Array:
        """The results, in an array of their own."""
        registers = self.registers.copy()
        if self.code:
            registers[self.symbol_registers] = [sizes[symbol] for symbol in self.symbols]
            execute = _Loop(self.code.address)
            execute(address_of(self.instructions), len(self.instructions), address_of(registers))
        if registers[OVERFLOWED]:
            raise SizeOverflow
        results: Array = registers[self.results]
        return results

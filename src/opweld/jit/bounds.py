"""Bounds checks on loads and stores, for the checking mode.

A checked pointer knows the buffer that it was derived from. An access that would leave the buffer
is not made: the function fills in a report and returns at once.
"""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from opweld.jit.code import Violation
from opweld.jit.control import word
from opweld.jit.trace import POINTER, WORD, builder, call, current
from opweld.jit.values import Int, Val, const
from opweld.tensor.dtypes import boolean, s64


class Reporter:
    """The exit that every failed check of one function branches to."""

    def __init__(self, report: Val, caller: Val) -> None:
        """`report` is an address. `caller` is any word but 0 that identifies this call."""
        self._report, self._caller = report, caller
        self._exit: ir.Block | None = None
        self._details: dict[Violation, ir.PhiInstr] = {}

    def exit_if(self, is_outside: Val, details: dict[Violation, Int]) -> None:
        self._exit = self._exit or self._emit_exit()
        code = builder()
        for name, value in details.items():
            self._details[name].add_incoming(word(value).ir, code.block)
        inside = code.append_basic_block()
        code.cbranch(is_outside.ir, self._exit, inside)
        code.position_at_end(inside)

    def _emit_exit(self) -> ir.Block:
        entry, first, done = (current().function.append_basic_block() for _ in range(3))
        code = ir.IRBuilder(entry)
        names = Violation.BUFFER, Violation.OFFSET, Violation.BYTES, Violation.IS_STORE
        self._details = {name: code.phi(WORD) for name in names}
        report = code.inttoptr(self._report.ir, POINTER)
        claim = code.cmpxchg(report, WORD(0), self._caller.ir, "seq_cst")
        code.cbranch(code.extract_value(claim, 1), first, done)
        code.position_at_end(first)
        for name, value in self._details.items():
            code.store(value, code.gep(report, [WORD(int(name))], source_etype=WORD))
        code.branch(done)
        ir.IRBuilder(done).ret_void()
        return entry


@dataclass(frozen=True)
class Bounds:
    """Of one buffer, which the report knows by its `number`."""

    start: Val
    nbytes: Val
    number: int
    reporter: Reporter

    def check(self, address: Val, size: int, lanes: int, mask: Val | None, is_store: bool) -> None:
        """An access to consecutive elements of `size` bytes. Masked lanes touch no memory."""
        first: Int = 0
        end: Int = lanes
        if mask is not None and mask.lanes > 1:
            first, end, mask = _active_lanes(mask)
        offset, nbytes = address - self.start + first * size, (end - first) * size
        is_outside = (offset < 0) | (offset > self.nbytes - nbytes)
        details: dict[Violation, Int] = {
            Violation.BUFFER: self.number,
            Violation.OFFSET: offset,
            Violation.BYTES: nbytes,
            Violation.IS_STORE: int(is_store),
        }
        self.reporter.exit_if(is_outside if mask is None else is_outside & mask, details)


def _active_lanes(mask: Val) -> tuple[Val, Val, Val]:
    """The first true lane, the lane after the last true one, and whether there is any."""
    code, flags = builder(), ir.IntType(mask.lanes)
    bits = code.bitcast(mask.ir, flags)

    def zeros(name: str) -> Val:
        count = call(f"llvm.{name}.i{mask.lanes}", flags, bits, const(False, boolean).ir)
        return Val(code.trunc(count, WORD) if mask.lanes > 64 else code.zext(count, WORD), s64)

    first = zeros("cttz")
    return first, mask.lanes - zeros("ctlz"), first < mask.lanes

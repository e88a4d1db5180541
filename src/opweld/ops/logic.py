"""Comparisons, and operations on truth values and bits."""

import math
from typing import Literal

from opweld.formula import operators as f
from opweld.formula.expr import Check
from opweld.formula.field import Field
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dtypes import ALL, INTEGERS, boolean
from opweld.tensor.memory import Buffer

_BITS = (boolean, *INTEGERS)


class Comparison(Pointwise, abstract=True):
    ports = Ports("src_0: T, src_1: T -> dst: boolean", T=ALL)


class Equal(Comparison):
    """Whether the two are equal. NaN equals nothing."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return f.equal(a, b)


class Less(Comparison):
    """Whether the first is less than the second."""

    def formula(self, a: Field, b: Field) -> Field:
        return a < b


class LessEqual(Comparison):
    """Whether the first is at most the second."""

    def formula(self, a: Field, b: Field) -> Field:
        return a <= b


class IsInf(Pointwise):
    """Whether x is infinite, of either sign."""

    ports = Ports("src: T -> dst: boolean", T=[dtype for dtype in ALL if dtype.is_float])

    def formula(self, x: Field) -> Field:
        return f.equal(abs(x), math.inf)


class Checked(Pointwise):
    """`src` as it is. Unless `holds` is true throughout, the run fails and reports the `rule`."""

    ports = Ports("src: T, holds: boolean -> dst: T", T=ALL)
    rule: str

    def formula(self, src: Field, holds: Field) -> Field:
        fault = Buffer.fault(self.rule)
        return f.where(Field(holds.shape, lambda at: Check(boolean, (holds[at],), fault)), src, 0)


class Bitwise(Pointwise, abstract=True):
    ports = Ports("src_0: T, src_1: T -> dst: T", T=_BITS)
    either_order = (0, 1)


class And(Bitwise):
    """Both; on integers, bit by bit."""

    def formula(self, a: Field, b: Field) -> Field:
        return a & b


class Or(Bitwise):
    """Either or both; on integers, bit by bit."""

    def formula(self, a: Field, b: Field) -> Field:
        return a | b


class Xor(Bitwise):
    """One but not both; on integers, bit by bit."""

    def formula(self, a: Field, b: Field) -> Field:
        return a ^ b


class Not(Pointwise):
    """The opposite; on integers, bit by bit."""

    ports = Ports("src: T -> dst: T", T=_BITS)

    def formula(self, x: Field) -> Field:
        return ~x


class Shift(Pointwise):
    """Move the bits of `src` by `count` places. To the right, the sign is kept.

    A count that is negative, or as large as the type is wide, shifts every bit out.
    """

    ports = Ports("src: T, count: T -> dst: T", T=INTEGERS)
    direction: Literal["left", "right"]

    def formula(self, x: Field, count: Field) -> Field:
        inside = (count >= 0) & (count < x.dtype.bits)
        count = f.where(inside, count, 0)
        if self.direction == "left":
            return f.where(inside, x << count, 0)
        return f.where(inside, x >> count, (x >> x.dtype.bits - 1) >> 1)

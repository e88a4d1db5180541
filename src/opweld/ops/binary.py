"""Functions of two or three tensors, element by element, with broadcasting."""

from typing import Literal

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.field import Field
from opweld.ir.graph import TensorType
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dtypes import ALL, NUMBERS
from opweld.tensor.shapes import may_match, show


class Broadcasting(Pointwise, abstract=True):
    auto_broadcast: Literal["numpy", "none"] = "numpy"

    def check(self, first: TensorType, *others: TensorType) -> None:
        for other in others if self.auto_broadcast == "none" else ():
            shapes = f"{show(first.shape)} and {show(other.shape)}"
            require(may_match(first.shape, other.shape), f"{shapes} differ; set auto_broadcast")


class Binary(Broadcasting, abstract=True):
    ports = Ports("src_0: T, src_1: T -> dst: T", T=NUMBERS)


class Add(Binary):
    """The sum."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return a + b


class Subtract(Binary):
    """The difference."""

    def formula(self, a: Field, b: Field) -> Field:
        return a - b


class Multiply(Binary):
    """The product."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return a * b


class Divide(Binary):
    """The quotient. Integers round toward zero, and give 0 when divided by zero."""

    def formula(self, a: Field, b: Field) -> Field:
        return a / b if a.dtype.is_float else f.quotient(a, b)


class Maximum(Binary):
    """The greater, or NaN if either is."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return f.maximum(a, b)


class Minimum(Binary):
    """The lesser, or NaN if either is."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return f.minimum(a, b)


class Select(Broadcasting):
    """`src_0` where `cond` holds, and `src_1` elsewhere."""

    ports = Ports("cond: boolean, src_0: T, src_1: T -> dst: T", T=ALL)
    either_order = (1, 2)

    def formula(self, cond: Field, a: Field, b: Field) -> Field:
        return f.where(cond, a, b)

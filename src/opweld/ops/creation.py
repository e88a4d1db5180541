"""Ops that make a tensor from nothing but sizes."""

from opweld.errors import require
from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import At, Field, coordinate
from opweld.formula.operators import equal, where
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import INTEGERS, NUMBERS, s64
from opweld.tensor.shapes import may_fit


class Sizes(Op):
    """A vector of `values`, which may be symbolic."""

    ports = Ports("-> dst: T", T=INTEGERS)
    values: Shape

    def output_shape(self) -> Shape:
        return (len(self.values),)

    def formula(self) -> Field:
        def element(at: At) -> Expr:
            result = as_expr(0)
            for position, value in enumerate(self.values):
                result = where(equal(as_expr(at[0]), position), as_expr(value), result)
            return result

        return Field(self.output_shape(), element)


class Iota(Op):
    """The numbers from 0 up to `count`, as s64 unless the output has another type."""

    ports = Ports("-> dst: T", T=(s64, *(dtype for dtype in NUMBERS if dtype is not s64)))
    count: Dim

    def output_shape(self) -> Shape:
        require(may_fit(0, self.count), f"count is {self.count}; it cannot be negative")
        return (self.count,)

    def formula(self) -> Field:
        return coordinate((self.count,), 0)

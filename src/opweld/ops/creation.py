"""Ops that make a tensor from nothing but sizes."""

from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import At, Field
from opweld.formula.operators import equal, where
from opweld.ir import attributes
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import INTEGERS


class Sizes(Op):
    """A vector of `values`, which may be symbolic."""

    ports = Ports("-> dst: T", T=INTEGERS)
    values: attributes.Sizes

    def output_shape(self) -> Shape:
        return (len(self.values),)

    def formula(self) -> Field:
        def element(at: At) -> Expr:
            result = as_expr(0)
            for position, value in enumerate(self.values):
                result = where(equal(as_expr(at[0]), position), as_expr(value), result)
            return result

        return Field(self.output_shape(), element)

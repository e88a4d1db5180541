"""Ops whose positions come from data."""

import numpy as np

from opweld.errors import require
from opweld.formula.expr import Expr
from opweld.formula.field import At, Field
from opweld.formula.operators import where
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import ALL, Array, s32, s64


def out_of_range(size: Dim) -> str:
    return f"an index is out of range; each must be from {-size} to {size - 1}"


def from_start(index: Expr, size: Dim) -> Expr:
    """A negative index counts from the end."""
    return where(index < 0, index + size, index)


class Gather(Op):
    """Pick slices of `src` along `axis`, as an embedding table is read."""

    ports = Ports("src: T, indices: I -> dst: T", T=ALL, I=(s64, s32))
    axis: Axis = 0

    def output_shape(self, src: TensorType | Field, indices: TensorType | Field) -> Shape:
        axis = self.axis % src.rank
        return src.shape[:axis] + indices.shape + src.shape[axis + 1 :]

    def formula(self, src: Field, indices: Field) -> Field:
        axis = self.axis % src.rank
        size, end = src.shape[axis], axis + indices.rank

        def element(at: At) -> Expr:
            index = from_start(indices[at[axis:end]], size)
            return src.checked((*at[:axis], index, *at[end:]), out_of_range(size))

        return Field(self.output_shape(src, indices), element)

    def reference(self, src: Array, indices: Array) -> Array:
        size = src.shape[self.axis]
        require(((-size <= indices) & (indices < size)).all(), out_of_range(size))
        return np.take(src, indices, self.axis)

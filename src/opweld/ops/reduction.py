"""Reductions over any set of axes."""

from opweld.errors import require
from opweld.formula.field import Field
from opweld.ir.attributes import Axes, Ints
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import NUMBERS
from opweld.tensor.shapes import show


class Reduction(Op, abstract=True):
    ports = Ports("src: T -> dst: T", T=NUMBERS)
    axes: Axes
    keep_dims: bool = False

    def reduce(self, src: Field, axes: Ints) -> Field:
        """The result, with the reduced axes kept."""
        raise NotImplementedError

    def check(self, src: TensorType) -> None:
        distinct = len({axis % src.rank for axis in self.axes}) == len(self.axes)
        require(distinct, f"axes is {show(self.axes)}, which names an axis twice")

    def output_shape(self, src: TensorType | Field) -> Shape:
        gone = {axis % src.rank for axis in self.axes}
        sizes = enumerate(src.shape)
        return tuple(1 if a in gone else n for a, n in sizes if self.keep_dims or a not in gone)

    def formula(self, src: Field) -> Field:
        return self.reduce(src, self.axes).reshape(self.output_shape(src))


class ReduceSum(Reduction):
    """The sum."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.sum(axes)


class ReduceMean(Reduction):
    """The mean."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.mean(axes)


class ReduceMax(Reduction):
    """The greatest element, or NaN if there is one."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.max(axes)


class ReduceMin(Reduction):
    """The least element, or NaN if there is one."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.min(axes)

"""Reductions over any set of axes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from opweld.errors import require
from opweld.formula.field import Field
from opweld.formula.operators import sqrt
from opweld.ir.attributes import Axes, Ints
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import NUMBERS, Array, DType, f64, s32, s64
from opweld.tensor.shapes import show


class Reduction(Op, abstract=True):
    """The axes come either as an attribute or as an input. An empty list reduces nothing."""

    ports = Ports("src: T, axes?: I -> dst: T", T=NUMBERS, I=(s32, s64))
    attribute_inputs: ClassVar[dict[int, str]] = {1: "axes"}
    axes: Axes | None = None
    keep_dims: bool = False

    def reduce(self, src: Field, axes: Ints) -> Field:
        """The result, with the reduced axes kept."""
        raise NotImplementedError

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        raise NotImplementedError

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        found = "neither" if self.axes is None else "both"
        rule = "it takes exactly one of the axes attribute and an axes input"
        require((self.axes is None) == (len(inputs) == 2), f"{rule}, and has {found}")

    def check(self, src: TensorType) -> None:
        axes = self.axes or ()
        distinct = len({axis % src.rank for axis in axes}) == len(axes)
        require(distinct, f"axes is {show(axes)}, which names an axis twice")

    def output_shape(self, src: TensorType | Field | Array) -> Shape:
        gone = {axis % len(src.shape) for axis in self.axes or ()}
        sizes = enumerate(src.shape)
        return tuple(1 if a in gone else n for a, n in sizes if self.keep_dims or a not in gone)

    def formula(self, src: Field) -> Field:
        return self.reduce(src, self.axes or ()).reshape(self.output_shape(src))

    def reference(self, src: Array) -> Array:
        shape: Any = self.output_shape(src)
        return np.asarray(self.reduce_reference(src, self.axes or ())).reshape(shape)


class ReduceSum(Reduction):
    """The sum."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.sum(axes)

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        return src.sum(axes)


class ReduceProd(Reduction):
    """The product."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.fold("multiply", axes)

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        return src.prod(axes)


class ReduceMean(Reduction):
    """The mean."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return _real(src).mean(axes)

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        return src.sum(axes, np.float64) / np.prod([src.shape[axis] for axis in axes])


class ReduceL1(Reduction):
    """The sum of the magnitudes."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return abs(src).sum(axes)

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        return np.abs(src).sum(axes)


class ReduceL2(Reduction):
    """The square root of the sum of the squares."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        src = _real(src)
        return sqrt((src * src).sum(axes))

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        return np.sqrt(np.square(src, dtype=np.float64).sum(axes))


class ReduceMax(Reduction):
    """The greatest element, or NaN if there is one."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.max(axes)

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        return src.max(axes, initial=-np.inf if src.dtype.kind == "f" else np.iinfo(src.dtype).min)


class ReduceMin(Reduction):
    """The least element, or NaN if there is one."""

    def reduce(self, src: Field, axes: Ints) -> Field:
        return src.min(axes)

    def reduce_reference(self, src: Array, axes: Ints) -> Any:
        return src.min(axes, initial=np.inf if src.dtype.kind == "f" else np.iinfo(src.dtype).max)


def _real(src: Field) -> Field:
    """Integers are taken in f64: f32 would lose their last digits, and their own type overflow."""
    return src if src.dtype.is_float else src.astype(f64)

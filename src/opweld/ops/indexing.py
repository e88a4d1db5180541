"""Ops whose positions come from data."""

import numpy as np

from opweld.errors import require
from opweld.formula.expr import Expr
from opweld.formula.field import At, Field, coordinate
from opweld.formula.operators import where
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import ALL, FLOATS, Array, s32, s64
from opweld.tensor.shapes import may_fit, may_match, show
from opweld.tensor.size_text import sized_text


def out_of_range(size: Dim) -> str:
    return sized_text(lambda: f"an index is out of range; each must be from {-size} to {size - 1}")


def outside(shape: Shape) -> str:
    return sized_text(lambda: f"an index is out of range for {show(shape)}")


def from_start(index: Expr, size: Dim) -> Expr:
    """A negative index counts from the end."""
    index = index.astype(s64)
    return where(index < 0, index + size, index)


class Bounded(Op):
    """`src` as it is. The run fails unless each element is from 0 to `most`."""

    ports = Ports("src: I -> dst: I", I=(s64, s32))
    most: Dim

    @property
    def complaint(self) -> str:
        return f"a number is out of range; each must be from 0 to {self.most}"

    def output_shape(self, src: TensorType) -> Shape:
        return src.shape

    def formula(self, src: Field) -> Field:
        numbers = coordinate([self.most + 1], 0).astype(src.dtype)
        return Field(src.shape, lambda at: numbers.checked((src[at].astype(s64),), self.complaint))

    def reference(self, src: Array) -> Array:
        require(((src >= 0) & (src <= self.most)).all(), self.complaint)
        return src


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


def check_elements(src: TensorType, indices: TensorType, axis: int) -> None:
    """The rule for indices that each stand for one element."""
    sizes = enumerate(zip(indices.shape, src.shape, strict=False))
    fits = src.rank == indices.rank and all(may_fit(*n) for a, n in sizes if a != axis % src.rank)
    require(fits, f"indices {show(indices.shape)} do not fit {show(src.shape)} off axis {axis}")


def element_at(at: At, indices: Field, shape: Shape, axis: int) -> At:
    """The coordinates `at`, with the one on `axis` taken from `indices`."""
    axis %= len(shape)
    return (*at[:axis], from_start(indices[at], shape[axis]), *at[axis + 1 :])


def slices_shape(src: Shape, indices: Shape, batch_axes: int = 0) -> Shape:
    """The shape of the slices that rows of coordinates stand for."""
    depth = indices[-1] if indices else None
    shapes = f"indices {show(indices)} into {show(src)}"
    require(isinstance(depth, int), f"{shapes}: their last axis must have a fixed size")
    assert isinstance(depth, int)
    fits = 0 <= batch_axes < len(indices) and batch_axes + depth <= len(src)
    require(fits, f"{shapes}: there are too few axes for rows of {depth} coordinates")
    require(may_match(src[:batch_axes], indices[:batch_axes]), f"{shapes}: the batches differ")
    return indices[:-1] + src[batch_axes + depth :]


def slice_at(at: At, indices: Field, shape: Shape, batch_axes: int = 0) -> At:
    """The coordinates in a tensor of `shape` of one element of such slices."""
    row = at[: indices.rank - 1]
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    sizes = enumerate(shape[batch_axes : batch_axes + depth])
    picked = (from_start(indices[(*row, i)], size) for i, size in sizes)
    return (*at[:batch_axes], *picked, *at[len(row) :])


class GatherElements(Op):
    """Each element of `indices` picks one of `src`, in its own row along `axis`."""

    ports = Gather.ports
    axis: Axis = 0

    def output_shape(self, src: TensorType, indices: TensorType) -> Shape:
        check_elements(src, indices, self.axis)
        return indices.shape

    def formula(self, src: Field, indices: Field) -> Field:
        complaint = out_of_range(src.shape[self.axis])
        return Field(
            indices.shape,
            lambda at: src.checked(element_at(at, indices, src.shape, self.axis), complaint),
        )


class GatherND(Op):
    """Each row of `indices` holds the leading coordinates of a slice of `src`.

    The first `batch_axes` axes are shared by both, and the coordinates start after them.
    """

    ports = Gather.ports
    batch_axes: int = 0

    def output_shape(self, src: TensorType | Field, indices: TensorType | Field) -> Shape:
        return slices_shape(src.shape, indices.shape, self.batch_axes)

    def formula(self, src: Field, indices: Field) -> Field:
        complaint = outside(src.shape)
        return Field(
            self.output_shape(src, indices),
            lambda at: src.checked(slice_at(at, indices, src.shape, self.batch_axes), complaint),
        )


class Resample(Op):
    """Along `axis`, output `i` is the sum over `t` of `weights[i, t] * src[indices[i, t]]`.

    Every separable interpolation is one of these for each axis.
    """

    ports = Ports("src: T, indices: I, weights: f32 -> dst: T", T=FLOATS, I=(s64, s32))
    axis: Axis

    def output_shape(self, src: TensorType, indices: TensorType, weights: TensorType) -> Shape:
        fits = indices.rank == 2 and may_match(indices.shape, weights.shape)
        shapes = f"indices are {show(indices.shape)} and weights {show(weights.shape)}"
        require(fits, f"{shapes}; they must be matrices of one shape")
        axis = self.axis % src.rank
        return (*src.shape[:axis], indices.shape[0], *src.shape[axis + 1 :])

    def formula(self, src: Field, indices: Field, weights: Field) -> Field:
        axis = self.axis % src.rank
        taps = Gather(axis=axis).formula(src, indices)
        inner = [1] * (src.rank - axis - 1)
        total = (taps * weights.reshape((*weights.shape, *inner))).sum([axis + 1])
        return total.reshape(total.shape[: axis + 1] + total.shape[axis + 2 :])

"""Ops that find elements by their rank. NaN ranks above every number."""

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.field import Field, coordinate
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import NUMBERS, Array, boolean
from opweld.tensor.shapes import may_equal, may_fit, show


class ArgExtreme(Op, abstract=True):
    ports = Ports("src: T -> dst: s64", T=NUMBERS)
    axis: Axis
    keep_dims: bool = False
    last: bool = False

    def extreme(self, src: Field) -> Field:
        raise NotImplementedError

    def check(self, src: TensorType) -> None:
        require(may_fit(1, src.shape[self.axis]), f"axis {self.axis} of {show(src.shape)} is empty")

    def output_shape(self, src: TensorType | Field) -> Shape:
        axis = self.axis % src.rank
        return src.shape[:axis] + ((1,) if self.keep_dims else ()) + src.shape[axis + 1 :]

    def formula(self, src: Field) -> Field:
        found = f.equal(src, self.extreme(src)) | f.isnan(src)
        position, size = coordinate(src.shape, self.axis), src.shape[self.axis]
        candidates = f.where(found, position, 0 if self.last else size - 1)
        best = candidates.fold("maximum" if self.last else "minimum", [self.axis])
        return best.reshape(self.output_shape(src))


class ArgMax(ArgExtreme):
    """The first (or `last`) position along `axis` of the greatest element, or of a NaN."""

    def extreme(self, src: Field) -> Field:
        return src.max([self.axis])


class ArgMin(ArgExtreme):
    """The first (or `last`) position along `axis` of the least element, or of a NaN."""

    def extreme(self, src: Field) -> Field:
        return src.min([self.axis])


class TopK(Op):
    """The `k` largest (or smallest) elements along `axis`, in order, and their positions.

    Equal elements keep their order, so with `k` the whole axis this is a stable sort.
    """

    ports = Ports("src: T -> values: T, indices: s64", T=NUMBERS)
    k: Dim
    axis: Axis = -1
    largest: bool = True

    def output_shape(self, src: TensorType) -> list[Shape]:
        axis = self.axis % src.rank
        fits = may_fit(0, self.k) and may_fit(self.k, src.shape[axis])
        require(fits, f"k is {self.k}; it must be from 0 to {src.shape[axis]}")
        return [(*src.shape[:axis], self.k, *src.shape[axis + 1 :])] * 2

    def reference(self, src: Array) -> list[Array]:
        assert isinstance(self.k, int)
        rising = np.argsort(np.flip(src, self.axis) if self.largest else src, self.axis, "stable")
        order = src.shape[self.axis] - 1 - np.flip(rising, self.axis) if self.largest else rising
        indices = order.take(np.arange(self.k), self.axis)
        return [np.take_along_axis(src, indices, self.axis), indices]


class SortRows(Op):
    """The numbers of a matrix's rows in lexicographic order, and whether each row in that order
    differs from the one before. Equal rows keep their order, and NaN equals NaN.
    """

    ports = Ports("src: T -> order: s64, is_new: boolean", T=(*NUMBERS, boolean))

    def output_shape(self, src: TensorType) -> list[Shape]:
        require(src.rank == 2, f"src is {show(src.shape)}; it must be a matrix")
        return [src.shape[:1]] * 2

    def reference(self, src: Array) -> list[Array]:
        order = np.lexsort([np.arange(len(src)), *src.T[::-1]])
        before, after, is_new = src[order[:-1]], src[order[1:]], np.ones(len(src), bool)
        is_new[1:] = ((before != after) & ~(np.isnan(before) & np.isnan(after))).any(1)
        return [order, is_new]


class SearchSorted(Op):
    """For each of `queries` [rows, m], how many elements of that row of `src` [rows, n] are at most
    the query. Each row of `src` must be in rising order.
    """

    ports = Ports("src: T, queries: T -> dst: s64", T=NUMBERS)

    def output_shape(self, src: TensorType, queries: TensorType) -> Shape:
        fits = src.rank == queries.rank == 2 and may_equal(src.shape[0], queries.shape[0])
        shapes = f"src is {show(src.shape)} and queries are {show(queries.shape)}"
        require(fits, f"{shapes}; they must be matrices with equally many rows")
        return queries.shape

    def reference(self, src: Array, queries: Array) -> Array:
        found = [np.searchsorted(*pair, "right") for pair in zip(src, queries, strict=True)]
        return np.where(np.isnan(queries), 0, np.array(found, np.int64).reshape(queries.shape))

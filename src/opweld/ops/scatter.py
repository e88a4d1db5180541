"""Ops that write to positions that come from data. Updates apply in row-major order."""

from typing import Literal

import numpy as np

from opweld.errors import require
from opweld.formula.expr import Fold
from opweld.formula.field import At, Field, table
from opweld.formula.interpret import interpret
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.indexing import check_elements, element_at, outside, slice_at, slices_shape
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import ALL, Array, boolean, s32, s64
from opweld.tensor.shapes import may_match, show
from opweld.tensor.size_text import sized_text


class Scatter(Op, abstract=True):
    ports = Ports("src: T, indices: I, updates: T -> dst: T", T=ALL, I=(s64, s32))
    reduction: Literal["none"] | Fold = "none"

    def updates_shape(self, src: TensorType, indices: TensorType) -> Shape:
        raise NotImplementedError

    def destination(self, at: At, indices: Field, shape: Shape) -> At:
        """Where the update at `at` goes."""
        raise NotImplementedError

    def output_shape(self, src: TensorType, indices: TensorType, updates: TensorType) -> Shape:
        wanted = self.updates_shape(src, indices)
        fits = may_match(updates.shape, wanted)
        require(fits, f"updates are {show(updates.shape)}; the indices call for {show(wanted)}")
        require(src.dtype is not boolean or self.reduction == "none", "booleans cannot be reduced")
        return src.shape

    def complaint(self, shape: Shape) -> str:
        return outside(shape)

    def reference(self, src: Array, indices: Array, updates: Array) -> Array:
        numbers, rows = table(np.arange(src.size).reshape(src.shape)), table(indices)
        complaint = self.complaint(src.shape)
        places = Field(
            updates.shape,
            lambda at: numbers.checked(self.destination(at, rows, src.shape), complaint),
        )
        flat = src.flatten()
        if self.reduction == "none":
            flat[interpret(places).ravel()] = updates.ravel()
        else:
            getattr(np, self.reduction).at(flat, interpret(places).ravel(), updates.ravel())
        return flat.reshape(src.shape)


class ScatterElements(Scatter):
    """`src`, with `updates` put (or combined, by `reduction`) where GatherElements would read."""

    axis: Axis = 0

    def updates_shape(self, src: TensorType, indices: TensorType) -> Shape:
        check_elements(src, indices, self.axis)
        return indices.shape

    def destination(self, at: At, indices: Field, shape: Shape) -> At:
        return element_at(at, indices, shape, self.axis)


class ScatterND(Scatter):
    """`src`, with `updates` put (or combined, by `reduction`) where GatherND would read."""

    def updates_shape(self, src: TensorType, indices: TensorType) -> Shape:
        return slices_shape(src.shape, indices.shape)

    def destination(self, at: At, indices: Field, shape: Shape) -> At:
        return slice_at(at, indices, shape)


class MaxUnpool(Scatter):
    """The vector `src`, with `updates` put at `indices`, none of which counts from the end."""

    def updates_shape(self, src: TensorType, indices: TensorType) -> Shape:
        require(src.rank == 1, f"src is {show(src.shape)}; it must be a vector")
        return indices.shape

    def destination(self, at: At, indices: Field, shape: Shape) -> At:
        return (indices[at].astype(s64),)

    def complaint(self, shape: Shape) -> str:
        return sized_text(
            lambda: f"an index is out of range; each must be from 0 to {shape[0] - 1}"
        )

"""Ops that only move elements. Most become another layout of the same memory, at no cost."""

from typing import Any

import numpy as np

from opweld.errors import require
from opweld.formula.expr import Expr
from opweld.formula.field import At, Field
from opweld.ir.attributes import Axes, Axis, Dims, Ints
from opweld.ir.graph import TensorType
from opweld.ir.op import Op, View
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape, product
from opweld.tensor.dtypes import ALL, Array
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import may_equal, may_fit, may_match, may_stretch, show

_SAME_TYPE = Ports("src: T -> dst: T", T=ALL)


class StaticReshape(View):
    """The same elements in row-major order, under a new shape.

    One size may be -1, for whatever is left. With `special_zero`, a 0 copies the input's size.
    """

    ports = _SAME_TYPE
    needs_row_major = True
    shape: Dims
    special_zero: bool

    def check_attributes(self) -> None:
        valid = self.shape.count(-1) < 2 and all(may_fit(-1, size) for size in self.shape)
        require(valid, f"shape is {show(self.shape)}; only one size may be negative, and only -1")

    def output_shape(self, src: TensorType | Field | Array) -> Shape:
        sizes, count = list(self.shape), product(src.shape)
        for axis, size in enumerate(sizes):
            if self.special_zero and size == 0:
                require(axis < len(src.shape), f"shape copies axis {axis} of {show(src.shape)}")
                sizes[axis] = src.shape[axis]
        if -1 in sizes:
            others = product(size for size in sizes if size != -1)
            require(others != 0, f"the -1 in {show(sizes)} could be any size")
            sizes[sizes.index(-1)] = count // others
        fits = may_equal(product(sizes), count)
        found = f"{show(src.shape)} has {count} elements"
        require(fits, f"{found}, which do not fill {show(self.shape)}")
        return tuple(sizes)

    def view(self, layout: Layout, shape: Shape) -> Layout | None:
        return layout.reshaped(shape)

    inverse = view

    def formula(self, src: Field) -> Field:
        return src.reshape(self.output_shape(src))

    def reference(self, src: Array) -> Array:
        return src.reshape(np.array(self.output_shape(src), int))


class StaticTranspose(View):
    """Axis `i` of the output is axis `order[i]` of the input."""

    ports = _SAME_TYPE
    order: Axes

    def check(self, src: TensorType) -> None:
        whole = len(self.order) == src.rank and sorted(self.axes) == list(range(src.rank))
        require(whole, f"order is {show(self.order)}; it must name each of {src.rank} axes once")

    @property
    def axes(self) -> Ints:
        return tuple(axis % len(self.order) for axis in self.order)

    def output_shape(self, src: TensorType) -> Shape:
        return tuple(src.shape[axis] for axis in self.order)

    def view(self, layout: Layout, shape: Shape) -> Layout:
        return layout.transposed(self.axes)

    def inverse(self, layout: Layout, shape: Shape) -> Layout:
        return layout.transposed([self.axes.index(axis) for axis in range(layout.rank)])

    def formula(self, src: Field) -> Field:
        return src.transpose(self.axes)

    def reference(self, src: Array) -> Array:
        return src.transpose(self.order)


class Expand(View):
    """Broadcast to `shape`."""

    ports = _SAME_TYPE
    shape: Dims

    def output_shape(self, src: TensorType) -> Shape:
        fits = may_stretch(src.shape, self.shape) and all(may_fit(0, n) for n in self.shape)
        require(fits, f"{show(src.shape)} does not broadcast to {show(self.shape)}")
        return self.shape

    def view(self, layout: Layout, shape: Shape) -> Layout:
        return layout.stretched(shape)

    def formula(self, src: Field) -> Field:
        return src.stretch(self.shape)

    def reference(self, src: Array) -> Array:
        return np.broadcast_to(src, np.array(self.shape, int))


class Slice(View):
    """On each axis, `shape` elements from `starts` on, `steps` apart."""

    ports = _SAME_TYPE
    starts: Dims
    shape: Dims
    steps: Ints

    def output_shape(self, src: TensorType) -> Shape:
        counts = {len(self.starts), len(self.shape), len(self.steps), src.rank}
        require(len(counts) == 1, f"starts, shape and steps must each have {src.rank} entries")
        for size, (start, count, step) in zip(src.shape, self._ranges(), strict=True):
            last = start + (count - 1) * step
            low, high = (start, last) if step > 0 else (last, start)
            bounds = (0, count), (0, low), (high + 1, size)
            inside = count == 0 or all(may_fit(*pair) for pair in bounds)
            require(step and inside, f"{count} elements from {start} by {step} leave {size}")
        return self.shape

    def _ranges(self) -> list[tuple[Dim, Dim, int]]:
        return list(zip(self.starts, self.shape, self.steps, strict=True))

    def view(self, layout: Layout, shape: Shape) -> Layout:
        return layout.sliced(self.starts, shape, self.steps)

    def formula(self, src: Field) -> Field:
        def element(at: At) -> Expr:
            ranges = zip(at, self._ranges(), strict=True)
            return src[tuple(i * step + start for i, (start, _, step) in ranges)]

        return Field(self.shape, element)

    def reference(self, src: Array) -> Array:
        tails: Any = (*(slice(start, None, step) for start, _, step in self._ranges()), ...)
        heads: Any = (*(slice(count) for count in self.shape), ...)
        return np.asarray(src[tails][heads])


class Concat(Op):
    """Join along `axis`."""

    ports = Ports("src*: T -> dst: T", T=ALL)
    axis: Axis

    def output_shape(self, *parts: TensorType | Field) -> Shape:
        first, axis = parts[0].shape, self.axis % parts[0].rank
        for part in parts[1:]:
            rest = part.shape[:axis] + first[axis : axis + 1] + part.shape[axis + 1 :]
            fits = part.rank == len(first) and may_match(rest, first)
            require(fits, f"{show(first)} and {show(part.shape)} differ off axis {axis}")
        return (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])

    def slices(self, whole: Layout, shapes: list[Shape]) -> list[Layout]:
        """Where each input lies within the output."""
        starts: list[Dim] = [0] * whole.rank
        found = []
        for shape in shapes:
            found.append(whole.sliced(starts, shape))
            starts[self.axis] += shape[self.axis]
        return found

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

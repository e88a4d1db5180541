"""Resampling of the spatial axes.

Where an output position falls in the input is a fraction of two integers, so no rounding can
pick another neighbour.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Literal

import numpy as np

from opweld.errors import UnsupportedError, require
from opweld.formula import operators as f
from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import At, Field
from opweld.ir.attributes import Dims, Floats
from opweld.ir.graph import TensorType
from opweld.ir.ports import Ports
from opweld.ops.channels import PerChannel, require_shape
from opweld.tensor.dims import Dim, Shape, ceil_div, maximum, minimum
from opweld.tensor.dtypes import FLOATS, Array, DType, f32, s32, s64
from opweld.tensor.estimates import estimate
from opweld.tensor.shapes import may_fit, show

HUGE_SCALE = 2.0**63  # no size is this large, and times any size it is still finite in f32


@dataclass(frozen=True)
class Stretch:
    """Along one axis, output `y` lies at `(y * step + start) / unit` in the input."""

    axis: int
    size: Dim  # of the input
    count: Dim  # of the output
    step: Dim
    start: Dim
    unit: Dim

    def nearest(self, y: Dim) -> Dim:
        """Ties go up."""
        return (2 * (y * self.step + self.start) + self.unit) // (2 * self.unit)

    def place(self, y: Dim) -> Dim:
        """In units, and held within the input."""
        return minimum(maximum(y * self.step + self.start, 0), (self.size - 1) * self.unit)

    def by_output(self, element: Any) -> Field:
        """A table with an entry for each output position."""
        return Field([self.count], lambda at: element(at[0])).materialize()


class Resampling(PerChannel, abstract=True):
    """The output's spatial axes have `sizes`, or the input's times `scales`, rounded down.

    `linear`, `bilinear` and `trilinear` all mean linear along every spatial axis.
    """

    mode: Literal["nearest", "linear", "bilinear", "trilinear"]
    coordinate_transformation_mode: Literal["half_pixel", "align_corners"] = "half_pixel"
    sizes: Dims | None = None
    scales: Floats | None = None

    def check_attributes(self) -> None:
        usable = all(0 < scale < HUGE_SCALE for scale in self.scales or ())
        require(
            usable, f"scales is {show(self.scales or ())}; each must be positive and below 2^63"
        )

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        sized = bool(self.sizes) or len(inputs) == len(self.ports.inputs)
        found = "both" if sized else "neither"
        require(sized != bool(self.scales), f"it takes one of sizes and scales, and has {found}")

    def stretches(self, src: Shape) -> list[Stretch]:
        require(len(src) > 2, f"src is {show(src)}; it needs a batch, channels and a spatial axis")
        axes = self.other_axes(len(src))[1:]
        name, given = ("sizes", self.sizes) if self.sizes else ("scales", self.scales or ())
        wanted = f"one entry for each of the {len(axes)} spatial axes of {show(src)}"
        require(len(given) == len(axes), f"{name} is {show(given)}; it needs {wanted}")
        counts = self.sizes or tuple(map(_scaled, (src[a] for a in axes), self.scales or ()))
        for axis, count in zip(axes, counts, strict=True):
            found = f"axis {axis} would go from {src[axis]} to {count} elements"
            require(may_fit(1, src[axis]) and may_fit(1, count), f"{found}; neither may be empty")
        return [self._stretch(a, src[a], count) for a, count in zip(axes, counts, strict=True)]

    def _stretch(self, axis: int, size: Dim, count: Dim) -> Stretch:
        if self.coordinate_transformation_mode == "half_pixel":
            return Stretch(axis, size, count, 2 * size, size - count, 2 * count)
        return Stretch(axis, size, count, size - 1, 0, maximum(count - 1, 1))

    def resized(self, src: Shape) -> Shape:
        counts = {stretch.axis: stretch.count for stretch in self.stretches(src)}
        return tuple(counts.get(axis, size) for axis, size in enumerate(src))

    def weights(self, size: Any, count: Any) -> Array:
        """For the reference: the matrix that takes one axis from `size` to `count` elements."""
        y = np.arange(count)
        if self.coordinate_transformation_mode == "half_pixel":
            x = (y + 0.5) * size / count - 0.5
        else:
            x = y * (size - 1) / max(count - 1, 1)
        x = np.floor(x + 0.5) if self.mode == "nearest" else x
        distances = abs(np.clip(x, 0, size - 1)[:, None] - np.arange(size))
        return np.asarray(np.maximum(1 - distances, 0))


class Interpolate(Resampling):
    """Resize the spatial axes, from the nearest element or linearly between the neighbours."""

    ports = Ports("src: T, sizes?: I -> dst: T", T=FLOATS, I=(s32, s64))
    attribute_inputs: ClassVar[dict[int, str]] = {1: "sizes"}

    def output_shape(self, src: TensorType) -> Shape:
        return self.resized(src.shape)

    def formula(self, src: Field) -> Field:
        pending = [s for s in self.stretches(src.shape) if s.size != s.count]
        while pending:
            stretch = pending.pop()
            src = (_picked if self.mode == "nearest" else _blended)(src, stretch)
            # Along the last axis elements are gathered one by one: do that once for each row.
            shrinks = any(estimate(s.size) > 2 * estimate(s.count) for s in pending)
            if stretch.axis == src.rank - 1 and self.mode != "nearest" and pending and not shrinks:
                src = src.materialize()
        return src

    def reference(self, src: Array) -> Array:
        for stretch in self.stretches(src.shape):
            src = _mixed(src, self.weights(stretch.size, stretch.count), stretch.axis)
        return src


class InterpolateBackward(Resampling):
    """The gradient of Interpolate. Only the shape of `src` matters."""

    ports = Ports("src: T, diff_dst: T, sizes?: I -> diff_src: T", T=FLOATS, I=(s32, s64))
    attribute_inputs: ClassVar[dict[int, str]] = {2: "sizes"}

    def check(self, src: TensorType, diff: TensorType) -> None:
        require_shape("diff_dst", diff, self.resized(src.shape))

    def output_shape(self, src: TensorType, diff: TensorType) -> Shape:
        return src.shape

    def formula(self, src: Field, diff: Field) -> Field:
        changed = [s for s in self.stretches(src.shape) if s.size != s.count]
        for number, stretch in enumerate(changed):
            diff = self._collected(diff.materialize() if number else diff, stretch)
        return diff

    def _collected(self, diff: Field, s: Stretch) -> Field:
        """Each input position sums the outputs that lie less than one element from it."""
        step = maximum(s.step, 1)
        reach = minimum(ceil_div(2 * s.unit, step) + 1, s.count)

        def first(x: Dim) -> Dim:
            return minimum(maximum(((x - 1) * s.unit - s.start) // step, 0), s.count - reach)

        def weight(at: At) -> Expr:
            y = first(at[1]) + at[0]
            if self.mode == "nearest":
                return f.equal(as_expr(s.nearest(y)), at[1]).astype(f32)
            return f.maximum(1 - abs(as_expr(s.place(y) - at[1] * s.unit)) / s.unit, 0)

        starts = Field([s.size], lambda at: as_expr(first(at[0])).astype(s32)).materialize()
        weights = Field([reach, s.size], weight).materialize()

        def term(at: At) -> Expr:
            *place, tap = at
            share = weights[tap, place[s.axis]]
            seen = diff[_replaced(place, s.axis, starts[(place[s.axis],)] + tap)]
            return f.where(share > 0, seen * share, 0)

        shape = _replaced(diff.shape, s.axis, s.size)
        return Field((*shape, reach), term).sum([-1]).reshape(shape)

    def reference(self, src: Array, diff: Array) -> Array:
        for stretch in self.stretches(src.shape):
            diff = _mixed(diff, self.weights(stretch.size, stretch.count).T, stretch.axis)
        return diff


def _scaled(size: Dim, scale: float) -> Dim:
    """oneDNN multiplies in f32."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio.denominator > 256:
        found = f"a scale of {scale} on a size that is not known while compiling"
        raise UnsupportedError(f"{found}; give sizes, or a scale that is a multiple of 1/256")
    return size * ratio.numerator // ratio.denominator


def _replaced(at: Sequence[Any], axis: int, entry: object) -> At:
    return (*at[:axis], entry, *at[axis + 1 :])


def _taken(src: Field, s: Stretch, source: Any) -> Field:
    """The elements at `source(y)` along the axis."""
    table = s.by_output(lambda y: as_expr(source(y)).astype(s32))
    shape = _replaced(src.shape, s.axis, s.count)
    return Field(shape, lambda at: src[_replaced(at, s.axis, table[(at[s.axis],)])])


def _picked(src: Field, s: Stretch) -> Field:
    ratio = s.count // s.size
    if isinstance(ratio, int) and s.count == ratio * s.size and s.start != 0:  # plain repetition
        shape = _replaced(src.shape, s.axis, s.count)
        return Field(shape, lambda at: src[_replaced(at, s.axis, at[s.axis] // ratio)])
    return _taken(src, s, s.nearest)


def _blended(src: Field, s: Stretch) -> Field:
    left = _taken(src, s, lambda y: s.place(y) // s.unit)
    right = _taken(src, s, lambda y: ceil_div(s.place(y), s.unit))
    share = s.by_output(lambda y: as_expr(s.place(y) % s.unit) / s.unit).along(s.axis, src.rank)
    return f.where(share > 0, left * (1 - share) + right * share, left)


def _mixed(array: Array, weights: Array, axis: int) -> Array:
    """`weights @ array` along an axis, where a weight of 0 ignores even NaN."""
    lines = np.moveaxis(array, axis, -1)
    mixed = [lines[..., row > 0] @ row[row > 0] for row in weights]
    return np.moveaxis(np.stack(mixed, -1), -1, axis)

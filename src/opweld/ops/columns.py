"""Ops between an image and its columns, which hold what each tap sees at each window position.

Columns are (batch, channels, *taps, *positions), so a convolution is a matrix product with them.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.expr import TRUE, Expr, as_expr
from opweld.formula.field import At, Field
from opweld.ir.attributes import Dims, Ints
from opweld.ir.graph import TensorType
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.ops.window import DataFormat, Slide, Windowed
from opweld.tensor.dims import Dim, Shape, ceil_div, product
from opweld.tensor.dtypes import NUMBERS, REALS, s64
from opweld.tensor.shapes import may_equal, may_fit, show

MOST_AXES = 4  # of space; each doubles the loads of an interpolation


class Columnar(Windowed, abstract=True):
    kernel: Dims
    dilations: Ints
    data_format: DataFormat = "NCX"

    def check_attributes(self) -> None:
        super().check_attributes()
        require(self.data_format == "NCX", "data_format must be 'NCX'; transpose the image")

    def geometry(self, image: Shape) -> list[Slide]:
        return self.slides(image, self.kernel, self.dilations)

    def positions(self, image: Shape) -> Shape:
        return tuple(slide.count for slide in self.geometry(image))


class Col2Im(Columnar):
    """Add columns up into an image whose spatial sizes are `image`.

    `src` is (batch, channels * taps, positions). What falls on the padding is dropped.
    """

    ports = Ports("src: T -> dst: T", T=NUMBERS)
    image: Dims

    def check(self, src: TensorType) -> None:
        shape, taps = self.output_shape(src), product(self.kernel)
        require(all(may_fit(0, n) for n in self.image), f"image {show(self.image)} is negative")
        count, found = product(self.positions(shape)), f"src is {show(src.shape)}"
        even = may_equal(shape[1] * taps, src.shape[1])
        require(even, f"{found}; its second size must be a multiple of the {taps} taps")
        require(may_equal(src.shape[2], count), f"{found}; the image has {count} window positions")

    def output_shape(self, src: TensorType | Field) -> Shape:
        require(src.rank == 3, f"src is {show(src.shape)}; its rank must be 3")
        positive = all(may_fit(1, n) for n in self.kernel)
        require(positive, f"the kernel {show(self.kernel)} must be positive")
        return (src.shape[0], src.shape[1] // product(self.kernel), *self.image)

    def formula(self, src: Field) -> Field:
        shape = self.output_shape(src)
        slides = self.geometry(shape)
        columns = src.reshape((*shape[:2], *self.kernel, *self.positions(shape)))

        def term(at: At) -> Expr:
            found = map(_candidate, slides, at[2:], at[len(shape) :])
            taps, positions, hits = zip(*found, strict=True)
            falls: Expr = reduce(operator.and_, hits)
            return f.where(falls, columns.get((*at[:2], *taps, *positions)), 0)

        counts = [s.taps if s.dilation > 1 else ceil_div(s.taps, s.stride) for s in slides]
        terms = Field((*shape, *counts), term)
        return terms.sum(range(len(shape), terms.rank)).reshape(shape)


def _candidate(slide: Slide, i: Dim, number: Dim) -> tuple[Dim, Dim, Expr]:
    """A tap and a window position that may fall on element `i`, and whether they do.

    Without dilation only one tap in every stride can, so `number` counts only those.
    """
    padded, stride = i + slide.before, slide.stride
    if slide.dilation == 1:
        return padded % stride + number * stride, padded // stride - number, TRUE
    start = padded - number * slide.dilation
    return number, start // stride, f.equal(as_expr(start % stride), 0)


class DeformedColumns(Columnar):
    """The columns of a deformable convolution: (batch, channels, *taps, *positions).

    Each tap is moved by `offsets`, which is (batch, taps * spatial axes, *positions), and reads
    `src` there by linear interpolation. Beyond the edges `src` is zero.
    """

    ports = Ports("src: T, offsets: T -> dst: T", T=REALS)

    def check(self, src: TensorType, offsets: TensorType) -> None:
        positions = self.positions(src.shape)
        found = f"src has {len(positions)} spatial axes"
        require(len(positions) <= MOST_AXES, f"{found}; the most is {MOST_AXES}")
        moves = product(self.kernel) * len(positions)
        require_shape("offsets", offsets, (src.shape[0], moves, *positions))

    def output_shape(self, src: TensorType | Field, offsets: object) -> Shape:
        return (*src.shape[:2], *self.kernel, *self.positions(src.shape))

    def formula(self, src: Field, offsets: Field) -> Field:
        slides, space = self.geometry(src.shape), src.rank - 2
        moves = offsets.reshape((offsets.shape[0], *self.kernel, space, *offsets.shape[2:]))

        def element(at: At) -> Expr:
            taps, window, point = at[2 : src.rank], at[src.rank :], []
            for axis, s in enumerate(slides):
                usual = window[axis] * s.stride + taps[axis] * s.dilation - s.before
                moved = moves[(at[0], *taps, axis, *window)] + usual
                point.append(f.clip(moved, -2, s.size))  # so that an infinite offset reads zero
            first, *others = corner_terms(src, at[:2], point)
            return sum(others, first)

        return Field(self.output_shape(src, offsets), element)


def corner_terms(src: Field, leading: Sequence[Dim | Expr], point: Sequence[Expr]) -> list[Expr]:
    """The terms of a linear interpolation at `point`, which lies in the axes after `leading`.

    Each is an element around the point times its weight. Those beyond the edges are zero.
    """
    axes, terms = [], []
    for position in point:
        below, fraction = f.floor(position).astype(s64), position - f.floor(position)
        axes.append([(below, 1 - fraction), (below + 1, fraction)])
    for corner in itertools.product(*axes):
        at, (weight, *others) = zip(*corner, strict=True)
        terms.append(math.prod(others, start=weight) * src.get((*leading, *at)))
    return terms

"""Pooling over boxes that come from data, as in Mask R-CNN.

The number of samples may depend on the box, which no formula can say. So the op gives the value of
one sample and the bounds of the loops over them, which its kernel and its reference share.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.expr import Expr, Fold, as_expr, constant
from opweld.formula.field import At, Field, required, table
from opweld.formula.interpret import interpret
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.ops.columns import corner_terms
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import REALS, Array, s32, s64
from opweld.tensor.shapes import show
from opweld.tensor.size_text import sized_text

MOST_SAMPLES = 256  # of a stated `sampling_ratio`; models use 1 to 4


@dataclass(frozen=True)
class BinSamples:
    """The `total` evenly spaced samples of a bin along one axis.

    Only `count` of them, from the `first` on, are visited. The others lie outside the image and are
    zero, so a box of any size takes a bounded time.
    """

    start: Expr
    length: Expr
    total: Expr
    first: Expr
    count: Expr

    def position(self, step: Expr) -> Expr:
        return self.start + (self.first + step + 0.5) * self.length / self.total


@dataclass(frozen=True)
class Bin:
    """One element of the result: `finished` of the `fold` of `initial` and every `sample`."""

    src: Field
    image: Expr
    channel: Dim
    axes: tuple[BinSamples, BinSamples]
    fold: Fold

    def sample(self, steps: tuple[Expr, ...]) -> Expr:
        """Up to one pixel outside the image, a sample is that of the nearest edge."""
        point, is_near = [], as_expr(True)
        for axis, step, size in zip(self.axes, steps, self.src.shape[2:], strict=True):
            position = axis.position(step)
            is_near &= (position >= -1) & (position <= size)
            point.append(f.clip(position, 0, size - 1))
        terms = corner_terms(self.src, (self.image, self.channel), point)
        return f.where(is_near, reduce(lambda a, b: f.call(self.fold, a, b), terms), 0)

    @property
    def initial(self) -> Expr:
        zero = constant(0, self.src.dtype)
        if self.fold == "add":
            return zero
        rows, columns = ((axis.count > 0) & f.equal(axis.total, axis.count) for axis in self.axes)
        return f.where(rows & columns, -math.inf, zero)

    def finished(self, folded: Expr) -> Expr:
        rows, columns = self.axes
        return folded / f.maximum(rows.total * columns.total, 1) if self.fold == "add" else folded


class RoiAlign(Op):
    """Cut each box into `height` by `width` bins, and pool bilinear samples of `src` in each.

    `src` is (batch, channels, rows, columns). A box is (left, top, right, bottom), in pixels once
    it is multiplied by `scale`, and lies in the image that `images` gives. A bin has
    `sampling_ratio` samples along each axis or, if that is 0, its length rounded up. With
    `half_pixel` a box moves back by half a pixel; without, it is at least one pixel long.
    As in ONNX, "max" takes the greatest of the weighted pixels, not of their sums.
    """

    ports = Ports("src: T, boxes: T, images: I -> dst: T", T=REALS, I=(s64, s32))
    height: int
    width: int
    mode: Literal["avg", "max"] = "avg"
    sampling_ratio: int = 0
    scale: float = 1.0
    half_pixel: bool = True

    def check_attributes(self) -> None:
        bins, ratio = (self.height, self.width), self.sampling_ratio
        require(min(bins) > 0, f"height and width are {show(bins)}; they must be positive")
        rule = f"it must be from 0 to {MOST_SAMPLES}"
        require(0 <= ratio <= MOST_SAMPLES, f"sampling_ratio is {ratio}; {rule}")

    def output_shape(self, src: TensorType, boxes: TensorType, images: TensorType) -> Shape:
        require(src.rank == 4, f"src is {show(src.shape)}; its rank must be 4")
        require(boxes.rank == 2, f"boxes is {show(boxes.shape)}; it needs a row of 4 for each box")
        require_shape("boxes", boxes, (boxes.shape[0], 4))
        require_shape("images", images, boxes.shape[:1])
        return (boxes.shape[0], src.shape[1], self.height, self.width)

    def bin(self, at: At, src: Field, boxes: Field, images: Field) -> Bin:
        box, channel, row, column = at
        image, batch = images[(box,)].astype(s64), src.shape[0]
        complaint = sized_text(lambda: f"a batch index is out of range; the last is {batch - 1}")
        image = f.where(required((image >= 0) & (image < batch), complaint), image, -1)
        shift = 0.5 if self.half_pixel else 0.0
        left, top, right, bottom = (boxes[box, i] * self.scale - shift for i in range(4))
        rows = self._samples(top, bottom, row, self.height, src.shape[2])
        columns = self._samples(left, right, column, self.width, src.shape[3])
        return Bin(src, image, channel, (rows, columns), "add" if self.mode == "avg" else "maximum")

    def _samples(self, low: Expr, high: Expr, number: Dim, bins: int, size: Dim) -> BinSamples:
        is_finite = required(abs(high - low) < math.inf, "a box is not finite; leave it out")
        length = (high - low if self.half_pixel else f.maximum(high - low, 1)) / bins
        start = low + length * number
        if self.sampling_ratio:
            total, first = (constant(n, low.dtype) for n in (self.sampling_ratio, 0))
            count = total
        else:
            total = f.maximum(f.ceil(length), 0)
            spacing = length / total
            first = f.clip(f.floor((-1 - start) / spacing) - 1, 0, total)
            # Two or more samples are over half a pixel apart, so this many cross the image.
            count = f.minimum(total - first, 2 * size + 8)
        return BinSamples(start, length, total, first, f.where(is_finite, count, 0).astype(s64))

    def reference(self, src: Array, boxes: Array, images: Array) -> Array:
        """Every bin goes through as many steps as the longest has."""
        fields = [table(array) for array in (src, boxes, images)]
        shape = (len(boxes), src.shape[1], self.height, self.width)

        def most_steps(axis: int) -> int:
            counts = Field(shape, lambda at: self.bin(at, *fields).axes[axis].count)
            return int(np.max(interpret(counts), initial=0))

        def element(at: At) -> Expr:
            pooled = self.bin(at, *fields)

            def term(there: At) -> Expr:
                steps, (rows, columns) = tuple(map(as_expr, there)), pooled.axes
                is_visited = (steps[0] < rows.count) & (steps[1] < columns.count)
                return f.where(is_visited, pooled.sample(steps), pooled.initial)

            folded = Field(most, term).fold(pooled.fold, [0, 1])[0, 0]
            return pooled.finished(f.call(pooled.fold, pooled.initial, folded))

        most = most_steps(0), most_steps(1)
        return interpret(Field(shape, element))

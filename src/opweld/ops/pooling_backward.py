"""The gradients of pooling. Each input element collects from the windows that cover it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.expr import TRUE, Expr, as_expr
from opweld.formula.field import At, Field
from opweld.ir.attributes import Dims
from opweld.ir.graph import TensorType
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.ops.pooling import Averaging, Pooling
from opweld.ops.pooling_positions import places_of, winners_of
from opweld.ops.window import Slide, window_arrays
from opweld.tensor.dims import Shape, at_most, ceil_div
from opweld.tensor.dtypes import FLOATS, Array, DType, s32, s64
from opweld.tensor.shapes import may_fit, show


class MaxPoolBackward(Pooling):
    """The gradient of MaxPool. In each window it goes to the first of the greatest elements."""

    ports = Ports("src: T, diff_dst: T -> diff_src: T", T=FLOATS)

    def check(self, src: TensorType, diff: TensorType) -> None:
        require_shape("diff_dst", diff, self.pooled_shape(src.shape))

    def output_shape(self, src: TensorType, diff: TensorType) -> Shape:
        return src.shape

    def formula(self, src: Field, diff: Field) -> Any:
        slides, src, diff = self.geometry(src.shape), self.inward(src), self.inward(diff)
        places, winners = places_of(src), winners_of(src, slides).materialize()

        def share(at: At, window: At) -> Expr:
            return f.where(f.equal(winners.get(window, -1), places[at]), diff.get(window), 0)

        return self.outward(_collected(src.shape, slides, share))

    def reference(self, src: Array, diff: Array) -> Any:
        slides, src, diff = self.geometry(src.shape), self.inward(src), self.inward(diff)
        places = _places(src.shape, slides)
        seen = np.stack([array for _, array in window_arrays(src, slides, -np.inf)])
        greatest = ((seen == seen.max(0)) | np.isnan(seen)) & (places < src.size)
        winners = np.where(greatest, places, src.size).min(0)
        return self.outward(_scattered(src.shape, winners, diff))


class AvgPoolBackward(Averaging):
    """The gradient of AvgPool. `src_shape` comes as an attribute or as an input."""

    ports = Ports("diff_dst: T, src_shape?: I -> diff_src: T", T=FLOATS, I=(s32, s64))
    attribute_inputs: ClassVar[dict[int, str]] = {1: "src_shape"}
    src_shape: Dims | None = None

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        rule = "src_shape is required, as an attribute or as a second input"
        require(self.src_shape or len(inputs) == 2, rule)

    def check(self, diff: TensorType) -> None:
        shape = self.output_shape(diff)
        require(all(may_fit(0, size) for size in shape), f"src_shape {show(shape)} is negative")
        require_shape("diff_dst", diff, self.pooled_shape(shape))

    def output_shape(self, diff: object) -> Shape:
        return self.src_shape or ()

    def formula(self, diff: Field) -> Any:
        shape = self.output_shape(diff)
        slides = self.geometry(shape)
        shares = self.inward(diff) * (1 / self.counts(slides)).materialize()

        def share(at: At, window: At) -> Expr:
            covered = TRUE
            for s, i, position in zip(slides, at[2:], window[2:], strict=True):
                offset = i + s.before - position * s.stride
                if isinstance(offset, Expr) or not at_most(offset, (s.taps - 1) * s.dilation):
                    covered &= as_expr(offset) <= (s.taps - 1) * s.dilation
                if s.dilation > 1:
                    covered &= f.equal(as_expr(offset % s.dilation), 0)
            return f.where(covered, shares.get(window), 0)

        return self.outward(_collected(self.inward_shape(shape), slides, share))

    def reference(self, diff: Array) -> Any:
        slides, shape = self.geometry(self.output_shape(diff)), self.output_shape(diff)
        shares = self.inward(diff) / self.counts_reference(slides)
        places = _places(self.inward_shape(shape), slides)
        return self.outward(_scattered(self.inward_shape(shape), places, shares))


def _collected(shape: Shape, slides: Sequence[Slide], share: Callable[[At, At], Expr]) -> Field:
    """For each element, the sum of its `share` of the last few windows that start by it."""
    windows = [ceil_div((s.taps - 1) * s.dilation + 1, s.stride) for s in slides]

    def term(at: At) -> Expr:
        moves = zip(slides, at[2:], at[len(shape) :], strict=False)
        positions = ((i + s.before) // s.stride - back for s, i, back in moves)
        return share(at[: len(shape)], (*at[:2], *positions))

    terms = Field((*shape, *windows), term)
    return terms.sum(range(len(shape), terms.rank)).reshape(shape)


def _places(shape: Any, slides: Sequence[Slide]) -> Array:
    """The flat position that each tap reads in each window. Padding is one past the end."""
    size = math.prod(shape)
    numbers = np.arange(size).reshape(shape)
    return np.stack([array for _, array in window_arrays(numbers, slides, size)])


def _scattered(shape: Any, places: Array, values: Array) -> Array:
    totals = np.zeros(math.prod(shape) + 1)
    np.add.at(totals, places, np.broadcast_to(values, places.shape))
    return totals[:-1].reshape(shape)

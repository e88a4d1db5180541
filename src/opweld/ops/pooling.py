"""Pooling."""

import math
from dataclasses import replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.expr import Fold, Load, as_expr
from opweld.formula.field import Field
from opweld.ir.attributes import Ints
from opweld.ir.graph import TensorType
from opweld.ir.ports import Ports
from opweld.ops.window import (
    Slide,
    Windowed,
    from_channels_first,
    permuted,
    to_channels_first,
    window_arrays,
    window_field,
)
from opweld.tensor.dims import (
    Dim,
    Index,
    Shape,
    at_most,
    ceil_div,
    maximum,
    minimum,
    product,
    stride_of,
)
from opweld.tensor.dtypes import FLOATS, Array, DType, f32, s8, u8
from opweld.tensor.estimates import estimate
from opweld.tensor.shapes import show

UNSET_DILATIONS = ((), (1,) * 12)  # oneDNN writes its default with an entry for every possible axis
SHORT_ROW = 128  # elements: many of its vectors touch the padding
TEMPORARY_COST = 4  # in taps: to store an element, and to load it again


class Pooling(Windowed, abstract=True):
    """With `ceil`, a last window may overhang the padding if it starts before the input ends."""

    kernel: Ints
    rounding_type: Literal["floor", "ceil"] = "floor"
    dilations: Ints = ()

    def check_attributes(self) -> None:
        super().check_attributes()
        found = f"dilations is {show(self.dilations)} and kernel is {show(self.kernel)}"
        fine = self.dilations in UNSET_DILATIONS or len(self.dilations) == len(self.kernel)
        require(fine, f"{found}; they must have one length")

    def geometry(self, src: Shape) -> list[Slide]:
        unset = self.dilations in UNSET_DILATIONS
        dilations = (1,) * len(self.kernel) if unset else self.dilations
        return self.slides(src, self.kernel, dilations, self.rounding_type == "ceil")

    def pooled_shape(self, src: Shape) -> Shape:
        slides = self.geometry(src)
        batch, channels, *_ = self.inward_shape(src)
        return self.arranged(batch, channels, slides)

    def inward_shape(self, shape: Shape) -> Shape:
        return permuted(shape, to_channels_first(self.data_format, len(shape)))

    def inward(self, x: Any) -> Any:
        """A field or an array, from the op's format to channels first."""
        return x.transpose(to_channels_first(self.data_format, len(x.shape)))

    def outward(self, x: Any) -> Any:
        return x.transpose(from_channels_first(self.data_format, len(x.shape)))


class Pool(Pooling, abstract=True):
    ports = Ports("src: T -> dst: T", T=FLOATS)

    def output_shape(self, src: TensorType) -> Shape:
        return self.pooled_shape(src.shape)

    def pool(self, src: Field, slides: list[Slide]) -> Field:
        """On channels-first tensors."""
        raise NotImplementedError

    def pool_reference(self, src: Array, slides: list[Slide]) -> Array:
        raise NotImplementedError

    def formula(self, src: Field) -> Any:
        return self.outward(self.pool(self.inward(src), self.geometry(src.shape)))

    def reference(self, src: Array) -> Any:
        return self.outward(self.pool_reference(self.inward(src), self.geometry(src.shape)))


def _folded(fold: Fold, src: Field, slides: list[Slide], fill: float) -> Field:
    """A large window is separable: it is reduced one axis at a time, through a temporary."""
    axis = next((a for a, slide in enumerate(slides) if slide.taps != 1), 0)
    first, later = slides[axis], slides[axis + 1 :]
    taps, strides = product(s.taps for s in later), math.prod(s.stride for s in later)
    # Where vectors run along short rows, each tap there takes a mask, which costs the most.
    first_pass = first.taps if _has_short_rows(src) else (first.taps + TEMPORARY_COST) * strides
    if at_most(first_pass + taps + 1, first.taps * taps):
        one = [s if a == axis else _unmoved(s.size) for a, s in enumerate(slides)]
        others = [_unmoved(s.count) if a == axis else s for a, s in enumerate(slides)]
        return _folded(fold, _folded(fold, src, one, fill).materialize(), others, fill)
    windows = window_field(src, slides, fill)
    return windows.fold(fold, range(src.rank, windows.rank)).reshape(windows.shape[: src.rank])


def _has_short_rows(src: Field) -> bool:
    at = tuple(map(Index, src.shape))
    is_consecutive = isinstance(element := src[at], Load) and stride_of(element.offset, at[-1]) == 1
    return is_consecutive and estimate(src.shape[-1]) <= SHORT_ROW


def _unmoved(size: Dim) -> Slide:
    return Slide(size, taps=1, stride=1, dilation=1, before=0, after=0, count=size)


class MaxPool(Pool):
    """The greatest element of each window, or NaN if it has one. Padding never wins, and a
    window with nothing else gives the least value of the type."""

    ports = Ports("src: T -> dst: T", T=(*FLOATS, s8, u8))
    takes_dtype = True

    def formula(self, src: Field, *, dtype: DType = f32) -> Any:
        pooled = super().formula(src)
        return pooled if dtype.is_float else f.maximum(pooled, dtype.limits[0])

    def reference(self, src: Array, *, dtype: DType = f32) -> Any:
        pooled = super().reference(src)
        return pooled if dtype.is_float else np.maximum(pooled, dtype.limits[0])

    def pool(self, src: Field, slides: list[Slide]) -> Field:
        lowest = -math.inf if src.dtype.is_float else src.dtype.limits[0]
        return _folded("maximum", src, slides, lowest)

    def pool_reference(self, src: Array, slides: list[Slide]) -> Array:
        lowest = -np.inf if src.dtype.kind == "f" else np.iinfo(src.dtype).min
        return reduce(np.maximum, (seen for _, seen in window_arrays(src, slides, lowest)))


class Averaging(Pooling, abstract=True):
    """Padding counts as zeros unless `exclude_pad`; what overhangs the padding never counts."""

    exclude_pad: bool

    def counts(self, slides: list[Slide]) -> Field:
        """How many taps count, at each position."""
        shape = [slide.count for slide in slides]
        return Field(shape, lambda at: as_expr(product(map(self._counted, slides, at))).astype(f32))

    def _counted(self, slide: Slide, position: Dim) -> Dim:
        """How many taps of one window count."""
        low, high = slide.before, slide.before + slide.size
        if not self.exclude_pad:
            low, high = 0, high + slide.after
        start = position * slide.stride
        first, last = (ceil_div(edge - start, slide.dilation) for edge in (low, high))
        return maximum(minimum(last, slide.taps) - maximum(first, 0), 1)

    def counts_reference(self, slides: list[Slide]) -> Array:
        counted = np.ones(np.array([1, 1, *(slide.size for slide in slides)]))
        if not self.exclude_pad:
            pads = np.array([(0, 0)] * 2 + [(s.before, s.after) for s in slides])
            counted = np.pad(counted, pads, constant_values=1)
            slides = [replace(s, before=0, after=0) for s in slides]
        counts = reduce(np.add, (seen for _, seen in window_arrays(counted, slides, 0)))
        return np.asarray(np.maximum(counts, 1))


class AvgPool(Averaging, Pool):
    """The mean of each window."""

    def pool(self, src: Field, slides: list[Slide]) -> Field:
        return _folded("add", src, slides, 0) / self.counts(slides).materialize()

    def pool_reference(self, src: Array, slides: list[Slide]) -> Array:
        totals = reduce(np.add, (seen for _, seen in window_arrays(src, slides, 0)))
        return np.asarray(totals / self.counts_reference(slides))

"""Pooling."""

import math
from dataclasses import replace
from functools import reduce
from typing import Literal

import numpy as np

from opweld.errors import require
from opweld.formula.expr import as_expr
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
from opweld.tensor.dims import Dim, Shape, ceil_div, maximum, minimum, product
from opweld.tensor.dtypes import FLOATS, Array, s8, u8
from opweld.tensor.shapes import show

UNSET_DILATIONS = ((), (1,) * 12)  # oneDNN writes its default with an entry for every possible axis


class Pool(Windowed, abstract=True):
    ports = Ports("src: T -> dst: T", T=FLOATS)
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

    def output_shape(self, src: TensorType) -> Shape:
        slides = self.geometry(src.shape)
        batch, channels, *_ = permuted(src.shape, to_channels_first(self.data_format, src.rank))
        return self.arranged(batch, channels, slides)

    def pool(self, src: Field, slides: list[Slide]) -> Field:
        """On channels-first tensors."""
        raise NotImplementedError

    def pool_reference(self, src: Array, slides: list[Slide]) -> Array:
        raise NotImplementedError

    def formula(self, src: Field) -> Field:
        first = src.transpose(to_channels_first(self.data_format, src.rank))
        pooled = self.pool(first, self.geometry(src.shape))
        return pooled.transpose(from_channels_first(self.data_format, src.rank))

    def reference(self, src: Array) -> Array:
        first = src.transpose(to_channels_first(self.data_format, src.ndim))
        pooled = self.pool_reference(first, self.geometry(src.shape))
        return pooled.transpose(from_channels_first(self.data_format, src.ndim))


class MaxPool(Pool):
    """The greatest element of each window, or NaN if it has one. Padding never wins."""

    ports = Ports("src: T -> dst: T", T=(*FLOATS, s8, u8))

    def pool(self, src: Field, slides: list[Slide]) -> Field:
        lowest = -math.inf if src.dtype.is_float else src.dtype.limits[0]
        windows = window_field(src, slides, lowest)
        return windows.max(range(src.rank, windows.rank)).reshape(windows.shape[: src.rank])

    def pool_reference(self, src: Array, slides: list[Slide]) -> Array:
        lowest = -np.inf if src.dtype.kind == "f" else np.iinfo(src.dtype).min
        return reduce(np.maximum, (seen for _, seen in window_arrays(src, slides, lowest)))


class AvgPool(Pool):
    """The mean of each window. Padding counts as zeros unless `exclude_pad`; what overhangs the
    padding never counts."""

    exclude_pad: bool

    def pool(self, src: Field, slides: list[Slide]) -> Field:
        windows = window_field(src, slides, 0)
        shape = windows.shape[: src.rank]
        counts = Field(shape, lambda at: as_expr(product(map(self._counted, slides, at[2:]))))
        return windows.sum(range(src.rank, windows.rank)).reshape(shape) / counts

    def _counted(self, slide: Slide, position: Dim) -> Dim:
        """How many taps of one window count."""
        low, high = slide.before, slide.before + slide.size
        if not self.exclude_pad:
            low, high = 0, high + slide.after
        start = position * slide.stride
        first, last = (ceil_div(edge - start, slide.dilation) for edge in (low, high))
        return maximum(minimum(last, slide.taps) - maximum(first, 0), 1)

    def pool_reference(self, src: Array, slides: list[Slide]) -> Array:
        counted = np.ones((1, 1, *src.shape[2:]))
        inner = slides
        if not self.exclude_pad:
            pads = np.array([(0, 0)] * 2 + [(s.before, s.after) for s in slides])
            counted = np.pad(counted, pads, constant_values=1)
            inner = [replace(s, before=0, after=0) for s in slides]
        totals = reduce(np.add, (seen for _, seen in window_arrays(src, slides, 0)))
        counts = reduce(np.add, (seen for _, seen in window_arrays(counted, inner, 0)))
        return np.asarray(totals / np.maximum(counts, 1))

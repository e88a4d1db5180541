"""Where max pooling finds its results."""

import math
from typing import Any

from opweld.formula import operators as f
from opweld.formula.field import Field, coordinate
from opweld.ir.graph import TensorType
from opweld.ir.ports import Ports
from opweld.ops.pooling import Pooling
from opweld.ops.window import window_field
from opweld.tensor.dims import Shape, at_most, product
from opweld.tensor.dtypes import FLOATS, s32, s64


class MaxPoolPositions(Pooling):
    """For each window, the first of its greatest elements, as a flat position in the spatial axes.

    NaN counts as the greatest.
    """

    ports = Ports("src: T -> dst: s64", T=FLOATS)

    def output_shape(self, src: TensorType) -> Shape:
        return self.pooled_shape(src.shape)

    def formula(self, src: Field) -> Any:
        slides, src = self.geometry(src.shape), self.inward(src)
        area = product(src.shape[2:])
        dtype = s32 if at_most(area, s32.limits[1]) else s64
        places = coordinate([area], 0).astype(dtype).reshape(src.shape[2:]).stretch(src.shape)
        windows, nowhere = window_field(src, slides, -math.inf), dtype.limits[1]
        taps = range(src.rank, windows.rank)
        greatest = f.equal(windows, windows.max(taps)) | f.isnan(windows)
        winners = f.where(greatest, window_field(places, slides, nowhere), nowhere).min(taps)
        return self.outward(winners.reshape(windows.shape[: src.rank]))

"""Where max pooling finds its results."""

import math
from collections.abc import Sequence
from typing import Any

from opweld.formula import operators as f
from opweld.formula.field import Field, coordinate
from opweld.ir.graph import TensorType
from opweld.ir.ports import Ports
from opweld.ops.pooling import Pooling
from opweld.ops.window import Slide, window_field
from opweld.tensor.dims import Shape, at_most, product
from opweld.tensor.dtypes import FLOATS, s32, s64


class MaxPoolPositions(Pooling):
    """For each window, the first of its greatest elements, as a flat position in the spatial axes.

    NaN counts as the greatest. A window of nothing but padding gives -1.
    """

    ports = Ports("src: T -> dst: s64", T=FLOATS)

    def output_shape(self, src: TensorType) -> Shape:
        return self.pooled_shape(src.shape)

    def formula(self, src: Field) -> Any:
        slides, src = self.geometry(src.shape), self.inward(src)
        return self.outward(winners_of(src, slides))


def places_of(src: Field) -> Field:
    """Each element's flat position in the spatial axes of a channels-first tensor."""
    area = product(src.shape[2:])
    dtype = s32 if at_most(area, s32.limits[1]) else s64
    return coordinate([area], 0).astype(dtype).reshape(src.shape[2:]).stretch(src.shape)


def winners_of(src: Field, slides: Sequence[Slide]) -> Field:
    """The place of the first greatest element of each window, or -1 if it has none."""
    places, windows = places_of(src), window_field(src, slides, -math.inf)
    nowhere, taps = places.dtype.limits[1], range(src.rank, windows.rank)
    greatest = f.equal(windows, windows.max(taps)) | f.isnan(windows)
    winners = f.where(greatest, window_field(places, slides, nowhere), nowhere).min(taps)
    winners = winners.reshape(windows.shape[: src.rank])
    return f.where(f.equal(winners, nowhere), -1, winners)

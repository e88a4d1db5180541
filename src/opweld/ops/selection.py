"""Ops that select elements by their values. The size of each result is an attribute."""

import numpy as np

from opweld.errors import require
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import ALL, Array
from opweld.tensor.shapes import may_fit


class NonZero(Op):
    """The coordinates of the first `count` elements that are not zero, as [rank, count].

    They come in row-major order, and NaN is not zero. If there are too few, zeros follow them.
    """

    ports = Ports("src: T -> dst: s64", T=ALL)
    count: Dim

    def output_shape(self, src: TensorType) -> Shape:
        require(may_fit(0, self.count), f"count is {self.count}; it cannot be negative")
        return (src.rank, self.count)

    def reference(self, src: Array) -> Array:
        assert isinstance(self.count, int)
        found = np.argwhere(src)[: self.count]
        return np.pad(found, [(0, self.count - len(found)), (0, 0)]).T

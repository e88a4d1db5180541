"""The determinant."""

import numpy as np

from opweld.errors import require
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import REALS, Array
from opweld.tensor.shapes import may_equal, show


class Det(Op):
    """The determinant of each matrix in the last two axes, computed in f64."""

    ports = Ports("src: T -> dst: T", T=REALS)

    def output_shape(self, src: TensorType) -> Shape:
        is_square = src.rank >= 2 and may_equal(*src.shape[-2:])
        require(is_square, f"src is {show(src.shape)}; it must end in two axes of one size")
        return src.shape[:-2]

    def reference(self, src: Array) -> Array:
        return np.asarray(np.linalg.det(src))

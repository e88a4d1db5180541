"""The probabilities of classes, from those of each class against each other one."""

import numpy as np

from opweld.errors import require
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array
from opweld.tensor.shapes import may_equal, show

# LIBSVM's limits. The iteration stops well short of the minimum, so they are part of the result.
MOST_SWEEPS = 100
TOLERANCE = 0.005  # divided by the number of classes


class PairwiseCoupling(Op):
    """For each matrix Q of `src` [rows, classes, classes], the probabilities p that minimise p'Qp,
    by the coordinate descent of Wu, Lin and Weng, stopped where LIBSVM stops it. Q must be
    symmetric and positive semi-definite, or the descent has no defined result.
    """

    ports = Ports("src: f32 -> dst: f32")

    def output_shape(self, src: TensorType) -> Shape:
        is_square = src.rank == 3 and may_equal(src.shape[1], src.shape[2])
        require(is_square, f"src is {show(src.shape)}; it must be [rows, classes, classes]")
        return src.shape[:2]

    def reference(self, src: Array) -> Array:
        classes = src.shape[1]
        result: Array = np.ones(src.shape[:2]) / classes
        for q, p in zip(src, result, strict=True):
            for _ in range(MOST_SWEEPS):
                if not (abs(q @ p - p @ q @ p) * classes >= TOLERANCE).any():
                    break
                for i in range(classes):
                    step = (p @ q @ p - q[i] @ p) / q[i, i]
                    p[i] += step
                    p /= 1 + step
        return result

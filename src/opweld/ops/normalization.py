"""Normalisations."""

from collections.abc import Sequence

import numpy as np

from opweld.errors import require
from opweld.formula.field import Field
from opweld.formula.operators import sqrt
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import FLOATS, Array, DType, bf16, f32
from opweld.tensor.shapes import may_match, show


class LayerNorm(Op):
    """Give the axes from `begin_norm_axis` on a mean of 0 and a variance of 1, then scale by
    `gamma` and shift by `beta`."""

    ports = Ports(
        "src: T, gamma?: P, beta?: P -> dst: T, mean?: P, variance?: P", T=FLOATS, P=(f32, bf16)
    )
    keep_stats: bool = True
    begin_norm_axis: Axis = -1
    use_affine: bool = True
    epsilon: float = 1e-5

    def output_count(self) -> int:
        return 3 if self.keep_stats else 1

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        require(len(inputs) == 1 + 2 * self.use_affine, "gamma and beta go with use_affine")
        require(len(outputs) == self.output_count(), "mean and variance go with keep_stats")

    def check(self, src: TensorType, *affine: TensorType) -> None:
        trailing = src.shape[self.begin_norm_axis :]
        require(self.epsilon >= 0, f"epsilon is {self.epsilon}; it cannot be negative")
        for name, tensor in zip(("gamma", "beta"), affine, strict=False):
            fits = may_match(tensor.shape, trailing)
            require(fits, f"{name} is {show(tensor.shape)}, not {show(trailing)}")

    def output_shape(self, src: TensorType, *affine: TensorType) -> list[Shape]:
        return [src.shape] + [src.shape[: self.begin_norm_axis]] * 2

    def formula(self, src: Field, *affine: Field) -> list[Field]:
        axes, leading = range(src.rank)[self.begin_norm_axis :], src.shape[: self.begin_norm_axis]
        mean = src.mean(axes)
        centred = src - mean  # a second pass, since E[x^2] - E[x]^2 cancels
        variance = (centred * centred).mean(axes)
        unit = centred * (1 / sqrt(variance + self.epsilon))
        dst = unit * affine[0] + affine[1] if affine else unit
        return [dst, mean.reshape(leading), variance.reshape(leading)]

    def reference(self, src: Array, *affine: Array) -> list[Array]:
        axes = tuple(range(src.ndim)[self.begin_norm_axis :])
        mean, variance = src.mean(axes, keepdims=True), src.var(axes, keepdims=True)
        unit = (src - mean) / np.sqrt(variance + self.epsilon)
        dst = unit * affine[0] + affine[1] if affine else unit
        return [dst, mean.squeeze(axes), variance.squeeze(axes)]

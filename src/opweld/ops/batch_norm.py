"""Batch normalisation: each channel has one mean and variance for the whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld.formula.field import Field
from opweld.ir.graph import TensorType
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.ops.channels import PerChannel, require_shape
from opweld.ops.normalization import PARAMETERS, Norm, average, moments
from opweld.tensor.dims import Shape, product
from opweld.tensor.dtypes import FLOATS, Array


class BatchNorm(Norm, PerChannel, abstract=True):
    def check(self, src: TensorType, *others: TensorType) -> None:
        for port, tensor in zip(self.ports.inputs[1:], others, strict=False):
            shape = src.shape if port.name == "diff_dst" else self.channels(src)
            require_shape(port.name, tensor, shape)

    def normalized(self, src: Field, mean: Field, variance: Field, affine: Sequence[Field]) -> Any:
        scale = self.inverse_deviation(variance)
        scale = (scale * affine[0] if affine else scale).materialize()
        scaled = (src - self.spread(mean, src.rank)) * self.spread(scale, src.rank)
        return scaled + self.spread(affine[1], src.rank) if len(affine) > 1 else scaled

    def totals(self, x: Field) -> Field:
        """The sum in each channel."""
        channels = x.shape[self.channel_axis(x.rank)]
        return x.sum(self.other_axes(x.rank)).reshape([channels]).materialize()

    def count(self, x: Field) -> Any:
        """How many elements a channel has."""
        return product(x.shape[axis] for axis in self.other_axes(x.rank))


class BatchNormInference(BatchNorm, Pointwise):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with an entry for each channel."""

    ports = Ports(
        "src: T, gamma: P, beta: P, mean: P, variance: P -> dst: T", T=FLOATS, P=PARAMETERS
    )

    def output_shape(self, *inputs: TensorType) -> Shape:
        return inputs[0].shape

    def formula(self, src: Field, gamma: Field, beta: Field, mean: Field, variance: Field) -> Any:
        return self.normalized(src, mean, variance, (gamma, beta))


class BatchNormForwardTraining(BatchNorm):
    """Normalise each channel by the mean and the (biased) variance of this batch.

    A running statistic is `momentum` times the given one, plus `1 - momentum` times the batch's.
    """

    ports = Ports(
        "src: T, mean: P, variance: P, gamma?: P, beta?: P -> "
        "dst: T, running_mean: P, running_variance: P, batch_mean: P, batch_variance: P",
        T=FLOATS,
        P=PARAMETERS,
    )
    momentum: float = 0.5

    def output_shape(self, src: TensorType, *others: TensorType) -> list[Shape]:
        return [src.shape] + [self.channels(src)] * 4

    def _statistics(self, old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
        pairs = zip(old, new, strict=True)
        return [*(a * self.momentum + b * (1 - self.momentum) for a, b in pairs), *new]

    def formula(self, src: Field, *others: Field) -> list[Field]:
        mean = (self.totals(src) / self.count(src)).materialize()
        centred = src - self.spread(mean, src.rank)
        variance = self.totals(centred * centred) / self.count(src)
        dst = self.normalized(src, mean, variance, others[2:])
        return [dst, *self._statistics(others[:2], (mean, variance))]

    def reference(self, src: Array, *others: Array) -> list[Array]:
        mean, variance = moments(src, self.other_axes(src.ndim))
        dst = (src - mean) / np.sqrt(variance + self.epsilon)
        for combine, parameter in zip((np.multiply, np.add), others[2:], strict=False):
            dst = combine(dst, self.spread(parameter, src.ndim))
        return [dst, *self._statistics(others[:2], (mean.ravel(), variance.ravel()))]


class BatchNormTrainingBackward(BatchNorm):
    """The gradients of BatchNormForwardTraining, given its batch statistics."""

    ports = Ports(
        "src: T, diff_dst: T, mean: P, variance: P, gamma?: P -> "
        "diff_src: T, diff_gamma?: P, diff_beta?: P",
        T=FLOATS,
        P=PARAMETERS,
    )

    def output_shape(self, src: TensorType, *others: TensorType) -> list[Shape]:
        return [src.shape] + [self.channels(src)] * 2

    def formula(
        self, src: Field, diff: Field, mean: Field, variance: Field, *gamma: Field
    ) -> list[Field]:
        inverse, centred = self.inverse_deviation(variance), src - self.spread(mean, src.rank)
        diff_gamma, diff_beta = self.totals(diff * centred) * inverse, self.totals(diff)
        shift, slope, scale = (
            self.spread(vector.materialize(), src.rank)
            for vector in (
                diff_beta / self.count(src),
                diff_gamma * inverse / self.count(src),
                inverse * gamma[0] if gamma else inverse,
            )
        )
        return [(diff - shift - centred * slope) * scale, diff_gamma, diff_beta]

    def reference(self, src: Array, diff: Array, *vectors: Array) -> list[Array]:
        axes = self.other_axes(src.ndim)
        mean, variance, *gamma = (self.spread(vector, src.ndim) for vector in vectors)
        deviation = np.sqrt(variance + self.epsilon)
        unit = (src - mean) / deviation
        inner = diff - average(diff, axes) - unit * average(diff * unit, axes)
        diff_src = inner * (gamma[0] if gamma else 1) / deviation
        return [diff_src, (diff * unit).sum(axes), diff.sum(axes)]

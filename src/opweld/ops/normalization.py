"""Normalisations that find their statistics in each sample: layer, RMS and group norm."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld.errors import require
from opweld.formula.field import Field
from opweld.formula.operators import sqrt
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.channels import PerChannel, require_shape
from opweld.ops.window import from_channels_first, to_channels_first
from opweld.tensor.dims import Shape, product
from opweld.tensor.dtypes import FLOATS, Array, DType, bf16, f32
from opweld.tensor.shapes import may_equal, show

PARAMETERS = (f32, bf16)


class Norm(Op, abstract=True):
    """Parameters and statistics are f32, or have the type of the data."""

    epsilon: float

    def check_attributes(self) -> None:
        require(self.epsilon >= 0, f"epsilon is {self.epsilon}; it cannot be negative")

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        ports = (*self.ports.inputs[: len(inputs)], *self.ports.outputs)
        for port, dtype in zip(ports, (*inputs, *outputs), strict=False):
            found = f"{port.name} is {dtype} but src is {inputs[0]}"
            require(dtype in (f32, inputs[0]), f"{found}; it may be {dtype} only if src is")

    def inverse_deviation(self, variance: Field) -> Field:
        return 1 / sqrt(variance + self.epsilon)


class Standardizing(Norm, abstract=True):
    ports = Ports(
        "src: T, gamma?: P, beta?: P -> dst: T, mean?: P, variance?: P", T=FLOATS, P=PARAMETERS
    )
    keep_stats: bool = True
    use_affine: bool = True
    epsilon: float = 1e-5

    def output_count(self) -> int:
        return 3 if self.keep_stats else 1

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        super().check_types(inputs, outputs)
        wanted = "src, gamma and beta" if self.use_affine else "only src"
        found = f"got {len(inputs)} inputs; with use_affine={self.use_affine}"
        require(len(inputs) == 1 + 2 * self.use_affine, f"{found} it takes {wanted}")
        wanted = "dst, mean and variance" if self.keep_stats else "only dst"
        found = f"got {len(outputs)} outputs; with keep_stats={self.keep_stats}"
        require(len(outputs) == self.output_count(), f"{found} it has {wanted}")


class Trailing(Norm, abstract=True):
    """Normalises the axes from `begin_norm_axis` on. Parameters have their shape, or are flat."""

    begin_norm_axis: Axis = -1
    epsilon: float = 1e-5

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank)[self.begin_norm_axis :])

    def check_parameters(self, src: TensorType, parameters: Sequence[TensorType]) -> None:
        trailing = src.shape[self.begin_norm_axis :]
        for name, tensor in zip(("gamma", "beta"), parameters, strict=False):
            require_shape(name, tensor, (product(trailing),) if tensor.rank == 1 else trailing)

    def affine(self, unit: Any, parameters: Sequence[Any]) -> Any:
        """A field or an array, times gamma and plus beta if there are such."""
        shaped = [p.reshape(unit.shape[self.begin_norm_axis :]) for p in parameters]
        scaled = unit * shaped[0] if shaped else unit
        return scaled + shaped[1] if len(shaped) > 1 else scaled


class LayerNorm(Standardizing, Trailing):
    """Give the axes from `begin_norm_axis` on a mean of 0 and a variance of 1, then scale by
    `gamma` and shift by `beta`."""

    def check(self, src: TensorType, *affine: TensorType) -> None:
        self.check_parameters(src, affine)

    def output_shape(self, src: TensorType, *affine: TensorType) -> list[Shape]:
        return [src.shape] + [src.shape[: self.begin_norm_axis]] * 2

    def formula(self, src: Field, *affine: Field) -> list[Field]:
        axes, leading = self.axes(src.rank), src.shape[: self.begin_norm_axis]
        mean = src.mean(axes)
        centred = src - mean  # a second pass, since E[x^2] - E[x]^2 cancels
        variance = (centred * centred).mean(axes)
        dst = self.affine(centred * self.inverse_deviation(variance), affine)
        return [dst, mean.reshape(leading), variance.reshape(leading)]

    def reference(self, src: Array, *affine: Array) -> list[Array]:
        axes = self.axes(src.ndim)
        mean, variance = moments(src, axes)
        dst = self.affine((src - mean) / np.sqrt(variance + self.epsilon), affine)
        return [dst, mean.squeeze(axes), variance.squeeze(axes)]


class LayerNormBackward(Trailing):
    """The gradients of LayerNorm, given its statistics. They do not depend on `beta`."""

    ports = Ports(
        "src: T, diff_dst: T, mean: P, variance: P, gamma?: P, beta?: P -> "
        "diff_src: T, diff_gamma?: P, diff_beta?: P",
        T=FLOATS,
        P=PARAMETERS,
    )
    use_affine: bool = True

    def output_count(self) -> int:
        return 3 if self.use_affine else 1

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        super().check_types(inputs, outputs)
        wanted = "diff_src, diff_gamma and diff_beta" if self.use_affine else "only diff_src"
        found = f"got {len(outputs)} outputs; with use_affine={self.use_affine}"
        require(len(outputs) == self.output_count(), f"{found} it has {wanted}")
        found = f"got {len(inputs)} inputs with use_affine={self.use_affine}"
        require((len(inputs) > 4) == self.use_affine, f"{found}; gamma goes with use_affine")

    def check(self, src: TensorType, diff: TensorType, *others: TensorType) -> None:
        require_shape("diff_dst", diff, src.shape)
        for name, tensor in zip(("mean", "variance"), others, strict=False):
            require_shape(name, tensor, src.shape[: self.begin_norm_axis])
        self.check_parameters(src, others[2:])

    def output_shape(self, src: TensorType, *others: TensorType) -> list[Shape]:
        return [src.shape] + [gamma.shape for gamma in others[3:4]] * 2

    def formula(self, src: Field, diff: Field, *others: Field) -> list[Field]:
        axes, gamma = self.axes(src.rank), others[2:3]
        mean, variance = (x.reshape([*x.shape, *[1] * len(axes)]) for x in others[:2])
        inverse = self.inverse_deviation(variance).materialize()
        unit, scaled = (src - mean) * inverse, self.affine(diff, gamma)
        diff_src = (scaled - scaled.mean(axes) - unit * (scaled * unit).mean(axes)) * inverse
        sums = (x.sum(range(axes[0])) for x in (diff * unit, diff))
        return [diff_src, *(x.reshape(g.shape) for g in gamma for x in sums)]

    def reference(self, src: Array, diff: Array, *others: Array) -> list[Array]:
        axes, gamma = self.axes(src.ndim), others[2:3]
        mean, variance = (np.expand_dims(x, axes) for x in others[:2])
        deviation = np.sqrt(variance + self.epsilon)
        unit, scaled = (src - mean) / deviation, self.affine(diff, gamma)
        inner = scaled - average(scaled, axes) - unit * average(scaled * unit, axes)
        diff_src = inner / deviation
        sums = (x.sum(tuple(range(axes[0]))) for x in (diff * unit, diff))
        return [diff_src, *(x.reshape(g.shape) for g in gamma for x in sums)]


class RMSNorm(Trailing):
    """Divide by the root mean square of the axes from `begin_norm_axis` on, then scale by
    `gamma`."""

    ports = Ports("src: T, gamma?: P -> dst: T", T=FLOATS, P=FLOATS)

    def check(self, src: TensorType, *gamma: TensorType) -> None:
        self.check_parameters(src, gamma)

    def output_shape(self, src: TensorType, *gamma: TensorType) -> Shape:
        return src.shape

    def formula(self, src: Field, *gamma: Field) -> Any:
        square = (src * src).mean(self.axes(src.rank))
        return self.affine(src * self.inverse_deviation(square), gamma)

    def reference(self, src: Array, *gamma: Array) -> Any:
        square = average(src**2, self.axes(src.ndim))
        return self.affine(src / np.sqrt(square + self.epsilon), gamma)


class GroupNorm(Standardizing, PerChannel):
    """Give each of `groups` runs of channels in each sample a mean of 0 and a variance of 1, then
    scale each channel by `gamma` and shift it by `beta`."""

    groups: int

    def check_attributes(self) -> None:
        super().check_attributes()
        require(self.groups > 0, f"groups is {self.groups}; it must be positive")

    def check(self, src: TensorType, *affine: TensorType) -> None:
        require(src.rank > 1, f"src is {show(src.shape)}; it needs a batch and channels")
        (channels,) = self.channels(src)
        divides = may_equal(channels // self.groups * self.groups, channels)
        require(divides, f"groups is {self.groups}; it must divide the {channels} channels")
        for name, tensor in zip(("gamma", "beta"), affine, strict=False):
            require_shape(name, tensor, (channels,))

    def output_shape(self, src: TensorType, *affine: TensorType) -> list[Shape]:
        return [src.shape] + [(src.shape[0], self.groups)] * 2

    def formula(self, src: Field, *affine: Field) -> list[Field]:
        first = src.transpose(to_channels_first(self.data_format, src.rank))
        batch, channels, *space = first.shape
        members, ones = channels // self.groups, [1] * len(space)

        def group_mean(x: Field) -> Field:
            """Each channel is summed alone first, which suits either layout."""
            means = x.mean(range(2, x.rank)).materialize()
            grouped = Field(
                (batch, self.groups, members),
                lambda at: means[at[0], at[1] * members + at[2], *zeros],
            )
            return grouped.mean([2]).reshape([batch, self.groups]).materialize()

        def by_channel(x: Field) -> Field:
            return Field((batch, channels, *ones), lambda at: x[at[0], at[1] // members])

        zeros = [0] * len(space)
        mean = group_mean(first)
        centred = first - by_channel(mean).materialize()
        variance = group_mean(centred * centred)
        scale = by_channel(self.inverse_deviation(variance))
        scale = (scale * affine[0].along(1, src.rank) if affine else scale).materialize()
        dst = centred * scale + affine[1].along(1, src.rank) if affine else centred * scale
        return [dst.transpose(from_channels_first(self.data_format, src.rank)), mean, variance]

    def reference(self, src: Array, *affine: Array) -> list[Array]:
        first = src.transpose(to_channels_first(self.data_format, src.ndim))
        grouped = first.reshape(len(src), self.groups, int(np.prod(first.shape[1:])) // self.groups)
        mean, variance = moments(grouped, (2,))
        unit = ((grouped - mean) / np.sqrt(variance + self.epsilon)).reshape(first.shape)
        dst = unit.transpose(from_channels_first(self.data_format, src.ndim))
        if affine:
            dst = dst * self.spread(affine[0], src.ndim) + self.spread(affine[1], src.ndim)
        return [dst, mean[..., 0], variance[..., 0]]


def average(array: Array, axes: tuple[int, ...]) -> Array:
    """The mean, with its axes kept. Of nothing it is NaN, with no warning."""
    return np.asarray(array.sum(axes, keepdims=True) / np.prod([array.shape[a] for a in axes]))


def moments(array: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The mean and the variance, with their axes kept."""
    mean = average(array, axes)
    return mean, average((array - mean) ** 2, axes)

"""Ops with a parameter for each channel: a bias, or the slope of a rectifier."""

from typing import Any

import numpy as np

from opweld.errors import require
from opweld.formula.field import Field
from opweld.formula.operators import where
from opweld.ir.graph import TensorType
from opweld.ir.op import Op, Pointwise
from opweld.ir.ports import Ports
from opweld.ops.window import DataFormat
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import FLOATS, NUMBERS, Array
from opweld.tensor.shapes import may_match, may_stretch, show


def require_shape(name: str, tensor: TensorType, shape: Shape) -> None:
    found = f"{name} is {show(tensor.shape)}"
    require(may_match(tensor.shape, shape), f"{found}; it must be {show(shape)}")


class PerChannel(Op, abstract=True):
    data_format: DataFormat = "NXC"

    def channel_axis(self, rank: int) -> int:
        return min(1, rank - 1) if self.data_format == "NCX" else rank - 1

    def other_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis != self.channel_axis(rank))

    def channels(self, src: TensorType) -> Shape:
        """The shape of a vector with an entry for each channel."""
        require(src.rank > 0, "the data is a scalar; it needs an axis of channels")
        return (src.shape[self.channel_axis(src.rank)],)

    def spread(self, vector: Any, rank: int) -> Any:
        """A field or an array, laid along the channels of a tensor of this rank."""
        axis = self.channel_axis(rank)
        return vector.reshape([vector.shape[0] if a == axis else 1 for a in range(rank)])


class BiasAdd(PerChannel, Pointwise):
    """Add `bias`, which has an entry for each channel."""

    ports = Ports("src: T, bias: T -> dst: T", T=NUMBERS)

    def check(self, src: TensorType, bias: TensorType) -> None:
        require_shape("bias", bias, self.channels(src))

    def output_shape(self, *inputs: TensorType) -> Shape:
        return inputs[0].shape

    def formula(self, src: Field, bias: Field) -> Any:
        return src + self.spread(bias, src.rank)


class BiasAddBackward(PerChannel):
    """The gradient of BiasAdd's bias: the sum of `diff_dst` in each channel."""

    ports = Ports("diff_dst: T -> diff_bias: T", T=FLOATS)

    def output_shape(self, diff: TensorType) -> Shape:
        return self.channels(diff)

    def formula(self, diff: Field) -> Field:
        channels = diff.shape[self.channel_axis(diff.rank)]
        return diff.sum(self.other_axes(diff.rank)).reshape([channels])

    def reference(self, diff: Array) -> Array:
        return np.asarray(diff.sum(self.other_axes(diff.ndim)))


class Sloped(PerChannel, abstract=True):
    @property
    def by_channel(self) -> bool:
        """Whether a 1-D slope runs along the channels."""
        return True

    def aligned(self, slope: Shape, rank: int) -> Shape:
        """The slope's shape, with as many axes as the data."""
        after = rank - 1 - self.channel_axis(rank) if len(slope) == 1 and self.by_channel else 0
        return (1,) * (rank - len(slope) - after) + slope + (1,) * after

    def check_slope(self, src: TensorType, slope: TensorType) -> None:
        along = "the channels of " if slope.rank == 1 and self.by_channel else ""
        found = f"slope is {show(slope.shape)}, which does not broadcast to {along}"
        fits = may_stretch(self.aligned(slope.shape, src.rank), src.shape)
        require(fits, found + show(src.shape))


class PReLU(Sloped, Pointwise):
    """x where it is not negative, and `slope * x` elsewhere.

    The slope broadcasts as in NumPy, but with `per_channel_broadcast` a 1-D one runs along the
    channels.
    """

    ports = Ports("src: T, slope: T -> dst: T", T=NUMBERS)
    per_channel_broadcast: bool = True

    @property
    def by_channel(self) -> bool:
        return self.per_channel_broadcast

    def check(self, src: TensorType, slope: TensorType) -> None:
        self.check_slope(src, slope)

    def output_shape(self, *inputs: TensorType) -> Shape:
        return inputs[0].shape

    def formula(self, src: Field, slope: Field) -> Field:
        return where(src < 0, src * slope.reshape(self.aligned(slope.shape, src.rank)), src)


class PReLUBackward(Sloped):
    """The gradients of PReLU. A 1-D slope runs along the channels."""

    ports = Ports("src: T, slope: T, diff_dst: T -> diff_src: T, diff_slope: T", T=FLOATS)

    def check(self, src: TensorType, slope: TensorType, diff: TensorType) -> None:
        self.check_slope(src, slope)
        require_shape("diff_dst", diff, src.shape)

    def output_shape(self, src: TensorType, slope: TensorType, diff: TensorType) -> list[Shape]:
        return [src.shape, slope.shape]

    def formula(self, src: Field, slope: Field, diff: Field) -> list[Field]:
        shape = self.aligned(slope.shape, src.rank)
        shared = [axis for axis, size in enumerate(shape) if size == 1]
        diff_slope = where(src > 0, 0, src * diff).sum(shared).reshape(slope.shape)
        return [where(src > 0, diff, diff * slope.reshape(shape)), diff_slope]

    def reference(self, src: Array, slope: Array, diff: Array) -> list[Array]:
        shape: Any = self.aligned(slope.shape, src.ndim)
        shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
        diff_slope = np.sum(np.minimum(src, 0) * diff, shared).reshape(slope.shape)
        return [diff * np.where(src > 0, 1, slope.reshape(shape)), diff_slope]

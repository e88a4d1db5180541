"""Convolution."""

from typing import Literal

import numpy as np

from opweld.errors import require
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
)
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import FLOATS, Array, s32
from opweld.tensor.shapes import may_equal, may_match, show


class Convolution(Windowed):
    """Slide filters over the spatial axes, in `groups` independent groups of channels."""

    ports = Ports("src: T, weights: T, bias?: T -> dst: T", T=(*FLOATS, s32))
    dilations: Ints
    groups: int = 1
    weights_format: Literal["OIX", "XIO"] = "XIO"

    def weights_order(self, rank: int) -> Ints:
        """The weights' axes in the order (outputs, inputs, *taps)."""
        first = (0, 1, *range(2, rank))
        return first if self.weights_format == "OIX" else (rank - 1, rank - 2, *range(rank - 2))

    def in_weights(self, at: Shape) -> Shape:
        """Coordinates (output, input, *taps) in the weights' own order."""
        order = self.weights_order(len(at))
        return tuple(at[order.index(axis)] for axis in range(len(at)))

    def geometry(self, src: Shape, weights: Shape) -> list[Slide]:
        return self.slides(src, permuted(weights, self.weights_order(len(src)))[2:], self.dilations)

    def output_shape(
        self, src: TensorType, weights: TensorType, bias: TensorType | None = None
    ) -> Shape:
        shapes = f"src is {show(src.shape)} and weights {show(weights.shape)}"
        require(src.rank == weights.rank > 2, f"{shapes}; they need one rank, of at least 3")
        require(self.groups > 0, f"groups is {self.groups}; it must be positive")
        batch, channels, *_ = permuted(src.shape, to_channels_first(self.data_format, src.rank))
        outputs, inputs, *_ = permuted(weights.shape, self.weights_order(src.rank))
        read = f"{self.groups} group(s) of {inputs} channels"
        require(may_equal(channels, inputs * self.groups), f"{shapes}: {channels} is not {read}")
        even = may_equal(outputs % self.groups, 0)
        require(even, f"{outputs} output channels do not split into {self.groups} groups")
        if bias is not None:
            fits = may_match(bias.shape, (outputs,))
            require(fits, f"bias is {show(bias.shape)}, not [{outputs}]")
        return self.arranged(batch, outputs, self.geometry(src.shape, weights.shape))

    def reference(self, src: Array, weights: Array, bias: Array | None = None) -> Array:
        rank, slides = src.ndim, self.geometry(src.shape, weights.shape)
        first = src.transpose(to_channels_first(self.data_format, rank))
        filters = weights.transpose(self.weights_order(rank))
        (outputs, inputs), batch = filters.shape[:2], len(src)
        space = np.array([slide.count for slide in slides])
        total = np.zeros((batch, self.groups, outputs // self.groups, space.prod()), src.dtype)
        for taps, seen in window_arrays(first, slides, 0):
            matrices = filters[(..., *taps)].reshape(self.groups, outputs // self.groups, inputs)
            total += matrices.copy() @ seen.reshape(batch, self.groups, inputs, space.prod())
        dst = total.reshape(batch, outputs, space.prod()) + (0 if bias is None else bias[:, None])
        order = from_channels_first(self.data_format, rank)
        return dst.reshape(batch, outputs, *space).transpose(order)

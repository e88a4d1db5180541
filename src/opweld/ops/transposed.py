"""Transposed convolution, and the gradients of both kinds of convolution.

Each op here relates the three tensors of one ordinary convolution: the image that windows slide
over, the filters, and the response, which has a pixel for each window. It is given two of them and
yields the third. A transposed convolution goes from the response to the image, so its "IOX"
weights are that convolution's "OIX".
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from opweld.errors import InvalidError, require
from opweld.ir.attributes import Dims, Ints
from opweld.ir.graph import TensorType, Value
from opweld.ir.ports import Ports
from opweld.ops.convolution import Convolution
from opweld.ops.movement import Slice
from opweld.ops.window import (
    Slide,
    Windowed,
    from_channels_first,
    permuted,
    to_channels_first,
    window_arrays,
)
from opweld.tensor.dims import Dim, Shape, maximum
from opweld.tensor.dtypes import FLOATS, Array, DType
from opweld.tensor.shapes import may_equal, may_fit, may_match, show


class Adjoint(Windowed, abstract=True):
    dilations: Ints
    groups: int = 1

    def check_attributes(self) -> None:
        super().check_attributes()
        require(self.groups > 0, f"groups is {self.groups}; it must be positive")
        extra = getattr(self, "output_padding", ())
        require(min(extra, default=0) >= 0, f"output_padding {show(extra)} cannot be negative")

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        for position, name in self.attribute_inputs.items():
            given = getattr(self, name) is not None or len(inputs) > position
            require(given, f"it needs {name}, as an attribute or as input {position}")

    @property
    def forward(self) -> Convolution:
        """The convolution from the image to the response."""
        shared = {name: vars(self)[name] for name in Convolution.attributes}
        shared["weights_format"] = "OIX" if shared["weights_format"] in ("OIX", "IOX") else "XIO"
        return Convolution(**shared)

    def extra(self, rank: int) -> Ints:
        """The output padding of each spatial axis. Any number of zeros means none."""
        extra: Ints = getattr(self, "output_padding", ())
        fits = len(extra) == rank - 2 or not any(extra)
        require(fits, f"output_padding is {show(extra)}; it needs {rank - 2} entries")
        return extra if any(extra) else (0,) * (rank - 2)

    def unpadded(self, image: Shape) -> Shape:
        """The image without its output padding."""
        rank = len(image)
        extra = permuted((0, 0, *self.extra(rank)), from_channels_first(self.data_format, rank))
        return tuple(size - more for size, more in zip(image, extra, strict=True))

    def response_shape(self, image: TensorType, filters: Shape) -> Shape:
        tensors = (self.unpadded(image.shape), filters)
        ranks = f"the data has rank {image.rank} and the weights are {show(filters)}"
        require(image.rank == len(filters) > 2, f"{ranks}; they need one rank, of at least 3")
        return self.forward.output_shape(*(TensorType(image.dtype, shape) for shape in tensors))

    def variants(self, filters: Shape) -> Iterator[Self]:
        """The ways in which the attributes may pair an image with a response, the best first."""
        yield self

    def matching(self, image: Shape, filters: Shape, response: Shape) -> Self:
        """The first variant that has a window for each pixel of the response, or else the first."""
        if not len(image) == len(filters) == len(response) > 2:
            return self
        counts = permuted(response, to_channels_first(self.data_format, len(response)))[2:]
        for op in self.variants(filters):
            with suppress(InvalidError):
                if tuple(s.count for s in op.geometry(image, filters)) == counts:
                    return op
        return next(self.variants(filters))

    def geometry(self, image: Shape, filters: Shape) -> list[Slide]:
        return self.forward.geometry(self.unpadded(image), filters)

    def check_response(self, image: TensorType, filters: Shape, response: Shape, name: str) -> None:
        wanted = self.matching(image.shape, filters, response).response_shape(image, filters)
        why = f"weights {show(filters)} pair {show(image.shape)} with {show(wanted)}"
        require(may_match(response, wanted), f"{name} is {show(response)}, but {why}")

    def windows(self, image: Shape, filters: Shape, response: Shape) -> list[Slide]:
        first = to_channels_first(self.data_format, len(image))
        slides = self.matching(image, filters, response).geometry(image, filters)
        axes = zip(slides, permuted(image, first)[2:], permuted(response, first)[2:], strict=True)
        return [replace(slide, size=size, count=count) for slide, size, count in axes]

    def stated(self, name: str) -> Shape:
        """The output's shape, from the attribute of this name."""
        shape: Shape = getattr(self, name)
        require(all(may_fit(0, n) for n in shape), f"{name} {show(shape)} cannot be negative")
        return shape

    def grouped(self, array: Array) -> Array:
        """Data in the op's format, as (batch, group, channel, *space)."""
        first = array.transpose(to_channels_first(self.data_format, array.ndim))
        batch, channels, *space = first.shape
        return first.reshape(batch, self.groups, channels // self.groups, *space)


class BackwardDataLike(Adjoint, abstract=True):
    """From the response to the image: each pixel adds a weighted copy of the filters."""

    output_padding: Ints = ()

    def reference(self, response: Array, weights: Array, bias: Array | None = None) -> Array:
        types = (TensorType(FLOATS[0], array.shape) for array in (response, weights))
        shape, rank = self.output_shape(*types), response.ndim
        assert isinstance(shape, tuple)
        slides: Any = self.windows(shape, weights.shape, response.shape)
        pixels = self.grouped(response)
        filters = weights.transpose(self.forward.weights_order(rank))
        filters = filters.reshape(*pixels.shape[1:3], *filters.shape[1:])
        room = [max(s.reach, s.before + s.size) for s in slides]
        canvas: Any = np.zeros((len(pixels), self.groups, filters.shape[2], *room))
        for taps in np.ndindex(filters.shape[3:]):
            moves = zip(taps, slides, strict=True)
            hit = np.ix_(*(tap * s.dilation + s.stride * np.arange(s.count) for tap, s in moves))
            tap = filters[(..., *taps)]
            canvas[(..., *hit)] += np.einsum("ngo...,goi->ngi...", pixels, tap, optimize=True)
        image: Array = canvas[(..., *(slice(s.before, s.before + s.size) for s in slides))]
        image = image.reshape(len(pixels), self.groups * filters.shape[2], *image.shape[3:])
        image = image if bias is None else image + bias.reshape(-1, *[1] * len(slides))
        return image.transpose(from_channels_first(self.data_format, rank))


class BackwardWeightsLike(Adjoint, abstract=True):
    """From the image and the response to the filters."""

    ports = Ports("src: T, diff_dst: T, weights_shape?: s32 -> diff_weights: T", T=FLOATS)
    attribute_inputs: ClassVar[dict[int, str]] = {2: "weights_shape"}
    image_input: ClassVar[int]  # the other of the first two is the response
    weights_shape: Dims | None = None

    def output_shape(self, src: TensorType, diff_dst: TensorType) -> Shape:
        shape, at = self.stated("weights_shape"), self.image_input
        image, response = (src, diff_dst)[at], (diff_dst, src)[at]
        self.check_response(image, shape, response.shape, ("diff_dst", "src")[at])
        return shape

    def reference(self, src: Array, diff_dst: Array) -> Array:
        image, response = (src, diff_dst)[self.image_input], (diff_dst, src)[self.image_input]
        order, shape = self.forward.weights_order(src.ndim), self.stated("weights_shape")
        slides, pixels = self.windows(image.shape, shape, response.shape), self.grouped(response)
        filters = np.zeros(np.array(permuted(shape, order)))
        first, space = image.transpose(to_channels_first(self.data_format, src.ndim)), "xyzuvw"
        rule = f"ngo{space[: len(slides)]},ngi{space[: len(slides)]}->goi"
        for taps, seen in window_arrays(first, slides, 0):
            seen = seen.reshape(len(seen), self.groups, filters.shape[1], *seen.shape[2:])
            sums = np.einsum(rule, pixels, seen, optimize=True)
            filters[(..., *taps)] = sums.reshape(filters.shape[:2])
        return filters.transpose(np.argsort(order))


class Transposed(Adjoint, abstract=True):
    output_padding: Ints = ()
    weights_format: Literal["IOX", "XOI"] = "XOI"

    def explicit_pads(self, weights: Shape) -> list[tuple[Dim, Dim]]:
        """What is cut from each end of each axis. "Same" makes the image `strides` times as big."""
        rank = len(weights)
        taps = permuted(weights, self.forward.weights_order(rank))[2:]
        names = ["strides", "dilations"]
        if self.auto_pad == "none":
            names += ["pads_begin", "pads_end"]
        for name in names:
            entries, wanted = getattr(self, name), f"one entry for each of {rank - 2} spatial axes"
            require(len(entries) == rank - 2, f"{name} is {show(entries)}; it needs {wanted}")
        if self.auto_pad == "none":
            return list(zip(self.pads_begin, self.pads_end, strict=True))
        pads = []
        for count, stride, dilation in zip(taps, self.strides, self.dilations, strict=True):
            total = (
                0 if self.auto_pad == "valid" else maximum((count - 1) * dilation + 1 - stride, 0)
            )
            before = (total + 1) // 2 if self.auto_pad == "same_lower" else total // 2
            pads.append((before, total - before))
        return pads

    def with_explicit_pads(self, weights: Shape) -> Self:
        before, after = zip(*self.explicit_pads(weights), strict=True)
        return self.replace(auto_pad="none", pads_begin=before, pads_end=after)


class ConvTranspose(Transposed, BackwardDataLike):
    """The gradient of a convolution with respect to its input, as a layer that upsamples.

    "IOX" weights are (input channels, output channels / groups, *taps), and "XOI" weights are
    (*taps, output channels / groups, input channels). The strides may multiply to at most 4096.
    """

    ports = Ports("src: T, weights: T, bias?: T -> dst: T", T=FLOATS)

    def output_shape(
        self, src: TensorType, weights: TensorType, bias: TensorType | None = None
    ) -> Shape:
        shapes, rank = f"src is {show(src.shape)} and weights {show(weights.shape)}", src.rank
        require(rank == weights.rank > 2, f"{shapes}; they need one rank, of at least 3")
        batch, channels, *space = permuted(src.shape, to_channels_first(self.data_format, rank))
        inputs, outputs, *taps = permuted(weights.shape, self.forward.weights_order(rank))
        require(may_equal(channels, inputs), f"{shapes}: {channels} channels are not {inputs}")
        even = may_equal(inputs % self.groups, 0)
        require(even, f"{inputs} input channels do not split into {self.groups} groups")
        image, extra = [batch, outputs * self.groups], self.extra(rank)
        if bias is not None:
            fits = may_match(bias.shape, (image[1],))
            require(fits, f"bias is {show(bias.shape)}, not [{image[1]}]")
        for axis, (before, after) in enumerate(self.explicit_pads(weights.shape)):
            reach = (space[axis] - 1) * self.strides[axis] + (taps[axis] - 1) * self.dilations[axis]
            image.append(reach + 1 + extra[axis] - before - after)
            left = may_fit(1, image[-1]) and may_fit(1, space[axis])
            require(left, f"{shapes}: padding of {before} and {after} leaves no output")
        shape = permuted(tuple(image), from_channels_first(self.data_format, rank))
        self.windows(shape, weights.shape, src.shape)
        return shape

    def fitted(self, src: TensorType, weights: TensorType, dst: Sequence[int | None]) -> Self:
        """With the output padding that gives the sizes of `dst`, where less than a stride does."""
        if len(dst) != src.rank:
            return self
        shape, extra = self.output_shape(src, weights), list(self.extra(src.rank))
        for at, axis in enumerate(to_channels_first(self.data_format, src.rank)[2:]):
            size, wanted = shape[axis], dst[axis]
            if isinstance(size, int) and wanted is not None:
                if 0 <= extra[at] + wanted - size < self.strides[at]:
                    extra[at] += wanted - size
        return self if tuple(extra) == self.extra(src.rank) else self.replace(output_padding=extra)

    def windows(self, image: Shape, filters: Shape, response: Shape) -> list[Slide]:
        slides = super().windows(image, filters, response)
        pads = zip(slides, self.explicit_pads(filters), strict=True)
        return [replace(slide, before=before, after=after) for slide, (before, after) in pads]


class ConvolutionBackwardData(BackwardDataLike):
    """The gradient of a convolution with respect to its input, whose shape is `dst_shape`.

    The pads are that convolution's. `output_padding` counts only where `dst_shape` is too large
    for `diff_dst` without it.
    """

    ports = Ports("diff_dst: T, weights: T, dst_shape?: s32 -> diff_src: T", T=FLOATS)
    attribute_inputs: ClassVar[dict[int, str]] = {2: "dst_shape"}
    weights_format: Literal["OIX", "XIO"] = "XIO"
    dst_shape: Dims | None = None

    def output_shape(self, diff_dst: TensorType, weights: TensorType) -> Shape:
        image = TensorType(diff_dst.dtype, self.stated("dst_shape"))
        self.check_response(image, weights.shape, diff_dst.shape, "diff_dst")
        return image.shape

    def variants(self, filters: Shape) -> Iterator[Self]:
        if any(self.extra(len(filters))):
            yield self.replace(output_padding=())
        yield self


class ConvolutionBackwardWeights(BackwardWeightsLike):
    """The gradient of a convolution with respect to its weights, whose shape is `weights_shape`."""

    image_input = 0
    weights_format: Literal["OIX", "XIO"] = "XIO"


class ConvTransposeBackwardWeights(Transposed, BackwardWeightsLike):
    """The gradient of a transposed convolution with respect to its weights."""

    image_input = 1

    def variants(self, filters: Shape) -> Iterator[Self]:
        """Under "same", the image may be larger than `strides` times the response."""
        yield self
        if self.auto_pad.startswith("same") and all(isinstance(size, int) for size in filters):
            yield self.with_explicit_pads(filters)


class ConvTransposeBackwardData(Transposed):
    """The gradient of a transposed convolution with respect to its input: a convolution."""

    ports = Ports("diff_dst: T, weights: T -> diff_src: T", T=FLOATS)

    def output_shape(self, diff_dst: TensorType, weights: TensorType) -> Shape:
        return self.response_shape(diff_dst, weights.shape)

    def convolution(self, weights: Shape) -> Convolution:
        """Output padding may give it more windows than are wanted, but moves none."""
        return (self.with_explicit_pads(weights) if any(self.output_padding) else self).forward

    def expand(self, diff_dst: Value, weights: Value) -> Value:
        whole = self.convolution(weights.shape)(diff_dst, weights)
        shape, rank = self.output_shape(diff_dst.type, weights.type), whole.rank
        if shape == whole.shape:
            return whole
        return Slice(starts=(0,) * rank, shape=shape, steps=(1,) * rank)(whole)

    def reference(self, diff_dst: Array, weights: Array) -> Array:
        shape = self.response_shape(TensorType(FLOATS[0], diff_dst.shape), weights.shape)
        return self.convolution(weights.shape).reference(diff_dst, weights)[(*map(slice, shape),)]

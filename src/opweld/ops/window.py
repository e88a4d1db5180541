"""The geometry that convolution and pooling share: a window that slides over padded axes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from opweld.errors import require
from opweld.formula.field import At, Field
from opweld.ir.attributes import Ints
from opweld.ir.op import Op
from opweld.tensor.dims import Dim, Shape, ceil_div, maximum, minimum
from opweld.tensor.dtypes import Array
from opweld.tensor.shapes import may_fit, show

DataFormat: TypeAlias = Literal["NCX", "NXC"]


def to_channels_first(data_format: DataFormat, rank: int) -> Ints:
    """The axes of a tensor in that format, in the order (batch, channels, *space)."""
    return tuple(range(rank)) if data_format == "NCX" else (0, rank - 1, *range(1, rank - 1))


def from_channels_first(data_format: DataFormat, rank: int) -> Ints:
    return tuple(range(rank)) if data_format == "NCX" else (0, *range(2, rank), 1)


def channels_last(data_format: DataFormat, rank: int) -> Ints:
    """The axes of a tensor in that format, in the order (batch, *space, channels)."""
    return (0, *range(2, rank), 1) if data_format == "NCX" else tuple(range(rank))


def permuted(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


@dataclass(frozen=True)
class Slide:
    """How the window moves along one axis."""

    size: Dim  # of the input
    taps: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim
    count: Dim  # of positions: the size of the output

    @property
    def reach(self) -> Dim:
        """How much of the padded input the windows cover."""
        return (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1


class Windowed(Op, abstract=True):
    strides: Ints
    pads_begin: Ints
    pads_end: Ints
    auto_pad: Literal["none", "same_upper", "same_lower", "valid"] = "none"
    data_format: DataFormat = "NXC"

    def check_attributes(self) -> None:
        require(min(self.strides, default=1) > 0, f"strides {show(self.strides)} must be positive")
        for name, pads in (("pads_begin", self.pads_begin), ("pads_end", self.pads_end)):
            valid = self.auto_pad != "none" or min(pads, default=0) >= 0  # auto_pad ignores them
            require(valid, f"{name} is {show(pads)}; pads cannot be negative")

    def slides(self, src: Shape, kernel: Shape, dilations: Ints, ceil: bool = False) -> list[Slide]:
        """One for each spatial axis of `src`, which is in the op's own format."""
        require(len(src) > 2, f"src is {show(src)}; it needs a batch, channels and a spatial axis")
        space = permuted(src, to_channels_first(self.data_format, len(src)))[2:]
        lists = {"the kernel": kernel, "strides": self.strides, "dilations": dilations}
        if self.auto_pad == "none":
            lists |= {"pads_begin": self.pads_begin, "pads_end": self.pads_end}
        for name, entries in lists.items():
            wanted = f"one entry for each of the {len(space)} spatial axes of {show(src)}"
            require(len(entries) == len(space), f"{name} is {show(entries)}; it needs {wanted}")
        for name, entries in (("the kernel", kernel), ("dilations", dilations)):
            require(all(may_fit(1, n) for n in entries), f"{name} {show(entries)} must be positive")
        return [self._slide(a, space[a], kernel[a], dilations[a], ceil) for a in range(len(space))]

    def _slide(self, axis: int, size: Dim, taps: Dim, dilation: int, ceil: bool) -> Slide:
        stride, width = self.strides[axis], (taps - 1) * dilation + 1
        before: Dim = 0
        after: Dim = 0
        if self.auto_pad == "none":
            before, after = self.pads_begin[axis], self.pads_end[axis]
        elif self.auto_pad != "valid":
            total = maximum((ceil_div(size, stride) - 1) * stride + width - size, 0)
            before = (total + (self.auto_pad == "same_lower")) // 2
            after = total - before
        room = size + before + after - width
        overhang = stride - 1 if ceil else 0
        require(
            may_fit(-overhang, room), f"a window of {width} does not fit {size} and its padding"
        )
        count = room // stride + 1
        if self.auto_pad.startswith("same"):  # the same number, in a form that stays short
            count = ceil_div(size, stride)
        elif ceil:  # a last window may overhang, as long as it starts before the input ends
            starts_inside = ceil_div(size + before, stride)
            count = maximum(count, minimum(ceil_div(room, stride) + 1, starts_inside))
        return Slide(size, taps, stride, dilation, before, after, count)

    def arranged(self, batch: Dim, channels: Dim, slides: Sequence[Slide]) -> Shape:
        """The output's shape, in the op's format."""
        shape = (batch, channels, *(slide.count for slide in slides))
        return permuted(shape, from_channels_first(self.data_format, len(shape)))


def window_field(src: Field, slides: Sequence[Slide], fill: object) -> Field:
    """(batch, channels, *space) as (batch, channels, *positions, *taps)."""

    def source(at: At) -> At:
        moves = zip(slides, at[2:], at[2 + len(slides) :], strict=False)
        return (*at[:2], *(i * s.stride + tap * s.dilation - s.before for s, i, tap in moves))

    shape = (*src.shape[:2], *(s.count for s in slides), *(s.taps for s in slides))
    return Field(shape, lambda at: src.get(source(at), fill))


def window_arrays(src: Array, slides: Sequence[Slide], fill: float) -> Iterator[tuple[At, Array]]:
    """For each tap, what it sees of a (batch, channels, *space) array at every position."""
    pads = np.array([(0, 0)] * 2 + [(s.before, s.after + s.stride) for s in slides])
    padded: Any = np.pad(src, pads, constant_values=fill)
    for taps in itertools.product(*map(range, np.array([s.taps for s in slides]))):
        moves = zip(taps, slides, strict=True)
        cuts = (slice(tap * s.dilation, None, s.stride) for tap, s in moves)
        yield taps, padded[(..., *cuts)][(..., *(slice(s.count) for s in slides))]

"""A reorder as boxes: plain loop nests, with a source, result and scale stride for each dimension.

Matching two layouts cuts every axis wherever either of them starts a block. An axis that does not
fill its last block falls into a few rectangular pieces, and so does its padding. A box is one
piece of each axis, so it has no conditions in it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opweld.kernels.common import Declined
from opweld.tensor.dims import Dim, product, unflatten
from opweld.tensor.estimates import estimate
from opweld.tensor.layout import Factor, Layout

# Padding in an innermost block up to this long is written along with the elements beside it.
MOST_PADDED_LANES = 16


class Dimension(NamedTuple):
    extent: Dim
    src: Dim
    dst: Dim
    scale: int = 0
    padding: int = 0  # how many of the last steps have no source, and get zeros

    def __repr__(self) -> str:
        extent = f"{self.extent - self.padding}+{self.padding}" if self.padding else self.extent
        return f"[{extent}:{self.src}:{self.dst}:{self.scale}]"


class Box(NamedTuple):
    """Dimensions, and where their first element is."""

    dims: tuple[Dimension, ...] = ()
    src: Dim = 0
    dst: Dim = 0
    scale: Dim = 0

    @property
    def volume(self) -> Dim:
        return product(dim.extent for dim in self.dims)

    def advanced(self, dim: Dimension, steps: Dim) -> Box:
        src, dst = self.src + steps * dim.src, self.dst + steps * dim.dst
        return Box(self.dims, src, dst, self.scale + steps * dim.scale)

    def resized(self, number: int, extent: Dim) -> Box:
        dim = self.dims[number]._replace(extent=extent)
        return self._replace(dims=(*self.dims[:number], dim, *self.dims[number + 1 :]))


def element_boxes(src: Layout, dst: Layout, scale_strides: Sequence[int] = ()) -> Iterator[Box]:
    """Boxes that hold every element once."""
    scale_strides = scale_strides or [0] * dst.rank
    axes = []
    for axis, size in enumerate(dst.shape):
        if size == 1 and not dst.factors[axis]:
            continue
        lanes = _padded_lanes(src, dst, axis)
        dims = match(src.factors[axis], dst.factors[axis], scale_strides[axis], lanes)
        axes.append(list(_pieces(dims, size, pad=lanes > 1)))
    for pieces in itertools.product(*axes):
        yield _joined([Box((), src.offset, dst.offset), *pieces])


def padding_boxes(src: Layout, dst: Layout) -> Iterator[Box]:
    """Boxes that hold the rest of the padding of `dst`. They may overlap each other."""
    if dst.padded_shape == dst.shape:
        return
    whole = [tuple(Dimension(f.extent, 0, f.stride) for f in factors) for factors in dst.factors]
    for axis, (size, padded) in enumerate(zip(dst.shape, dst.padded_shape, strict=True)):
        if padded == size:
            continue
        lanes = _padded_lanes(src, dst, axis)
        others = [Box(dims) for other, dims in enumerate(whole) if other != axis]
        # Walk the axis backwards from its end, and then turn each piece round again.
        last = sum((dim.extent - 1) * dim.dst for dim in whole[axis])
        backwards = [dim._replace(dst=-dim.dst) for dim in whole[axis]]
        for piece in _pieces(backwards, (padded - size) // lanes * lanes):
            first = dst.offset + last + piece.dst + sum((n.extent - 1) * n.dst for n in piece.dims)
            forwards = tuple(dim._replace(dst=-dim.dst) for dim in piece.dims)
            yield _joined([Box(forwards, dst=first), *others])


def match(
    src: Sequence[Factor], dst: Sequence[Factor], scale: int = 0, cut: int = 1
) -> list[Dimension]:
    """The dimensions of one axis, outermost first. The outermost one's extent is left at 0."""
    ours, theirs = _levels(src), _levels(dst)
    periods = sorted({*ours, *theirs, cut})
    if any(outer % inner for inner, outer in itertools.pairwise(periods)):
        raise Declined("the blocks of the two layouts do not divide each other")

    def stride(levels: dict[int, Dim], period: int) -> Dim:
        within = max(level for level in levels if level <= period)
        return levels[within] * (period // within)

    return [
        Dimension(outer // period, stride(ours, period), stride(theirs, period), scale * period)
        for period, outer in reversed(list(itertools.pairwise([*periods, 0])))
    ]


def simplified(box: Box) -> Box:
    """The same moves in the fewest dimensions, sorted from the least stride in the result.

    A stride of 1 surely comes first. The order of unknown strides is a guess, and may be any.
    """
    dims: list[Dimension] = []
    for dim in sorted(box.dims, key=lambda dim: (dim.dst != 1, estimate(dim.dst))):
        if dims and _continues(dims[-1], dim):
            dims[-1] = dims[-1]._replace(extent=dims[-1].extent * dim.extent)
        elif dim.extent != 1:
            dims.append(dim)
    return box._replace(dims=tuple(dims))


def _continues(inner: Dimension, outer: Dimension) -> bool:
    ends = (inner.extent * inner.src, inner.extent * inner.dst, inner.extent * inner.scale)
    return (outer.src, outer.dst, outer.scale) == ends and not inner.padding


def _levels(factors: Sequence[Factor]) -> dict[int, Dim]:
    """The stride of each factor, by the number of elements of the axis that one step covers."""
    levels: dict[int, Dim] = {1: 0}
    period: Dim = 1
    for extent, stride in reversed(factors):
        if not isinstance(period, int):
            raise Declined("the size of a block is not known until run time")
        levels[period], period = stride, period * extent
    return levels


def _padded_lanes(src: Layout, dst: Layout, axis: int) -> int:
    """The length of the axis's block if it is innermost, short and partly padding; otherwise 1."""
    size, (lanes, stride) = dst.shape[axis], (dst.factors[axis] or [Factor(1, 0)])[-1]
    if isinstance(size, int) and isinstance(lanes, int) and 1 < lanes <= MOST_PADDED_LANES:
        uncut = all(period == 1 or period % lanes == 0 for period in _levels(src.factors[axis]))
        if stride == 1 and size % lanes and uncut:
            return lanes
    return 1


def _pieces(dims: Sequence[Dimension], count: Dim, pad: bool = False) -> Iterator[Box]:
    """The first `count` steps of nested dimensions: a box for each digit of that number."""
    start = Box()
    digits = unflatten(count, [dim.extent for dim in dims])
    for at, (dim, digit) in enumerate(zip(dims, digits, strict=True)):
        if pad and at == len(dims) - 1:
            yield start._replace(dims=(dim._replace(padding=dim.extent - digit),))
        elif digit != 0:
            yield start._replace(dims=(dim._replace(extent=digit), *dims[at + 1 :]))
        start = start.advanced(dim, digit)


def _joined(boxes: Sequence[Box]) -> Box:
    dims, src, dst, scale = zip(*boxes, strict=True)
    return simplified(Box(tuple(itertools.chain(*dims)), sum(src), sum(dst), sum(scale)))

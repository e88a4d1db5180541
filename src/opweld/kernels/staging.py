"""Describe a product's sum, and copy its left operand where the kernel cannot read it as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opweld.formula.expr import Expr, constant
from opweld.formula.field import At, Field, stored
from opweld.kernels.nest import plan_fields
from opweld.kernels.region import Steps
from opweld.tensor.dims import Dim, Index, ceil_div, estimate, indices_of, stride_of, substitute
from opweld.tensor.dtypes import DType, s8, s32, u8
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place

# What to add to a code so that it fits the type of the other sign. Its zero point moves with it.
_SHIFTS = {(s8, u8): 128, (u8, s8): -128}


@dataclass(frozen=True)
class Sum:
    """result[*outer, column] = the sum over `summed` of a[a_at] * b[b_at]"""

    outer: tuple[Index, ...]
    summed: tuple[Index, ...]
    column: Index
    a_at: At
    b_at: At
    a_order: Sequence[int]  # the axes of `a` in a copy of it, outermost first
    in_order: bool = False  # `a` is worth a copy unless it is consecutive along the last of those
    # Where `a_at` leaves `a`, which is zero there: for each such axis, the range that it covers.
    borders: Mapping[int, tuple[Dim, Dim]] = field(default_factory=dict)
    is_convolution: bool = False  # `outer` is (group, image, *pixels), `summed` (*taps, channel)
    depthwise: bool = False  # `outer[0]` counts groups of one channel
    copies: dict[Layout, Place] = field(default_factory=dict)  # of `a`; sums may share these

    @property
    def runs_along_a(self) -> bool:
        """Whether the innermost sum reads consecutive elements of a copy of `a`."""
        return stride_of(self.a_at[self.a_order[-1]], self.summed[-1]) == 1

    def b_order(self, last: Index) -> list[int]:
        """The axes of `b`, ending with the one that this index runs along."""
        return sorted(range(len(self.b_at)), key=lambda axis: last in indices_of(self.b_at[axis]))

    def renamed(self, indices: Mapping[Index, Dim]) -> Sum:
        a_at, b_at = (tuple(substitute(i, indices) for i in at) for at in (self.a_at, self.b_at))
        return replace(self, a_at=a_at, b_at=b_at)

    def views(self, a: Place, b: Place) -> tuple[Place, Place]:
        """The operands with one axis for each index."""
        axes = (*self.outer, *self.summed)
        return _over(a, self.a_at, axes), _over(b, self.b_at, (*axes, self.column))


def _over(place: Place, at: At, axes: Sequence[Index]) -> Place:
    position = place.layout.locate(at)
    strides = [stride_of(position, index) or 0 for index in axes]
    start = substitute(position, dict.fromkeys(axes, 0)) - place.layout.offset
    return place.viewed(place.layout.restrided([index.extent for index in axes], strides, start))


def staged(
    loops: Sum, a: Place, dtype: DType, depth: int, steps: Steps, fill: Expr | None = None
) -> Place:
    """`a` in this type, with its borders filled in and room to read `depth` elements at a time.

    The copy is viewed so that `a_at` still finds each element.
    """
    ranges = [loops.borders.get(axis, (0, size)) for axis, size in enumerate(a.shape)]
    inner, run = loops.a_order[-1], loops.summed[-1].extent
    if run % depth != 0:  # what is read past the end of a sum meets zeros in `b`
        ranges[inner] = 0, a.shape[inner] + ceil_div(run, depth) * depth - run
    layout = Layout.dense([stop - start for start, stop in ranges], dtype, loops.a_order)
    if not loops.borders and layout.shape == a.shape and (a.dtype, dtype) not in _SHIFTS:
        if a.dtype is not dtype or (depth > 1 and a.layout.strides[inner] != 1):
            return steps.arranged(a, layout)
        return steps.contiguous_along(a, loops.a_order) if loops.in_order else a
    if layout not in loops.copies:
        if estimate(a.shape[inner]) >= steps.target.lanes:  # fewer channels are gathered as fast
            a = steps.contiguous_along(a, loops.a_order)
        source, blank = _moved(a, dtype), fill if fill is not None and loops.borders else 0

        def element(at: At) -> Expr:
            return source.get(
                tuple(i + start for i, (start, _) in zip(at, ranges, strict=True)), blank
            )

        copy = loops.copies[layout] = Place.temporary(layout)
        steps.kernels.append(plan_fields([(copy, Field(layout.shape, element))], steps.target))
    return loops.copies[layout].viewed(layout.sliced([-start for start, _ in ranges], layout.shape))


def recoded(codes: Place, dtype: DType, steps: Steps) -> Place:
    if codes.dtype is dtype:
        return codes
    copy = Place.temporary(Layout.dense(codes.shape, dtype, codes.layout.order))
    steps.kernels.append(plan_fields([(copy, _moved(codes, dtype))], steps.target))
    return copy


def shifted(zero: Expr, old: DType, new: DType) -> Expr:
    """The zero point of codes that are moved to another type."""
    return zero + constant(_SHIFTS[old, new], s32) if (old, new) in _SHIFTS else zero


def _moved(place: Place, dtype: DType) -> Field:
    shift = _SHIFTS.get((place.dtype, dtype))
    return stored(place) + shift if shift else stored(place)

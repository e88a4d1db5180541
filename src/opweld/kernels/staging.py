"""Describe a product's sum, and copy its left operand where the kernel cannot read it as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opweld.formula import expr
from opweld.formula.expr import Expr, Reduce, constant
from opweld.formula.field import At, Field, stored
from opweld.kernels.nest import plan_fields
from opweld.kernels.region import Steps
from opweld.tensor.dims import Dim, Index, indices_of, stride_of, substitute
from opweld.tensor.dtypes import DType, s8, s32, u8
from opweld.tensor.estimates import estimate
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

    def joins_taps(self, depth: int) -> bool:
        """Whether the channels leave part of a dot of this depth empty, as an image's three do,
        and a row of taps is better summed as one run."""
        if not self.is_convolution or self.outer[0].extent != 1:
            return False
        tap, channel = self.summed[-2:]
        moves = [stride_of(at, tap) for at in (*self.a_at, *self.b_at) if tap in indices_of(at)]
        adjacent = tap.extent != 1 and moves == [1, 1]  # not dilated, nor backwards in `b`
        return adjacent and isinstance(channel.extent, int) and channel.extent % depth != 0

    def b_order(self, *last: Index) -> list[int]:
        """The axes of `b`, ending with those that these indices run along."""
        used = list(map(indices_of, self.b_at))
        return sorted(range(len(used)), key=lambda axis: [i in used[axis] for i in last[::-1]])

    def sum_of(self, term: Expr) -> Expr:
        over = tuple(index for index in self.summed if index.extent != 1)
        (term,) = expr.substitute([term], dict.fromkeys(set(self.summed) - set(over), 0))
        return Reduce(term.dtype, (term,), "add", over) if over else term

    def renamed(self, indices: Mapping[Index, Dim]) -> Sum:
        a_at, b_at = (tuple(substitute(i, indices) for i in at) for at in (self.a_at, self.b_at))
        return replace(self, a_at=a_at, b_at=b_at)

    def views(self, a: Place, b: Place) -> tuple[Place, Place]:
        """The operands with one axis for each index."""
        axes = (*self.outer, *self.summed)
        return _over(a, self.a_at, axes), _over(b, self.b_at, (*axes, self.column))

    def matrices(self, b: Place) -> Place:
        """`b` with the axes (*summed, column), after those of `outer` that it varies with."""
        used = frozenset().union(*map(indices_of, self.b_at))
        return _over(
            b, self.b_at, [*(i for i in self.outer if i in used), *self.summed, self.column]
        )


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
    layout = Layout.dense([stop - start for start, stop in ranges], dtype, loops.a_order)
    inner, overhang = loops.a_order[-1], loops.summed[-1].extent % depth != 0
    if not (loops.borders or overhang or (a.dtype, dtype) in _SHIFTS):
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
        copy.buffer.nbytes += 4 * (depth > 1)  # what is read past a sum's end meets zeros in `b`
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

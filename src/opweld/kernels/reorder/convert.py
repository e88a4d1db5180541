"""What happens to the elements on their way: a cast, or scaling, rounding and saturation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from opweld.jit.convert import narrow, nearest_integer, widen
from opweld.jit.values import Val, larger, select, smaller
from opweld.tensor.dtypes import DType, f8_e4m3, f32, s32
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """dst = (src - src_zero_point) * scales + dst * carries + dst_zero_point, in f32.

    Terms that are None or 0 are left out. `scales` and `carries` are tables of one shape. With
    `saturates` the result is rounded to nearest and clamped; without, it is cast as graphs cast.
    """

    src: DType
    dst: DType
    saturates: bool = False
    scales: Buffer | None = None
    carries: Buffer | None = None
    src_zero_point: int = 0
    dst_zero_point: int = 0

    @property
    def is_affine(self) -> bool:
        return any((self.scales, self.carries, self.src_zero_point, self.dst_zero_point))

    def apply(self, bits: Val, table: Callable[[Buffer], Val], old: Callable[[], Val]) -> Val:
        """From the bits of the source to those of the result."""
        if self.src is self.dst and not self.is_affine:
            return bits
        value = widen(bits, self.src)
        if self.is_affine:
            value = value.to(f32)
            if self.src_zero_point:
                value -= float(self.src_zero_point)
            if self.scales:
                value *= table(self.scales)
            if self.carries:
                value += old().to(f32) * table(self.carries)
            if self.dst_zero_point:
                value += float(self.dst_zero_point)
        return narrow(_saturated(value, self.dst) if self.saturates else value, self.dst)


def _saturated(value: Val, dtype: DType) -> Val:
    """Clamped to the range of a type that has no infinity, and rounded if that is an integer."""
    low, high = dtype.limits
    if dtype is f8_e4m3:
        value = smaller(high, larger(low, value.to(f32)))  # in this order, NaN passes
    if dtype.is_float:
        return value
    if value.dtype.is_float:
        if low != 0:  # otherwise `larger` does it
            value = select(value.equals(value), value, 0)
        if dtype is s32:
            return select(value >= -float(low), high, nearest_integer(larger(value, low)))
        value = nearest_integer(smaller(larger(value, low), high))
    # After floats this changes nothing, but x86 narrows fastest with its saturating packs.
    return value if dtype is s32 else smaller(larger(value, low), high)

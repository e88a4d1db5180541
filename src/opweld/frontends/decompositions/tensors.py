"""Making, cutting and rearranging tensors."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from opweld import ops
from opweld.errors import InvalidError, require
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, maximum
from opweld.tensor.dtypes import DType, s64
from opweld.tensor.shapes import may_equal, show


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), f"axes is {show(axes)}, which names an axis twice")
    return found


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.Cast()(x, dtype=dtype)


def widened(x: Value) -> Value:
    """For formulas of several ops, whose steps would overflow or round in a narrow type."""
    return cast(x, x.dtype.wide)


def number(value: Dim | float, dtype: DType = s64) -> Value:
    """A scalar, which may be a symbolic size."""
    if isinstance(value, int | float):
        try:
            return Value.rounded(value, dtype)
        except (OverflowError, ValueError, TypeError):
            raise InvalidError(f"{value} does not fit {dtype}") from None
    return cast(ops.Sizes(values=[value])().reshape(), dtype)


def full(shape: Sequence[Dim], value: Dim | float, dtype: DType) -> Value:
    return ops.Expand(shape=shape)(number(value, dtype))


def iota(count: Dim, trailing: int = 0, dtype: DType = s64) -> Value:
    """0, 1, 2, ..., followed by `trailing` axes of length 1 so that it broadcasts."""
    vector = ops.Iota(count=count)(dtype=dtype)
    return vector.reshape(count, *[1] * trailing) if trailing else vector


def unsqueeze(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank + 1)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """`count` elements along one axis."""
    if (start, count, step) == (0, x.shape[axis_of(axis, x.rank)], 1):
        return x
    ranges: list[tuple[Dim, Dim, int]] = [(0, size, 1) for size in x.shape]
    ranges[axis] = start, count, step
    starts, shape, steps = zip(*ranges, strict=True)
    return ops.Slice(starts=starts, shape=shape, steps=steps)(x)


def pick(x: Value, axis: int, position: Dim) -> Value:
    """One slice, without that axis."""
    axis = axis_of(axis, x.rank)
    return narrow(x, axis, position, 1).reshape(*x.shape[:axis], *x.shape[axis + 1 :])


def flip(x: Value, axis: int) -> Value:
    size = x.shape[axis_of(axis, x.rank)]
    return narrow(x, axis, size - 1, size, -1)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    whole = x.shape[axis_of(axis, x.rank)]
    require(may_equal(sum(sizes), whole), f"parts of {show(sizes)} do not add up to {whole}")
    starts = accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    require(len(repeats) == x.rank, f"repeats {show(repeats)} do not match {show(x.shape)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = x.reshape(*(n for size in x.shape for n in (1, size)))
    copies = ops.Expand(shape=[n for pair in pairs for n in pair])(spaced)
    return copies.reshape(*(times * size for times, size in pairs))


def pad(
    x: Value,
    before: Sequence[Dim],
    after: Sequence[Dim],
    mode: str = "constant",
    value: Value | None = None,
) -> Value:
    """As the op Pad, but a negative amount removes elements."""
    added = [[maximum(n, 0) for n in side] for side in (before, after)]

    def cropped(x: Value) -> Value:
        for axis, amounts in enumerate(zip(before, after, strict=True)):
            first, last = (maximum(n, 0) - n for n in amounts)
            x = narrow(x, axis, first, x.shape[axis] - first - last)
        return x

    if not any(added[0] + added[1]):
        return cropped(x)
    op = ops.Pad(before=added[0], after=added[1], mode=mode)
    return cropped(op(x, value or number(0, x.dtype))) if mode == "constant" else op(cropped(x))


def triangle(x: Value, upper: bool, diagonal: Any = 0) -> Value:
    """Zero what lies below (if `upper`) or above a diagonal, which is a number or a scalar."""
    require(x.rank >= 2, f"{show(x.shape)} holds no matrix")
    own = iota(x.shape[-1]) - iota(x.shape[-2], 1)  # adding to `diagonal` could overflow
    kept = ops.LessEqual()(*((diagonal, own) if upper else (own, diagonal)))
    return ops.Select()(kept, x, number(0, x.dtype))


def cumulative(
    x: Value, axis: int, fold: str = "add", exclusive: bool = False, reverse: bool = False
) -> Value:
    axis = axis_of(axis, x.rank)
    if reverse:
        return flip(cumulative(flip(x, axis), axis, fold, exclusive), axis)
    if exclusive:
        before = [1 if a == axis else 0 for a in range(x.rank)]
        padded = pad(x, before, [0] * x.rank, value=number(1 if fold == "multiply" else 0, x.dtype))
        x = narrow(padded, axis, 0, x.shape[axis])
    return ops.Cumulative(axis=axis, fold=fold)(x)

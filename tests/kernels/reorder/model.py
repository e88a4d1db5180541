"""What a reorder means, in plain NumPy, and random problems to try it on."""

import numpy as np

from opweld import Layout
from opweld.tensor.dtypes import f8_e4m3
from opweld.tensor.tags import spell_tag

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 19, 32, 33, 64, 67, 130)
MOST_ELEMENTS = 40_000


def positions(layout, shape):
    """Where each of the first `shape` coordinates lies in the buffer."""
    total = np.full(shape, layout.offset)
    for at, factors in zip(np.indices(shape, sparse=True), layout.factors, strict=True):
        for extent, stride in reversed(factors):
            total, at = total + at % max(extent, 1) * stride, at // max(extent, 1)
    return total


def placed(values, layout, before):
    """`before` with the values and their padding written. 4-bit values are one to a byte."""
    after = before.copy()
    after[positions(layout, layout.padded_shape)] = 0
    after[positions(layout, layout.shape)] = values
    return after


def rounded(values, dtype):
    values = values.astype(np.float64)
    if dtype.is_integer:
        return (
            np.clip(np.rint(np.nan_to_num(values)), *dtype.limits)
            .astype(np.int64)
            .astype(dtype.numpy)
        )
    with np.errstate(over="ignore"):
        values = np.clip(values, *dtype.limits) if dtype is f8_e4m3 else values
        return values.astype(np.float32).astype(dtype.numpy)


def draw_values(rng, layout):
    """A whole buffer, its gaps and padding too, of values that tie and saturate."""
    return rounded(rng.integers(-1200, 1200, layout.span) / rng.choice([4, 64]), layout.dtype)


def draw_shape(rng):
    shape = rng.choice(SIZES, rng.integers(1, 5))
    while shape.prod() > MOST_ELEMENTS:
        shape[shape.argmax()] //= 3
    return tuple(shape)


def draw_layout(rng, shape, dtype, source=False):
    """Plain, blocked, or strided with gaps and reversed axes. Sources may be broadcast too."""
    order = rng.permutation(len(shape)) if rng.random() < 0.7 else range(len(shape))
    if rng.random() < 0.75:
        sizes = rng.choice([2, 3, 4, 4, 8, 8, 16], rng.choice([0, 0, 1, 1, 2, 3]))
        return Layout(shape, dtype, spell_tag(order, [(n, rng.choice(order[-2:])) for n in sizes]))
    strides, reach = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis] = reach * rng.choice([1, 1, 1, -1, 0 if source else 1])
        reach = reach * shape[axis] + rng.choice([0, 0, 3])
    behind = sum((1 - n) * s for n, s in zip(shape, strides, strict=True) if s < 0)
    return Layout(shape, dtype, strides=strides, offset=behind + rng.choice([0, 5]))


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes(), np.flatnonzero(got != expected)[:8]

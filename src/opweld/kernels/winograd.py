"""3x3 convolution with fewer multiplications, by Winograd's minimal filtering.

The output is cut into tiles of m x m pixels. With n = m + 2, each is A (G w Gt * B x Bt) At, where
`*` multiplies n x n numbers pairwise. Over all channels that is n^2 matrix products, with 2.25
times fewer multiplications than the direct sum for m = 2, and 4 times fewer for m = 4. The price
is weights that are (n / 3)^2 as large, and rounding errors a few times as large.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from opweld.formula.expr import TRUE, Expr, Load, as_expr, substitute
from opweld.formula.field import Field, guarded, stored
from opweld.jit.target import Target
from opweld.kernels.axes import Space, as_load
from opweld.kernels.brgemm import Dot
from opweld.kernels.contract import contract, product_of
from opweld.kernels.dots import SATURATING, Packed, pairs
from opweld.kernels.region import Steps
from opweld.kernels.scope import Store
from opweld.kernels.staging import Sum
from opweld.kernels.transform import LINE_FLOATS, Matrix, Transform, result_of
from opweld.tensor.dims import Dim, Index, at_most, ceil_div, maximum, minimum, stride_of
from opweld.tensor.dtypes import DType, f32, s16
from opweld.tensor.estimates import estimate
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place

# Where the polynomials are evaluated, besides at 0 and infinity. Pairs near 1 that are each
# other's reciprocals round the least.
POINTS = {2: (Fraction(1),), 4: (Fraction(2, 3), Fraction(3, 2))}

# Costs, in multiply-adds of one vector lane.
WEIGHT_COST = 13  # to fetch one weight from memory
TRANSFORM_COST = 40  # to make, store and reload one transformed number
FEWEST_CHANNELS = 32  # below this the transforms outweigh the products
SATURATING_GAIN = 1.25  # the speed of that dot, over the pairs that transformed integers need
WORTHWHILE = 0.85  # of the direct sum's cost, since floats come out a little less exact


def tile_size(loops: Sum, fixed_weights: bool, rival: Packed | None, target: Target) -> int | None:
    """The m that is fastest for this sum, if it is a 3x3 convolution and any beats it.

    `rival` is the dot that a direct sum of integers would use, and None for floats.
    """
    (group, image, *pixels), (*taps, channel) = loops.outer, loops.summed
    if [tap.extent for tap in taps] != [3, 3] or group.extent != 1:
        return None
    moves = zip(loops.a_order[1:3], pixels, taps, strict=True)
    if any(stride_of(loops.a_at[axis], i) != 1 for axis, *indices in moves for i in indices):
        return None
    inputs, outputs = (
        n if isinstance(n, int) else 0 for n in (channel.extent, loops.column.extent)
    )
    if min(inputs, outputs) < FEWEST_CHANNELS:
        return None
    batch = image.extent if isinstance(image.extent, int) else 1
    weight_cost = WEIGHT_COST * target.lanes / 8 + (0 if fixed_weights else 2 * TRANSFORM_COST)

    def cost(m: int) -> float:
        tiles = batch * prod(-(-estimate(index.extent) // m) for index in pixels)
        products = inputs * outputs * (max(tiles, weight_cost) + weight_cost / 4)
        transforms = TRANSFORM_COST * (inputs + outputs) / 2 * tiles * (m > 1)
        return (m + 2) ** 2 * (products + transforms)

    if rival is None:
        best, direct = min(POINTS, key=cost), WORTHWHILE * cost(1)
    elif is_exact(loops) and (rival is SATURATING or rival.depth == 2):  # VNNI is faster still
        best, direct = 2, cost(1) / (SATURATING_GAIN if rival is SATURATING else 1)
    else:
        return None
    return best if cost(best) < direct else None


def is_exact(loops: Sum) -> bool:
    """With m = 2 and G doubled, differences of 8-bit codes transform within 16 bits, and every
    result is exactly four times the sum, as long as that fits 32 bits."""
    channels = loops.summed[-1].extent
    return isinstance(channels, int) and channels % 2 == 0 and 4 * 9 * channels * 255**2 < 2**31


def total_of(dtype: DType) -> Expr:
    """The sum, as the stores of `convolve` see it."""
    return result_of(dtype) if dtype.is_float else result_of(dtype) >> 2


def convolve(
    m: int, loops: Sum, pixels: Field, weights: Field, stores: Sequence[Store], steps: Steps
) -> None:
    """Both fields are consecutive along their channels; the weights along their outputs."""
    (group, image, y, x), (tap_y, tap_x, channel), column = loops.outer, loops.summed, loops.column
    tiles = image, Index(ceil_div(y.extent, m)), Index(ceil_div(x.extent, m))
    i, j, point = Index(m + 2), Index(m + 2), Index((m + 2) ** 2)
    pixel = {group: 0, y: tiles[1] * m + i, x: tiles[2] * m + j, tap_y: 0, tap_x: 0}
    wide, result = pixels.dtype, result_of(pixels.dtype)
    narrow, dot = (f32, Dot()) if wide.is_float else (s16, pairs(s16))
    filters, inputs = (
        _spread(narrow, point, channel, column),
        _spread(narrow, point, *tiles, channel),
    )
    sums = _spread(wide, point, *tiles, column)
    to_input, to_filter, to_output = matrices(m)
    if not wide.is_float:
        to_filter = tuple(tuple(2 * x for x in row) for row in to_filter)

    def cell(place: Place, *at: Dim) -> Load:
        return as_load(stored(place)[(i * (m + 2) + j, *at)])

    def transform(
        tiles: tuple[Index, ...],
        along: Index,
        matrix: Matrix,
        source: Expr,
        stores: Sequence[Store],
        readable: Expr = TRUE,
        writable: Expr = TRUE,
    ) -> None:
        reads, writes = (source, readable), (tuple(stores), writable)
        steps.kernels.append(
            Transform(tiles, along, matrix, (i, j), *reads, *writes, steps.target.lanes)
        )

    (weight,) = substitute([weights[loops.b_at]], {group: 0, tap_y: i, tap_x: j})
    transform(
        (channel,), column, to_filter, weight, [Store(cell(filters, channel, column), result)]
    )

    at = loops.renamed(pixel).a_at
    nearest = tuple(minimum(maximum(k, 0), n - 1) for k, n in zip(at, pixels.shape, strict=True))
    source = pixels[nearest]
    for size in (pixels.shape[axis] for axis in loops.a_order[1:3]):
        if not at_most(1, size):  # an image may be all padding, with no nearest pixel to read
            source = guarded(source, as_expr(size) > 0)
    into = [Store(cell(inputs, *tiles, channel), result)]
    transform(tiles, channel, to_input, source, into, readable=pixels.contains(at))

    outer = (point, *tiles)
    products = Sum(outer, (channel,), column, (*outer, channel), (point, channel, column), ())
    product = replace(product_of(products, inputs, filters), dot=dot)
    contract(product, [Store(as_load(stored(sums)[(*outer, column)]), product.total)], steps)

    inside, space = TRUE, Space(stores)
    for index in (y, x):
        inside &= TRUE if index.extent % m == 0 else as_expr(pixel[index]) < index.extent
    space.roots = substitute(space.roots, pixel)
    transform(tiles, column, to_output, cell(sums, *tiles, column), space.stores, writable=inside)


def _spread(dtype: DType, *indices: Index) -> Place:
    """A gap after each point keeps those of one tile in different cache sets."""
    plain = Layout([index.extent for index in indices], dtype)
    return Place.temporary(
        plain.restrided(plain.shape, (plain.strides[0] + LINE_FLOATS, *plain.strides[1:]))
    )


def matrices(m: int) -> tuple[Matrix, Matrix, Matrix]:
    """B, G and A, by Toom and Cook's method: evaluate both polynomials, multiply, interpolate."""
    points = [Fraction(0), *(sign * point for point in POINTS[m] for sign in (1, -1))]
    others = [[q for q in points if q != p] for p in points]
    to_input = [[*np.poly(np.array(roots, float))[::-1], 0] for roots in others]
    to_input.append(list(np.poly(np.array(points, float))[::-1]))
    to_filter = [
        [p**k / prod(p - q for q in rest) for k in range(3)]
        for p, rest in zip(points, others, strict=True)
    ]
    to_output = [[*(p**k for p in points), int(k == m - 1)] for k in range(m)]
    return _rounded(to_input), _rounded([*to_filter, [0, 0, 1]]), _rounded(to_output)


def _rounded(rows: Sequence[Sequence[Any]]) -> Matrix:
    """So that what is 0 or 1 but for rounding costs no multiplication."""
    return tuple(tuple(round(float(x), 12) for x in row) for row in rows)

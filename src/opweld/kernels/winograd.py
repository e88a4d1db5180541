"""3x3 convolution with fewer multiplications, by Winograd's minimal filtering.

The output is cut into tiles of m x m pixels. With n = m + 2, each is A (G w Gt * B x Bt) At, where
`*` multiplies n x n numbers pairwise. Over all channels that is n^2 matrix products, with 2.25
times fewer multiplications than the direct sum for m = 2, and 4 times fewer for m = 4. The price
is weights that are (n / 3)^2 as large, and rounding errors a few times as large.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import product as pairs
from math import prod

import numpy as np

from opweld.formula.expr import TRUE, Expr, as_expr, substitute
from opweld.formula.field import stored
from opweld.jit.target import Target
from opweld.kernels.axes import as_load
from opweld.kernels.contract import Product, contract
from opweld.kernels.region import Steps
from opweld.kernels.scope import Loop, Store
from opweld.kernels.staging import Sum
from opweld.kernels.transform import RESULT, Matrix, Transform
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Index, ceil_div, estimate, maximum, minimum, stride_of
from opweld.tensor.dtypes import f32
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place

# Where the polynomials are evaluated, besides at 0 and infinity. Pairs near 1 that are each
# other's reciprocals round the least.
POINTS = {2: (Fraction(1),), 4: (Fraction(2, 3), Fraction(3, 2))}

# Costs, in multiply-adds of one vector lane.
WEIGHT_COST = 20  # to fetch one weight from memory
TRANSFORM_COST = 40  # to make, store and reload one transformed number
FEWEST_CHANNELS = 32  # below this the transforms outweigh the products
WORTHWHILE = 0.85  # of the direct sum's cost, since the results are a little less exact


def tile_size(loops: Sum, fixed_weights: bool, target: Target) -> int | None:
    """The m that is fastest for this sum, if it is a 3x3 convolution and any beats it."""
    *taps, channel = loops.summed
    if (
        [tap.extent for tap in taps] != [3, 3]
        or len(loops.outer) != 4
        or loops.outer[0].extent != 1
    ):
        return None
    moves = zip(loops.a_order[1:3], loops.outer[2:], taps, strict=True)
    if any(stride_of(loops.a_at[axis], i) != 1 for axis, *indices in moves for i in indices):
        return None
    inputs, outputs = channel.extent, loops.column.extent
    if (
        not (isinstance(inputs, int) and isinstance(outputs, int))
        or min(inputs, outputs) < FEWEST_CHANNELS
    ):
        return None
    batch, *space = (
        1 if i is loops.outer[1] and not isinstance(i.extent, int) else estimate(i.extent)
        for i in loops.outer[1:]
    )
    weight_cost = WEIGHT_COST * target.lanes / 8 + (0 if fixed_weights else 2 * TRANSFORM_COST)

    def cost(m: int) -> float:
        tiles = batch * prod(-(-size // m) for size in space)
        transforms = TRANSFORM_COST * (inputs + outputs) / 2 * tiles * (m > 1)
        return (m + 2) ** 2 * (
            inputs * outputs * (max(tiles, weight_cost) + weight_cost / 4) + transforms
        )

    best = min(POINTS, key=cost)
    return best if cost(best) < WORTHWHILE * cost(1) else None


def convolve(m: int, loops: Sum, a: Place, b: Place, stores: Sequence[Store], steps: Steps) -> None:
    """`stores` are in terms of RESULT."""
    to_input, to_filter, to_output = matrices(m)
    (_, image, y, x), channel, column = loops.outer, loops.summed[-1], loops.column
    tile_y, tile_x = Index(ceil_div(y.extent, m)), Index(ceil_div(x.extent, m))
    tiles, points, lanes = (image, tile_y, tile_x), Index((m + 2) ** 2), steps.target.lanes
    counts = [index.extent for index in tiles]
    inputs, sums = (_spread(points.extent, counts, index.extent) for index in (channel, column))
    filters = Place.temporary(Layout((points.extent, channel.extent, column.extent), f32))
    ones = {loops.outer[0]: 0}

    def into(place: Place, *at: Dim) -> tuple[tuple[Expr, tuple[Store, ...]], ...]:
        cells = (as_load(stored(place)[(point, *at)]) for point in range((m + 2) ** 2))
        return tuple((TRUE, (Store(cell, RESULT),)) for cell in cells)

    weights = stored(steps.contiguous_along(b, loops.b_order(column)))
    taps = [dict(zip(loops.summed, tap, strict=False)) | ones for tap in pairs(range(3), repeat=2)]
    sources = tuple((TRUE, as_load(substitute([weights[loops.b_at]], tap)[0])) for tap in taps)
    steps.kernels.append(
        Transform(
            (channel,), Loop(column, lanes), to_filter, sources, into(filters, channel, column)
        )
    )

    image_field = stored(steps.contiguous_along(a, loops.a_order))
    corners = (
        {y: tile_y * m + i, x: tile_x * m + j} | taps[0] for i, j in pairs(range(m + 2), repeat=2)
    )
    seen = [tuple(dims.substitute(i, corner) for i in loops.a_at) for corner in corners]
    sources = tuple(
        (image_field.contains(at), as_load(image_field[_clamped(at, a)])) for at in seen
    )
    steps.kernels.append(
        Transform(tiles, Loop(channel, lanes), to_input, sources, into(inputs, *tiles, channel))
    )

    outer = (points, *tiles)
    strides = filters.layout.strides
    shape = (*inputs.shape, column.extent)
    right = filters.viewed(filters.layout.restrided(shape, (strides[0], 0, 0, 0, *strides[1:])))
    product = Product(outer, (channel,), column, inputs, right)
    contract(product, [Store(as_load(stored(sums)[(*outer, column)]), product.total)], steps)

    results = []
    for i, j in pairs(range(m), repeat=2):
        pixel: dict[Index, Dim] = {y: tile_y * m + i, x: tile_x * m + j}
        inside = TRUE
        for index, position in pixel.items():
            inside &= (
                TRUE
                if dims.at_most(position, index.extent - 1)
                else as_expr(position) < index.extent
            )
        moved = (substitute([store.to, store.value], pixel | ones) for store in stores)
        results.append((inside, tuple(Store(as_load(to), value) for to, value in moved)))
    sources = tuple((TRUE, cell.to) for _, (cell,) in into(sums, *tiles, column))
    steps.kernels.append(Transform(tiles, Loop(column, lanes), to_output, sources, tuple(results)))


def _spread(points: Dim, tiles: Sequence[Dim], channels: Dim) -> Place:
    """(point, *tiles, channel). A gap keeps the points of a tile in different cache sets."""
    plain = Layout((points, *tiles, channels), f32)
    return Place.temporary(
        plain.restrided(plain.shape, (plain.strides[0] + 16, *plain.strides[1:]))
    )


def _clamped(at: Sequence[Dim], place: Place) -> tuple[Dim, ...]:
    return tuple(minimum(maximum(i, 0), size - 1) for i, size in zip(at, place.shape, strict=True))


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
    rows = to_input, [*to_filter, [0, 0, 1]], to_output
    first, second, third = (
        tuple(tuple(round(float(x), 12) for x in row) for row in each) for each in rows
    )
    return first, second, third

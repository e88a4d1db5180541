"""Winograd convolution F(m x m, 3 x 3): a 3x3 convolution with fewer multiplications.

The output is cut into tiles of m x m pixels. With n = m + 2, each is A (G w Gt * B x Bt) At, where
`*` multiplies n x n numbers pairwise. That makes four kernels:

    U[point, c, k]    = G w Gt                   filter transform, once if the filters are constant
    V[point, tile, c] = B x Bt                   input transform
    M[point, tile, k] = sum over c of V * U      a batch of n^2 GEMMs
    out[tile, k]      = epilogue(A M At)         output transform

It takes 2.25 times fewer multiplications than the direct sum for m = 2, and 4 times fewer for
m = 4. The price is weights that are (n / 3)^2 as large, and rounding errors a few times as large.

If U fits the cache, the last three run as a chain, on a few tiles at a time.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opweld.analysis.constants import is_constant
from opweld.formula.expr import TRUE, Expr, Load, as_expr, substitute
from opweld.formula.field import At, Field, guarded, stored
from opweld.ir.graph import Value
from opweld.kernels.chain import ChainStage, KernelChain
from opweld.kernels.codegen.plan import Store
from opweld.kernels.context import PlanContext
from opweld.kernels.conv.spec import ConvolutionSpec
from opweld.kernels.conv.winograd_transform import LINE_FLOATS, Matrix, WinogradTransform, result_of
from opweld.kernels.epilogue import Epilogue
from opweld.kernels.gemm.blocking import TASKS_PER_THREAD
from opweld.kernels.gemm.formats.int8 import Int8Format, rescaled
from opweld.kernels.gemm.formats.scaled_int16 import SPEED_OVER_F32, ScaledInt16Format
from opweld.kernels.gemm.naive import operand_fields
from opweld.kernels.gemm.plan import plan_gemm
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.loopnest.space import substitute_stores
from opweld.kernels.microkernel.brgemm import Dot
from opweld.kernels.microkernel.dots import int16_dot
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import (
    Dim,
    Index,
    at_most,
    ceil_div,
    maximum,
    minimum,
    product,
    static,
    stride_of,
)
from opweld.tensor.dtypes import DType, f32, s16
from opweld.tensor.estimates import estimate
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView

# Where the polynomials are evaluated, besides at 0 and infinity. Pairs near 1 that are each
# other's reciprocals round the least.
POINTS = {2: (Fraction(1),), 4: (Fraction(2, 3), Fraction(3, 2))}

# Costs, in multiply-adds of one vector lane.
WEIGHT_COST = 13  # to fetch one weight from memory
TRANSFORM_COST = 40  # to make, store and reload one transformed number
FEWEST_CHANNELS = 16  # below this the transforms outweigh the products
BLOCK_TILES = 12  # in a task of a chain: two register tiles
MOST_L2_SHARE = 1.25  # of transformed filters in a chain: a little may come from L3 each time
WORTHWHILE = 0.85  # of the direct sum's cost, since floats come out a little less exact


def tile_size(
    spec: ConvolutionSpec,
    a: GemmOperand,
    b: GemmOperand,
    direct: WeightFormat | None,
    context: PlanContext,
) -> int | None:
    """The m to use, or None for an implicit GEMM in the format `direct`."""
    if not _is_wide_3x3(spec):
        return None
    if isinstance(direct, Int8Format):
        sizes, bar = [2] if _is_exact_in_integers(spec, a, b) else [], 1 / direct.speed_over_int16
    else:
        sizes, bar = list(POINTS) if a.value.dtype is f32 and not b.quantized else [], WORTHWHILE
        bar /= SPEED_OVER_F32 if isinstance(direct, ScaledInt16Format) else 1
    cost = partial(_cost, spec, b, context.target.lanes)
    fastest = min((m for m in sizes if cost(m) < bar * cost(1)), key=cost, default=None)
    return context.weight_layouts.choose(b.value, "winograd", fastest, allowed=[*sizes, None])


def _cost(spec: ConvolutionSpec, b: GemmOperand, lanes: int, m: int) -> float:
    """With m = 1 it is the cost of the direct sum."""
    (_, image, *pixels), inputs, outputs = spec.outer, spec.summed[-1].extent, spec.column.extent
    channel_pairs, channels = estimate(inputs * outputs), estimate(inputs + outputs)
    batch = image.extent if isinstance(image.extent, int) else 1
    weight_cost = WEIGHT_COST * lanes / 8
    if not is_constant(b.value):  # then every run transforms the filters
        weight_cost += 2 * TRANSFORM_COST
    tiles = batch * prod(-(-estimate(index.extent) // m) for index in pixels)
    products = channel_pairs * (max(tiles, weight_cost) + weight_cost / 4)
    transforms = TRANSFORM_COST * channels / 2 * tiles if m > 1 else 0
    return (m + 2) ** 2 * (products + transforms)


def _is_wide_3x3(spec: ConvolutionSpec) -> bool:
    """One group, no stride or dilation, and enough channels, known while compiling."""
    (group, _, *pixels), (*taps, channel) = spec.outer, spec.summed
    if [tap.extent for tap in taps] != [3, 3] or group.extent != 1:
        return False
    moves = zip(spec.a_order[1:3], pixels, taps, strict=True)
    if any(stride_of(spec.a_at[axis], i) != 1 for axis, *indices in moves for i in indices):
        return False
    counts = channel.extent, spec.column.extent
    return all(isinstance(count, int) and count >= FEWEST_CHANNELS for count in counts)


def _is_exact_in_integers(spec: ConvolutionSpec, a: GemmOperand, b: GemmOperand) -> bool:
    """With m = 2 and G doubled, differences of 8-bit codes transform within 16 bits, and every
    result is exactly four times the sum, as long as that fits 32 bits."""
    channels = spec.summed[-1].extent
    fits = channels % 2 == 0 and at_most(4 * 9 * channels * 255**2, 2**31 - 1)
    return fits and all(map(_has_8_bit_zero_point, (a, b)))


def _has_8_bit_zero_point(operand: GemmOperand) -> bool:
    """Whether there is at most one, known to lie in the range of the codes."""
    assert operand.quantized
    zeros, dtype = operand.quantized.zero_points, operand.quantized.codes.dtype
    if zeros is None:
        return True
    zero, (low, high) = zeros[tuple(map(Index, zeros.shape))], dtype.limits
    if not isinstance(zero, Load) or zero.indices:
        return False
    data = zero.buffer.data
    return zero.stored is dtype or (data is not None and low <= data.min() <= data.max() <= high)


def plan_winograd(
    m: int,
    spec: ConvolutionSpec,
    a: GemmOperand,
    b: GemmOperand,
    epilogue: Epilogue,
    context: PlanContext,
) -> list[Kernel]:
    image, filters = operand_fields(spec, a, b, spec.column, context)
    block = _block(m, spec, context)
    tiling = _WinogradTiling(m, spec, image.dtype, context.target.lanes, block)
    total = tiling.result if image.dtype.is_float else tiling.result >> 2  # since G is doubled
    stores = epilogue(rescaled(total, spec, a, b))
    context.define([tiling.filter_transform(filters)])
    first, last = tiling.input_transform(image), tiling.output_transform(stores)
    products = tiling.products(b.value, context)
    if block is None:
        return [first, products, last]
    private = tiling.v.buffer, tiling.sums.buffer
    stages = ChainStage(first), ChainStage(products, is_local=True), ChainStage(last)
    sizes = tuple(static(buffer.nbytes) for buffer in private)
    return [KernelChain(stages=stages, private=private, sizes=sizes)]


def _block(m: int, spec: ConvolutionSpec, context: PlanContext) -> int | None:
    """How many tiles go through all three steps together. None if the transformed filters would
    not stay in the cache meanwhile, or if that would leave the threads too few tasks."""
    (_, image, *pixels), pairs = spec.outer, spec.summed[-1].extent * spec.column.extent
    tiles = estimate(image.extent * product(ceil_div(pixel.extent, m) for pixel in pixels))
    are_many = spec.has_many_rows or tiles >= TASKS_PER_THREAD * context.threads * BLOCK_TILES
    fits = 4 * (m + 2) ** 2 * estimate(pairs) <= MOST_L2_SHARE * context.target.l2_bytes
    return BLOCK_TILES if are_many and fits else None


class _WinogradTiling:
    """The indices, matrices and temporaries that the four kernels share."""

    def __init__(
        self, m: int, spec: ConvolutionSpec, sum_type: DType, lanes: int, block: int | None
    ) -> None:
        (group, image, y, x), (tap_y, tap_x, channel) = spec.outer, spec.summed
        self.m, self.spec, self.lanes, self.result = m, spec, lanes, result_of(sum_type)
        self.tiles = image, Index(ceil_div(y.extent, m)), Index(ceil_div(x.extent, m))
        self.within = i, j = Index(m + 2), Index(m + 2)
        self.point, self.channel, self.column = Index((m + 2) ** 2), channel, spec.column
        # The spec's indices for the element (i, j) of a filter, and of a tile of pixels.
        self.in_filter: dict[Index, Dim] = {group: 0, tap_y: i, tap_x: j}
        top, left = self.tiles[1] * m, self.tiles[2] * m
        self.in_tile: dict[Index, Dim] = {group: 0, y: top + i, x: left + j, tap_y: 0, tap_x: 0}

        self.to_input, self.to_filter, self.to_output = matrices(m)
        if not sum_type.is_float:
            self.to_filter = tuple(tuple(2 * entry for entry in row) for row in self.to_filter)
        self.dot = Dot() if sum_type.is_float else int16_dot(s16)
        self.u = _by_point(self.dot.a_type, self.point, channel, self.column)
        # The rows of the products, and a tile's place among them.
        self.block, self.rows = block, (Index(block),) if block else self.tiles
        _, down, across = self.tiles
        number = (image * down.extent + down) * across.extent + across
        self.place: Sequence[Dim] = (number % block,) if block else self.tiles
        self.v = _by_point(self.dot.a_type, self.point, *self.rows, channel)
        self.sums = _by_point(sum_type, self.point, *self.rows, self.column)

    def filter_transform(self, filters: Field) -> WinogradTransform:
        (weight,) = substitute([filters[self.spec.b_at]], self.in_filter)
        return WinogradTransform(
            tiles=(self.channel,),
            channel=self.column,
            matrix=self.to_filter,
            within=self.within,
            element=weight,
            stores=(Store.at(self._cell(self.u, self.channel, self.column), self.result),),
            lanes=self.lanes,
        )

    def input_transform(self, image: Field) -> WinogradTransform:
        """In the padding it reads the nearest pixel and zeroes it, which needs no masked load."""
        at: At = self.spec.renamed(self.in_tile).a_at
        nearest = tuple(minimum(maximum(k, 0), n - 1) for k, n in zip(at, image.shape, strict=True))
        source = image[nearest]
        for size in (image.shape[axis] for axis in self.spec.a_order[1:3]):
            if not at_most(1, size):  # an image may be all padding, with no nearest pixel to read
                source = guarded(source, as_expr(size) > 0)
        return WinogradTransform(
            tiles=self.tiles,
            channel=self.channel,
            matrix=self.to_input,
            within=self.within,
            element=source,
            readable=image.contains(at),
            stores=(Store.at(self._cell(self.v, *self.place, self.channel), self.result),),
            block=self.block,
            lanes=self.lanes,
        )

    def products(self, filters: Value, context: PlanContext) -> Kernel:
        outer, format = (self.point, *self.rows), WeightFormat(dot=self.dot)
        spec = ContractionSpec(
            outer=outer,
            summed=(self.channel,),
            column=self.column,
            a_at=(*outer, self.channel),
            b_at=(self.point, self.channel, self.column),
            a_order=range(len(outer) + 1),
        )
        store = Store.at(stored(self.sums)[(*outer, self.column)], format.accumulator)
        prepared = PreparedGemm.of(spec, self.v, self.u, store.value)
        return plan_gemm(prepared, filters, format, [store], context)

    def output_transform(self, stores: Sequence[Store]) -> WinogradTransform:
        inside = TRUE
        for pixel in self.spec.outer[2:]:
            if pixel.extent % self.m != 0:  # the last tile may overhang the image
                inside &= as_expr(self.in_tile[pixel]) < pixel.extent
        return WinogradTransform(
            tiles=self.tiles,
            channel=self.column,
            matrix=self.to_output,
            within=self.within,
            element=self._cell(self.sums, *self.place, self.column),
            block=self.block,
            stores=substitute_stores(stores, self.in_tile),
            writable=inside,
            lanes=self.lanes,
        )

    def _cell(self, view: TensorView, *at: Dim) -> Expr:
        i, j = self.within
        return stored(view)[(i * (self.m + 2) + j, *at)]


def _by_point(dtype: DType, *indices: Index) -> TensorView:
    """A temporary with these axes. A gap after each point spreads a tile over the cache sets."""
    plain = Layout([index.extent for index in indices], dtype)
    return TensorView.temporary(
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

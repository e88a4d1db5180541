"""A product of two sets of 8-bit codes, summed exactly as integers and scaled afterwards."""

from dataclasses import replace

from opweld.formula.expr import Constant, Expr, Load, constant, substitute
from opweld.formula.field import stored
from opweld.kernels import surplus
from opweld.kernels.contract import Product, product_of
from opweld.kernels.dots import SATURATING, Packed, integer_dot
from opweld.kernels.operands import Operand
from opweld.kernels.packing import tabulate
from opweld.kernels.region import Steps
from opweld.kernels.staging import Sum, recoded, shifted, staged
from opweld.tensor.dims import Index
from opweld.tensor.dtypes import f32, s8, s32, u8
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place


def are_integers(loops: Sum, a: Operand, b: Operand) -> bool:
    """Scales and zero points must stay the same throughout each sum, padding included."""
    summed = {index for index in loops.summed if index.extent != 1}
    for operand, at, padded in ((a, loops.a_at, bool(loops.borders)), (b, loops.b_at, False)):
        if (codes := operand.codes) is None or codes.place.dtype not in (s8, u8):
            return False
        varying = [x[at].indices for x in (codes.scales, codes.zeros) if x is not None]
        if any(indices if padded else indices & summed for indices in varying):
            return False
        if not operand.value.dtype.is_float and not _is(codes.scales[at], 1):
            return False
    return loops.runs_along_a


def parameters(loops: Sum, a: Operand, b: Operand) -> list[Expr]:
    """Both zero points, and the product of the scales."""
    assert a.codes and b.codes
    pairs = (a.codes, loops.a_at), (b.codes, loops.b_at)
    zeros = [constant(0, s32) if codes.zeros is None else codes.zeros[at] for codes, at in pairs]
    scale = a.codes.scales[loops.a_at] * b.codes.scales[loops.b_at]
    return substitute([*zeros, scale], dict.fromkeys(loops.summed, 0))


def integer_product(
    loops: Sum, a: Operand, b: Operand, dot: Packed, steps: Steps
) -> tuple[Product, Expr]:
    """sum (a - za)(b - zb) = sum ab - za * sum b - zb * sum (a - za)"""
    assert a.codes and b.codes
    left, right = a.codes.place, b.codes.place
    a_zero, b_zero, _ = parameters(loops, a, b)
    a_zero = shifted(a_zero, left.dtype, dot.a_type)
    b_zero = shifted(b_zero, right.dtype, dot.b_type)
    left = staged(loops, left, dot.a_type, dot.depth, steps, a_zero)
    right = recoded(right, dot.b_type, steps)
    if joined := loops.joins_taps(dot.depth):
        order = loops.b_order(*loops.summed[-2:])
        right = steps.arranged(right, Layout.dense(right.shape, right.dtype, order))
    product = replace(product_of(loops, left, right), dot=dot)

    def compensation(term: Expr) -> Expr:
        return tabulate(loops.sum_of(term), (*loops.outer, loops.column), steps)

    total: Expr = product.total
    at = (*loops.outer, *loops.summed)
    if not _is(a_zero, 0):
        total -= a_zero * compensation(stored(product.b)[(*at, loops.column)])
    if not _is(b_zero, 0):
        total -= b_zero * compensation(stored(product.a)[at] - a_zero)
    return _with_joined_taps(product) if joined else product, rescaled(total, loops, a, b)


def rescaled(total: Expr, loops: Sum, a: Operand, b: Operand) -> Expr:
    """An integer sum of real operands, as a real number."""
    if total.dtype.is_float or not a.value.dtype.is_float:
        return total
    return total.astype(f32) * parameters(loops, a, b)[-1]


def has_small_zero_points(operand: Operand) -> bool:
    """Whether they are known to lie in the range of the codes."""
    assert operand.codes
    zeros, dtype = operand.codes.zeros, operand.codes.place.dtype
    if zeros is None:
        return True
    zero, (low, high) = zeros[tuple(map(Index, zeros.shape))], dtype.limits
    if not isinstance(zero, Load) or zero.indices:
        return False
    data = zero.buffer.data
    return zero.stored is dtype or (data is not None and low <= data.min() <= data.max() <= high)


def fastest_dot(loops: Sum, b: Operand, steps: Steps) -> Packed:
    assert b.codes
    weights = b.codes.place
    dot, target = integer_dot(weights.dtype, steps.target), steps.target
    lacks_quads = dot.depth < SATURATING.depth and target.lanes >= 8  # AVX2 or AVX-512, no VNNI
    if lacks_quads and weights.dtype is s8 and not loops.joins_taps(SATURATING.depth):
        known = loops.matrices(weights).array
        if known is not None and surplus.is_rare(known, target.lanes):
            return SATURATING
    return dot


def _with_joined_taps(product: Product) -> Product:
    """The last two indices of the sum as one. Both operands are consecutive along them."""
    *taps, tap, channel = product.summed
    run, axis = Index(tap.extent * channel.extent), len(product.outer) + len(taps)

    def joined(place: Place) -> Place:
        shape, strides = list(place.shape), list(place.layout.strides)
        shape[axis : axis + 2], strides[axis : axis + 2] = [run.extent], [1]
        return place.viewed(place.layout.restrided(shape, strides))

    return replace(product, summed=(*taps, run), a=joined(product.a), b=joined(product.b))


def _is(expr: Expr, value: int) -> bool:
    if isinstance(expr, Load) and expr.buffer.data is not None:
        return bool((expr.buffer.data == value).all())
    return isinstance(expr, Constant) and expr.value == value

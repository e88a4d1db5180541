"""Choose the arithmetic of a product, and bring its operands into the form that it needs.

Two sets of 8-bit codes are multiplied as integers. Floats times codes decode the codes in
registers. Other floats go to the matrix kernel as they are. What does not suit that kernel, such
as a depthwise convolution, becomes a formula.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from opweld.formula.expr import Constant, Expr, Given, Load, Reduce, constant, substitute, walk
from opweld.formula.field import Field, stored
from opweld.kernels import winograd
from opweld.kernels.axes import Space
from opweld.kernels.contract import Product, contract
from opweld.kernels.decoding import NIBBLES
from opweld.kernels.depthwise import Depthwise, Row
from opweld.kernels.dots import HALVES, integer_dot
from opweld.kernels.nest import plan_nest
from opweld.kernels.operands import Operand
from opweld.kernels.packing import tabulate
from opweld.kernels.region import Steps
from opweld.kernels.scope import Loop, Store
from opweld.kernels.staging import Sum, recoded, shifted, staged
from opweld.kernels.tiling import DEEPEST
from opweld.tensor import dims
from opweld.tensor.dims import Call, Dim, Index, atoms_of, estimate, stride_of
from opweld.tensor.dtypes import FLOATS, bf16, f32, s8, s32, u8
from opweld.tensor.memory import Place


class Pending(NamedTuple):
    """A product that waits to hear what is done with its result."""

    total: Expr
    finish: Callable[[Sequence[Store]], None]


def multiply(loops: Sum, a: Operand, b: Operand, steps: Steps) -> Pending:
    integers = _are_integers(loops, a, b)
    if loops.depthwise or not (integers or a.value.dtype in FLOATS):
        return _without_panels(loops, a, b, integers, steps)
    if pending := _by_winograd(loops, a, b, integers, steps):
        return pending
    if integers:
        product, total = _integers(loops, a, b, steps)
    else:
        product = _decoded(loops, a, b, steps) or _floats(loops, a, b, steps)
        total = product.total
    return Pending(total, lambda stores: contract(product, stores, steps))


def _product(loops: Sum, a: Place, b: Place) -> Product:
    return Product(loops.outer, loops.summed, loops.column, *loops.views(a, b))


def _floats(loops: Sum, a: Operand, b: Operand, steps: Steps) -> Product:
    left, right = a.floats(), b.floats()
    paired = loops.runs_along_a and loops.summed[-1].extent % 2 == 0
    if paired and left.dtype is right.dtype is bf16 and "bf16" in steps.target.dots:
        return replace(_product(loops, staged(loops, left, bf16, 2, steps), right), dot=HALVES)
    return _product(loops, staged(loops, left, f32, 1, steps), right)


def _decoded(loops: Sum, a: Operand, b: Operand, steps: Steps) -> Product | None:
    if b.codes is None:
        return None
    renamed: dict[Index, Dim] = {}
    factors = [x[loops.b_at] for x in (b.codes.scales, b.codes.zeros) if x is not None]
    if cut := _grouping(factors, loops.summed[-1], renamed):
        loops = replace(loops, summed=(*loops.summed[:-1], *cut))
    if cut := _grouping(factors, loops.column, renamed):
        loops = replace(loops, outer=(cut[0], *loops.outer), column=cut[1])
    run = loops.summed[-1].extent
    if b.codes.place.dtype.bits == 4 and run % NIBBLES != 0:  # a word of codes must not be cut
        if len(loops.summed) > 1 or not isinstance(run, int) or not 1 < run <= DEEPEST:
            return None
    loops, (scale, *zero) = loops.renamed(renamed), substitute(factors, renamed)
    product = _product(loops, staged(loops, a.floats(), f32, 1, steps), b.codes.place)
    return replace(product, decoding=(scale, *zero), renamed=renamed)


def _grouping(
    factors: Sequence[Expr], index: Index, renamed: dict[Index, Dim]
) -> tuple[Index, Index] | None:
    """Cut an index into (group, member) if scales change only from group to group along it."""
    for atom in (a for x in walk(factors) if isinstance(x, Load) for a in atoms_of(x.offset)):
        if isinstance(atom, Call) and atom.left == index and index.extent % atom.right == 0:
            group, member = Index(index.extent // atom.right), Index(atom.right)
            renamed[index] = group * atom.right + member
            return group, member
    return None


def _are_integers(loops: Sum, a: Operand, b: Operand) -> bool:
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


def _parameters(loops: Sum, a: Operand, b: Operand) -> list[Expr]:
    """Both zero points, and the product of the scales."""
    assert a.codes and b.codes
    pairs = (a.codes, loops.a_at), (b.codes, loops.b_at)
    zeros = [constant(0, s32) if codes.zeros is None else codes.zeros[at] for codes, at in pairs]
    scale = a.codes.scales[loops.a_at] * b.codes.scales[loops.b_at]
    return substitute([*zeros, scale], dict.fromkeys(loops.summed, 0))


def _integers(loops: Sum, a: Operand, b: Operand, steps: Steps) -> tuple[Product, Expr]:
    """sum (a - za)(b - zb) = sum ab - za * sum b - zb * sum (a - za)"""
    assert a.codes and b.codes
    left, right = a.codes.place, b.codes.place
    dot, (a_zero, b_zero, _) = integer_dot(right.dtype, steps.target), _parameters(loops, a, b)
    a_zero, b_zero = (
        shifted(a_zero, left.dtype, dot.a_type),
        shifted(b_zero, right.dtype, dot.b_type),
    )
    left = staged(loops, left, dot.a_type, dot.depth, steps, a_zero)
    product = replace(_product(loops, left, recoded(right, dot.b_type, steps)), dot=dot)

    def compensation(term: Expr) -> Expr:
        return tabulate(_summed(term, loops), (*loops.outer, loops.column), steps)

    total: Expr = product.total
    if not _is(a_zero, 0):
        total -= a_zero * compensation(
            stored(product.b)[(*loops.outer, *loops.summed, loops.column)]
        )
    if not _is(b_zero, 0):
        total -= b_zero * compensation(stored(product.a)[(*loops.outer, *loops.summed)] - a_zero)
    return product, _rescaled(total, loops, a, b)


def _by_winograd(
    loops: Sum, a: Operand, b: Operand, integers: bool, steps: Steps
) -> Pending | None:
    if integers:
        suits = all(map(_has_small_zero_points, (a, b)))
    else:
        suits = a.value.dtype is f32 and b.codes is None
    if not (suits and loops.is_convolution):
        return None
    if not (size := winograd.tile_size(loops, b.is_fixed, integers, steps.target)):
        return None
    x, y = _fields(loops, a, b, integers, loops.column, steps)
    total = _rescaled(winograd.total_of(x.dtype), loops, a, b)
    return Pending(total, lambda stores: winograd.convolve(size, loops, x, y, stores, steps))


def _has_small_zero_points(operand: Operand) -> bool:
    """Whether they are known to lie in the range of the codes."""
    assert operand.codes
    zeros, dtype = operand.codes.zeros, operand.codes.place.dtype
    if zeros is None:
        return True
    zero, (low, high) = zeros[tuple(map(Index, zeros.shape))], dtype.limits
    if isinstance(zero, Load) and not zero.indices and zero.buffer.data is not None:
        return bool(low <= zero.buffer.data.min() and zero.buffer.data.max() <= high)
    return not zero.indices and (_is(zero, 1) or (isinstance(zero, Load) and zero.stored is dtype))


def _without_panels(loops: Sum, a: Operand, b: Operand, integers: bool, steps: Steps) -> Pending:
    x, y = _fields(loops, a, b, integers, loops.outer[0] if loops.depthwise else None, steps)
    total, finish = _sliding(loops, x, y, steps) or _general(loops, x, y, steps)
    return Pending(_rescaled(total, loops, a, b), finish)


def _fields(
    loops: Sum, a: Operand, b: Operand, integers: bool, along: Index | None, steps: Steps
) -> tuple[Field, Field]:
    """Floats, or codes less their zero points, laid out for vectors along an index of `b`."""
    left, right = (x.codes.place if integers and x.codes else x.floats() for x in (a, b))
    if along is not None:
        left = steps.contiguous_along(left, loops.a_order)
        right = steps.contiguous_along(right, loops.b_order(along))
    if not integers:
        return stored(left), stored(right)
    a_zero, b_zero, _ = _parameters(loops, a, b)
    return stored(left) - a_zero, stored(right) - b_zero


def _rescaled(total: Expr, loops: Sum, a: Operand, b: Operand) -> Expr:
    """An integer sum of real operands, as a real number."""
    if total.dtype.is_float or not a.value.dtype.is_float:
        return total
    return total.astype(f32) * _parameters(loops, a, b)[-1]


def _general(loops: Sum, x: Field, y: Field, steps: Steps) -> Pending:
    total = _summed((x.get(loops.a_at) if loops.borders else x[loops.a_at]) * y[loops.b_at], loops)
    indices = (*loops.outer, loops.column)
    return Pending(
        total, lambda stores: steps.kernels.append(plan_nest(indices, stores, steps.target))
    )


def _sliding(loops: Sum, x: Field, y: Field, steps: Steps) -> Pending | None:
    """A depthwise convolution whose rows have a known width."""
    if not (loops.depthwise and loops.is_convolution):
        return None
    (group, *outer, pixel), (*taps, tap, channel), axis = (
        loops.outer,
        loops.summed,
        loops.a_order[-2],
    )
    position, source = loops.a_at[axis], Index(x.shape[axis])
    first = dims.substitute(position, {pixel: 0, tap: 0})
    stride, dilation = (stride_of(position, index) for index in (pixel, tap))
    sizes = (pixel.extent, tap.extent, source.extent, group.extent)
    if not (isinstance(first, int) and isinstance(stride, int) and isinstance(dilation, int)):
        return None
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    at, ones = (*loops.a_at[:axis], source, *loops.a_at[axis + 1 :]), {channel: 0, loops.column: 0}
    inside, left, right = substitute([x.contains(at), x[at], y[loops.b_at]], ones)
    total, width = Given(left.dtype, (), "sum"), estimate(pixel.extent)
    most = max(steps.target.registers * 3 // 4 - estimate(tap.extent) - 1, 4)

    def finish(stores: Sequence[Store]) -> None:
        space = Space(stores)
        space.roots = substitute(space.roots, ones)
        row, channels = (
            Row(pixel, tap, source, first, stride, dilation),
            Loop(group, steps.target.lanes),
        )
        pixels = -(-width // -(-width // most))
        steps.kernels.append(
            Depthwise(
                tuple(outer),
                tuple(taps),
                inside,
                row,
                channels,
                left,
                right,
                total,
                space.stores,
                pixels,
            )
        )

    return Pending(total, finish)


def _summed(term: Expr, loops: Sum) -> Expr:
    over = tuple(index for index in loops.summed if index.extent != 1)
    (term,) = substitute([term], dict.fromkeys(set(loops.summed) - set(over), 0))
    return Reduce(term.dtype, (term,), "add", over) if over else term


def _is(expr: Expr, value: int) -> bool:
    if isinstance(expr, Load) and expr.buffer.data is not None:
        return bool((expr.buffer.data == value).all())
    return isinstance(expr, Constant) and expr.value == value

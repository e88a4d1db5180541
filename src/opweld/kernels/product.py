"""Choose the arithmetic of a product, and bring its operands into the form that it needs.

Two sets of 8-bit codes are multiplied as integers. Floats times codes decode the codes in
registers. Other floats go to the matrix kernel as they are. What does not suit that kernel, such
as a depthwise convolution, becomes a formula.
"""

from collections.abc import Sequence
from dataclasses import replace

from opweld.formula.expr import Expr, Load, substitute, walk
from opweld.formula.field import Field, stored
from opweld.kernels import winograd
from opweld.kernels.contract import Product, contract, product_of
from opweld.kernels.decoding import NIBBLES
from opweld.kernels.depthwise import plan_depthwise
from opweld.kernels.dots import HALVES, Packed
from opweld.kernels.epilogue import Pending
from opweld.kernels.integers import (
    are_integers,
    fastest_dot,
    has_small_zero_points,
    integer_product,
    parameters,
    rescaled,
)
from opweld.kernels.nest import plan_nest
from opweld.kernels.operands import Operand
from opweld.kernels.region import Steps
from opweld.kernels.staging import Sum, staged
from opweld.kernels.tiling import DEEPEST
from opweld.tensor.dims import Call, Dim, Index, atoms_of
from opweld.tensor.dtypes import FLOATS, bf16, f32


def multiply(loops: Sum, a: Operand, b: Operand, steps: Steps) -> Pending:
    integers = are_integers(loops, a, b)
    if loops.depthwise or not (integers or a.value.dtype in FLOATS):
        return _without_panels(loops, a, b, integers, steps)
    dot = fastest_dot(loops, b, steps) if integers else None
    if pending := _by_winograd(loops, a, b, dot, steps):
        return pending
    if dot:
        product, total = integer_product(loops, a, b, dot, steps)
    else:
        product = _decoded(loops, a, b, steps) or _floats(loops, a, b, steps)
        total = product.total
    return Pending(total, lambda stores: contract(product, stores, steps))


def _floats(loops: Sum, a: Operand, b: Operand, steps: Steps) -> Product:
    left, right = a.floats(), b.floats()
    paired = loops.runs_along_a and loops.summed[-1].extent % 2 == 0
    if paired and left.dtype is right.dtype is bf16 and "bf16" in steps.target.dots:
        return replace(product_of(loops, staged(loops, left, bf16, 2, steps), right), dot=HALVES)
    return product_of(loops, staged(loops, left, f32, 1, steps), right)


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
    product = product_of(loops, staged(loops, a.floats(), f32, 1, steps), b.codes.place)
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


def _by_winograd(
    loops: Sum, a: Operand, b: Operand, dot: Packed | None, steps: Steps
) -> Pending | None:
    """`dot` is what a direct sum of integers would use, and None for floats."""
    if not loops.is_convolution:
        return None
    integers = dot is not None
    if integers:
        suits = all(map(has_small_zero_points, (a, b)))
    else:
        suits = a.value.dtype is f32 and b.codes is None
    if not suits or not (size := winograd.tile_size(loops, b.is_fixed, dot, steps.target)):
        return None
    x, y = _fields(loops, a, b, integers, loops.column, steps)
    total = rescaled(winograd.total_of(x.dtype), loops, a, b)
    return Pending(total, lambda stores: winograd.convolve(size, loops, x, y, stores, steps))


def _without_panels(loops: Sum, a: Operand, b: Operand, integers: bool, steps: Steps) -> Pending:
    x, y = _fields(loops, a, b, integers, loops.outer[0] if loops.depthwise else None, steps)
    total, finish = plan_depthwise(loops, x, y, steps) or _general(loops, x, y, steps)
    return Pending(rescaled(total, loops, a, b), finish)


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
    a_zero, b_zero, _ = parameters(loops, a, b)
    return stored(left) - a_zero, stored(right) - b_zero


def _general(loops: Sum, x: Field, y: Field, steps: Steps) -> Pending:
    total = loops.sum_of((x.get(loops.a_at) if loops.borders else x[loops.a_at]) * y[loops.b_at])
    indices = (*loops.outer, loops.column)
    return Pending(
        total, lambda stores: steps.kernels.append(plan_nest(indices, stores, steps.target))
    )

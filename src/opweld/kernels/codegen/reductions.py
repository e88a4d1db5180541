"""Emit a reduction: loops that combine its terms in vector accumulators.

A long float sum is blocked: terms go to a partial accumulator, which is added to the total every
`TERMS_PER_BLOCK` steps. That keeps its rounding error small.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from opweld.formula.expr import Apply, Reduce
from opweld.jit.control import Var, block, loop
from opweld.jit.lanes import fold_lanes
from opweld.jit.values import Val, const, fma, select, shuffle, smaller
from opweld.kernels.codegen.plan import Loop
from opweld.kernels.codegen.primitives import PRIMITIVES
from opweld.kernels.codegen.scope import Scope
from opweld.tensor.dims import at_most, ceil_div, product

TERMS_PER_BLOCK = 256

Accumulators = dict[int, Var]  # one for each number of lanes that a step can have


def emit_reduction(scope: Scope, expr: Reduce) -> Val:
    """Vertical if the result varies across the lanes, and otherwise horizontal."""
    is_vertical = scope.span is not None and scope.span.index in expr.indices
    planned = (plan.loops for plan in scope.reductions if plan.serves(expr, is_vertical))
    loops = next(planned, tuple(map(Loop, expr.over)))
    with block():
        if not is_vertical:
            return _horizontal(replace(scope, span=None), expr, loops)
        totals = _identities(expr, [scope.lanes])
        _emit_loops(scope, expr, loops, totals)
        return totals[scope.lanes].value


def _horizontal(scope: Scope, expr: Reduce, loops: tuple[Loop, ...]) -> Val:
    combine, totals = PRIMITIVES[expr.fold], _identities(expr, loops[-1].step_widths or [1])
    _emit_loops(scope, expr, loops, totals)
    lanes = min(loops[-1].tail, 1 << (max(totals) - 1).bit_length())
    parts = (x for total in totals.values() for x in _registers(total.value, lanes, expr))
    return fold_lanes(reduce(combine, parts), combine)


def _registers(total: Val, lanes: int, expr: Reduce) -> Iterator[Val]:
    """An accumulator in pieces of `lanes`, the last filled up with the identity."""
    filler = const(expr.identity, expr.dtype, total.lanes)
    for start in range(0, total.lanes, lanes):
        picks = [min(lane, total.lanes) for lane in range(start, start + lanes)]
        yield shuffle(total, filler, picks)


def _identities(expr: Reduce, widths: list[int]) -> Accumulators:
    return {lanes: Var(const(expr.identity, expr.dtype, lanes)) for lanes in widths}


def _emit_loops(scope: Scope, expr: Reduce, loops: tuple[Loop, ...], totals: Accumulators) -> None:
    """Combine the terms of these loops into `totals`."""
    if not loops:
        return _accumulate(scope, expr, totals[scope.lanes])
    plan, inner = loops[0], loops[1:]
    scope.hoist([expr.operand])
    terms = product(ceil_div(p.index.extent, p.width) for p in loops)
    rounds = expr.fold == "add" and expr.dtype.is_float
    if plan.unrolled or at_most(terms, TERMS_PER_BLOCK // 4) or not rounds:
        for step in scope.steps(plan):
            _emit_loops(step, expr, inner, totals)
        return
    extent, size = scope.position(plan.index.extent), TERMS_PER_BLOCK * plan.width
    with loop(0, extent, size) as start:
        partial = _identities(expr, list(totals))
        if at_most(plan.index.extent, size):  # constant bounds make a simpler loop
            steps = scope.steps(plan)
        else:
            steps = scope.steps(plan, start, smaller(start + size, extent))
        for step in steps:
            _emit_loops(step, expr, inner, partial)
        for lanes, total in totals.items():
            total.value += partial[lanes].value


def _accumulate(scope: Scope, expr: Reduce, total: Var) -> None:
    term, span = expr.operand, scope.span
    if expr.fold == "add" and isinstance(term, Apply) and term.function == "multiply":
        left, right = term.args
        new = fma(scope[left], scope[right], total.value)
    else:
        new = PRIMITIVES[expr.fold](scope[term], total.value)
    if span and span.mask is not None and span.index in expr.over:
        new = select(span.mask, new, total.value)
    total.value = new

"""Emit a reduction: loops that fold its terms into accumulators."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

from opweld.formula.expr import Apply, Reduce
from opweld.jit.control import Var, block, loop
from opweld.jit.lanes import fold_lanes
from opweld.jit.values import Val, const, fma, select, shuffle, smaller
from opweld.kernels.primitives import PRIMITIVES
from opweld.tensor.dims import at_most, ceil_div, product

if TYPE_CHECKING:
    from opweld.kernels.scope import Loop, Scope

# Terms that one accumulator takes before it is added to the total, which keeps long sums accurate.
TERMS_PER_BLOCK = 256

Totals = dict[int, Var]  # an accumulator for each number of lanes that a step can have


def fold_by_lane(scope: Scope, expr: Reduce, loops: tuple[Loop, ...], lanes: int) -> Val:
    """Each lane has a reduction of its own."""
    with block():
        totals = _start(expr, [lanes])
        _fold(scope, expr, loops, totals)
        return totals[lanes].value


def fold_across(scope: Scope, expr: Reduce, loops: tuple[Loop, ...]) -> Val:
    """One reduction, whose innermost loop may run across the lanes."""
    combine = PRIMITIVES[expr.fold]
    with block():
        totals = _start(expr, loops[-1].spans or [1])
        _fold(replace(scope, span=None), expr, loops, totals)
        lanes = min(loops[-1].tail, 1 << (max(totals) - 1).bit_length())
        parts = (x for total in totals.values() for x in _registers(total.value, lanes, expr))
        return fold_lanes(reduce(combine, parts), combine)


def _registers(total: Val, lanes: int, expr: Reduce) -> Iterator[Val]:
    """An accumulator in pieces of `lanes`, the last filled up with what changes nothing."""
    filler = const(expr.identity, expr.dtype, total.lanes)
    for start in range(0, total.lanes, lanes):
        picks = [min(lane, total.lanes) for lane in range(start, start + lanes)]
        yield shuffle(total, filler, picks)


def _start(expr: Reduce, spans: list[int]) -> Totals:
    return {lanes: Var(const(expr.identity, expr.dtype, lanes)) for lanes in spans}


def _fold(scope: Scope, expr: Reduce, loops: tuple[Loop, ...], totals: Totals) -> None:
    """Fold the terms of these loops into `totals`."""
    if not loops:
        return _accumulate(scope, expr, totals[scope.span.lanes if scope.span else 1])
    plan, inner = loops[0], loops[1:]
    scope.hoist(expr.args)
    terms = product(ceil_div(p.index.extent, p.width) for p in loops)
    if plan.unrolled or at_most(terms, TERMS_PER_BLOCK // 4) or not _rounds(expr):
        for step in scope.steps(plan):
            _fold(step, expr, inner, totals)
        return
    extent, size = scope.position(plan.index.extent), TERMS_PER_BLOCK * plan.width
    short = at_most(plan.index.extent, size)
    with loop(0, extent, size) as start:
        partial = _start(expr, list(totals))
        for step in scope.steps(plan, *(() if short else (start, smaller(start + size, extent)))):
            _fold(step, expr, inner, partial)
        for lanes, total in totals.items():
            total.value += partial[lanes].value


def _rounds(expr: Reduce) -> bool:
    return expr.fold == "add" and expr.dtype.is_float


def _accumulate(scope: Scope, expr: Reduce, total: Var) -> None:
    term, span = expr.args[0], scope.span
    if expr.fold == "add" and isinstance(term, Apply) and term.function == "multiply":
        new = fma(scope[term.args[0]], scope[term.args[1]], total.value)
    else:
        new = PRIMITIVES[expr.fold](scope[term], total.value)
    if span and span.mask is not None and span.index in expr.over:
        new = select(span.mask, new, total.value)
    total.value = new

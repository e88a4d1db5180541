"""Boundary handling: find the interior of a loop nest, where no load needs its padding guard.

Each bound that a guard tests has a margin: an integer that is not negative where the bound holds.
Taken at the worst tap of the window, a few margins decide for a whole step of the loops.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opweld.formula.expr import TRUE, Apply, Expr, margin_of, rewrite
from opweld.jit.control import word
from opweld.jit.values import Int, Val, larger, select, smaller
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.codegen.shuffles import lane_offsets
from opweld.kernels.loopnest.space import IterationSpace
from opweld.tensor.dims import Dim, Index, at_most, indices_of, static, stride_of
from opweld.tensor.evaluation import substitute


@dataclass(frozen=True)
class Interior:
    """Within `depth` loops, if no margin is negative, `stores` do the same with fewer guards."""

    depth: int
    margins: tuple[Dim, ...]
    stores: tuple[Store, ...]

    def is_a_range(self, loops: Sequence[Loop], depth: int) -> bool:
        """Whether the loop at this depth is the last that decides, and is a vector loop along which
        each margin moves steadily."""
        plan = loops[depth]
        steady = all(isinstance(stride_of(margin, plan.index), int) for margin in self.margins)
        return depth + 1 == self.depth and plan.width > 1 and steady

    def range(self, scope: Scope, plan: Loop, start: Int, stop: Int) -> tuple[Val, Val]:
        """The whole steps of that loop, between `start` and `stop`, that lie in the interior."""
        first, last, origin = word(start), word(stop), scope.bind({plan.index: 0})
        for margin in self.margins:
            stride, room = static(stride_of(margin, plan.index) or 0), word(origin.position(margin))
            if stride > 0:
                first = larger(first, (larger(-room, 0) + (stride - 1)) // stride)
            else:
                last = select(room < 0, 0, smaller(last, room // -stride + 1) if stride else last)
        end = word(stop) // plan.width * plan.width
        first = smaller((first + (plan.width - 1)) // plan.width * plan.width, end)
        return first, larger(last // plan.width * plan.width, first)


def find_interior(loops: Sequence[Loop], space: IterationSpace) -> Interior | None:
    bounds = dict.fromkeys(bound for load in space.loads for bound in _conjuncts(load.guard))
    margins = {b: margin for b in bounds if (margin := _least_margin(b, loops)) is not None}
    if not margins:
        return None
    depth = max(_depth(indices_of(margin), loops) for margin in margins.values())
    bare = rewrite((store.value for store in space.stores), dict.fromkeys(margins, TRUE))
    early = [r for r in space.reductions if _depth(r.indices, loops) < depth]
    if rewrite(early, dict.fromkeys(margins, TRUE)) != early:
        return None  # that reduction is finished before the margins are known
    stores = tuple(Store(old.to, value) for old, value in zip(space.stores, bare, strict=True))
    return Interior(depth, _tightest(list(margins.values())), stores)


def _conjuncts(guard: Expr) -> Iterator[Expr]:
    if isinstance(guard, Apply) and guard.function == "bitwise_and":
        for arg in guard.args:
            yield from _conjuncts(arg)
    else:
        yield guard


def _least_margin(bound: Expr, loops: Sequence[Loop]) -> Dim | None:
    """At the worst tap and in the worst lane. None if that is unknown, or is always negative."""
    if (margin := margin_of(bound)) is None:
        return None
    for tap in indices_of(margin) - {loop.index for loop in loops}:
        if not isinstance(stride := stride_of(margin, tap), int):
            return None
        margin = substitute(margin, {tap: 0 if stride > 0 else tap.extent - 1})
    for loop in loops:
        if loop.width > 1 and loop.index in indices_of(margin):
            all_edge = at_most(loop.index.extent, 2 * loop.width)
            if all_edge or lane_offsets(margin, loop.index, loop.width, loop.alignment) is None:
                return None
    return None if at_most(margin, -1) else margin


def _depth(indices: frozenset[Index], loops: Sequence[Loop]) -> int:
    return max((at + 1 for at, loop in enumerate(loops) if loop.index in indices), default=0)


def _tightest(margins: Sequence[Dim]) -> tuple[Dim, ...]:
    distinct = list(dict.fromkeys(margins))
    gaps = ([margin - other for other in distinct] for margin in distinct)
    looser = [any(isinstance(gap, int) and gap > 0 for gap in row) for row in gaps]
    return tuple(margin for margin, loose in zip(distinct, looser, strict=True) if not loose)

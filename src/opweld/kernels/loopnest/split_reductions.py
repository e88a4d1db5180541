"""Split reductions: plan a formula as several loop nests where one would serve it badly.

- A reduction is materialised by a kernel of its own if the loops around it would repeat it, or if
  it would leave the rest of the work to a few threads.
- A long reduction with few results is split into pieces, as split-K does for a GEMM:

      parallel for each piece:    partial[piece] = reduce its terms
      then                        result = reduce the partials, and the terms left over

The pieces depend only on the sizes, so every thread count gives the same bits.
"""

from collections.abc import Iterator, Sequence

from opweld.formula.expr import Expr, Load, Reduce, as_load, rewrite, substitute
from opweld.formula.field import stored
from opweld.jit.target import Target
from opweld.kernels.codegen.plan import Store
from opweld.kernels.common import TASK_WORK
from opweld.kernels.loopnest.kernel import LoopNest, plan_arranged
from opweld.kernels.loopnest.schedule import (
    VECTORS_PER_SUM,
    arrange_indices,
    by_stride,
    main_load,
    stride_estimate,
)
from opweld.kernels.loopnest.space import IterationSpace
from opweld.tensor.dims import Dim, Index, at_most, maximum, product
from opweld.tensor.estimates import estimate
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView

LARGE_WORK = 16 * TASK_WORK  # tens of microseconds, which repays another kernel
PIECE_WORK = 4 * TASK_WORK  # so that the partial results are few beside the terms
FEW_TASKS = 4
DEEP = 256  # terms: a sum down fewer rows than this stays in the cache while it moves across them
# A sum down columns reads this many rows side by side; prefetchers follow about as many streams.
ROWS_PER_PIECE = 8


class _Part(Index):
    """An index that a split has made, and that is not split again."""


def plan_loop_nests(
    indices: Sequence[Index],
    stores: Sequence[Store],
    target: Target,
    statistics: Sequence[Store] = (),
) -> list[LoopNest]:
    """Kernels, in order. `statistics` store the results of reductions that `stores` need too."""
    space, before = IterationSpace([*stores, *statistics]), list[LoopNest]()
    order = arrange_indices(indices, space, target)

    def materialize(*values: Expr) -> list[Load]:
        """Values that vary with the same indices, from temporaries that earlier kernels fill."""
        over = by_stride(sorted(values[0].indices, key=lambda index: index.key), values)
        layouts = (Layout([index.extent for index in over], value.dtype) for value in values)
        loads = [as_load(stored(TensorView.temporary(layout))[tuple(over)]) for layout in layouts]
        before.extend(plan_loop_nests(over, list(map(Store, loads, values)), target))
        return loads

    new: dict[Expr, Expr] = {}
    if (misplaced := next(_misplaced(order, space, target), None)) is not None:
        (new[misplaced],) = materialize(misplaced)
    elif long := list(_long_reductions(order, space, target)):
        # Those that are split alike share a kernel, since they are apt to read the same terms.
        _, first, size = long[0]
        alike = [(r, index) for r, index, n in long if (index.extent, n) == (first.extent, size)]
        number = _Part(first.extent // size)
        pieces, rests = zip(*(_split(r, index, number, size) for r, index in alike), strict=True)
        for (reduction, _), piece, rest in zip(alike, materialize(*pieces), rests, strict=True):
            total = Reduce(reduction.dtype, (piece,), reduction.fold, (number,))
            new[reduction] = total if rest is None else Expr.apply(reduction.fold, total, rest)
    else:
        return [plan_arranged(order, space, target, len(statistics))]
    values = rewrite((store.value for store in space.stores), new)
    changed = list(map(Store, (store.to for store in space.stores), values))
    sharing = []  # the statistics whose reductions are still computed in the main nest
    for store in changed[len(stores) :]:
        if any(r.indices == store.to.indices for r in IterationSpace([store]).reductions):
            sharing.append(store)
        else:
            before += plan_loop_nests([i for i in order if i in store.to.indices], [store], target)
    return before + plan_loop_nests(order, changed[: len(stores)], target, sharing)


def _misplaced(order: Sequence[Index], space: IterationSpace, target: Target) -> Iterator[Reduce]:
    """The reductions that would be repeated, or would keep the loops after them from threads."""
    reductions = space.reductions
    for reduction in reductions:
        own = reduction.indices
        around = [outer for outer in reductions if not own.isdisjoint(outer.over)]
        if around:
            if any(not own >= outer.indices.union(outer.over) for outer in around):
                yield reduction
        elif own != set(order[: len(own)]):
            yield reduction
        elif len(own) < len(order) and _is_large(order, _parallelism(reduction, target)):
            if _parallelism(reduction, target) < FEW_TASKS:
                yield reduction


def _long_reductions(
    order: Sequence[Index], space: IterationSpace, target: Target
) -> Iterator[tuple[Reduce, Index, Dim]]:
    """The reductions to split, each with its outermost index and how much of that makes a piece."""
    for reduction in (r for r in space.reductions if r.indices == set(order)):
        outer, *inner = by_stride(reduction.over, reduction.args)
        row, parallelism = _row(reduction), _parallelism(reduction, target)
        each = product(index.extent for index in inner)
        # A row of unknown length is split as a long one, which would lose most if it were not.
        is_free = row is not None and _is_unbounded([row]) and not _is_unbounded(reduction.over)
        if row is None:
            gains, size = parallelism < 2 * FEW_TASKS, maximum(PIECE_WORK // maximum(each, 1), 1)
        else:
            fewest = 1 if inner else ROWS_PER_PIECE
            size = (
                fewest if is_free else maximum(TASK_WORK // maximum(each * row.extent, 1), fewest)
            )
            gains = _is_deep(reduction)
        several = at_most(2 * size, outer.extent) or _is_unbounded([outer])
        if (
            gains
            and several
            and (is_free or _is_large((*order, *reduction.over), parallelism))
            and outer in reduction.operand.indices
        ):
            yield reduction, outer, size


def _is_deep(reduction: Reduce) -> bool:
    """Whether there are many terms, which other results do not share as those of windows are."""
    indices = reduction.operand.indices
    main, terms = main_load(indices, reduction.args), product(i.extent for i in reduction.over)
    reach = sum(stride_estimate(main, index) * estimate(index.extent) for index in indices)
    apart = reach >= estimate(product(index.extent for index in indices))
    return apart and (estimate(terms) >= DEEP or _is_unbounded(reduction.over))


def _row(reduction: Reduce) -> Index | None:
    """The index along which the terms are consecutive, if the results also vary with it."""
    main = main_load(reduction.operand.indices, reduction.args)
    own = sorted(reduction.indices, key=lambda index: index.key)
    return next((index for index in own if stride_estimate(main, index) == 1), None)


def _parallelism(reduction: Reduce, target: Target) -> float:
    """Into about how many tasks the results can be divided."""
    results = estimate(product(index.extent for index in reduction.indices))
    return results / (target.lanes * VECTORS_PER_SUM if _row(reduction) else 1)


def _is_large(indices: Sequence[Index], parallelism: float) -> bool:
    """Unknown work that would be one task counts as large."""
    work = estimate(product(index.extent for index in indices))
    return work >= LARGE_WORK or (parallelism <= 1 and _is_unbounded(indices))


def _is_unbounded(indices: Sequence[Index]) -> bool:
    is_known = all(isinstance(index.extent, int) for index in indices)
    return not is_known and not any(isinstance(index, _Part) for index in indices)


def _split(reduction: Reduce, index: Index, number: Index, size: Dim) -> tuple[Expr, Expr | None]:
    """The reduction of each whole piece of `index`, and of what is left after them."""
    others = tuple(i for i in reduction.over if i != index)

    def part(start: Dim, extent: Dim) -> Expr:
        own = () if extent == 1 else (_Part(extent),)
        (term,) = substitute(reduction.args, {index: start + sum(own)})
        over = (*others, *own)
        return Reduce(reduction.dtype, (term,), reduction.fold, over) if over else term

    left = index.extent % size
    return part(number * size, size), None if left == 0 else part(number.extent * size, left)

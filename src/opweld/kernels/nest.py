"""The general kernel: a nest of loops around any formula.

Pointwise chains, reductions, normalisations, pooling and gathers are all this one kernel. Its
planner orders the loops so that memory is walked forward and no reduction is repeated, picks the
index that runs across vector lanes, and cuts one loop into tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from opweld.formula.expr import Expr, Load, Reduce, walk
from opweld.formula.field import Field, stored
from opweld.jit.target import Target
from opweld.jit.values import Int, Val, smaller
from opweld.kernels.axes import Space, as_load
from opweld.kernels.planning import TASK_WORK, Declined
from opweld.kernels.scope import Loop, Scope, Store
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Index, ceil_div, estimate, product, stride_of, unflatten
from opweld.tensor.memory import Buffer, Place

MOST_UNROLLED = 9  # terms: a 3x3 window gains from it, and larger ones only cost compile time
VECTORS_PER_STEP = 2  # independent chains that hide the latency of a long formula
VECTORS_PER_SUM = 4  # and of an accumulating add
ARITHMETIC_COST = 2  # beside each access, in units of one load


@dataclass(frozen=True)
class Nest(Kernel):
    loops: tuple[Loop, ...]
    folds: tuple[Loop, ...]
    stores: tuple[Store, ...]
    # A task is one value of each loop before `cut`, and `chunk` values of that loop.
    cut: int | None
    chunk: Dim

    @property
    def _grid(self) -> list[Dim]:
        if self.cut is None:
            return [dims.minimum(product(loop.index.extent for loop in self.loops), 1)]
        *outer, extent = (loop.index.extent for loop in self.loops[: self.cut + 1])
        inner = product(loop.index.extent for loop in self.loops[self.cut + 1 :])
        return [*outer, ceil_div(extent, self.chunk) * dims.minimum(inner, 1)]

    @property
    def tasks(self) -> Dim:
        return product(self._grid)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        def spell(loops: Sequence[Loop]) -> str:
            return " x ".join(f"{p.index.extent}" + f"/{p.width}" * (p.width > 1) for p in loops)

        return f"loops {spell(self.loops) or 1}" + f", folding {spell(self.folds)}" * bool(
            self.folds
        )

    def emit(self, frame: Frame, task: Val) -> None:
        scope = Scope(frame, self.folds)
        if self.cut is None:
            return self._descend(scope, 0)
        *outer, piece = unflatten(task, [frame.value(size) for size in self._grid])
        at = {loop.index: i for loop, i in zip(self.loops, outer, strict=False)}
        chunk, extent = frame.value(self.chunk), frame.value(self.loops[self.cut].index.extent)
        self._descend(scope.bind(at), self.cut, piece * chunk, smaller((piece + 1) * chunk, extent))

    def _descend(self, scope: Scope, depth: int, start: Int = 0, stop: Int | None = None) -> None:
        scope.hoist(store.value for store in self.stores)
        if depth == len(self.loops):
            for store in self.stores:
                scope.store(store)
            return
        for inner in scope.steps(self.loops[depth], start, stop):
            self._descend(inner, depth + 1)


def plan_fields(results: Sequence[tuple[Place, Field]], target: Target) -> Nest:
    """One kernel that writes fields of one shape to their places."""
    at = tuple(map(Index, results[0][0].shape))
    stores = [Store(as_load(stored(place)[at]), field[at]) for place, field in results]
    return plan_nest(at, stores, target)


def plan_nest(indices: Sequence[Index], stores: Sequence[Store], target: Target) -> Nest:
    space = Space(stores)
    order = space.merge(_ordered(space.split(indices), space))
    for number in range(len(space.reductions)):
        space.merge(_by_stride(space.reductions[number].over, space.reductions[number].args))
    vector = min([*reversed(order), None], key=lambda index: _cost(space, index, target))
    folds = {p.index: p for r in space.reductions for p in _fold_loops(r, vector, target)}
    vectors = (
        VECTORS_PER_SUM if any(vector in r.indices for r in space.reductions) else VECTORS_PER_STEP
    )
    loops = [
        _vectorised(i, space.loads, vectors, target) if i == vector else Loop(i) for i in order
    ]
    return Nest(tuple(loops), tuple(folds.values()), space.stores, *_tasks(loops, space))


def _ordered(indices: Sequence[Index], space: Space) -> list[Index]:
    """The order in which the result lies in memory, but with reductions hoisted clear."""
    needs = [r.indices.intersection(indices) for r in space.reductions]
    order = _by_stride(indices, [space.stores[0].to])
    order.sort(key=lambda index: -sum(index in needed for needed in needs))
    if any(needed != set(order[: len(needed)]) for needed in needs):
        raise Declined("its reductions run over different axes, so one would be repeated")
    return order


def _by_stride(indices: Sequence[Index], roots: Sequence[Expr]) -> list[Index]:
    """Largest stride first, in the access that varies with most of them."""
    loads = [x for x in walk(roots) if isinstance(x, Load)]
    main = max(loads, key=lambda x: len(x.indices.intersection(indices)), default=None)
    if main is None:
        return list(indices)
    return sorted(indices, key=lambda index: -abs(estimate(stride_of(main.offset, index) or 0)))


def _in_step(load: Load, index: Index) -> bool:
    """Whether the lanes of a vector along `index` read one element or consecutive ones."""
    return stride_of(load.offset, index) in (0, 1) and index not in load.args[1].indices


def _access_cost(load: Load, index: Index | None, target: Target) -> float:
    lanes = 1 if index is None else max(1, min(estimate(index.extent), target.lanes))
    moves = 1 if index is None or _in_step(load, index) else 1.5 * lanes
    return _trips(load.indices) * (moves + ARITHMETIC_COST) / lanes


def _trips(indices: frozenset[Index]) -> int:
    return prod(estimate(index.extent) for index in indices)


def _best_fold_index(reduction: Reduce, target: Target) -> Index:
    loads = _loads_in(reduction)
    order = _by_stride(reduction.over, reduction.args)[::-1]
    return min(order, key=lambda index: sum(_access_cost(x, index, target) for x in loads))


def _loads_in(reduction: Reduce) -> list[Load]:
    loads = (x for x in walk(reduction.args) if isinstance(x, Load))
    return [load for load in loads if not load.indices.isdisjoint(reduction.over)]


def _cost(space: Space, vector: Index | None, target: Target) -> float:
    """A reduction that does not vary with the vector index runs along one of its own."""
    along: dict[Load, Index | None] = {
        x: vector if vector in x.indices else None for x in space.loads
    }
    for reduction in space.reductions:
        own = vector if vector in reduction.indices else _best_fold_index(reduction, target)
        along |= dict.fromkeys(_loads_in(reduction), own)
    folding = sum(_trips(r.indices) * 8 for r in space.reductions if vector not in r.indices)
    return folding + sum(_access_cost(load, index, target) for load, index in along.items())


def _fold_loops(reduction: Reduce, vector: Index | None, target: Target) -> list[Loop]:
    order = _by_stride(reduction.over, reduction.args)
    terms = product(index.extent for index in order)
    if vector in reduction.indices:
        return [Loop(i, unrolled=isinstance(terms, int) and terms <= MOST_UNROLLED) for i in order]
    best = _best_fold_index(reduction, target)
    inner = _vectorised(best, _loads_in(reduction), VECTORS_PER_SUM, target)
    return [*(Loop(index) for index in order if index != best), inner]


def _vectorised(index: Index, loads: Sequence[Load], vectors: int, target: Target) -> Loop:
    """Gathers are written out lane by lane, so they get one vector a step."""
    in_step = all(_in_step(load, index) for load in loads)
    width = target.lanes * (vectors if in_step else 1)
    return Loop(index, width, target.lanes)


def _tasks(loops: Sequence[Loop], space: Space) -> tuple[int | None, Dim]:
    """Cut the outermost loop whose single step is less than a task's worth of work."""
    indices = [loop.index for loop in loops]
    # No cut may lie inside a reduction's loops, nor inside the vector loop.
    limits = [len(r.indices.intersection(indices)) for r in space.reductions]
    limits += [at + 1 for at, loop in enumerate(loops) if loop.width > 1]
    terms = max(
        (product(i.extent for i in r.over) for r in space.reductions), key=estimate, default=1
    )
    cut: tuple[int | None, Dim] = None, 1
    for at in range(min([len(loops), *limits])):
        work = product(index.extent for index in indices[at + 1 :])
        deepest = any(r.indices >= set(indices) for r in space.reductions)
        work = work * loops[at].width * (terms if deepest else 1 + len(space.reductions))
        cut = at, dims.maximum(TASK_WORK // dims.maximum(work, 1), 1) * loops[at].width
        if estimate(work) <= TASK_WORK:
            break
    return cut

"""The generic loop nest, for pointwise chains, reductions, norms, pooling and gathers.

Whatever the inner loops would not change is hoisted out of them, reductions included. So a layer
norm becomes:

    parallel for each chunk of rows:                                     a task
        for each row:
            mean = ...        for each vector of the row                 a reduction
            variance = ...    for each vector of the row                 a reduction
            for each vector of the row, and a tail:
                out = (x - mean) / sqrt(variance + epsilon)              the stores

A nest with padding has two versions of its inner loops: one for the interior, and one with guards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opweld.formula.expr import Load
from opweld.formula.field import At, Field, stored
from opweld.jit.control import loop, when, word
from opweld.jit.target import Target
from opweld.jit.values import Int, Val, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, ReductionLoops, Store
from opweld.kernels.codegen.scope import Scope, VectorSpan
from opweld.kernels.loopnest.boundary import Interior, find_interior
from opweld.kernels.loopnest.prefetch import next_row_loads
from opweld.kernels.loopnest.row_cache import with_row_cache
from opweld.kernels.loopnest.schedule import arrange_indices, choose_chunks, choose_loops
from opweld.kernels.loopnest.space import IterationSpace
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Index, ceil_div, product, unflatten
from opweld.tensor.dtypes import s64
from opweld.tensor.memory import Buffer, TensorView

Bounds = Mapping[int, tuple[Int, Int]]  # a task's part of each loop that is cut, by depth


@dataclass(frozen=True, kw_only=True)
class LoopNest(Kernel):
    loops: tuple[Loop, ...]
    reductions: tuple[ReductionLoops, ...]
    stores: tuple[Store, ...]
    # How many loops lie around each store: all, or fewer for a statistic of each row.
    depths: tuple[int, ...]
    interior: Interior | None
    row_cache_bytes: Dim
    chunks: tuple[Dim, ...]  # a task is this many values of each outer loop, and all of the others
    prefetches: tuple[Load, ...]  # what the innermost loop prefetches for the next row

    @property
    def _grid(self) -> list[Dim]:
        """The pieces of each loop that is cut. There are none if any loop is empty."""
        extents = [plan.index.extent for plan in self.loops[: min(self.depths)]]
        *outer, inner = list(map(ceil_div, extents, self.chunks)) or [1]
        return [*outer, inner * dims.minimum(product(extents[len(self.chunks) :]), 1)]

    @property
    def tasks(self) -> Dim:
        return product(self._grid)

    @property
    def scratch_bytes(self) -> Dim:
        return self.row_cache_bytes

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        def spell(loops: Sequence[Loop]) -> str:
            words = (
                f"{p.index.extent}/{p.width}" if p.width > 1 else p.index.extent for p in loops
            )
            return " x ".join(map(str, words))

        reduced = " and ".join(spell(reduction.loops) for reduction in self.reductions)
        return f"loops {spell(self.loops) or 1}" + (f", reducing {reduced}" if reduced else "")

    def emit(self, frame: Frame, task: Val) -> None:
        scope = Emitter(frame, self.reductions)
        pieces = unflatten(task, [frame.value(size) for size in self._grid])
        at: dict[Index, Int] = {}
        bounds: dict[int, tuple[Int, Int]] = {}
        for depth, (plan, chunk) in enumerate(zip(self.loops, self.chunks, strict=False)):
            piece, size = pieces[depth], frame.value(chunk)
            if chunk == 1 and not bounds and depth + 1 < len(self.chunks):  # it needs no loop
                at[plan.index] = piece
            else:
                extent = frame.value(plan.index.extent)
                bounds[depth] = piece * size, smaller((piece + 1) * size, extent)
        self._branch(scope.bind(at), len(at), bounds)

    def _branch(self, scope: Scope, depth: int, bounds: Bounds) -> None:
        """Go on to the loop at this depth, choosing the interior's stores as soon as possible."""
        if self.interior is None or depth < self.interior.depth:
            return self._descend(scope, depth, None, bounds)
        inside = scope.none_negative(self.interior.margins)
        outside = not inside if isinstance(inside, bool) else ~inside
        for condition, stores in ((inside, self.interior.stores), (outside, self.stores)):
            if condition is not False:
                with when(condition):
                    self._descend(scope.bind({}), depth, stores, bounds)

    def _descend(
        self, scope: Scope, depth: int, chosen: tuple[Store, ...] | None, bounds: Bounds
    ) -> None:
        """The stores at this depth, and the loops further in. `chosen` is what `_branch` chose."""
        stores = chosen or self.stores
        scope.hoist(store.value for store in stores)
        for store, own in zip(stores, self.depths, strict=True):
            if own == depth:
                scope.store(store)
        if depth == len(self.loops):
            for load in self.prefetches:
                scope.prefetch(load)
            return
        if not chosen and self.interior and self.interior.is_a_range(self.loops, depth):
            return self._split(scope, self.interior, depth, bounds)
        for inner in scope.steps(self.loops[depth], *bounds.get(depth, ())):
            if chosen:
                self._descend(inner, depth + 1, chosen, bounds)
            else:
                self._branch(inner, depth + 1, bounds)

    def _split(self, scope: Scope, interior: Interior, depth: int, bounds: Bounds) -> None:
        """Run the loop at this depth in three parts, so that no step has to choose."""
        plan = self.loops[depth]
        start, stop = bounds.get(depth, (0, scope.position(plan.index.extent)))
        first, last = interior.range(scope, plan, start, stop)
        with loop(first, last, plan.width) as i:
            span = VectorSpan(plan.index, plan.width, None, plan.alignment)
            self._descend(scope.bind({plan.index: i}, span), depth + 1, interior.stores, bounds)
        with loop((first <= start).to(s64), 2) as side:  # both sides share their code
            ends = select(side < 1, word(start), last), select(side < 1, first, word(stop))
            for inner in scope.steps(plan, *ends):
                self._descend(inner, depth + 1, self.stores, bounds)


def store_at(view: TensorView, field: Field, at: At) -> Store:
    return Store.at(stored(view)[at], field[at])


def plan_fields(results: Sequence[tuple[TensorView, Field]], target: Target) -> LoopNest:
    """One kernel that writes fields of one shape to memory."""
    first, _ = results[0]
    at = tuple(map(Index, first.shape))
    return plan_loop_nest(at, [store_at(view, field, at) for view, field in results], target)


def plan_loop_nest(indices: Sequence[Index], stores: Sequence[Store], target: Target) -> LoopNest:
    """One kernel that makes the stores at every value of the indices."""
    space = IterationSpace(stores)
    return plan_arranged(arrange_indices(indices, space, target), space, target)


def plan_arranged(
    order: Sequence[Index], space: IterationSpace, target: Target, statistics: int = 0
) -> LoopNest:
    """The last `statistics` stores vary only with the first few indices of `order`."""
    loops, reductions = choose_loops(order, space, target)
    count = len(space.stores) - statistics
    depths = [len(order)] * count + [len(store.to.indices) for store in space.stores[count:]]
    interior = None if statistics else find_interior(loops, space)
    stores, row_cache_bytes = (space.stores, 0) if interior else with_row_cache(loops, space.stores)
    return LoopNest(
        loops=loops,
        reductions=reductions,
        stores=stores,
        depths=tuple(depths),
        interior=interior,
        row_cache_bytes=row_cache_bytes,
        chunks=choose_chunks(loops, space, min(depths)),
        prefetches=next_row_loads(loops, space, target),
    )

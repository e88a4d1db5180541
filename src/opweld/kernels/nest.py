"""The general kernel: a nest of loops around any formula.

Pointwise chains, reductions, normalisations, pooling and gathers are all this one kernel. Whatever
the inner loops would not change is computed before them, and that includes reductions: so a row's
mean, its variance and its normalised elements are three short loops inside the loop over rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opweld.formula.expr import Load
from opweld.formula.field import Field, stored
from opweld.jit.control import when
from opweld.jit.target import Target
from opweld.jit.values import Int, Val, smaller
from opweld.kernels.axes import Space, as_load
from opweld.kernels.interior import Interior, find_interior
from opweld.kernels.lookahead import next_row
from opweld.kernels.looping import arrange, choose_loops, choose_tasks
from opweld.kernels.reuse import reusing
from opweld.kernels.scope import Folding, Loop, Scope, Store
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Index, ceil_div, product, unflatten
from opweld.tensor.memory import Buffer, Place


@dataclass(frozen=True)
class Nest(Kernel):
    loops: tuple[Loop, ...]
    folds: tuple[Folding, ...]
    stores: tuple[Store, ...]
    # How many loops lie around each store: all, or fewer for a statistic of each row.
    depths: tuple[int, ...]
    interior: Interior | None
    scratch: Dim
    # A task is one value of each loop before `cut`, and `chunk` values of that loop.
    cut: int | None
    chunk: Dim
    ahead: tuple[Load, ...]  # what the innermost loop fetches for the next row

    @property
    def _grid(self) -> list[Dim]:
        extents = [loop.index.extent for loop in self.loops[: min(self.depths)]]
        if self.cut is None:
            return [dims.minimum(product(extents), 1)]
        pieces = ceil_div(extents[self.cut], self.chunk)
        return [*extents[: self.cut], pieces * dims.minimum(product(extents[self.cut + 1 :]), 1)]

    @property
    def tasks(self) -> Dim:
        return product(self._grid)

    @property
    def scratch_bytes(self) -> Dim:
        return self.scratch

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        def spell(loops: Sequence[Loop]) -> str:
            return " x ".join(f"{p.index.extent}" + f"/{p.width}" * (p.width > 1) for p in loops)

        folds = " and ".join(spell(fold.loops) for fold in self.folds)
        return f"loops {spell(self.loops) or 1}" + f", folding {folds}" * bool(folds)

    def emit(self, frame: Frame, task: Val) -> None:
        scope = Scope(frame, self.folds)
        if self.cut is None:
            return self._branch(scope, 0)
        *outer, piece = unflatten(task, [frame.value(size) for size in self._grid])
        at = {loop.index: i for loop, i in zip(self.loops, outer, strict=False)}
        chunk, extent = frame.value(self.chunk), frame.value(self.loops[self.cut].index.extent)
        self._branch(scope.bind(at), self.cut, piece * chunk, smaller((piece + 1) * chunk, extent))

    def _branch(self, scope: Scope, depth: int, *bounds: Int) -> None:
        """Go on with the general stores, and in the interior with its own."""
        if self.interior is None or depth < self.interior.depth:
            return self._descend(scope, depth, None, *bounds)
        inside = scope.none_negative(self.interior.margins)
        outside = not inside if isinstance(inside, bool) else ~inside
        for condition, stores in ((inside, self.interior.stores), (outside, self.stores)):
            if condition is not False:
                with when(condition):
                    self._descend(scope.bind({}), depth, stores, *bounds)

    def _descend(
        self, scope: Scope, depth: int, chosen: tuple[Store, ...] | None, *bounds: Int
    ) -> None:
        """The stores at this depth, and the loops further in."""
        stores = chosen or self.stores
        scope.hoist(store.value for store in stores)
        for store, own in zip(stores, self.depths, strict=True):
            if own == depth:
                scope.store(store)
        for load in self.ahead if depth == len(self.loops) else ():
            scope.prefetch(load)
        for inner in scope.steps(self.loops[depth], *bounds) if depth < len(self.loops) else ():
            if chosen:
                self._descend(inner, depth + 1, chosen)
            else:
                self._branch(inner, depth + 1)


def plan_fields(results: Sequence[tuple[Place, Field]], target: Target) -> Nest:
    """One kernel that writes fields of one shape to their places."""
    at = tuple(map(Index, results[0][0].shape))
    return plan_nest(at, [store_at(place, field, at) for place, field in results], target)


def store_at(place: Place, field: Field, at: tuple[Dim, ...]) -> Store:
    return Store(as_load(stored(place)[at]), field[at])


def plan_nest(indices: Sequence[Index], stores: Sequence[Store], target: Target) -> Nest:
    """One kernel that makes the stores at every value of the indices."""
    space = Space(stores)
    return plan_arranged(arrange(indices, space, target), space, target)


def plan_arranged(order: Sequence[Index], space: Space, target: Target, early: int = 0) -> Nest:
    """The last `early` stores vary only with the first few indices of `order`."""
    looping = choose_loops(order, space, target)
    loops, count = looping.loops, len(space.stores) - early
    depths = [len(order)] * count + [len(store.to.indices) for store in space.stores[count:]]
    interior = None if early else find_interior(loops, space)
    stores, scratch = (space.stores, 0) if interior else reusing(loops, space.stores)
    cut, chunk = choose_tasks(loops, space, min(depths))
    ahead = next_row(loops, space, target)
    return Nest(loops, looping.folds, stores, tuple(depths), interior, scratch, cut, chunk, ahead)

"""Kernels whose steps must run in order. Scatters and running sums are the same nest.

Tasks share out the indices that are independent. Within a task the ordered indices run one value at
a time, and each step is a vectorised sweep that may read what earlier steps wrote. So, unlike in
the general kernel, no load is moved out of a step.
"""

from dataclasses import dataclass

from opweld.formula.expr import TRUE, ZERO
from opweld.formula.field import Field, guarded, stored
from opweld.formula.operators import call, where
from opweld.ir.graph import Node, Value
from opweld.jit.control import when
from opweld.jit.target import Target
from opweld.jit.values import Val
from opweld.kernels.axes import as_load
from opweld.kernels.planning import Declined
from opweld.kernels.recurrent import plan_recurrence
from opweld.kernels.region import Region, Steps
from opweld.kernels.scope import Loop, Scope, Store
from opweld.kernels.top_k import plan_top_k
from opweld.ops.ordering import TopK
from opweld.ops.scan import Cumulative, Recurrence
from opweld.ops.scatter import Scatter
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor.dims import Dim, Index, product, unflatten
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, Place


@dataclass(frozen=True)
class Serial(Kernel):
    independent: tuple[Index, ...]
    ordered: tuple[Index, ...]
    sweep: Loop
    stores: tuple[Store, ...]

    @property
    def tasks(self) -> Dim:
        return product(index.extent for index in self.independent)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        steps = product(index.extent for index in self.ordered)
        width = self.sweep.index.extent
        return f"{self.tasks} x {steps} steps in order, each over {width}"

    def emit(self, frame: Frame, task: Val) -> None:
        at = unflatten(task, [frame.value(index.extent) for index in self.independent])
        self._descend(Scope(frame).bind(dict(zip(self.independent, at, strict=True))), 0)

    def _descend(self, scope: Scope, depth: int) -> None:
        if depth < len(self.ordered):
            for inner in scope.steps(Loop(self.ordered[depth])):
                self._descend(inner, depth + 1)
            return
        for inner in scope.steps(self.sweep):
            for store in self.stores:
                _store(inner, store)


def _store(scope: Scope, store: Store) -> None:
    """A position that comes from data is the same in every lane, and the lanes lie side by side."""
    guard, shift = store.to.args
    if guard is TRUE and shift is ZERO:
        return scope.store(store)
    lanes, mask = (scope.span.lanes, scope.span.mask) if scope.span else (1, None)
    value, pointer = scope[store.value].splat(lanes), scope.pointer(store.to) + scope[shift]
    with when(scope[guard]):
        pointer.store(value, mask)


def plan_serial(region: Region, steps: Steps) -> bool:
    if not region.of_kind(*_PLANNERS):
        return False
    if len(region.nodes) > 1:
        raise Declined("an op whose steps run in order takes no post-ops")
    (node,) = region.nodes
    next(plan for kind, plan in _PLANNERS.items() if isinstance(node.op, kind))(node, steps)
    return True


def _plan_scatter(node: Node, steps: Steps) -> None:
    op, (src, indices, updates) = node.op, node.inputs
    assert isinstance(op, Scatter)
    dst = steps.allot(node.outputs[0], range(src.rank))
    steps.copy(steps.place(src), dst)
    at = tuple(map(Index, updates.shape))
    to = op.destination(at, _field(indices, steps), src.shape)
    old, new = stored(dst).checked(to, op.complaint(src.shape)), _field(updates, steps)[at]
    store = Store(as_load(old), new if op.reduction == "none" else call(op.reduction, old, new))
    # Whole rows move as vectors, unless the position changes along them.
    rows = bool(at) and to[-1] is at[-1] and not any(at[-1] in x.indices for x in old.args)
    loop = _across(at[-1], steps.target) if rows else Loop(Index(1))
    steps.kernels.append(Serial((), at[:-1] if rows else at, loop, (store,)))


def _plan_cumulative(node: Node, steps: Steps) -> None:
    op, (src,) = node.op, node.inputs
    assert isinstance(op, Cumulative)
    axis, at = op.axis % src.rank, tuple(map(Index, src.shape))
    totals = Place.temporary(Layout(src.shape, src.dtype.wide))  # so that only results round
    dst = Place.temporary(Layout(src.shape, src.dtype)) if totals.dtype is not src.dtype else totals
    steps.places[node.outputs[0]] = dst
    field, term = stored(totals), _field(src, steps)[at]
    before = (*at[:axis], at[axis] - 1, *at[axis + 1 :])
    begun = field.contains(before)
    total = where(begun, call(op.fold, guarded(field[before], begun), term), term)
    stores = tuple(Store(as_load(stored(p)[at]), total) for p in dict.fromkeys([totals, dst]))
    others = at[:axis] + at[axis + 1 :]
    if axis == src.rank - 1:
        kernel = Serial(others, (at[axis],), Loop(Index(1)), stores)
    else:
        kernel = Serial(others[:-1], (at[axis],), _across(at[-1], steps.target), stores)
    steps.kernels.append(kernel)


def _field(value: Value, steps: Steps) -> Field:
    return stored(steps.strided(value))


def _across(index: Index, target: Target) -> Loop:
    return Loop(index, target.lanes, target.lanes)


_PLANNERS = {
    Scatter: _plan_scatter,
    Cumulative: _plan_cumulative,
    Recurrence: plan_recurrence,
    TopK: plan_top_k,
}

"""Plan a scatter: copy the tensor, and then apply the updates in order, as one task."""

from opweld.formula.expr import as_load
from opweld.formula.field import stored
from opweld.formula.operators import call
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import SequentialNest, only_node
from opweld.ops.scatter import Scatter
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Index


def plan_scatter(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, Scatter)):
        return None
    op, (src, indices, updates), lanes = node.op, node.inputs, context.target.lanes
    assert isinstance(op, Scatter)
    dst = context.allocate(node.outputs[0], range(src.rank))
    at = tuple(map(Index, updates.shape))
    to = op.destination(at, stored(context.strided(indices)), src.shape)
    old = as_load(stored(dst).checked(to, op.complaint(src.shape)))
    new = stored(context.strided(updates))[at]
    store = Store(old, new if op.reduction == "none" else call(op.reduction, old, new))
    # Whole rows move as vectors, unless the position that comes from data changes along them.
    if at and to[-1] is at[-1] and at[-1] not in old.guard.indices | old.shift.indices:
        ordered, inner = at[:-1], Loop(at[-1], width=lanes, tail=lanes)
    else:
        ordered, inner = at, Loop(Index(1))
    update = SequentialNest(independent=(), ordered=ordered, inner=inner, stores=(store,))
    return [*context.plan_copy(context.view(src), dst), update]

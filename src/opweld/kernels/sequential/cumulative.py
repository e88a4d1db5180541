"""Plan a cumulative sum or product (a prefix scan): each element is the last total and one term."""

from opweld.formula.field import guarded, stored
from opweld.formula.operators import call, where
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import SequentialNest, only_node
from opweld.ops.scan import Cumulative
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Index
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView


def plan_cumulative(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, Cumulative)):
        return None
    op, (src,), lanes = node.op, node.inputs, context.target.lanes
    assert isinstance(op, Cumulative)
    axis, at = op.axis % src.rank, tuple(map(Index, src.shape))
    # The totals are also kept in the wide type, if that is another, so that only results round.
    dtypes = dict.fromkeys([src.dtype.wide, src.dtype])
    copies = {dtype: TensorView.temporary(Layout(src.shape, dtype)) for dtype in dtypes}
    context.views[node.outputs[0]] = copies[src.dtype]
    totals, term = stored(copies[src.dtype.wide]), stored(context.strided(src))[at]
    before = (*at[:axis], at[axis] - 1, *at[axis + 1 :])
    begun = totals.contains(before)
    total = where(begun, call(op.fold, guarded(totals[before], begun), term), term)
    stores = tuple(Store.at(stored(view)[at], total) for view in copies.values())
    others = at[:axis] + at[axis + 1 :]
    if axis == src.rank - 1:
        independent, inner = others, Loop(Index(1))
    else:
        independent, inner = others[:-1], Loop(at[-1], width=lanes, tail=lanes)
    return [
        SequentialNest(independent=independent, ordered=(at[axis],), inner=inner, stores=stores)
    ]

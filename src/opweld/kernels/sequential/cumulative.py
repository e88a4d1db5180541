"""A cumulative sum or product (a prefix scan): each element is the last total and one term.

Along the last axis the total stays in a register. Along any other, whole rows are combined as
vectors.
"""

from dataclasses import dataclass

from opweld.formula.expr import Expr, Fold, Load, as_load
from opweld.formula.field import guarded, stored
from opweld.formula.operators import call, where
from opweld.jit.control import Var, loop
from opweld.jit.values import Val
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.primitives import PRIMITIVES
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import SequentialNest, only_node
from opweld.ops.scan import Cumulative
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, minimum, product, unflatten
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView


@dataclass(frozen=True, kw_only=True)
class RowScan(Kernel):
    rows: tuple[Index, ...]
    position: Index
    fold: Fold
    term: Expr
    to: Load

    @property
    def tasks(self) -> Dim:
        return product(index.extent for index in self.rows) * minimum(self.position.extent, 1)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.to.buffer,)

    def describe(self) -> str:
        return f"scans of {product(i.extent for i in self.rows)} rows of {self.position.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        at = unflatten(task, [frame.value(index.extent) for index in self.rows])
        row = Emitter(frame).bind(dict(zip(self.rows, at, strict=True)))
        total = Var((first := row.bind({self.position: 0}))[self.term])
        first.pointer(self.to).store(total.value)
        with loop(1, frame.value(self.position.extent)) as i:
            step = row.bind({self.position: i})
            total.value = PRIMITIVES[self.fold](total.value, step[self.term])
            step.pointer(self.to).store(total.value)


def plan_cumulative(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, Cumulative)):
        return None
    op, (src,), lanes = node.op, node.inputs, context.target.lanes
    assert isinstance(op, Cumulative)
    axis, at = op.axis % src.rank, tuple(map(Index, src.shape))
    term, others = stored(context.strided(src))[at], at[:axis] + at[axis + 1 :]
    copies = {src.dtype: context.allocate(node.outputs[0], range(src.rank))}
    if all(size == 1 for size in src.shape[axis + 1 :]):
        to = as_load(stored(copies[src.dtype])[at])
        return [RowScan(rows=others, position=at[axis], fold=op.fold, term=term, to=to)]
    # The totals are also kept in the wide type, if that is another, so that only results round.
    wide = src.dtype.wide
    totals = stored(copies.setdefault(wide, TensorView.temporary(Layout(src.shape, wide))))
    before = (*at[:axis], at[axis] - 1, *at[axis + 1 :])
    begun = totals.contains(before)
    total = where(begun, call(op.fold, guarded(totals[before], begun), term), term)
    stores = tuple(Store.at(stored(view)[at], total) for view in copies.values())
    inner = Loop(at[-1], width=lanes, tail=lanes)
    return [
        SequentialNest(independent=others[:-1], ordered=(at[axis],), inner=inner, stores=stores)
    ]

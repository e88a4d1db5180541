"""Plan a Pad whose borders copy the tensor's own elements.

    copy the tensor into the middle of the result
    for each padded axis, from the last:   fill its two borders from what is there already

So whole rows move as vectors, and only the borders of the last axis are gathered.
"""

from functools import partial

from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import At, Field, stored
from opweld.kernels.context import PlanContext
from opweld.kernels.loopnest.kernel import plan_fields
from opweld.kernels.region import Region
from opweld.ops.padding import Pad
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim
from opweld.tensor.dtypes import s64
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView


def plan_borders(region: Region, context: PlanContext) -> list[Kernel] | None:
    op = (node := region.nodes[0]).op
    if not isinstance(op, Pad) or op.mode == "constant" or len(region.nodes) > 1:
        return None
    src = context.strided(node.inputs[0])
    dst = context.allocate(node.outputs[0], src.layout.order)
    starts, sizes = list(op.before), list(src.shape)

    def part(axis: int, start: Dim, size: Dim) -> TensorView:
        starts[axis], sizes[axis] = start, size
        return dst.viewed(dst.layout.sliced(starts, tuple(sizes)))

    kernels = context.plan_copy(src, dst.viewed(dst.layout.sliced(starts, src.shape)))
    for axis in reversed(dst.layout.order):
        before, size, after = op.before[axis], src.shape[axis], op.after[axis]
        filled = stored(part(axis, before, size))
        for start, count in ((0, before), (before + size, after)):
            if count != 0:
                table = TensorView.temporary(Layout([count], s64))
                sources = Field([count], partial(_source, op, axis, size, start))
                context.define([plan_fields([(table, sources)], context.target)])
                border = _picked(filled, axis, stored(table))
                kernels.append(plan_fields([(part(axis, start, count), border)], context.target))
        part(axis, 0, dst.shape[axis])
    return kernels


def _source(op: Pad, axis: int, size: Dim, start: Dim, at: At) -> Expr:
    return as_expr(op.source(start + at[0], size, op.before[axis], op.after[axis]))


def _picked(src: Field, axis: int, table: Field) -> Field:
    shape = (*src.shape[:axis], *table.shape, *src.shape[axis + 1 :])
    return Field(shape, lambda at: src[(*at[:axis], table[(at[axis],)], *at[axis + 1 :])])

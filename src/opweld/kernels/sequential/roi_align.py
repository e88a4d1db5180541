"""RoiAlign, whose loops over samples have bounds that come from data.

parallel for each box, and each row of its bins:                     a task
    for each bin of the row:
        for each few vectors of channels:                            src is channels-last
            for each row of samples, and each column:
                fold the sample into the accumulator
            store the accumulator
"""

from dataclasses import dataclass

from opweld.formula.expr import Expr, Fold, Placeholder
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop
from opweld.jit.values import Val
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.primitives import PRIMITIVES
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.roi_align import RoiAlign
from opweld.ops.window import channels_last
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, unflatten
from opweld.tensor.dtypes import s64
from opweld.tensor.memory import Buffer

VECTORS = 4  # of channels, which share the arithmetic of a sample's position and weights
_ROW_STEP, _COLUMN_STEP = (Placeholder(s64, (), name) for name in ("row step", "column step"))


@dataclass(frozen=True, kw_only=True)
class BoxPooling(Kernel):
    box: Index
    row: Index
    column: Index
    channels: Loop
    counts: tuple[Expr, Expr]  # of the rows and the columns of samples
    fold: Fold
    initial: Expr
    sample: Expr
    folded: Expr  # the placeholder that `store` reads
    store: Store

    @property
    def tasks(self) -> Dim:
        return self.box.extent * self.row.extent

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.store.to.buffer,)

    def describe(self) -> str:
        bins = f"{self.row.extent} x {self.column.extent} bins"
        return f"{self.box.extent} boxes of {bins}, each over {self.channels.index.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        box, row = unflatten(task, [frame.value(index.extent) for index in (self.box, self.row)])
        for in_bin in Emitter(frame).bind({self.box: box, self.row: row}).steps(Loop(self.column)):
            in_bin.hoist([*self.counts, self.initial, self.sample])
            for in_channels in in_bin.steps(self.channels):
                in_channels.given(self.folded, self._pool(in_channels)).store(self.store)

    def _pool(self, scope: Scope) -> Val:
        rows, columns = (scope[count] for count in self.counts)
        with block():
            total = Var(scope[self.initial].splat(scope.lanes))
            with loop(0, rows) as i:
                in_row = scope.given(_ROW_STEP, i)
                in_row.hoist([self.sample])
                with loop(0, columns) as j:
                    sample = in_row.given(_COLUMN_STEP, j)[self.sample]
                    total.value = PRIMITIVES[self.fold](total.value, sample)
            return total.value


def plan_roi_align(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, RoiAlign)):
        return None
    op, (src, boxes, images), (dst,) = node.op, node.inputs, node.outputs
    assert isinstance(op, RoiAlign)
    order, lanes = channels_last("NCX", src.rank), context.target.lanes
    pixels = stored(context.contiguous_along(context.view(src), order))
    box, channel, row, column = at = tuple(map(Index, dst.shape))
    pooled = op.bin(at, pixels, stored(context.strided(boxes)), stored(context.strided(images)))
    folded, (rows, columns) = Placeholder(dst.dtype.wide, (), "folded"), pooled.axes
    return [
        BoxPooling(
            box=box,
            row=row,
            column=column,
            channels=Loop(channel, width=VECTORS * lanes, tail=lanes),
            counts=(rows.count, columns.count),
            fold=pooled.fold,
            initial=pooled.initial,
            sample=pooled.sample((_ROW_STEP, _COLUMN_STEP)),
            folded=folded,
            store=Store.at(stored(context.allocate(dst, order))[at], pooled.finished(folded)),
        )
    ]

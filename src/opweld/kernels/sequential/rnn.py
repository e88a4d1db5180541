"""A recurrent layer (RNN, GRU or LSTM), with all its time steps in one kernel.

    parallel for each direction, and each block of batch rows:           a task
        for each time step:
            gates = state @ packed weights                               the micro-kernel
            state = cell(gates, input projection, state)                 the cell's formula

A GRU may alternate those two stages twice. The input projections are an ordinary GEMM beforehand.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import Field, stored
from opweld.formula.operators import where
from opweld.jit.control import block, loop, when, word
from opweld.jit.values import Int, Val, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.microkernel.brgemm import Dot, Strip, Tile
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.scan import Recurrence, row
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, product, unflatten
from opweld.tensor.dtypes import f32
from opweld.tensor.layout import Factor, Layout
from opweld.tensor.memory import Buffer, TensorView

MR, VECTORS = 4, 3  # of a tile: with a row of weights and a splat, 16 registers
GEMV_PANELS = 3  # a single row takes this many at once, to hide the latency of a multiply-add


@dataclass(frozen=True)
class _Panels(Strip):
    """Neighbouring panels as one wide one."""

    def row(self, dot: Dot, first: Int, k: int, columns: Sequence[int]) -> list[Val]:
        own = (Strip([start], self.step) for start in self.starts)
        return [x for panel in own for x in panel.row(dot, first, k, columns[:VECTORS])]


@dataclass(frozen=True)
class GateProduct:
    """to = a @ weights, for each batch row. Each load is of the first element."""

    to: Load
    a: Load
    weights: Load
    panels: Dim


@dataclass(frozen=True, kw_only=True)
class RecurrentLayer(Kernel):
    run: Index  # the direction
    time: Index
    batch: Index
    units: Loop
    stages: tuple[GateProduct | tuple[Store, ...], ...]  # of one step
    rows: Dim  # in a task
    lanes: int

    @property
    def tasks(self) -> Dim:
        return self.run.extent * ceil_div(self.batch.extent, self.rows)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        stores = ([stage] if isinstance(stage, GateProduct) else stage for stage in self.stages)
        return tuple(store.to.buffer for stage in stores for store in stage)

    @property
    def operations(self) -> Dim:
        panels = sum(stage.panels for stage in self.stages if isinstance(stage, GateProduct))
        indices = self.run, self.time, self.batch, self.units.index
        return 2 * product(index.extent for index in indices) * panels * VECTORS * self.lanes

    def describe(self) -> str:
        sizes = f"{self.run.extent} x {self.batch.extent} x {self.units.index.extent}"
        return f"recurrence of {self.time.extent} steps, each over {sizes}"

    def emit(self, frame: Frame, task: Val) -> None:
        run, part = unflatten(task, [None, frame.value(ceil_div(self.batch.extent, self.rows))])
        first = part * frame.value(self.rows)
        last = smaller(first + frame.value(self.rows), frame.value(self.batch.extent))
        for step in Emitter(frame).bind({self.run: run}).steps(Loop(self.time)):
            for stage in self.stages:
                if isinstance(stage, GateProduct):
                    self._multiply(stage, step, first, last)
                    continue
                with loop(first, last) as number:
                    for units in step.bind({self.batch: number}).steps(self.units):
                        for store in stage:
                            units.store(store)

    def _multiply(self, stage: GateProduct, step: Scope, first: Val, last: Val) -> None:
        panels, odd = step.position(stage.panels), (word(step.at[self.time]) & 1).equals(1)

        def alternating(panel: Val, count: int) -> Val:
            """Odd steps go through the panels backward, so each starts on those still in cache."""
            return select(odd, panels - count - panel, panel)

        with when((last - first).equals(1)), loop(0, panels, GEMV_PANELS) as panel:
            rows = [step.bind({self.batch: first})]
            self._tile(stage, rows, alternating(panel, GEMV_PANELS), GEMV_PANELS)
        with when(last - first > 1), loop(0, panels) as panel, loop(first, last, MR) as top:
            rows = [step.bind({self.batch: smaller(top + i, last - 1)}) for i in range(MR)]
            self._tile(stage, rows, alternating(panel, 1), 1)

    def _tile(self, stage: GateProduct, rows: Sequence[Scope], panel: Val, panels: int) -> None:
        width, depth = VECTORS * self.lanes, rows[0].position(self.units.index.extent)
        weights = rows[0].pointer(stage.weights)
        a = Strip([scope.pointer(stage.a) for scope in rows], 1)
        b = _Panels([weights + (panel + n) * (depth * width) for n in range(panels)], width)
        with block():
            sums = Tile(Dot(), len(rows), [self.lanes] * (VECTORS * panels))
            sums.add_products(a, b, depth)
            for i, j, total in sums:
                (rows[i].pointer(stage.to) + (panel * width + j)).store(total.value)


def plan_rnn(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, Recurrence)):
        return None
    op, (result,), lanes = node.op, node.outputs, context.target.lanes
    assert isinstance(op, Recurrence)
    run, time, batch, _, unit = map(Index, node.inputs[0].shape)
    inputs, extra, active = (row(stored(context.strided(node.inputs[at])), run) for at in (0, 2, 4))
    dst = context.views[result] = TensorView.temporary(Layout(result.shape, f32))
    initial = context.view(node.inputs[3])
    strides = dst.layout.strides[:1] + dst.layout.strides[2:]
    start = context.plan_copy(initial, dst.viewed(dst.layout.restrided(initial.shape, strides)))
    stages: list[GateProduct | tuple[Store, ...]] = []

    def store(targets: Sequence[Expr], values: Sequence[Expr]) -> None:
        stages.append(tuple(map(Store.at, targets, values)))

    def rows_of(length: Dim) -> Field:
        return row(
            stored(TensorView.temporary(Layout([run.extent, batch.extent, length], f32))),
            run,
            batch,
        )

    def times(vector: Field, gates: range) -> list[Field]:
        if not isinstance(vector[unit,], Load):  # or the product would compute it many times
            vector, formula = rows_of(unit.extent), vector
            store([vector[unit,]], [formula[unit,]])
        weights = _packed(context.strided(node.inputs[1]), gates, context)
        sums = rows_of(weights.layout.padded_shape[-1])
        to, a, b = map(as_load, (sums[0,], vector[0,], stored(weights)[run, 0, 0]))
        stages.append(GateProduct(to, a, b, sums.shape[0] // (VECTORS * lanes)))
        return [_part(sums, number * unit.extent, unit.extent) for number in range(len(gates))]

    states = row(stored(dst), run).transpose((0, 2, 1, 3))
    old, new = row(states, time, batch), row(states, time + 1, batch)
    made = op.step(row(inputs, time, batch), extra, old, times)
    values = [where(active[time, batch], x[unit,], old[n, unit]) for n, x in enumerate(made)]
    store([new[n, unit] for n in range(len(made))], values)
    rows = maximum(ceil_div(batch.extent, ceil_div(context.threads, maximum(run.extent, 1))), 1)
    units = Loop(unit, width=2 * lanes, tail=lanes)
    layer = RecurrentLayer(
        run=run, time=time, batch=batch, units=units, stages=tuple(stages), rows=rows, lanes=lanes
    )
    return [*start, layer]


def _packed(weights: TensorView, gates: range, context: PlanContext) -> TensorView:
    """For each run, the matrices of some gates side by side, in panels."""
    (runs, _, units, _), width = weights.shape, VECTORS * context.target.lanes
    own = weights.layout.sliced([0, gates.start, 0, 0], (runs, len(gates), units, units))
    joined = TensorView.temporary(Layout([runs, units, len(gates), units], f32))
    context.define(context.plan_copy(weights.viewed(own).transposed((0, 2, 1, 3)), joined))
    shape = runs, units, len(gates) * units
    panels = Factor(ceil_div(shape[2], GEMV_PANELS * width) * GEMV_PANELS, units * width)
    factors = [Factor(runs, product(panels))], [Factor(units, width)], [panels, Factor(width, 1)]
    packed = TensorView.temporary(Layout.of_factors(shape, f32, factors))
    context.define(context.plan_copy(joined.viewed(Layout(shape, f32)), packed))
    return packed


def _part(vector: Field, start: Dim, length: Dim) -> Field:
    return Field([length], lambda at: vector[start + at[0],])

"""The coordinates of the elements that are not zero, by stream compaction.

for each run of 64 elements:                                         all in one task
    compare them with zero, and gather the flags in one word
    for each bit that is set:
        append the element's coordinates, if there is room
fill what room is left with zeros
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, loop, when, word
from opweld.jit.lanes import each_true_lane
from opweld.jit.values import Int, Val
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.selection import NonZero
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, Shape, minimum, unflatten
from opweld.tensor.dtypes import boolean
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer

# The loop over the set bits ends with a mispredicted branch, so it gets as many as a word holds.
FLAGS_PER_STEP = 64


@dataclass(frozen=True, kw_only=True)
class Compaction(Kernel):
    shape: Shape
    scan: Loop
    is_selected: Expr
    slot: Index
    coordinates: tuple[Load, ...]

    @property
    def tasks(self) -> Dim:
        return minimum(self.slot.extent, 1)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(row.buffer for row in self.coordinates)

    def describe(self) -> str:
        return f"coordinates of {self.slot.extent} among {self.scan.index.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        scope, room, found = Emitter(frame), frame.value(self.slot.extent), Var(0)
        extents = [frame.value(size) for size in self.shape]
        for position in true_positions(scope, self.scan, self.is_selected):
            with when(found.value < room):
                self._store(scope, found.value, unflatten(position, extents))
                found.value += 1
        with loop(found.value, room) as slot:
            self._store(scope, slot, [0] * len(self.shape))

    def _store(self, scope: Scope, slot: Val, at: Sequence[Int]) -> None:
        for row, coordinate in zip(self.coordinates, at, strict=True):
            scope.bind({self.slot: slot}).pointer(row).store(word(coordinate))


def true_positions(scope: Scope, scan: Loop, condition: Expr) -> Iterator[Val]:
    """Emit a loop over the values of an index at which the condition holds, in rising order.

    As with `Scope.steps`, the caller traces its body once for each kind of step.
    """
    for step in scope.steps(scan):
        with each_true_lane(step.in_real_lanes(step[condition].splat(step.lanes))) as lane:
            yield lane + step.at[scan.index]


def plan_nonzero(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, NonZero)):
        return None
    (src,), (result,) = node.inputs, node.outputs
    dst = stored(context.allocate(result, (0, 1)))
    if src.rank == 0:
        return []
    dense = context.reordered(context.view(src), Layout(src.shape, src.dtype))
    flat = stored(dense.viewed(dense.layout.restrided([src.type.size], [1])))
    position, slot = Index(src.type.size), Index(result.shape[1])
    return [
        Compaction(
            shape=src.shape,
            scan=Loop(position, width=FLAGS_PER_STEP, tail=context.target.lanes),
            is_selected=flat[(position,)].astype(boolean),
            slot=slot,
            coordinates=tuple(as_load(dst[axis, slot]) for axis in range(src.rank)),
        )
    ]

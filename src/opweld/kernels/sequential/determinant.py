"""Determinants by Gaussian elimination with partial pivoting.

parallel for each matrix:                                            a task
    copy it, as f64                                                  to scratch memory
    for each column k:
        swap row k with the row whose entry in that column is largest
        multiply the result by that pivot
        for each later row: subtract the multiple of row k that clears its entry
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, when
from opweld.jit.lanes import first_lanes
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, const, select
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.determinant import Det
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, product, unflatten
from opweld.tensor.dtypes import f64
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class GaussianElimination(Kernel):
    batch: tuple[Index, ...]
    row: Index
    column: Index
    element: Expr
    result: Load
    lanes: int

    @property
    def tasks(self) -> Dim:
        return product(index.extent for index in self.batch)

    @property
    def scratch_bytes(self) -> Dim:
        return 8 * self.row.extent * self.row.extent

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result.buffer,)

    def describe(self) -> str:
        return f"{self.tasks} eliminations of {self.row.extent} x {self.row.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        at = unflatten(task, [frame.value(index.extent) for index in self.batch])
        scope = Emitter(frame).bind(dict(zip(self.batch, at, strict=True)))
        matrix, size = frame.scratch.cast(f64), frame.value(self.row.extent)
        with loop(0, size) as i, loop(0, size) as j:
            matrix[i * size + j] = scope.bind({self.row: i, self.column: j})[self.element]
        determinant = Var(const(1, f64))
        with loop(0, size) as k:
            corner, rest = matrix + (k * size + k), size - k  # of the part that is left
            best = _pivot_row(corner, size, rest)
            with when(best > 0):
                self._swap(corner, corner + best * size, rest)
                determinant.value = -determinant.value
            pivot = corner[0]
            determinant.value *= pivot
            with when(pivot.differs(0)), loop(1, rest) as i:
                row = corner + i * size
                self._subtract(row + 1, corner + 1, row[0] / pivot, rest - 1)
        scope.pointer(self.result).store(determinant.value)

    def _swap(self, a: Pointer, b: Pointer, count: Int) -> None:
        with self._vectors(count) as (j, mask):
            first, second = ((row + j).load(self.lanes, mask) for row in (a, b))
            (a + j).store(second, mask)
            (b + j).store(first, mask)

    def _subtract(self, row: Pointer, top: Pointer, factor: Val, count: Int) -> None:
        with self._vectors(count) as (j, mask):
            own, above = ((x + j).load(self.lanes, mask) for x in (row, top))
            (row + j).store(own - factor * above, mask)

    @contextmanager
    def _vectors(self, count: Int) -> Iterator[tuple[Val, Val]]:
        with loop(0, count, self.lanes) as j:
            yield j, first_lanes(count - j, self.lanes)


def _pivot_row(corner: Pointer, stride: Int, rows: Int) -> Val:
    """The first row whose leading entry is largest in magnitude, unless one is NaN."""
    with block():
        best = Var(0)
        with loop(1, rows) as i:
            entry = corner[i * stride]
            is_better = (abs(entry) > abs(corner[best.value * stride])) | entry.differs(entry)
            best.value = select(is_better, i, best.value)
        return best.value


def plan_determinant(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, Det)):
        return None
    (src,), (dst,) = node.inputs, node.outputs
    *batch, row, column = at = tuple(map(Index, src.shape))
    return [
        GaussianElimination(
            batch=tuple(batch),
            row=row,
            column=column,
            element=stored(context.strided(src))[at].astype(f64),
            result=as_load(stored(context.allocate(dst, range(dst.rank)))[tuple(batch)]),
            lanes=context.target.lanes,
        )
    ]

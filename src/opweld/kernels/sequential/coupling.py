"""Pairwise coupling by coordinate descent.

parallel for each row:                                               a task
    p = 1 / classes
    while an entry of Qp is far from p'Qp:                           Qp is in scratch memory
        for each class i:
            move p[i] until Qp[i] equals p'Qp
            scale p to a sum of 1, and update Qp and p'Qp
"""

from collections.abc import Callable
from dataclasses import dataclass

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, const, larger
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.coupling import MOST_SWEEPS, TOLERANCE, PairwiseCoupling
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index
from opweld.tensor.dtypes import f32
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class CoordinateDescent(Kernel):
    row: Index
    i: Index
    j: Index
    element: Expr  # Q[row, i, j]
    result: Load  # p[row, i]

    @property
    def tasks(self) -> Dim:
        return self.row.extent

    @property
    def scratch_bytes(self) -> Dim:
        return 4 * self.i.extent

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result.buffer,)

    def describe(self) -> str:
        return f"{self.row.extent} couplings of {self.i.extent} classes"

    def emit(self, frame: Frame, task: Val) -> None:
        scope, classes = Emitter(frame).bind({self.row: task}), frame.value(self.i.extent)
        p, qp = scope.bind({self.i: word(0)}).pointer(self.result), frame.scratch.cast(f32)

        def q(i: Val, j: Val) -> Val:
            return scope.bind({self.i: i, self.j: j})[self.element]

        count = word(classes).to(f32)
        with loop(0, classes) as i:
            p[i] = 1 / count
        sweeps_left = Var(MOST_SWEEPS)
        with repeat(lambda: sweeps_left.value > 0):
            pqp, error = Var(const(0, f32)), Var(const(0, f32))
            with loop(0, classes) as i:
                qp[i] = _row_times(q, i, p, classes)
                pqp.value += p[i] * qp[i]
            with loop(0, classes) as i:
                error.value = larger(abs(qp[i] - pqp.value), error.value)
            sweeps_left.value -= 1
            with when(error.value < TOLERANCE / count):
                sweeps_left.value = 0
            with when(error.value >= TOLERANCE / count), loop(0, classes) as i:
                step = (pqp.value - qp[i]) / q(i, i)
                total = 1 + step
                p[i] += step
                pqp.value = (pqp.value + step * (step * q(i, i) + 2 * qp[i])) / total / total
                with loop(0, classes) as j:
                    qp[j] = (qp[j] + step * q(i, j)) / total
                    p[j] /= total


def _row_times(matrix: Callable[[Val, Val], Val], row: Val, vector: Pointer, size: Int) -> Val:
    with block():
        total = Var(const(0, f32))
        with loop(0, size) as j:
            total.value += matrix(row, j) * vector[j]
        return total.value


def plan_coupling(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, PairwiseCoupling)):
        return None
    row, i, j = map(Index, node.inputs[0].shape)
    element = stored(context.strided(node.inputs[0]))[row, i, j]
    result = as_load(stored(context.allocate(node.outputs[0], (0, 1)))[row, i])
    return [CoordinateDescent(row=row, i=i, j=j, element=element, result=result)]

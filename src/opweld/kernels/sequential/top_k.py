"""Top-k by heap selection.

parallel for each row:                                               a task
    build a heap of the row's positions                              in scratch memory
    k times: store the top, and sift down the last entry in its place
"""

from dataclasses import dataclass

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, repeat, when
from opweld.jit.values import Int, Val, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.ordering import TopK
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, product, unflatten
from opweld.tensor.dtypes import s64
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView


@dataclass(frozen=True, kw_only=True)
class HeapTopK(Kernel):
    rows: tuple[Index, ...]
    position: Index
    rank: Index
    element: Expr
    values: Load
    indices: Load
    largest: bool

    @property
    def tasks(self) -> Dim:
        return product(index.extent for index in self.rows)

    @property
    def scratch_bytes(self) -> Dim:
        return 8 * (self.position.extent + 1)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.values.buffer, self.indices.buffer

    def describe(self) -> str:
        return f"{self.tasks} heaps of {self.position.extent}, taking {self.rank.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        at = unflatten(task, [frame.value(index.extent) for index in self.rows])
        scope = Emitter(frame).bind(dict(zip(self.rows, at, strict=True)))
        heap, size = frame.scratch.cast(s64), frame.value(self.position.extent)
        with loop(0, size) as i:
            heap[i] = i
        with loop(0, size // 2) as i:
            self._sift_down(scope, size // 2 - 1 - i, size - 1)
        with loop(0, frame.value(self.rank.extent)) as i:
            best, result = heap[0], scope.bind({self.rank: i})
            result.pointer(self.values).store(self._at(scope, best))
            result.pointer(self.indices).store(best)
            heap[0] = heap[size - 1 - i]
            with when(i < size - 1):
                self._sift_down(scope, 0, size - 2 - i)

    def _at(self, scope: Scope, position: Val) -> Val:
        return scope.bind({self.position: position})[self.element]

    def _precedes(self, scope: Scope, i: Val, j: Val) -> Val:
        a, b = self._at(scope, i), self._at(scope, j)
        high, low = (a, b) if self.largest else (b, a)
        tied = a.equals(b) | (a.differs(a) & b.differs(b))
        return select(tied, i < j, (high > low) | high.differs(high))

    def _sift_down(self, scope: Scope, start: Int, last: Int) -> None:
        """Move an entry down until it precedes its children. `last` ends the heap."""
        heap = scope.frame.scratch.cast(s64)
        with block():
            parent, previous = Var(start), Var(start)
            with repeat(lambda: parent.value.differs(previous.value)):
                best = previous.value = parent.value
                for offset in (1, 2):
                    child = smaller(2 * parent.value + offset, last)
                    better = self._precedes(scope, heap[child], heap[best])
                    best = select(better & (2 * parent.value + offset <= last), child, best)
                heap[parent.value], heap[best] = heap[best], heap[parent.value]
                parent.value = best


def plan_top_k(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, TopK)):
        return None
    op, (src,) = node.op, node.inputs
    assert isinstance(op, TopK)
    axis, at, rank = op.axis % src.rank, tuple(map(Index, src.shape)), Index(op.k)
    results = []
    for value in node.outputs:
        context.views[value] = TensorView.temporary(Layout(value.shape, value.dtype))
        results.append(as_load(stored(context.views[value])[(*at[:axis], rank, *at[axis + 1 :])]))
    rows, element = at[:axis] + at[axis + 1 :], stored(context.strided(src))[at]
    values, indices = results
    return [
        HeapTopK(
            rows=rows,
            position=at[axis],
            rank=rank,
            element=element,
            values=values,
            indices=indices,
            largest=op.largest,
        )
    ]

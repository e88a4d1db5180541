"""Binary search in sorted rows.

parallel for each row, and each block of its queries:                a task
    for each query:
        halve the range that holds the answer until one position is left, with no branch on data
"""

from dataclasses import dataclass

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, loop, repeat, when, word
from opweld.jit.values import Val, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.ordering import SearchSorted
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, unflatten
from opweld.tensor.memory import Buffer

QUERIES_PER_TASK = 256  # each takes tens of nanoseconds, so a task takes a few microseconds


@dataclass(frozen=True, kw_only=True)
class BinarySearch(Kernel):
    row: Index
    position: Index
    query: Index
    is_passed: Expr  # whether the element at `position` is at most the query
    result: Load

    @property
    def tasks(self) -> Dim:
        return self.row.extent * self._blocks

    @property
    def _blocks(self) -> Dim:
        return ceil_div(self.query.extent, QUERIES_PER_TASK)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result.buffer,)

    def describe(self) -> str:
        return f"{self.row.extent} x {self.query.extent} searches among {self.position.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        row, block = unflatten(task, [frame.value(self.row.extent), frame.value(self._blocks)])
        first, size = block * QUERIES_PER_TASK, word(frame.value(self.position.extent))
        with loop(first, smaller(first + QUERIES_PER_TASK, frame.value(self.query.extent))) as i:
            scope = Emitter(frame).bind({self.row: row, self.query: i})
            passed, unknown = Var(0), Var(size)
            with when(size > 0), repeat(lambda: unknown.value > 0):
                probe = passed.value + (unknown.value - 1) // 2
                is_passed = scope.bind({self.position: probe})[self.is_passed]
                passed.value = select(is_passed, probe + 1, passed.value)
                unknown.value //= 2
            scope.pointer(self.result).store(passed.value)


def plan_binary_search(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, SearchSorted)):
        return None
    src, queries = (stored(context.strided(value)) for value in node.inputs)
    dst = stored(context.allocate(node.outputs[0], (0, 1)))
    (row, query), position = map(Index, dst.shape), Index(src.shape[1])
    return [
        BinarySearch(
            row=row,
            position=position,
            query=query,
            is_passed=src[row, position] <= queries[row, query],
            result=as_load(dst[row, query]),
        )
    ]

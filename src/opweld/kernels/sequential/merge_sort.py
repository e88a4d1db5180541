"""A stable lexicographic sort of rows, by bottom-up merge sort.

list each row's number with the key of its first element             all in one task
for runs of 1, 2, 4, ... entries:
    merge each pair of runs into the other half of scratch memory
store the row numbers, and whether each row differs from the one before

An entry carries its key, so a merge reads the rows themselves only to break ties.
"""

from dataclasses import dataclass
from functools import partial

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.values import Int, Val, larger
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.entries import KeyedEntry, sorted_entries
from opweld.kernels.sequential.kernel import only_node
from opweld.kernels.sequential.sort_key import sort_key
from opweld.ops.ordering import SortRows
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, minimum
from opweld.tensor.dtypes import s64
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class MergeSort(Kernel):
    row: Index
    column: Index
    element: Expr
    order: Load
    is_new: Load

    @property
    def tasks(self) -> Dim:
        return minimum(self.row.extent, 1)

    @property
    def scratch_bytes(self) -> Dim:
        """Two lists of entries, each of two words."""
        return 32 * self.row.extent

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.order.buffer, self.is_new.buffer

    def describe(self) -> str:
        return f"merge sort of {self.row.extent} rows of {self.column.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        scope, lists = Emitter(frame), frame.scratch.cast(s64)
        size = word(frame.value(self.row.extent))
        with loop(0, size) as row:
            key = Var(0)
            with when(frame.value(self.column.extent) > 0):
                key.value = self._key(scope, row, 0)
            KeyedEntry(key.value, row).store(lists, row)
        ordered = sorted_entries(lists, size, partial(self._precedes, scope))
        with loop(0, size) as i:
            before, entry = (KeyedEntry.load(ordered, j) for j in (larger(i - 1, 0), i))
            result = scope.bind({self.row: i})
            result.pointer(self.order).store(entry.number)
            result.pointer(self.is_new).store(i.equals(0) | self._precedes(scope, before, entry))

    def _key(self, scope: Scope, row: Val, column: Int) -> Val:
        return sort_key(scope.bind({self.row: row, self.column: column})[self.element]).to(s64)

    def _precedes(self, scope: Scope, a: KeyedEntry, b: KeyedEntry) -> Val:
        if self.column.extent == 1:
            return a.key < b.key
        with block():
            ours, theirs, column = Var(a.key), Var(b.key), Var(1)

            def is_undecided() -> Val:
                has_more = column.value < scope.position(self.column.extent)
                return ours.value.equals(theirs.value) & has_more

            with when(is_undecided()), repeat(is_undecided):
                ours.value, theirs.value = (
                    self._key(scope, x.number, column.value) for x in (a, b)
                )
                column.value += 1
            return ours.value < theirs.value


def plan_merge_sort(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, SortRows)):
        return None
    (src,) = node.inputs
    row, column = map(Index, src.shape)
    order, is_new = (as_load(stored(context.allocate(x, [0]))[(row,)]) for x in node.outputs)
    element = stored(context.strided(src))[row, column]
    return [MergeSort(row=row, column=column, element=element, order=order, is_new=is_new)]

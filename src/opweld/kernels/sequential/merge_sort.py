"""A stable lexicographic sort of rows, by bottom-up merge sort.

list each row's number with the key of its first element             all in one task
for runs of 1, 2, 4, ... entries:
    merge each pair of runs into the other half of scratch memory
store the row numbers, and whether each row differs from the one before

An entry carries its key, so a merge reads the rows themselves only to break ties.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, larger, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.kernels.sequential.sort_key import sort_key
from opweld.ops.ordering import SortRows
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, minimum
from opweld.tensor.dtypes import s64
from opweld.tensor.memory import Buffer


class KeyedRow(NamedTuple):
    key: Val
    row: Val

    @classmethod
    def load(cls, entries: Pointer, i: Val) -> Self:
        return cls(entries[2 * i], entries[2 * i + 1])

    def store(self, entries: Pointer, i: Val) -> None:
        entries[2 * i], entries[2 * i + 1] = self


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
            KeyedRow(key.value, row).store(lists, row)
        run, current = Var(1), Var(0)  # `current` is where the list of sorted runs starts
        with repeat(lambda: run.value < size):
            other = 2 * size - current.value
            with loop(0, size, 2 * run.value) as start:
                middle, stop = (smaller(start + n * run.value, size) for n in (1, 2))
                self._merge(scope, lists + current.value, lists + other, start, middle, stop)
            run.value, current.value = 2 * run.value, other
        with loop(0, size) as i:
            before, entry = (KeyedRow.load(lists + current.value, j) for j in (larger(i - 1, 0), i))
            result = scope.bind({self.row: i})
            result.pointer(self.order).store(entry.row)
            result.pointer(self.is_new).store(i.equals(0) | self._precedes(scope, before, entry))

    def _merge(
        self, scope: Scope, src: Pointer, dst: Pointer, start: Val, middle: Val, stop: Val
    ) -> None:
        """Merge the runs on either side of `middle`. On a tie the left one goes first."""
        left, right = Var(start), Var(middle)
        with when(middle < stop), repeat(lambda: (left.value < middle) & (right.value < stop)):
            a, b = KeyedRow.load(src, left.value), KeyedRow.load(src, right.value)
            takes_right = self._precedes(scope, b, a)
            first = KeyedRow(select(takes_right, b.key, a.key), select(takes_right, b.row, a.row))
            first.store(dst, left.value + right.value - middle)
            left.value += (~takes_right).to(s64)
            right.value += takes_right.to(s64)
        with loop(left.value, middle) as i:
            KeyedRow.load(src, i).store(dst, i + stop - middle)
        with loop(right.value, stop) as i:
            KeyedRow.load(src, i).store(dst, i)

    def _key(self, scope: Scope, row: Val, column: Int) -> Val:
        return sort_key(scope.bind({self.row: row, self.column: column})[self.element]).to(s64)

    def _precedes(self, scope: Scope, a: KeyedRow, b: KeyedRow) -> Val:
        if self.column.extent == 1:
            return a.key < b.key
        with block():
            ours, theirs, column = Var(a.key), Var(b.key), Var(1)

            def is_undecided() -> Val:
                has_more = column.value < scope.position(self.column.extent)
                return ours.value.equals(theirs.value) & has_more

            with when(is_undecided()), repeat(is_undecided):
                ours.value, theirs.value = (self._key(scope, x.row, column.value) for x in (a, b))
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

"""Top-k by filtering against the k-th best so far.

    parallel for each chunk of rows:                                     a task
        for each row, and each vector of it:
            append the elements that beat the bound to a list            in scratch memory
            if the list is long: cut it to its best k, and tighten the bound
        store the best k

In random order, about k * log(n / k) elements pass the filter. If k is small, each is inserted in
its place at once, and otherwise the list is sorted when it is full. Both keep ties in order.
"""

from dataclasses import dataclass

from opweld.formula.expr import Expr, Load, as_load
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.lanes import count_true, each_true_lane, first_lanes
from opweld.jit.memory import Pointer
from opweld.jit.values import Val, const, larger, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.scope import Scope, VectorSpan
from opweld.kernels.common import TASK_WORK, as_argument
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.entries import ENTRY_WORDS, KeyedEntry, sorted_entries
from opweld.kernels.sequential.kernel import only_node
from opweld.kernels.sequential.sort_key import sort_key
from opweld.ops.ordering import TopK
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, minimum, product, unflatten
from opweld.tensor.dtypes import boolean, s64
from opweld.tensor.memory import Buffer

MOST_INSERTED = 64  # moving up to so many entries costs less than sorting does for each
MOST_RANKED = 32  # a row this short is ranked by counting, which has no branch to mispredict


@dataclass(frozen=True, kw_only=True)
class FilteredTopK(Kernel):
    rows: tuple[Index, ...]
    position: Index
    rank: Index
    element: Expr
    values: Load
    indices: Load
    largest: bool
    lanes: int
    chunk: Dim  # rows in a task

    @property
    def _row_count(self) -> Dim:
        return product(index.extent for index in self.rows)

    @property
    def tasks(self) -> Dim:
        return ceil_div(self._row_count, self.chunk) * minimum(self.rank.extent, 1)

    @property
    def scratch_bytes(self) -> Dim:
        """The list is cut once it has 2k entries, and sorting takes as much room again."""
        return 8 * ENTRY_WORDS * 2 * (2 * self.rank.extent + max(self.lanes, MOST_RANKED))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.values.buffer, self.indices.buffer

    def describe(self) -> str:
        return f"best {self.rank.extent} of {self.position.extent}, in {self._row_count} rows"

    def emit(self, frame: Frame, task: Val) -> None:
        first, best = task * frame.value(self.chunk), frame.scratch.cast(s64)
        size, k = (word(frame.value(index.extent)) for index in (self.position, self.rank))
        with loop(
            first, smaller(first + frame.value(self.chunk), frame.value(self._row_count))
        ) as n:
            at = unflatten(n, [frame.value(index.extent) for index in self.rows])
            row = Emitter(frame).bind(dict(zip(self.rows, at, strict=True)))
            with when(size <= MOST_RANKED):
                self._rank(row, best, size)
            with when(size > MOST_RANKED):
                self._filter(row, best, size, k)
            with loop(0, k) as i:
                position, result = KeyedEntry.load(best, i).number, row.bind({self.rank: i})
                result.pointer(self.values).store(row.bind({self.position: position})[self.element])
                result.pointer(self.indices).store(position)

    def _keys(self, row: Scope, start: Val, size: Val | None = None) -> Val:
        """The best is the least. With the row's `size`, it is a vector of them."""
        mask = None if size is None else first_lanes(size - start, self.lanes)
        span = None if mask is None else VectorSpan(self.position, self.lanes, mask)
        scope = row.bind({self.position: start}, span)
        key = sort_key(scope[self.element].splat(scope.lanes))
        return ~key if self.largest else key

    def _rank(self, row: Scope, best: Pointer, size: Val) -> None:
        """An element's place is the number of those that precede it."""
        with loop(0, size) as i:
            key, place = self._keys(row, i), Var(0)
            with loop(0, size, self.lanes) as start:
                keys, earlier = self._keys(row, start, size), first_lanes(i - start, self.lanes)
                precedes = (keys < key) | (keys.equals(key) & earlier)
                place.value += count_true(precedes & first_lanes(size - start, self.lanes))
            KeyedEntry(key.to(s64), i).store(best, place.value)

    def _filter(self, row: Scope, best: Pointer, size: Val, k: Val) -> None:
        """Until there are k entries to take a bound from, every element passes."""
        count, start, bounded = Var(0), Var(0), Var(const(False, boolean))
        with repeat(lambda: start.value < size):
            keys = self._keys(row, start.value, size)
            bound = KeyedEntry.load(best, k - 1).key.to(keys.dtype)
            passes = ((keys < bound) | ~bounded.value) & first_lanes(size - start.value, self.lanes)
            with each_true_lane(passes) as lane:
                entry = KeyedEntry(self._keys(row, start.value + lane).to(s64), start.value + lane)
                place = Var(count.value)
                with when(k <= MOST_INSERTED):
                    place.value = _opened(best, count.value, entry.key)
                entry.store(best, place.value)
                count.value = select(
                    k <= MOST_INSERTED, smaller(count.value + 1, k), count.value + 1
                )
                bounded.value |= (k <= MOST_INSERTED) & (count.value >= k)
            start.value += self.lanes
            with when((k > MOST_INSERTED) & ((count.value >= 2 * k) | (start.value >= size))):
                ordered = sorted_entries(best, count.value)
                with loop(0, k) as i:
                    KeyedEntry.load(ordered, i).store(best, i)
                count.value, bounded.value = k, True


def _opened(entries: Pointer, count: Val, key: Val) -> Val:
    """Move the entries with greater keys up by one, and give the place that this frees."""
    with block():
        place = Var(count)

        def is_early() -> Val:
            below = KeyedEntry.load(entries, larger(place.value - 1, 0))
            return (place.value > 0) & (below.key > key)

        with when(is_early()), repeat(is_early):
            KeyedEntry.load(entries, place.value - 1).store(entries, place.value)
            place.value -= 1
        return place.value


def plan_top_k(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, TopK)):
        return None
    op, (src,) = node.op, node.inputs
    assert isinstance(op, TopK)
    axis, at, rank = op.axis % src.rank, tuple(map(Index, src.shape)), Index(op.k)
    values, indices = (
        as_load(
            stored(context.allocate(value, range(src.rank)))[(*at[:axis], rank, *at[axis + 1 :])]
        )
        for value in node.outputs
    )
    order = sorted(range(src.rank), key=lambda other: other == axis)
    return [
        FilteredTopK(
            rows=at[:axis] + at[axis + 1 :],
            position=at[axis],
            rank=rank,
            element=stored(context.contiguous_along(context.view(src), order))[at],
            values=values,
            indices=indices,
            largest=op.largest,
            lanes=context.target.lanes,
            chunk=as_argument(maximum(TASK_WORK // maximum(src.shape[axis], 1), 1)),
        )
    ]

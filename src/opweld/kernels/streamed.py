"""Multiply rows in scratch memory by a matrix that is only a formula, as keys and values are.

The matrix is read where it lies, along whichever axis is consecutive, and its formula widens or
dequantises it on the way. Many rows share each panel, which is packed into L1 for the
micro-kernel. A few rows are not worth a panel, and take the matrix straight from memory.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from opweld.formula.expr import Expr, Load, substitute, walk
from opweld.jit.control import Var, block, loop
from opweld.jit.lanes import fold_lanes, transposed
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, const, fma, larger, select, shuffle, smaller
from opweld.kernels.brgemm import Dot, Strip, Tile
from opweld.kernels.scope import Loop, Scope
from opweld.tensor.dims import Call, Index, atoms_of, stride_of
from opweld.tensor.dtypes import f32, s32

VECTORS_PER_ROW = 4  # independent sums, which hide the latency of a multiply-add
MODERATE = 1e12  # no sum of products of smaller numbers comes near the end of f32

Range: TypeAlias = tuple[Int, Int]


@dataclass(frozen=True)
class Rows:
    """A matrix of f32 in scratch memory. Its rows are padded to whole tiles."""

    start: Pointer
    pitch: Int

    def __getitem__(self, at: tuple[Int, Int]) -> Pointer:
        return self.start + (at[0] * self.pitch + at[1])

    def starting_at(self, column: Int) -> "Rows":
        """The same memory, with its first column numbered `column`."""
        return Rows(self.start + (0 - column), self.pitch)


@dataclass(frozen=True)
class Job:
    """c = a @ matrix, or c += a @ matrix, for `count` rows and a part of the matrix."""

    a: Rows
    c: Rows
    count: Int
    depths: Range
    columns: Range
    adds: bool = False

    def initial(self, row: Int, column: Int, lanes: int) -> Val:
        return self.c[row, column].load(lanes) if self.adds else const(0, f32, lanes)


@dataclass(frozen=True)
class Streamed:
    element: Expr
    depth: Index
    column: Index
    along: Index  # the one of those two that vectors run along
    group: Index  # stands for `along` where a whole vector shares a value, such as a group's scale
    lanes: int
    widest: int  # the most lanes that are sure to lie in one group

    def by_panels(self, scope: Scope, job: Job, panel: Pointer, height: int, width: int) -> None:
        (first, last), depth = job.columns, job.depths[1] - job.depths[0]
        with loop(first, last, width) as left:
            corner = Rows(panel + (0 - job.depths[0] * width), width).starting_at(left)
            self._pack(scope, corner, job.depths, (left, smaller(left + width, last)))
            with loop(0, job.count, height) as top:
                tile = Tile(Dot(), height, [self.lanes] * (width // self.lanes))
                for i, j, total in tile:
                    total.value = job.initial(top + i, left + j, self.lanes)
                rows = Strip([job.a[top + i, job.depths[0]] for i in range(height)], 1)
                tile.add_products(rows, Strip([panel], width), depth)
                for i, j, total in tile:
                    job.c[top + i, left + j].store(total.value)

    def by_rows(self, scope: Scope, job: Job) -> None:
        with loop(0, job.count) as row:
            (self._dots if self.along == self.depth else self._scaled_sums)(scope, job, row)

    def is_moderate(self, scope: Scope, depths: Range, columns: Range) -> Val:
        """Whether this part is free of NaN, infinities and huge numbers."""
        ranges = {self.depth: depths, self.column: columns}
        inner, (outer,) = ranges.pop(self.along), ranges
        with block():
            top = Var(const(0, s32, self.lanes))  # as integers, magnitudes sort with NaN on top
            with loop(*ranges[outer]) as at:
                for step in self._steps(scope.bind({outer: at}), inner, self.lanes):
                    top.value = larger(abs(self._vector(step)).bitcast(s32), top.value)
            moderate: Val = fold_lanes(top.value, larger).bitcast(f32) < MODERATE
            return moderate

    def _pack(self, scope: Scope, panel: Rows, depths: Range, columns: Range) -> None:
        if self.along == self.column:
            with loop(*depths) as k:
                for step in self._steps(scope.bind({self.depth: k}), columns, self.lanes):
                    panel[k, step.at[self.column]].store(self._vector(step))
            return
        with loop(*columns, self.lanes) as left:
            for step in self._steps(scope, depths, self.lanes):
                for i, vector in enumerate(transposed(self._square(step, left, columns[1]))):
                    panel[step.at[self.depth] + i, left].store(vector)

    def _dots(self, scope: Scope, job: Job, row: Val) -> None:
        """A vector of partial sums for each column. Transposing them leaves only adds to do."""
        with loop(*job.columns, self.lanes) as left:
            sums = [Var(const(0, f32, self.lanes)) for _ in range(self.lanes)]
            for step in self._steps(scope, job.depths, self.lanes):
                assert step.span
                a = padded(step, job.a[row, step.at[self.depth]].load(step.span.lanes), self.lanes)
                for total, b in zip(sums, self._square(step, left, job.columns[1]), strict=True):
                    total.value = fma(a, b, total.value)
            parts = transposed([total.value for total in sums])
            job.c[row, left].store(reduce(operator.add, parts, job.initial(row, left, self.lanes)))

    def _scaled_sums(self, scope: Scope, job: Job, row: Val) -> None:
        for step in self._steps(scope, job.columns, self.widest):
            assert step.span
            total = Var(job.initial(row, step.at[self.column], step.span.lanes))
            with loop(*job.depths) as k:
                b = step.bind({self.depth: k})[self.element]
                total.value = fma(job.a[row, k].load(), b, total.value)
            job.c[row, step.at[self.column]].store(total.value)

    def _steps(self, scope: Scope, part: Range, width: int) -> Iterator[Scope]:
        for step in scope.steps(Loop(self.along, width, self.lanes), *part):
            yield step.bind({self.group: step.at[self.along]})

    def _vector(self, step: Scope) -> Val:
        return padded(step, step[self.element], self.lanes)

    def _square(self, step: Scope, left: Val, last: Int) -> list[Val]:
        """A vector from each of the next columns. Past the end, the last one repeats."""
        columns = (smaller(left + i, last - 1) for i in range(self.lanes))
        return [self._vector(step.bind({self.column: column})) for column in columns]


def plan_streamed(element: Expr, depth: Index, column: Index, lanes: int) -> Streamed:
    """Vectors run along the index that leaves the fewest loads to be gathered."""

    def running_along(index: Index) -> Streamed:
        group = Index(index.extent)
        sizes: dict[Any, int] = {
            atom: atom.right
            for load in _loads(element)
            for atom in atoms_of(load.offset)
            if isinstance(atom, Call) and (atom.function, atom.left) == ("floor", index)
            if isinstance(atom.right, int) and atom.right % lanes == 0
        }
        (shared,) = substitute([element], {atom: group // size for atom, size in sizes.items()})
        widest = math.gcd(VECTORS_PER_ROW * lanes, *sizes.values())
        return Streamed(shared, depth, column, index, group, lanes, widest)

    def gathers(plan: Streamed) -> int:
        return sum(stride_of(x.offset, plan.along) not in (0, 1) for x in _loads(plan.element))

    return min(map(running_along, (column, depth)), key=gathers)


def _loads(element: Expr) -> list[Load]:
    return [expr for expr in walk([element]) if isinstance(expr, Load)]


def padded(step: Scope, value: Val, lanes: int, fill: float = 0) -> Val:
    """A step's value as a whole vector, with `fill` in the lanes that a tail leaves out."""
    assert step.span
    real, value = step.span.lanes, value.splat(step.span.lanes)
    if step.span.mask is not None:
        value = select(step.span.mask, value, fill)
    if real == lanes:
        return value
    return shuffle(value, const(fill, f32, real), [min(lane, real) for lane in range(lanes)])

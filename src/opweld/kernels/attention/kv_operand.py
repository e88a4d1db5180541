"""Attention's keys or values as the right operand of a product, read through their formula.

They are read where they lie, along whichever axis is consecutive, and the formula widens or
dequantises them on the way. So a KV cache is never copied whole.

    many queries    for each panel: pack it into L1, then run the micro-kernel on each row tile
    a few           straight from memory, as dot products or as AXPYs, once for a group of heads
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from opweld.formula.expr import Expr, Load, substitute, walk
from opweld.jit.control import Var, block, loop, word
from opweld.jit.convert import narrow
from opweld.jit.lanes import first_lanes, fold_lanes, transposed
from opweld.jit.memory import Pointer
from opweld.jit.trace import current
from opweld.jit.values import Int, Val, const, fma, larger, select, shuffle, smaller
from opweld.kernels.codegen.plan import Loop
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.microkernel.brgemm import Dot, Strip, Tile
from opweld.kernels.microkernel.dots import BF16_DOT
from opweld.tensor.dims import Call, Index, atoms_of, stride_of
from opweld.tensor.dtypes import bf16, f32, s32, u16, u32

VECTORS_PER_ROW = 4  # independent sums, which hide the latency of a multiply-add
DOTS_AT_ONCE = 4  # columns, for each of the rows
ROWS_AHEAD = 64  # keys that are prefetched while decoding
MODERATE = 1e12  # no sum of products of smaller numbers comes near the end of f32

Range: TypeAlias = tuple[Int, Int]


@dataclass(frozen=True)
class ScratchMatrix:
    """A matrix of f32 in scratch memory. Its rows are padded to whole tiles."""

    start: Pointer
    pitch: Int

    def __getitem__(self, at: tuple[Int, Int]) -> Pointer:
        return self.start + (at[0] * self.pitch + at[1])

    def starting_at(self, column: Int) -> "ScratchMatrix":
        """The same memory, with its first column numbered `column`."""
        return ScratchMatrix(self.start + (0 - column), self.pitch)


@dataclass(frozen=True)
class BlockProduct:
    """c = a @ matrix, or c += a @ matrix, for `count` rows and a part of the matrix."""

    a: ScratchMatrix
    c: ScratchMatrix
    count: Int
    depths: Range
    columns: Range
    adds: bool = False

    def initial(self, row: Int, column: Int, lanes: int) -> Val:
        return self.c[row, column].load(lanes) if self.adds else const(0, f32, lanes)


@dataclass(frozen=True, kw_only=True)
class KVOperand:
    element: Expr
    depth: Index
    column: Index
    along: Index  # the one of those two that vectors run along
    group: Index  # stands for `along` where a whole vector shares a value, such as a group's scale
    lanes: int
    widest: int  # the most lanes that are sure to lie in one group
    in_pairs: bool = False  # with many queries, both operands are rounded to pairs of bf16

    def by_panels(
        self, scope: Scope, product: BlockProduct, panel: Pointer, mr: int, width: int
    ) -> None:
        (first, last), depth = product.columns, product.depths[1] - product.depths[0]
        dot = BF16_DOT if self.in_pairs else Dot()
        steps, b = (depth + (dot.depth - 1)) // dot.depth, panel.cast(dot.a_type)
        with loop(first, last, width) as left:
            corner = ScratchMatrix(panel + (0 - product.depths[0] * width), width).starting_at(left)
            self._pack(scope, corner, product.depths, (left, smaller(left + width, last)))
            if self.in_pairs:
                _pair_rows(panel, depth, width)
            with loop(0, product.count, mr) as top:
                tile = Tile(dot, mr, [self.lanes] * (width // self.lanes))
                for i, j, total in tile:
                    total.value = product.initial(top + i, left + j, self.lanes)
                rows = [product.a[top + i, product.depths[0]].cast(dot.a_type) for i in range(mr)]
                tile.add_products(Strip(rows, dot.depth), Strip([b], width * dot.depth), steps)
                for i, j, total in tile:
                    product.c[top + i, left + j].store(total.value)

    def pair_left(self, a: ScratchMatrix, count: Int, depths: Range) -> None:
        """Round the left operand in place, if `by_panels` reads it in pairs."""
        if self.in_pairs:
            depth = depths[1] - depths[0]
            with loop(0, count) as i, loop(0, depth, self.lanes) as k:
                row, real = a[i, depths[0]], first_lanes(word(depth) - k, self.lanes)
                (row.cast(u16) + k).store_bits(
                    _rounded(select(real, (row + k).load(self.lanes), 0))
                )

    def by_rows(self, scope: Scope, product: BlockProduct, together: int) -> None:
        """So many rows share each load. Their number is a multiple of that."""
        with loop(0, product.count, together) as top:
            rows = [top + i for i in range(together)]
            (self._dots if self.along == self.depth else self._axpy)(scope, product, rows)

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

    def _pack(self, scope: Scope, panel: ScratchMatrix, depths: Range, columns: Range) -> None:
        if self.along == self.column:
            with loop(*depths) as k:
                for step in self._steps(scope.bind({self.depth: k}), columns, self.lanes):
                    panel[k, step.at[self.column]].store(self._vector(step))
            return
        with loop(*columns, self.lanes) as left:
            for step in self._steps(scope, depths, self.lanes):
                for i, vector in enumerate(transposed(self._square(step, left, columns[1]))):
                    panel[step.at[self.depth] + i, left].store(vector)

    def _dots(self, scope: Scope, product: BlockProduct, rows: list[Val]) -> None:
        """A vector of partial sums for each row and column. Adding neighbouring lanes of two such
        vectors at a time ends with one lane for each column."""
        last = product.columns[1] - 1

        def sums(first: Val, count: int) -> list[Val]:
            if count > DOTS_AT_ONCE:
                halves = sums(first, count // 2), sums(first + count // 2, count // 2)
                return list(map(_pair_sums, *halves))
            with block():
                columns = [smaller(first + j, last) for j in range(count)]
                tile = Tile(Dot(), len(rows), [self.lanes] * count).sums
                for step in self._steps(scope, product.depths, self.lanes):
                    assert step.span
                    vectors = [self._fetched(step, self.column, at) for at in columns]
                    for row, totals in zip(rows, tile, strict=True):
                        a = product.a[row, step.at[self.depth]].load(step.span.lanes)
                        a = padded(step, a, self.lanes)
                        for total, b in zip(totals, vectors, strict=True):
                            total.value = fma(a, padded(step, b, self.lanes), total.value)
                return [_tree_sum([total.value for total in totals]) for totals in tile]

        with loop(*product.columns, self.lanes) as left:
            for row, total in zip(rows, sums(left, self.lanes), strict=True):
                product.c[row, left].store(total + product.initial(row, left, self.lanes))

    def _axpy(self, scope: Scope, product: BlockProduct, rows: list[Val]) -> None:
        for step in self._steps(scope, product.columns, self.widest):
            assert step.span
            column = step.at[self.column]
            totals = [Var(product.initial(row, column, step.span.lanes)) for row in rows]
            with loop(*product.depths) as k:
                b = self._fetched(step, self.depth, k)
                for row, total in zip(rows, totals, strict=True):
                    total.value = fma(product.a[row, k].load(), b, total.value)
            for row, total in zip(rows, totals, strict=True):
                product.c[row, column].store(total.value)

    def _fetched(self, step: Scope, across: Index, at: Int) -> Val:
        """One vector. A head's rows may lie apart, where the CPU cannot foresee the later ones."""
        for load in _loads(self.element):
            if load.is_plain and stride_of(load.offset, self.along) == 1:
                step.bind({across: at + ROWS_AHEAD}).prefetch(load)
        return step.bind({across: at})[self.element]

    def _steps(self, scope: Scope, part: Range, width: int) -> Iterator[Scope]:
        for step in scope.steps(Loop(self.along, width, self.lanes), *part):
            yield step.bind({self.group: step.at[self.along]})

    def _vector(self, step: Scope) -> Val:
        return padded(step, step[self.element], self.lanes)

    def _square(self, step: Scope, left: Val, last: Int) -> list[Val]:
        """A vector from each of the next columns. Past the end, the last one repeats."""
        columns = (smaller(left + i, last - 1) for i in range(self.lanes))
        return [self._vector(step.bind({self.column: column})) for column in columns]


def plan_kv_operand(element: Expr, depth: Index, column: Index, lanes: int) -> KVOperand:
    """Vectors run along the index that leaves the fewest loads to be gathered."""

    def running_along(index: Index) -> KVOperand:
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
        return KVOperand(
            element=shared,
            depth=depth,
            column=column,
            along=index,
            group=group,
            lanes=lanes,
            widest=widest,
        )

    def gathers(plan: KVOperand) -> int:
        return sum(
            stride_of(x.offset, plan.along) not in (0, 1) or plan.along in x.shift.indices
            for x in _loads(plan.element)
        )

    return min(map(running_along, (column, depth)), key=gathers)


def _rounded(x: Val) -> Val:
    """The bits of a bf16. The CPU's own conversion flushes denormals, as its dot product does."""
    return x.to(bf16).bitcast(u16) if current().target.has("avx512bf16") else narrow(x, bf16)


def _pair_rows(panel: Pointer, depth: Int, width: int) -> None:
    """Round a panel in place, so that each word holds one column of two rows."""
    with loop(0, depth, 2) as k:
        even = (panel + k * width).load(width)
        odd = (panel + (k + 1) * width).load(width, k + 1 < depth)
        low, high = (_rounded(row).to(u32) for row in (even, odd))
        (panel.cast(u32) + k * (width // 2)).store_bits(low | high << 16)


def _pair_sums(a: Val, b: Val) -> Val:
    even, odd = (shuffle(a, b, range(start, 2 * a.lanes, 2)) for start in (0, 1))
    return even + odd


def _tree_sum(vectors: list[Val]) -> Val:
    while len(vectors) > 1:
        vectors = list(map(_pair_sums, vectors[::2], vectors[1::2]))
    return vectors[0]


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

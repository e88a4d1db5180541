"""Blocked GEMM with a fused epilogue: C[batch, m, n] = epilogue(sum over k of A * B).

    parallel for each batch, block of row tiles and block of panels:         a task
        for each K block:                            its block of B stays in L2
            for each row tile of mr rows:            A is read where it lies, at any strides
                for each panel of nr columns:        B has been packed
                    sums = 0, or the partial sums of the last K block
                    for each segment of the K block:                       the weight format
                        sums += A[mr x kc] @ B[kc x nr]                    the micro-kernel
                    C = epilogue(sums), or keep the partial sums

With filter taps among the segments, this is an implicit GEMM convolution. With one row it is a
GEMV. There is no split-K: a sum belongs to one task, so it has the same bits at any thread count.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from opweld.formula.expr import Load, walk
from opweld.jit.control import loop, when
from opweld.jit.lanes import first_lanes, part
from opweld.jit.values import Int, Val, smaller
from opweld.kernels.codegen.emitter import store_interleaved
from opweld.kernels.codegen.plan import Store
from opweld.kernels.codegen.scope import Scope, VectorSpan
from opweld.kernels.gemm.pack_b import PackedB
from opweld.kernels.gemm.task import GemmSpace, GemmTask, TileAt
from opweld.kernels.gemm.weight_format import WeightFormat
from opweld.kernels.microkernel.brgemm import Tile
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, product, stride_of, unflatten
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class Gemm(Kernel):
    space: GemmSpace
    a: Load
    b: PackedB
    format: WeightFormat
    stores: tuple[Store, ...]  # the epilogue, in terms of `format.accumulator`

    @property
    def tasks(self) -> Dim:
        return product(self.space.grid)

    @property
    def scratch_bytes(self) -> Dim:
        return self.space.partial_sum_bytes + self.format.scratch_bytes(self.space)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    @property
    def operations(self) -> Dim:
        space = self.space
        results = product(index.extent for index in (*space.batch, *space.rows, space.column))
        return 2 * results * space.k_steps * self.format.dot.depth

    @cached_property
    def epilogue_rows(self) -> list[Load]:
        """The epilogue's accesses that are consecutive along a row and differ from row to row:
        the results, and operands such as a residual."""
        space, roots = self.space, [x for store in self.stores for x in (store.to, store.value)]
        loads = (x for x in walk(roots) if isinstance(x, Load) and x.is_plain)
        return [
            load
            for load in loads
            if stride_of(load.offset, space.column) == 1 and not load.indices.isdisjoint(space.rows)
            if load.indices <= {*space.batch, *space.rows, space.column}
        ]

    def describe(self) -> str:
        space, k = self.space, self.space.k_steps * self.format.dot.depth
        batch = "".join(f"{index.extent} x " for index in space.batch)
        sizes = f"{batch}({space.m} x {k}) @ ({k} x {space.column.extent})"
        return f"contraction {sizes}, {self.a.stored} x {self.b.dtype}, {space.blocking}"

    def emit(self, frame: Frame, task: Val) -> None:
        own = GemmTask(self.space, self.a, self.b, frame, task)
        own.scope.hoist(store.value for store in self.stores)
        for path in self.format.paths(own):
            _MacroKernel(self, own, path).emit()


class _MacroKernel:
    """The loops of one task."""

    def __init__(self, gemm: Gemm, task: GemmTask, path: WeightFormat) -> None:
        self.gemm, self.task, self.format = gemm, task, path
        self.space, self.blocking, self.size = gemm.space, gemm.space.blocking, task.size

    def emit(self) -> None:
        with loop(0, self.size(self.space.k_blocks)) as k_block:
            self.format.begin_k_block(self.task, k_block)
            with loop(*self.task.tiles) as row_tile:
                self._row_tile(row_tile, k_block)

    def _row_tile(self, row_tile: Val, k_block: Val) -> None:
        """The task's whole panels, and then the partial one if it has that.

        If M is unknown, a partial panel that follows whole ones has code for only the tallest tile.
        """
        nr, n = self.blocking.nr, self.size(self.space.column.extent)
        (first, last), whole = self.task.panels, n // nr
        heights = self.format.tile_heights(self.space)
        if not isinstance(whole, int) or whole:
            for rows in self._rows(row_tile, heights):
                with loop(first, smaller(last, whole)) as panel:
                    self._tile(TileAt(rows, row_tile, panel, k_block), nr, nr)
            heights = heights if isinstance(self.space.m, int) else heights[:1]
        if not isinstance(n, int) or n % nr:
            with when(last > whole):
                for rows in self._rows(row_tile, heights):
                    self._partial_tile(TileAt(rows, row_tile, whole, k_block), n - whole * nr)

    def _partial_tile(self, tile: TileAt, columns: Int) -> None:
        """An unknown number of columns gets code for one vector, and for a whole panel."""
        if isinstance(columns, int):
            return self._tile(tile, columns, columns)
        widths = dict.fromkeys([self.blocking.lanes, self.blocking.nr])
        for fewer, width in pairwise([0, *widths]):
            with when((columns > fewer) & (columns <= width)):
                self._tile(tile, columns, width)

    def _rows(self, row_tile: Val, heights: list[int]) -> Iterator[list[Scope]]:
        """Branch to the code for this tile's height. The caller traces that once for each."""
        top, bottom = self._row_range(row_tile)
        for height, next_height in zip(heights, [*heights[1:], 0], strict=True):
            # With an unknown M, a height also serves fewer rows, by repeating the last of them.
            repeats = height > next_height + 1 and not isinstance(self.space.m, int)
            count = bottom - top
            fits = (count > next_height) & (count <= height) if repeats else count.equals(height)
            with when(len(heights) == 1 or fits):
                rows = [smaller(top + i, bottom - 1) if repeats else top + i for i in range(height)]
                yield list(map(self._row, rows))

    def _row_range(self, row_tile: Val) -> tuple[Val, Val]:
        m, mr = self.space.m, self.blocking.mr
        if not self.blocking.overlaps(m):
            return self.task.even_share(row_tile, m, mr)
        top = smaller(row_tile * mr, self.size(m - mr))
        return top, top + mr

    def _row(self, number: Int) -> Scope:
        at = unflatten(number, [self.size(index.extent) for index in self.space.rows])
        return self.task.scope.bind(dict(zip(self.space.rows, at, strict=True)))

    def _tile(self, tile: TileAt, columns: Int, most: int) -> None:
        """Panels are padded with zeros, so only the epilogue has to mind a partial one."""
        b, task, k_blocks = self.blocking, self.task, self.size(self.space.k_blocks)
        lanes = self.format.tile_lanes(most, b.lanes)
        sums = Tile(self.format.dot, len(tile.rows), lanes)
        with when(self.space.k_blocks == 1 or tile.k_block + 1 >= k_blocks):
            self._prefetch_epilogue(tile, sum(lanes))
        if self.space.k_blocks == 1:
            self.format.accumulate(task, tile, sums)
            return self._epilogue(tile, sums, columns)
        down, across = tile.row_tile - task.tiles[0], tile.panel - task.panels[0]
        number = down * self.size(b.panels_per_task) + across
        partial = task.scratch.cast(self.format.dot.sum_type) + number * (b.mr * b.nr)
        if b.sums_by_block:
            self.format.accumulate(task, tile, sums)
        with when(tile.k_block > 0):
            for i, j, total in sums:
                earlier = (partial + (i * b.nr + j)).load(total.value.lanes)
                total.value = total.value + earlier if b.sums_by_block else earlier
        if not b.sums_by_block:
            self.format.accumulate(task, tile, sums)
        with when(tile.k_block + 1 < k_blocks):
            for i, j, total in sums:
                (partial + (i * b.nr + j)).store(total.value)
        with when(tile.k_block + 1 >= k_blocks):
            self._epilogue(tile, sums, columns)

    def _prefetch_epilogue(self, tile: TileAt, columns: int) -> None:
        """A tile's rows lie far apart, so the CPU cannot foresee the lines that it will end on."""
        column = self.space.column
        at, span = {column: tile.panel * self.blocking.nr}, VectorSpan(column, columns)
        for row in tile.rows:
            for access in self.gemm.epilogue_rows:
                row.bind(at, span).prefetch(access)

    def _epilogue(self, tile: TileAt, sums: Tile, columns: Int) -> None:
        """One vector of columns at a time, so that all rows share what depends on it alone."""
        column, lanes, stores = self.space.column, self.blocking.lanes, self.gemm.stores
        for vector, totals in enumerate(zip(*sums.sums, strict=True)):
            j = vector * lanes
            if isinstance(columns, int):
                span = VectorSpan(column, min(lanes, columns - j))
            else:
                span = VectorSpan(column, lanes, first_lanes(columns - j, lanes))
            shared = self.task.scope.bind({column: tile.panel * self.blocking.nr + j}, span)
            shared.hoist(store.value for store in stores)
            scopes = [
                shared.bind(row.at).given(self.format.accumulator, part(total.value, 0, span.lanes))
                for row, total in zip(tile.rows, totals, strict=True)
            ]
            store_interleaved(scopes, stores)

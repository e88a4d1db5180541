"""dst[batch, rows, column] = epilogue(sum over taps and run of a * b), around the micro-kernel.

`a` is read where it lies, at any strides: its rows may be pixels and its taps those of a filter.
`b` has been packed into panels one tile wide. A task is some row tiles times one block of panels.
The block stays in L2 while the rows stream past it, and the next block is fetched meanwhile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from opweld.formula.expr import TRUE, ZERO, Given, Load, walk
from opweld.jit.control import loop, when
from opweld.jit.lanes import first_lanes, part
from opweld.jit.memory import LINE_BYTES
from opweld.jit.values import Int, Val, smaller
from opweld.kernels.brgemm import Dot, Fetcher, Strip, Tile, vector_lanes
from opweld.kernels.scope import Scope, Span, Store, store_together
from opweld.kernels.surplus import Surplus
from opweld.kernels.tiling import Tiling
from opweld.runtime.kernel import Frame, Kernel
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, minimum, product, stride_of, unflatten
from opweld.tensor.dtypes import DType, u8
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer


@dataclass(frozen=True)
class Contraction(Kernel):
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    column: Index
    taps: tuple[Index, ...]
    run: Index  # the innermost index of the sum
    a: Load
    b: Load  # the first panel of one batch
    total: Given  # stands for the finished sum in `stores`
    stores: tuple[Store, ...]
    dot: Dot
    tiling: Tiling
    surplus: Surplus | None

    @cached_property
    def row_count(self) -> Dim:
        return product(index.extent for index in self.rows)

    @cached_property
    def batch_number(self) -> Dim:
        return Layout([index.extent for index in self.batch], u8).locate(self.batch)

    @cached_property
    def depth(self) -> Dim:
        return product(index.extent for index in self.taps) * self.run.extent

    @property
    def b_type(self) -> DType:
        return self.b.stored

    @cached_property
    def b_step(self) -> int:
        """Elements of `b`'s buffer in one step of one panel."""
        return self.tiling.width * self.dot.depth

    @cached_property
    def panel_size(self) -> Dim:
        """In each stream."""
        return ceil_div(self.depth, self.tiling.streams) * self.b_step

    @cached_property
    def stream_size(self) -> Dim:
        return self.panels * self.panel_size

    @cached_property
    def tiles(self) -> Dim:
        return ceil_div(self.row_count, self.tiling.height)

    @cached_property
    def panels(self) -> Dim:
        return ceil_div(self.column.extent, self.tiling.width)

    @cached_property
    def pieces(self) -> Dim:
        """How many segments each tap's run is cut into."""
        return ceil_div(self.run.extent, self.tiling.segment)

    @cached_property
    def segments(self) -> Dim:
        return product(index.extent for index in self.taps) * self.pieces

    @cached_property
    def passes(self) -> Dim:
        """Blocks of K. Between them, sums wait in scratch memory."""
        return maximum(ceil_div(self.segments, self.tiling.segments), 1)

    @cached_property
    def by_element(self) -> list[Load]:
        """The results, and such operands of the post-ops as a residual, where rows are runs."""
        roots = [part for store in self.stores for part in (store.to, store.value)]
        loads = (x for x in walk(roots) if isinstance(x, Load) and x.args == (TRUE, ZERO))
        return [
            load
            for load in loads
            if stride_of(load.offset, self.column) == 1 and not load.indices.isdisjoint(self.rows)
            if load.indices <= {*self.batch, *self.rows, self.column}
        ]

    @cached_property
    def _grid(self) -> list[Dim]:
        blocks = [
            ceil_div(self.tiles, self.tiling.tiles),
            ceil_div(self.panels, self.tiling.panels),
        ]
        return [*(i.extent for i in self.batch), *blocks[:: -1 if self.tiling.by_columns else 1]]

    @property
    def tasks(self) -> Dim:
        return product(self._grid)

    @property
    def scratch_bytes(self) -> Dim:
        return self.waiting_bytes

    @property
    def waiting_bytes(self) -> Dim:
        t = self.tiling
        return 0 if self.passes == 1 else 4 * t.tiles * t.panels * t.height * t.width

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    @property
    def operations(self) -> Dim:
        sums = product(index.extent for index in (*self.batch, *self.rows, self.column))
        return 2 * sums * self.depth * self.dot.depth

    def describe(self) -> str:
        depth = self.depth * self.dot.depth
        batch = "".join(f"{index.extent} x " for index in self.batch)
        sizes = f"{batch}({self.row_count} x {depth}) @ ({depth} x {self.column.extent})"
        return f"contraction {sizes}, {self.a.stored} x {self.b_type}, {self.tiling}"

    def emit(self, frame: Frame, task: Val) -> None:
        Task(self, frame, task).emit()


class Segment(NamedTuple):
    """A stretch of the innermost sum."""

    number: Int  # within its pass
    at: dict[Index, Int]  # the taps, and where the run starts
    first: Int  # steps of K before it
    depth: Int


class Task:
    def __init__(self, plan: Contraction, frame: Frame, task: Val) -> None:
        self.plan, self.tiling, self.size = plan, plan.tiling, frame.value
        *at, first, second = unflatten(task, [self.size(extent) for extent in plan._grid])
        row_block, column_block = (second, first) if self.tiling.by_columns else (first, second)
        self.scope = Scope(frame).bind(dict(zip(plan.batch, at, strict=True)))
        self.scope.hoist(store.value for store in plan.stores)
        self.tiles = _share(row_block, plan.tiles, self.tiling.tiles, frame)
        self.panels = _share(column_block, plan.panels, self.tiling.panels, frame)

    def emit(self) -> None:
        with loop(0, self.size(self.plan.passes)) as turn:
            self.sweep(turn, self.tiling.heights(self.plan.row_count))

    def sweep(self, turn: Val, heights: list[int]) -> None:
        """One pass over the task's tiles."""
        with loop(*self.tiles) as tile:
            top, bottom = self._rows_of(tile)
            for height, lower in zip(heights, [*heights[1:], 0], strict=True):
                # An unknown count may leave rows that no height fits: the last one then repeats.
                short = height > lower + 1 and not isinstance(self.plan.row_count, int)
                count = bottom - top
                fits = (count > lower) & (count <= height) if short else count.equals(height)
                with when(len(heights) == 1 or fits):
                    rows = [
                        smaller(top + i, bottom - 1) if short else top + i for i in range(height)
                    ]
                    self._row_of_tiles([self._row(row) for row in rows], turn, tile)

    @contextmanager
    def each_segment(self, turn: Val) -> Iterator[Segment]:
        plan, t, run = self.plan, self.tiling, self.size(self.plan.run.extent)
        first: Int = 0 if plan.passes == 1 else turn * t.segments
        with loop(first, smaller(first + t.segments, self.size(plan.segments))) as number:
            tap, piece = unflatten(number, [None, self.size(plan.pieces)])
            start = piece * t.segment
            taps = unflatten(tap, [self.size(index.extent) for index in plan.taps])
            at = dict(zip((*plan.taps, plan.run), (*taps, start), strict=True))
            even = plan.pieces == 1 or plan.run.extent % t.segment == 0
            depth = smaller(run, t.segment) if even else smaller(run - start, t.segment)
            yield Segment(number - first, at, tap * run + start, depth)

    def packed(self, panel: Int, segment: Segment) -> Strip:
        plan, streams = self.plan, self.tiling.streams
        start = self.scope.pointer(plan.b) + panel * self.size(plan.panel_size)
        start += segment.first // streams * plan.b_step
        return Strip([start + self.size(plan.stream_size * i) for i in range(streams)], plan.b_step)

    def add_products(self, sums: Tile, a: Strip, tile: Val, panel: Int, segment: Segment) -> None:
        b = self.packed(panel, segment)
        sums.add_products(a, b, segment.depth, self.fetcher(b, segment.depth, tile))

    def _rows_of(self, tile: Val) -> tuple[Val, Val]:
        count, height = self.plan.row_count, self.tiling.height
        if not self.tiling.overlaps(count):
            return _share(tile, count, height, self.scope.frame)
        top = smaller(tile * height, self.size(count - height))
        return top, top + height

    def _row(self, number: Int) -> Scope:
        at = unflatten(number, [self.size(index.extent) for index in self.plan.rows])
        return self.scope.bind(dict(zip(self.plan.rows, at, strict=True)))

    def _row_of_tiles(self, rows: list[Scope], turn: Val, tile: Val) -> None:
        t, columns = self.tiling, self.size(self.plan.column.extent)
        (first, last), whole = self.panels, columns // t.width
        if not isinstance(whole, int) or whole:
            with loop(first, smaller(last, whole)) as panel:
                self._tile(rows, turn, tile, panel, t.width)
        if not isinstance(columns, int) or columns % t.width:
            with when(last > whole):
                self._tile(rows, turn, tile, whole, columns - whole * t.width)

    def _tile(self, rows: list[Scope], turn: Val, tile: Val, panel: Int, columns: Int) -> None:
        """Panels are padded with zeros, so only the epilogue has to mind a partial one."""
        plan, t = self.plan, self.tiling
        lanes = vector_lanes(columns if isinstance(columns, int) else t.width, t.lanes)
        sums = Tile(plan.dot, len(rows), [t.lanes] * len(lanes))
        with when(plan.passes == 1 or turn + 1 >= self.size(plan.passes)):
            self._fetch_results(rows, panel, len(lanes) * t.lanes)
        if plan.passes == 1:
            self._multiply(sums, rows, turn, tile, panel)
            return self._finish(sums, rows, panel, columns)
        number = (tile - self.tiles[0]) * t.panels + (panel - self.panels[0])
        waiting = self.scope.frame.scratch.cast(plan.dot.sum_type) + number * (t.height * t.width)
        with when(turn > 0):
            for i, j, total in sums:
                total.value = (waiting + (i * t.width + j)).load(t.lanes)
        self._multiply(sums, rows, turn, tile, panel)
        with when(turn + 1 < self.size(plan.passes)):
            for i, j, total in sums:
                (waiting + (i * t.width + j)).store(total.value)
        with when(turn + 1 >= self.size(plan.passes)):
            self._finish(sums, rows, panel, columns)

    def _fetch_results(self, rows: list[Scope], panel: Int, columns: int) -> None:
        """A tile's rows lie far apart, so the CPU cannot foresee the lines that it will end on."""
        at, span = {self.plan.column: panel * self.tiling.width}, Span(self.plan.column, columns)
        for row in rows:
            for access in self.plan.by_element:
                row.bind(at, span).prefetch(access)

    def _multiply(self, sums: Tile, rows: list[Scope], turn: Val, tile: Val, panel: Int) -> None:
        plan, t = self.plan, self.tiling
        origin = dict.fromkeys((*plan.taps, plan.run), 0)
        a_rows = [row.bind(origin).pointer(plan.a) for row in rows]
        strides = [self.size(stride_of(plan.a.offset, index) or 0) for index in origin]
        with self.each_segment(turn) as segment:
            shift = sum(i * stride for i, stride in zip(segment.at.values(), strides, strict=True))
            a = Strip([row + shift for row in a_rows], strides[-1])
            self.add_products(sums, a, tile, panel, segment)
        if plan.surplus:
            before = self.scope.position(plan.batch_number * ceil_div(plan.column.extent, t.lanes))
            moves = [(self.size(i.extent), step) for i, step in zip(origin, strides, strict=True)]
            with when(plan.passes == 1 or turn.equals(0)):
                first = before + panel * (t.width // t.lanes)
                plan.surplus.add_products(sums, self.scope.frame, first, a_rows, moves)

    def fetcher(self, b: Strip, depth: Int, tile: Val) -> Fetcher | None:
        """Each row tile fetches its share of the panel that lies one block ahead. A lone tile has
        nothing to do meanwhile, and is better left to the CPU's own prefetcher."""
        plan, streams = self.plan, self.tiling.streams
        if not self.tiling.by_columns or plan.tiles == 1:
            return None
        step_bytes = plan.b_step * plan.b.stored.bits // 8
        sharers = maximum(plan.tiles // streams, 1)  # of each stream
        pace = ceil_div(step_bytes, sharers * streams) * minimum(plan.tiles - 1, 1)  # bytes a step
        ahead = b.starts[0] + (self.panels[1] - self.panels[0]) * self.size(plan.panel_size)
        part, stream = unflatten(tile, [None, streams])
        ahead += stream * self.size(plan.stream_size) if streams > 1 else 0
        share = ahead.cast(u8) + part * depth * self.size(pace)

        def fetch(k: Val) -> None:
            start = share + k * self.size(pace)
            for line in range(0, pace * b.unroll if isinstance(pace, int) else 1, LINE_BYTES):
                (start + line).prefetch(level=2)

        return fetch

    def _finish(self, sums: Tile, rows: list[Scope], panel: Int, columns: Int) -> None:
        plan, t = self.plan, self.tiling
        for vector, totals in enumerate(zip(*sums.sums, strict=True)):
            j = vector * t.lanes
            if isinstance(columns, int):
                span = Span(plan.column, min(t.lanes, columns - j))
            else:
                span = Span(plan.column, t.lanes, first_lanes(columns - j, t.lanes))
            shared = self.scope.bind({plan.column: panel * t.width + j}, span)
            shared.hoist(store.value for store in plan.stores)
            scopes = [
                shared.bind(row.at).given(plan.total, part(total.value, 0, span.lanes))
                for row, total in zip(rows, totals, strict=True)
            ]
            store_together(scopes, plan.stores)


def _share(number: Val, count: Dim, most: int, frame: Frame) -> tuple[Val, Val]:
    """The bounds of one of the fewest near-equal shares of `count` that hold at most `most`."""
    shares, total = frame.value(ceil_div(count, most)), frame.value(count)
    if count % most == 0:
        return number * most, number * most + most
    return number * total // shares, (number + 1) * total // shares

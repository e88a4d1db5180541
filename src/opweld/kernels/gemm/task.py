"""A GEMM's iteration space in blocks, and the part of it that one task computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from opweld.formula.expr import Load
from opweld.jit.control import loop
from opweld.jit.memory import LINE_BYTES
from opweld.jit.values import Int, Val, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.common import if_at_most
from opweld.kernels.gemm.blocking import Blocking
from opweld.kernels.gemm.pack_b import PackedB
from opweld.kernels.microkernel.brgemm import Prefetcher, Strip
from opweld.runtime.frame import Frame
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, minimum, product, stride_of, unflatten
from opweld.tensor.dtypes import u8


@dataclass(frozen=True, kw_only=True)
class GemmSpace:
    """M is the product of `rows`, N is `column`, and K is the product of `taps` and `run`.

    `run` is the innermost index of the sum, which the micro-kernel steps along, and `taps` are the
    others: a filter's taps, or the groups of weights that are scaled by group. A plain matmul has
    none. For a convolution, the rows are pixels.
    """

    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    column: Index
    taps: tuple[Index, ...]
    run: Index
    sum_bytes: int
    blocking: Blocking

    @cached_property
    def m(self) -> Dim:
        return product(index.extent for index in self.rows)

    @cached_property
    def k_steps(self) -> Dim:
        return product(index.extent for index in self.taps) * self.run.extent

    @cached_property
    def tiles(self) -> Dim:
        return ceil_div(self.m, self.blocking.mr)

    @cached_property
    def panels(self) -> Dim:
        return ceil_div(self.column.extent, self.blocking.nr)

    @cached_property
    def segments_per_run(self) -> Dim:
        return ceil_div(self.run.extent, self.blocking.kc)

    @cached_property
    def segments(self) -> Dim:
        return product(index.extent for index in self.taps) * self.segments_per_run

    @cached_property
    def k_blocks(self) -> Dim:
        """An empty K has one too, so that the epilogue still runs."""
        return maximum(ceil_div(self.segments, self.blocking.segments_per_block), 1)

    @cached_property
    def partial_sum_bytes(self) -> Dim:
        """Between K blocks, a task keeps the accumulators of all its tiles."""
        b = self.blocking
        accumulators = b.tiles_per_task * b.panels_per_task * b.mr * b.nr
        return if_at_most(self.k_blocks, 1, 0, self.sum_bytes * accumulators)

    @cached_property
    def grid(self) -> list[Dim]:
        """The extents that a task's number is split into, outermost first."""
        down = ceil_div(self.tiles, self.blocking.tiles_per_task)
        across = ceil_div(self.panels, self.blocking.panels_per_task)
        blocks = (across, down) if self.blocking.tasks_share_b else (down, across)
        return [*(index.extent for index in self.batch), *blocks]


class KSegment(NamedTuple):
    """Consecutive steps of one run: what one call of the micro-kernel sums."""

    number: Int  # within its K block
    at: dict[Index, Int]  # the taps, and the first step within the run
    first: Int  # steps of K before it
    steps: Int


class TileAt(NamedTuple):
    """Which register tile is being computed, and over which part of K."""

    rows: list[Scope]  # one for each row of the tile, with that row's indices bound
    row_tile: Val
    panel: Int
    k_block: Val


class GemmTask:
    """One task while it is traced: its row tiles and panels, and its operands' addresses."""

    def __init__(self, space: GemmSpace, a: Load, b: PackedB, frame: Frame, task: Val) -> None:
        self.space, self.blocking, self._a, self._b = space, space.blocking, a, b
        self.size, self.scratch = frame.value, frame.scratch
        *batch, outer, inner = unflatten(task, [self.size(extent) for extent in space.grid])
        down, across = (inner, outer) if self.blocking.tasks_share_b else (outer, inner)
        self.scope = Emitter(frame).bind(dict(zip(space.batch, batch, strict=True)))
        self.tiles = self.even_share(down, space.tiles, self.blocking.tiles_per_task)
        self.panels = self.even_share(across, space.panels, self.blocking.panels_per_task)

    def even_share(self, number: Val, count: Dim, most: Dim) -> tuple[Val, Val]:
        """The bounds of one part, when `count` is cut into near-equal parts of at most `most`."""
        if isinstance(most, int) and count % most == 0:
            return number * most, number * most + most
        parts, total = self.size(ceil_div(count, most)), self.size(count)
        return number * total // parts, (number + 1) * total // parts

    @contextmanager
    def each_segment(self, k_block: Val) -> Iterator[KSegment]:
        """Emit the loop over the segments of a K block: the batch of the batch-reduce GEMM."""
        space, kc, count = self.space, self.blocking.kc, self.blocking.segments_per_block
        run = self.size(space.run.extent)
        first: Int = 0 if space.k_blocks == 1 else k_block * count
        with loop(first, smaller(first + count, self.size(space.segments))) as number:
            tap, piece = unflatten(number, [None, self.size(space.segments_per_run)])
            start = piece * kc
            taps = unflatten(tap, [self.size(index.extent) for index in space.taps])
            at = dict(zip((*space.taps, space.run), (*taps, start), strict=True))
            are_equal = space.segments_per_run == 1 or space.run.extent % kc == 0
            steps = smaller(run, kc) if are_equal else smaller(run - start, kc)
            yield KSegment(number - first, at, tap * run + start, steps)

    def a_strides(self) -> dict[Index, Int]:
        """How far A moves with each index of the sum."""
        summed = (*self.space.taps, self.space.run)
        return {index: self.size(stride_of(self._a.offset, index) or 0) for index in summed}

    def a_rows(self, tile: TileAt) -> Strip:
        """The tile's rows of A, from the start of K."""
        strides = self.a_strides()
        starts = [row.bind(dict.fromkeys(strides, 0)).pointer(self._a) for row in tile.rows]
        return Strip(starts, strides[self.space.run])

    def b_panel(self, panel: Int, segment: KSegment) -> Strip:
        """One segment of a packed panel."""
        b, streams, abreast = self._b, self.blocking.streams, self.blocking.abreast
        stored, beside = unflatten(panel, [None, abreast])
        start = self.scope.pointer(b.start) + stored * self.size(b.panel_size)
        start += segment.first // streams * b.step + beside * (b.step // abreast)
        return Strip([start + self.size(self._stream_size * i) for i in range(streams)], b.step)

    def prefetcher(self, b: Strip, steps: Int, tile: TileAt) -> Prefetcher | None:
        """Each row tile prefetches its share of the panel that the next task will need here.

        A lone row tile reads B too fast for that, and is better left to the CPU's own prefetcher.
        """
        tiles, streams, abreast = self.space.tiles, self.blocking.streams, self.blocking.abreast
        if not self.blocking.tasks_share_b or tiles == 1:
            return None
        step_bytes = self._b.step * self._b.start.stored.bits // 8
        sharers = maximum(tiles // streams, 1) * abreast  # of each stream
        pace = ceil_div(step_bytes, sharers * streams) * minimum(tiles - 1, 1)  # bytes a step
        stored = (self.panels[1] - self.panels[0] + (abreast - 1)) // abreast
        ahead = b.starts[0] + stored * self.size(self._b.panel_size)
        part, stream = unflatten(tile.row_tile, [None, streams])
        if abreast > 1:
            part = part * abreast + tile.panel % abreast
        if streams > 1:
            ahead += stream * self.size(self._stream_size)
        share = ahead.cast(u8) + part * steps * self.size(pace)

        def prefetch(k: Val) -> None:
            start = share + k * self.size(pace)
            for line in range(0, pace * b.unroll if isinstance(pace, int) else 1, LINE_BYTES):
                (start + line).prefetch(level=2)

        return prefetch

    def a_prefetcher(self, a: Strip) -> Prefetcher | None:
        """Each tile prefetches the next one's rows of A, if they lie close together."""
        space, size, mr = self.space, self._a.stored.bits // 8, self.blocking.mr
        if not (self.blocking.prefetches_a and space.rows and space.segments_per_run == 1):
            return None
        pitch, step = (stride_of(self._a.offset, index) for index in (space.rows[-1], space.run))
        run = space.run.extent
        if not (isinstance(pitch, int) and isinstance(step, int) and isinstance(run, int)):
            return None
        if not 0 < pitch <= 2 * run * step:
            return None
        ahead, pace = (a.starts[0] + mr * pitch).cast(u8), -(-mr * pitch * size // run)

        def prefetch(k: Val) -> None:
            for line in range(0, pace * a.unroll, LINE_BYTES):
                (ahead + k * pace + line).prefetch()

        return prefetch

    @cached_property
    def _stream_size(self) -> Dim:
        return ceil_div(self.space.panels, self.blocking.abreast) * self._b.panel_size

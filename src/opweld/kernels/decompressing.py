"""A contraction whose right operand stays in memory as 8-bit or 4-bit codes.

Decoding one token reads every weight once, so a quarter of the bytes can be four times the speed.
The more rows there are, the more a decoded weight is worth keeping: a lone row multiplies the codes
themselves, a few decode in registers, and many share a block that is decoded into the cache.
"""

from dataclasses import dataclass

from opweld.jit.control import loop, when
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val
from opweld.kernels.brgemm import Strip, Tile, trips
from opweld.kernels.contraction import Contraction, Segment, Task
from opweld.kernels.decoding import Decoding
from opweld.kernels.scope import Scope
from opweld.kernels.tiling import FEW_TILES
from opweld.runtime.kernel import Frame
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, at_most, ceil_div
from opweld.tensor.dtypes import DType, f32


@dataclass(frozen=True)
class Decompressing(Contraction):
    decoding: Decoding

    @property
    def b_type(self) -> DType:
        return self.decoding.codes

    @cached_property
    def b_step(self) -> int:
        return self.tiling.width * self.decoding.codes.bits // 8

    @cached_property
    def panel_size(self) -> Dim:
        packing = self.decoding.packing
        return ceil_div(self.depth, packing * self.tiling.streams) * packing * self.b_step

    @property
    def few_rows(self) -> int:
        """The most that decode in registers."""
        return FEW_TILES * self.tiling.height

    @property
    def scratch_bytes(self) -> Dim:
        t = self.tiling
        block = 4 * t.panels * t.segments * t.segment * t.width
        return self.waiting_bytes + (0 if at_most(self.row_count, self.few_rows) else block)

    def emit(self, frame: Frame, task: Val) -> None:
        rows, lone = frame.value(self.row_count), int(self.decoding.is_steady)
        few = (rows > lone) & (rows <= self.few_rows)
        for kind, applies in ((_Lone, rows <= lone), (_Few, few), (_Many, rows > self.few_rows)):
            if applies is not False:
                with when(applies):
                    kind(self, frame, task).emit()


class _DecodingTask(Task):
    plan: Decompressing

    def scope_of(self, panel: Int, segment: Segment) -> Scope:
        return self.scope.bind({**segment.at, self.plan.decoding.panel: panel})

    def weights(self, panel: Int, segment: Segment, columns: list[int]) -> Strip:
        codes, scope = self.packed(panel, segment), self.scope_of(panel, segment)
        return self.plan.decoding.weights(codes, scope, columns)


class _Lone(_DecodingTask):
    def sweep(self, turn: Val, heights: list[int]) -> None:
        super().sweep(turn, [1])

    def add_products(self, sums: Tile, a: Strip, tile: Val, panel: Int, segment: Segment) -> None:
        codes, scope = self.packed(panel, segment), self.scope_of(panel, segment)
        self.plan.decoding.add_row(sums, a, codes, segment.depth, scope)


class _Few(_DecodingTask):
    def sweep(self, turn: Val, heights: list[int]) -> None:
        known = isinstance(self.plan.row_count, int)
        super().sweep(turn, heights if known else heights[::2])  # which halves the code

    def add_products(self, sums: Tile, a: Strip, tile: Val, panel: Int, segment: Segment) -> None:
        sums.add_products(a, self.weights(panel, segment, list(sums.columns)), segment.depth)


class _Many(_DecodingTask):
    def sweep(self, turn: Val, heights: list[int]) -> None:
        width, lanes = self.tiling.width, self.tiling.lanes
        columns = [lanes] * (width // lanes)
        with loop(*self.panels) as panel, self.each_segment(turn) as segment:
            weights, block = self.weights(panel, segment, columns), self._decoded(panel, segment)
            for first, count in trips(segment.depth, weights.unroll):
                for k in range(count):
                    for j, vector in enumerate(weights.row(self.plan.dot, first, k, columns)):
                        (block + ((first + k) * width + j * lanes)).store(vector)
        super().sweep(turn, heights)

    def add_products(self, sums: Tile, a: Strip, tile: Val, panel: Int, segment: Segment) -> None:
        fetch = self.fetcher(self.packed(panel, segment), segment.depth, tile)
        b = Strip([self._decoded(panel, segment)], self.tiling.width)
        sums.add_products(a, b, segment.depth, fetch)

    def _decoded(self, panel: Int, segment: Segment) -> Pointer:
        t, block = self.tiling, self.scope.frame.scratch + self.size(self.plan.waiting_bytes)
        number = (panel - self.panels[0]) * t.segments + segment.number
        return block.cast(f32) + number * (t.segment * t.width)

"""Weight-only quantised GEMM: float activations, and weights that stay 8-bit or 4-bit in memory.

Generating one token reads every weight once, so a quarter of the bytes can be four times the speed.
The more rows there are, the more a dequantised weight is worth keeping. The kernel has a path for
each case, and with an unknown M it chooses at run time:

    GEMV, M = 1    sums += (A @ codes) * scale             for each segment of K
    small M        sums += A @ (codes * scale)             in registers, for each row tile
    large M        block = codes * scale                   into scratch memory, once a K block
                   sums += A @ block                       for each row tile
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from opweld.formula.expr import Expr, Load, substitute, walk
from opweld.jit.control import loop, when
from opweld.jit.memory import Pointer
from opweld.jit.target import Target
from opweld.jit.values import Int, Val
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.common import if_at_most
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.blocking import FEW_TILES, MAX_KC, WeightTraits
from opweld.kernels.gemm.formats.dequantize import Dequantizer
from opweld.kernels.gemm.pack_a import pack_a
from opweld.kernels.gemm.pack_b import NIBBLES, PackedB, batch_start, pack_nibbles, tabulate
from opweld.kernels.gemm.prologue import GemmOperand, QuantizedTensor
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.task import GemmSpace, GemmTask, KSegment, TileAt
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.microkernel.brgemm import Dot, Strip, Tile, trips
from opweld.tensor.dims import Call, Dim, Index, atoms_of, ceil_div, minimum
from opweld.tensor.dtypes import FLOATS, DType, f32, u8
from opweld.tensor.memory import TensorView

MAX_VECTORS = 3  # in a row of the tile: each also holds its codes, its scale and its zero point


@dataclass(frozen=True, kw_only=True)
class WeightOnlyFormat(WeightFormat):
    dequantizer: Dequantizer | None = None  # set by `pack`

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        if b.quantized is None or a.value.dtype not in FLOATS:
            return None
        *taps, run = split_into_groups(spec, b.quantized)[0].summed
        if b.quantized.codes.dtype.bits == 4 and run.extent % NIBBLES != 0:
            # A word of 4-bit codes must not be cut, so an odd K has to be a single segment.
            if taps or not isinstance(run.extent, int) or not 1 < run.extent <= MAX_KC:
                return None
        return cls(dot=Dot())

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        assert b.quantized
        spec, renamed = split_into_groups(spec, b.quantized)
        left = pack_a(spec, a.floats(), self.dot, context)
        prepared = PreparedGemm.of(spec, left, b.quantized.codes, self.accumulator)
        return replace(prepared, b_parameters=_parameters(spec, b.quantized), renamed=renamed)

    def traits(self, b_type: DType) -> WeightTraits:
        return WeightTraits(
            step_bytes=b_type.bits / 8,
            spare_registers=1,
            max_vectors=MAX_VECTORS,
            k_granule=NIBBLES,
            allows_streams=b_type.bits == 8,
            dequantized_step_bytes=4,
        )

    def pack(
        self, b: TensorView, parameters: Sequence[Expr], space: GemmSpace, context: PlanContext
    ) -> tuple[PackedB, Self]:
        if b.dtype.bits == 4:
            packed = pack_int4(b, space, context)
        else:
            packed, _ = super().pack(b, parameters, space, context)
        return packed, replace(self, dequantizer=_dequantizer(b.dtype, parameters, space, context))

    def scratch_bytes(self, space: GemmSpace) -> Dim:
        b = space.blocking
        block_bytes = 4 * b.panels_per_task * b.segments_per_block * b.kc * b.nr
        return if_at_most(space.m, FEW_TILES * b.mr, 0, block_bytes)

    def paths(self, task: GemmTask) -> Iterator[WeightFormat]:
        assert self.dequantizer
        m, few_rows = task.size(task.space.m), FEW_TILES * task.blocking.mr
        gemv_rows = 1 if self.dequantizer.is_per_run else 0
        conditions = (
            (_Gemv, m <= gemv_rows),
            (_SmallM, (m > gemv_rows) & (m <= few_rows)),
            (_LargeM, m > few_rows),
        )
        for path, applies in conditions:
            if applies is not False:
                with when(applies):
                    yield path(dot=self.dot, dequantizer=self.dequantizer)


# ---- Packing ----


def _parameters(spec: ContractionSpec, b: QuantizedTensor) -> tuple[Expr, ...]:
    """A weight's scale and, if there is one, its zero point."""
    return tuple(x[spec.b_at] for x in (b.scales, b.zero_points) if x is not None)


def split_into_groups(
    spec: ContractionSpec, b: QuantizedTensor
) -> tuple[ContractionSpec, dict[Index, Dim]]:
    """Where scales are by group along K or N, split that index into (group, member), so that the
    scale is the same throughout the inner loop. Also gives the old indices in terms of the new."""
    loads = (x for x in walk(_parameters(spec, b)) if isinstance(x, Load))
    divisions = [atom for load in loads for atom in atoms_of(load.offset) if isinstance(atom, Call)]
    renamed: dict[Index, Dim] = {}

    def split(index: Index) -> tuple[Index, Index] | None:
        for division in divisions:
            if division.left == index and index.extent % division.right == 0:
                group, member = Index(index.extent // division.right), Index(division.right)
                renamed[index] = group * division.right + member
                return group, member
        return None

    if along_k := split(spec.summed[-1]):
        spec = replace(spec, summed=(*spec.summed[:-1], *along_k))
    if along_n := split(spec.column):
        group, member = along_n
        spec = replace(spec, outer=(group, *spec.outer), column=member)
    return spec.renamed(renamed), renamed


def pack_int4(b: TensorView, space: GemmSpace, context: PlanContext) -> PackedB:
    joined, panels = pack_nibbles(b, len(space.batch), space.blocking.packing, context)
    step = space.blocking.nr // 2
    return PackedB(
        start=Load.plain(joined.buffer, u8, batch_start(panels, space.batch) // 2),
        step=step,
        panel_size=ceil_div(space.k_steps, NIBBLES) * NIBBLES * step,
        dtype=b.dtype,
    )


def _dequantizer(
    codes: DType, parameters: Sequence[Expr], space: GemmSpace, context: PlanContext
) -> Dequantizer:
    """Tabulate the scale and the zero point in f32, panel by panel as the codes lie."""
    panel, lane = Index(space.panels), Index(space.blocking.nr)
    column = minimum(panel * lane.extent + lane, space.column.extent - 1)
    order = [*space.batch, panel, *space.taps, space.run, lane]
    by_panel = substitute(parameters, {space.column: column})
    scale, *zero = (tabulate(x.astype(f32), order, context) for x in by_panel)
    return Dequantizer(
        codes=codes,
        panel=panel,
        lane=lane,
        run=space.run,
        scale=scale,
        zero=zero[0] if zero else None,
    )


# ---- The three paths ----


@dataclass(frozen=True, kw_only=True)
class _Path(WeightFormat):
    dequantizer: Dequantizer

    def scope(self, task: GemmTask, panel: Int, segment: KSegment) -> Scope:
        return task.scope.bind({**segment.at, self.dequantizer.panel: panel})

    def weights(
        self, task: GemmTask, panel: Int, segment: KSegment, columns: Sequence[int]
    ) -> Strip:
        codes = task.b_panel(panel, segment)
        return self.dequantizer.weights(codes, self.scope(task, panel, segment), columns)


class _Gemv(_Path):
    def tile_heights(self, space: GemmSpace) -> list[int]:
        return [1]

    def accumulate_segment(
        self, task: GemmTask, tile: TileAt, sums: Tile, a: Strip, segment: KSegment
    ) -> None:
        codes, scope = task.b_panel(tile.panel, segment), self.scope(task, tile.panel, segment)
        self.dequantizer.add_gemv(sums, a, codes, segment.steps, scope)


class _SmallM(_Path):
    def tile_heights(self, space: GemmSpace) -> list[int]:
        """With an unknown M, every other height will do, which halves the code."""
        heights = super().tile_heights(space)
        return heights if isinstance(space.m, int) else heights[::2]

    def accumulate_segment(
        self, task: GemmTask, tile: TileAt, sums: Tile, a: Strip, segment: KSegment
    ) -> None:
        sums.add_products(a, self.weights(task, tile.panel, segment, sums.columns), segment.steps)


class _LargeM(_Path):
    def begin_k_block(self, task: GemmTask, k_block: Val) -> None:
        nr, lanes = task.blocking.nr, task.blocking.lanes
        columns = [lanes] * (nr // lanes)
        with loop(*task.panels) as panel, task.each_segment(k_block) as segment:
            weights = self.weights(task, panel, segment, columns)
            block = self._block(task, panel, segment)
            for first, count in trips(segment.steps, weights.unroll):
                for k in range(count):
                    for j, vector in enumerate(weights.row(self.dot, first, k, columns)):
                        (block + ((first + k) * nr + j * lanes)).store(vector)

    def accumulate_segment(
        self, task: GemmTask, tile: TileAt, sums: Tile, a: Strip, segment: KSegment
    ) -> None:
        prefetch = task.prefetcher(task.b_panel(tile.panel, segment), segment.steps, tile)
        b = Strip([self._block(task, tile.panel, segment)], task.blocking.nr)
        sums.add_products(a, b, segment.steps, prefetch)

    def _block(self, task: GemmTask, panel: Int, segment: KSegment) -> Pointer:
        """Where one segment of a panel lies, dequantised."""
        b, start = task.blocking, task.scratch + task.size(task.space.partial_sum_bytes)
        number = (panel - task.panels[0]) * b.segments_per_block + segment.number
        return start.cast(f32) + number * (b.kc * b.nr)

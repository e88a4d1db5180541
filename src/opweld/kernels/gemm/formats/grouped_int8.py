"""8-bit or 4-bit weights times float activations, which are quantised to int8 by group on the fly.

Each group of K is summed exactly in integers, and then added in scaled:

    sums += (sum a * b - zero_b * sum a) * scale_a * scale_b

One row reads each weight once, so bytes are time: a group's scale is kept in f16, as a share of the
largest in its column, and the epilogue multiplies by that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from opweld.formula.expr import Constant, Expr, Load, Reduce, as_load, constant, substitute, walk
from opweld.formula.operators import where
from opweld.jit.memory import Pointer
from opweld.jit.target import Target
from opweld.jit.values import Val, fma
from opweld.kernels.codegen.scope import Scope, VectorSpan
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.blocking import STREAMS, Packing, WeightTraits
from opweld.kernels.gemm.pack_b import PackedB, pack_nibbles, pack_panels, tabulate
from opweld.kernels.gemm.prologue import GemmOperand, QuantizedTensor
from opweld.kernels.gemm.quantize_a import SCALE_AT, SUM_AT, quantize_a
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.task import GemmSpace, GemmTask, KSegment, TileAt
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.microkernel.brgemm import Dot, Strip, Tile
from opweld.kernels.microkernel.group_dots import MOST_MEMBERS, GroupDot, group_dot
from opweld.tensor.dims import Call, Index, atoms_of, indices_of, minimum
from opweld.tensor.dtypes import FLOATS, DType, f16, f32, s8, s32, u8, u32
from opweld.tensor.memory import TensorView

VECTORS = 2  # in a row of the tile, which exists twice: in integers and in floats
LEAST_STEPS = 1 << 13  # of one column, in a task: with one row, that is 32 KB from memory


@dataclass(frozen=True, kw_only=True)
class GroupedFormat(WeightFormat):
    """`scale` and `zero` are read from tables by `panel` and `lane`, where they vary."""

    bits: ClassVar[int]
    sums: GroupDot
    members: int  # of a group
    shift: int  # what flipping the top bit of each code adds to it, if `sums` needs that
    panel: Index | None = None
    lane: Index | None = None
    scale: Expr | None = None
    zero: Expr | None = None

    def packed_codes(self, b: TensorView, packing: Packing, context: PlanContext) -> TensorView:
        raise NotImplementedError

    def quadruples(self, words: Val) -> list[Val]:
        """The codes in one step of a vector of columns, as bytes, four to a column."""
        raise NotImplementedError

    # ---- Planning ----

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        if not (a.may_be_quantized and b.quantized and a.value.dtype in FLOATS):
            return None
        codes = b.quantized.codes.dtype
        if codes.bits != cls.bits or not (members := _group_size(spec, b.quantized)):
            return None
        if members * cls.bits <= 32:  # a group of one step would not be a segment of its own
            return None
        zero = _parameters(spec, b.quantized)[1]
        if not (isinstance(zero, Constant) or (isinstance(zero, Load) and zero.stored.bits <= 8)):
            return None
        sums, is_signed = group_dot(cls.bits, target), codes.kind == "signed"
        shift = (is_signed - (cls.bits == 8 and sums.b_type is s8)) << cls.bits - 1
        dot = Dot(a_type=s8, depth=32 // cls.bits)
        return cls(dot=dot, sums=sums, members=members, shift=shift)

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        assert b.quantized
        (k,), parameters = spec.summed, _parameters(spec, b.quantized)
        group, member = Index(k.extent // self.members), Index(self.members)
        scale, zero = substitute(parameters, {k: group * self.members})
        spec = replace(spec, summed=(group, member)).renamed({k: group * self.members + member})
        factor = -int(zero.value + self.shift) if isinstance(zero, Constant) else -1
        codes = quantize_a(spec.a_view(a.floats()), factor, self.bits == 4, context)
        peak, share = scale, constant(1, f32)
        if group in scale.indices:
            peak = tabulate(Reduce(f32, (abs(scale),), "maximum", (group,)), [spec.column], context)
            share = scale / where(peak > 0, peak, 1)
        return PreparedGemm(
            outer=spec.outer,
            summed=spec.summed,
            column=spec.column,
            a=codes,
            b=spec.b_view(b.quantized.codes),
            result=self.accumulator * peak,
            b_parameters=(share, zero),
        )

    def traits(self, b_type: DType) -> WeightTraits:
        return WeightTraits(
            step_bytes=4,
            spare_registers=self.sums.spare,
            max_vectors=VECTORS,
            allows_streams=False,
            needs_streams=self.members // self.dot.depth % STREAMS == 0,
            least_products=LEAST_STEPS,
        )

    def pack(
        self, b: TensorView, parameters: Sequence[Expr], space: GemmSpace, context: PlanContext
    ) -> tuple[PackedB, Self]:
        (groups, members, n), nr = b.shape, space.blocking.nr
        matrix = b.viewed(b.layout.restrided([groups * members, n], b.layout.strides[1:]))
        codes = self.packed_codes(matrix, space.blocking.packing, context)
        start = Load.plain(codes.buffer, u8, codes.layout.offset)
        size = space.k_steps // space.blocking.streams * 4 * nr
        packed = PackedB(start=start, step=4 * nr, panel_size=size, dtype=b.dtype)

        panel, lane = Index(space.panels), Index(nr)
        share, zero = substitute(parameters, {space.column: minimum(panel * nr + lane, n - 1)})

        def table(value: Expr, dtype: DType) -> Expr:
            return tabulate(value, [panel, *space.taps, lane], context, dtype)

        scales = None if isinstance(share, Constant) else table(share, f16)
        zeros = None if isinstance(zero, Constant) else table(zero, _byte(as_load(zero).stored))
        return packed, replace(self, panel=panel, lane=lane, scale=scales, zero=zeros)

    # ---- Emitting ----

    def tile_heights(self, space: GemmSpace) -> list[int]:
        """An unknown M is mostly a prompt, or else the one row of decoding."""
        if isinstance(space.m, int):
            return super().tile_heights(space)
        return sorted({space.blocking.mr, -(-space.blocking.mr // 2), 1}, reverse=True)

    def accumulate_segment(
        self, task: GemmTask, tile: TileAt, sums: Tile, a: Strip, segment: KSegment
    ) -> None:
        """A segment is one group."""
        assert self.panel and self.lane
        lanes, b = sums.columns[0], task.b_panel(tile.panel, segment)
        scope, span = (
            task.scope.bind({**segment.at, self.panel: tile.panel}),
            VectorSpan(self.lane, lanes),
        )
        vectors = [scope.bind({self.lane: j * lanes}, span) for j in range(len(sums.columns))]
        trailers = [row + self.members for row in a.starts]
        offsets = [[self._offset(row, vector) for vector in vectors] for row in trailers]
        partials = [list(map(self.sums.begin, row)) for row in offsets]
        for step in range(self.members // self.dot.depth):
            words = (
                (b.at(0, step).cast(u32) + j * lanes).load_bits(lanes) for j in range(len(vectors))
            )
            for part, codes in enumerate(zip(*map(self.quadruples, words), strict=True)):
                for row, own in zip(a.starts, partials, strict=True):
                    four = (row + step * self.dot.depth).cast(s32)[part].splat(lanes)
                    own[:] = (self.sums.add(x, four, y) for x, y in zip(own, codes, strict=True))
        for i, trailer in enumerate(trailers):
            scale = (trailer + SCALE_AT).cast(f32).load().splat(lanes)
            cells = zip(vectors, sums.sums[i], partials[i], offsets[i], strict=True)
            for vector, total, partial, offset in cells:
                both = scale if self.scale is None else scale * vector[self.scale]
                total.value = fma(self.sums.end(partial, offset).to(f32), both, total.value)

    def _offset(self, trailer: Pointer, vector: Scope) -> Val:
        """-zero_b * sum a. A zero point that is the same everywhere is in the stored sum."""
        total = (trailer + SUM_AT).cast(s32).load().splat(vector.lanes)
        return total if self.zero is None else total * (vector[self.zero] + self.shift)


class GroupedInt8Format(GroupedFormat):
    bits = 8

    def packed_codes(self, b: TensorView, packing: Packing, context: PlanContext) -> TensorView:
        return pack_panels(b, 0, self.dot.depth, packing, context)

    def quadruples(self, words: Val) -> list[Val]:
        return [(words ^ 0x80808080 if self.shift else words).bitcast(s8)]


class GroupedInt4Format(GroupedFormat):
    bits = 4

    def packed_codes(self, b: TensorView, packing: Packing, context: PlanContext) -> TensorView:
        return pack_nibbles(b, 0, packing, context)[0]

    def quadruples(self, words: Val) -> list[Val]:
        words = words ^ 0x88888888 if self.shift else words
        return [(half & 0x0F0F0F0F).bitcast(s8) for half in (words, words >> 4)]


def in_panels(codes: TensorView, context: PlanContext) -> TensorView:
    """A matrix of 8-bit codes in the very buffer that its product will read."""
    streams = STREAMS if codes.shape[0] % (4 * STREAMS) == 0 else 1
    return pack_panels(codes, 0, 4, Packing(VECTORS * context.target.lanes, streams), context)


def _parameters(spec: ContractionSpec, b: QuantizedTensor) -> tuple[Expr, Expr]:
    """A weight's scale and its zero point, which is a constant if it is the same for all."""
    zero = constant(0, s32) if b.zero_points is None else b.zero_points[spec.b_at]
    data = zero.buffer.data if isinstance(zero, Load) else None
    if data is not None and data.size and (data == data[0]).all():
        zero = constant(int(data[0]), s32)
    return b.scales[spec.b_at], zero


def _group_size(spec: ContractionSpec, b: QuantizedTensor) -> int | None:
    """The most elements of K that share the scale and the zero point, if B is one matrix."""
    used = frozenset().union(*map(indices_of, spec.b_at))
    k, parameters = spec.summed[-1], _parameters(spec, b)
    if used != {k, spec.column} or not isinstance(k.extent, int) or not k.extent:
        return None
    loads = (x for x in walk(parameters) if isinstance(x, Load))
    calls = (atom for load in loads for atom in atoms_of(load.offset) if isinstance(atom, Call))
    floors = [call for call in calls if (call.function, call.left) == ("floor", k)]
    if any(k in x.indices for x in substitute(parameters, dict.fromkeys(floors, 0))):
        return None
    lengths = [k.extent, *(floor.right for floor in floors)]
    sizes = (MOST_MEMBERS, MOST_MEMBERS // 2, MOST_MEMBERS // 4)
    return next((size for size in sizes if all(n % size == 0 for n in lengths)), None)


def _byte(dtype: DType) -> DType:
    return s8 if dtype.kind == "signed" else u8

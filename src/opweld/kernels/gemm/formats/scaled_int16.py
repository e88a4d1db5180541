"""f32 products on pairs of int16, where `fpmath_mode` permits an error like tf32's.

Each row of A and each column of B is scaled to an L2 norm under the root of 2**31. By Cauchy and
Schwarz no sum can then overflow, and the error is about 9e-6 * |a| * |b|.

First each channel of A is multiplied by the most that it counts in any column, and the weights are
divided by that. A channel that is huge but counts for little then takes no bits from the others.

In a row with an infinity, the scale is infinite and the codes are the signs of the infinities. So
the results are infinite too, and of the right sign.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opweld.analysis.constants import is_constant
from opweld.formula import operators as f
from opweld.formula.expr import Expr, substitute
from opweld.formula.field import At, Field, stored
from opweld.jit.target import Target
from opweld.jit.values import fma
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.pack_a import pack_a
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.task import GemmTask, KSegment, TileAt
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.loopnest.kernel import plan_fields
from opweld.kernels.microkernel.brgemm import Dot, Strip, Tile
from opweld.kernels.microkernel.dots import FusedInt16Dot, int16_dot
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import at_most, indices_of, product, static
from opweld.tensor.dtypes import DType, f32, s16, s32
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView

SPEED_OVER_F32 = 1.6
MOST_NORM = 46_300  # the root of 2**31, less what computing a norm in f32 may miss
MOST_CHANNELS = 1 << 13  # the error grows with their root, and here it is twice that of tf32
FEWEST_CHANNELS = 32
LARGEST_DIVISOR = 2.0**126  # the reciprocal of more is denormal, and so counts as 0
SCALE_CODES = 2  # the room that an f32 takes
FEWEST_USES = 128  # of each element of A: with fewer, scaling it costs more than is saved


@dataclass(frozen=True, kw_only=True)
class ScaledInt16Format(WeightFormat):
    """Each sum reads one row of A, whose scale is applied in the epilogue."""

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> "ScaledInt16Format | None":
        is_relaxed = a.fpmath_mode != "strict" and a.value.dtype is f32
        if not is_relaxed or target.isa not in ("avx2", "avx512"):
            return None
        used = frozenset().union(*map(indices_of, spec.b_at))
        if not (is_constant(b.value) and spec.is_k_contiguous and spec.column in used):
            return None
        if b.quantized or any(index.extent != 1 for index in used.intersection(spec.outer)):
            return None
        *taps, channels, columns = (x.extent for x in (*spec.summed, spec.column))
        pays = at_most(FEWEST_CHANNELS, channels) and at_most(FEWEST_USES, product(taps) * columns)
        if not (pays and isinstance(channels, int) and channels <= MOST_CHANNELS):
            return None
        fused = FusedInt16Dot(a_type=s16, b_type=s16, sum_type=s32, depth=2)
        pairs = fused if "u8s8" in target.dots else int16_dot(s16)
        if spec.borders or product(taps) != 1:
            dot = Dot(a_type=s16, depth=2, spare=pairs.spare)
            return WindowedInt16Format(dot=dot, pairs=pairs, scale_at=channels + channels % 2)
        return cls(dot=pairs)

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        norm = MOST_NORM - math.sqrt(static(spec.summed[-1].extent)) / 2  # rounding adds that
        whole, outer = spec.b_view(b.floats()), len(spec.outer)
        matrix = whole.layout.restrided(whole.shape[outer:], whole.layout.strides[outer:])
        right, b_steps, importance = _weight_codes(stored(whole.viewed(matrix)), norm, context)
        inner, rank = spec.a_order[-1], a.value.rank
        rows = stored(context.contiguous_along(a.floats(), spec.a_order))
        rows *= importance.along(inner, rank)
        steps = _table(_steps(rows, inner, norm), context)
        codes = f.where(
            abs(rows) < math.inf, f.rint(rows * _divided(1.0, steps)), f.clip(rows, -1, 1)
        )
        left, total = self._left(spec, codes, steps, context)
        shared_by_rows = right.layout.restrided(whole.shape, [*[0] * outer, *right.layout.strides])
        return PreparedGemm(
            outer=spec.outer,
            summed=spec.summed,
            column=spec.column,
            a=spec.a_view(left),
            b=right.viewed(shared_by_rows),
            result=total(b_steps[(*[0] * len(spec.summed), spec.column)]),
        )

    def _left(
        self, spec: ContractionSpec, codes: Field, steps: Field, context: PlanContext
    ) -> tuple[TensorView, Callable[[Expr], Expr]]:
        """A in memory, and the finished sum for a step of B."""
        left = pack_a(spec, _kept(codes, s16, spec.a_order, context), self.dot, context)
        (step,) = substitute([steps[spec.a_at]], dict.fromkeys(spec.summed, 0))
        return left, lambda b_step: self.accumulator.astype(f32) * b_step * step


@dataclass(frozen=True, kw_only=True)
class WindowedInt16Format(ScaledInt16Format):
    """A sum reads several pixels, each with a scale of its own, which follows its codes in memory.

    So each tap is summed in integers, and then added to f32 sums.
    """

    pairs: Dot
    scale_at: int

    def _left(
        self, spec: ContractionSpec, codes: Field, steps: Field, context: PlanContext
    ) -> tuple[TensorView, Callable[[Expr], Expr]]:
        inner = spec.a_order[-1]
        ranges = [spec.borders.get(axis, (0, size)) for axis, size in enumerate(codes.shape)]
        ranges[inner] = 0, self.scale_at + SCALE_CODES
        whole = Layout.dense([stop - start for start, stop in ranges], s16, spec.a_order)
        memory, shape = TensorView.temporary(whole), list(whole.shape)

        def filled(layout: Layout, field: Field) -> Kernel:
            def element(at: At) -> Expr:
                return field.get(tuple(i + start for i, (start, _) in zip(at, ranges, strict=True)))

            return plan_fields(
                [(memory.viewed(layout), Field(layout.shape, element))], context.target
            )

        shape[inner] = codes.shape[inner]
        of_codes = whole.restrided(shape, whole.strides)
        shape[inner] = 1
        halved = [stride // SCALE_CODES for stride in whole.strides]
        of_steps = Layout(shape, f32, strides=halved, offset=self.scale_at // SCALE_CODES)
        context.define([filled(of_codes, codes), filled(of_steps, steps)])
        left = memory.viewed(whole.sliced([-start for start, _ in ranges], of_codes.shape))
        return left, lambda b_step: self.accumulator * b_step

    def accumulate_segment(
        self, task: GemmTask, tile: TileAt, sums: Tile, a: Strip, segment: KSegment
    ) -> None:
        own = Tile(self.pairs, len(tile.rows), sums.columns)
        super().accumulate_segment(task, tile, own, a, segment)
        to_scale = self.scale_at - segment.at[task.space.run] * self.dot.depth
        for row, parts, totals in zip(a.starts, own.sums, sums.sums, strict=True):
            step = (row + to_scale).cast(f32).load()
            for part, total in zip(parts, totals, strict=True):
                total.value = fma(part.value.to(f32), step, total.value)


def _weight_codes(b: Field, norm: float, context: PlanContext) -> tuple[TensorView, Field, Field]:
    """Of B[*taps, channel, column]: its codes, each column's step, and each channel's weight.

    A column with a NaN or an infinity gets a step of NaN.
    """
    *taps, channel = summed = range(b.rank - 1)
    peaks = _table(abs(b).max(summed), context)
    shares = f.where(peaks < math.inf, _divided(abs(b), peaks), 0)
    importance = _table(shares.max([*taps, -1]), context)
    balanced = _divided(b, importance)
    steps = _table(_steps(balanced, channel, norm).max(taps) + peaks * 0, context)
    return _kept(f.rint(_divided(balanced, steps)), s16, range(b.rank), context), steps, importance


def _table(field: Field, context: PlanContext) -> Field:
    return stored(_kept(field, f32, range(field.rank), context))


def _kept(field: Field, dtype: DType, order: Sequence[int], context: PlanContext) -> TensorView:
    view = TensorView.temporary(Layout.dense(field.shape, dtype, order))
    context.define([plan_fields([(view, field)], context.target)])
    return view


def _steps(x: Field, axis: int, norm: float) -> Field:
    """What one code stands for, so that the codes along this axis fit 16 bits and that norm."""
    peak = abs(x).max([axis])
    unit = f.minimum(peak, LARGEST_DIVISOR)
    share = x * _divided(1.0, unit)  # the squares of `x` itself could overflow or vanish
    by_norm = unit * (f.sqrt((share * share).sum([axis])) / norm)
    return f.where(peak < math.inf, f.maximum(by_norm, peak / (s16.limits[1] - 1)), peak)


def _divided(x: Field | float, by: Field) -> Field:
    """0 where `by` is. A NaN in `by` reaches the result through the scale."""
    return f.where(by > 0, x / by, 0)

"""f32 products on pairs of int16, where `fpmath_mode` permits an error like tf32's.

Each row of A and each column of B is scaled to an L2 norm under the root of 2**31. By Cauchy and
Schwarz no sum can then overflow, and the error is about 9e-6 * |a| * |b|.

First each channel of A is multiplied by the most that it counts in any column, and the weights are
divided by that. A channel that is huge but counts for little then takes no bits from the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from opweld.analysis.constants import is_constant
from opweld.formula import operators as f
from opweld.formula.expr import substitute
from opweld.formula.field import Field, stored
from opweld.jit.target import Target
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.pack_a import pack_a
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.loopnest.kernel import plan_fields
from opweld.kernels.microkernel.dots import FusedInt16Dot, int16_dot
from opweld.tensor.dims import indices_of, product, static
from opweld.tensor.dtypes import DType, f32, s16, s32
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView

SPEED_OVER_F32 = 1.6
MOST_NORM = 46_300  # the root of 2**31, less what computing a norm in f32 may miss
MOST_DEPTH = 1 << 13  # the error grows with the root of K, and here it is twice that of tf32
FEWEST_CHANNELS = 32
FEWEST_USES = 128  # of each element of A: with fewer, scaling it costs more than is saved


@dataclass(frozen=True, kw_only=True)
class ScaledInt16Format(WeightFormat):
    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        if a.fpmath_mode == "strict" or not (
            target.isa in ("avx2", "avx512") and a.value.dtype is f32
        ):
            return None
        used = frozenset().union(*map(indices_of, spec.b_at))
        if not (is_constant(b.value) and spec.is_k_contiguous and spec.column in used):
            return None
        if b.quantized or any(index.extent != 1 for index in used.intersection(spec.outer)):
            return None
        *taps, channels, columns = (static(x.extent) for x in (*spec.summed, spec.column))
        pays = channels >= FEWEST_CHANNELS and math.prod(taps) * columns >= FEWEST_USES
        if not pays or math.prod(taps) * channels > MOST_DEPTH:
            return None
        fused = FusedInt16Dot(a_type=s16, b_type=s16, sum_type=s32, depth=2)
        return cls(dot=fused if "u8s8" in target.dots else int16_dot(s16))

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        depth = static(product(index.extent for index in spec.summed))
        norm = MOST_NORM - math.sqrt(depth) / 2  # rounding adds at most that
        whole, outer = spec.b_view(b.floats()), len(spec.outer)
        matrix = whole.layout.restrided(whole.shape[outer:], whole.layout.strides[outer:])
        right, b_steps, importance = _weight_codes(stored(whole.viewed(matrix)), norm, context)
        left, a_steps = _row_codes(spec, a.floats(), importance, norm, context)
        (a_step,) = substitute([a_steps[spec.a_at]], dict.fromkeys(spec.summed, 0))
        b_step = b_steps[(*[0] * len(spec.summed), spec.column)]
        shared_by_rows = right.layout.restrided(whole.shape, [*[0] * outer, *right.layout.strides])
        return PreparedGemm(
            outer=spec.outer,
            summed=spec.summed,
            column=spec.column,
            a=spec.a_view(pack_a(spec, left, self.dot, context)),
            b=right.viewed(shared_by_rows),
            result=self.accumulator.astype(f32) * b_step * a_step,
        )


def _weight_codes(b: Field, norm: float, context: PlanContext) -> tuple[TensorView, Field, Field]:
    """Of B[*taps, channel, column]: its codes, each column's step, and each channel's weight."""
    summed = range(b.rank - 1)
    peaks = _table(abs(b).max(summed), context)
    importance = _table(_divided(abs(b), peaks).max([*summed[:-1], -1]), context)
    balanced = _divided(b, importance)
    steps = _table(_steps(balanced, summed, norm), context)
    return _kept(f.rint(_divided(balanced, steps)), s16, range(b.rank), context), steps, importance


def _row_codes(
    spec: ContractionSpec, a: TensorView, importance: Field, norm: float, context: PlanContext
) -> tuple[TensorView, Field]:
    """The codes of A, and their steps. The pixels of a filter's window share the norm equally."""
    inner, taps = spec.a_order[-1], static(product(tap.extent for tap in spec.summed[:-1]))
    rows = stored(context.contiguous_along(a, spec.a_order)) * importance.along(inner, len(a.shape))
    steps = _table(_steps(rows, [inner], norm / math.sqrt(taps)), context)
    if window := _window_axes(spec):
        steps = _table(steps.max(window), context)
    return _kept(f.rint(rows * _divided(1.0, steps)), s16, spec.a_order, context), steps


def _table(field: Field, context: PlanContext) -> Field:
    return stored(_kept(field, f32, range(field.rank), context))


def _kept(field: Field, dtype: DType, order: Sequence[int], context: PlanContext) -> TensorView:
    view = TensorView.temporary(Layout.dense(field.shape, dtype, order))
    context.define([plan_fields([(view, field)], context.target)])
    return view


def _steps(x: Field, axes: Sequence[int], norm: float) -> Field:
    """What one code stands for, so that the codes along these axes fit 16 bits and that norm."""
    peak = abs(x).max(axes)
    share = x * _divided(1.0, peak)  # the squares of `x` itself could overflow or vanish
    return peak * f.maximum(f.sqrt((share * share).sum(axes)) / norm, 1 / (s16.limits[1] - 1))


def _divided(x: Field | float, by: Field) -> Field:
    """0 where `by` is. A NaN in `by` reaches the result through the scale."""
    return f.where(by > 0, x / by, 0)


def _window_axes(spec: ContractionSpec) -> list[int]:
    """The axes of A, other than its channels, along which one sum reads several positions."""
    taps = {index for index in spec.summed[:-1] if index.extent != 1}
    return [n for n, at in enumerate(spec.a_at) if n in spec.borders or taps & indices_of(at)]

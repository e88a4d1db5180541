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
        def kept(
            field: Field, dtype: DType = f32, order: Sequence[int] | None = None
        ) -> TensorView:
            view = TensorView.temporary(
                Layout.dense(field.shape, dtype, order or range(field.rank))
            )
            context.define([plan_fields([(view, field)], context.target)])
            return view

        whole, outer = spec.b_view(b.floats()), len(spec.outer)
        layout = whole.layout.restrided(whole.shape[outer:], whole.layout.strides[outer:])
        weights, channel = stored(whole.viewed(layout)), len(spec.summed) - 1
        depth = static(product(index.extent for index in spec.summed))
        norm = MOST_NORM - math.sqrt(depth) / 2  # rounding adds at most that
        peaks = stored(kept(abs(weights).max(range(channel + 1))))
        importance = stored(kept(_divided(abs(weights), peaks).max([*range(channel), -1])))
        weights = _divided(weights, importance)
        b_steps = stored(kept(_steps(weights, range(channel + 1), norm)))
        right = kept(f.rint(_divided(weights, b_steps)), s16)

        # A filter's window holds so many pixels, of which none has more than the image's most.
        source, inner = context.contiguous_along(a.floats(), spec.a_order), spec.a_order[-1]
        rows = stored(source) * importance.along(inner, len(source.shape))
        a_steps = stored(
            kept(_steps(rows, [inner], norm * math.sqrt(static(spec.summed[-1].extent) / depth)))
        )
        if window := _window_axes(spec):
            a_steps = stored(kept(a_steps.max(window)))
        left = kept(f.rint(rows * _divided(1.0, a_steps)), s16, spec.a_order)

        (a_step,) = substitute([a_steps[spec.a_at]], dict.fromkeys(spec.summed, 0))
        return PreparedGemm(
            outer=spec.outer,
            summed=spec.summed,
            column=spec.column,
            a=spec.a_view(pack_a(spec, left, self.dot, context)),
            b=right.viewed(
                right.layout.restrided(whole.shape, [*[0] * outer, *right.layout.strides])
            ),
            result=self.accumulator.astype(f32)
            * b_steps[(*[0] * (channel + 1), spec.column)]
            * a_step,
        )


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

"""int8 GEMM: 8-bit codes on both sides, summed exactly in 32 bits and scaled in the epilogue.

Zero points come in through compensation terms, which are tabulated beforehand:

    sum (a - za)(b - zb) = sum ab - za * sum b - zb * sum (a - za)
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from opweld.formula.expr import Constant, Expr, Load, constant, substitute
from opweld.formula.field import stored
from opweld.jit.target import Target
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.pack_a import pack_a, shifted_zero_point, with_sign
from opweld.kernels.gemm.pack_b import tabulate
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.microkernel.dots import Int16Dot, PackedDot, integer_dot
from opweld.tensor.dims import Index
from opweld.tensor.dtypes import f32, s8, s32, u8
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView


@dataclass(frozen=True, kw_only=True)
class Int8Format(WeightFormat):
    """VNNI or Arm's dot product where the CPU has one, and otherwise products of int16 pairs."""

    dot: PackedDot

    @property
    def speed_over_int16(self) -> float:
        """Convolution weighs this against Winograd on int16 products. Infinity rules that out."""
        return 1 if isinstance(self.dot, Int16Dot) else math.inf

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        if not (b.quantized and are_int8(spec, a, b)):
            return None
        return cls(dot=integer_dot(b.quantized.codes.dtype, target))

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        assert a.quantized and b.quantized
        left, right = a.quantized.codes, b.quantized.codes
        a_zero, b_zero, _ = quantization_parameters(spec, a, b)
        a_zero = shifted_zero_point(a_zero, left.dtype, self.dot.a_type)
        b_zero = shifted_zero_point(b_zero, right.dtype, self.dot.b_type)
        left = pack_a(spec, left, self.dot, context, fill=a_zero)
        right = with_sign(right, self.dot.b_type, context)
        if merges := spec.merges_inner_sums(self.dot.depth):
            order = spec.b_order(*spec.summed[-2:])
            right = context.reordered(right, Layout.dense(right.shape, right.dtype, order))

        def compensation(term: Expr) -> Expr:
            return tabulate(spec.sum_of(term), (*spec.outer, spec.column), context)

        total: Expr = self.accumulator
        at = (*spec.outer, *spec.summed)
        if not _is_always(a_zero, 0):
            total -= a_zero * compensation(stored(spec.b_view(right))[(*at, spec.column)])
        if not _is_always(b_zero, 0):
            total -= b_zero * compensation(stored(spec.a_view(left))[at] - a_zero)
        prepared = PreparedGemm.of(spec, left, right, rescaled(total, spec, a, b))
        return _with_inner_sums_merged(prepared) if merges else prepared


def are_int8(spec: ContractionSpec, a: GemmOperand, b: GemmOperand) -> bool:
    """Whether the operands can be multiplied as 8-bit codes. Their scales and zero points must stay
    the same throughout each sum, padding included."""
    summed = {index for index in spec.summed if index.extent != 1}
    for operand, at, is_padded in ((a, spec.a_at, bool(spec.borders)), (b, spec.b_at, False)):
        if (tensor := operand.quantized) is None or tensor.codes.dtype not in (s8, u8):
            return False
        varying = [x[at].indices for x in (tensor.scales, tensor.zero_points) if x is not None]
        if any(indices if is_padded else indices & summed for indices in varying):
            return False
        if not operand.value.dtype.is_float and not _is_always(tensor.scales[at], 1):
            return False
    return spec.is_k_contiguous


def quantization_parameters(spec: ContractionSpec, a: GemmOperand, b: GemmOperand) -> list[Expr]:
    """The zero point of A, that of B, and the product of their scales."""
    assert a.quantized and b.quantized
    zero_points = [
        constant(0, s32) if tensor.zero_points is None else tensor.zero_points[at]
        for tensor, at in ((a.quantized, spec.a_at), (b.quantized, spec.b_at))
    ]
    scale = a.quantized.scales[spec.a_at] * b.quantized.scales[spec.b_at]
    return substitute([*zero_points, scale], dict.fromkeys(spec.summed, 0))


def rescaled(total: Expr, spec: ContractionSpec, a: GemmOperand, b: GemmOperand) -> Expr:
    """An integer sum of float operands' codes, as a float. Any other sum is unchanged."""
    if total.dtype.is_float or not a.value.dtype.is_float:
        return total
    _, _, scale = quantization_parameters(spec, a, b)
    return total.astype(f32) * scale


def _with_inner_sums_merged(gemm: PreparedGemm) -> PreparedGemm:
    """The last two indices of the sum as one. Both operands are consecutive along them."""
    *others, outer, inner = gemm.summed
    run, axis = Index(outer.extent * inner.extent), len(gemm.outer) + len(others)

    def merged(view: TensorView) -> TensorView:
        shape, strides = list(view.shape), list(view.layout.strides)
        shape[axis : axis + 2], strides[axis : axis + 2] = [run.extent], [1]
        return view.viewed(view.layout.restrided(shape, strides))

    return replace(gemm, summed=(*others, run), a=merged(gemm.a), b=merged(gemm.b))


def _is_always(expr: Expr, value: int) -> bool:
    if isinstance(expr, Load) and expr.buffer.data is not None:
        return bool((expr.buffer.data == value).all())
    return isinstance(expr, Constant) and expr.value == value

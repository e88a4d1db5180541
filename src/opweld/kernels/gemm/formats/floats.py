"""Float weights: f32, f16 or bf16. They are packed in their own type, and sums are in f32."""

from dataclasses import dataclass
from typing import Self

from opweld.jit.target import Target
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.pack_a import pack_a
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.microkernel.brgemm import Dot
from opweld.kernels.microkernel.dots import BF16_DOT
from opweld.tensor.dtypes import FLOATS, bf16


@dataclass(frozen=True, kw_only=True)
class FloatFormat(WeightFormat):
    """FMA in f32. Narrower weights are widened as they are loaded."""

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        return cls(dot=Dot()) if a.value.dtype in FLOATS else None

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        left, right = a.floats(), b.floats()
        return PreparedGemm.of(spec, pack_a(spec, left, self.dot, context), right, self.accumulator)


@dataclass(frozen=True, kw_only=True)
class Bf16Format(FloatFormat):
    """The CPU's dot product of bf16 pairs. K must be even, since 0 times a stray NaN is NaN."""

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        has_pairs = spec.is_k_contiguous and spec.summed[-1].extent % 2 == 0
        is_bf16 = a.float_dtype is b.float_dtype is bf16
        return cls(dot=BF16_DOT) if has_pairs and is_bf16 and "bf16" in target.dots else None

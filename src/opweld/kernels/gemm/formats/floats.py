"""Float weights: packed in their own type. Sums are in f32, or for f64 in that."""

from dataclasses import dataclass
from typing import Self

from opweld.jit.target import Target
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.pack_a import pack_a
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.microkernel.brgemm import Dot, vector_lanes
from opweld.kernels.microkernel.dots import BF16_DOT, BF16_MODES
from opweld.tensor.dims import product
from opweld.tensor.dtypes import FLOATS, bf16, f32, f64
from opweld.tensor.estimates import estimate
from opweld.tensor.layout import Layout

FEWEST_USES = 32  # of each element of A: with fewer, rounding it costs more than is saved
NARROWEST = 4  # lanes: a register has no fewer


@dataclass(frozen=True, kw_only=True)
class FloatFormat(WeightFormat):
    """FMA. Narrower weights are widened as they are loaded."""

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        if a.value.dtype is f64:
            return cls(dot=Dot(a_type=f64, sum_type=f64))
        return cls(dot=Dot()) if a.value.dtype in FLOATS else None

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        left, right = a.floats(), b.floats()
        return PreparedGemm.of(spec, pack_a(spec, left, self.dot, context), right, self.accumulator)

    def tile_lanes(self, columns: int, lanes: int) -> list[int]:
        """A last vector of half the width takes half the time on CPUs that split the widest."""
        *whole, last = vector_lanes(columns, lanes)
        return [*whole, min(max(1 << (last - 1).bit_length(), NARROWEST), lanes)]


@dataclass(frozen=True, kw_only=True)
class Bf16Format(FloatFormat):
    """The CPU's dot product of bf16 pairs, to which f32 is rounded if `fpmath_mode` permits.

    K must be even, since 0 times a stray NaN is NaN.
    """

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        has_pairs = spec.is_k_contiguous and spec.summed[-1].extent % 2 == 0
        types = {a.float_dtype, b.float_dtype}
        if a.fpmath_mode in BF16_MODES and a.value.dtype is f32:
            uses = estimate(product(index.extent for index in (*spec.summed[:-1], spec.column)))
            types = {bf16} if uses >= FEWEST_USES and not b.quantized else types
        return (
            cls(dot=BF16_DOT) if has_pairs and types == {bf16} and "bf16" in target.dots else None
        )

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        right = b.floats()
        if right.dtype is not bf16:
            right = context.reordered(right, Layout.dense(right.shape, bf16, right.layout.order))
        left = pack_a(spec, a.floats(), self.dot, context)
        return PreparedGemm.of(spec, left, right, self.accumulator)

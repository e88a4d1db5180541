"""A contraction as a plain formula, with no packing, for algorithms without the micro-kernel."""

from opweld.formula.field import Field, stored
from opweld.kernels.context import PlanContext
from opweld.kernels.epilogue import Epilogue
from opweld.kernels.gemm.formats.int8 import are_int8, quantization_parameters, rescaled
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.loopnest.kernel import LoopNest, plan_loop_nest
from opweld.tensor.dims import Index


def operand_fields(
    spec: ContractionSpec, a: GemmOperand, b: GemmOperand, along: Index | None, context: PlanContext
) -> tuple[Field, Field]:
    """Floats, or 8-bit codes less their zero points, whose sums `rescaled` makes real again.

    With `along`, an index of B, they are laid out for vectors along it.
    """
    as_codes = are_int8(spec, a, b)
    left, right = (x.quantized.codes if as_codes and x.quantized else x.floats() for x in (a, b))
    if along is not None:
        left = context.contiguous_along(left, spec.a_order)
        right = context.contiguous_along(right, spec.b_order(along))
    if not as_codes:
        return stored(left), stored(right)
    a_zero, b_zero, _ = quantization_parameters(spec, a, b)
    return stored(left) - a_zero, stored(right) - b_zero


def plan_naive(
    spec: ContractionSpec,
    a: GemmOperand,
    b: GemmOperand,
    epilogue: Epilogue,
    context: PlanContext,
    along: Index | None = None,
) -> LoopNest:
    """The generic loop nest, which takes any number type and any spec."""
    left, right = operand_fields(spec, a, b, along, context)
    term = (left.get(spec.a_at) if spec.borders else left[spec.a_at]) * right[spec.b_at]
    stores = epilogue(rescaled(spec.sum_of(term), spec, a, b))
    return plan_loop_nest((*spec.outer, spec.column), stores, context.target)

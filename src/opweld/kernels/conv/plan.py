"""Choose a convolution's algorithm: depthwise, a loop nest, Winograd, or else implicit GEMM."""

from opweld.kernels.context import PlanContext
from opweld.kernels.conv import winograd
from opweld.kernels.conv.depthwise import has_narrow_groups, plan_depthwise
from opweld.kernels.conv.spec import ConvolutionSpec
from opweld.kernels.epilogue import Epilogue
from opweld.kernels.gemm.formats.floats import FloatFormat
from opweld.kernels.gemm.naive import plan_naive
from opweld.kernels.gemm.plan import choose_format, plan_contraction
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.runtime.kernel import Kernel


def plan_algorithm(
    spec: ConvolutionSpec, a: GemmOperand, b: GemmOperand, epilogue: Epilogue, context: PlanContext
) -> list[Kernel]:
    """`a` is the image and `b` the filters."""
    if has_narrow_groups(spec, context.target.lanes):
        return [plan_depthwise(spec, a, b, epilogue, context)]
    format = choose_format(spec, a, b, context.target)
    if isinstance(format, FloatFormat) and spec.column.extent == 1:  # a GEMM would use one lane
        is_channels_last = a.floats().layout.strides[spec.a_order[-1]] == 1
        along = spec.summed[-1] if is_channels_last else None
        return [plan_naive(spec, a, b, epilogue, context, along)]
    if m := winograd.tile_size(spec, a, b, format, context):
        return winograd.plan_winograd(m, spec, a, b, epilogue, context)
    return [plan_contraction(spec, a, b, format, epilogue, context)]

"""Choose a convolution's algorithm: depthwise, Winograd, or else implicit GEMM."""

from opweld.kernels.context import PlanContext
from opweld.kernels.conv import winograd
from opweld.kernels.conv.depthwise import plan_depthwise
from opweld.kernels.conv.spec import ConvolutionSpec
from opweld.kernels.epilogue import Epilogue
from opweld.kernels.gemm.plan import choose_format, plan_contraction
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.runtime.kernel import Kernel


def plan_algorithm(
    spec: ConvolutionSpec, a: GemmOperand, b: GemmOperand, epilogue: Epilogue, context: PlanContext
) -> list[Kernel]:
    """`a` is the image and `b` the filters."""
    if spec.is_depthwise:  # as a GEMM, each group would have one column
        return [plan_depthwise(spec, a, b, epilogue, context)]
    format = choose_format(spec, a, b, context.target)
    if m := winograd.tile_size(spec, a, b, format, context):
        return winograd.plan_winograd(m, spec, a, b, epilogue, context)
    return [plan_contraction(spec, a, b, format, epilogue, context)]

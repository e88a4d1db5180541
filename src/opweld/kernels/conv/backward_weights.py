"""The gradient of a convolution's weights: the forward sum, with its pixels and taps exchanged.

dw[group, *taps, input channel, output channel] = sum over images and pixels of x * dy
"""

from opweld.formula.expr import Expr
from opweld.formula.field import stored
from opweld.kernels.codegen.plan import Store
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.kernels.conv.spec import forward_spec
from opweld.kernels.gemm.naive import plan_naive
from opweld.kernels.gemm.plan import choose_format, plan_contraction
from opweld.kernels.gemm.prologue import AnchorRegion
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.region import Region
from opweld.ops.transposed import BackwardWeightsLike
from opweld.runtime.kernel import Kernel


def plan_backward_weights(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (anchors := region.of_kind(BackwardWeightsLike)):
        return None
    if len(region.nodes) > 1:
        raise Declined("the gradient of weights takes no other ops")
    parts = AnchorRegion(region, anchors, context)
    op, (first, second), (dst,) = parts.anchor.op, parts.anchor.inputs, parts.anchor.outputs
    assert isinstance(op, BackwardWeightsLike)
    image, response = (second, first) if op.image_input else (first, second)
    slides = op.windows(image.shape, dst.shape, response.shape)
    forward, response_at = forward_spec(op.forward, slides, image.shape, dst.shape)
    spec = ContractionSpec(
        outer=(forward.group, *forward.summed),
        summed=forward.outer[1:],
        column=forward.column,
        a_at=forward.a_at,
        b_at=response_at,
        a_order=forward.a_order,
        prefers_contiguous_a=True,
        borders=forward.borders,
    )

    def epilogue(total: Expr) -> list[Store]:
        outputs, inputs, *taps = op.forward.weights_order(image.rank)
        result = stored(context.allocate(dst, (*taps, inputs, outputs)))
        return [Store.at(result[forward.b_at], total.astype(dst.dtype))]

    a, b = parts.operand(image), parts.operand(response)
    if forward.is_depthwise:
        return [plan_naive(spec, a, b, epilogue, context, along=forward.group)]
    format = choose_format(spec, a, b, context.target)
    return [plan_contraction(spec, a, b, format, epilogue, context)]

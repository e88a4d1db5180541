"""Plan a Convolution, with its prologue, its bias and its post-ops."""

from opweld.formula.expr import Expr
from opweld.kernels.codegen.plan import Store
from opweld.kernels.context import PlanContext
from opweld.kernels.conv.plan import plan_algorithm
from opweld.kernels.conv.spec import forward_spec
from opweld.kernels.epilogue import compose_post_ops, in_registers, output_stores
from opweld.kernels.gemm.prologue import AnchorRegion
from opweld.kernels.region import Region
from opweld.ops.convolution import Convolution
from opweld.runtime.kernel import Kernel


def plan_convolution(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (convolutions := region.of_kind(Convolution)):
        return None
    parts = AnchorRegion(region, convolutions, context)
    op, (src, weights, *bias), (dst,) = parts.anchor.op, parts.anchor.inputs, parts.anchor.outputs
    assert isinstance(op, Convolution)
    spec, at = forward_spec(op, op.geometry(src.shape, weights.shape), src.shape, weights.shape)

    def epilogue(total: Expr) -> list[Store]:
        result, order = in_registers(total, dst.shape, at), spec.a_order
        if bias:
            result += parts.field(bias[0]).along(order[-1], dst.rank)
        fields = compose_post_ops(dst, result, parts.post_ops(), order, context)
        return output_stores(region.outputs, fields, at, order, context)

    return plan_algorithm(spec, parts.operand(src), parts.operand(weights), epilogue, context)

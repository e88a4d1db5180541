"""Plan a MatMul, with its prologue, its bias and its post-ops, as one contraction."""

from dataclasses import replace

from opweld.formula.expr import Expr
from opweld.formula.field import At
from opweld.kernels.codegen.plan import Store
from opweld.kernels.context import PlanContext
from opweld.kernels.epilogue import Epilogue, compose_post_ops, in_registers, output_stores
from opweld.kernels.gemm.formats.floats import FloatFormat
from opweld.kernels.gemm.formats.grouped_int8 import in_panels
from opweld.kernels.gemm.plan import choose_format, plan_contraction
from opweld.kernels.gemm.prologue import AnchorRegion
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.thin import plan_thin_or
from opweld.kernels.region import Region
from opweld.ops.matmul import CoarseMatMul, InPanels, MatMul
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Index, Shape
from opweld.tensor.estimates import estimate
from opweld.tensor.shapes import broadcast

# A transposed A, as in a weight's gradient, takes a new cache line for each step of K, and does so
# again for each panel. Copying it pays if it outgrows the cache and enough columns reuse the copy.
COPIED_ELEMENTS, COPIED_FOR_VECTORS = 1 << 17, 16


def plan_matmul(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (products := region.of_kind(MatMul)):
        return None
    parts = AnchorRegion(region, products, context)
    op, (src, weights, *bias), (dst,) = parts.anchor.op, parts.anchor.inputs, parts.anchor.outputs
    assert isinstance(op, MatMul)
    spec, at = _spec(op, src.shape, weights.shape, context.target.lanes)

    def epilogue(total: Expr) -> list[Store]:
        result, order = in_registers(total, dst.shape, at), range(len(at))
        if bias:
            addend = parts.field(bias[0])
            result += addend if dst.rank else addend.reshape(())
        fields = compose_post_ops(dst, result, parts.post_ops(), order, context)
        return output_stores(region.outputs, fields, at, order, context)

    a, b = parts.operand(src), parts.operand(weights)
    a = replace(a, may_be_quantized=isinstance(op, CoarseMatMul))
    format = choose_format(spec, a, b, context.target)

    def general(epilogue: Epilogue, context: PlanContext) -> list[Kernel]:
        return [plan_contraction(spec, a, b, format, epilogue, context)]

    if isinstance(format, FloatFormat):
        return plan_thin_or(general, spec, a, b, epilogue, context)
    return general(epilogue, context)


def plan_in_panels(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not isinstance((node := region.nodes[0]).op, InPanels) or len(region.nodes) > 1:
        return None
    context.views[node.outputs[0]] = in_panels(context.strided(node.inputs[0]), context)
    return []


def _spec(
    op: MatMul, src: Shape, weights: Shape, lanes: int
) -> tuple[ContractionSpec, tuple[Index, ...]]:
    """The sum, and the coordinates of its result. An operand that is a vector lacks m or n."""
    left, right = op.left(src, 1), op.right(weights, 1)
    batch = tuple(map(Index, broadcast(left[:-2], right[:-2])))
    m, k, n = Index(left[-2]), Index(left[-1]), Index(right[-1])
    a_at: At = (k,)
    b_at: At = (k,)
    at = batch
    if len(src) > 1:
        a_at, at = op.left((*batch, m, k), k)[-len(src) :], (*at, m)
    if len(weights) > 1:
        b_at, at = op.right((*batch, k, n), k)[-len(weights) :], (*at, n)
    k_last = sorted(range(len(src)), key=lambda axis: a_at[axis] is k)
    is_large = estimate(m.extent * k.extent) >= COPIED_ELEMENTS
    is_reused = estimate(n.extent) >= COPIED_FOR_VECTORS * lanes
    spec = ContractionSpec(
        outer=(*batch, m),
        summed=(k,),
        column=n,
        a_at=a_at,
        b_at=b_at,
        a_order=k_last,
        prefers_contiguous_a=is_large and is_reused,
    )
    return spec, at

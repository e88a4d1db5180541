"""A matrix product with its operands' decoding, its bias and its post-ops, as one contraction."""

from opweld.formula.field import At
from opweld.kernels.epilogue import follow, held, stores_of
from opweld.kernels.operands import Anchored
from opweld.kernels.product import multiply
from opweld.kernels.region import Region, Steps
from opweld.kernels.staging import Sum
from opweld.ops.matmul import MatMul
from opweld.tensor.dims import Index
from opweld.tensor.shapes import broadcast


def plan_matmul(region: Region, steps: Steps) -> bool:
    if not (products := region.of_kind(MatMul)):
        return False
    parts = Anchored(region, products, steps)
    op, (src, weights, *bias), (dst,) = parts.node.op, parts.node.inputs, parts.node.outputs
    assert isinstance(op, MatMul)
    left, right = op.left(src.shape, 1), op.right(weights.shape, 1)
    batch = tuple(map(Index, broadcast(left[:-2], right[:-2])))
    row, depth, column = Index(left[-2]), Index(left[-1]), Index(right[-1])
    a_at = op.left((*batch, row, depth), depth)[-src.rank :] if src.rank > 1 else (depth,)
    b_at = op.right((*batch, depth, column), depth)[-weights.rank :]
    b_at = b_at if weights.rank > 1 else (depth,)
    a_order = sorted(range(src.rank), key=lambda axis: a_at[axis] is depth)
    loops = Sum((*batch, row), (depth,), column, a_at, b_at, a_order)
    product = multiply(loops, parts.operand(src), parts.operand(weights), steps)
    at: At = batch + (row,) * (src.rank > 1) + (column,) * (weights.rank > 1)
    result, order = held(product.total, dst.shape, at), range(len(at))
    if bias:
        addend = parts.field(bias[0])
        result = result + (addend if dst.rank else addend.reshape(()))
    fields = follow(dst, result, parts.post_ops(), order, steps)
    product.finish(stores_of(region.outputs, fields, at, order, steps))
    return True

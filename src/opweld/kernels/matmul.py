"""A matrix product with its bias and post-ops, as one contraction."""

from opweld.ir.graph import Node
from opweld.kernels.contract import TOTAL, Product, contract
from opweld.kernels.epilogue import follow, held, stores_of
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps
from opweld.ops.matmul import MatMul
from opweld.tensor.dims import Index
from opweld.tensor.memory import Place
from opweld.tensor.shapes import broadcast


def plan_matmul(region: Region, steps: Steps) -> bool:
    if not region.of_kind(MatMul):
        return False
    node, *after = region.nodes
    if not isinstance(node.op, MatMul):
        raise Declined(f"{node} comes before the product")
    a, b = left_of(node, steps), right_of(node, steps)
    batch, (rows, depth), columns = broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    outer, column = tuple(map(Index, (*batch, rows))), Index(columns)
    a = a.viewed(a.layout.stretched((*batch, rows, depth)))
    strides = b.layout.stretched((*batch, depth, columns)).strides
    b = b.viewed(
        b.layout.restrided((*batch, rows, depth, columns), (*strides[:-2], 0, *strides[-2:]))
    )

    src, weights, *bias = node.inputs
    at = outer[:-1] + outer[-1:] * (src.rank > 1) + (column,) * (weights.rank > 1)
    dst, order = node.outputs[0], range(len(at))
    result = held(TOTAL, dst.shape, at)
    fields = follow(dst, result + steps.field(bias[0]) if bias else result, after, order, steps)
    contract(
        Product(outer, column, a, b), stores_of(region.outputs, fields, at, order, steps), steps
    )
    return True


def left_of(node: Node, steps: Steps) -> Place:
    """A product's first operand, as (..., rows, depth)."""
    assert isinstance(node.op, MatMul)
    place = steps.strided(node.inputs[0])
    shape, strides = node.op.left(place.shape, 1), node.op.left(place.layout.strides, 0)
    return place.viewed(place.layout.restrided(shape, strides))


def right_of(node: Node, steps: Steps) -> Place:
    """A product's second operand, as (..., depth, columns)."""
    assert isinstance(node.op, MatMul)
    place = steps.strided(node.inputs[1])
    shape, strides = node.op.right(place.shape, 1), node.op.right(place.layout.strides, 0)
    return place.viewed(place.layout.restrided(shape, strides))

"""Fold a batch norm into the constant weights and bias of the product before it.

Before: a batch norm with constant statistics may follow a convolution or a matrix product.
After:  the weights are scaled, which happens once, and the bias is shifted.

Only f32 weights are folded: narrower ones would have to be rounded a second time.
"""

import numpy as np

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.batch_norm import BatchNormInference
from opweld.ops.convolution import Convolution
from opweld.ops.matmul import MatMul
from opweld.ops.window import to_channels_first
from opweld.passes.support.sweep import made_by, sweep
from opweld.tensor.dtypes import f32


def fold_batch_norms(graph: IRGraph) -> IRGraph:
    def is_only_reader(node: Node) -> bool:
        return graph.readers[node.inputs[0]] == [node] and node.inputs[0] not in graph.results

    norms = (node for node in graph.nodes if isinstance(node.op, BatchNormInference))
    return sweep(graph, _folded, set(filter(is_only_reader, norms)))


def _folded(norm: Node) -> Value | None:
    assert isinstance(norm.op, BatchNormInference)
    src, *parameters = norm.inputs
    if not (product := made_by(src, Convolution, MatMul)):
        return None
    x, weights, *bias = product.inputs
    arrays = [value.constant for value in (*parameters, *bias) if value.constant is not None]
    if weights.constant is None or weights.dtype is not f32 or len(arrays) < 4 + len(bias):
        return None
    axis = _axis_of_weights(product, norm.op.channel_axis(src.rank))
    if axis is None:
        return None
    gamma, beta, mean, variance, *old = (array.astype(np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + norm.op.epsilon)
        shift = ((sum(old) - mean) * scale + beta).astype(np.float32)
    if not np.isfinite(shift).all():
        return None
    along = [-1 if a == axis else 1 for a in range(weights.rank)]
    scaled = weights * scale.astype(np.float32).reshape(along)
    return product.op.node([x, scaled, shift], None, product.name, product.id).outputs[0]


def _axis_of_weights(product: Node, channel: int) -> int | None:
    """The axis of the weights that becomes this axis of the result."""
    op, weights, rank = product.op, product.inputs[1], product.outputs[0].rank
    if isinstance(op, Convolution):
        own = to_channels_first(op.data_format, rank)[1]
        return op.weights_order(rank)[0] if channel == own else None
    assert isinstance(op, MatMul)
    is_column = weights.rank > 1 and channel == rank - 1
    return op.right(range(weights.rank), 0)[-1] if is_column else None

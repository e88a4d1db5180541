"""Run the projections of one input, such as Q, K and V, as one product.

Before: several products have one left operand, and weights of one form.
After:  one has those weights side by side, and its result is sliced. With few rows, the threads
        then meet once, and share the columns out more evenly.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from opweld.analysis.constants import ConstantAnalysis
from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Concat, Slice
from opweld.ops.quantization import DynamicDequantize
from opweld.tensor.dims import Dim


def merge_projections(graph: IRGraph) -> IRGraph:
    def sources(value: Value) -> Sequence[Value] | None:
        if value.constant is not None:
            return ()
        return value.producer.inputs if value.producer else None

    is_constant, alike = (
        ConstantAnalysis[Value](sources, {}),
        defaultdict[Hashable, list[Node]](list),
    )
    for node in graph.nodes:
        if (form := _form(node)) and is_constant(node.inputs[1]):
            alike[form].append(node)
    groups = {node: nodes for nodes in alike.values() if len(nodes) > 1 for node in nodes}
    parts: dict[Node, Value] = {}

    def rewrite(node: Node, new: Mapping[Value, Value]) -> Sequence[Value] | None:
        if node not in groups:
            return None
        if node not in parts:
            parts.update(zip(groups[node], _merged(groups[node], new[node.inputs[0]]), strict=True))
        return [sum((new[bias] for bias in node.inputs[2:]), parts[node])]

    return graph.rebuilt(rewrite) if groups else graph


def _form(node: Node) -> Hashable | None:
    """What products must have in common, if this one could be merged at all."""
    if not isinstance(node.op, MatMul) or node.inputs[1].rank != 2:
        return None
    if node.outputs[0].dtype is not node.inputs[0].dtype:
        return None
    op, tensors = _weights(node)
    if any(x.rank != 2 for x in tensors) or (op is None and tensors[0].constant is None):
        return None
    depth_axis = int(node.op.transpose_b)
    if len({x.shape[1 - depth_axis] for x in tensors}) > 1:  # columns share a scale
        return None
    return node.op, node.inputs[0], op, *((x.dtype, x.shape[depth_axis]) for x in tensors)


def _weights(product: Node) -> tuple[DynamicDequantize | None, tuple[Value, ...]]:
    """The weights themselves, or else their codes, scales and zero points."""
    node = product.inputs[1].producer
    if node and isinstance(node.op, DynamicDequantize) and node.op.qtype == "per_group":
        return node.op, node.inputs
    return None, product.inputs[1:2]


def _merged(products: list[Node], rows: Value) -> list[Value]:
    first = products[0]
    assert isinstance(first.op, MatMul)
    dequantize, axis = _weights(first)[0], 1 - first.op.transpose_b
    columns = zip(*(_weights(product)[1] for product in products), strict=True)
    tensors = [_joined(values, axis, is_zero_point=at == 2) for at, values in enumerate(columns)]
    weights = dequantize(*tensors, dtype=first.inputs[1].dtype) if dequantize else tensors[0]
    whole, parts = first.op(rows, weights, name=first.name), []
    start: Dim = 0
    for product in products:
        shape = product.outputs[0].shape
        starts = (*[0] * (len(shape) - 1), start)
        parts.append(Slice(starts=starts, shape=shape, steps=(1,) * len(shape))(whole))
        start += shape[-1]
    return parts


def _joined(values: Sequence[Value], axis: int, is_zero_point: bool) -> Value:
    """Zero points stay constants, so that a kernel can see if they are all the same."""
    arrays = [value.constant for value in values if value.constant is not None]
    if is_zero_point and len(arrays) == len(values):
        return Value.of(np.concatenate(arrays, axis))
    return Concat(axis=axis)(*values)

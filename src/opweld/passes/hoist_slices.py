"""Multiply only the rows that are wanted, as for the last position's logits.

Before: a Slice takes some rows of a product, perhaps after pointwise ops.
After:  it takes those rows of the product's left operand.
"""

from collections.abc import Collection, Mapping, Sequence

from opweld.ir.graph import IRGraph, Key, Node, Value
from opweld.ops.binary import Binary
from opweld.ops.cast import Cast
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Slice
from opweld.ops.unary import Unary


def hoist_slices(graph: IRGraph) -> IRGraph:
    paths = {node: path for node in graph.nodes if (path := _path_to_product(node, graph))}

    def rewrite(node: Node, new: Mapping[Value, Value]) -> Sequence[Value] | None:
        if node not in paths:
            return None
        op = node.op
        assert isinstance(op, Slice)
        old = paths[node][0].inputs[0]
        value = op.replace(shape=(*op.shape[:-1], old.shape[-1]))(new[old])
        for step in paths[node]:
            inputs = [value if x is old else new[x] for x in step.inputs]
            (old,) = step.outputs
            (value,) = step.op.node(inputs, [old.dtype], step.name, step.id).outputs
        return [value]

    return graph.rebuilt(rewrite) if paths else graph


def _path_to_product(node: Node, graph: IRGraph) -> list[Node]:
    """The ops from a product to this slice, if each treats all rows alike and has no other use."""
    op, path = node.op, list[Node]()
    if not isinstance(op, Slice) or (value := node.inputs[0]).rank < 2:
        return []
    if (op.starts[-1], op.shape[-1], op.steps[-1]) != (0, value.shape[-1], 1):
        return []
    while (
        (step := value.producer) and len(graph.readers[value]) == 1 and value not in graph.results
    ):
        path.insert(0, step)
        if isinstance(step.op, MatMul):
            rows, weights, *bias = step.inputs
            is_plain = weights.rank == 2 and rows is not weights and not step.op.transpose_a
            return path if is_plain and all(x.rank <= 1 for x in bias) else []
        whole = [x for x in step.inputs if x.rank > 1]
        if not isinstance(step.op, Unary | Binary | Cast) or [x.shape for x in whole] != [
            value.shape
        ]:
            break
        (value,) = whole
    return []


def with_last_rows(graph: IRGraph, keys: Collection[Key]) -> IRGraph:
    """Those outputs keep only the last position of their second last axis."""

    def last(value: Value) -> Value:
        *outer, rows, columns = value.shape
        starts = (*[0] * len(outer), rows - 1, 0)
        return Slice(starts=starts, shape=(*outer, 1, columns), steps=(1,) * value.rank)(value)

    outputs = {key: last(x) if key in keys else x for key, x in graph.outputs.items()}
    return IRGraph(graph.inputs, outputs, graph.layouts, graph.assumptions)

"""Fold the attention scale: move constant factors from queries and keys onto the scores.

Before: Q and K may each be multiplied by a number, which takes a pass over the whole cache of keys.
After:  the scores are multiplied once, inside the attention kernel.

Only f32 moves: narrower types are scaled first so that their scores do not overflow.
"""

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ir.op import Pointwise, View
from opweld.ops.binary import Divide, Multiply
from opweld.ops.matmul import MatMul
from opweld.ops.softmax import SoftMax
from opweld.passes.simplify_views import viewed
from opweld.passes.support.sweep import made_by, sweep
from opweld.tensor.dtypes import f32

REACH = 8  # ops looked through on either side of the product, which keeps the pass linear
EXTREME = 2.0**16  # a scale beyond this, or its inverse, may be what keeps the product in range


def fold_attention_scale(graph: IRGraph) -> IRGraph:
    products = (node for node in graph.nodes if isinstance(node.op, MatMul))
    return sweep(graph, _scaled_after, {n for n in products if _feeds_softmax(n, graph)})


def _feeds_softmax(node: Node, graph: IRGraph) -> bool:
    for _ in range(REACH):
        if not (readers := graph.readers[node.outputs[0]]):
            break
        node = readers[-1]
        if not isinstance(node.op, Pointwise | View):
            break
    return isinstance(node.op, SoftMax)


def _scaled_after(node: Node) -> Value | None:
    if len(node.inputs) > 2 or node.inputs[0].dtype is not f32:
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(value, REACH) for value in node.inputs)
    if (q, k) == node.inputs:
        return None
    return node.op.node([q, k], name=node.name, id=node.id).outputs[0] * (q_scale * k_scale)


def _unscaled(value: Value, reach: int) -> tuple[Value, float]:
    """A value, and the number by which it must be multiplied to give this one."""
    if reach and (view := made_by(value, View)):
        inner, scale = _unscaled(view.inputs[0], reach - 1)
        return (value, 1) if inner is view.inputs[0] else (viewed(view.op, inner), scale)
    if reach and (node := made_by(value, Multiply, Divide)):
        divides = isinstance(node.op, Divide)
        for x, number in [node.inputs] if divides else [node.inputs, node.inputs[::-1]]:
            if x.type == value.type and 1 / EXTREME < abs(number.scalar or 0) < EXTREME:
                inner, scale = _unscaled(x, reach - 1)
                return inner, scale / number.scalar if divides else scale * number.scalar
    return value, 1

"""Make the guard against wholly masked rows a mode of the softmax.

Before: `Select(IsNaN(p), 0, p)` may follow a softmax, and needs each finished weight.
After:  the softmax has the mode `nan_as_zero`, which the attention kernel settles once a row.
"""

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.binary import Select
from opweld.ops.softmax import SoftMax
from opweld.ops.unary import IsNaN
from opweld.passes.support.sweep import made_by, sweep


def fold_nan_guards(graph: IRGraph) -> IRGraph:
    def is_guard(node: Node) -> bool:
        if not isinstance(node.op, Select):
            return False
        condition, zero, weights = node.inputs
        test, softmax = made_by(condition, IsNaN), made_by(weights, SoftMax)
        if not (test and softmax and test.inputs[0] is weights and len(softmax.outputs) == 1):
            return False
        private = len(graph.readers[weights]) == 2 and weights not in graph.results
        return private and zero.constant is not None and not zero.constant.any()

    return sweep(graph, _guarded, set(filter(is_guard, graph.nodes)))


def _guarded(node: Node) -> Value:
    weights = node.inputs[2]
    softmax = weights.producer
    assert softmax
    guarded = softmax.op.replace(mode="nan_as_zero")
    return guarded.node(softmax.inputs, [weights.dtype], softmax.name, softmax.id).outputs[0]

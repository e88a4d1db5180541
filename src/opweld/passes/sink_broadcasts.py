"""Broadcast after a pointwise op and not before it, so that it has fewer elements to compute.

Before: a mask may be expanded over all queries and then converted, element by element.
After:  it is converted once for each key, and its readers see that it is the same in every row.
"""

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.movement import Expand
from opweld.passes.support.pointwise import is_movable, moved
from opweld.passes.support.sweep import made_by, sweep


def sink_broadcasts(graph: IRGraph) -> IRGraph:
    return sweep(graph, _sunk)


def _sunk(node: Node) -> Value | None:
    if not is_movable(node) or not any(made_by(value, Expand) for value in node.inputs):
        return None
    result, shape = moved(node, list(map(_unexpanded, node.inputs))), node.outputs[0].shape
    return result if result is None or result.shape == shape else Expand(shape=shape)(result)


def _unexpanded(value: Value) -> Value:
    while node := made_by(value, Expand):
        value = node.inputs[0]
    return value

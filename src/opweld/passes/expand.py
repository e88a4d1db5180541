"""Replace each op that is defined in terms of others by those others.

Before: any graph.
After:  no op has an `expand` method.
"""

from collections.abc import Mapping

from opweld.errors import blaming
from opweld.ir.graph import IRGraph, Node, Value
from opweld.ir.op import as_list
from opweld.ops.cast import Cast


def expand(graph: IRGraph) -> IRGraph:
    while any(hasattr(node.op, "expand") for node in graph.nodes):
        graph = graph.rebuilt(_expanded)
    return graph


def _expanded(node: Node, new: Mapping[Value, Value]) -> list[Value] | None:
    if not hasattr(node.op, "expand"):
        return None
    with blaming(node):
        results = as_list(node.op.expand(*(new[value] for value in node.inputs)))
    pairs = zip(results, node.outputs, strict=False)
    return [x if x.dtype is old.dtype else Cast()(x, dtype=old.dtype) for x, old in pairs]

"""Compute what depends on constants alone.

Before: any graph.
After:  small results and views of constants are constants. Large ones are left to generated code,
        which is faster, needs no double-precision copy, and also runs them only once.
"""

from collections.abc import Mapping

from opweld.ir.graph import Graph, Node, Value
from opweld.ir.interpreter import evaluate_node
from opweld.ir.op import View
from opweld.tensor.dims import Sym

MOST_ELEMENTS = 1 << 16


def fold_constants(graph: Graph) -> Graph:
    def fold(node: Node, new: Mapping[Value, Value]) -> list[Value] | None:
        return folded(node, [new[value] for value in node.inputs])

    return graph.rebuilt(fold)


def folded(node: Node, inputs: list[Value]) -> list[Value] | None:
    """The node's outputs as constants, if it is worth computing them here."""
    arrays = [value.constant for value in inputs if value.constant is not None]
    sizes = [value.type.size for value in (*inputs, *node.outputs)]
    if len(arrays) < len(inputs) or _is_symbolic((*sizes, *vars(node.op).values())):
        return None
    if not isinstance(node.op, View) and any(
        isinstance(n, int) and n > MOST_ELEMENTS for n in sizes
    ):
        return None
    results = evaluate_node(node, arrays)
    return [Value.of(array, old.name) for array, old in zip(results, node.outputs, strict=True)]


def _is_symbolic(item: object) -> bool:
    return any(map(_is_symbolic, item)) if isinstance(item, tuple) else isinstance(item, Sym)

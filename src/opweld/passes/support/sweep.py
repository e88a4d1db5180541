"""Peephole rewriting: apply a local rule to each node once, in topological order."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from opweld.ir.graph import IRGraph, Node, Value, with_default_name
from opweld.ir.op import as_list

LocalRule: TypeAlias = Callable[[Node], Value | list[Value] | None]


def sweep(graph: IRGraph, rule: LocalRule, only: Collection[Node] | None = None) -> IRGraph:
    """`rule` sees each node, or `only` those, with all before it already rewritten.

    It returns what replaces the node's outputs, or None. A replacement of another shape or number
    type is ignored. If nothing is replaced, the graph itself comes back.
    """
    chosen = graph.nodes if only is None else only
    if not any(_replacement(rule, node) for node in chosen):
        return graph

    def rewrite(node: Node, new: Mapping[Value, Value]) -> list[Value]:
        copy = node.on([new[value] for value in node.inputs])
        results = _replacement(rule, copy) if only is None or node in only else []
        return with_default_name(results, node.name, since=copy.serial) or list(copy.outputs)

    return graph.rebuilt(rewrite)


def _replacement(rule: LocalRule, node: Node) -> list[Value]:
    if (result := rule(node)) is None:
        return []
    results = as_list(result)
    return results if [v.type for v in results] == [v.type for v in node.outputs] else []


def made_by(value: Value, *kinds: type) -> Node | None:
    """The value's producer, if that is an op of one of these kinds."""
    node = value.producer
    return node if node and isinstance(node.op, kinds) and node.outputs[0] is value else None

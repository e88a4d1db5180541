"""Duplicate Dequantize: give each reader its own copy, which it can fuse.

Before: one Dequantize, perhaps followed by a cast, may feed several ops, and so fuses with none.
        So may a cast that widens the weights of several products.
After:  each feeds one op, which can then read the codes themselves.
"""

from collections.abc import Mapping

from opweld.analysis.dequantization import dequantize_chain, is_float_cast
from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.cast import Cast
from opweld.ops.matmul import MatMul


def duplicate_dequantize(graph: IRGraph) -> IRGraph:
    chains = {node.outputs[0]: nodes for node in graph.nodes if (nodes := _chain(node, graph))}
    if all(len(graph.readers[value]) < 2 for value in chains):
        return graph

    def own(value: Value, new: Mapping[Value, Value]) -> Value:
        if value not in chains:
            return new[value]
        first, *casts = chains[value]
        copy = first.on([new[operand] for operand in first.inputs]).outputs[0]
        return casts[0].on([copy]).outputs[0] if casts else copy

    def rewrite(node: Node, new: Mapping[Value, Value]) -> tuple[Value, ...]:
        return node.on([own(value, new) for value in node.inputs]).outputs

    return graph.rebuilt(rewrite)


def _chain(node: Node, graph: IRGraph) -> tuple[Node, ...]:
    """The ops to copy for each reader of this one, if any."""
    if chain := dequantize_chain(node.outputs[0]):
        is_short = len(chain.conversions) < 2 and all(map(is_float_cast, chain.conversions))
        if is_short:
            return chain.nodes
    return (node,) if _widens_for_products(node, graph) else ()


def _widens_for_products(node: Node, graph: IRGraph) -> bool:
    if not isinstance(node.op, Cast):
        return False
    (narrow,), (wide,) = node.inputs, node.outputs
    as_weights = all(isinstance(r.op, MatMul) and r.inputs[1] is wide for r in graph.readers[wide])
    return as_weights and narrow.dtype.is_float and narrow.dtype.bits == 16 < wide.dtype.bits

"""Give each reader of a dequantised tensor its own copy of the dequantising op.

Before: one Dequantize, perhaps followed by a cast, may feed several ops, and so fuses with none.
After:  each feeds one op, which can then read the codes themselves.
"""

from collections.abc import Mapping

from opweld.ir.graph import Graph, Node, Value
from opweld.ops.cast import Cast
from opweld.ops.quantization import Decoding


def private_decoding(graph: Graph) -> Graph:
    chains: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Decoding):
            chains[node.outputs[0]] = [node]
        elif isinstance(node.op, Cast) and len(chains.get(node.inputs[0], ())) == 1:
            chains[node.outputs[0]] = [*chains[node.inputs[0]], node]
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

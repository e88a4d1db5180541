"""Keep one of each: common subexpressions, and constants that are stored twice.

Before: any graph, perhaps with a mask rebuilt in every layer and tied weights in two arrays.
After:  no two nodes apply one op to the same values, and equal constants are one value.
"""

from collections.abc import Hashable

import numpy as np

from opweld.ir.graph import Graph, Node, Value
from opweld.tensor.dtypes import Array

SAMPLES = 256  # elements that tell large constants apart without reading them whole


def share(graph: Graph) -> Graph:
    twins = _twin_constants(graph)
    firsts: dict[Hashable, Node] = {}
    repeats: dict[Node, Node] = {}
    same = dict(twins)
    for node in graph.nodes:
        inputs = tuple(same.get(value, value) for value in node.inputs)
        key = node.op, inputs, tuple(value.type for value in node.outputs)
        if (first := firsts.setdefault(key, node)) is not node:
            repeats[node] = first
            same.update(zip(node.outputs, first.outputs, strict=True))
    if not same:
        return graph
    return graph.rebuilt(
        lambda node, new: [new[v] for v in repeats[node].outputs] if node in repeats else None,
        twins,
    )


def _twin_constants(graph: Graph) -> dict[Value, Value]:
    """Each constant that has the same bits as an earlier one, with that one."""
    firsts: dict[Hashable, tuple[Value, Array]] = {}
    twins = {}
    for value in graph.readers:
        if value.constant is None:
            continue
        bits = value.constant.view(f"u{value.constant.itemsize}")
        spots = np.linspace(0, bits.size - 1, SAMPLES, dtype=int) if bits.size > SAMPLES else ...
        first, known = firsts.setdefault((value.type, bits.flat[spots].tobytes()), (value, bits))
        if first is not value and np.array_equal(bits, known):
            twins[value] = first
    return twins

"""Common subexpression elimination (CSE), and deduplication of constants.

Before: any graph, perhaps with a mask rebuilt in every layer and tied weights in two arrays.
After:  no two nodes apply one op to the same values, and equal constants are one value.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping

import numpy as np

from opweld.ir.graph import IRGraph, Node, Value
from opweld.tensor.dtypes import Array

SAMPLES = 64  # leading elements that tell constants apart, and so page in little of a mapped file
RIVALS = 4  # constants with the same samples that are compared in full, which keeps the pass linear


def cse(graph: IRGraph) -> IRGraph:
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

    def earlier(node: Node, new: Mapping[Value, Value]) -> list[Value] | None:
        return [new[value] for value in repeats[node].outputs] if node in repeats else None

    return graph.rebuilt(earlier, twins)


def _twin_constants(graph: IRGraph) -> dict[Value, Value]:
    """Each constant that has the same bits as an earlier one, with that one."""
    alike: dict[Hashable, deque[tuple[Value, Array]]] = defaultdict(lambda: deque(maxlen=RIVALS))
    twins = {}
    for value in graph.readers:
        if value.constant is None:
            continue
        array = value.constant
        stored = array[(*(slice(None if step else 1) for step in array.strides), ...)]
        bits = stored.view(f"u{array.itemsize}")  # without the repeats of a broadcast
        rivals = alike[value.type, bits.shape, bits.flat[:SAMPLES].tobytes()]
        if twin := next((other for other, known in rivals if np.array_equal(bits, known)), None):
            twins[value] = twin
        else:
            rivals.append((value, bits))
    return twins

"""Find the inputs and outputs of a state that can be one piece of memory.

A tensor that grows has that axis outermost. Its strides then do not depend on its length, so the
old tensor is a prefix of the new one, and kernels need not know how much room there is.
"""

from collections.abc import Mapping
from typing import NamedTuple

from opweld.ir.graph import IRGraph, Key, Value
from opweld.ops.cache import WriteCache
from opweld.ops.movement import Concat
from opweld.ops.scatter import Scatter
from opweld.tensor.layout import Layout


class InPlace(NamedTuple):
    """The output `result` begins as the input does."""

    result: Key
    axis: int | None  # along which it grows

    def layout(self, value: Value) -> Layout:
        order = sorted(range(value.rank), key=lambda axis: axis != self.axis)
        return Layout.dense(value.shape, value.dtype, order)


def find_in_place(graph: IRGraph, state: Mapping[Key, Key]) -> dict[Key, InPlace]:
    """By the keys of the inputs."""
    found, results = {}, list(graph.outputs.values())
    for key, result in state.items():
        old, new = graph.inputs[key], graph.outputs[result]
        node = new.producer
        if not node or node.inputs[:1] != (old,) or results.count(new) > 1:
            continue
        if key in graph.layouts or result in graph.layouts:
            continue
        # A concatenation leaves the old elements as they are. The others may overwrite some.
        is_unshared = graph.readers[old] == [node] and old not in (*node.inputs[1:], *results)
        if isinstance(node.op, Concat):
            found[key] = InPlace(result, node.op.axis % new.rank)
        elif isinstance(node.op, WriteCache | Scatter) and is_unshared:
            found[key] = InPlace(result, 2 if isinstance(node.op, WriteCache) else None)
    return found

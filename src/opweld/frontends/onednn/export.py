"""From the IR to operations, so that a graph built from values can be partitioned and saved."""

from collections.abc import Mapping

from opweld.frontends.onednn.operation import Operation
from opweld.ir.graph import IRGraph, Value
from opweld.ops.markers import End
from opweld.tensor.logical import LogicalTensor


def logical_tensors(graph: IRGraph) -> dict[Value, LogicalTensor]:
    """Ids count from 0: the inputs, then constants and results in order of use."""
    used = (value for node in graph.nodes for value in (*node.inputs, *node.outputs))
    values = dict.fromkeys([*graph.inputs.values(), *used, *graph.outputs.values()])
    return {
        value: LogicalTensor(
            id,
            value.dtype,
            [size if isinstance(size, int) else None for size in value.shape],
            property="undef" if value.constant is None else "constant",
        )
        for id, value in enumerate(values)
    }


def operations(graph: IRGraph, tensors: Mapping[Value, LogicalTensor]) -> list[Operation]:
    found = []
    for id, node in enumerate(graph.nodes):
        inputs, outputs = (tuple(tensors[v] for v in side) for side in (node.inputs, node.outputs))
        found.append(Operation(id, node.name, node.op, inputs, outputs))
    for value in dict.fromkeys(graph.outputs.values()):
        if value.producer is None or graph.readers[value]:
            found.append(Operation(len(found), "", End(), (tensors[value],), ()))
    return found

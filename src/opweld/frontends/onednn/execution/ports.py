"""The tensors at the edge of a compiled partition: how they are described, and laid out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opweld.errors import InvalidError, require
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import Operation, tensors
from opweld.ir.graph import IRGraph, Value
from opweld.ir.op import Pointwise
from opweld.ops.window import Windowed, channels_last
from opweld.tensor.layout import Layout
from opweld.tensor.logical import LogicalTensor

Ports = dict[int, LogicalTensor]


def stated(declared: Sequence[LogicalTensor], given: Sequence[LogicalTensor], noun: str) -> Ports:
    """The caller's descriptions of ports, by id. They may have other shapes than the graph's."""
    known, found = {tensor.id: tensor for tensor in declared}, Ports()
    for tensor in tensors(given, f"{noun}s"):
        if tensor.id not in known:
            raise InvalidError(f"tensor {tensor.id} is not an {noun}; they are {list(known)}")
        dtype = known[tensor.id].dtype
        if dtype and tensor.dtype not in (None, dtype):
            raise InvalidError(f"{noun} {tensor.id} is {tensor.dtype}, but {dtype} in the graph")
        tensor = tensor.replace(dtype=tensor.dtype or dtype)
        if (first := found.setdefault(tensor.id, tensor)) != tensor:
            raise InvalidError(f"an {noun} is described in two ways: '{first}' and '{tensor}'")
    return found


def concrete_inputs(declared: Sequence[LogicalTensor], given: Sequence[LogicalTensor]) -> Ports:
    """The caller's in their order, then the graph's for the rest, row-major if it does not say."""
    found = stated(declared, given, "input")
    for tensor in found.values():
        fix = "give it strides, or the tensor that its producer's query() returns"
        require(tensor.layout_type != "any", f"an input cannot be '{tensor}'; {fix}")
    found |= {tensor.id: tensor for tensor in declared if tensor.id not in found}
    for id, tensor in found.items():
        if tensor.layout_type in ("any", "undef"):
            found[id] = tensor.replace(layout="strided")
        rule = "compiling needs the number type, sizes and strides of every input"
        require(found[id].is_concrete, f"an input is '{tensor}'; {rule}")
    return found


def wanted_outputs(
    declared: Sequence[LogicalTensor], given: Sequence[LogicalTensor], reshaped: bool
) -> Ports:
    """Once an input has another shape than in the graph, the graph's outputs are out of date."""
    found = stated(declared, given, "output")
    for tensor in declared:
        layout = "any" if tensor.layout_type == "any" else "undef"
        stale = LogicalTensor(tensor.id, tensor.dtype, None, layout)
        found.setdefault(tensor.id, stale if reshaped else tensor)
    return found


def body(ops: Sequence[Operation], inputs: Ports, outputs: Ports) -> OpList:
    """The ops between those ports. Inner tensors are left to inference."""
    ports = inputs | outputs

    def described(tensor: LogicalTensor) -> LogicalTensor:
        return ports.get(tensor.id) or LogicalTensor(tensor.id, tensor.dtype, None, "undef")

    def sides(op: Operation) -> Operation:
        read, written = (tuple(map(described, side)) for side in (op.inputs, op.outputs))
        return replace(op, inputs=read, outputs=written)

    return OpList(map(sides, ops), outputs)


def with_chosen_layouts(graph: IRGraph, outputs: Ports) -> IRGraph:
    """Lay out each `any` output as its kernel writes it, so that nothing is moved afterwards.

    Convolution and pooling write channels last, and pointwise ops follow their input.
    """
    orders = {v: graph.layouts[id].order for id, v in graph.inputs.items() if id in graph.layouts}
    for node in graph.nodes:
        for dst in node.outputs:
            if isinstance(node.op, Windowed) and "weights_shape" not in node.op.attributes:
                orders[dst] = channels_last(node.op.data_format, dst.rank)
            elif isinstance(node.op, Pointwise):
                orders[dst] = _inherited(dst, node.inputs, orders)
    layouts = dict(graph.layouts)
    for id, tensor in outputs.items():
        if tensor.layout_type == "any" and (value := graph.outputs[id]) in orders:
            layouts[id] = Layout.dense(value.shape, value.dtype, orders[value])
    return IRGraph(graph.inputs, graph.outputs, layouts)


def _inherited(
    dst: Value, inputs: Sequence[Value], orders: Mapping[Value, tuple[int, ...]]
) -> tuple[int, ...]:
    alike = [value for value in inputs if value.shape == dst.shape and value in orders]
    alike.sort(key=lambda value: value.producer is None)  # a fused op decides before an operand
    return orders[alike[0]] if alike else tuple(range(dst.rank))


def resolved(tensor: LogicalTensor, graph: IRGraph) -> LogicalTensor:
    """An output with its inferred type and its layout."""
    if tensor.layout_type == "opaque":
        return tensor
    value = graph.outputs[tensor.id]
    plain = tensor.replace(dtype=value.dtype, shape=value.shape, layout="strided")
    layout = graph.layouts.get(tensor.id, plain.layout)
    if layout == plain.layout:
        return plain
    if tensor.layout_type == "any":
        return plain.replace(layout=layout)
    return plain.replace(strides=tensor.strides if tensor.is_concrete else layout.strides)

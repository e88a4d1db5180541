"""From operations on logical tensors to the IR."""

from collections.abc import Mapping

from opweld.errors import InvalidError, blaming, require
from opweld.frontends.onednn.listing import Listing
from opweld.frontends.onednn.operation import Operation, attribute_inputs, check_output, type_of
from opweld.frontends.onednn.settle import settled
from opweld.ir.graph import Graph, Key, Node, TensorType, Value
from opweld.ir.signature import as_array
from opweld.ops.markers import Wildcard
from opweld.tensor.dims import Symbol
from opweld.tensor.dtypes import f32
from opweld.tensor.layout import Layout
from opweld.tensor.logical import MAX_RANK, LogicalTensor


def import_listing(listing: Listing, constants: Mapping[Key, object]) -> Graph:
    """The graph to compile, keyed by tensor id. `constants` are looked at, but not bound."""
    values = {id: _input(listing.tensors[id], constants) for id in listing.inputs}
    for operation in listing.ops:
        if operation.kind != "End":
            node = _infer(operation, listing, values, constants)
            values.update(zip((t.id for t in operation.outputs), node.outputs, strict=True))
    inputs: dict[Key, Value] = {id: values[id] for id in listing.inputs}
    outputs: dict[Key, Value] = {id: values[id] for id in listing.outputs}
    layouts: dict[Key, Layout] = {}
    for id in (*listing.inputs, *listing.outputs):
        if layout := _layout(listing.tensors[id], values[id].type, written=id in outputs):
            layouts[id] = layout
    return Graph(inputs, outputs, layouts)


def _input(tensor: LogicalTensor, constants: Mapping[Key, object]) -> Value:
    if tensor.id in constants and tensor.dtype:
        shape = as_array(tensor.id, constants[tensor.id], tensor.dtype).shape
        if tensor.admits(shape):
            return Value(TensorType(tensor.dtype, shape), f"t{tensor.id}")
    if (found := type_of(tensor)) is None:
        raise InvalidError(
            f"input {tensor.id} is {tensor.type}; compiling needs its number type and its rank. "
            "State them in the graph, or pass them to a partition's compile()"
        )
    return Value(found, f"t{tensor.id}")


def _infer(
    operation: Operation,
    listing: Listing,
    values: Mapping[int, Value],
    constants: Mapping[Key, object],
) -> Node:
    declared = [listing.tensors[tensor.id] for tensor in operation.outputs]
    inputs = [values[tensor.id] for tensor in operation.inputs]
    op = operation.op
    with blaming(operation):
        if op.kind == "Wildcard":
            op.output_shape()
        if positions := attribute_inputs(operation):
            op = settled(operation, inputs[0].type, declared[0], constants)
            inputs = [value for at, value in enumerate(inputs) if at not in positions]
    node = op.node(inputs, [tensor.dtype for tensor in declared], operation.name, operation.id)
    with blaming(operation):
        for tensor, value in zip(declared, node.outputs, strict=True):
            check_output(tensor, value.type)
            value.name = f"t{tensor.id}"
    return node


def _layout(tensor: LogicalTensor, found: TensorType, written: bool) -> Layout | None:
    """The layout that a port states, if it states one in full."""
    if tensor.rank != found.rank or not isinstance(found.size, int):
        return None
    if tensor.layout_type != "opaque":
        tensor = tensor.replace(dtype=found.dtype, shape=found.shape, strides=tensor.strides)
    if not tensor.is_concrete:
        return None
    layout = tensor.layout
    if _overlaps(layout):
        require(not written, f"{tensor} is an output, so its elements cannot share memory")
        return None  # any other array would have to be copied into it
    return layout


def _overlaps(layout: Layout) -> bool:
    reach = 0
    for stride, extent in sorted((f.stride, f.extent) for axis in layout.factors for f in axis):
        assert isinstance(stride, int) and isinstance(extent, int)
        if stride <= reach and 0 not in layout.shape:
            return True
        reach += stride * (extent - 1)
    return False


def sketch(listing: Listing) -> Graph:
    """A graph that is only good for partitioning, and which any listing has.

    Where inference cannot be done yet, outputs are as declared. A tensor of unknown rank stands
    in with the highest rank, so that every axis that an op names exists.
    """
    values = {id: Value(_assumed(listing.tensors[id])) for id in listing.inputs}
    vague = {id for id in listing.inputs if type_of(listing.tensors[id]) is None}
    kept = list(listing.outputs)
    for operation in listing.ops:
        sources, made = ([t.id for t in side] for side in (operation.inputs, operation.outputs))
        foreign = operation.kind == "Wildcard" or bool(attribute_inputs(operation))
        if not made:
            kept += sources
            continue
        if foreign or vague.intersection(sources):
            op = Wildcard() if foreign else operation.op
            node = Node(op, tuple(values[id] for id in sources), operation.name, operation.id)
            node.produce(_assumed(listing.tensors[id]) for id in made)
            vague.update(id for id in made if not _is_stated(listing.tensors[id]))
        else:
            node = _infer(operation, listing, values, {})
        values.update(zip(made, node.outputs, strict=True))
    return Graph({id: values[id] for id in listing.inputs}, {id: values[id] for id in kept})


def _is_stated(tensor: LogicalTensor) -> bool:
    return bool(tensor.dtype and tensor.shape)


def _assumed(tensor: LogicalTensor) -> TensorType:
    unknown = tuple(Symbol(f"axis{axis}") for axis in range(MAX_RANK))
    return type_of(tensor) or TensorType(tensor.dtype or f32, unknown)

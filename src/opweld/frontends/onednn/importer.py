"""From operations on logical tensors to the IR."""

from collections.abc import Mapping

from opweld.compiler.specialization import Underspecified
from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.bounds import check_bounds, check_size, too_large
from opweld.frontends.onednn.execution.buffers import is_flat
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import (
    Operation,
    attribute_inputs,
    check_output,
    fitted,
    type_of,
)
from opweld.ir.graph import IRGraph, Key, Node, TensorType, Value
from opweld.ir.signature import as_array
from opweld.tensor.dims import Shape
from opweld.tensor.layout import Layout
from opweld.tensor.logical import LogicalTensor
from opweld.tensor.shapes import MOST_BYTES


def import_op_list(
    op_list: OpList, constants: Mapping[Key, object], shapes: Mapping[Key, Shape] | None = None
) -> IRGraph:
    """The graph to compile, keyed by tensor id. `constants` are looked at, but not bound."""
    values = {id: _input(op_list.tensors[id], constants, shapes or {}) for id in op_list.inputs}
    for id, value in values.items():
        with blaming(f"input {id}"):
            check_size(value.type)
    for operation in op_list.ops:
        if operation.kind != "End":
            node = infer_node(operation, op_list, values, constants)
            with blaming(operation):
                check_bounds(node)
            values.update(zip((t.id for t in operation.outputs), node.outputs, strict=True))
    inputs: dict[Key, Value] = {id: values[id] for id in op_list.inputs}
    outputs: dict[Key, Value] = {id: values[id] for id in op_list.outputs}
    layouts: dict[Key, Layout] = {}
    for id in (*op_list.inputs, *op_list.outputs):
        if layout := _layout(op_list.tensors[id], values[id].type, written=id not in inputs):
            layouts[id] = layout
    return IRGraph(inputs, outputs, layouts)


def input_type(tensor: LogicalTensor) -> TensorType:
    if (found := type_of(tensor)) is None:
        raise InvalidError(
            f"input {tensor.id} is {tensor.type}; compiling needs its number type and its rank. "
            "State them in the graph, or pass them to a partition's compile()"
        )
    return found


def _input(
    tensor: LogicalTensor, constants: Mapping[Key, object], shapes: Mapping[Key, Shape]
) -> Value:
    shape = shapes.get(tensor.id)
    if tensor.id in constants and tensor.dtype:
        shape = as_array(tensor.id, constants[tensor.id], tensor.dtype).shape
    if shape is not None and tensor.dtype and tensor.admits(shape):
        return Value(TensorType(tensor.dtype, shape), f"t{tensor.id}")
    return Value(input_type(tensor), f"t{tensor.id}")


def infer_node(
    operation: Operation,
    op_list: OpList,
    values: Mapping[int, Value],
    constants: Mapping[Key, object],
) -> Node:
    declared = [op_list.tensors[tensor.id] for tensor in operation.outputs]
    inputs = [values[tensor.id] for tensor in operation.inputs]
    op = operation.op
    with blaming(operation):
        if op.kind == "Wildcard":
            op.output_shape()
        for at, name in attribute_inputs(operation).items():
            inputs[at] = _attribute(name, operation.inputs[at].id, inputs[at], constants)
    try:
        op = fitted(op, [value.type for value in inputs], declared)
        node = op.node(inputs, [tensor.dtype for tensor in declared], operation.name, operation.id)
    except UnsupportedError as error:
        if all(isinstance(value.type.size, int) for value in inputs):
            raise
        raise Underspecified(str(error)) from None
    with blaming(operation):
        for tensor, value in zip(declared, node.outputs, strict=True):
            check_output(tensor, value.type)
            value.name = f"t{tensor.id}"
    return node


def _attribute(name: str, id: int, value: Value, constants: Mapping[Key, object]) -> Value:
    """An input that stands for an attribute, as the constant that the op will absorb."""
    require(value.producer is None, f"{name} must be an input of the graph, not an op's result")
    if id not in constants:
        fix = f"compile with constants={{{id}: ...}}"
        raise Underspecified(f"{name} comes from input {id}; {fix}", (id,))
    return Value.of(as_array(id, constants[id], value.dtype))


def _layout(tensor: LogicalTensor, found: TensorType, written: bool) -> Layout | None:
    """The layout that a port states, if it states one in full."""
    if tensor.rank != found.rank or not isinstance(found.size, int):
        return None
    if tensor.layout_type == "strided":
        tensor = tensor.replace(dtype=found.dtype, shape=found.shape, strides=tensor.strides)
        tensor = tensor if tensor.is_concrete else _completed(tensor, found)
    if not tensor.is_concrete:
        return None
    layout = tensor.layout
    if tensor.nbytes > MOST_BYTES:
        raise too_large(f"'{tensor}'", tensor.nbytes)
    if written and layout.may_overlap_itself:
        raise InvalidError(f"an output's elements cannot share memory, as those of '{tensor}' do")
    return None if is_flat(tensor) else layout


def _completed(tensor: LogicalTensor, found: TensorType) -> LogicalTensor:
    """With no gaps, and a stride of 1 where it has one: so [?, 1, ?, ?] is channels last."""
    stated = tensor.strides or ()
    order = sorted(range(found.rank), key=lambda axis: stated[axis] == 1)
    strides = Layout.dense(found.shape, found.dtype, order).strides
    triples = zip(found.shape, stated, strides, strict=True)
    if any(size not in (0, 1) and given not in (None, step) for size, given, step in triples):
        fix = "state them all"
        raise InvalidError(f"the unknown strides of '{tensor}' cannot be worked out; {fix}")
    return tensor.replace(strides=strides)

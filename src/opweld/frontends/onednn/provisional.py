"""Build IR with placeholder shapes, so that partitioning can run before shapes are known.

Where inference cannot be done yet, outputs are as declared. A tensor of unknown rank stands in
with the highest rank, so that every axis that an op names exists. Unknown sizes are taken to
agree. That is safe, since a partition is partitioned again when it is compiled for real shapes.
"""

from contextlib import suppress

from opweld.compiler.specialization import Underspecified
from opweld.frontends.onednn.importer import infer_node
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import attribute_inputs, type_of
from opweld.ir.graph import IRGraph, Node, TensorType, Value
from opweld.ops.markers import Wildcard
from opweld.tensor.dims import Symbol
from opweld.tensor.dtypes import f32
from opweld.tensor.logical import MAX_RANK, LogicalTensor


def provisional_graph(op_list: OpList) -> IRGraph:
    values = {id: Value(_placeholder_type(op_list.tensors[id])) for id in op_list.inputs}
    uninferred = {id for id in op_list.inputs if type_of(op_list.tensors[id]) is None}
    kept = list(op_list.outputs)
    for operation in op_list.ops:
        sources, made = ([t.id for t in side] for side in (operation.inputs, operation.outputs))
        foreign = operation.kind == "Wildcard" or bool(attribute_inputs(operation))
        if not made:
            kept += sources
            continue
        node = None
        if not foreign and uninferred.isdisjoint(sources):
            with suppress(Underspecified):
                node = infer_node(operation, op_list, values, {})
        if node is None:
            op = Wildcard() if foreign else operation.op
            node = Node(op, tuple(values[id] for id in sources), operation.name, operation.id)
            node.produce(_placeholder_type(op_list.tensors[id]) for id in made)
            uninferred.update(id for id in made if not _is_stated(op_list.tensors[id]))
        values.update(zip(made, node.outputs, strict=True))
    for value in values.values():
        value.type = _with_shared_symbols(value.type)
    return IRGraph({id: values[id] for id in op_list.inputs}, {id: values[id] for id in kept})


def _is_stated(tensor: LogicalTensor) -> bool:
    return bool(tensor.dtype and tensor.shape)


def _placeholder_type(tensor: LogicalTensor) -> TensorType:
    """The declared type, or else f32 and the highest rank."""
    unknown = tuple(Symbol(f"t{tensor.id}_{axis}") for axis in range(MAX_RANK))
    return type_of(tensor) or TensorType(tensor.dtype or f32, unknown)


def _with_shared_symbols(tensor: TensorType) -> TensorType:
    """Name unknown sizes by their axis from the end, so that those of any two tensors agree."""
    sizes = enumerate(tensor.shape, -tensor.rank)
    shape = tuple(n if isinstance(n, int) else Symbol(f"axis{axis}") for axis, n in sizes)
    return TensorType(tensor.dtype, shape)

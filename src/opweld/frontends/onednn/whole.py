"""A graph of operations as one program, with no partitions for the caller to run."""

from collections.abc import Mapping, Sequence
from typing import Any

from opweld.compiler.pipeline import bind_constants
from opweld.errors import UnsupportedError
from opweld.frontends.onednn import json
from opweld.frontends.onednn.execution.buffers import is_flat
from opweld.frontends.onednn.importer import import_op_list, input_type
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import attribute_inputs, type_of
from opweld.ir.containers import ANY_RANK
from opweld.ir.graph import IRGraph, Key, TensorType
from opweld.ir.signature import check_names
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array, f32


def import_whole(
    op_list: OpList, constants: Mapping[Key, object], shapes: Mapping[Key, Shape] | None = None
) -> IRGraph:
    for id in (*op_list.inputs, *op_list.outputs):
        if is_flat(tensor := op_list.tensors[id]):
            raise UnsupportedError(f"only a partition can have a port like '{tensor}'")
    return import_op_list(op_list, constants, shapes)


def with_outputs(graph: IRGraph, keys: Sequence[Key] | None) -> IRGraph:
    """Only some of its outputs. Its inputs stay."""
    if keys is None:
        return graph
    check_names(keys, graph.outputs, "output")
    outputs = {key: graph.outputs[key] for key in keys}
    return IRGraph(graph.inputs, outputs, graph.layouts, graph.assumptions)


def needs_specializing(op_list: OpList) -> bool:
    """Whether it leaves a size or an attribute to each run."""
    unsized = any(None in (op_list.tensors[id].shape or ()) for id in op_list.inputs)
    return unsized or any(map(attribute_inputs, op_list.ops))


class OpListTemplate:
    """Imports the graph again for a run that its general program does not cover."""

    can_specialize, is_secret, identity, declaration = True, True, None, None

    def __init__(self, op_list: OpList, outputs: Sequence[Key] | None = None) -> None:
        self._op_list, self._chosen = op_list, outputs
        self.defaults, self.unused = dict[Key, TensorType](), tuple[Key, ...]()
        self.inputs: dict[Key, TensorType] = {
            id: input_type(op_list.tensors[id]) for id in op_list.inputs
        }
        tensors = (op_list.tensors[id] for id in op_list.outputs)
        self.outputs: dict[Key, TensorType] = {
            t.id: type_of(t) or TensorType(t.dtype or f32, ANY_RANK) for t in tensors
        }

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int]
    ) -> IRGraph:
        graph = with_outputs(import_whole(self._op_list, values, shapes), self._chosen)
        return bind_constants(graph, values)

    def release(self) -> None:
        """It holds no weights."""

    def commit(self) -> None:
        """Nothing is cached."""

    def files(self) -> tuple[str, dict[str, Any]]:
        return "graph json", {"": json.write(self._op_list, "strict", False).encode()}

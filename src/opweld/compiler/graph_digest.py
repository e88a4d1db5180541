"""A digest of everything in a graph that a program compiled from it can depend on."""

import dataclasses
from typing import Any

import numpy as np

from opweld.errors import UnsupportedError
from opweld.ir.graph import IRGraph
from opweld.support.digests import digest
from opweld.tensor.dims import Sym
from opweld.tensor.dtypes import Array, DType
from opweld.tensor.memory import TensorView


def graph_digest(graph: IRGraph) -> str:
    """Its ops must be opweld's own, since only their names and attributes are read."""
    values = dict.fromkeys([*graph.readers, *graph.outputs.values()])
    number = {value: at for at, value in enumerate(values)}
    parts = (
        [(v.name, v.dtype, v.shape, v.constant, v.unrounded) for v in values],
        [
            (n.op.kind, vars(n.op), n.name, [number[v] for v in (*n.inputs, *n.outputs)])
            for n in graph.nodes
        ],
        [len(node.inputs) for node in graph.nodes],
        {key: number[value] for key, value in graph.inputs.items()},
        {key: number[value] for key, value in graph.outputs.items()},
        graph.layouts,
        graph.assumptions,
    )
    return digest(_spelled(parts))


def array_digest(array: Array) -> str:
    """Of its type, its strides and all the memory that it spans, which is read where it lies."""
    span = array if array.flags.c_contiguous else TensorView.constant(array).buffer.data
    contents = digest(np.ravel(np.asarray(span)).view(np.uint8))
    return digest(repr((array.dtype.type, array.shape, array.strides, contents)))


def _spelled(item: Any) -> str:
    """Unlike `repr`, this never gives two things the same text."""
    if item is None or isinstance(item, int | str | float | DType):
        return repr(item)
    if isinstance(item, list | tuple):
        return f"({','.join(map(_spelled, item))})"
    if isinstance(item, Sym):
        return f"<{item.key}>"
    if isinstance(item, dict):
        return _spelled([*item.items()])
    if isinstance(item, np.ndarray):
        return array_digest(item)
    if dataclasses.is_dataclass(item):
        fields = [getattr(item, field.name) for field in dataclasses.fields(item)]
        return type(item).__name__ + _spelled(fields)
    raise UnsupportedError(f"a graph that holds a {type(item).__name__} has no digest")

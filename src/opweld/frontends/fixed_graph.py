"""A graph that is never imported again, as the source of a program."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from opweld.errors import UnsupportedError, require
from opweld.ir.flat import Flat
from opweld.ir.graph import KINDS, IRGraph, Key, TensorType, Value
from opweld.tensor import dims
from opweld.tensor.dims import Call, Dim, Shape, Sym, Symbol
from opweld.tensor.dtypes import Array, as_dtype
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView
from opweld.tensor.shapes import Assumption


class FixedGraph:
    """Its constants are still the caller's arrays."""

    can_specialize, is_secret, identity, declaration = False, True, None, None

    def __init__(self, graph: IRGraph | Flat) -> None:
        self._flat = flat = graph if isinstance(graph, Flat) else Flat.of(graph)
        self.inputs, self.outputs = (
            {key: flat.values[at].type for key, at in side.items()}
            for side in (flat.inputs, flat.outputs)
        )
        self.defaults, self.unused = dict[Key, TensorType](), tuple[Key, ...]()
        self._checksum = _checksum(flat)

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int]
    ) -> IRGraph:
        return self._flat.graph()

    def release(self) -> None:
        """Nothing can be read again."""

    def commit(self) -> None:
        """Nothing is cached."""

    def _check_unchanged(self, need: str) -> None:
        rule = f"{need} the arrays that the program was compiled from"
        same = _checksum(self._flat) == self._checksum
        require(same, f"{rule}, but one has been changed; compile it again")

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_unchanged("a pickle holds")
        return FixedGraph, (self._flat,)

    def files(self) -> tuple[str, dict[str, Any]]:
        """Ops by their public names and attributes, in JSON, and a file for each constant."""
        self._check_unchanged("a saved program holds")
        flat = self._flat
        for op in (step.op for step in flat.steps):
            if not type(op).__module__.startswith("opweld.ops.") or "custom" in type(op).__module__:
                raise UnsupportedError(
                    f"a program with an op of your own, {op.kind}, cannot be saved"
                )
        record = {
            "values": [(v.name, v.dtype.name, v.shape) for v in flat.values],
            "nodes": [
                (s.op.kind, vars(s.op), s.inputs, s.outputs, s.name, s.id) for s in flat.steps
            ],
            "inputs": list(flat.inputs.items()),
            "outputs": list(flat.outputs.items()),
            "strides": [(key, layout.strides) for key, layout in flat.layouts.items()],
            "assumptions": [(a.left, a.right, a.exact, a.origin) for a in flat.assumptions],
        }
        arrays = {at: v.constant for at, v in enumerate(flat.values) if v.constant is not None}
        files = {str(at): array.tobytes() for at, array in arrays.items()}
        return "graph", {"": json.dumps(record, default=_spelled).encode(), **files}

    @classmethod
    def from_files(cls, files: Mapping[str, memoryview]) -> "FixedGraph":
        record, values = json.loads(bytes(files[""]), object_hook=_size_or_attributes), []
        for at, (name, dtype, shape) in enumerate(record["values"]):
            values.append(value := Value(TensorType(as_dtype(dtype), tuple(shape)), name))
            if str(at) in files:
                value.constant = np.frombuffer(files[str(at)], value.dtype.numpy).reshape(shape)
        for kind, attributes, inputs, outputs, name, id in record["nodes"]:
            dtypes = [values[at].dtype for at in outputs]
            node = KINDS[kind](**attributes).node([values[at] for at in inputs], dtypes, name, id)
            for at, result in zip(outputs, node.outputs, strict=True):
                values[at] = result
        ins, outs = (
            {key: values[at] for key, at in record[side]} for side in ("inputs", "outputs")
        )
        ports = ins | outs
        layouts = {
            k: Layout(ports[k].shape, ports[k].dtype, strides=s) for k, s in record["strides"]
        }
        return cls(
            IRGraph(ins, outs, layouts, [Assumption(*rule) for rule in record["assumptions"]])
        )


def _spelled(size: object) -> dict[str, Any]:
    if not isinstance(size, Sym):
        raise UnsupportedError(f"a graph with an attribute such as {size} cannot be saved")
    if isinstance(size, Symbol):
        return {"$symbol": size.name}
    if isinstance(size, Call):
        return {f"${size.function}": (size.left, size.right)}
    return {"$sum": [(factor, *atoms) for atoms, factor in size.terms.items()]}


def _size_or_attributes(entries: dict[str, Any]) -> Dim | dict[str, Any]:
    match entries:
        case {"$symbol": name}:
            return Symbol(name)
        case {"$sum": terms}:
            return sum(map(dims.product, terms))
        case {"$floor": [a, b]}:
            return dims.product([a]) // dims.product([b])
        case {"$min": [a, b]}:
            return dims.minimum(a, b)
        case {"$max": [a, b]}:
            return dims.maximum(a, b)
    return entries


def _checksum(flat: Flat) -> int:
    checksum = 0
    for value in flat.values:
        if value.constant is not None:
            span = TensorView.constant(value.constant).buffer.data
            checksum = zlib.crc32(np.asarray(span).view(np.uint8).data, checksum)
    return checksum

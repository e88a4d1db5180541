"""The half of `opweld.Graph` that is built from values, with `input` and `output`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from opweld.errors import require
from opweld.frontends.onednn import export
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.summary import GraphSummary, summarize_values
from opweld.ir.graph import IRGraph, Key, TensorType, Value, as_values
from opweld.tensor.dims import Dim, Symbol
from opweld.tensor.dtypes import Array, as_dtype


class ValueBuilder:
    """Calling an op makes its node, so only the named inputs and outputs need to be kept."""

    def __init__(self) -> None:
        self._inputs: dict[Key, Value] = {}
        self._outputs: dict[Key, Value] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._inputs or self._outputs)

    def input(self, name: str, shape: Sequence[int | str], dtype: object) -> Value:
        _check_name(name, self._inputs, "input")
        listed = isinstance(shape, Iterable) and not isinstance(shape, str)
        require(listed, f"input {name!r} has the shape {shape!r}; use a tuple of sizes")
        sizes: list[Dim] = []
        for size in shape:
            valid = isinstance(size, str) or (hasattr(size, "__index__") and size >= 0)
            require(valid, f"input {name!r} has a size of {size!r}; use a count or a name")
            sizes.append(Symbol(size) if isinstance(size, str) else int(size))
        self._inputs[name] = Value(TensorType(as_dtype(dtype), tuple(sizes)), name)
        return self._inputs[name]

    def output(self, name: str, value: Value | Array) -> None:
        _check_name(name, self._outputs, "output")
        (self._outputs[name],) = as_values([value])

    def to_ir(self) -> IRGraph:
        require(self._outputs, "the graph has no outputs; name one with graph.output(name, value)")
        return IRGraph(self._inputs, self._outputs)

    def op_list(self) -> OpList:
        graph = self.to_ir()
        return OpList(export.operations(graph, export.logical_tensors(graph)))

    def summary(self) -> GraphSummary:
        return summarize_values(IRGraph(self._inputs, self._outputs))


def _check_name(name: object, taken: Mapping[Key, Value], noun: str) -> None:
    usable = isinstance(name, Hashable) and not isinstance(name, Value)
    require(usable, f"the name of an {noun} comes first, and a {type(name).__name__} is not one")
    require(name not in taken, f"there already is an {noun} {name!r}")

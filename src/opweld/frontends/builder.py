"""Build a graph in Python."""

from collections.abc import Mapping, Sequence

from opweld.errors import require
from opweld.ir import graph as ir
from opweld.ir.graph import Key, TensorType, Value, as_values
from opweld.ir.interpreter import run_reference
from opweld.tensor.dims import Dim, Symbol
from opweld.tensor.dtypes import Array, as_dtype


class Graph:
    """Name the inputs, apply ops to them, and name the outputs.

    graph = Graph()
    x = graph.input("x", ("batch", 784))
    graph.output("y", ops.ReLU()(x @ weights + bias))
    """

    def __init__(self) -> None:
        self._inputs: dict[Key, Value] = {}
        self._outputs: dict[Key, Value] = {}

    def input(self, name: str, shape: Sequence[int | str], dtype: object = "f32") -> Value:
        """A size given as a string is chosen by each run. Equal strings mean equal sizes."""
        require(name not in self._inputs, f"there already is an input {name!r}")
        sizes: list[Dim] = []
        for size in shape:
            valid = isinstance(size, str) or (hasattr(size, "__index__") and size >= 0)
            require(valid, f"input {name!r} has a size of {size!r}; use a count or a name")
            sizes.append(Symbol(size) if isinstance(size, str) else int(size))
        self._inputs[name] = Value(TensorType(as_dtype(dtype), tuple(sizes)), name)
        return self._inputs[name]

    def output(self, name: str, value: Value | Array) -> None:
        require(name not in self._outputs, f"there already is an output {name!r}")
        (self._outputs[name],) = as_values([value])

    def reference(self, inputs: Mapping[Key, object]) -> dict[Key, Array]:
        """The outputs by NumPy, op by op in double precision: slow, but plainly right."""
        return run_reference(self.to_ir(), inputs)

    def to_ir(self) -> ir.Graph:
        require(self._outputs, "the graph has no outputs; name one with graph.output(name, value)")
        return ir.Graph(self._inputs, self._outputs)

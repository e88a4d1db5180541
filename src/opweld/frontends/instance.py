"""The graph that a model becomes for given inputs: the reference to check its program by."""

from collections.abc import Mapping

from opweld.compiler.specialize import Underspecified, most_general
from opweld.frontends.sources import as_model
from opweld.ir.graph import IRGraph, Key, TensorType
from opweld.ir.signature import ShapeError, Signature
from opweld.tensor.dims import Shape, Symbol
from opweld.tensor.dtypes import Array


def input_types(source: object) -> dict[Key, TensorType]:
    if isinstance(model := as_model(source), IRGraph):
        return {key: value.type for key, value in model.inputs.items()}
    return model.inputs


def instance(source: object, inputs: Mapping[Key, object]) -> tuple[IRGraph, dict[Key, object]]:
    """The most general graph that takes these inputs, and those of them that it still reads."""
    if isinstance(model := as_model(source), IRGraph):
        return model, dict(zip(model.inputs, Signature(model).arrays(inputs), strict=True))
    declared = Signature.of({key: _loosened(key, tensor) for key, tensor in model.inputs.items()})
    arrays = dict(zip(model.inputs, declared.accept(inputs)[0], strict=True))

    def attempt(shapes: dict[Key, Shape], values: dict[Key, Array]) -> IRGraph | Underspecified:
        try:
            graph = model.graph(shapes, values)
            Signature(graph).sizes(arrays[key].shape for key in graph.inputs)
        except Underspecified as lack:
            return lack
        except ShapeError as error:
            if shapes:
                raise
            return Underspecified(str(error))
        return graph

    graph = most_general(attempt, arrays, has_free_sizes=bool(arrays))
    return graph, {key: arrays[key] for key in graph.inputs}


def _loosened(key: Key, tensor: TensorType) -> TensorType:
    """Files often give one name to sizes that differ, so only their numbers are binding."""
    sizes = enumerate(tensor.shape)
    shape = (n if isinstance(n, int) else Symbol(f"{key}.shape[{axis}]") for axis, n in sizes)
    return TensorType(tensor.dtype, tuple(shape))

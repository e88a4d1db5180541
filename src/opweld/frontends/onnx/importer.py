"""Walk an ONNX graph and convert its nodes, folding constants and shapes on the way."""

from collections import Counter
from pathlib import Path
from typing import Any

import onnx

from opweld.errors import InvalidError, OpweldError, UnsupportedError, blaming, require
from opweld.frontends.onnx.files import Tensors, element_type, read_model
from opweld.frontends.onnx.site import CONVERTERS, Site, Symbolic, Tensor, as_value
from opweld.ir.graph import Graph, Key, TensorType, Value
from opweld.passes.fold_constants import folded
from opweld.tensor.dims import Dim, Symbol
from opweld.tensor.shapes import assuming

OLDEST_OPSET = 7


def import_model(source: Path | onnx.ModelProto) -> Graph:
    if isinstance(source, Path):
        with blaming(source):
            return _Importer(read_model(source), source.parent).graph()
    return _Importer(source, None).graph()


class _Importer:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        versions = [o.version for o in model.opset_import if o.domain in ("", "ai.onnx")]
        whole = model.graph.output and model.opset_import
        require(whole, "it is truncated or not an ONNX model: it lacks outputs or an opset")
        self.opset = min(versions, default=OLDEST_OPSET)
        if self.opset < OLDEST_OPSET:
            raise UnsupportedError(
                f"its opset is {self.opset}; convert it to {OLDEST_OPSET} or later"
            )
        self.proto, self.tensors = model.graph, Tensors(folder)
        self.known: dict[str, Tensor] = {}

    def graph(self) -> Graph:
        self._refuse_unsupported()
        for tensor in self.proto.initializer:
            self.known[tensor.name] = Value.of(self.tensors.array(tensor), tensor.name)
        inputs: dict[Key, Value] = {
            i.name: _input(i) for i in self.proto.input if i.name not in self.known
        }
        self.known.update((value.name, value) for value in inputs.values())
        with assuming("the model") as assumptions:
            for node in self.proto.node:
                self._convert(node)
        outputs: dict[Key, Value] = {
            o.name: as_value(self._find(o.name)) for o in self.proto.output
        }
        return Graph(inputs, outputs, assumptions=assumptions)

    def _refuse_unsupported(self) -> None:
        missing = Counter(_name(node) for node in self.proto.node if _name(node) not in CONVERTERS)
        if missing:
            listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
            raise UnsupportedError(f"it uses ops that opweld does not support: {listed}")

    def _find(self, name: str) -> Tensor:
        require(name in self.known, f"tensor {name!r} is read before anything produces it")
        return self.known[name]

    def _convert(self, node: onnx.NodeProto) -> None:
        label = f"{node.op_type} {node.name or ', '.join(node.output)!r}"
        with blaming(label), assuming(label):
            inputs = [self._find(name) if name else None for name in node.input]
            try:
                attributes = {a.name: self._attribute(a) for a in node.attribute}
                site = Site(node.op_type, self.opset, inputs, attributes, len(node.output))
                made = CONVERTERS[_name(node)](site)
            except OpweldError:
                raise
            except (TypeError, ValueError, IndexError, KeyError, OverflowError) as error:
                raise InvalidError(f"its inputs or attributes are malformed ({error})") from error
            results = [made] if isinstance(made, Value | Symbolic) else made
            if any(node.output[len(results) :]):
                raise UnsupportedError(f"only its first {len(results)} output(s) can be computed")
            for name, result in zip(node.output, results, strict=False):
                self.known[name] = self._settled(result, node.name or name)

    def _settled(self, tensor: Tensor, name: str) -> Tensor:
        """Name the nodes that a converter made, and fold those that read only constants."""
        if isinstance(tensor, Symbolic) or not (node := tensor.producer) or node.name:
            return tensor
        node.name = name
        node.inputs = tuple(as_value(self._settled(value, name)) for value in node.inputs)
        constants = folded(node, list(node.inputs))
        return constants[node.outputs.index(tensor)] if constants else tensor

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.tensors.array(value)
        return value.decode() if isinstance(value, bytes) else value


def _name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _input(info: onnx.ValueInfoProto) -> Value:
    with blaming(f"input {info.name!r}"):
        tensor = info.type.tensor_type
        if not tensor.HasField("shape"):
            raise UnsupportedError("only tensors of a stated rank are supported")
        shape: list[Dim] = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else Symbol(dim.dim_param or f"{info.name}[{axis}]")
            for axis, dim in enumerate(tensor.shape.dim)
        ]
        return Value(TensorType(element_type(tensor.elem_type), tuple(shape)), info.name)

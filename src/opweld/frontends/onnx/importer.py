"""Walk an ONNX graph and convert its nodes, folding constants and shapes on the way.

Functions and subgraphs are inlined, so what comes out is one flat graph.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from opweld.errors import InvalidError, OpweldError, UnsupportedError, blaming, require
from opweld.frontends.onnx.files import Tensors
from opweld.frontends.onnx.functions import Functions, Opsets, full_name, opsets_of
from opweld.frontends.onnx.site import CONVERTERS, Site, Symbolic, Tensor
from opweld.ir.graph import Value
from opweld.passes.fold_constants import folded
from opweld.tensor.shapes import assuming

DEEPEST_CALL = 32  # ONNX forbids recursion, and real models nest a few levels

# What a converter's careless use of a malformed node raises.
_MALFORMED = (TypeError, ValueError, IndexError, KeyError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Importer:
    """One scope. A name stands for a tensor, for an omitted input, or for why it is not made."""

    tensors: Tensors
    functions: Functions
    opsets: Opsets
    known: MutableMapping[str, Tensor | str | None]
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    depth: int = 0

    def run(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            self._convert(self._bound(node))

    def find(self, name: str) -> Tensor:
        found = self.known.get(name)
        if isinstance(found, str):
            raise UnsupportedError(found)
        if found is None:
            raise InvalidError(f"tensor {name!r} is read before anything produces it")
        return found

    def _is_omitted(self, name: str) -> bool:
        return not name or self.known.get(name, "") is None

    def _bound(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """The node with the caller's attributes in place of references to them."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        bound = onnx.helper.make_node(
            node.op_type, node.input, node.output, node.name, None, node.domain, node.overload
        )
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            if given := self.arguments.get(reference) if reference else attribute:
                bound.attribute.append(given)
                bound.attribute[-1].name = attribute.name
        return bound

    def _convert(self, node: onnx.NodeProto) -> None:
        label = f"{node.op_type} {node.name or ', '.join(node.output)!r}"
        with blaming(label), assuming(label):
            inputs = [None if self._is_omitted(name) else self.find(name) for name in node.input]
            try:
                results = self._results(node, inputs)
            except OpweldError:
                raise
            except _MALFORMED as error:
                raise InvalidError(f"its inputs or attributes are malformed ({error!r})") from error
            done: dict[Value, Value] = {}
            for position, name in enumerate(node.output):
                result = results[position] if position < len(results) else None
                if isinstance(result, Value):
                    result = _settled(result, node.name or name, done)
                self.known[name] = result or f"{label}: its output {name!r} is not supported"

    def _results(self, node: onnx.NodeProto, inputs: list[Tensor | None]) -> Sequence[Any]:
        if self.functions.is_local(node) or full_name(node) not in CONVERTERS:
            return self._call(node, inputs)
        attributes = {a.name: self._attribute(a) for a in node.attribute}
        opset = self.opsets[""]
        site = Site(node.op_type, opset, inputs, attributes, len(node.output), self._inline)
        made = CONVERTERS[full_name(node)](site)
        return [made] if isinstance(made, Value | Symbolic) else made

    def _call(self, node: onnx.NodeProto, inputs: list[Tensor | None]) -> list[Any]:
        require(self.depth < DEEPEST_CALL, "functions call each other without end")
        types = [None if tensor is None else tensor.type for tensor in inputs]
        body, defaults = self.functions.body(node, self.opsets, types)
        known: dict[str, Any] = dict.fromkeys(body.input) | dict(
            zip(body.input, inputs, strict=False)
        )
        arguments = defaults | {attribute.name: attribute for attribute in node.attribute}
        opsets = self.opsets | opsets_of(body)
        inner = replace(self, opsets=opsets, known=known, arguments=arguments, depth=self.depth + 1)
        inner.run(body.node)
        return [inner.find(name) if name in known else None for name in body.output]

    def _inline(self, graph: onnx.GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]:
        own: dict[str, Any] = {t.name: Value.of(self.tensors.array(t)) for t in graph.initializer}
        own.update(zip((info.name for info in graph.input), inputs, strict=True))
        inner = replace(self, known=ChainMap(own, self.known))
        inner.run(graph.node)
        return [inner.find(output.name) for output in graph.output]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.tensors.array(value)
        if attribute.type == attribute.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if isinstance(value, bytes) else value


def _settled(value: Value, name: str, done: dict[Value, Value]) -> Value:
    """Name the nodes that a converter made, and fold those that read only constants."""
    if (node := value.producer) and not node.name:
        node.name = name or node.op.kind
        node.inputs = tuple(_settled(operand, name, done) for operand in node.inputs)
        done.update(zip(node.outputs, folded(node, list(node.inputs)) or (), strict=False))
    return done.get(value, value)

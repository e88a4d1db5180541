"""Walk an ONNX graph and convert its nodes, folding constants and shapes on the way.

Functions are inlined. Control flow and computed sizes become statements of a block.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import onnx

from opweld.control.builder import BlockBuilder
from opweld.errors import (
    InternalError,
    InvalidError,
    OpweldError,
    UnsupportedError,
    blaming,
    require,
)
from opweld.frontends.bounds import check_bounds, check_growth
from opweld.frontends.onnx.context import CONVERTERS, NodeContext
from opweld.frontends.onnx.files import Tensors, check_text
from opweld.frontends.onnx.functions import (
    Functions,
    check_count,
    check_depth,
    full_name,
    opsets_of,
)
from opweld.frontends.onnx.ordering import needed
from opweld.frontends.onnx.schemas import Opsets, check_node
from opweld.frontends.onnx.symbolic import Symbolic, Tensor, Undecided, check_simple
from opweld.frontends.onnx.text import convert_any
from opweld.ir.graph import Node, TensorType, Value
from opweld.ir.text import constant_of
from opweld.passes.widen_intermediates import folded_in_f32

_REPEATING = ("Expand", "Tile")


@dataclass(frozen=True)
class Importer:
    """Converts the nodes of one scope: the model's graph, a subgraph or a function's body.

    `known` maps a name to its tensor, to None for an omitted input, or to why it is unsupported.
    """

    tensors: Tensors
    functions: Functions
    opsets: Opsets
    known: ChainMap[str, Tensor | str | None]
    builder: BlockBuilder
    lacking: Callable[[Undecided], UnsupportedError]  # the error that asks for what would decide it
    arguments: Mapping[str, onnx.AttributeProto] | None = None  # of the function, inside one
    depth: int = 0
    repeats: int = 1  # how often the unrolled scans around it convert this scope

    def run(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            check_text(node.name, *node.output, *(attribute.name for attribute in node.attribute))
            self._convert_node(self._bound(node))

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
        if self.arguments is None:
            rule = "only in a function can an attribute be a reference"
            raise InvalidError(f"{_label(node)}: {rule}")
        bound = onnx.NodeProto()
        bound.CopyFrom(node)
        del bound.attribute[:]
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            if given := self.arguments.get(reference) if reference else attribute:
                bound.attribute.append(given)
                bound.attribute[-1].name = attribute.name
        return bound

    def _convert_node(self, node: onnx.NodeProto) -> None:
        label = _label(node)
        with blaming(label), self.builder.converting(label):
            check_count(self.builder.state.node_count)
            inputs = [None if self._is_omitted(name) else self.find(name) for name in node.input]
            try:
                results = self._results(node, inputs)[: len(node.output)]
                for value in (result for result in results if isinstance(result, Value)):
                    check_growth(value, filter(None, _types(inputs)), node.op_type in _REPEATING)
                results = _finish_nodes(results, node.name, node.output)
            except Undecided as error:
                raise self.lacking(error) from None
            except (OpweldError, MemoryError):
                raise
            except Exception as error:
                failure = f"converting it for inputs {_types(inputs)} raised {error!r}"
                raise InternalError(f"{failure}; this is a bug in opweld") from error
            for name, result in zip_longest(node.output, results):
                self._define(name, result or f"{label}: its output {name!r} is not supported")

    def _define(self, name: str, meaning: Tensor | str) -> None:
        if name and name in self.known.maps[0]:
            raise InvalidError(f"tensor {name!r} already exists; each needs a name of its own")
        self.known[name] = meaning

    def _results(self, node: onnx.NodeProto, inputs: list[Tensor | None]) -> Sequence[Any]:
        if self.functions.is_local(node):
            return self._call(node, inputs)
        check_node(node, self.opsets, _types(inputs))
        if full_name(node) not in CONVERTERS:
            return self._call(node, inputs)
        attributes = {a.name: self._attribute(a) for a in node.attribute}
        context = NodeContext(
            op_type=node.op_type,
            opset=self.opsets[""],
            opsets=self.opsets,
            inputs=inputs,
            attributes=attributes,
            output_count=len(node.output),
            builder=self.builder,
            subgraphs=self,
        )
        made = convert_any(CONVERTERS[full_name(node)], context)
        return [made] if isinstance(made, Value | Symbolic) else made

    def _call(self, node: onnx.NodeProto, inputs: list[Tensor | None]) -> list[Any]:
        body, defaults = self.functions.body(node, self.opsets, _types(inputs))
        if self.functions.is_local(node) and len(inputs) > len(body.input):
            raise InvalidError(f"it has {len(inputs)} inputs; the function takes {len(body.input)}")
        inner = self._nested(
            known=ChainMap(dict(zip_longest(body.input, inputs))),
            opsets=self.opsets | opsets_of(body),
            arguments=defaults | {attribute.name: attribute for attribute in node.attribute},
        )
        inner.run(body.node)
        return [inner.find(name) if name in inner.known else None for name in body.output]

    def convert(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[Tensor],
        builder: BlockBuilder,
        times: int = 1,
    ) -> list[Tensor]:
        names = [info.name for info in graph.input]
        require(len(names) == len(inputs), f"its subgraph takes {names}, not {len(inputs)} inputs")
        own: dict[str, Any] = {
            t.name: constant_of(self.tensors.array(t)) for t in graph.initializer
        }
        own |= {t.values.name: Value.of(self.tensors.dense(t)) for t in graph.sparse_initializer}
        own.update(zip(names, inputs, strict=True))
        known = self.known.new_child(own)
        inner = self._nested(known=known, builder=builder, repeats=self.repeats * times)
        inner.run(needed(graph.node, [output.name for output in graph.output]))
        return [inner.find(output.name) for output in graph.output]

    def _nested(self, **changes: Any) -> "Importer":
        check_depth(self.depth + 1)
        return replace(self, depth=self.depth + 1, **changes)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.tensors.array(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self.tensors.dense(value)
        if attribute.type == attribute.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or ', '.join(node.output)!r}"


def _types(inputs: Sequence[Tensor | None]) -> list[TensorType | None]:
    return [tensor.type if tensor else None for tensor in inputs]


def _finish_nodes(results: Sequence[Any], node_name: str, names: Sequence[str]) -> list[Any]:
    """Name and check the nodes that a converter made, and fold those that read only constants.

    This completes their construction, before any graph holds them. It is done in place because
    copying each node makes importing 5 to 10% slower.
    """
    done: dict[Value, Value] = {}
    for result, name in zip(results, names, strict=False):
        if not isinstance(result, Value):
            continue
        for node in _name_new_nodes(result, node_name or name):
            check_simple(size for value in node.outputs for size in value.shape)
            check_bounds(node)
            node.inputs = tuple(done.get(operand, operand) for operand in node.inputs)
            done.update(zip(node.outputs, folded_in_f32(node) or (), strict=False))
    return [done.get(result, result) if isinstance(result, Value) else result for result in results]


def _name_new_nodes(value: Value, name: str) -> list[Node]:
    """Give this name to the nameless nodes behind a value, and list them, producers first."""
    nodes, pending = [], [value]
    while pending:
        if (node := pending.pop().producer) and not node.name:
            node.name = name or node.op.kind
            nodes.append(node)
            pending += node.inputs
    return sorted(nodes, key=lambda node: node.serial)

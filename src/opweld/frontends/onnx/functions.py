"""Ops that are defined by other ops: a model's own functions, and those of the standard."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import onnx

from opweld.errors import InvalidError, UnsupportedError, require
from opweld.frontends.onnx.context import CONVERTERS
from opweld.frontends.onnx.files import check_text
from opweld.frontends.onnx.ordering import needed
from opweld.frontends.onnx.schemas import Opsets, domain_of, schema_for
from opweld.ir.containers import is_sequence
from opweld.ir.graph import TensorType

_Key: TypeAlias = tuple[str, str, str]  # a function's domain, name and overload

DEEPEST_NESTING = 32  # of functions and subgraphs; real models nest a few levels
MOST_NODES = 250_000  # once functions are inlined; the largest real models have a tenth as many


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> Opsets:
    return {domain_of(entry): entry.version for entry in proto.opset_import}


def full_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type


class Functions:
    def __init__(self, local: Iterable[onnx.FunctionProto]) -> None:
        self._local = {(f.domain, f.name, f.overload): f for f in local}

    def is_local(self, node: onnx.NodeProto) -> bool:
        return _key(node) in self._local

    def body(
        self, node: onnx.NodeProto, opsets: Opsets, types: Sequence[TensorType | None]
    ) -> tuple[onnx.FunctionProto, dict[str, onnx.AttributeProto]]:
        """The nodes that this one stands for, and the defaults of its attributes."""
        if function := self._local.get(_key(node)):
            return function, {attribute.name: attribute for attribute in function.attribute_proto}
        if (schema := _standard(node, opsets)) is None:
            raise UnsupportedError(f"opweld does not support {full_name(node)}")
        opset = opsets[domain_of(node)]
        if schema.has_context_dependent_function:
            version = _nearest(schema.context_dependent_function_opset_versions, opset)
            try:
                text = schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), list(map(_type_proto, types))
                )
            except (RuntimeError, onnx.shape_inference.InferenceError) as error:
                raise InvalidError(str(error)) from None
        else:
            version = _nearest(schema.function_opset_versions, opset)
            text = schema.get_function_with_opset_version(version)
        require(text, "ONNX does not define it for these inputs and attributes")
        defaults = {name: a.default_value for name, a in schema.attributes.items()}
        return onnx.FunctionProto.FromString(text), {k: v for k, v in defaults.items() if v.type}

    def missing(self, nodes: Iterable[onnx.NodeProto], opsets: Opsets) -> Counter[str]:
        """The ops that nothing can convert. Those in branches matter only if a run takes them."""
        found, seen, pending = Counter[str](), set(), [(node, opsets) for node in nodes]
        while pending:
            node, versions = pending.pop()
            check_text(node.domain, node.op_type)
            for body in (a.g for a in node.attribute if node.op_type != "If" and a.HasField("g")):
                pending += [(n, versions) for n in needed(body.node, [x.name for x in body.output])]
            if function := self._local.get(_key(node)):
                if _key(node) not in seen:
                    seen.add(_key(node))
                    pending += [(inner, versions | opsets_of(function)) for inner in function.node]
            elif full_name(node) not in CONVERTERS and _standard(node, versions) is None:
                found[full_name(node)] += 1
        return found

    def check_inlining(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Refuse recursion, and functions that multiply into more nodes than can be compiled."""
        sizes: dict[_Key, int] = {}

        def size(node: onnx.NodeProto, callers: tuple[_Key, ...], depth: int) -> int:
            check_depth(depth)
            inner = sum(size(n, callers, depth + 1) for a in node.attribute for n in a.g.node)
            if (key := _key(node)) not in self._local:
                return 1 + inner
            if key in callers:
                cycle = " calls ".join(name for _, name, _ in (*callers[callers.index(key) :], key))
                raise InvalidError(f"functions call each other without end: {cycle}")
            if key not in sizes:
                body = self._local[key].node
                sizes[key] = 1 + sum(size(n, (*callers, key), depth + 1) for n in body)
            return sizes[key] * (1 + inner)  # any of its nodes may run a graph that it is given

        if self._local and (total := sum(size(node, (), 0) for node in nodes)) > MOST_NODES:
            most = f"the most is {MOST_NODES:,}"
            raise UnsupportedError(f"its functions come to {total:,} nodes; {most}")


def check_count(converted: int) -> None:
    """A loop's body is imported several times, so nested loops multiply."""
    if converted > 4 * MOST_NODES:
        raise UnsupportedError(f"its nested subgraphs come to over {4 * MOST_NODES:,} nodes")


def check_depth(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise UnsupportedError(f"functions and subgraphs nest more than {DEEPEST_NESTING} deep")


def _key(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _standard(node: onnx.NodeProto, opsets: Opsets) -> Any:
    """The op's schema, if that defines it by a function."""
    schema = schema_for(node, opsets)
    defined = schema and (schema.has_function or schema.has_context_dependent_function)
    return schema if defined else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    """Every body of one schema means the same, and each states the opset it is written in."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(tensor: TensorType | None) -> bytes:
    if tensor is None:
        return b""
    code = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy)
    shape = [size if isinstance(size, int) else None for size in tensor.shape]
    proto = onnx.helper.make_tensor_type_proto(code, shape)
    if is_sequence(tensor):
        proto = onnx.helper.make_sequence_type_proto(proto)
    return bytes(proto.SerializeToString())

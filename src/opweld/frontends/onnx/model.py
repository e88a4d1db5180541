"""An ONNX model, which can be imported for any shapes or for particular ones."""

import os
from collections import ChainMap
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from opweld.compiler.specialization import MOST_DECIDING_ELEMENTS, Underspecified
from opweld.control.blocks import Block, HostOp
from opweld.control.builder import BlockBuilder, ImportState
from opweld.control.flow import fail
from opweld.control.segments import Compute, cut
from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.bounds import check_size
from opweld.frontends.declaration import Bundle, Declaration
from opweld.frontends.onnx.files import (
    Tensors,
    check_text,
    declared_type,
    external_tensors,
    read_model,
)
from opweld.frontends.onnx.functions import Functions, opsets_of
from opweld.frontends.onnx.importer import Importer
from opweld.frontends.onnx.symbolic import Undecided, as_value
from opweld.ir.containers import ANY_RANK, Container
from opweld.ir.graph import IRGraph, Key, TensorType, Value
from opweld.ir.text import constant_of, string
from opweld.passes.widen_intermediates import widen_intermediates
from opweld.tensor.dims import Shape, substitute
from opweld.tensor.dtypes import Array, f32
from opweld.tensor.shapes import Assumption, solved

OLDEST_OPSET = 7
_AGELESS = ("Cast", "Identity")  # exporters of `ai.onnx.ml` write these in any older opset


class Model:
    """A parsed model. If `source` is a path, `path` is where that is, whatever the folder now."""

    def __init__(self, source: object, path: Path | None = None) -> None:
        source = Path(source) if isinstance(source, str | os.PathLike) else source
        source = Bundle(source, {}) if isinstance(source, bytes) else source
        if not isinstance(source, Path | onnx.ModelProto | Bundle):
            wanted = "give a path, an onnx.ModelProto or an opweld.Graph"
            raise InvalidError(f"cannot compile a {type(source).__name__}; {wanted}")
        self._label = source if isinstance(source, Path) else None
        path = path or (self._label and self._label.absolute())
        self._tensors = Tensors(path, source.data if isinstance(source, Bundle) else {})
        with self._blaming():
            whole = source.model if isinstance(source, Bundle) else path or source
            proto = whole if isinstance(whole, onnx.ModelProto) else read_model(whole)
            self._check(proto)
            self._load(proto)
            given = (info for info in proto.graph.input if info.name not in self._weights)
            self.inputs: dict[Key, TensorType] = {i.name: _declared(i, "input") for i in given}
            self.output_names = [info.name for info in proto.graph.output]
            self.declaration = Declaration(
                inputs=self.inputs,
                outputs={info.name: _declared_output(info) for info in proto.graph.output},
                output_names=self.output_names,
                data_files=tuple(self._tensors.files),
            )

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int] = {}
    ) -> IRGraph | Block:
        """The model with these shapes and contents for some inputs, and these computed sizes.

        Symbols that the ops need to be equal become one, so that layers share their kernels.
        """
        types = {k: replace(t, shape=shapes.get(k, t.shape)) for k, t in self.inputs.items()}
        with self._blaming():
            block, assumptions = self._imported(types, values, pins)
            while equal := solved(assumptions):
                types = {
                    key: replace(t, shape=tuple(substitute(size, equal) for size in t.shape))
                    for key, t in types.items()
                }
                try:
                    block, assumptions = self._imported(types, values, pins)
                except InvalidError as error:  # so some of those sizes are 1, and broadcast
                    raise Underspecified(str(error)) from None
            ports = (*block.inputs.values(), *block.outputs.values())
            is_hosted = any(isinstance(v.type, Container) or v.dtype is string for v in ports)
            if block.statements or is_hosted:
                return cut(block).mapped(_widened)
            return widen_intermediates(IRGraph(block.inputs, block.outputs, None, assumptions))

    def release(self) -> None:
        """Give back the pages of its data files."""
        self._tensors.release()

    def serialized(self) -> bytes:
        """The model as it was given, less what opweld does not read."""
        proto = _copy(self._frame)
        proto.graph.node.extend(self._nodes)
        for name, value in self._weights.items():
            assert value.constant is not None
            proto.graph.initializer.append(onnx.numpy_helper.from_array(value.constant, name))
        return bytes(proto.SerializeToString())

    def _blaming(self) -> AbstractContextManager[None]:
        return blaming(self._label) if self._label else nullcontext()

    def _load(self, proto: onnx.ModelProto) -> None:
        """Copy what is needed, since any part of `proto` would keep all its weights in memory."""
        given = proto.graph.initializer
        self._weights = {t.name: constant_of(self._tensors.array(t), t.name) for t in given}
        for owner in (proto.graph, *proto.functions):
            for tensor in external_tensors(owner.node):
                self._tensors.array(tensor)  # so that every file is known
        self._nodes = [_copy(node) for node in proto.graph.node]
        self._frame = onnx.ModelProto(
            ir_version=proto.ir_version,
            opset_import=proto.opset_import,
            functions=proto.functions,
            graph=onnx.GraphProto(input=proto.graph.input, output=proto.graph.output),
        )
        self._functions = Functions(self._frame.functions)

    def _check(self, proto: onnx.ModelProto) -> None:
        whole = proto.graph.output and proto.opset_import
        require(whole, "it is truncated or not an ONNX model: it lacks outputs or an opset")
        newest = onnx.defs.onnx_opset_version()
        self._opsets = {"": newest} | opsets_of(proto)
        if all(n.domain == "ai.onnx.ml" or n.op_type in _AGELESS for n in proto.graph.node):
            self._opsets[""] = max(self._opsets[""], OLDEST_OPSET)
        functions = Functions(proto.functions)
        if missing := functions.missing(proto.graph.node, self._opsets):
            listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
            raise UnsupportedError(f"it uses ops that opweld does not support: {listed}")
        if not OLDEST_OPSET <= self._opsets[""] <= newest:
            wanted = f"convert it to one from {OLDEST_OPSET} to {newest}"
            raise UnsupportedError(f"its opset is {self._opsets['']}; {wanted}")
        if proto.graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        functions.check_inlining(proto.graph.node)
        names = [info.name for info in proto.graph.input]
        check_text(*names, *(info.name for info in proto.graph.output))
        if len(set(names)) < len(names):
            raise InvalidError(f"it has two inputs named {max(names, key=names.count)!r}")

    def _imported(
        self, types: Mapping[Key, TensorType], values: Mapping[Key, Array], pins: Mapping[str, int]
    ) -> tuple[Block, list[Assumption]]:
        """The model's block, and what it assumes outside any branch or loop."""
        builder = BlockBuilder(state := ImportState(pins))
        inputs = {key: Value(t, str(key)) for key, t in types.items() if key not in values}
        known: dict[Any, Any] = {key: Value.of(array, str(key)) for key, array in values.items()}
        known.update(inputs | self._weights)
        lacking = partial(_lacking, inputs, state)
        importer = Importer(
            self._tensors, self._functions, self._opsets, ChainMap(known), builder, lacking
        )
        try:
            importer.run(self._nodes)
            outputs = [as_value(importer.find(name)) for name in self.output_names]
        except InvalidError as error:
            if not any(a.exact and a.pin and a.pin not in pins for a in builder.assumptions):
                raise
            outputs = fail(
                builder, error, [*self.declaration.outputs.values()]
            )  # the guess may be at fault
        block = builder.finish(inputs, dict(zip(self.output_names, outputs, strict=False)))
        return replace(block, deciding=_deciding(inputs, state)), builder.assumptions


def _widened(op: HostOp) -> HostOp:
    return Compute(graph=widen_intermediates(op.graph)) if isinstance(op, Compute) else op


def _lacking(inputs: Mapping[Key, Value], state: ImportState, error: Undecided) -> UnsupportedError:
    """The error that asks for the inputs whose contents are needed or, if none are, for shapes."""
    if error.value is None:
        return Underspecified(str(error), _deciding(inputs, state))
    sources = _sources(error.value, inputs)
    if large := [key for key in sources if not _is_small(inputs[key].type)]:
        return UnsupportedError(f"{error}, but it depends on the data in {large[0]!r}")
    return Underspecified(str(error), (*sources, *_deciding(inputs, state)))


def _deciding(inputs: Mapping[Key, Value], state: ImportState) -> tuple[Key, ...]:
    """The inputs behind those sizes and conditions that come from small inputs alone."""
    each = (_sources(value, inputs) for value in dict.fromkeys(state.deciding))
    small = (keys for keys in each if all(_is_small(inputs[key].type) for key in keys))
    return tuple(dict.fromkeys(key for keys in small for key in keys))


def _sources(value: Value, inputs: Mapping[Key, Value]) -> list[Key]:
    pending, seen = [value], {value}
    while pending:
        if node := pending.pop().producer:
            pending += set(node.inputs) - seen
            seen.update(node.inputs)
    return [key for key, source in inputs.items() if source in seen]


def _is_small(kind: TensorType) -> bool:
    size = kind.size
    is_short = size <= MOST_DECIDING_ELEMENTS if isinstance(size, int) else kind.rank == 1
    return is_short and not isinstance(kind, Container)


def _declared(info: onnx.ValueInfoProto, role: str) -> TensorType:
    """A file need not state the rank of an output, or of a container's elements."""
    with blaming(f"{role} {info.name!r}"):
        declared = declared_type(info.type, info.name)
        if declared.shape == ANY_RANK and role == "input" and not isinstance(declared, Container):
            raise UnsupportedError("only tensors of a stated rank are supported")
        check_size(declared)
        return declared


def _declared_output(info: onnx.ValueInfoProto) -> TensorType:
    """The nodes decide what an output is, so whatever the file says is no reason to refuse it."""
    with suppress(InvalidError, UnsupportedError):
        return _declared(info, "output")
    return TensorType(f32, ANY_RANK)


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy

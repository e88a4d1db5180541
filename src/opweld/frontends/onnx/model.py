"""An ONNX model, which can be imported for any shapes or for particular ones."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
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
from opweld.control.statements import Raise
from opweld.errors import InvalidError, NumberTypeError, UnreadableError, UnsupportedError, blaming
from opweld.frontends.bounds import check_size
from opweld.frontends.declaration import Bundle, Declaration, Metadata
from opweld.frontends.onnx.files import (
    Tensors,
    check_text,
    declared_type,
    external_tensors,
    read_model,
    stated_shape,
)
from opweld.frontends.onnx.functions import Functions, opsets_of
from opweld.frontends.onnx.importer import Importer
from opweld.frontends.onnx.opsets import OLDEST_OPSET, upgraded
from opweld.frontends.onnx.ordering import names_read, needed
from opweld.frontends.onnx.symbolic import Undecided, as_value
from opweld.ir.containers import ANY_RANK, Container
from opweld.ir.graph import IRGraph, Key, TensorType, Value
from opweld.ir.signature import check_names
from opweld.ir.text import constant_of, string
from opweld.passes.widen_intermediates import widen_intermediates
from opweld.support.log import log
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array, f32
from opweld.tensor.evaluation import substitute
from opweld.tensor.shapes import Assumption, solved

NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model that states none


class Model:
    """A parsed model. If `source` is a path, `path` is where that is, whatever the folder now.

    `outputs` are any of its tensors, in place of the file's own.
    """

    def __init__(
        self, source: object, path: Path | None = None, outputs: Sequence[str] | None = None
    ) -> None:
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
            if not (proto.graph.output and proto.opset_import):
                lack = "it lacks outputs or an opset"
                raise UnreadableError(f"it is truncated or not an ONNX model: {lack}")
            self._load(proto := upgraded(proto), outputs)
            self.declaration = self._declaration(proto, is_cut=outputs is not None)
        self.inputs = self.declaration.inputs

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int] = {}
    ) -> IRGraph | Block:
        """The model with these shapes and contents for some inputs, and these computed sizes.

        Symbols that the ops need to be equal become one, so that layers share their kernels.
        """
        given = self.inputs | {k: t for k, t in self.declaration.defaults.items() if k in shapes}
        types = {key: replace(t, shape=shapes.get(key, t.shape)) for key, t in given.items()}
        with self._blaming():
            for key, kind in types.items():
                if kind.shape == ANY_RANK and not isinstance(kind, Container) and key not in values:
                    raise Underspecified(f"the file does not state the rank of input {key!r}")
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
                _warn_of_refusals(block)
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

    def _load(self, proto: onnx.ModelProto, outputs: Sequence[str] | None) -> None:
        """Copy what is needed, since any part of `proto` would keep all its weights in memory."""
        graph = proto.graph
        self._outputs = _chosen_outputs(graph, outputs)
        self.output_names = [info.name for info in self._outputs]
        names = [info.name for info in graph.input]
        check_text(*names, *self.output_names)
        if len(set(names)) < len(names):
            raise InvalidError(f"it has two inputs named {max(names, key=names.count)!r}")
        self._frame = onnx.ModelProto(
            ir_version=proto.ir_version,
            opset_import=proto.opset_import,
            functions=proto.functions,
            metadata_props=proto.metadata_props,
            graph=onnx.GraphProto(input=graph.input, output=self._outputs),
        )
        self._opsets = {"": onnx.defs.onnx_opset_version()} | opsets_of(proto)
        self._opsets[""] = max(self._opsets[""], OLDEST_OPSET)
        self._functions = Functions(self._frame.functions)
        self._nodes = [_copy(node) for node in needed(graph.node, self.output_names)]
        if missing := self._functions.missing(self._nodes, self._opsets):
            listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
            raise UnsupportedError(f"it uses ops that opweld does not support: {listed}")
        self._functions.check_inlining(self._nodes)

        self._weights = {
            t.name: constant_of(self._tensors.array(t), t.name) for t in graph.initializer
        }
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            self._weights[name] = Value.of(self._tensors.dense(sparse), name)
        for nodes in (self._nodes, *(function.node for function in proto.functions)):
            for tensor in external_tensors(nodes):
                self._tensors.array(tensor)  # so that every file is known

    def _declaration(self, proto: onnx.ModelProto, is_cut: bool) -> Declaration:
        graph, weights = proto.graph, self._weights
        read = {name for node in self._nodes for name in names_read(node)} | set(self.output_names)
        given = [info for info in graph.input if info.name not in weights]
        unused = tuple(info.name for info in given if is_cut and info.name not in read)
        # Before IR version 4 every initializer had to be listed as an input, and was a constant.
        defaults = [info for info in graph.input if info.name in weights and proto.ir_version >= 4]
        shapes = ((info.name, stated_shape(info)) for info in (*self._outputs, *graph.input))
        return Declaration(
            inputs={
                info.name: _declared(info, "input") for info in given if info.name not in unused
            },
            outputs={info.name: _declared_loosely(info) for info in self._outputs},
            output_names=self.output_names,
            data_files=tuple(self._tensors.files),
            defaults={info.name: _declared_loosely(info) for info in defaults},
            unused=unused,
            stated_shapes={name: shape for name, shape in shapes if shape is not None},
            metadata=Metadata(
                producer_name=proto.producer_name,
                graph_name=graph.name,
                domain=proto.domain,
                description=proto.doc_string,
                graph_description=graph.doc_string,
                version=proto.model_version if proto.HasField("model_version") else NO_VERSION,
                custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
            ),
        )

    def _imported(
        self, types: Mapping[Key, TensorType], values: Mapping[Key, Array], pins: Mapping[str, int]
    ) -> tuple[Block, list[Assumption]]:
        """The model's block, and what it assumes outside any branch or loop."""
        builder = BlockBuilder(state := ImportState(pins))
        inputs = {key: Value(t, str(key)) for key, t in types.items() if key not in values}
        known: dict[Any, Any] = {**self._weights, **inputs}
        known |= {key: Value.of(array, str(key)) for key, array in values.items()}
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
            # The guess may be at fault.
            outputs = fail(builder, error, [self.declaration.outputs[n] for n in self.output_names])
        block = builder.finish(inputs, dict(zip(self.output_names, outputs, strict=False)))
        return replace(block, deciding=_deciding(inputs, state)), builder.assumptions


def _warn_of_refusals(block: Block) -> None:
    errors = (s.op.error for s in block.walk() if isinstance(s.op, Raise))
    refusals = (error for error in errors if type(error) in (UnsupportedError, NumberTypeError))
    for text in dict.fromkeys(map(str, refusals)):
        log.warning("a run that takes one branch of the model will fail: %s", text)


def _widened(op: HostOp) -> HostOp:
    return Compute(graph=widen_intermediates(op.graph)) if isinstance(op, Compute) else op


def _lacking(inputs: Mapping[Key, Value], state: ImportState, error: Undecided) -> UnsupportedError:
    """The error that asks for the inputs whose contents are needed or, if none are, for shapes."""
    if error.value is None:
        return Underspecified(str(error), _deciding(inputs, state))
    sources = _sources(error.value, inputs)
    if large := [key for key in sources if not _is_small(inputs[key].type)]:
        return UnsupportedError(f"{error}, but it depends on the data in {large[0]!r}")
    return Underspecified(str(error), (*sources,) or _deciding(inputs, state))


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


def _chosen_outputs(graph: onnx.GraphProto, names: Sequence[str] | None) -> list[Any]:
    if names is None:
        return list(map(_copy, graph.output))
    tensors: dict[Key, Any] = {name: None for node in graph.node for name in node.output if name}
    tensors |= dict.fromkeys(tensor.name for tensor in graph.initializer)
    stated = [info for info in graph.value_info if info.name in tensors]
    tensors |= {info.name: info for info in (*stated, *graph.input, *graph.output)}
    check_names(names, tensors, "tensor")
    return [_copy(tensors[name] or onnx.ValueInfoProto(name=name)) for name in names]


def _declared(info: onnx.ValueInfoProto, role: str) -> TensorType:
    with blaming(f"{role} {info.name!r}"):
        check_size(declared := declared_type(info.type, info.name))
        return declared


def _declared_loosely(info: onnx.ValueInfoProto) -> TensorType:
    """For a port that a run does not depend on, whatever the file says is no reason to refuse."""
    with suppress(InvalidError, UnsupportedError):
        return _declared(info, "port")
    return TensorType(f32, ANY_RANK)


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy

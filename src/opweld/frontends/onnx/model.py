"""An ONNX model, which can be imported for any shapes or for particular ones."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

import onnx

from opweld.compiler.specialize import MOST_DECIDING_ELEMENTS, Underspecified
from opweld.control.blocks import Block, HostOp
from opweld.control.builder import BlockBuilder, ImportState
from opweld.control.flow import fail
from opweld.control.segments import Compute, cut
from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.bounds import check_size
from opweld.frontends.onnx.files import (
    Bundle,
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
from opweld.passes.widen_intermediates import widen_intermediates
from opweld.tensor.dims import Shape, substitute
from opweld.tensor.dtypes import Array
from opweld.tensor.shapes import Assumption, solved

OLDEST_OPSET = 7


class Model:
    """`inputs` and `outputs` are as the file declares them."""

    _weights: dict[str, Value]
    _nodes: list[onnx.NodeProto]

    def __init__(self, source: object) -> None:
        source = Path(source) if isinstance(source, str | os.PathLike) else source
        if not isinstance(source, Path | bytes | onnx.ModelProto | Bundle):
            wanted = "give a path, an onnx.ModelProto or an opweld.Graph"
            raise InvalidError(f"cannot compile a {type(source).__name__}; {wanted}")
        self._path = source.absolute() if isinstance(source, Path) else None
        self._label = source if isinstance(source, Path) else None
        self._bundle = source if isinstance(source, Bundle) else None
        self._stamps = {self._path.name: _stamp(self._path)} if self._path else {}  # by location
        with self._blaming():
            whole = source.model if isinstance(source, Bundle) else source
            proto = whole if isinstance(whole, onnx.ModelProto) else read_model(whole)
            self._check(proto)
            self._load(proto)
            given = (info for info in proto.graph.input if info.name not in self._weights)
            self.inputs: dict[Key, TensorType] = {i.name: _declared(i, "input") for i in given}
            self.output_names = [info.name for info in proto.graph.output]
            self._output_infos = [_copy(info) for info in proto.graph.output]

    @property
    def outputs(self) -> dict[Key, TensorType]:
        return {info.name: _declared(info, "output") for info in self._output_infos}

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int] = {}
    ) -> IRGraph | Block:
        """The model with these shapes and contents for some inputs, and these computed sizes.

        Symbols that the ops need to be equal become one, so that layers share their kernels.
        """
        types = {k: replace(t, shape=shapes.get(k, t.shape)) for k, t in self.inputs.items()}
        with self._blaming():
            if not self._loaded:
                self._reload()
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
            if block.statements or any(isinstance(value.type, Container) for value in ports):
                return cut(block).mapped(_widened)
            return widen_intermediates(IRGraph(block.inputs, block.outputs, None, assumptions))

    def listed(self, results: Mapping[Key, Array], names: Sequence[str] | None) -> list[Array]:
        """An array of its own for each name, repeated or not. The default is the file's list."""
        unused = dict(results)
        return [
            unused.pop(n) if n in unused else deepcopy(results[n])
            for n in names or self.output_names
        ]

    def release(self) -> None:
        """Let go of whatever can be read again, once a program has packed its weights."""
        self._tensors.release()
        if self._path:
            for name in self._tensors.files:
                self._stamps.setdefault(name, _stamp(self._path.parent / name))
            self._weights, self._nodes, self._loaded = {}, [], False

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle holds the files themselves, which another machine may not have."""
        if not self._path:
            return (Model, (self._bundle,)) if self._bundle else super().__reduce_ex__(protocol)
        with self._blaming():
            self._check_unchanged("a pickle holds the model")
            data = {name: (self._path.parent / name).read_bytes() for name in self._stamps}
        return Model, (Bundle(data.pop(self._path.name), data),)

    def _blaming(self) -> AbstractContextManager[None]:
        return blaming(self._label) if self._label else nullcontext()

    def _check_unchanged(self, need: str) -> None:
        assert self._path
        for name, stamp in self._stamps.items():
            changed = f"{need}, but the file {name!r} has changed or gone; compile it again"
            require(_stamp(self._path.parent / name) == stamp, changed)

    def _reload(self) -> None:
        assert self._path
        self._check_unchanged("these inputs need a program of their own")
        self._load(read_model(self._path))

    def _load(self, proto: onnx.ModelProto) -> None:
        """Copy what is needed, since any part of `proto` would keep all its weights in memory."""
        self._tensors = Tensors(self._path, self._bundle.data if self._bundle else {})
        given = proto.graph.initializer
        self._weights = {t.name: Value.of(self._tensors.array(t), t.name) for t in given}
        for owner in (proto.graph, *proto.functions):
            for tensor in external_tensors(owner.node):
                self._tensors.array(tensor)  # so that a pickle knows every file
        self._nodes = [_copy(node) for node in proto.graph.node]
        self._functions = Functions(map(_copy, proto.functions))
        self._loaded = True

    def _check(self, proto: onnx.ModelProto) -> None:
        whole = proto.graph.output and proto.opset_import
        require(whole, "it is truncated or not an ONNX model: it lacks outputs or an opset")
        newest = onnx.defs.onnx_opset_version()
        self._opsets = {"": newest} | opsets_of(proto)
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
            outputs = fail(builder, error, [*self.outputs.values()])  # the guess may be at fault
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


def _stamp(path: Path) -> object:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy

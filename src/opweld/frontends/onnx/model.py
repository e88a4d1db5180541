"""An ONNX model, which can be imported for any shapes or for particular ones."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, SupportsIndex

import onnx

from opweld.compiler.specialize import MOST_DECIDING_ELEMENTS, Underspecified
from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.bounds import check_size
from opweld.frontends.onnx.files import (
    Bundle,
    Tensors,
    check_text,
    element_type,
    external_tensors,
    read_model,
)
from opweld.frontends.onnx.functions import Functions, opsets_of
from opweld.frontends.onnx.importer import Importer
from opweld.frontends.onnx.symbolic import Undecided, as_value
from opweld.ir.graph import IRGraph, Key, TensorType, Value
from opweld.passes.widen_intermediates import widen_intermediates
from opweld.tensor.dims import Dim, Shape, Symbol, substitute
from opweld.tensor.dtypes import Array
from opweld.tensor.shapes import assuming, solved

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
        return {info.name: _output_type(info) for info in self._output_infos}

    def graph(self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array]) -> IRGraph:
        """The model with these shapes and contents for some inputs.

        Symbols that the ops need to be equal become one, so that layers share their kernels.
        """
        types = {k: TensorType(t.dtype, shapes.get(k, t.shape)) for k, t in self.inputs.items()}
        with self._blaming():
            if not self._loaded:
                self._reload()
            graph = self._imported(types, values)
            while equal := solved(graph.assumptions):
                types = {
                    key: TensorType(t.dtype, tuple(substitute(size, equal) for size in t.shape))
                    for key, t in types.items()
                }
                try:
                    graph = self._imported(types, values)
                except InvalidError as error:  # so some of those sizes are 1, and broadcast
                    raise Underspecified(str(error)) from None
            return widen_intermediates(graph)

    def listed(self, results: Mapping[Key, Array], names: Sequence[str] | None) -> list[Array]:
        """An array of its own for each name, repeated or not. The default is the file's list."""
        unused = dict(results)
        return [
            unused.pop(n) if n in unused else results[n].copy() for n in names or self.output_names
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

    def _imported(self, types: Mapping[Key, TensorType], values: Mapping[Key, Array]) -> IRGraph:
        inputs = {key: Value(t, str(key)) for key, t in types.items() if key not in values}
        known: dict[Any, Any] = {key: Value.of(array, str(key)) for key, array in values.items()}
        known.update(inputs | self._weights)
        importer = Importer(self._tensors, self._functions, self._opsets, ChainMap(known))
        try:
            with assuming("the model") as assumptions:
                importer.run(self._nodes)
        except Undecided as error:
            raise _lacking(error, inputs) from None
        outputs: dict[Key, Value] = {n: as_value(importer.find(n)) for n in self.output_names}
        return IRGraph(inputs, outputs, assumptions=assumptions)


def _lacking(error: Undecided, inputs: Mapping[Key, Value]) -> UnsupportedError:
    """The error that asks for the inputs whose contents are needed or, if none are, for shapes."""
    if error.value is None:
        return Underspecified(str(error))
    read = IRGraph(inputs, {0: error.value}).readers
    sources = {key: v for key, v in inputs.items() if read[v] or v is error.value}
    for key, value in sources.items():
        size = value.type.size
        if size > MOST_DECIDING_ELEMENTS if isinstance(size, int) else value.rank > 1:
            data = f"it depends on the data in {key!r}, and shapes that do are not supported"
            return UnsupportedError(f"{error}, but {data}")
    return Underspecified(str(error), tuple(sources))


def _declared(info: onnx.ValueInfoProto, role: str) -> TensorType:
    with blaming(f"{role} {info.name!r}"):
        tensor = info.type.tensor_type
        if not tensor.HasField("shape"):
            raise UnsupportedError("only tensors of a stated rank are supported")
        shape = (_size(dim, f"{info.name}[{axis}]") for axis, dim in enumerate(tensor.shape.dim))
        declared = TensorType(element_type(tensor.elem_type), tuple(shape))
        check_size(declared)
        return declared


def _size(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> Dim:
    """A size that has neither a number nor a name is named `fallback`."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    check_text(dim.dim_param)
    return Symbol(dim.dim_param.strip("?") or fallback)


def _output_type(info: onnx.ValueInfoProto) -> TensorType:
    """A file need not state an output's rank; such a shape reads "[...]"."""
    tensor = info.type.tensor_type
    if tensor.HasField("shape"):
        return _declared(info, "output")
    return TensorType(element_type(tensor.elem_type or onnx.TensorProto.FLOAT), (Symbol("..."),))


def _stamp(path: Path) -> object:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy

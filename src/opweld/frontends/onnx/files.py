"""Read a model's file and its tensors."""

import math
import re
import stat
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opweld.compiler.archive import MAGIC
from opweld.compiler.saving import SUFFIX
from opweld.errors import (
    InvalidError,
    MissingFileError,
    UnreadableError,
    UnsupportedError,
    blaming,
    require,
)
from opweld.frontends.bounds import check_size
from opweld.frontends.declaration import TEXT_FORMS, Bundle, StatedShape
from opweld.ir.containers import ANY_RANK, VARIES, contained
from opweld.ir.graph import TensorType
from opweld.ir.text import Maps, string
from opweld.runtime.limits import memory_limit
from opweld.tensor.dims import Dim, Symbol
from opweld.tensor.dtypes import Array, DType, as_dtype
from opweld.tensor.owners import MappedFile
from opweld.tensor.shapes import HIGHEST_RANK

_GRAPHS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


def read_model(source: Path | bytes | memoryview) -> onnx.ModelProto:
    """External data stays in its files. A file's name tells whether it is one of the text forms."""
    try:
        data = source.read_bytes() if isinstance(source, Path) else bytes(source)
    except OSError as error:
        raise MissingFileError(f"cannot read it: {error.strerror}") from None
    if data.startswith(MAGIC):
        fix = f"it holds machine code, so use opweld.load, or end its name in {SUFFIX}"
        raise UnreadableError(f"it is a saved program; {fix}")
    if data[4:8] == b"ORTM":
        fix = "use the .onnx file that it was made from"
        raise UnsupportedError(f"it is in ONNX Runtime's own .ort format, not in ONNX's; {fix}")
    if isinstance(source, Path) and (form := TEXT_FORMS.get(source.suffix.lower())):
        return _parsed_text(data, form)
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        fix = "fetch or export it again"
        raise UnreadableError(f"it is truncated or not an ONNX model; {fix}") from None


def _parsed_text(data: bytes, form: str) -> onnx.ModelProto:
    try:
        with warnings.catch_warnings(action="ignore"):  # that a form is experimental
            return onnx.load_model_from_string(data.decode("utf-8-sig"), form)
    except Exception as error:  # each form's parser has errors of its own
        raise UnreadableError(f"it is not an ONNX model in {form} form: {error}") from None


def bundled(
    source: Path | bytes,
    home: Path | None,
    files: Mapping[str, bytes],
    weights: Mapping[str, Array],
) -> Bundle:
    """A model with some weights replaced, and with all its data. `home` lies beside its files."""
    proto, tensors = read_model(source), Tensors(home, files)
    given = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name, array in weights.items():
        require(name in given, f"the model has no initializer {name!r}")
        given[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
    for tensor in (*given.values(), *external_tensors(proto.graph.node)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensors.array(tensor)
    return Bundle(proto.SerializeToString(), {k: bytes(x) for k, x in tensors.files.items()})


def external_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """Those in attributes and subgraphs whose data is in a file."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        graphs = (attribute.g, *attribute.graphs) if attribute.type in _GRAPHS else ()
        tensors = (attribute.t, *attribute.tensors, *(t for g in graphs for t in g.initializer))
        yield from (t for t in tensors if t.data_location == onnx.TensorProto.EXTERNAL)
        yield from external_tensors(node for graph in graphs for node in graph.node)


def check_text(*strings: str | bytes) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for text in strings:
        if isinstance(text, bytes):
            raise InvalidError(f"it is damaged: {text!r} is not UTF-8; fetch or export it again")


def element_type(code: int) -> DType:
    try:
        return as_dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, InvalidError):
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise UnsupportedError(f"the element type {name} is not supported") from None


def _stored_type(code: int) -> DType:
    """A file's tensors may hold text, though no op can compute it."""
    return string if code == onnx.TensorProto.STRING else element_type(code)


def declared_type(proto: onnx.TypeProto, name: str, is_held: bool = False) -> TensorType:
    """The free sizes of what a container holds may differ from element to element."""
    optional = proto.HasField("optional_type")
    inner = proto.optional_type.elem_type if optional else proto
    sequence = inner.HasField("sequence_type")
    if (maps := inner.sequence_type.elem_type.map_type).key_type:
        values = element_type(maps.value_type.tensor_type.elem_type)
        return Maps(values, (), keys=_stored_type(maps.key_type))
    tensor = (inner.sequence_type.elem_type if sequence else inner).tensor_type
    if not tensor.HasField("shape"):
        unranked = TensorType(_stored_type(tensor.elem_type or onnx.TensorProto.FLOAT), ANY_RANK)
        return contained(unranked, sequence, optional)
    shape = [_size(dim, f"{name}[{axis}]") for axis, dim in enumerate(tensor.shape.dim)]
    if is_held or sequence or optional:
        shape = [size if isinstance(size, int) else VARIES for size in shape]
    return contained(TensorType(_stored_type(tensor.elem_type), tuple(shape)), sequence, optional)


def _size(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> Dim:
    """A size that has neither a number nor a name is named `fallback`."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    check_text(dim.dim_param)
    return Symbol(dim.dim_param.strip("?") or fallback)


def stated_shape(info: onnx.ValueInfoProto) -> StatedShape | None:
    if not (tensor := info.type.tensor_type).HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]


class Tensors:
    """Turns tensors into read-only arrays. External data is mapped, not read."""

    def __init__(self, model: Path | None, data: Mapping[str, bytes | memoryview]) -> None:
        self._model = model
        self.files: dict[str, MappedFile | bytes | memoryview] = dict(data)  # by location

    def release(self) -> None:
        """Give back the pages that were read. Those that a program needs return on demand."""
        for data in self.files.values():
            if isinstance(data, MappedFile):
                data.release()

    def array(self, tensor: onnx.TensorProto) -> Array:
        with blaming(f"tensor {tensor.name!r}"):
            dtype = _stored_type(tensor.data_type)
            require(min(tensor.dims, default=0) >= 0, f"its shape is {list(tensor.dims)}")
            if 0 in tensor.dims or len(tensor.dims) > HIGHEST_RANK:  # no data bounds these
                check_size(TensorType(dtype, tuple(tensor.dims)))
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                array = self._external(tensor, dtype)
            else:
                _check_stored(tensor, dtype)
                array = _decoded(tensor)
        array.flags.writeable = False
        return array

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        """The indices are flat positions, or a row of coordinates for each value."""
        values, indices, shape = (
            self.array(sparse.values),
            self.array(sparse.indices),
            (*sparse.dims,),
        )
        with blaming(f"sparse tensor {sparse.values.name!r}"):
            require(min(shape, default=0) >= 0, f"its shape is {list(shape)}")
            nbytes = math.prod(shape) * values.itemsize
            require(
                nbytes <= memory_limit(), f"it needs {nbytes:,} bytes, more than there is memory"
            )
            array = np.zeros(shape, values.dtype)
            try:
                require(indices.min(initial=0) >= 0, "an index is negative")
                flat = indices if indices.ndim == 1 else np.ravel_multi_index((*indices.T,), shape)
                array.reshape(-1)[flat] = values.reshape(len(flat))
            except (IndexError, TypeError, ValueError) as error:
                raise InvalidError(
                    f"its indices do not suit its values and shape: {error}"
                ) from None
        array.flags.writeable = False
        return array

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        require(dtype is not string, "text cannot be external data; save it in the model")
        where = {entry.key: entry.value for entry in tensor.external_data}
        check_text(location := where.get("location", ""))
        offset, length = _byte_count(where, "offset"), _byte_count(where, "length")
        if length:  # to ONNX Runtime, too, 0 means that it is not stated
            _check_length(tensor, dtype, length)
        data, count = self._file(location), math.prod(tensor.dims)
        end = offset + _needed_bytes(tensor, dtype)
        fits = end <= len(data)
        require(fits, f"it ends at byte {end} of {location!r}, which is truncated at {len(data)}")
        if dtype.bits < 8:
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
            packed.raw_data = bytes(data[offset:end])
            return _decoded(packed)
        return np.frombuffer(data, dtype.numpy, count, offset).reshape(tensor.dims)

    def _located(self, location: str) -> Path:
        """A hub's cache links the model and its data alike into one store, which also counts."""
        require(self._model, f"its data is in {location!r}; compile the model from its path")
        assert self._model
        require("\0" not in location, f"{location!r} cannot be the name of a file")
        path = self._model.parent / location
        homes = self._model.parent.resolve(), self._model.resolve().parent
        plain = not Path(location).is_absolute() and ".." not in Path(location).parts
        inside = plain and any(path.resolve().is_relative_to(home) for home in homes)
        require(inside, f"its data file {location!r} is outside the model's folder")
        return path

    def _file(self, location: str) -> MappedFile | bytes | memoryview:
        if location not in self.files:
            try:
                self.files[location] = _mapped(self._located(location))
            except (OSError, RuntimeError) as error:  # older Pythons raise the last for a link loop
                why = getattr(error, "strerror", error)
                raise InvalidError(f"cannot read its data file {location!r}: {why}") from None
        return self.files[location]


def _byte_count(entries: Mapping[str, str], key: str) -> int:
    check_text(text := entries.get(key, "0"))
    require(re.fullmatch("[0-9]{1,19}", text), f"its {key} is {text!r}, not a byte count")
    return int(text)


def _needed_bytes(tensor: onnx.TensorProto, dtype: DType) -> int:
    return -(-math.prod(tensor.dims) * dtype.bits // 8)


def _check_length(tensor: onnx.TensorProto, dtype: DType, length: int) -> None:
    if length != (needed := _needed_bytes(tensor, dtype)):
        found = f"its length is {length} bytes, but {dtype}{list(tensor.dims)} takes {needed}"
        raise InvalidError(f"its data is damaged: {found}; fetch or export it again")


def _check_stored(tensor: onnx.TensorProto, dtype: DType) -> None:
    """onnx notices a wrong length itself, except where two elements share a byte."""
    if dtype.bits < 8:
        _check_length(tensor, dtype, len(tensor.raw_data) or len(tensor.int32_data))


def _mapped(path: Path) -> MappedFile | bytes:
    status = path.stat()  # first, since opening a pipe would wait for a writer
    require(stat.S_ISREG(status.st_mode), f"its data file {path.name!r} is not a regular file")
    with path.open("rb") as file:
        return MappedFile(file) if status.st_size else b""


def _decoded(tensor: onnx.TensorProto) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, OverflowError) as error:
        raise InvalidError(f"its data is damaged ({error})") from None

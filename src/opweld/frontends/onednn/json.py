"""Read and write Graph JSON.

A file's `version`, `input_ports` and `output_ports` are not trusted: real files get them wrong,
and the ops say it all. A fault is reported by line and column, or by its path in the document.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.onednn.attributes import as_boolean, spelled
from opweld.frontends.onednn.execution.buffers import is_flat
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import Operation, make_operation
from opweld.tensor.layout import Layout
from opweld.tensor.logical import UNKNOWN, LogicalTensor, Partial

T = TypeVar("T")

VERSION = "3.13.0"  # of the format that is written
MOST_BYTES = 256 << 20  # about 250,000 ops; parsing takes several times the file's size in memory
MOST_NESTING = 32  # the format itself nests 6 deep
STRING = r'"(?:[^"\\]++|\\.)*+"?'
NOUNS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


@dataclass(frozen=True)
class Document:
    ops: list[Operation]
    fpmath_mode: str
    fpmath_on_integers: bool


class _Entry(NamedTuple):
    id: int
    name: str
    kind: str
    attrs: dict[str, object]
    inputs: list[LogicalTensor]
    outputs: list[LogicalTensor]


def read(data: str | bytes) -> Document:
    top = _parse(data)
    require(isinstance(top, dict), "this is not Graph JSON, which is an object with a 'graph' list")
    engine = _field(top, "engine_kind", str, "cpu")
    require(engine in ("cpu", "gpu", "any"), f"engine_kind is {engine!r}; it must be cpu or gpu")
    with blaming("fpmath_mode_apply_to_int"):
        on_integers = as_boolean(top.get("fpmath_mode_apply_to_int", False))
    entries, ops = [], []
    for position, entry in enumerate(_field(top, "graph", list)):
        with blaming(f"graph[{position}]"):
            entries.append(_entry(entry))
    computed = {tensor.id for entry in entries for tensor in entry.outputs}
    for position, entry in enumerate(entries):
        with blaming(f"graph[{position}]"):
            ops.append(make_operation(*entry, computed))
    return Document(ops, _field(top, "fpmath_mode", str, "strict"), on_integers)


def _parse(data: str | bytes) -> Any:
    require(isinstance(data, str | bytes), f"Graph JSON is text, not a {type(data).__name__}")
    require(len(data) <= MOST_BYTES, f"Graph JSON may be at most {MOST_BYTES >> 20} MiB long")
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        text = text.removeprefix("\ufeff")
        _check_nesting(text)
        return json.loads(_respelled(text, "inf", "1e999"), object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise InvalidError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise InvalidError(f"byte {error.start} is not {error.encoding} text") from None
    except InvalidError:
        raise
    except ValueError:
        raise InvalidError("a number has thousands of digits") from None


def _respelled(text: str, old: str, new: str) -> str:
    """JSON has no infinity. oneDNN prints `inf`, Python `Infinity`, and 1e999 reads as one."""
    if not re.search(rf"{old}\b", text):
        return text
    return re.sub(rf"({STRING})|{old}\b", lambda found: found[1] or new, text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) == len(pairs):
        return found
    for key, value in pairs:
        if value != found[key] and not key.endswith("_ports"):
            raise InvalidError(f"{key!r} is given twice, as {value!r:.40} and {found[key]!r:.40}")
    return found


def _check_nesting(text: str) -> None:
    bare = re.sub(STRING, lambda found: " " * len(found[0]), text)
    letters = np.frombuffer(bare.encode("ascii", "replace"), np.uint8) | 0x20  # [] become {}
    brackets = np.flatnonzero((letters == ord("{")) | (letters == ord("}")))
    deep = np.cumsum(np.where(letters[brackets] == ord("{"), 1, -1)) > MOST_NESTING
    if deep.any():
        message = f"Graph JSON may nest at most {MOST_NESTING} deep"
        raise json.JSONDecodeError(message, text, int(brackets[deep.argmax()]))


def _field(entry: object, name: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(entry, dict):
        raise InvalidError(f"found {entry!r:.40}; it must be an object with {name!r}")
    value = default if entry.get(name) is None else entry[name]
    if value is None:
        raise InvalidError(f"{name!r} is missing")
    if not isinstance(value, kind):
        raise InvalidError(f"{name!r} is {value!r:.40}; it must be {NOUNS[kind]}")
    return value


def _entry(entry: object) -> _Entry:
    id, kind = _field(entry, "id", int), _field(entry, "kind", str)
    attrs = {}
    for name, attr in _field(entry, "attrs", dict, {}).items():
        with blaming(f"attrs.{name}"):
            attrs[name] = _field(attr, "value", object)
    sides: dict[str, list[LogicalTensor]] = {"inputs": [], "outputs": []}
    for side, found in sides.items():
        for position, tensor in enumerate(_field(entry, side, list, [])):
            with blaming(f"{side}[{position}]"):
                found.append(_tensor(tensor))
    return _Entry(id, _field(entry, "name", str, ""), kind, attrs, *sides.values())


def _tensor(entry: object) -> LogicalTensor:
    shape: list[Any] | None = _field(entry, "shape", list)
    layout = _field(entry, "layout_type", str, "strided")
    strides: list[Any] | None = _field(entry, "stride", list, [UNKNOWN])
    dtype = _field(entry, "dtype", str)
    if shape == [UNKNOWN]:
        shape = None
    if layout != "strided" or not shape or strides == [UNKNOWN]:
        strides = None
    return LogicalTensor(
        _field(entry, "id", int),
        dtype,
        shape,
        _opaque(entry, shape, dtype) if layout == "opaque" else layout,
        strides=strides,
        property=_field(entry, "property_type", str, "undef"),
    )


def _opaque(entry: object, shape: list[Any] | None, dtype: str) -> Layout | str:
    """An id means nothing to another process, so opweld saves a tag. oneDNN does not."""
    tag = _field(entry, "layout_tag", str, "")
    return Layout(shape, dtype, tag) if tag and shape else "any"


def write(op_list: OpList, fpmath_mode: str, fpmath_on_integers: bool) -> str:
    document = {
        "version": VERSION,
        "engine_kind": "cpu",
        "fpmath_mode": fpmath_mode,
        "fpmath_mode_apply_to_int": str(fpmath_on_integers).lower(),
        "input_ports": op_list.inputs,
        "output_ports": op_list.outputs,
        "graph": [_operation_entry(operation) for operation in op_list.ops],
    }
    return _respelled(json.dumps(document, indent=2), "Infinity", "1e999") + "\n"


def _operation_entry(operation: Operation) -> dict[str, object]:
    with blaming(operation):
        return {
            "id": operation.id,
            "name": operation.name,
            "kind": operation.kind,
            "attrs": spelled(operation.op),
            "inputs": [_tensor_entry(tensor) for tensor in operation.inputs],
            "outputs": [_tensor_entry(tensor) for tensor in operation.outputs],
        }


def _tensor_entry(tensor: LogicalTensor) -> dict[str, object]:
    if tensor.layout_type == "opaque" and not is_flat(tensor):
        tensor = tensor.replace(strides=tensor.layout.strides)
    entry: dict[str, object] = {
        "id": tensor.id,
        "dtype": str(tensor.dtype or "undef"),
        "shape": _numbers(tensor.shape),
        "stride": _numbers(tensor.strides),
        "layout_type": tensor.layout_type,
        "property_type": tensor.property,
    }
    if tensor.layout_type != "opaque":
        return entry
    if tensor.layout.tag is None:
        raise UnsupportedError(f"neither strides nor a tag describe {tensor.layout}")
    return entry | {"layout_tag": tensor.layout.tag}


def _numbers(entries: Partial | None) -> list[int]:
    if entries == (None,):  # one UNKNOWN alone would mean an unknown rank
        return [-1]
    return [UNKNOWN] if entries is None else [UNKNOWN if n is None else n for n in entries]

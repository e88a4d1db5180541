"""What is known of an ONNX model without onnx."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, TypeAlias

from opweld.ir.containers import is_optional, is_sequence
from opweld.ir.graph import Key, TensorType
from opweld.ir.text import Maps, string

StatedShape: TypeAlias = list[int | str | None]

# ONNX's numbers for opweld's types, and its names where they are not NumPy's.
ELEMENT_CODES = {
    "f32": 1,
    "u8": 2,
    "s8": 3,
    "u16": 4,
    "s16": 5,
    "s32": 6,
    "s64": 7,
    "boolean": 9,
    "f16": 10,
    "f64": 11,
    "u32": 12,
    "u64": 13,
    "bf16": 16,
    "f8_e4m3": 17,
    "f8_e5m2": 19,
    "u4": 21,
    "s4": 22,
}
TEXT_FORMS = {
    **dict.fromkeys((".txtpb", ".textproto", ".prototxt", ".pbtxt"), "textproto"),
    **dict.fromkeys((".onnxtxt", ".onnxtext"), "onnxtxt"),
    **dict.fromkeys((".json", ".onnxjson"), "json"),
}
_ELEMENT_NAMES = {"float32": "float", "float64": "double", "object_": "string"}


class Bundle(NamedTuple):
    """A model's files in memory, so that they can travel to another machine."""

    model: bytes | memoryview
    data: Mapping[str, bytes | memoryview]  # by the location that the model gives


class Metadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declaration(NamedTuple):
    """What the file says of itself."""

    inputs: dict[Key, TensorType]
    outputs: dict[Key, TensorType]
    output_names: list[str]  # it may list one twice
    data_files: tuple[str, ...]
    defaults: dict[Key, TensorType]  # inputs that have an initializer, and so may be left out
    unused: tuple[Key, ...]  # inputs that the chosen outputs do not need
    stated_shapes: dict[Key, StatedShape]  # of the ports that have one
    metadata: Metadata

    def listed(self, results: Mapping[Key, Any], names: Sequence[str] | None) -> list[Any]:
        """An array of its own for each name, repeated or not. The default is the file's list."""
        unused = dict(results)
        return [
            unused.pop(name) if name in unused else deepcopy(results[name])
            for name in names or self.output_names
        ]


def type_name(kind: TensorType) -> str:
    """As ONNX's schemas spell it."""
    element = kind.dtype.numpy_name
    name = f"tensor({_ELEMENT_NAMES.get(element, element).replace('_', '')})"
    if isinstance(kind, Maps):
        name = f"map({'string' if kind.keys is string else 'int64'},{name})"
    name = f"seq({name})" if is_sequence(kind) else name
    return f"optional({name})" if is_optional(kind) else name

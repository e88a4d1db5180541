"""Text, and lists of maps. No op of a graph takes them; only the statements of a block do.

At run time a tensor of text is an array of `str` objects, and a list of maps is a list of dicts.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.errors import InvalidError, require
from opweld.ir.containers import Container
from opweld.ir.graph import Key, TensorType, Value
from opweld.tensor.dtypes import Array, DType, s64


class _TextType(DType):
    def __reduce__(self) -> Any:
        return "string"


# It is not a number type, so `as_dtype` does not know it, and no layout or kernel can hold it.
string = _TextType("string", "text", 64, "object_")


@dataclass(frozen=True, repr=False)
class Maps(Container):
    """A list of maps from labels to numbers. The number type is that of the values."""

    keys: DType = s64

    def __repr__(self) -> str:
        return f"sequence of maps from {self.keys} to {self.dtype}"


def holds_objects(kind: TensorType) -> bool:
    return kind.dtype is string or isinstance(kind, Maps)


def constant_of(array: Array, name: str = "") -> Value:
    """A constant of numbers or of text."""
    if array.dtype == object:
        return Value(TensorType(string, array.shape), name, array)
    return Value.of(array, name)


def as_text(key: Key, value: Any) -> Array:
    """As in ONNX Runtime, another object among text, such as None or NaN, stands for its `str`."""
    try:
        array = np.asarray(value, None if hasattr(value, "dtype") else object)
        array = np.char.decode(array) if array.dtype.kind == "S" else array
    except (TypeError, ValueError) as error:
        raise InvalidError(f"input {key!r} is not an array of text: {error}") from None
    fix = "convert it with .astype(str)"
    require(array.dtype.kind in "OUT", f"input {key!r} is {array.dtype}, not text; {fix}")
    return np.array(list(map(str, array.ravel().tolist())), object).reshape(array.shape)

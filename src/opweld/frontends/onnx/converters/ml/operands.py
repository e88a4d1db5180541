"""The inputs and the lists of attributes that the ops of `ai.onnx.ml` share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast
from opweld.frontends.onnx.context import C, NodeContext, converts
from opweld.frontends.onnx.text import take_text
from opweld.ir.graph import Value
from opweld.ir.text import constant_of
from opweld.tensor.dtypes import Array, DType, f32
from opweld.tensor.shapes import may_equal

DOMAIN = "ai.onnx.ml"

# The endings of attributes that hold the same thing in different types.
_ENDINGS = {"string": object, "int64": np.int64, "int": np.int64, "float": np.float32}


def converts_ml(*op_types: str) -> Callable[[C], C]:
    return converts(*(f"{DOMAIN}.{op_type}" for op_type in op_types))


def samples(context: NodeContext, dtype: DType = f32) -> Value:
    """The first input as [rows, features]. A vector is one row."""
    x = cast(context.ranked(0, 1, 2), dtype)
    return x if x.rank == 2 else x.reshape(1, *x.shape)


def listed(context: NodeContext, name: str, dtype: Any = np.float32, *lengths: int) -> Array:
    """An attribute, which is empty if absent. It must have one of the `lengths`, if any."""
    given = context.attribute(f"{name}_as_tensor", context.attribute(name, []))
    require(getattr(given, "dtype", None) != np.dtype(object), f"{name} must hold numbers")
    with np.errstate(all="ignore"):
        array: Array = np.array(given, dtype).ravel()
    wanted = " or ".join(map(str, dict.fromkeys(lengths)))
    found = f"attribute {name} has {len(array)} entries"
    require(not lengths or len(array) in lengths, f"{found}; it needs {wanted}")
    return array


def typed_list(context: NodeContext, stem: str) -> Array:
    """Whichever is given of the attributes `stem_strings`, `stem_int64s` and so on."""
    dtypes = {f"{stem}_{ending}s": dtype for ending, dtype in _ENDINGS.items()}
    given = [
        np.array(context.attribute(name, []), dtypes.get(name)).ravel()
        for name in (*dtypes, f"{stem}_tensor")
    ]
    filled = [array for array in given if array.size]
    require(len(filled) == 1, f"it has {len(filled)} lists named {stem}_*; it needs exactly one")
    return filled[0]


def weight_rows(context: NodeContext, name: str, count: int, x: Value) -> Array:
    """An attribute as `count` rows, each with an entry for every feature of `x`."""
    weights = listed(context, name)
    features, rest = divmod(len(weights), count)
    found = f"attribute {name} has {len(weights)} entries"
    fits = features and not rest and may_equal(x.shape[1], features)
    require(fits, f"{found}; for input {x.type} it needs {count} x {x.shape[1]}")
    return weights.reshape(count, features)


def looked_up(context: NodeContext, table: Array, positions: Value) -> Value:
    """Entries of a table of numbers or of text."""
    if table.dtype == object:
        return take_text(context, positions, constant_of(table))
    return ops.Gather()(table, positions)

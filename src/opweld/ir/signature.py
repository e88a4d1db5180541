"""Check a caller's inputs against a graph, and learn its symbolic sizes from them."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
from numpy.ma import MaskedArray

from opweld.errors import InvalidError, require
from opweld.ir.graph import IRGraph, Key, TensorType, Value
from opweld.tensor.dims import Atom, Symbol, SymbolValues, atoms_of, resolve
from opweld.tensor.dtypes import Array, DType
from opweld.tensor.shapes import show


class ShapeError(InvalidError):
    """The inputs' shapes do not suit this graph, though they might suit the model it came from."""


class Signature:
    def __init__(self, graph: IRGraph) -> None:
        self.inputs = {key: value.type for key, value in graph.inputs.items()}
        self.assumptions = graph.assumptions

    @classmethod
    def of(cls, inputs: Mapping[Key, TensorType]) -> "Signature":
        return cls(IRGraph({key: Value(tensor) for key, tensor in inputs.items()}, {}))

    def accept(self, inputs: Mapping[Key, object]) -> tuple[list[Array], SymbolValues]:
        arrays = self.arrays(inputs)
        return arrays, self.sizes([array.shape for array in arrays])

    def arrays(self, inputs: Mapping[Key, object]) -> list[Array]:
        """The inputs in order, as arrays of the right types."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):  # the first is faster
            names, kind = _listed(self.inputs), type(inputs).__name__
            raise InvalidError(f"inputs must be a dict with the keys {names}, not a {kind}")
        if inputs.keys() != self.inputs.keys():
            check_names(inputs, self.inputs, "input")
            missing = [f"{k!r} ({t})" for k, t in self.inputs.items() if k not in inputs]
            raise InvalidError(f"missing input {', '.join(missing)}")
        return [as_array(key, inputs[key], tensor.dtype) for key, tensor in self.inputs.items()]

    def sizes(self, shapes: Iterable[tuple[int, ...]]) -> SymbolValues:
        """The value of each symbol, given the shape of each input."""
        sizes: dict[Atom, int] = {}
        source: dict[Atom, Key] = {}
        given = list(zip(self.inputs.items(), shapes, strict=True))
        for (key, tensor), shape in given:
            if len(shape) != tensor.rank:
                raise InvalidError(_misshapen(key, shape, tensor))
            for dim, size in zip(tensor.shape, shape, strict=True):
                if isinstance(dim, Symbol) and dim not in sizes:
                    sizes[dim], source[dim] = size, key
        for (key, tensor), shape in given:
            for dim, size in zip(tensor.shape, shape, strict=True):
                if resolve(dim, sizes.__getitem__) != size:
                    known = (f"; input {source[a]!r} makes {a} {sizes[a]}" for a in _symbols(dim))
                    raise ShapeError(_misshapen(key, shape, tensor) + "".join(known))
        for rule in self.assumptions:
            if not rule.holds(sizes):
                symbols = dict.fromkeys(_symbols(rule.left) + _symbols(rule.right))
                known = (f"input {source[a]!r} makes {a} {sizes[a]}" for a in symbols)
                raise ShapeError(f"{rule.origin} needs {rule}, but {' and '.join(known)}")
        return sizes


def check_names(given: Iterable[Key], known: Mapping[Key, object], noun: str) -> None:
    for key in given:
        if key not in known:
            close = get_close_matches(str(key), [k for k in known if isinstance(k, str)], 1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            choices = f"the {noun}s are {_listed(known)}"
            raise InvalidError(f"there is no {noun} {key!r}{hint}; {choices}")


def as_array(key: Key, value: Any, dtype: DType) -> Array:
    """An array of the given type. Other types are converted where that loses nothing."""
    if type(value) is np.ndarray and value.dtype == dtype.numpy:
        return value
    masked = isinstance(value, MaskedArray)
    require(not masked, f"input {key!r} is a masked array; say what to put there with .filled()")
    try:
        array = _numpy(value)
        require(array.dtype.kind in "biufV", f"it holds {array.dtype}")
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy, copy=False)
            # Python's floats have no width of their own, so they may round.
            literal = dtype.is_float and not hasattr(value, "dtype")
            lossless = converted is array or literal or _same_values(array, converted)
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError) as error:
        raise InvalidError(f"input {key!r} is not an array of numbers: {error}") from None
    require(
        lossless,
        f"input {key!r} is {array.dtype}, and its values do not fit {dtype}; "
        f"convert it with .astype('{dtype.numpy}')",
    )
    return converted


def _same_values(given: Array, converted: Array) -> bool:
    """NumPy compares a 64-bit integer with a float as two floats, so the way back counts too."""
    if given.itemsize < 8 and np.can_cast(given.dtype, converted.dtype):
        return True
    same = (converted == given) & (converted.astype(given.dtype) == given)
    return bool(np.all(same | ((converted != converted) & (given != given))))


def _numpy(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach()  # torch shares no tensor that needs gradients
        value = value.float() if "bfloat16" in str(value.dtype) else value  # NumPy lacks it
    foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    return np.from_dlpack(value) if foreign else np.asarray(value)


def _symbols(dim: Any) -> list[Atom]:
    return [atom for atom in atoms_of(dim) if isinstance(atom, Symbol)]


def _misshapen(key: Key, shape: tuple[int, ...], tensor: TensorType) -> str:
    return f"input {key!r} has shape {show(shape)}, but the model takes {show(tensor.shape)}"


def _listed(keys: Iterable[Key]) -> str:
    return ", ".join(map(repr, keys)) or "none"

"""A command's arrays: inputs from files or from a seed, and outputs into a file."""

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opweld.errors import InvalidError, require
from opweld.ir.containers import is_sequence
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import check_names
from opweld.runtime.limits import memory_limit
from opweld.support.files import writing
from opweld.tensor.dims import Atom, Symbol, atoms_of
from opweld.tensor.dtypes import Array, DType, as_dtype
from opweld.tensor.evaluation import resolve

FIRST_SIZE, OTHER_SIZE = 1, 128  # for sizes that the model leaves open: a batch, and a length
DRAWN_BYTES = 8  # random numbers are drawn in 64 bits

# What NumPy and zipfile raise for a damaged file. RuntimeError is for an encrypted one.
_DAMAGE = (
    *(OSError, ValueError, TypeError, EOFError, MemoryError, OverflowError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)

Extents = tuple[int, ...]


def read_arrays(files: Sequence[str]) -> dict[str, Array]:
    """`files` are `name=file.npy` or `file.npz`. Of two arrays for an input, the later counts."""
    return {name: array for text in files for name, array in _read(text).items()}


def check_input_names(names: Iterable[str], keys: Iterable[Key]) -> None:
    check_names(names, dict.fromkeys(map(str, keys)), "input")


def gather_inputs(
    types: Mapping[Key, TensorType],
    given: Mapping[str, Array],
    shapes: Mapping[str, Extents],
    seed: int,
) -> dict[Key, Array]:
    """The inputs that are not `given` are random."""
    named, arrays = {str(key): tensor for key, tensor in types.items()}, dict(given)
    check_input_names([*shapes, *arrays], types)
    for name in shapes.keys() & arrays.keys():
        found = f"its file has the shape {list(arrays[name].shape)}"
        require(shapes[name] == arrays[name].shape, f"input {name!r}: {found}; leave out --shape")
    shapes = _completed({**shapes, **{name: a.shape for name, a in arrays.items()}}, named)
    rng = np.random.default_rng(seed)
    for name, tensor in named.items():
        if name in arrays:
            arrays[name] = _retyped(name, arrays[name], tensor.dtype)
        else:
            arrays[name] = _random(name, shapes[name], tensor.dtype, rng)
    return {key: _as_input(arrays[str(key)], kind) for key, kind in types.items()}


def _as_input(array: Array, kind: TensorType) -> Any:
    """A sequence gets the array as its only element."""
    return [array] if is_sequence(kind) else array


def tensors_of(values: Mapping[Key, Any]) -> dict[str, Array]:
    """The elements of a sequence are named as in `y[0]`. An absent optional is left out."""
    found: dict[str, Array] = {}
    for key, value in values.items():
        if isinstance(value, list):
            found |= {f"{key}[{at}]": item for at, item in enumerate(value)}
        elif value is not None:
            found[str(key)] = value
    return found


def without_objects(outputs: Mapping[Key, Any]) -> dict[Key, Array]:
    """Text as NumPy's own strings, and a list of maps as the matrix of their values."""

    def plain(output: Any) -> Any:
        if isinstance(output, list) and all(isinstance(row, dict) for row in output):
            return np.array([list(row.values()) for row in output], np.float32)
        return output.astype(str) if getattr(output, "dtype", None) == np.dtype(object) else output

    return {key: plain(output) for key, output in outputs.items()}


def save_outputs(path: Path, outputs: Mapping[Key, Array]) -> None:
    """As `np.savez` would, but that takes names such as "file" for its own arguments."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in tensors_of(outputs).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, _widened(array), allow_pickle=False)


def _completed(
    shapes: Mapping[str, Extents], types: Mapping[str, TensorType]
) -> dict[str, Extents]:
    """A shape for every input. A named size that one input is given holds for the others too."""
    sizes: dict[Atom, int] = {}
    for name, shape in shapes.items():
        pairs = zip(types[name].shape, shape, strict=False)
        sizes |= {dim: size for dim, size in pairs if isinstance(dim, Symbol)}
    for tensor in types.values():
        for axis, dim in enumerate(tensor.shape):
            for symbol in (atom for atom in atoms_of(dim) if isinstance(atom, Symbol)):
                sizes.setdefault(symbol, OTHER_SIZE if axis else FIRST_SIZE)
    found = {}
    for name, tensor in types.items():
        found[name] = tuple(resolve(dim, sizes.__getitem__) for dim in tensor.shape)
    return {**found, **shapes}


def _random(name: str, shape: Extents, dtype: DType, rng: np.random.Generator) -> Array:
    """Integers are 0 or 1, which are valid as token ids, token types and masks alike."""
    nbytes = math.prod(shape) * (DRAWN_BYTES + dtype.numpy.itemsize)
    culprit = f"input {name!r} of shape {list(shape)}"
    if nbytes > memory_limit():
        raise InvalidError(f"{culprit} does not fit in memory: it needs {nbytes:,} bytes")
    try:
        values = rng.standard_normal(shape) if dtype.is_float else rng.integers(0, 2, shape)
    except (MemoryError, ValueError) as error:
        raise InvalidError(f"cannot make {culprit}: {error}") from None
    return np.asarray(values).astype(dtype.numpy)


def _read(text: str) -> dict[str, Array]:
    name, path = _name_and_path(text)
    try:
        with open(path, "rb") as file:
            known = file.peek(8).startswith((np.lib.format.MAGIC_PREFIX, b"PK"))
            require(known, "it is neither")
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, np.ndarray):
                return {key: np.asarray(member) for key, member in loaded.items()}
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidError(f"cannot read {path!r} as a .npy or .npz file: {reason}") from None
    require(name, f"say which input {path!r} is for, as name={path}")
    return {name: loaded}


def _name_and_path(text: str) -> tuple[str, str]:
    """Either may have an equals sign in it, so the split is where a file's name is left."""
    splits = [("", text), *((text[:i], text[i + 1 :]) for i, c in enumerate(text) if c == "=")]
    return next((split for split in splits if os.path.isfile(split[1])), splits[-1])


def _is_numpys_own(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def _retyped(name: str, array: Array, dtype: DType) -> Array:
    """`np.save` stores bf16 and its like as plain bytes, which only the model can give a type."""
    if array.dtype.kind != "V":
        return array
    fits = array.itemsize == dtype.numpy.itemsize and not _is_numpys_own(dtype.numpy)
    require(fits, f"input {name!r} holds {array.dtype}, not numbers; save it as float32")
    return array.view(dtype.numpy)


def _widened(array: Array) -> Array:
    """The same values in a type that a .npy file can name."""
    if _is_numpys_own(array.dtype):
        return array
    return array.astype(np.float32 if as_dtype(array.dtype).is_float else np.int8)

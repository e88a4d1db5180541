"""Inputs for a command: read from files, or seeded random ones."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opweld.errors import InvalidError, require
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import check_names
from opweld.tensor.dims import Atom, Symbol, resolve
from opweld.tensor.dtypes import Array

FIRST_SIZE, OTHER_SIZE = 1, 128  # for sizes that the model leaves open: a batch, and a length


def gather_inputs(
    types: Mapping[Key, TensorType], files: Sequence[str], shapes: Sequence[str], seed: int
) -> dict[Key, Array]:
    """`files` are `name=file.npy` or `file.npz`, and `shapes` are `name=1x128`."""
    keys = {str(key): key for key in types}
    arrays = {name: array for text in files for name, array in _read(text).items()}
    wanted = dict(map(_parse_shape, shapes)) | {name: a.shape for name, a in arrays.items()}
    check_names(wanted, dict[Key, Key](keys.items()), "input")
    sizes: dict[Atom, int] = {}
    for name, shape in wanted.items():
        pairs = zip(types[keys[name]].shape, shape, strict=False)
        sizes |= {dim: size for dim, size in pairs if isinstance(dim, Symbol)}
    rng, result = np.random.default_rng(seed), {}
    for name, key in keys.items():
        for axis, dim in enumerate(types[key].shape):
            if isinstance(dim, Symbol):
                sizes.setdefault(dim, OTHER_SIZE if axis else FIRST_SIZE)
        shape = wanted.get(name) or tuple(resolve(d, sizes.__getitem__) for d in types[key].shape)
        result[key] = arrays[name] if name in arrays else _random(rng, shape, types[key])
    return result


def _random(rng: np.random.Generator, shape: tuple[int, ...], tensor: TensorType) -> Array:
    """Integers are 0 or 1, which are valid as token ids, token types and masks alike."""
    try:
        values = rng.standard_normal(shape) if tensor.dtype.is_float else rng.integers(0, 2, shape)
    except (MemoryError, ValueError):
        raise InvalidError(f"an input of shape {list(shape)} does not fit in memory") from None
    return np.asarray(values).astype(tensor.dtype.numpy)


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    valid = name and all(size.isdecimal() for size in sizes.split("x"))
    require(valid, f"--shape is {text!r}; write it as name=1x128")
    return name, tuple(map(int, sizes.split("x")))


def _read(text: str) -> dict[str, Array]:
    name, _, path = ("", "", text) if Path(text).is_file() else text.rpartition("=")
    try:
        loaded = np.load(path)
        if not isinstance(loaded, np.ndarray):
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidError(f"cannot read {path!r} as a .npy or .npz file: {error}") from None
    require(name, f"say which input {path!r} is for, as name={path}")
    return {name: loaded}

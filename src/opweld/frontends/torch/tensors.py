"""torch's number types, sizes and tensors, in opweld's terms."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import bound_sympy

from opweld.errors import UnsupportedError
from opweld.ir.graph import TensorType
from opweld.tensor import dims, dtypes
from opweld.tensor.dims import Atom, Dim, Symbol
from opweld.tensor.dtypes import Array, DType
from opweld.tensor.layout import Layout
from opweld.tensor.owners import Watched

DTYPES = {getattr(torch, dtype.numpy.name): dtype for dtype in (*dtypes.NUMBERS, dtypes.boolean)}
REMEMBERED_SIZES = 1024  # a model repeats a few expressions, and SymPy walks them slowly
_ROUNDINGS = functions.TruncToInt, functions.FloorToInt, functions.CeilToInt, functions.RoundToInt


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(f"opweld has no {dtype}")
    return DTYPES[dtype]


def dim_of(size: int | torch.SymInt) -> Dim:
    """Reading the expression adds no guard, so the size stays as free as torch has it."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    ranges = node.shape_env.var_to_range
    return _dim_within(node.expr, tuple((s, ranges[s]) for s in sympy_symbols(node.expr)))


@functools.lru_cache(REMEMBERED_SIZES)
def sympy_symbols(expr: Any) -> frozenset[Any]:
    return frozenset(expr.free_symbols)


@functools.lru_cache(REMEMBERED_SIZES)
def _dim_within(expr: Any, ranges: tuple[tuple[Any, Any], ...]) -> Dim:
    return _dim_of(expr, dict(ranges))


def symbol_values(numbers: Mapping[str, int]) -> dict[Atom, int]:
    """opweld's symbols are never negative, so each of torch's has a twin for its negation."""
    pairs = ({Symbol(name): n, Symbol(f"-{name}"): -n} for name, n in numbers.items())
    return {symbol: n for pair in pairs for symbol, n in pair.items()}


def rounded_sizes(sizes: Iterable[object]) -> set[Any]:
    """The parts of the sizes that were worked out in floats, as in `int(n * 1.3)`.

    Each is a symbol of its own, whose value `rounded_values` gives.
    """
    exprs: set[Any] = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
    return {part for expr in exprs for part in expr.atoms(*_ROUNDINGS)}


def rounded_values(sizes: Iterable[Any], numbers: Mapping[str, int]) -> dict[str, int]:
    def value_of(expr: Any) -> int:
        return int(expr.subs({symbol: numbers[symbol.name] for symbol in expr.free_symbols}))

    return {str(expr): value_of(expr) for expr in sizes}


def _is_nonnegative(expr: Any, ranges: Mapping[Any, Any]) -> bool:
    return bool(
        bound_sympy(expr, {symbol: ranges[symbol] for symbol in expr.free_symbols}).lower >= 0
    )


def _dim_of(expr: Any, ranges: Mapping[Any, Any]) -> Dim:
    if isinstance(expr, _ROUNDINGS) and _is_nonnegative(expr, ranges):
        return Symbol(str(expr))
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol and expr.is_integer:
        if ranges[expr].lower < 0 < ranges[expr].upper:
            raise UnsupportedError(f"the sign of the integer {expr} is not known")
        return Symbol(expr.name) if ranges[expr].lower >= 0 else -Symbol(f"-{expr.name}")
    terms = [_dim_of(arg, ranges) for arg in expr.args]
    if expr.is_Add:
        return sum(terms)
    if expr.is_Mul:
        return dims.product(terms)
    if expr.is_Pow and isinstance(terms[1], int) and terms[1] > 0:
        return dims.product([terms[0]] * terms[1])
    if isinstance(expr, functions.Max | functions.Min):
        extreme = dims.maximum if isinstance(expr, functions.Max) else dims.minimum
        return functools.reduce(extreme, terms)
    if len(terms) == 2 and _is_nonnegative(expr.args[1], ranges):
        if isinstance(expr, functions.FloorDiv):
            return terms[0] // terms[1]
        if isinstance(expr, functions.Mod | functions.PythonMod):
            return terms[0] % terms[1]
    raise UnsupportedError(f"opweld cannot compute the size {expr}")


def type_of(tensor: object) -> TensorType:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"it gives a {type(tensor).__name__}, not a tensor")
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"a tensor is on {tensor.device}, not on the CPU")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise UnsupportedError("a tensor is not a plain strided one")
    return TensorType(dtype_of(tensor.dtype), tuple(map(dim_of, tensor.shape)))


def layout_of(tensor: torch.Tensor, described: TensorType) -> Layout:
    """From its first element. `described` may spell the same sizes another way."""
    return Layout(described.shape, described.dtype, strides=tuple(map(dim_of, tensor.stride())))


@dataclass
class _Memory:
    __array_interface__: dict[str, object]
    owner: object


class _WatchedMemory(_Memory, Watched):
    """A program may go on reading it where it lies."""


def array_at(
    address: int, shape: Any, strides: Any, dtype: DType, owner: object, is_watched: bool = True
) -> Array:
    """A read-only array over memory that `owner` keeps alive. The strides count elements."""
    size = dtype.numpy.itemsize
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides),
    }
    memory = (_WatchedMemory if is_watched else _Memory)(interface, owner)
    return np.asarray(memory).view(dtype.numpy)


def array_of(tensor: torch.Tensor, is_watched: bool = True) -> Array:
    """The tensor's own memory. Unlike `tensor.numpy()`, this takes bf16 and changes nothing."""
    dtype = dtype_of(tensor.dtype)
    if not tensor.data_ptr():
        return np.zeros(tensor.shape, dtype.numpy)
    storage = tensor.untyped_storage()
    return array_at(tensor.data_ptr(), tensor.shape, tensor.stride(), dtype, storage, is_watched)

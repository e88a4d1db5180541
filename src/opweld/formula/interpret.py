"""Evaluate a formula with NumPy, in double precision. Every loop index is an array axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.errors import InternalError, require
from opweld.formula import expr as e
from opweld.formula.field import Field
from opweld.tensor.dims import Atom, Call, Dim, Index
from opweld.tensor.dtypes import Array, DType, convert, f64
from opweld.tensor.evaluation import evaluate


def _quotient(a: Array, b: Array) -> Array:
    safe = np.where(b == 0, 1, b)
    return np.where(b == 0, 0, (a - np.fmod(a, safe)) // safe)


# Any other primitive is the NumPy function of its name.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "exp_of_nonpositive": np.exp,
    "quotient": _quotient,
}
_DIM_FUNCTIONS = {"floor": np.floor_divide, "min": np.minimum, "max": np.maximum}


def widen(values: Array, dtype: DType) -> Array:
    """Floats as f64, and other types as their wide type."""
    return convert(values, f64 if dtype.is_float else dtype.wide)


def interpret(field: Field) -> Array:
    """Every element of a field whose sizes and buffers are known."""
    loops = tuple(map(Index, field.shape))
    root = field[loops]
    order = list(e.walk([root]))
    reduced = [i for expr in order if isinstance(expr, e.Reduce) for i in expr.over]
    axes = list(dict.fromkeys([*loops, *reduced]))
    values: dict[e.Expr, Array] = {}
    with np.errstate(all="ignore"):
        for expr in order:
            value = _compute(expr, [values[arg] for arg in expr.args], axes)
            values[expr] = widen(np.asarray(value), expr.dtype)
    shape = [_extent(index) for index in loops]
    return np.broadcast_to(values[root], shape + [1] * (len(axes) - len(loops))).reshape(shape)


def _compute(expr: e.Expr, args: list[Array], axes: list[Index]) -> Any:
    match expr:
        case e.Constant():
            return np.array(expr.value)
        case e.Position():
            return _grid(expr.value, axes)
        case e.Load():
            data = expr.buffer.data
            assert data is not None
            if data.size == 0:
                data = np.zeros(1, data.dtype)
            guard, shift = args
            found = data.take(_grid(expr.offset, axes) + shift, mode="clip")
            return np.where(guard, widen(np.asarray(found), expr.stored), expr.dtype.numpy.type(0))
        case e.Apply():
            return (_FUNCTIONS.get(expr.function) or getattr(np, expr.function))(*args)
        case e.Convert():
            (operand,) = args
            return convert(operand, expr.stored)
        case e.Reduce():
            (whole,) = args
            for index in expr.over:
                whole = np.broadcast_arrays(whole, _grid(index, axes))[0]
            over = tuple(map(axes.index, expr.over))
            return getattr(np, expr.fold).reduce(whole, over, keepdims=True, initial=expr.identity)
        case e.Check():
            (holds,) = args
            require(holds.all(), expr.fault.label)
            return holds
    raise InternalError(f"cannot interpret {type(expr).__name__}")


def _grid(dim: Dim, axes: list[Index]) -> Any:
    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Call):
            return _DIM_FUNCTIONS[atom.function](_grid(atom.left, axes), _grid(atom.right, axes))
        assert isinstance(atom, Index)
        return np.arange(_extent(atom)).reshape([_extent(a) if a == atom else 1 for a in axes])

    return evaluate(dim, value_of)


def _extent(index: Index) -> int:
    assert isinstance(index.extent, int)
    return index.extent

"""Number types, under oneDNN's names."""

from __future__ import annotations

import importlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opweld.errors import InvalidError
from opweld.support.cached import cached_property
from opweld.support.imports import importing

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """How one element is stored. There is one instance of each, so `is` compares them."""

    name: str
    kind: Literal["float", "signed", "unsigned", "boolean", "text"]
    bits: int
    numpy_name: str  # in NumPy or, failing that, in ml_dtypes

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @cached_property
    def _library(self) -> Any:
        """ml_dtypes can take a second to import, so it waits until one of its types is used."""
        with importing():
            return np if hasattr(np, self.numpy_name) else importlib.import_module("ml_dtypes")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        found: np.dtype[Any] = np.dtype(getattr(self._library, self.numpy_name))
        return found

    @property
    def epsilon(self) -> float:
        """Of a float: the gap between 1 and the next number."""
        return float(self._library.finfo(self.numpy).eps)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def wide(self) -> DType:
        """The type that arithmetic on these elements is done in."""
        if self.bits == 64 or self is boolean:
            return self
        return f32 if self.is_float else s64 if self is u32 else s32

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest finite value."""
        if self.is_float:
            top = float(self._library.finfo(self.numpy).max)
            return -top, top
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self is boolean else (1 << self.bits) - 1


f64 = DType("f64", "float", 64, "float64")
f32 = DType("f32", "float", 32, "float32")
f16 = DType("f16", "float", 16, "float16")
bf16 = DType("bf16", "float", 16, "bfloat16")
f8_e4m3 = DType("f8_e4m3", "float", 8, "float8_e4m3fn")
f8_e5m2 = DType("f8_e5m2", "float", 8, "float8_e5m2")
s64 = DType("s64", "signed", 64, "int64")
s32 = DType("s32", "signed", 32, "int32")
s16 = DType("s16", "signed", 16, "int16")
s8 = DType("s8", "signed", 8, "int8")
s4 = DType("s4", "signed", 4, "int4")
u64 = DType("u64", "unsigned", 64, "uint64")
u32 = DType("u32", "unsigned", 32, "uint32")
u16 = DType("u16", "unsigned", 16, "uint16")
u8 = DType("u8", "unsigned", 8, "uint8")
u4 = DType("u4", "unsigned", 4, "uint4")
boolean = DType("boolean", "boolean", 8, "bool")

FLOATS = (f32, bf16, f16)
FLOATS_16 = (bf16, f16)
REALS = (*FLOATS, f64)
INTEGERS = (s64, s32, s16, s8, u64, u32, u16, u8)
NUMBERS = (*REALS, *INTEGERS)
ALL = (*NUMBERS, f8_e4m3, f8_e5m2, s4, u4, boolean)

_KNOWN: dict[object, DType] = {key: t for t in ALL for key in (t, t.name)}
_IN_NUMPY = {t.numpy_name: t for t in ALL}


def as_dtype(dtype: object) -> DType:
    """The type that a name such as "f32", or a NumPy type, stands for."""
    with suppress(KeyError, TypeError):
        return _KNOWN[dtype]
    if isinstance(dtype, np.dtype | type):
        found = _IN_NUMPY.get(dtype.name if isinstance(dtype, np.dtype) else dtype.__name__)
        if found and any(dtype == known for known in (found.numpy, found.numpy.type)):
            return _KNOWN.setdefault(dtype, found)
    names = ", ".join(t.name for t in ALL)
    raise InvalidError(f"{dtype!r} is not a number type; use one of {names}")


def convert(values: Array, dtype: DType) -> Array:
    """What a cast means. Floats round to nearest even; into integers they truncate and saturate,
    NaN giving 0. Integers wrap."""
    values = np.asarray(values)
    if values.dtype == dtype.numpy:
        return values
    with np.errstate(all="ignore"):
        if as_dtype(values.dtype).is_float and dtype.is_integer:
            low, high = dtype.limits
            whole = np.nan_to_num(np.trunc(values.astype(np.float64)))
            carrier = dtype.wide.numpy
            inside = np.clip(whole, low, np.nextafter(high + 1.0, 0)).astype(carrier)
            values = np.where(whole >= high, carrier.type(high), inside)
        elif values.dtype.kind == "V" or values.dtype.itemsize == 1:  # ml_dtypes cast via wide
            values = values.astype(as_dtype(values.dtype).wide.numpy)
        return values.astype(dtype.numpy)

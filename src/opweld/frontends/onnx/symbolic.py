"""Tensors of sizes, on which ONNX models do their shape arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opweld.errors import UnsupportedError
from opweld.ir.graph import TensorType, Value
from opweld.ops.creation import Sizes as SizesOp
from opweld.tensor.dims import Sym, terms_of
from opweld.tensor.dtypes import Array, DType, convert, s64

MOST_SIZES = 256  # elements of a `Symbolic`; each becomes code of its own if a kernel reads it
MOST_TERMS, LONGEST_KEY = 32, 8192  # of a symbolic size; real models stay far below both


@dataclass(frozen=True)
class Symbolic:
    """A small integer tensor of sizes, some unknown until run time. Shape arithmetic is done on
    these while importing, and so costs a run nothing."""

    items: Array  # of `Dim`s
    dtype: DType = s64

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.items.shape)


class Undecided(UnsupportedError):
    """A converter needs a number that is not known yet: the contents of `value`, or else a size."""

    def __init__(self, message: str, value: Value | None = None) -> None:
        super().__init__(message)
        self.value = value


Tensor: TypeAlias = Value | Symbolic


def check_simple(sizes: Iterable[object]) -> None:
    """Each op can square the length of a symbolic size. Plain numbers will do in its place."""
    for size in sizes:
        if isinstance(size, Sym) and (len(size.terms) > MOST_TERMS or len(size.key) > LONGEST_KEY):
            raise Undecided("a size is too involved to stay symbolic")


def of_sizes(items: Any, dtype: DType = s64) -> Tensor:
    array = np.array(items, dtype=object)
    check_simple(array.flat)
    numbers = (n for item in array.flat for n in terms_of(item).values())
    if not all(-(2**63) <= n < 2**63 for n in numbers):
        raise Undecided("its arithmetic on sizes overflows 64 bits")
    if any(isinstance(item, Sym) for item in array.flat):
        return Symbolic(array, dtype)
    return Value.of(convert(array.astype(np.int64), dtype))


def is_short(tensor: TensorType) -> bool:
    """Whether it can be worked on as sizes."""
    return isinstance(tensor.size, int) and tensor.size <= MOST_SIZES


def are_sizes(tensors: Sequence[Tensor]) -> bool:
    """Whether this is shape arithmetic: some are symbolic, and the rest short constants."""
    values = [tensor for tensor in tensors if isinstance(tensor, Value)]
    known = (v.constant is not None and not v.dtype.is_float and is_short(v.type) for v in values)
    return len(values) < len(tensors) and all(known)


def as_value(tensor: Tensor) -> Value:
    if isinstance(tensor, Value):
        return tensor
    return SizesOp(values=tuple(tensor.items.flat))(dtype=tensor.dtype).reshape(*tensor.items.shape)

"""Tensors of sizes, on which ONNX models do their shape arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opweld.control.sizes import MOST_SIZES, is_short, is_simple
from opweld.errors import UnsupportedError
from opweld.frontends.decompositions.tensors import cast
from opweld.ir.graph import TensorType, Value
from opweld.ops.creation import Sizes as SizesOp
from opweld.tensor.dims import Atom, Call, Dim, Sym, at_most, atoms_of, terms_of
from opweld.tensor.dtypes import Array, DType, convert, s64
from opweld.tensor.shapes import MOST_BYTES, may_fit

DEEPEST_SIZE = 150  # calls that are nested in a tensor's size; evaluating them recurses


@dataclass(frozen=True)
class Symbolic:
    """A small integer tensor of sizes, some unknown until run time. Shape arithmetic is done on
    these while importing, and so costs a run nothing."""

    items: Array  # of `Dim`s, each proved or assumed to fit `dtype`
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
    """Ask for concrete shapes once a symbolic size is too long: each op can square its length."""
    for size in sizes:
        if not is_simple(size, most_terms=MOST_SIZES, deepest=DEEPEST_SIZE):
            raise Undecided("a size is too involved to stay symbolic")


def of_sizes(items: Any, dtype: DType = s64) -> Tensor:
    """Integers wrap in their type. Symbolic ones stay so if they can be assumed not to."""
    array = np.array(items, dtype=object)
    low, high = dtype.limits
    wrapped = (
        n if isinstance(n, Sym) else (int(n) - low) % (high - low + 1) + low for n in array.flat
    )
    array = np.array(list(wrapped), dtype=object).reshape(array.shape)
    numbers = (n for item in array.flat for n in _coefficients(item))
    if not all(-(2**63) <= n < 2**63 for n in numbers):
        raise Undecided("its arithmetic on sizes overflows 64 bits")
    unknown = [item for item in array.flat if isinstance(item, Sym)]
    if not unknown:
        return Value.of(convert(array.astype(np.int64), dtype))
    if low == 0 and not all(at_most(0, size) for size in unknown):
        return cast(as_value(of_sizes(array)), dtype)  # may well wrap, so the program computes it
    high = min(high, s64.limits[1])
    for size in unknown:
        if _greatest_magnitude(size) > high:
            may_fit(low, size)
            may_fit(size, high)
    return Symbolic(array, dtype)


def _coefficients(size: Dim) -> list[int]:
    """Those inside floors, minima and maxima too."""
    calls = (atom for atom in atoms_of(size) if isinstance(atom, Call))
    parts = [size, *(side for call in calls for side in (call.left, call.right))]
    return [n for part in parts for n in terms_of(part).values()]


def _greatest_magnitude(size: Dim) -> int:
    """A bound that holds for any inputs that fit in memory."""

    bounds: dict[Atom, int] = {}

    def of_sum(size: Dim) -> int:
        terms = terms_of(size).items()
        return sum(
            abs(factor) * math.prod(map(bounds.__getitem__, atoms)) for atoms, factor in terms
        )

    for atom in sorted(atoms_of(size), key=lambda atom: atom.depth):
        bounds[atom] = (
            max(map(of_sum, (atom.left, atom.right))) if isinstance(atom, Call) else MOST_BYTES
        )
    return of_sum(size)


def are_sizes(tensors: Sequence[Tensor]) -> bool:
    """Whether this is shape arithmetic: some are symbolic, and the rest short constants."""
    values = [tensor for tensor in tensors if isinstance(tensor, Value)]
    known = (v.constant is not None and not v.dtype.is_float and is_short(v.type) for v in values)
    return len(values) < len(tensors) and all(known)


def as_value(tensor: Tensor) -> Value:
    if isinstance(tensor, Value):
        return tensor
    return SizesOp(values=tuple(tensor.items.flat))(dtype=tensor.dtype).reshape(*tensor.items.shape)

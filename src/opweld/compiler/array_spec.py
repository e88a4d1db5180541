"""Bind a caller's arrays to a program's inputs and outputs, whichever library they are from.

Kernels are compiled for one layout of each input and output, in terms of symbolic sizes. Once a
run's sizes are known, each layout becomes an `ArraySpec`. An input that fits its spec is used where
it lies, any other is copied, and outputs are allocated to fit.

A subclass adapts one library's arrays: `NumpySpec` here, and `TensorSpec` in the torch front end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Generic, TypeVar

import numpy as np

from opweld.errors import InvalidError, require
from opweld.ir.graph import Key
from opweld.ir.signature import check_names
from opweld.runtime.arrays import aligned_bytes
from opweld.tensor.dims import Dim, SymbolValues, static
from opweld.tensor.dtypes import Array
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import show

A = TypeVar("A")  # a library's type of array
Spec = TypeVar("Spec", bound="ArraySpec[Any]")

SMALL_BYTES = 4096  # below this, finding an aligned address costs more than it saves


class ArraySpec(ABC, Generic[A]):
    """The shape and strides that an array must have for kernels to use it where it lies.

    Strides are in the unit that the array's library counts them in.
    """

    def __init__(self, shape: Iterable[int], strides: Iterable[int]) -> None:
        self.shape, self.strides = tuple(shape), tuple(strides)

    def has_strides(self, strides: Sequence[int]) -> bool:
        """The stride of an axis with fewer than two elements is never used, and may differ."""
        axes = zip(self.shape, strides, self.strides, strict=True)
        return all(size < 2 or found == wanted for size, found, wanted in axes)

    @abstractmethod
    def fits(self, array: A) -> bool:
        """Whether kernels can use the array without a copy."""

    @abstractmethod
    def allocate(self) -> A:
        """An uninitialised array that fits."""

    @abstractmethod
    def copy_of(self, array: A) -> A:
        """An array that fits, with the values of one that does not."""


@dataclass(frozen=True, kw_only=True)
class Binding(Generic[A, Spec]):
    """The spec of each input and output, for one set of sizes."""

    sizes: SymbolValues
    inputs: dict[Key, Spec]
    outputs: dict[Key, Spec]
    address_of: Callable[[A], int]

    def adopt(self, keys: Iterable[Key], arrays: Iterable[A]) -> list[A]:
        """The inputs with these keys as kernels can read them: each itself, or else a copy."""
        adopted = []
        for key, array in zip(keys, arrays):  # noqa: B905 - strict is slow
            spec = self.inputs[key]
            adopted.append(array if spec.fits(array) else spec.copy_of(array))
        return adopted


class NumpySpec(ArraySpec[Array]):
    """`number` gives the value of a size, and `allocator` aligned memory for so many bytes."""

    def __init__(
        self,
        layout: Layout,
        number: Callable[[Dim], int] = static,
        allocator: Callable[[int], Array] = aligned_bytes,
    ) -> None:
        self.dtype, self._allocator = layout.dtype.numpy, allocator
        itemsize = self.dtype.itemsize
        super().__init__(map(number, layout.shape), [number(n) * itemsize for n in layout.strides])
        self.nbytes = 0 if 0 in self.shape else number(layout.span) * itemsize
        self._row_major = layout.is_row_major

    def fits(self, array: Array) -> bool:
        return array.flags.c_contiguous if self._row_major else self.has_strides(array.strides)

    def allocate(self) -> Array:
        if self._row_major and self.nbytes < SMALL_BYTES:
            return np.empty(self.shape, self.dtype)
        return self.view(self._allocator(self.nbytes))

    def view(self, memory: Array) -> Array:
        """An array that fits, over these contiguous bytes."""
        strides = None if self._row_major else self.strides
        return np.ndarray(self.shape, self.dtype, memory, 0, strides)

    def copy_of(self, array: Array) -> Array:
        copy = self.allocate()
        copy[...] = array
        if not self._row_major and copy.tobytes() != array.tobytes():
            raise InvalidError(
                f"an input is declared with byte strides {show(self.strides)}, which repeat "
                "elements, but the array's elements differ"
            )
        return copy


def check_output(key: Key, array: object, like: NumpySpec | Array) -> None:
    """Refuse an array of `out` that cannot take the result, even by a copy."""
    if not isinstance(array, np.ndarray):
        found = f"a {type(array).__name__}"
    elif array.shape != like.shape or array.dtype != like.dtype:
        found = f"{array.dtype}{show(array.shape)}"
    elif not array.flags.writeable:
        found = "read-only"
    else:
        return
    wanted = f"a writable {like.dtype}{show(like.shape)} array"
    raise InvalidError(f"out[{key!r}] is {found}; it must be {wanted}")


def check_output_names(out: Mapping[Key, Array], outputs: Mapping[Key, object]) -> None:
    require(isinstance(out, Mapping), "out must be a dict from output names to arrays")
    check_names(out, outputs, "output")


def check_apart(out: Mapping[Key, Array]) -> None:
    """Refuse outputs that overlap. Views that interleave, such as one array's columns, are fine."""
    for (first, a), (second, b) in combinations(out.items(), 2):
        if np.shares_memory(a, b):
            raise InvalidError(f"out[{first!r}] and out[{second!r}] overlap; give each its own")

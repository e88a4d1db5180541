"""The caller's arrays, as a program reads and writes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.errors import InvalidError
from opweld.ir.graph import Key
from opweld.runtime.arrays import aligned_bytes
from opweld.tensor.dims import SymbolValues, resolve
from opweld.tensor.dtypes import Array
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import show

SMALL_BYTES = 4096  # below this, finding an aligned address costs more than it saves


@dataclass(frozen=True)
class Form:
    """What an array must be like for kernels to use it where it lies."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]  # in bytes
    nbytes: int
    row_major: bool

    @classmethod
    def of(cls, layout: Layout, sizes: SymbolValues) -> "Form":
        shape = tuple(resolve(size, sizes.__getitem__) for size in layout.shape)
        item = layout.dtype.numpy.itemsize
        strides = tuple(resolve(stride, sizes.__getitem__) * item for stride in layout.strides)
        nbytes = 0 if 0 in shape else resolve(layout.span, sizes.__getitem__) * item
        return cls(
            shape, layout.dtype.numpy, strides, nbytes, layout == Layout(layout.shape, layout.dtype)
        )

    def fits(self, array: Array) -> bool:
        if self.row_major:
            return array.flags.c_contiguous
        return all(
            n < 2 or a == b for n, a, b in zip(self.shape, array.strides, self.strides, strict=True)
        )

    def allocate(self, source: Callable[[int], Array] = aligned_bytes) -> Array:
        if self.row_major and self.nbytes < SMALL_BYTES:
            return np.empty(self.shape, self.dtype)
        strides = None if self.row_major else self.strides
        return np.ndarray(self.shape, self.dtype, source(self.nbytes), 0, strides)

    def copy_of(self, array: Array) -> Array:
        copy = self.allocate()
        copy[...] = array
        if not self.row_major and copy.tobytes() != array.tobytes():
            raise InvalidError(
                f"an input is declared with byte strides {show(self.strides)}, which repeat "
                "elements, but the array's elements differ"
            )
        return copy

    def check_output(self, key: Key, array: object) -> None:
        """Refuse an array of `out` that cannot take the result, even by a copy."""
        if not isinstance(array, np.ndarray):
            found = f"a {type(array).__name__}"
        elif array.shape != self.shape or array.dtype != self.dtype:
            found = f"{array.dtype}{show(array.shape)}"
        elif not array.flags.writeable:
            found = "read-only"
        else:
            return
        wanted = f"a writable {self.dtype}{show(self.shape)} array"
        raise InvalidError(f"out[{key!r}] is {found}; it must be {wanted}")

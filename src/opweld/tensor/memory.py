"""Memory as the compiler sees it: buffers without addresses, and tensors placed in them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import Array, DType, as_dtype
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import MOST_BYTES


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of bytes.

    A `temporary` lives in the arena, an `external` one is the caller's, and a `constant` holds
    `data`. A kernel sets a `fault` to report the bad input that `label` describes. A buffer of
    no stated size may be as large as any.
    """

    role: Literal["temporary", "external", "constant", "fault"]
    nbytes: Dim = MOST_BYTES
    data: Array | None = None
    label: str = ""

    @classmethod
    def fault(cls, label: str) -> Buffer:
        return cls("fault", 1, label=label)


@dataclass(frozen=True)
class TensorView:
    """A tensor in a buffer, like MLIR's memref."""

    buffer: Buffer
    layout: Layout

    @classmethod
    def temporary(cls, layout: Layout, slack: int = 0) -> TensorView:
        """With `slack` bytes after it. Kernels hold 4-bit values one to a byte, as arrays do."""
        return cls(Buffer("temporary", layout.span * layout.dtype.numpy.itemsize + slack), layout)

    @classmethod
    def external(cls, layout: Layout) -> TensorView:
        return cls(Buffer("external", layout.span * layout.dtype.numpy.itemsize), layout)

    @classmethod
    def constant(cls, array: Array) -> TensorView:
        """The array where it lies, if its strides allow."""
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = np.ascontiguousarray(array)
        strides = [stride // array.itemsize for stride in array.strides]
        layout = Layout(array.shape, as_dtype(array.dtype), strides=strides)
        assert isinstance(layout.span, int)
        raw = array.view(f"u{array.itemsize}")
        flat = as_strided(raw, (layout.span,), (array.itemsize,)).view(array.dtype)
        return cls(Buffer("constant", flat.nbytes, flat), layout)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def array(self) -> Array | None:
        """The elements, if they are constant, strided, and placed by numbers that are known."""
        data, layout = self.buffer.data, self.layout
        if data is None or not layout.is_strided:
            return None
        numbers: list[Any] = [layout.offset, *layout.shape, *layout.strides]
        if not all(isinstance(number, int) for number in numbers):
            return None
        start, *shape = numbers[: layout.rank + 1]
        strides = [stride * data.itemsize for stride in numbers[layout.rank + 1 :]]
        return as_strided(data[start:], shape, strides, writeable=False)

    def viewed(self, layout: Layout) -> TensorView:
        return TensorView(self.buffer, layout)

    def transposed(self, order: tuple[int, ...]) -> TensorView:
        return self.viewed(self.layout.transposed(order))

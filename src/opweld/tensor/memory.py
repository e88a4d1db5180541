"""Memory as the compiler sees it: buffers without addresses, and tensors placed in them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opweld.tensor.dims import Dim, Shape, estimate
from opweld.tensor.dtypes import Array, DType, as_dtype
from opweld.tensor.layout import Layout


@dataclass(eq=False)
class Buffer:
    """A run of bytes.

    A `temporary` lives in the arena, an `external` one is the caller's, and a `constant` holds
    `data`. A kernel sets a `fault` to report the bad input that `label` describes.
    """

    role: Literal["temporary", "external", "constant", "fault"]
    nbytes: Dim = 0
    data: Array | None = None
    label: str = ""


@dataclass(frozen=True)
class Place:
    """A tensor in a buffer."""

    buffer: Buffer
    layout: Layout

    @classmethod
    def temporary(cls, layout: Layout) -> Place:
        """Kernels hold 4-bit values one to a byte, as arrays do."""
        return cls(Buffer("temporary", layout.span * layout.dtype.numpy.itemsize), layout)

    @classmethod
    def constant(cls, array: Array) -> Place:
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
    def array(self) -> Array:
        """A view of a strided constant."""
        data, layout = self.buffer.data, self.layout
        assert data is not None
        shape, strides = ([estimate(n) for n in dims] for dims in (layout.shape, layout.strides))
        start = data[estimate(layout.offset) :]
        return as_strided(start, shape, [n * data.itemsize for n in strides], writeable=False)

    def viewed(self, layout: Layout) -> Place:
        return Place(self.buffer, layout)

    def transposed(self, order: tuple[int, ...]) -> Place:
        return self.viewed(self.layout.transposed(order))

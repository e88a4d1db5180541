"""The caller's data for one port, as the array that a program reads or writes.

A program binds strided arrays by itself (`compiler/array_spec.py`). This adds oneDNN's flat
buffers: one whose layout has strides is viewed as an array, and a blocked one is reordered.
"""

from typing import Any

import numpy as np

from opweld.compiler.array_spec import NumpySpec
from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.bounds import too_large
from opweld.ir.signature import as_array
from opweld.jit.target import host
from opweld.kernels.reorder.plan import plan_reorder
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.schedule import Schedule
from opweld.tensor.dtypes import Array
from opweld.tensor.layout import Layout
from opweld.tensor.logical import LogicalTensor
from opweld.tensor.memory import TensorView
from opweld.tensor.shapes import MOST_BYTES, show


def is_flat(tensor: LogicalTensor) -> bool:
    """Whether no array of its shape can hold it, so that its data is a flat buffer."""
    if tensor.layout_type != "opaque":
        return False
    layout = tensor.layout
    return not layout.is_strided or layout.offset != 0 or layout.extras != ()


class PortBuffer:
    """`flat` says that the data is a flat buffer, which is reordered to or from row-major."""

    def __init__(self, tensor: LogicalTensor, threads: int, written: bool) -> None:
        self.tensor, self.flat, self._dtype = tensor, is_flat(tensor), tensor.layout.dtype
        if self.flat:
            layout = tensor.layout
            if layout.extras != () or layout.dtype.bits < 8:
                raise UnsupportedError(f"a partition cannot use the layout {layout}")
            if tensor.nbytes > MOST_BYTES:
                raise too_large(f"'{tensor}'", tensor.nbytes)
            plain = Layout(layout.shape, layout.dtype)
            self._spec = NumpySpec(plain)
            sides = (plain, layout) if written else (layout, plain)
            src, dst = map(TensorView.external, sides)
            kernel = plan_reorder(src, dst, host())
            self._reorder = Schedule([kernel], [src.buffer, dst.buffer], host(), threads)
        elif tensor.layout_type == "opaque":
            self._spec = NumpySpec(tensor.layout)

    def read(self, given: Any) -> Array:
        """The caller's input, as the array that the program takes."""
        tensor = self.tensor
        if tensor.layout_type == "opaque" and (self.flat or np.shape(given) != tensor.shape):
            given = self._in_buffer(given)
        if self.flat:
            plain = np.empty(self._spec.shape, self._spec.dtype)
            self._reorder.run([address_of(given), address_of(plain)], {})
            return plain
        array = as_array(tensor.id, given, self._dtype)
        if array.shape != tensor.shape:
            found = f"input {tensor.id} has shape {show(array.shape)}"
            raise InvalidError(f"{found}, but was compiled as {tensor.type}")
        return array

    def target(self, given: Any) -> Array:
        """The memory that the caller wants an output in."""
        array = self._shared(given)
        require(array.flags.writeable, f"the array for output {self.tensor.id} is read-only")
        if self.tensor.layout_type == "opaque" and (self.flat or array.shape != self.tensor.shape):
            return self._in_buffer(array)
        return array

    def write(self, result: Array, target: Array | None) -> Array:
        """What the program computed, in the port's layout."""
        if not self.flat:
            return result
        if target is None:
            target = aligned_bytes(self.tensor.nbytes).view(self._dtype.numpy)
        self._reorder.run([address_of(result), address_of(target)], {})
        return target

    def _shared(self, given: Any) -> Array:
        try:
            return given if isinstance(given, np.ndarray) else np.from_dlpack(given)
        except (AttributeError, TypeError, ValueError, RuntimeError, BufferError) as error:
            raise InvalidError(f"tensor {self.tensor.id} needs an array: {error}") from None

    def _in_buffer(self, given: Any) -> Array:
        """A flat buffer, viewed with the tensor's strides if it has any."""
        buffer, layout, dtype = self._shared(given), self.tensor.layout, self._dtype.numpy
        with blaming(self.tensor):
            flat = buffer.ndim == 1 and buffer.flags.c_contiguous and layout.dtype.bits >= 8
            require(flat, f"an array of shape {show(buffer.shape)} is not a flat buffer for it")
            require(buffer.dtype in (dtype, np.uint8), f"its buffer cannot hold {buffer.dtype}")
            needed = self.tensor.nbytes
            require(buffer.nbytes >= needed, f"it needs {needed} bytes, not {buffer.nbytes}")
        return buffer if self.flat else self._spec.view(buffer.view(np.uint8))

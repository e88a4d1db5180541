"""The caller's data for one port, as the array that a program reads or writes.

A program binds strided arrays by itself (`compiler/array_spec.py`). This adds oneDNN's flat
buffers: one whose layout has strides is viewed as an array, a blocked one is reordered, and one
of 4-bit values is unpacked.
"""

from typing import Any

import numpy as np

from opweld.compiler.array_spec import NumpySpec, check_output
from opweld.errors import InvalidError, UnsupportedError, blaming, require
from opweld.frontends.bounds import too_large
from opweld.frontends.onednn.execution.int4 import Int4Converter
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
        self._int4 = Int4Converter(tensor.nbytes, threads) if self._dtype.bits == 4 else None
        if self.flat:
            layout = tensor.layout
            if layout.extras != ():
                raise UnsupportedError(f"a partition cannot use the layout {layout}")
            if tensor.nbytes > MOST_BYTES:
                raise too_large(f"'{tensor}'", tensor.nbytes)
            plain = Layout(layout.shape, layout.dtype)
            self._spec = NumpySpec(plain)
            sides = (plain, layout) if written else (layout, plain)
            src, dst = map(TensorView.external, sides)
            kernel = plan_reorder(src, dst, host())
            self._reorder = Schedule([kernel], [src.buffer, dst.buffer], host(), threads)
        elif tensor.layout_type == "opaque" or self._int4:
            self._spec = NumpySpec(tensor.layout)

    def read(self, given: Any) -> Array:
        """The caller's input, checked. `elements` makes it the array that the program takes."""
        tensor = self.tensor
        if self._int4 and (packed := self._packed(given)) is not None:
            return packed
        if tensor.layout_type == "opaque" and (self.flat or np.shape(given) != tensor.shape):
            return self._in_buffer(given)
        array = as_array(tensor.id, given, self._dtype)
        if array.shape != tensor.shape:
            found = f"input {tensor.id} has shape {show(array.shape)}"
            raise InvalidError(f"{found}, but was compiled as {tensor.type}")
        return array

    def is_direct(self, data: Array) -> bool:
        """Whether the program can use what `read` or `target` has returned as it is."""
        return not self.flat and not (self._int4 and data.dtype == np.uint8)

    def elements(self, data: Array) -> Array:
        if self.is_direct(data):
            return data
        memory = self._int4.unpacked(data) if self._int4 else data
        if not self.flat:
            return self._spec.view(memory)
        plain = np.empty(self._spec.shape, self._spec.dtype)
        self._reorder.run([address_of(memory), address_of(plain)], {})
        return plain

    def target(self, given: Any) -> Array:
        """The memory that the caller wants an output in."""
        array = self._shared(given)
        require(array.flags.writeable, f"the array for output {self.tensor.id} is read-only")
        if self._int4:
            if (packed := self._packed(array)) is not None:
                return packed
            check_output(self.tensor.id, array, self._spec)
            return array
        if self.tensor.layout_type == "opaque" and (self.flat or array.shape != self.tensor.shape):
            return self._in_buffer(array)
        return array

    def write(self, result: Array, target: Array | None) -> Array:
        """What the program computed, in the port's layout."""
        if target is None and self.flat:
            target = aligned_bytes(self.tensor.nbytes)
            target = target if self._int4 else target.view(self._dtype.numpy)
        if target is None or self.is_direct(target):
            return result
        # The old values are unpacked too, since a gap may share a byte with an element.
        memory = self._int4.unpacked(target) if self._int4 else target
        if self.flat:
            self._reorder.run([address_of(result), address_of(memory)], {})
        else:
            self._spec.view(memory)[...] = result
        if self._int4:
            self._int4.pack(memory, target)
        return target

    def _packed(self, given: Any) -> Array | None:
        """The bytes of a 4-bit tensor, or None if it is given with one element to each entry."""
        tensor = self.tensor
        is_shaped = not self.flat and np.shape(given) == tensor.shape
        if is_shaped and not self._is_packed_vector(given):
            return None
        if not self.flat and not hasattr(given, "__dlpack__"):
            return None
        buffer = self._shared(given)
        is_bytes = buffer.dtype == np.uint8 and buffer.flags.c_contiguous
        if not is_bytes or buffer.size != tensor.nbytes:
            wanted = f"{tensor.nbytes} contiguous bytes of uint8, two values to a byte"
            other = "" if self.flat else f", or an array of shape {show(tensor.layout.shape)}"
            found = f"{buffer.dtype}{show(buffer.shape)}"
            raise InvalidError(f"'{tensor}' is given as {found}; it needs {wanted}{other}")
        return buffer.reshape(-1)

    def _is_packed_vector(self, given: Any) -> bool:
        """Whether an array of the tensor's shape is its packed buffer too, as with gaps it can be.

        Up to a stride of 2, each byte's low half is one value, so both readings agree.
        """
        layout = self.tensor.layout
        is_bytes = str(getattr(given, "dtype", "")).endswith("uint8")
        if not is_bytes or layout.shape != (self.tensor.nbytes,):
            return False
        require(
            self.tensor.nbytes < 2 or layout.locate((1,)) == 2,
            f"the uint8 array for '{self.tensor}' could be packed or not; "
            f"give packed bytes in shape [1, {self.tensor.nbytes}], or values in another type",
        )
        return bool(self._shared(given).flags.c_contiguous)

    def _shared(self, given: Any) -> Array:
        try:
            return given if isinstance(given, np.ndarray) else np.from_dlpack(given)
        except (AttributeError, TypeError, ValueError, RuntimeError, BufferError) as error:
            raise InvalidError(f"tensor {self.tensor.id} needs an array: {error}") from None

    def _in_buffer(self, given: Any) -> Array:
        """A flat buffer, viewed with the tensor's strides if it has any."""
        buffer, dtype = self._shared(given), self._dtype.numpy
        with blaming(self.tensor):
            flat = buffer.ndim == 1 and buffer.flags.c_contiguous
            require(flat, f"an array of shape {show(buffer.shape)} is not a flat buffer for it")
            require(buffer.dtype in (dtype, np.uint8), f"its buffer cannot hold {buffer.dtype}")
            needed = self.tensor.nbytes
            require(buffer.nbytes >= needed, f"it needs {needed} bytes, not {buffer.nbytes}")
        return buffer if self.flat else self._spec.view(buffer.view(np.uint8))

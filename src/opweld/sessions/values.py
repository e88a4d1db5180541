"""`OrtValue` and I/O binding. All memory is the CPU's, so a value is a NumPy array."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opweld.frontends.declaration import ELEMENT_CODES, type_name
from opweld.ir.graph import TensorType
from opweld.ir.text import string
from opweld.sessions.errors import InvalidArgument
from opweld.tensor.dtypes import Array, as_dtype

_TEXT_CODE = 8  # ONNX's number for strings


class OrtValue:
    """It shares the memory of the array that it is made from. It may hold a sequence too."""

    def __init__(self, held: Any) -> None:
        self.held = held

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(_numpy_type(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _check_device(device_type)
        return cls(np.zeros(shape, _numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not self.is_tensor():
            raise InvalidArgument("this value is not a tensor, so it has no array")
        array: Array = self.held
        return array

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_name(TensorType(string if self._is_text else as_dtype(self.numpy().dtype), ()))

    def element_type(self) -> int:
        return _TEXT_CODE if self._is_text else ELEMENT_CODES[as_dtype(self.numpy().dtype).name]

    @property
    def _is_text(self) -> bool:
        return self.numpy().dtype.kind in "OSU"

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self.held is not None

    def is_tensor(self) -> bool:
        return isinstance(self.held, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.held, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        array, own = np.asarray(unwrapped(data)), self.numpy()
        if (array.dtype, array.size) != (own.dtype, own.size):
            found = f"{array.dtype}{list(array.shape)} cannot replace {own.dtype}{list(own.shape)}"
            raise InvalidArgument(f"{found}; they need one type and size")
        own[...] = array.reshape(own.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


class IOBinding:
    """An output that is bound to no memory gets new memory in each run."""

    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Array | None] = {}
        self.results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self.inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue.held

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self.outputs[name] = None
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output {name!r} has a pointer, so it needs a type and a shape")
        else:
            self.outputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return list(self.results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.held.copy() for value in self.results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results = []

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs


def unwrapped(value: Any) -> Any:
    return value.held if isinstance(value, OrtValue) else value


def _check_device(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise InvalidArgument(f"the device is {device_type!r}, but opweld runs on the CPU")


def _numpy_type(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or from ONNX's number for one."""
    if not isinstance(element_type, int):
        with suppress(TypeError):
            dtype: np.dtype[Any] = np.dtype(element_type)
            return dtype
    for name, code in ELEMENT_CODES.items():
        if code == element_type:
            return as_dtype(name).numpy
    raise InvalidArgument(f"the element type {element_type} is not supported")


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The caller answers for the memory, as in ONNX Runtime."""
    dtype = _numpy_type(element_type)
    nbytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (nbytes and not address):
        raise InvalidArgument(f"no tensor of shape {list(shape)} can lie at address {address}")
    memory: Any = (ctypes.c_char * nbytes).from_address(address) if nbytes else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)

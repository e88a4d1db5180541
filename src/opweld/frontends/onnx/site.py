"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from opweld.errors import InvalidError, UnsupportedError, require
from opweld.frontends.lowering.tensors import axis_of as axis_of
from opweld.ir.graph import TensorType, Value
from opweld.ops.creation import Sizes as SizesOp
from opweld.tensor.dims import Dim, Sym
from opweld.tensor.dtypes import Array, DType, s64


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
Converter: TypeAlias = Callable[["Site"], Tensor | Sequence[Tensor | None]]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
_ABSENT: Any = object()


def converts(*op_types: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def of_sizes(items: Any, dtype: DType = s64) -> Tensor:
    array = np.array(items, dtype=object)
    if any(isinstance(item, Sym) for item in array.flat):
        return Symbolic(array, dtype)
    return Value.of(array.astype(dtype.numpy))


def as_value(tensor: Tensor) -> Value:
    if isinstance(tensor, Value):
        return tensor
    return SizesOp(values=tuple(tensor.items.flat))(dtype=tensor.dtype).reshape(*tensor.items.shape)


@dataclass(frozen=True)
class Site:
    op_type: str
    opset: int
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    output_count: int
    inline: Callable[[Any, Sequence[Tensor]], list[Tensor]]  # converts a subgraph on these inputs

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def tensor(self, index: int) -> Tensor:
        found = self.inputs[index] if self.has(index) else None
        if found is None:
            raise InvalidError(f"input {index} is missing")
        return found

    def __getitem__(self, index: int) -> Value:
        return as_value(self.tensor(index))

    def optional(self, index: int) -> Value | None:
        return self[index] if self.has(index) else None

    @property
    def values(self) -> list[Value]:
        return [self[index] for index in range(len(self.inputs)) if self.has(index)]

    def attribute(self, name: str, default: Any = _ABSENT) -> Any:
        value = self.attributes.get(name, default)
        require(value is not _ABSENT, f"attribute {name} is missing")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.attribute(name, default))

    def refuse(self, why: str) -> NoReturn:
        raise UnsupportedError(why)

    def fixed(self, size: Dim) -> int:
        """A size that cannot stay symbolic. If it is, each input shape gets its own program."""
        if isinstance(size, Sym):
            raise Undecided(f"the size {size} must be known while compiling")
        return size

    def known(self, index: int) -> Array:
        """An input that decides a shape, so its contents must be known while compiling."""
        tensor = self.tensor(index)
        if isinstance(tensor, Symbolic):
            return tensor.items
        if tensor.constant is None:
            raise Undecided(f"input {index} must be known while compiling", tensor)
        return tensor.constant.astype(tensor.dtype.wide.numpy).astype(object)

    def sizes(self, index: int, attribute: str = "", default: Any = _ABSENT) -> list[Dim]:
        """A list that newer opsets take as an input and older ones as an attribute."""
        if self.has(index) or not attribute:
            return (
                list(self.known(index).flat) if self.has(index) or default is _ABSENT else default
            )
        found: list[Dim] = self.attribute(attribute, default)
        return found

    def ints(self, index: int, attribute: str = "", default: Any = _ABSENT) -> list[int]:
        found: list[Any] = self.sizes(index, attribute, default)
        if any(isinstance(size, Sym) for size in found or ()):
            raise Undecided(f"input {index} must be known while compiling")
        return found

    @property
    def is_symbolic(self) -> bool:
        """Whether this is shape arithmetic: some inputs are symbolic, and the rest constant."""
        given = [tensor for tensor in self.inputs if tensor is not None]
        known = all(isinstance(tensor, Symbolic) or tensor.constant is not None for tensor in given)
        return known and any(isinstance(tensor, Symbolic) for tensor in given)

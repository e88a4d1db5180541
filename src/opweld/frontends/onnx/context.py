"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeAlias, TypeVar

import numpy as np

from opweld.control.builder import BlockBuilder
from opweld.control.sizes import constant_parts, is_short, one_size, sizes_in
from opweld.control.statements import DrawKey
from opweld.errors import InvalidError, UnsupportedError, require
from opweld.frontends.decompositions.tensors import pick
from opweld.frontends.onnx.symbolic import Symbolic, Tensor, Undecided, are_sizes, as_value
from opweld.ir.containers import Container
from opweld.ir.graph import TensorType, Value
from opweld.tensor.dims import Dim, Sym, is_computed
from opweld.tensor.dtypes import Array, s64
from opweld.tensor.shapes import may_equal

MOST_KNOWN = 1 << 16  # elements of an input that decides a shape, such as the parts of a Split

Converter: TypeAlias = Callable[["NodeContext"], Tensor | Sequence[Tensor | None]]
C = TypeVar("C", bound=Converter)
T = TypeVar("T")

CONVERTERS: dict[str, Converter] = {}
_ABSENT: Any = object()


def converts(*op_types: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class Subgraphs(Protocol):
    @property
    def repeats(self) -> int:
        """How often the unrolled scans around the node convert it."""

    def convert(
        self, graph: Any, inputs: Sequence[Tensor], builder: BlockBuilder, times: int = 1
    ) -> list[Tensor]:
        """A subgraph's outputs for these inputs. `times` is how often the caller will do this."""


@dataclass(frozen=True, kw_only=True)
class NodeContext:
    """A node's inputs and attributes, with accessors that check them. `context[i]` is input i."""

    op_type: str
    opset: int
    opsets: Mapping[str, int]  # of every domain
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    output_count: int
    builder: BlockBuilder
    subgraphs: Subgraphs

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def any(self, index: int) -> Tensor:
        """An input that may be a sequence or an optional."""
        found = self.inputs[index] if self.has(index) else None
        if found is None:
            raise InvalidError(f"input {index} is missing")
        return found

    def tensor(self, index: int) -> Tensor:
        if isinstance((found := self.any(index)).type, Container):
            raise InvalidError(f"input {index} is a {found.type}; it must be a tensor")
        return found

    def __getitem__(self, index: int) -> Value:
        return as_value(self.tensor(index))

    def ranked(self, index: int, *ranks: int) -> Value:
        """An input that must have one of these ranks."""
        if (found := self[index]).rank not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise InvalidError(f"input {index} is {found.type}; its rank must be {wanted}")
        return found

    def at_least(self, index: int, rank: int) -> Value:
        if (found := self[index]).rank < rank:
            raise InvalidError(f"input {index} is {found.type}; its rank must be {rank} or more")
        return found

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
        """Runtimes disagree on what other numbers mean."""
        return self.choice(name, {0: False, 1: True}, default)

    def count(self, name: str, default: Any = _ABSENT) -> int:
        value: int = self.attribute(name, default)
        require(value > 0, f"attribute {name} is {value}; it must be positive")
        return value

    def choice(self, name: str, options: Mapping[Any, T], default: Any = _ABSENT) -> T:
        """What the attribute's value stands for."""
        if (value := self.attribute(name, default)) not in options:
            listed = ", ".join(map(repr, options))
            raise InvalidError(f"attribute {name} is {value!r}; it must be one of {listed}")
        return options[value]

    def word(self, name: str, words: Iterable[str], default: Any = _ABSENT) -> Any:
        """An attribute that must be one of these."""
        return self.choice(name, {word: word for word in words}, default)

    def refuse(self, why: str) -> NoReturn:
        raise UnsupportedError(why)

    def fixed(self, size: Dim) -> int:
        """A size that cannot stay symbolic. If it is, each of its values gets its own program."""
        if isinstance(size, Sym):
            raise Undecided(f"the size {size} must be known while compiling")
        return size

    def known(self, index: int) -> Array:
        """An input's elements: floats, or else `Dim`s, which may be computed and of any sign."""
        tensor = self.tensor(index)
        if isinstance(tensor, Symbolic):
            return tensor.items
        size = tensor.type.size
        if isinstance(size, Sym) or (tensor.constant is None and tensor.dtype.is_float):
            raise Undecided(f"input {index} must be known while compiling", tensor)
        require(size <= MOST_KNOWN, f"input {index} is {tensor.type}, far too long")
        if tensor.constant is None:
            return sizes_in(self.builder, tensor)
        return tensor.constant.astype(tensor.dtype.wide.numpy).astype(object)

    def sizes(self, index: int, attribute: str = "", default: Any = _ABSENT) -> list[Dim]:
        """A list that newer opsets take as an input and older ones as an attribute."""
        if self.has(index) or (not attribute and default is _ABSENT):
            return list(self.known(index).flat)
        found: list[Dim] = self.attribute(attribute, default)
        return found

    def ints(self, index: int, attribute: str = "", default: Any = _ABSENT) -> list[int]:
        """As `sizes`, for axes and other numbers that code is generated for."""
        found: list[Any] = self.sizes(index, attribute, default)
        if any(isinstance(size, Sym) for size in found or ()):
            computed = self[index] if any(map(is_computed, found)) else None
            raise Undecided(f"input {index} must be known while compiling", computed)
        return found

    def floats(self, index: int) -> list[float | Value]:
        """A short list, each entry a number if it is the same in every run, and else a scalar."""
        flat = self[index].reshape(self.fixed(self[index].type.size))
        require(is_short(flat.type), f"input {index} is {flat.type}, far too long")
        parts = enumerate(constant_parts(flat))
        return [pick(flat, 0, at) if part is None else float(part) for at, part in parts]

    def float_of(self, scalar: Value) -> float | Value:
        """The number, if it is the same in every run."""
        part = constant_parts(scalar).item()
        return scalar if part is None else float(part)

    def size(self, index: int, default: Any = _ABSENT) -> Dim:
        """An input that holds one number."""
        if not self.has(index) and default is not _ABSENT:
            found: Dim = default
            return found
        tensor = self.tensor(index).type
        require(may_equal(tensor.size, 1), f"input {index} is {tensor}; it must be one number")
        if isinstance(tensor.size, Sym) and not tensor.dtype.is_float:
            return one_size(self.builder, self[index])
        return self.sizes(index)[0]

    def number(self, index: int, default: Any = _ABSENT) -> int:
        size = self.size(index, default)
        return self.ints(index)[0] if self.has(index) and is_computed(size) else self.fixed(size)

    def extent(self, count: Value) -> Dim:
        """A size that equals an integer which the program computes, and which is not negative."""
        return one_size(self.builder, count, nonnegative=True)

    def random_key(self, seed: float | None = None) -> Value:
        """Three integers that differ for each draw. `seed` is the node's own, if it has one."""
        bits = None if seed is None else int(np.float32(seed).view(np.uint32))
        return self.builder.emit(DrawKey(seed=bits), [], [TensorType(s64, (3,))])[0]

    @property
    def is_symbolic(self) -> bool:
        return are_sizes([tensor for tensor in self.inputs if tensor is not None])

"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

from opweld.errors import InvalidError, UnsupportedError, require
from opweld.frontends.onnx.symbolic import Symbolic, Tensor, Undecided, are_sizes, as_value
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, Sym
from opweld.tensor.dtypes import Array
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


@dataclass(frozen=True, kw_only=True)
class NodeContext:
    """A node's inputs and attributes, with accessors that check them. `context[i]` is input i."""

    op_type: str
    opset: int
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    output_count: int
    # Converts a subgraph on the given inputs. The number is how often its caller will do that.
    inline: Callable[[Any, Sequence[Tensor], int], list[Tensor]]
    repeats: int  # how often the scans around it convert this node

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def tensor(self, index: int) -> Tensor:
        found = self.inputs[index] if self.has(index) else None
        if found is None:
            raise InvalidError(f"input {index} is missing")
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
        require(tensor.constant.size <= MOST_KNOWN, f"input {index} is {tensor.type}, far too long")
        return tensor.constant.astype(tensor.dtype.wide.numpy).astype(object)

    def sizes(self, index: int, attribute: str = "", default: Any = _ABSENT) -> list[Dim]:
        """A list that newer opsets take as an input and older ones as an attribute."""
        if self.has(index) or (not attribute and default is _ABSENT):
            return list(self.known(index).flat)
        found: list[Dim] = self.attribute(attribute, default)
        return found

    def ints(self, index: int, attribute: str = "", default: Any = _ABSENT) -> list[int]:
        found: list[Any] = self.sizes(index, attribute, default)
        if any(isinstance(size, Sym) for size in found or ()):
            raise Undecided(f"input {index} must be known while compiling")
        return found

    def size(self, index: int, default: Any = _ABSENT) -> Dim:
        """An input that holds one number."""
        if not self.has(index) and default is not _ABSENT:
            found: Dim = default
            return found
        tensor = self.tensor(index).type
        require(may_equal(tensor.size, 1), f"input {index} is {tensor}; it must be one number")
        return self.sizes(index)[0]

    def number(self, index: int, default: Any = _ABSENT) -> int:
        return self.fixed(self.size(index, default))

    @property
    def is_symbolic(self) -> bool:
        return are_sizes([tensor for tensor in self.inputs if tensor is not None])

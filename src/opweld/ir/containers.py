"""Sequences and optionals. At run time a sequence is a tuple of arrays, and an absent value None.

No op of a graph takes them; only the statements of a block do.
"""

from dataclasses import dataclass

from opweld.ir.graph import TensorType
from opweld.tensor.dims import Shape, Symbol

VARIES = Symbol("?")  # a size that may differ between elements, branches or iterations
ANY_RANK: Shape = (Symbol("..."),)
NO_ELEMENTS: Shape = (Symbol("empty"),)


@dataclass(frozen=True, repr=False)
class Container(TensorType):
    """The number type and the shape are those of its elements."""

    is_sequence: bool = True
    is_optional: bool = False

    def __repr__(self) -> str:
        held = repr(TensorType(self.dtype, self.shape))
        held = f"sequence of {held}" if self.is_sequence else held
        return f"optional {held}" if self.is_optional else held


def contained(element: TensorType, is_sequence: bool, is_optional: bool = False) -> TensorType:
    if is_sequence or is_optional:
        return Container(element.dtype, element.shape, is_sequence, is_optional)
    return TensorType(element.dtype, element.shape)


def is_sequence(kind: TensorType) -> bool:
    return isinstance(kind, Container) and kind.is_sequence


def is_optional(kind: TensorType) -> bool:
    return isinstance(kind, Container) and kind.is_optional


def common_type(a: TensorType, b: TensorType) -> TensorType | None:
    """The most exact type that covers both, if there is one. A tensor has only one rank."""
    if a.dtype is not b.dtype or is_sequence(a) != is_sequence(b):
        return None
    if NO_ELEMENTS in (a.shape, b.shape):
        shape = b.shape if a.shape == NO_ELEMENTS else a.shape
    elif a.rank != b.rank or ANY_RANK in (a.shape, b.shape):
        shape = ANY_RANK
    else:
        shape = tuple(m if m == n else VARIES for m, n in zip(a.shape, b.shape, strict=True))
    both = contained(TensorType(a.dtype, shape), is_sequence(a), is_optional(a) or is_optional(b))
    return both if isinstance(both, Container) or shape != ANY_RANK else None

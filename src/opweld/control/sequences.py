"""The statements on sequences and optionals. They move whole arrays, and compute nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opweld.control.blocks import Environment, HostOp
from opweld.errors import InvalidError, require
from opweld.ir.graph import Value
from opweld.runtime.arrays import aligned_bytes
from opweld.tensor.dtypes import Array
from opweld.tensor.shapes import show

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class KnownSequence(Value):
    """A sequence whose elements are known while importing, so that it costs a run nothing."""

    items: tuple[Value, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class OnContainers(HostOp):
    """One of the functions below, on the operands and then the `attributes`."""

    function: Callable[..., Any]
    attributes: tuple[object, ...] = ()

    @property
    def kind(self) -> str:
        return self.function.__name__.title().replace("_", "")

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        return (self.function(*operands, *self.attributes),)


def make_sequence(*items: Array) -> tuple[Array, ...]:
    return items


def sequence_length(items: Sequence[object]) -> Array:
    return np.array(len(items), np.int64)


def sequence_at(items: Sequence[T], position: Array) -> T:
    return items[_index(position, len(items), len(items) - 1)]


def sequence_insert(items: tuple[T, ...], item: T, position: Array | None = None) -> tuple[T, ...]:
    at = len(items) if position is None else _index(position, len(items), len(items))
    return (*items[:at], item, *items[at:])


def sequence_erase(items: tuple[T, ...], position: Array | None = None) -> tuple[T, ...]:
    at = _index(np.array(-1) if position is None else position, len(items), len(items) - 1)
    return items[:at] + items[at + 1 :]


def concat_sequence(items: Sequence[Array], axis: int, new_axis: bool) -> Array:
    require(items, "the sequence is empty; it needs an element to take a shape from")
    memory = aligned_bytes(sum(item.nbytes for item in items)).view(items[0].dtype)
    try:
        parts = [np.expand_dims(item, axis) for item in items] if new_axis else items
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return np.concatenate(parts, axis, out=memory.reshape(shape))
    except (ValueError, IndexError):
        shapes = ", ".join(map(show, list(dict.fromkeys(item.shape for item in items))[:4]))
        raise InvalidError(f"tensors of shapes {shapes} cannot be joined on axis {axis}") from None


def split_to_sequence(x: Array, parts: Array, axis: int, keeps_axis: bool) -> tuple[Array, ...]:
    whole = x.view()
    whole.flags.writeable = False  # the parts are views, so a program must not give them away
    if not keeps_axis:
        return tuple(np.moveaxis(whole, axis, 0)[at, ...] for at in range(x.shape[axis]))
    sizes = part_sizes(x.shape[axis], parts)
    return tuple(np.split(whole, np.cumsum(sizes), axis)[:-1]) if sizes else ()


def part_sizes(whole: int, parts: Array) -> list[int]:
    """`parts` lists the sizes, or is the size of all but the last."""
    if parts.ndim == 0:
        require(parts > 0, f"split is {parts}; it must be positive")
        return [min(int(parts), whole - start) for start in range(0, whole, int(parts))]
    sizes: list[int] = parts.ravel().tolist()
    valid = sum(sizes) == whole and min(sizes, default=0) >= 0
    require(valid, f"parts of {show(sizes)} do not add up to {whole}")
    return sizes


def make_optional(element: object = None) -> object:
    return element


def has_element(optional: object) -> Array:
    return np.array(optional is not None)


def get_element(optional: T | None) -> T:
    if optional is None:
        raise InvalidError("the optional is empty; test it with OptionalHasElement first")
    return optional


def _index(position: Array, length: int, last: int) -> int:
    require(position.size == 1, f"the position is {show(position.shape)}; it must be one number")
    at: int = position.item()
    require(-length <= at <= last, f"position {at} is out of range for {length} elements")
    return at + length if at < 0 else at

"""Logical tensors: what is known about a tensor before there is any data.

Any part may be unknown, which is spelled None: the number type, the rank (`shape` is None), a
size or a stride.
"""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from opweld.errors import InvalidError, blaming
from opweld.tensor import layout_ids
from opweld.tensor.dims import at_most
from opweld.tensor.dtypes import DType, as_dtype, f32, s32, s64
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import brief

Partial: TypeAlias = tuple[int | None, ...]

MAX_RANK = 12
UNKNOWN = -(2**63)  # how oneDNN spells an unknown size or stride; before version 3 it was -1
LAYOUT_TYPES = ("undef", "any", "strided", "opaque")
PROPERTIES = ("undef", "variable", "constant", "host_scalar")
HOST_SCALARS = (s32, s64, f32)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class LogicalTensor:
    """An id, a number type, a shape, a layout and a property.

    `layout` is "strided" (row-major unless `strides` are given), "any" (the compiler chooses),
    "undef", a `Layout`, or a layout id. The last two make the tensor opaque.
    """

    id: int
    dtype: DType | None
    shape: Partial | None
    layout_type: str
    strides: Partial | None
    layout_id: int | None
    property: str

    def __init__(
        self,
        id: int,
        dtype: object,
        shape: Sequence[int | None] | None = None,
        layout: str | int | Layout = "strided",
        *,
        strides: Sequence[int | None] | None = None,
        property: str = "undef",
    ) -> None:
        fields = vars(self)
        fields.update(id=as_id(id, "tensor"), strides=None, layout_id=None, property=property)
        with blaming(f"tensor {id}"):
            unknown = dtype is None or (isinstance(dtype, str) and dtype == "undef")
            fields["dtype"] = None if unknown else as_dtype(dtype)
            fields["shape"] = _partial(shape, "shape")
            fields["layout_type"] = layout if isinstance(layout, str) else "opaque"
            _check_choice("layout", self.layout_type, LAYOUT_TYPES)
            _check_choice("property", property, PROPERTIES)
            if self.layout_type == "strided":
                fields["strides"] = _strides(self.shape, _partial(strides, "strides"))
            elif strides is not None:
                raise InvalidError(f"it has strides, so its layout cannot be {self.layout_type}")
            if self.layout_type == "opaque":
                self._adopt(layout)
            if property == "host_scalar" and (self.shape != () or self.dtype not in HOST_SCALARS):
                rule = "a host scalar has rank 0 and is s32, s64 or f32"
                raise InvalidError(f"it is {self.type}; {rule}")

    def _adopt(self, layout: str | int | Layout) -> None:
        if isinstance(layout, str):
            raise InvalidError("an opaque tensor takes a Layout or a layout id as its layout")
        id = layout_ids.layout_id(layout) if isinstance(layout, Layout) else layout
        real = layout_ids.layout_of(id)
        if self.dtype not in (None, real.dtype) or not self.admits(real.shape):
            raise InvalidError(f"it is {self.type}, but its layout is {real}")
        steps = [real.offset, *(factor.stride for axis in real.factors for factor in axis)]
        if not all(at_most(0, step) for step in steps):
            raise InvalidError(f"its layout {real} has a negative stride or offset")
        vars(self).update(layout_id=int(id), dtype=real.dtype, shape=real.shape)

    @builtins.property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @builtins.property
    def type(self) -> str:
        """The number type and the shape, as text."""
        return f"{self.dtype or 'undef'}{_show(self.shape)}"

    @builtins.property
    def is_concrete(self) -> bool:
        """Whether the place of every element is known."""
        placed = self.layout_type == "opaque" or (_known(self.shape) and _known(self.strides))
        return placed and self.dtype is not None

    @builtins.property
    def layout(self) -> Layout:
        if self.layout_id is not None:
            return layout_ids.layout_of(self.layout_id)
        if not self.is_concrete:
            raise InvalidError(
                f"{self} has no memory layout or size yet; "
                "that needs a number type, every size, and strides or a layout id"
            )
        shape: Any = self.shape
        strides: Any = self.strides
        return Layout(shape, self.dtype, strides=strides)

    @builtins.property
    def nbytes(self) -> int:
        """The memory that it needs, gaps and padding included."""
        size = self.layout.nbytes
        assert isinstance(size, int)
        return size

    def admits(self, shape: Sequence[object]) -> bool:
        """Whether nothing that is known about the two shapes tells them apart."""
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        differ = any(a is not None and isinstance(b, int) and a != b for a, b in pairs)
        return len(shape) == len(self.shape) and not differ

    def replace(self, **changes: Any) -> LogicalTensor:
        """A copy with other arguments. A new shape or layout drops the old strides."""
        layout = self.layout_type if self.layout_id is None else self.layout_id
        strides = None if changes.keys() & {"shape", "layout"} else self.strides
        kept: dict[str, Any] = {"id": self.id, "dtype": self.dtype, "shape": self.shape}
        kept["layout"] = "strided" if changes.get("strides") is not None else layout
        kept.update(strides=strides, property=self.property)
        return LogicalTensor(**kept | changes)

    def is_identical(self, other: LogicalTensor) -> bool:
        """Whether every field is the same."""
        return vars(self) == vars(other)

    def is_similar(
        self, other: LogicalTensor, *, ignore_id: bool = False, ignore_dtype: bool = False
    ) -> bool:
        """Whether they place every element alike, however that is spelled. `==` means this too."""
        return (
            (ignore_id or self.id == other.id)
            and (ignore_dtype or self.dtype is other.dtype)
            and (self.shape, self.property) == (other.shape, other.property)
            and self._placement() == other._placement()
        )

    def _placement(self) -> object:
        if not self.is_concrete:
            return self.layout_type, self.strides
        layout = self.layout
        return Layout.of_factors(layout.shape, f32, layout.factors, layout.offset, layout.extras)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LogicalTensor) and (
            self.is_identical(other) or self.is_similar(other)
        )

    def __hash__(self) -> int:
        return hash((self.id, self.dtype, self.shape, self.property))

    def __reduce__(self) -> tuple[Any, ...]:
        """By its layout, since an id means nothing to another process."""
        layout = self.layout_type if self.layout_id is None else self.layout
        make = partial(LogicalTensor, strides=self.strides, property=self.property)
        return make, (self.id, self.dtype, self.shape, layout)

    def __repr__(self) -> str:
        words = [f"tensor {self.id}:", self.type, self.layout_type]
        if self.layout_id is not None:
            words.append(self.layout.tag or f"#{self.layout_id}")
        elif self.strides is not None:
            words.append(_show(self.strides))
        if self.property != "undef":
            words.append(self.property)
        return " ".join(words)


def as_id(id: Any, noun: str) -> int:
    if not _is_integer(id) or not 0 <= int(id) < 2**64:
        raise InvalidError(f"{noun} id {brief(id)} must be an integer from 0 to 2**64 - 1")
    return int(id)


def _is_integer(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidError(f"{name} is {brief(value)}; it must be one of {', '.join(choices)}")


def _partial(given: Any, name: str) -> Partial | None:
    if given is None:
        return None
    try:
        first = islice(given, MAX_RANK + 1)
        entries = [None if n is None or n in (-1, UNKNOWN) else n for n in first]
    except (TypeError, ValueError):
        raise InvalidError(f"{name} is {brief(given)}; it must be a list of integers") from None
    if len(entries) > MAX_RANK:
        raise InvalidError(f"{name} has too many entries; the highest rank is {MAX_RANK}")
    for n in entries:
        if n is not None and not (_is_integer(n) and 0 <= int(n) < 2**63):
            raise InvalidError(f"{name} has {brief(n)}; use an integer from 0 up, or -1 if unknown")
    return tuple(None if n is None else int(n) for n in entries)


def _strides(shape: Partial | None, given: Partial | None) -> Partial | None:
    if given is not None:
        if shape is None or len(shape) != len(given):
            raise InvalidError(f"strides {_show(given)} need one entry for each of {_show(shape)}")
        if any(stride is not None for stride in given):
            return given
    if shape is None or None in shape:
        return shape and (None,) * len(shape)
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * (size or 1))
    return tuple(reversed(strides[:-1]))


def _known(entries: Partial | None) -> bool:
    return entries is not None and None not in entries


def _show(entries: Partial | None) -> str:
    words = ["..."] if entries is None else ["?" if n is None else str(n) for n in entries]
    return f"[{', '.join(words)}]"

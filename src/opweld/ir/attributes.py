"""An op's attributes: its annotated class fields, checked against their annotations."""

import numbers
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import numpy as np

from opweld.errors import InvalidError
from opweld.tensor.dims import Dim, Sym

# An axis of the first input, counted from the end if negative. Its range is checked.
Axis: TypeAlias = Annotated[int, "axis"]
Axes: TypeAlias = tuple[Axis, ...]
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Dims: TypeAlias = tuple[Dim, ...]

REQUIRED: Any = object()


@dataclass(frozen=True)
class Attribute:
    name: str
    annotation: Any
    default: Any

    def checked(self, value: object) -> object:
        """The value in its plain Python form."""
        try:
            return _coerce(value, self.annotation)
        except (TypeError, OverflowError):
            wanted = describe(self.annotation)
            raise InvalidError(f"attribute {self.name} is {value!r}; it must be {wanted}") from None

    def axes_in(self, value: Any) -> tuple[int, ...]:
        """The axes that a value of this attribute names."""
        options = (self.annotation, *get_args(self.annotation))
        if value is None or (Axis not in options and Axes not in options):
            return ()
        return value if isinstance(value, tuple) else (value,)


def _coerce(value: Any, annotation: Any) -> Any:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _coerce(value, args[0])
    if origin in (Union, types.UnionType):
        for option in args:
            try:
                return _coerce(value, option)
            except TypeError:
                continue
    elif origin is Literal:
        if isinstance(value, str) and value in args:
            return value
    elif origin is tuple:
        if (isinstance(value, Sequence) and not isinstance(value, str)) or np.ndim(value) == 1:
            return tuple(_coerce(item, args[0]) for item in value)
    elif isinstance(value, bool | np.bool_):
        if annotation is bool:
            return bool(value)
    elif annotation in (int, float):
        if isinstance(value, numbers.Integral if annotation is int else numbers.Real):
            return annotation(value)
    elif isinstance(value, annotation):
        return value
    raise TypeError


def describe(annotation: Any) -> str:
    """An annotation in words."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return "an axis"
    if origin in (Union, types.UnionType):
        return " or ".join(describe(arg) for arg in args if arg not in (types.NoneType, Sym))
    if origin is Literal:
        return f"one of {', '.join(map(repr, args))}"
    if origin is tuple:
        return f"a list, each {describe(args[0])}"
    words = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
    return words.get(annotation, f"a {annotation.__name__}")

"""The value of one element, as an expression over loop indices and buffers.

Expressions are interned: equal ones are the same object, so a value used twice is computed once.
An expression's type is always a wide one (`DType.wide`); narrow types exist only in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from opweld.formula.operators import Operators, quotient
from opweld.support.cached import cached_property
from opweld.support.locks import new_lock
from opweld.tensor import evaluation
from opweld.tensor.dims import Dim, Index, Sym, indices_of
from opweld.tensor.dtypes import DType, boolean, convert, f32, f64, s32, s64, u64
from opweld.tensor.memory import Buffer

Fold: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]

PREDICATES = ("less", "less_equal", "equal", "not_equal")
REAL_FUNCTIONS = (
    *("divide", "sqrt", "exp", "exp_of_nonpositive", "expm1", "log", "log1p", "power"),
    *("tanh", "erf", "erfc", "sin", "cos", "arctan"),
)
_PROMOTION = (boolean, s32, s64, u64, f32, f64)

_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()
_interning = new_lock()


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        # By text, floats tell 0.0 from -0.0 and find NaN equal to itself.
        key = (cls, *(repr(f) if isinstance(f, float) else f for f in fields))
        if (expr := _interned.get(key)) is None:
            new = super().__call__(*fields)
            _ = new.indices  # found now, from the arguments' own, they need no recursion
            with _interning:  # another thread may have made it meanwhile
                expr = _interned.setdefault(key, new)
        return expr


@dataclass(frozen=True, eq=False, repr=False)
class Expr(Operators, metaclass=_Interning):
    dtype: DType
    args: tuple[Expr, ...]

    @cached_property
    def indices(self) -> frozenset[Index]:
        """The loop indices that the value varies with."""
        return self._own_indices().union(*(arg.indices for arg in self.args))

    def _own_indices(self) -> frozenset[Index]:
        return frozenset()

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        """The same operation on other arguments, with `change` applied to its own `Dim`s."""
        return self

    @property
    def operand(self) -> Expr:
        """The argument of an expression that has just one."""
        (only,) = self.args
        return only

    @classmethod
    def apply(cls, function: str, *operands: Any) -> Any:
        return _apply(function, operands)

    def __floordiv__(self, size: Dim) -> Expr:
        """With `%`, it lets a coordinate that comes from data be cut as a `Dim` is. Neither side
        may be negative."""
        return self if size == 1 else quotient(self, size)

    def __mod__(self, size: Dim) -> Expr:
        return self - self // size * size

    def astype(self, dtype: DType) -> Expr:
        """The value that storing as `dtype` and loading again would give."""
        if isinstance(self, Constant):
            return constant(convert(np.array(self.value, self.dtype.numpy), dtype), dtype)
        if dtype is self.dtype or (isinstance(self, Convert | Load) and self.stored is dtype):
            return self
        return Convert(dtype.wide, (self,), dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Expr):
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class Position(Expr):
    """A coordinate or size, used as a number."""

    value: Sym

    def _own_indices(self) -> frozenset[Index]:
        return self.value.indices

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        return as_expr(change(self.value))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """`buffer[offset + shift]` where `guard` holds, and 0 elsewhere."""

    buffer: Buffer
    stored: DType
    offset: Dim

    @classmethod
    def plain(cls, buffer: Buffer, stored: DType, offset: Dim) -> Load:
        return cls(stored.wide, (TRUE, ZERO), buffer, stored, offset)

    @property
    def guard(self) -> Expr:
        return self.args[0]

    @property
    def shift(self) -> Expr:
        """The part of the position that comes from data."""
        return self.args[1]

    @property
    def is_plain(self) -> bool:
        return self.guard is TRUE and self.shift is ZERO

    def _own_indices(self) -> frozenset[Index]:
        return indices_of(self.offset)

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        return Load(self.dtype, args, self.buffer, self.stored, change(self.offset))


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    """A primitive function, under NumPy's name for it."""

    function: str

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        return _apply(self.function, args)


@dataclass(frozen=True, eq=False, repr=False)
class Convert(Expr):
    stored: DType

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        (operand,) = args
        return operand.astype(self.stored)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expr):
    """The argument reduced over every value of the indices in `over`."""

    fold: Fold
    over: tuple[Index, ...]

    @cached_property
    def indices(self) -> frozenset[Index]:
        return self.operand.indices - frozenset(self.over)

    @property
    def identity(self) -> float:
        low, high = (-np.inf, np.inf) if self.dtype.is_float else self.dtype.limits
        return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[self.fold]

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        over = frozenset().union(*(indices_of(change(index)) for index in self.over))
        if not over:
            (term,) = args
            return term
        return Reduce(self.dtype, args, self.fold, tuple(sorted(over, key=lambda i: i.key)))


@dataclass(frozen=True, eq=False, repr=False)
class Check(Expr):
    """A condition that valid input meets. Where it is false, `fault` is set."""

    fault: Buffer

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        return Check(self.dtype, args, self.fault)


@dataclass(frozen=True, eq=False, repr=False)
class Placeholder(Expr):
    """A value that the kernel holds in registers, such as a finished sum."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class ScratchSlot(Expr):
    """A value that goes with an element of the task's scratch memory."""

    slot: Dim

    def _own_indices(self) -> frozenset[Index]:
        return indices_of(self.slot)

    def rebuilt(self, args: tuple[Expr, ...], change: Callable[[Dim], Dim]) -> Expr:
        return type(self)(self.dtype, args, change(self.slot))


class ScratchStore(ScratchSlot):
    """The argument, which is also written to the slot."""


class ScratchLoad(ScratchSlot):
    """What the argument, a reduction, has written to the slot."""


def constant(value: Any, dtype: DType) -> Expr:
    wide = dtype.wide
    number = float(value) if wide.is_float else bool(value) if wide is boolean else int(value)
    return Constant(wide, (), number)


TRUE, ZERO = constant(True, boolean), constant(0, s64)


def as_expr(value: Expr | Dim | float) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, Sym):
        return Position(s64, (), value)
    return constant(value, boolean if isinstance(value, bool) else _literal_type(value, s64))


def as_load(expr: Expr) -> Load:
    """An element of a field that is known to lie in memory."""
    assert isinstance(expr, Load)
    return expr


def _literal_type(value: float, beside: DType) -> DType:
    """A Python number takes the type of the expression beside it, if it fits."""
    if isinstance(value, float):
        return beside if beside.is_float else f32
    return beside if beside.limits[0] <= value <= beside.limits[1] else s64


def _apply(function: str, operands: Iterable[Any]) -> Expr:
    values = [as_expr(v) if isinstance(v, Sym) else v for v in operands]
    condition = (as_expr(values.pop(0)),) if function == "where" else ()
    typed = [v.dtype for v in values if isinstance(v, Expr)] or [as_expr(values[0]).dtype]
    dtype = max([*typed, f32] if function in REAL_FUNCTIONS else typed, key=_PROMOTION.index)
    for value in values:
        dtype = dtype if isinstance(value, Expr) else _literal_type(value, dtype)
    args = [v.astype(dtype) if isinstance(v, Expr) else constant(v, dtype) for v in values]
    match [*condition, *args]:
        case Constant(value=holds), if_true, if_false if function == "where":
            return if_true if holds else if_false
        case left, right if function == "bitwise_and" and (left is TRUE or right is TRUE):
            return right if left is TRUE else left
    return Apply(boolean if function in PREDICATES else dtype, (*condition, *args), function)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every expression under `roots` once, arguments first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))


def substitute(roots: Iterable[Expr], values: Mapping[Any, Dim]) -> list[Expr]:
    """The expressions with some indices, or atoms made of them, replaced."""
    roots, new = list(roots), dict[Expr, Expr]()
    moving = frozenset[Index]().union(*map(indices_of, values))
    for expr in walk(roots):
        args = tuple(new[arg] for arg in expr.args)
        touched = args != expr.args or isinstance(expr, Reduce) or expr.indices & moving
        new[expr] = (
            expr.rebuilt(args, lambda d: evaluation.substitute(d, values)) if touched else expr
        )
    return [new[root] for root in roots]


def rewrite(roots: Iterable[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """The expressions with some of their parts replaced."""
    roots, new = list(roots), dict(values)
    for expr in walk(roots):
        if expr not in new:
            args = tuple(new[arg] for arg in expr.args)
            new[expr] = expr if args == expr.args else expr.rebuilt(args, lambda dim: dim)
    return [new[root] for root in roots]


def margin_of(expr: Expr) -> Dim | None:
    """For a comparison of positions: an integer that is negative exactly where it is false."""
    if not isinstance(expr, Apply) or expr.function not in ("less", "less_equal"):
        return None
    sides: list[Any] = [arg.value for arg in expr.args if isinstance(arg, Position | Constant)]
    if len(sides) < 2 or any(arg.dtype is not s64 for arg in expr.args):
        return None
    low, high = sides
    margin: Dim = high - low - 1 if expr.function == "less" else high - low
    return margin

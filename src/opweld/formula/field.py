"""Lazy arrays: a shape, and a function from coordinates to the element there.

Formulas are written on fields much as on NumPy arrays, but nothing is computed or stored. Feeding
one op's formula to the next is all it takes to fuse them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from opweld.formula.expr import (
    TRUE,
    ZERO,
    Check,
    Expr,
    Fold,
    Load,
    Reduce,
    as_expr,
    constant,
    walk,
)
from opweld.formula.operators import Operators, where
from opweld.tensor.dims import Dim, Index, Shape, at_most, product, unflatten
from opweld.tensor.dtypes import Array, DType, as_dtype, boolean, s64
from opweld.tensor.memory import Buffer, TensorView
from opweld.tensor.shapes import broadcast

# A coordinate is an `Expr` only where it depends on data, as in a gather.
Coordinate: TypeAlias = Dim | Expr
At: TypeAlias = tuple[Any, ...]


class Field(Operators):
    priority = 1

    def __init__(
        self, shape: Sequence[Dim], element: Callable[[At], Expr], operands: Sequence[Field] = ()
    ) -> None:
        """`operands` are fields that `element` reads at its own, broadcast, coordinates."""
        self.shape: Shape = tuple(shape)
        self._element, self._operands = element, operands
        self._known: dict[At, Expr] = {}

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The wide type of the elements."""
        return self[(0,) * self.rank].dtype

    def __getitem__(self, at: At) -> Expr:
        """One element. The caller keeps the coordinates in range; see `get` and `checked`."""
        assert len(at) == self.rank
        pending = [(self, self._own(at))]
        while pending:  # operands first, so that a chain of any length needs no recursion
            field, there = pending[-1]
            wanted = ((operand, operand._own(there)) for operand in field._operands)
            if missing := [(operand, key) for operand, key in wanted if key not in operand._known]:
                pending += missing
                continue
            pending.pop()
            if there not in field._known:
                field._known[there] = field._element(there)
        return self._known[self._own(at)]

    def _own(self, at: At) -> At:
        """The coordinates that broadcast to `at`."""
        pairs = zip(at[len(at) - self.rank :], self.shape, strict=True)
        return tuple(0 if size == 1 else i for i, size in pairs)

    def get(self, at: At, fill: object = 0) -> Expr:
        """One element, or `fill` if the coordinates lie outside. Nothing is read there."""
        return masked(self[at], self.contains(at), fill)

    def contains(self, at: At) -> Expr:
        """A coordinate of None is not tested."""
        inside = TRUE
        for i, size in zip(at, self.shape, strict=True):
            if i is None:
                continue
            if isinstance(i, Expr) or not at_most(0, i):
                inside &= as_expr(i) >= 0
            if isinstance(i, Expr) or not at_most(i, size - 1):
                inside &= as_expr(i) < size
        return inside

    def checked(self, at: At, complaint: str) -> Expr:
        """One element, at coordinates that come from data. If they lie outside, the run fails."""
        check = required(self.contains(at), complaint)
        value = guarded(self[at], check)
        return value if check in walk([value]) else where(check, value, 0)  # if nothing is loaded

    @classmethod
    def apply(cls, function: str, *operands: Any) -> Field:
        def element(at: At) -> Any:
            scalars = (x._known[x._own(at)] if isinstance(x, Field) else x for x in operands)
            return Expr.apply(function, *scalars)

        fields = [x for x in operands if isinstance(x, Field)]
        return Field(broadcast(*(x.shape for x in fields)), element, fields)

    def astype(self, dtype: DType) -> Field:
        return Field(self.shape, lambda at: self[at].astype(dtype), [self])

    def materialize(self) -> Field:
        """The same elements, best computed once and stored, as by Halide's `compute_root`.

        That is for the few that are read often. Outside a planner it changes nothing.
        """
        store = _materializer.get()
        return store(self) if store else self

    def stretch(self, shape: Shape) -> Field:
        """Broadcast to `shape`."""
        return Field(shape, lambda at: self[self._own(at)], [self])

    def transpose(self, order: Sequence[int]) -> Field:
        inverse = [order.index(axis) for axis in range(self.rank)]
        shape = [self.shape[axis] for axis in order]
        return Field(shape, lambda at: self[tuple(at[axis] for axis in inverse)])

    def reshape(self, shape: Sequence[Dim]) -> Field:
        groups = list(_matching_axes(self.shape, tuple(shape)))

        def element(at: At) -> Expr:
            coordinates: list[Coordinate] = []
            for old, new in groups:
                flat: Any = 0
                for i, size in zip(at[new], shape[new], strict=True):
                    flat = flat * size + i
                coordinates += _digits(flat, self.shape[old])
            return self[tuple(coordinates)]

        return Field(shape, element)

    def along(self, axis: int, rank: int) -> Field:
        """A vector, laid along one axis of a tensor of this rank so that it broadcasts."""
        size = product(self.shape)
        return self.reshape([size if a == axis % rank else 1 for a in range(rank)])

    def fold(self, how: Fold, axes: Iterable[int]) -> Field:
        """Reduce over `axes`, which stay with a length of 1."""
        over = {a: Index(self.shape[a]) for a in sorted(a % self.rank for a in axes)}
        real = tuple(index for index in over.values() if index.extent != 1)

        def element(at: At) -> Expr:
            term = self[tuple(over.get(axis, i) for axis, i in enumerate(at))]
            return Reduce(term.dtype, (term,), how, real) if real else term

        return Field([1 if a in over else size for a, size in enumerate(self.shape)], element)

    def sum(self, axes: Iterable[int]) -> Field:
        return self.fold("add", axes)

    def max(self, axes: Iterable[int]) -> Field:
        return self.fold("maximum", axes)

    def min(self, axes: Iterable[int]) -> Field:
        return self.fold("minimum", axes)

    def mean(self, axes: Sequence[int]) -> Field:
        return self.sum(axes) / product(self.shape[axis] for axis in axes)


_materializer: ContextVar[Callable[[Field], Field] | None] = ContextVar(
    "materializer", default=None
)


@contextmanager
def materializing(store: Callable[[Field], Field]) -> Iterator[None]:
    """Hand `store` each field that the block's formulas ask to `materialize`."""
    token = _materializer.set(store)
    try:
        yield
    finally:
        _materializer.reset(token)


def stored(view: TensorView) -> Field:
    """The elements of a tensor in memory."""
    layout = view.layout

    def element(at: At) -> Expr:
        shift = ZERO
        for axis, i in enumerate(at):
            if isinstance(i, Expr) and (factors := layout.factors[axis]):
                digits = _digits(i.astype(s64), tuple(factor.extent for factor in factors))
                for digit, factor in zip(digits, factors, strict=True):
                    step = digit if factor.stride == 1 else digit * factor.stride
                    shift = step if shift is ZERO else shift + step
        offset = layout.locate([0 if isinstance(i, Expr) else i for i in at])
        return Load(layout.dtype.wide, (TRUE, shift), view.buffer, layout.dtype, offset)

    return Field(layout.shape, element)


def table(values: Array) -> Field:
    """Numbers known while compiling. A single one becomes part of the code."""
    if values.size == 1:
        return full(values.shape, constant(values.reshape(())[()], as_dtype(values.dtype)))
    return stored(TensorView.constant(np.asarray(values)))


def full(shape: Sequence[Dim], value: Expr | Dim | float) -> Field:
    return Field(shape, lambda _: as_expr(value))


def coordinate(shape: Sequence[Dim], axis: int) -> Field:
    """Each element's own coordinate along `axis`."""
    return Field(shape, lambda at: as_expr(at[axis]))


def required(condition: Expr, complaint: str) -> Expr:
    """The condition itself. Wherever it is computed and is false, the run fails."""
    return Check(boolean, (condition,), Buffer.fault(complaint))


def masked(value: Expr, condition: Expr, fill: object = 0) -> Expr:
    """`value` where the condition holds. Elsewhere it is `fill`, and nothing is read."""
    new = guarded(value, condition)
    is_zero = isinstance(fill, int) and fill == 0 and value.dtype is not boolean
    if is_zero and isinstance(new, Load) and new is not value:  # the guard makes it 0
        return new
    return where(condition, new, fill)


def guarded(value: Expr, guard: Expr) -> Expr:
    """`value`, made to read no memory where `guard` is false."""
    if guard is TRUE:
        return value
    outside, new = set(walk([guard])), dict[Expr, Expr]()
    for expr in walk([value]):
        args = tuple(new[arg] for arg in expr.args)
        if isinstance(expr, Load):
            args = (new[expr.guard] & guard, new[expr.shift])
        elif isinstance(expr, Check):
            args = (new[expr.operand] | ~guard,)
        new[expr] = expr if expr in outside else expr.rebuilt(args, lambda dim: dim)
        if isinstance(expr, Check) and expr not in outside:
            new[expr] &= guard
    return new[value]


def _matching_axes(old: Shape, new: Shape) -> Iterable[tuple[slice, slice]]:
    """Cut two shapes of one volume into the shortest runs of axes with equal volumes."""
    i = j = 0
    while i < len(old) or j < len(new):
        ends = (
            (a, b)
            for a in range(i, len(old) + 1)
            for b in range(j, len(new) + 1)
            if (a, b) != (i, j) and product(old[i:a]) == product(new[j:b])
        )
        a, b = next(ends, (len(old), len(new)))
        yield slice(i, a), slice(j, b)
        i, j = a, b


def _digits(flat: Coordinate, extents: Shape) -> At:
    if not isinstance(flat, Expr) or len(extents) < 2:
        return unflatten(flat, extents)
    return (*_digits(flat // extents[-1], extents[:-1]), flat % extents[-1])

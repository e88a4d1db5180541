"""Complex numbers as pairs, and the roots of unity."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Generic, TypeVar

from opweld.formula.expr import Expr, as_expr
from opweld.formula.operators import rint, where
from opweld.jit.values import Val
from opweld.tensor.dims import Dim
from opweld.tensor.dtypes import f64

T = TypeVar("T", Expr, Val)

# Taylor series in the square of the angle. Up to pi / 4, the next terms are below f64's rounding.
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]


@dataclass(frozen=True)
class Complex(Generic[T]):
    """The parts are formulas in a plan, and vectors in a kernel."""

    real: T
    imag: T

    def __iter__(self) -> Iterator[T]:
        return iter((self.real, self.imag))

    def __add__(self, other: Complex[T]) -> Complex[T]:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex[T]) -> Complex[T]:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex[T] | float) -> Complex[T]:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> Complex[T]:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex[T]:
        return Complex(-self.imag, self.real)


def root_of_unity(power: Expr, order: Dim) -> Complex[Expr]:
    """exp(-2 pi i power / order) in f64, for a whole power from 0 up to the order.

    Quarter turns are taken out exactly, so the error does not grow with the order.
    """
    quarters, whole = power.astype(f64) * 4, as_expr(order).astype(f64)
    quadrant = rint(quarters / whole)
    angle = (quadrant * whole - quarters) / whole * (math.pi / 2)
    cos, sin = _series(angle * angle, _COSINE), angle * _series(angle * angle, _SINE)
    is_odd = (abs(quadrant - 2) > 0) & (abs(quadrant - 2) < 2)
    is_opposite = (quadrant > 1) & (quadrant < 4)
    turned = where(is_odd, sin, cos), where(is_odd, -cos, sin)
    return Complex(*(where(is_opposite, -part, part) for part in turned))


def _series(x: Expr, coefficients: list[float]) -> Expr:
    *lower, second, highest = coefficients
    return reduce(lambda total, c: total * x + c, reversed(lower), x * highest + second)

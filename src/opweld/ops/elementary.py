"""Signs, rounding, remainders, powers and trigonometry, element by element."""

import math

from opweld.formula import operators as f
from opweld.formula.field import Field, full
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.ops.unary import Unary
from opweld.tensor.dtypes import FLOATS, INTEGERS, NUMBERS, f32, f64, s64

# From here on x * x + 1 rounds to x * x in every type, so the inverse hyperbolics are log(2x).
_HUGE = 2.0**28
# f32 holds each multiple of this up to 2^36, beyond which a power is 0, 1 or infinite.
_LOW_EXPONENTS = 1 << 12


class Exact(Pointwise, abstract=True):
    ports = Ports("src: T -> dst: T", T=NUMBERS)


class Negate(Exact):
    """Minus x."""

    def formula(self, x: Field) -> Field:
        return -x


class Sign(Exact):
    """-1, 0 or 1. NaN stays NaN."""

    def formula(self, x: Field) -> Field:
        ones = f.where(x > 0, 1, x)
        return ones if x.dtype.kind == "unsigned" else f.where(x < 0, -1, ones)


class Floor(Exact):
    """The greatest whole number that is at most x."""

    def formula(self, x: Field) -> Field:
        return f.floor(x) if x.dtype.is_float else x


class Ceil(Exact):
    """The least whole number that is at least x."""

    def formula(self, x: Field) -> Field:
        return f.ceil(x) if x.dtype.is_float else x


class Remainder(Pointwise):
    """What dividing leaves. It has the divisor's sign, as in Python, or if `truncated` the
    dividend's, as in C. An integer divided by zero leaves 0."""

    ports = Ports("src_0: T, src_1: T -> dst: T", T=NUMBERS)
    truncated: bool = False

    def formula(self, a: Field, b: Field) -> Field:
        if a.dtype.is_float:
            rest = f.fmod(a, b)
        else:
            rest = f.where(f.equal(b, 0), 0, a - f.quotient(a, b) * b)
        if self.truncated:
            return rest
        return f.where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


class Power(Pointwise):
    """`src_0` to the power of `src_1`. Integers wrap, and negative powers of them truncate.

    An integer to the power of a float truncates and saturates, as a cast does.
    """

    ports = Ports("src_0: T, src_1: E -> dst: T", T=(*FLOATS, *INTEGERS), E=NUMBERS)

    def formula(self, base: Field, exponent: Field) -> Field:
        if base.dtype.is_float:
            return _power_of_float(base, exponent)
        if exponent.dtype.is_float:
            return _real_power_of_integer(base, exponent)
        result = _by_squaring(base, exponent, exponent.dtype.bits)
        return f.where((exponent < 0) & ~f.equal(abs(base), 1), 0, result)


def _by_squaring(base: Field, exponent: Field, bits: int) -> Field:
    result, square = full((), 1).astype(base.dtype), base
    for bit in range(bits):
        result = f.where(f.equal((exponent >> bit) & 1, 1), result * square, result)
        square = square * square
    return result


def _power_of_float(base: Field, exponent: Field) -> Field:
    """An exponent that f32 may not hold is split into two of one sign, of which `high` is even."""
    if exponent.dtype is f32:
        return f.power(base, exponent)
    whole = exponent.astype(s64) if exponent.dtype.is_float else exponent
    high = f.quotient(whole, _LOW_EXPONENTS) * _LOW_EXPONENTS
    return f.power(base, high.astype(f32)) * f.power(base, (exponent - high).astype(f32))


def _real_power_of_integer(base: Field, exponent: Field) -> Field:
    """In f64, by squares for the exponent's whole bits and square roots for those of its fraction.

    A whole power that fits the type is exact.
    """
    exponent = exponent.astype(f64)
    size = f.minimum(abs(exponent), 64)  # from here on, a power of 2 or more saturates
    count, fraction = size.astype(s64), ((size - f.floor(size)) * 2.0**52).astype(s64)
    root = abs(base.astype(f64))
    real = _by_squaring(root, count, 7)
    for bit in reversed(range(52)):
        root = f.sqrt(root)
        real = f.where(f.equal((fraction >> bit) & 1, 1), real * root, real)
    # A long fraction takes many roundings, which must not truncate the cube root of 27 to 2.
    real = f.where(f.equal(exponent.astype(f32), exponent), real, real * (1 + 2.0**-48))
    real = f.where(exponent < 0, 1 / real, real)
    is_whole = f.equal(f.floor(exponent), exponent)
    sign = f.where(f.equal(f.floor(exponent / 2) * 2, exponent), 1, -1)
    real = f.where(base < 0, f.where(is_whole, real * sign, 0), real)
    real = f.where(f.isnan(exponent) & ~f.equal(base, 1), 0, real)
    is_exact = is_whole & (abs(real) > 2.0**52) & (abs(real) < float(base.dtype.limits[1]))
    return f.where(is_exact, _by_squaring(base, count, 6), real.astype(base.dtype))


class Expm1(Unary):
    """exp(x) - 1, accurate near 0."""

    def formula(self, x: Field) -> Field:
        return f.expm1(x)


class Log1p(Unary):
    """log(1 + x), accurate near 0."""

    def formula(self, x: Field) -> Field:
        return f.log1p(x)


class Trigonometric(Unary, abstract=True):
    ports = Ports("src: T -> dst: T", T=FLOATS)


class Sin(Trigonometric):
    """The sine."""

    def formula(self, x: Field) -> Field:
        return f.sin(x)


class Cos(Trigonometric):
    """The cosine."""

    def formula(self, x: Field) -> Field:
        return f.cos(x)


class Tan(Trigonometric):
    """The tangent."""

    def formula(self, x: Field) -> Field:
        return f.sin(x) / f.cos(x)


class Asin(Trigonometric):
    """The inverse sine."""

    def formula(self, x: Field) -> Field:
        return f.arctan(x / f.sqrt((1 - x) * (1 + x)))


class Acos(Trigonometric):
    """The inverse cosine."""

    def formula(self, x: Field) -> Field:
        return 2 * f.arctan(f.sqrt((1 - x) / (1 + x)))


class Atan(Trigonometric):
    """The inverse tangent."""

    def formula(self, x: Field) -> Field:
        return f.arctan(x)


class Sinh(Unary):
    """The hyperbolic sine."""

    def formula(self, x: Field) -> Field:
        return f.tanh(x) * _cosh(x)


class Cosh(Unary):
    """The hyperbolic cosine."""

    def formula(self, x: Field) -> Field:
        return _cosh(x)


class Asinh(Unary):
    """The inverse hyperbolic sine."""

    def formula(self, x: Field) -> Field:
        size = abs(x)
        near = f.log1p(size + x * x / (1 + f.sqrt(1 + x * x)))
        result = f.where(size < _HUGE, near, f.log(size) + math.log(2))
        return f.where(x < 0, -result, result)


class Acosh(Unary):
    """The inverse hyperbolic cosine."""

    def formula(self, x: Field) -> Field:
        near = f.log1p(x - 1 + f.sqrt(x - 1) * f.sqrt(x + 1))
        return f.where(x < _HUGE, near, f.log(x) + math.log(2))


class Atanh(Unary):
    """The inverse hyperbolic tangent."""

    def formula(self, x: Field) -> Field:
        return 0.5 * (f.log1p(x) - f.log1p(-x))


def _cosh(x: Field) -> Field:
    root = f.exp(0.5 * abs(x))  # exp(x) itself overflows before cosh(x) does
    return 0.5 * root * root + 0.5 / (root * root)

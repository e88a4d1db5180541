"""Functions of f32 that need more than f32 on the way: they work in f64 and round once.

With so many bits to spare, plain Taylor series do.
"""

import math

from opweld.jit.maths import clamp, floor, polynomial, rint
from opweld.jit.values import Val, const, fma, intrinsic, select, smaller
from opweld.tensor.dtypes import f32, f64, s64

# A product of an f32 and a number of this many bits is exact in f64.
_SPARE_BITS = 28
# 2 / pi, in pieces of that many bits: enough of them for the largest f32.
_TWO_OVER_PI = (0xA2F9836, 0xE4E4415, 0x29FC275, 0x7D1F534, 0xDDC0DB6, 0x295993C, 0x439041F)
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the last bits

_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
_EXP = [1 / math.factorial(n) for n in range(10)]
_ATANH = [1 / (2 * n + 1) for n in range(8)]
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(10)]


def sin(x: Val) -> Val:
    """Within 1 ulp, however large x is."""
    turns = _turns(x)
    return _sine(intrinsic("copysign", smaller(0.5 - abs(turns), abs(turns)), turns))


def cos(x: Val) -> Val:
    """Within 1 ulp, however large x is."""
    return _sine(0.25 - abs(_turns(x)))


def arctan(x: Val) -> Val:
    """Within 1 ulp."""
    size = abs(x).to(f64)
    steep, flat = size > math.tan(3 * math.pi / 8), size < math.tan(math.pi / 8)
    rest = select(steep, -1.0, select(flat, size, size - 1.0))
    rest = rest / select(steep, size, select(flat, 1.0, size + 1.0))
    start = select(steep, math.pi / 2, select(flat, 0.0, const(math.pi / 4, f64)))
    return intrinsic("copysign", fma(rest, polynomial(rest * rest, _ATAN), start).to(f32), x)


def power(x: Val, y: Val) -> Val:
    """Within 1 ulp, and exact where the result is an f32."""
    size, whole = abs(x), floor(y).equals(y)
    logarithm = select(size < math.inf, _log(size.to(f64)), size.to(f64))
    result = _exp(select(size.equals(0), -math.inf, logarithm) * y.to(f64)).to(f32)
    result = select(y.equals(0) | x.equals(1) | (size.equals(1) & whole), 1.0, result)
    odd = whole & floor(y * 0.5).differs(y * 0.5)
    result = select(odd, intrinsic("copysign", result, x), result)
    return select((x < 0) & (size < math.inf) & ~whole, math.nan, result)


def fmod(a: Val, b: Val) -> Val:
    """Exact: a long division, each digit of which is small enough to multiply without rounding."""
    rest, divisor = abs(a).to(f64), abs(b).to(f64)
    for digit in reversed(range(10)):  # f32 spans 277 bits
        unit = divisor * 2.0 ** (_SPARE_BITS * digit)
        rest = select(rest < unit, rest, rest - floor(rest / unit) * unit)
    return intrinsic("copysign", rest.to(f32), a)


def _turns(x: Val) -> Val:
    """x / 2 pi less the nearest whole number. Whole turns drop out of each exact product."""
    wide, total = x.to(f64), const(0, f64)
    for number, piece in enumerate(_TWO_OVER_PI, 1):
        part = wide * math.ldexp(piece, -2 - _SPARE_BITS * number)
        total = total + (part - rint(part))
    return select(x.equals(0), wide, total - rint(total))


def _sine(turns: Val) -> Val:
    angle = turns * (2 * math.pi)
    return (angle * polynomial(angle * angle, _SINE)).to(f32)


def _log(x: Val) -> Val:
    bits = x.bitcast(s64)
    n = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (n << 52)).bitcast(f64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return fma(n.to(f64), math.log(2), 2.0 * s * polynomial(s * s, _ATANH))


def _exp(x: Val) -> Val:
    x = clamp(x, -200.0, 200.0)  # beyond f32 either way
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    scale = ((shifted.bitcast(s64) + 1023) << 52).bitcast(f64)
    return polynomial(fma(shifted - _ROUNDER, -math.log(2), x), _EXP) * scale

"""Vector maths in f32, with no library calls.

Each function states its largest error in units in the last place (ulp), which the tests hold it
to with and without FMA. NaN gives NaN, and infinities give the limits. The coefficients are
minimax fits of the relative error on the stated ranges.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opweld.jit.trace import current
from opweld.jit.values import Val, fma, intrinsic, larger, select, smaller
from opweld.tensor.dtypes import f32, s32, s64

_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the last bits

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.500000006, 0.166665427, 0.0416662804, 0.00836663248, 0.00139465921)
# (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.172
_LOG = (0.666667771, 0.399774434, 0.298745981)
# erf(x) / x in x^2, for |x| <= 4
_ERF_TOP = (1.12837914, 0.193545841, 0.0531018544, 0.00388337973, 0.000284567111, 1.98678127e-6)
_ERF_BOTTOM = (1.0, 0.504858091, 0.115350327, 0.0152073212, 0.00118558063, 3.7420228e-5)
# (erfc(x) ^ (-1/16) - 1) / x, for 0 <= x <= 4.6
_ERFC = (
    *(0.0705237746, 0.0422740025, 0.00929780138, 0.000118570184),
    *(0.00028160165, 6.19950376e-5, -1.31311703e-5, 2.54406216e-6),
)
# tanh(x) / x in x^2, for |x| <= 9
_TANH_TOP = (1.0, 0.133810252, 0.00349558765, 2.06090752e-5, 1.33546526e-8)
_TANH_BOTTOM = (1.0, 0.467143408, 0.0258769803, 0.000328563407, 7.77655447e-7)


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """The constant term comes first."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def clamp(x: Val, low: float, high: float) -> Val:
    """NaN passes through."""
    result: Val = smaller(high, larger(low, x))
    return result


def exp(x: Val) -> Val:
    """Within 2 ulp."""
    n, rest = _exp_parts(clamp(x, -104.0, 89.0))
    half = n >> 1  # two steps reach both the denormals and infinity
    return (rest + 1.0) * _two_to(half) * _two_to(n - half)


def exp_of_nonpositive(x: Val) -> Val:
    """A shorter `exp` for softmax: within 2 ulp for -87 <= x <= 0, and exactly 0 below -88."""
    n, rest = _exp_parts(larger(-88.0, x))
    scale = _two_to(n)
    return fma(rest, scale, scale)


def expm1(x: Val) -> Val:
    """`exp(x) - 1`, within 3 ulp."""
    n, rest = _exp_parts(clamp(x, -30.0, 89.0))
    half = _two_to(n - 1)
    return select(abs(x) < 2.0**-25, x, fma(rest, half, half - 0.5) * 2.0)


def log(x: Val) -> Val:
    """Within 2 ulp."""
    return log_by_series(x, _LOG, _LN2_HIGH, _LN2_LOW)


def log1p(x: Val, log: Callable[[Val], Val] = log) -> Val:
    """`log(1 + x)`, within 4 ulp. The quotient undoes the rounding of the sum."""
    y = x + 1.0
    return select(y.equals(1) | x.equals(math.inf), x, log(y) * (x / (y - 1.0)))


def log_by_series(x: Val, series: Sequence[float], ln2_high: float, ln2_low: float) -> Val:
    """In f32 or f64, given that type's constants."""
    facts, integer = np.finfo(x.dtype.numpy), s32 if x.dtype is f32 else s64
    digits, root = int(facts.nmant), int(np.sqrt(0.5, dtype=facts.dtype).view(integer.numpy))
    tiny = x < float(facts.smallest_normal)
    bits = select(tiny, x * 2.0**digits, x).bitcast(integer)
    n = (bits - root) >> digits  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    f = (bits - (n << digits)).bitcast(x.dtype) - 1.0
    s = f / (f + 2.0)
    small = fma(s, s * s * polynomial(s * s, series) - f, f)
    power = select(tiny, n - digits, n).to(x.dtype)
    result = fma(power, ln2_high, fma(power, ln2_low, small))
    result = select(x.equals(0), -math.inf, select(x < math.inf, result, x))
    return select(x < 0, math.nan, result)


def erf(x: Val) -> Val:
    """Within 8 ulp, and exactly 1 from 4 on."""
    return _odd_ratio(x, 4.0, _ERF_TOP, _ERF_BOTTOM)


def erfc(x: Val) -> Val:
    """`1 - erf(x)`, within 3e-7, and within 3e-5 of itself up to x = 3.4, where it is 1e-6."""
    size = abs(x)
    excess = size * polynomial(size, _ERFC)
    for _ in range(4):  # squares 1 + excess without rounding the sum
        excess = excess * (excess + 2.0)
    tail = 1.0 / (excess + 1.0)
    return select(x < 0, 2.0 - tail, tail)


def tanh(x: Val) -> Val:
    """Within 8 ulp, and exactly 1 from 9 on."""
    return _odd_ratio(x, 9.0, _TANH_TOP, _TANH_BOTTOM)


def rint(x: Val) -> Val:
    """The nearest whole number, ties to even."""
    if _has_rounding():
        return intrinsic("roundeven", x)
    big = 2.0 ** (23 if x.dtype is f32 else 52)
    return select(abs(x) < big, intrinsic("copysign", abs(x) + big - big, x), x)


def floor(x: Val) -> Val:
    if _has_rounding():
        return intrinsic("floor", x)
    nearest = rint(x)
    return select(nearest > x, nearest - 1.0, nearest)


def ceil(x: Val) -> Val:
    return intrinsic("ceil", x) if _has_rounding() else -floor(-x)


def _has_rounding() -> bool:
    return current().target.has("sse4.1") or current().target.is_arm


def _exp_parts(x: Val) -> tuple[Val, Val]:
    """`n` and `rest` such that exp(x) = 2^n * (1 + rest)."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return shifted.bitcast(s32) - 0x4B400000, fma(r * r, polynomial(r, _EXP), r)


def _two_to(n: Val) -> Val:
    return ((n + 127) << 23).bitcast(f32)


def _odd_ratio(x: Val, reach: float, top: Sequence[float], bottom: Sequence[float]) -> Val:
    """A function that runs from -1 to 1, as x * top(x^2) / bottom(x^2) within its reach.

    Beyond it only the first factor goes on growing, which the last clamp turns into exactly 1.
    """
    square = smaller(reach * reach, x * x)
    return clamp(x * polynomial(square, top) / polynomial(square, bottom), -1.0, 1.0)

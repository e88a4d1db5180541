"""Vector maths in f64, with no library calls.

The ranges are reduced as in `maths.py`, and the errors are stated in the same way, in ulp of f64.
The polynomials are Taylor series, but for that of `erfc`, which is a Chebyshev fit.
"""

import math
import operator
import sys

from opweld.jit import maths
from opweld.jit.control import Var, block, repeat
from opweld.jit.lanes import fold_lanes
from opweld.jit.maths import clamp, polynomial
from opweld.jit.values import Val, align, fma, intrinsic, select, smaller
from opweld.tensor.dtypes import f64, s64

_LN2_HIGH = 2977044472 / 2**32  # few bits, so that its product with an exponent is exact
_LN2_LOW = -4.2009150726810846e-11
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the last bits
_MANTISSA = (1 << 52) - 1
_LEAST_NORMAL = sys.float_info.min

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = [1 / math.factorial(n) for n in range(2, 14)]
# (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.172
_LOG = [2 / (2 * n + 1) for n in range(1, 11)]
# erf(x) / x in x^2, for |x| <= 1
_ERF = [(-1) ** n / math.factorial(n) / (n + 0.5) / math.sqrt(math.pi) for n in range(18)]
# (1 + 2x) exp(x^2) erfc(x) in (x - 4) / (x + 4), for 0 <= x <= 28
_ERFC = (
    *(1.2329951186255526, -0.1396211168405629, 0.01537965210262074, 0.06809705425473732),
    *(-0.10103906603635213, 0.09373283499679412, -0.06633036581152939, 0.03716751556249286),
    *(-0.016197734059115006, 0.005031969755895426, -7.5777334141333e-4, -1.9925550755614952e-4),
    *(1.50622243948303e-4, -2.4403169244974074e-5, -1.1224789135154701e-5, 5.7178872846321855e-6),
    *(3.0135049944875397e-7, -8.351619688696847e-7, 6.270727157198311e-8, 1.1534943745754157e-7),
    *(-7.71541861441783e-9, -1.3670989863347383e-8, -1.8206098680308682e-9),
)


def exp(x: Val) -> Val:
    """Within 2 ulp."""
    n, rest = _exp_parts(clamp(x, -746.0, 710.0))
    half = n >> 1  # two steps reach both the denormals and infinity
    return (rest + 1.0) * _two_to(half) * _two_to(n - half)


def expm1(x: Val) -> Val:
    """`exp(x) - 1`, within 3 ulp."""
    n, rest = _exp_parts(clamp(x, -60.0, 710.0))
    half = _two_to(n - 1)
    return select(abs(x) < 2.0**-54, x, fma(rest, half, half - 0.5) * 2.0)


def log(x: Val) -> Val:
    """Within 2 ulp."""
    return maths.log_by_series(x, _LOG, _LN2_HIGH, _LN2_LOW)


def log1p(x: Val) -> Val:
    """Within 4 ulp."""
    return maths.log1p(x, log)


def tanh(x: Val) -> Val:
    """Within 4 ulp, and exactly 1 from 20 on."""
    grown = expm1(2.0 * smaller(20.0, abs(x)))
    return intrinsic("copysign", grown / (grown + 2.0), x)


def erf(x: Val) -> Val:
    """Within 3 ulp."""
    far = intrinsic("copysign", 1.0 - erfc(abs(x)), x)
    return select(abs(x) < 1.0, x * polynomial(x * x, _ERF), far)


def erfc(x: Val) -> Val:
    """`1 - erf(x)`, within 8 ulp."""
    size = smaller(28.0, abs(x))
    high = (size.bitcast(s64) >> 27 << 27).bitcast(f64)  # few bits, so that its square is exact
    scaled = polynomial((size - 4.0) / (size + 4.0), _ERFC) / fma(size, 2.0, 1.0)
    tail = fma(scaled, expm1((high - size) * (high + size)), scaled) * exp(-(high * high))
    return select(x < 0, 2.0 - tail, tail)


def fmod(a: Val, b: Val) -> Val:
    """Exact: a binary long division, which goes on until every lane is done.

    A denormal divisor counts as zero.
    """
    size, divisor = align(abs(a), abs(b))
    is_defined = (size < math.inf) & (divisor >= _LEAST_NORMAL)
    mantissa = divisor.bitcast(s64) & _MANTISSA
    with block():
        rest = Var(select(is_defined, size, math.nan))
        with repeat(lambda: fold_lanes(rest.value >= divisor, operator.or_)):
            aligned = (rest.value.bitcast(s64) & ~_MANTISSA | mantissa).bitcast(f64)
            multiple = select(aligned > rest.value, aligned * 0.5, aligned)
            rest.value = select(rest.value >= divisor, rest.value - multiple, rest.value)
        return intrinsic("copysign", rest.value, a)


def _exp_parts(x: Val) -> tuple[Val, Val]:
    """`n` and `rest` such that exp(x) = 2^n * (1 + rest)."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return shifted.bitcast(s64) - 0x4338000000000000, fma(r * r, polynomial(r, _EXP), r)


def _two_to(n: Val) -> Val:
    return ((n + 1023) << 52).bitcast(f64)

"""Comparisons and choices on sizes. A truth is a `Dim` that is 0 or 1.

All of it is made of minima and maxima, so whatever can be proved simplifies away.
"""

from opweld.tensor.dims import Dim, at_most, maximum, minimum


def is_negative(size: Dim) -> Dim:
    """It negates nothing, so the least 64-bit integer does not overflow."""
    if at_most(0, size):
        return 0
    return 1 if at_most(size, -1) else maximum(-maximum(size, -1), 0)


def is_less(a: Dim, b: Dim) -> Dim:
    return is_negative(a - b)


def is_equal(a: Dim, b: Dim) -> Dim:
    return maximum(1 - is_less(a, b) - is_less(b, a), 0)


def choose(truth: Dim, a: Dim, b: Dim) -> Dim:
    return truth * a + (1 - truth) * b


def clamped(size: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(size, low), high)


def truncated_quotient(a: Dim, b: Dim) -> Dim:
    """Rounded toward zero, for a positive divisor."""
    return (a + (b - 1) * is_negative(a)) // b

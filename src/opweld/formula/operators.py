"""Python's operators and the primitive functions, for single elements and whole fields alike.

`==` keeps its usual meaning; `equal` compares values.
"""

from typing import Any, Self, TypeVar


class Operators:
    priority = 0  # of mixed operands, the type with the highest decides
    __array_ufunc__ = None

    @classmethod
    def apply(cls, function: str, *operands: Any) -> Any:
        raise NotImplementedError

    def _call(self, function: str, *operands: Any) -> Self:
        result: Self = call(function, *operands)
        return result

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values; use where(condition, a, b)")

    def __add__(self, other: object) -> Self:
        return self._call("add", self, other)

    def __radd__(self, other: object) -> Self:
        return self._call("add", other, self)

    def __sub__(self, other: object) -> Self:
        return self._call("subtract", self, other)

    def __rsub__(self, other: object) -> Self:
        return self._call("subtract", other, self)

    def __mul__(self, other: object) -> Self:
        return self._call("multiply", self, other)

    def __rmul__(self, other: object) -> Self:
        return self._call("multiply", other, self)

    def __truediv__(self, other: object) -> Self:
        return self._call("divide", self, other)

    def __rtruediv__(self, other: object) -> Self:
        return self._call("divide", other, self)

    def __neg__(self) -> Self:
        return self._call("negative", self)

    def __abs__(self) -> Self:
        return self._call("absolute", self)

    def __lt__(self, other: object) -> Self:
        return self._call("less", self, other)

    def __le__(self, other: object) -> Self:
        return self._call("less_equal", self, other)

    def __gt__(self, other: object) -> Self:
        return self._call("less", other, self)

    def __ge__(self, other: object) -> Self:
        return self._call("less_equal", other, self)

    def __and__(self, other: object) -> Self:
        return self._call("bitwise_and", self, other)

    def __or__(self, other: object) -> Self:
        return self._call("bitwise_or", self, other)

    def __xor__(self, other: object) -> Self:
        return self._call("bitwise_xor", self, other)

    def __lshift__(self, other: object) -> Self:
        """The count is less than the width of the wide type."""
        return self._call("left_shift", self, other)

    def __rshift__(self, other: object) -> Self:
        return self._call("right_shift", self, other)

    def __invert__(self) -> Self:
        return self._call("invert", self)


T = TypeVar("T", bound=Operators)


def call(function: str, *operands: Any) -> Any:
    """Apply a primitive by name."""
    leader = max((x for x in operands if isinstance(x, Operators)), key=lambda x: x.priority)
    return leader.apply(function, *operands)


def where(condition: T, a: object, b: object) -> T:
    return condition._call("where", condition, a, b)


def equal(a: T, b: object) -> T:
    return a._call("equal", a, b)


def isnan(x: T) -> T:
    return x._call("not_equal", x, x)


def maximum(a: T, b: object) -> T:
    """NaN if either is."""
    return a._call("maximum", a, b)


def minimum(a: T, b: object) -> T:
    """NaN if either is."""
    return a._call("minimum", a, b)


def clip(x: T, low: object, high: object) -> T:
    return minimum(maximum(x, low), high)


def quotient(a: T, b: object) -> T:
    """Integer division toward zero. Dividing by zero gives 0."""
    return a._call("quotient", a, b)


def sqrt(x: T) -> T:
    return x._call("sqrt", x)


def exp(x: T) -> T:
    return x._call("exp", x)


def exp_of_nonpositive(x: T) -> T:
    """A cheaper `exp`, for x <= 0."""
    return x._call("exp_of_nonpositive", x)


def expm1(x: T) -> T:
    return x._call("expm1", x)


def log(x: T) -> T:
    return x._call("log", x)


def log1p(x: T) -> T:
    return x._call("log1p", x)


def tanh(x: T) -> T:
    return x._call("tanh", x)


def erf(x: T) -> T:
    return x._call("erf", x)


def erfc(x: T) -> T:
    return x._call("erfc", x)


def floor(x: T) -> T:
    return x._call("floor", x)


def ceil(x: T) -> T:
    return x._call("ceil", x)


def rint(x: T) -> T:
    """Round to the nearest whole number, ties to even."""
    return x._call("rint", x)


def sin(x: T) -> T:
    return x._call("sin", x)


def cos(x: T) -> T:
    return x._call("cos", x)


def arctan(x: T) -> T:
    return x._call("arctan", x)


def power(base: T, exponent: object) -> T:
    """Of floats, with the special cases of C's `pow`."""
    return base._call("power", base, exponent)


def fmod(a: T, b: object) -> T:
    """The exact remainder of floats, with the sign of `a`."""
    return a._call("fmod", a, b)

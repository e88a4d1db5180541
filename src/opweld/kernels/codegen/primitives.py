"""The primitive functions of formulas, as traced code."""

import operator
from collections.abc import Callable

from opweld.errors import UnsupportedError
from opweld.formula.expr import Apply, Constant
from opweld.jit import double_maths, maths, wide_maths
from opweld.jit.values import Val, intrinsic, larger, select, smaller
from opweld.tensor.dtypes import f64


def _extreme(pick: Callable[[Val, Val], Val]) -> Callable[[Val, Val], Val]:
    """`pick` passes on a NaN in its second operand; this passes on one in either."""
    return lambda a, b: select(a.differs(a), a, pick(a, b)) if a.dtype.is_float else pick(a, b)


def _quotient(a: Val, b: Val) -> Val:
    """The two divisors that can trap never reach the instruction."""
    flips = b.equals(-1) if b.dtype.kind == "signed" else b < 0
    safe = select(b.equals(0) | flips, 1, b)
    return select(b.equals(0), 0, select(flips, -a, a / safe))


PRIMITIVES: dict[str, Callable[..., Val]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": _quotient,
    "negative": operator.neg,
    "absolute": operator.abs,
    "maximum": _extreme(larger),
    "minimum": _extreme(smaller),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Val.equals,
    "not_equal": Val.differs,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "invert": operator.invert,
    "where": select,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "floor": maths.floor,
    "ceil": maths.ceil,
    "rint": maths.rint,
}
SINGLE_PRECISION: dict[str, Callable[..., Val]] = {
    "exp": maths.exp,
    "exp_of_nonpositive": maths.exp_of_nonpositive,
    "expm1": maths.expm1,
    "log": maths.log,
    "log1p": maths.log1p,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "erfc": maths.erfc,
    "sin": wide_maths.sin,
    "cos": wide_maths.cos,
    "arctan": wide_maths.arctan,
    "power": wide_maths.power,
    "fmod": wide_maths.fmod,
}
DOUBLE_PRECISION: dict[str, Callable[..., Val]] = {
    "exp": double_maths.exp,
    "exp_of_nonpositive": double_maths.exp,
    "expm1": double_maths.expm1,
    "log": double_maths.log,
    "log1p": double_maths.log1p,
    "tanh": double_maths.tanh,
    "erf": double_maths.erf,
    "erfc": double_maths.erfc,
    "fmod": double_maths.fmod,
}


def emit_primitive(expr: Apply, args: list[Val]) -> Val:
    if expr.function in SINGLE_PRECISION:
        functions = DOUBLE_PRECISION if expr.dtype is f64 else SINGLE_PRECISION
        if expr.function not in functions:
            raise UnsupportedError(f"{expr.function} is not available in f64; cast to f32 first")
        return functions[expr.function](*args)
    *_, bound = expr.args
    if expr.function in ("maximum", "minimum") and isinstance(bound, Constant):
        if bound.value == bound.value:  # only the other operand can be NaN, so one instruction does
            x, limit = args
            clamped: Val = (larger if expr.function == "maximum" else smaller)(limit, x)
            return clamped
    return PRIMITIVES[expr.function](*args)

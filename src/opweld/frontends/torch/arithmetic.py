"""Elementwise ops, their gradients, and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import fx
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from opweld import ops
from opweld.frontends.torch.context import (
    LoweringContext,
    Operand,
    Results,
    cast,
    decline_unless,
    lowers,
    promoted,
    reshaped,
)
from opweld.frontends.torch.tensors import dtype_of
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dims import product
from opweld.tensor.dtypes import boolean, f32, u8

_PRODUCTS = (-2, -1, -0.5, 0.5, 1, 2, 3)  # exponents that products and roots give exactly

# Functions of operands that have been promoted to the result's type.
PROMOTING: dict[str, Callable[..., Value]] = {
    **{
        name.lower(): getattr(ops, name)()
        for name in (
            *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh"),
            *("Erf", "Exp", "Expm1", "Floor", "HardSwish", "Log", "Log1p", "Maximum", "Minimum"),
            *("Mish", "Reciprocal", "ReLU", "Round", "Sigmoid", "Sin", "Sinh", "Sqrt", "Tan"),
            "Tanh",
        )
    },
    "neg": ops.Negate(),
    "sign": lambda x: ops.Select()(ops.Or()(ops.Less()(x, 0), ops.Less()(0, x)), ops.Sign()(x), 0),
    "trunc": lambda x: ops.Select()(ops.Less()(x, 0), ops.Ceil()(x), ops.Floor()(x)),
    "rsqrt": lambda x: ops.Reciprocal()(ops.Sqrt()(x)),
    "log2": lambda x: _logarithm(x, 2),
    "log10": lambda x: _logarithm(x, 10),
    "exp2": lambda x: ops.Power()(2, x),
    "prims::fma": lambda a, b, c: a * b + c,
    "silu": lambda x: x * ops.Sigmoid()(x),
    "hardsigmoid": ops.HardSigmoid(alpha=1 / 6, beta=0.5),
    "pow.Tensor_Tensor pow.Scalar": ops.Power(),
    "bitwise_and.Tensor bitwise_and.Scalar logical_and": ops.And(),
    "bitwise_or.Tensor bitwise_or.Scalar logical_or": ops.Or(),
    "bitwise_xor.Tensor bitwise_xor.Scalar logical_xor": ops.Xor(),
    "bitwise_not logical_not": ops.Not(),
    "clamp_min clamp_min.Tensor": ops.Maximum(),
    "clamp_max clamp_max.Tensor": ops.Minimum(),
    "tanh_backward": lambda diff, y: ops.TanhBackward()(y, diff),
    "sigmoid_backward": lambda diff, y: ops.SigmoidBackward()(y, diff),
    "hardswish_backward": lambda diff, x: ops.HardSwishBackward()(x, diff),
    "mish_backward": lambda diff, x: ops.MishBackward()(x, diff),
}
# Functions of operands that have been promoted to each other's type.
COMPARING: dict[str, Callable[..., Value]] = {
    "eq.Tensor eq.Scalar": ops.Equal(),
    "ne.Tensor ne.Scalar": lambda a, b: ops.Not()(ops.Equal()(a, b)),
    "lt.Tensor lt.Scalar": ops.Less(),
    "le.Tensor le.Scalar": ops.LessEqual(),
    "gt.Tensor gt.Scalar": lambda a, b: ops.Less()(b, a),
    "ge.Tensor ge.Scalar": lambda a, b: ops.LessEqual()(b, a),
    "isnan": ops.IsNaN(),
    "isinf": ops.IsInf(),
}


def _logarithm(x: Value, base: int) -> Value:
    """Exact at whole powers of the base, since callers often floor it."""
    near = ops.Log()(x) * (1 / math.log(base))
    whole = ops.Round()(near)
    return ops.Select()(ops.Equal()(ops.Power()(base, whole), x), whole, near)


def _promoting(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda context, *operands: function(*map(context.promoted, operands))


def _comparing(function: Callable[..., Value]) -> Callable[..., Value]:
    def lower(context: LoweringContext, *operands: Operand) -> Value:
        traced: Any = fx.map_arg(context.node.args, lambda node: node.meta["val"])
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        common = dtype_of(elementwise_dtypes(*traced, type_promotion_kind=kind)[1])
        return function(*(promoted(x, common) for x in operands))

    return lower


for _table, _wrap in ((PROMOTING, _promoting), (COMPARING, _comparing)):
    for _names, _function in _table.items():
        lowers(_names)(_wrap(_function))


def _scaled(context: LoweringContext, x: Operand, factor: Operand) -> Value:
    return context.operand(x) if factor == 1 else context.operand(x) * context.operand(factor)


def _term(context: LoweringContext, x: Operand, alpha: Operand) -> Value:
    return _scaled(context, context.promoted(x), 1 if alpha == 1 else cast(alpha, context.dtype))


@lowers("add.Tensor add.Scalar")
def add(context: LoweringContext, a: Operand, b: Operand, alpha: Operand) -> Value:
    return context.promoted(a) + _term(context, b, alpha)


@lowers("sub.Tensor sub.Scalar")
def subtract(context: LoweringContext, a: Operand, b: Operand, alpha: Operand) -> Value:
    return context.promoted(a) - _term(context, b, alpha)


@lowers("rsub.Tensor rsub.Scalar")
def subtract_from(context: LoweringContext, a: Operand, b: Operand, alpha: Operand) -> Value:
    return subtract(context, b, a, alpha)


def _factor(context: LoweringContext, b: Operand) -> Value:
    """torch does not round a second factor or a divisor that is a single number."""
    single = not isinstance(b, Value) or b.type.size == 1
    return context.operand(b) if single and context.dtype.is_float else context.promoted(b)


@lowers("mul.Tensor mul.Scalar")
def multiply(context: LoweringContext, a: Operand, b: Operand) -> Value:
    op = ops.And() if context.dtype is boolean else ops.Multiply()
    return op(context.promoted(a), _factor(context, b))


def _divisor(context: LoweringContext, b: Operand) -> Value:
    """In the result's type."""
    safe = context.dtype.is_float or not (isinstance(b, Value) or b == 0)
    decline_unless(safe, "an integer divisor may be zero, which torch reports")
    return context.operand(cast(b, context.dtype))


@lowers("remainder.Tensor remainder.Scalar")
def remainder(context: LoweringContext, a: Operand, b: Operand) -> Value:
    return ops.Remainder()(context.promoted(a), _divisor(context, b))


@lowers("fmod.Tensor fmod.Scalar")
def truncated_remainder(context: LoweringContext, a: Operand, b: Operand) -> Value:
    return ops.Remainder(truncated=True)(context.promoted(a), _divisor(context, b))


@lowers("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar")
def true_divide(context: LoweringContext, a: Operand, b: Operand) -> Value:
    return context.promoted(a) / _factor(context, b)


@lowers("div.Tensor_mode div.Scalar_mode floor_divide")
def divide(context: LoweringContext, a: Operand, b: Operand, mode: str | None = "floor") -> Value:
    if context.dtype.is_float:
        decline_unless(mode != "floor", "it floors a quotient of floats")
        quotient = true_divide(context, a, b)
        if isinstance(b, Value) and b.type.size != 1:
            quotient = context.promoted(quotient)
        return PROMOTING["trunc"](quotient) if mode else quotient
    a, b = context.promoted(a), _divisor(context, b)
    if mode != "floor":
        return a / b
    truncated = a / b  # one too high where flooring would leave another remainder
    exact = ops.Equal()(ops.Remainder()(a, b), ops.Remainder(truncated=True)(a, b))
    return ops.Select()(exact, truncated, truncated - 1)


@lowers("pow.Tensor_Scalar")
def rounded_power(context: LoweringContext, x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, int) and abs(exponent) > 2**24 and context.dtype is f32:
        return ops.Power()(context.promoted(x), np.array(exponent))  # f32 would lose its parity
    exponent = exponent if exponent in _PRODUCTS else cast(exponent, context.dtype)
    return _power(context, context.promoted(x), exponent)


def _power(context: LoweringContext, x: Value, exponent: Operand) -> Value:
    if context.dtype.is_float and exponent in _PRODUCTS:
        return ops.Pow(beta=exponent)(context.operand(x))
    return ops.Power()(context.operand(x), context.operand(exponent))


@lowers("where.self")
def where(context: LoweringContext, condition: Value, a: Operand, b: Operand) -> Value:
    return ops.Select()(condition, cast(a, context.dtype), cast(b, context.dtype))


@lowers("clamp clamp.Tensor hardtanh")
def clamp(context: LoweringContext, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = (
        context.operand(x)
        if low is None
        else ops.Maximum()(context.operand(x), context.operand(low))
    )
    return x if high is None else ops.Minimum()(x, context.operand(high))


@lowers("threshold")
def threshold(context: LoweringContext, x: Value, bar: Operand, value: Operand) -> Value:
    """Unlike a comparison, this does not round the threshold."""
    below = ops.LessEqual()(context.operand(x), context.operand(bar))
    return ops.Select()(below, cast(value, context.dtype), x)


@lowers("threshold_backward")
def threshold_backward(context: LoweringContext, diff: Value, x: Value, bar: Operand) -> Value:
    return ops.Select()(
        ops.LessEqual()(context.operand(x), context.operand(bar)), 0, context.operand(diff)
    )


@lowers("gelu")
def gelu(context: LoweringContext, x: Value, approximate: str) -> Value:
    return ops.GELU(mode="gelu_tanh" if approximate == "tanh" else "gelu_erf")(x)


@lowers("gelu_backward")
def gelu_backward(context: LoweringContext, diff: Value, x: Value, approximate: str) -> Value:
    return ops.GELUBackward(mode="gelu_tanh" if approximate == "tanh" else "gelu_erf")(x, diff)


@lowers("leaky_relu")
def leaky_relu(context: LoweringContext, x: Value, slope: float) -> Value:
    return ops.LeakyReLU(alpha=slope)(x)


@lowers("elu")
def elu(
    context: LoweringContext, x: Value, alpha: float, scale: float, input_scale: float
) -> Value:
    below = ops.Expm1()(_scaled(context, x, input_scale)) * (alpha * scale)
    return ops.Select()(ops.Less()(0, x), _scaled(context, x, scale), below)


def _axes(x: Value, axes: Sequence[int] | int | None) -> list[int]:
    """None, or an empty list, means all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []


def _reduce(
    context: LoweringContext, kind: str, x: Value, axes: Sequence[int] | int | None
) -> Value:
    op: Op = getattr(ops, kind)(axes=_axes(x, axes), keep_dims=len(context.shape) == x.rank)
    return op(x)


def _reducing(kind: str) -> Callable[..., Value]:
    def lower(context: LoweringContext, x: Value, axes: Any = None, *_: object) -> Value:
        axes = axes if isinstance(axes, list | int) else None  # the overload has no axes
        x = cast(cast(x, context.dtype), u8) if context.dtype is boolean else cast(x, context.dtype)
        return _reduce(context, kind, x, axes)

    return lower


lowers("sum sum.dim_IntList")(_reducing("ReduceSum"))
lowers("mean mean.dim")(_reducing("ReduceMean"))
lowers("prod prod.dim_int")(_reducing("ReduceProd"))
lowers("max amax")(_reducing("ReduceMax"))
lowers("min amin")(_reducing("ReduceMin"))


@lowers("any any.dim any.dims")
def any_true(context: LoweringContext, x: Value, axes: Any = None, *_: object) -> Value:
    flags = cast(cast(x, boolean), u8)
    return flags if axes == [] else _reduce(context, "ReduceMax", flags, axes)


@lowers("linalg_vector_norm")
def norm(
    context: LoweringContext, x: Value, order: float, axes: Sequence[int] | None, *_: object
) -> Value:
    if order in (1, 2):
        return _reduce(context, f"ReduceL{order:.0f}", context.operand(x), axes)
    sizes = ops.Abs()(context.operand(x))
    if math.isinf(order):
        return _reduce(context, "ReduceMax" if order > 0 else "ReduceMin", sizes, axes)
    if order == 0:
        return _reduce(context, "ReduceSum", context.operand(cast(x, boolean)), axes)
    return _power(
        context, _reduce(context, "ReduceSum", _power(context, sizes, order), axes), 1 / order
    )


@lowers("var_mean.correction")
def variance_and_mean(
    context: LoweringContext,
    x: Value,
    axes: Sequence[int] | None,
    correction: float | None,
    *_: object,
) -> list[Value]:
    x, axes = context.operand(x), _axes(x, axes)
    mean = ops.ReduceMean(axes=axes, keep_dims=True)(x)
    count = context.operand(product(x.shape[axis] for axis in axes))
    freedom = ops.Maximum()(count - (1 if correction is None else correction), 0)
    squares = _reduce(context, "ReduceSum", ops.SquaredDifference()(x, mean), axes)
    return [squares / freedom, reshaped(mean, context.shape)]


@lowers("var.correction")
def variance(context: LoweringContext, *arguments: Any) -> Value:
    return variance_and_mean(context, *arguments)[0]


def _position(kind: str) -> Callable[..., Value]:
    def lower(context: LoweringContext, x: Value, axis: int | None, keep: bool) -> Value:
        x = x.reshape(x.type.size) if axis is None or not x.rank else x
        return reshaped(getattr(ops, kind)(axis=axis or 0, keep_dims=keep)(x), context.shape)

    return lower


def _extreme(which: str) -> Callable[..., Results]:
    def lower(context: LoweringContext, x: Value, axis: int, keep: bool) -> Results:
        position = _position(f"Arg{which}")(context, x, axis, keep)
        return [_reduce(context, f"Reduce{which}", x, axis), position]

    return lower


lowers("argmax")(_position("ArgMax"))
lowers("argmin")(_position("ArgMin"))
lowers("max.dim")(_extreme("Max"))
lowers("min.dim")(_extreme("Min"))


@lowers("cumsum")
def running_sum(context: LoweringContext, x: Value, axis: int, *_: object) -> Value:
    return ops.Cumulative(axis=axis)(context.promoted(x))


@lowers("cumprod")
def running_product(context: LoweringContext, x: Value, axis: int, *_: object) -> Value:
    return ops.Cumulative(axis=axis, fold="multiply")(context.promoted(x))

"""Elementwise ops, their gradients, and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from opweld import ops
from opweld.frontends.torch.site import (
    Operand,
    Results,
    Site,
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
from opweld.tensor.dtypes import boolean, u8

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
    return lambda site, *operands: function(*map(site.promoted, operands))


def _comparing(function: Callable[..., Value]) -> Callable[..., Value]:
    def lower(site: Site, *operands: Operand) -> Value:
        traced: Any = fx.map_arg(site.node.args, lambda node: node.meta["val"])
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        common = dtype_of(elementwise_dtypes(*traced, type_promotion_kind=kind)[1])
        return function(*(promoted(x, common) for x in operands))

    return lower


for _table, _wrap in ((PROMOTING, _promoting), (COMPARING, _comparing)):
    for _names, _function in _table.items():
        lowers(_names)(_wrap(_function))


def _scaled(site: Site, x: Operand, factor: Operand) -> Value:
    return site.operand(x) if factor == 1 else site.operand(x) * site.operand(factor)


def _term(site: Site, x: Operand, alpha: Operand) -> Value:
    return _scaled(site, site.promoted(x), 1 if alpha == 1 else cast(alpha, site.dtype))


@lowers("add.Tensor add.Scalar")
def add(site: Site, a: Operand, b: Operand, alpha: Operand) -> Value:
    return site.promoted(a) + _term(site, b, alpha)


@lowers("sub.Tensor sub.Scalar")
def subtract(site: Site, a: Operand, b: Operand, alpha: Operand) -> Value:
    return site.promoted(a) - _term(site, b, alpha)


@lowers("rsub.Tensor rsub.Scalar")
def subtract_from(site: Site, a: Operand, b: Operand, alpha: Operand) -> Value:
    return subtract(site, b, a, alpha)


def _factor(site: Site, b: Operand) -> Value:
    """torch does not round a second factor or a divisor that is a single number."""
    single = not isinstance(b, Value) or b.type.size == 1
    return site.operand(b) if single and site.dtype.is_float else site.promoted(b)


@lowers("mul.Tensor mul.Scalar")
def multiply(site: Site, a: Operand, b: Operand) -> Value:
    op = ops.And() if site.dtype is boolean else ops.Multiply()
    return op(site.promoted(a), _factor(site, b))


def _divisor(site: Site, b: Operand) -> Value:
    """In the result's type."""
    safe = site.dtype.is_float or not (isinstance(b, Value) or b == 0)
    decline_unless(safe, "an integer divisor may be zero, which torch reports")
    return site.operand(cast(b, site.dtype))


@lowers("remainder.Tensor remainder.Scalar")
def remainder(site: Site, a: Operand, b: Operand) -> Value:
    return ops.Remainder()(site.promoted(a), _divisor(site, b))


@lowers("fmod.Tensor fmod.Scalar")
def truncated_remainder(site: Site, a: Operand, b: Operand) -> Value:
    return ops.Remainder(truncated=True)(site.promoted(a), _divisor(site, b))


@lowers("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar")
def true_divide(site: Site, a: Operand, b: Operand) -> Value:
    return site.promoted(a) / _factor(site, b)


@lowers("div.Tensor_mode div.Scalar_mode floor_divide")
def divide(site: Site, a: Operand, b: Operand, mode: str | None = "floor") -> Value:
    if site.dtype.is_float:
        decline_unless(mode != "floor", "it floors a quotient of floats")
        quotient = true_divide(site, a, b)
        if isinstance(b, Value) and b.type.size != 1:
            quotient = site.promoted(quotient)
        return PROMOTING["trunc"](quotient) if mode else quotient
    a, b = site.promoted(a), _divisor(site, b)
    if mode != "floor":
        return a / b
    truncated = a / b  # one too high where flooring would leave another remainder
    exact = ops.Equal()(ops.Remainder()(a, b), ops.Remainder(truncated=True)(a, b))
    return ops.Select()(exact, truncated, truncated - 1)


@lowers("pow.Tensor_Scalar")
def rounded_power(site: Site, x: Value, exponent: Operand) -> Value:
    exponent = exponent if exponent in _PRODUCTS else cast(exponent, site.dtype)
    return _power(site, site.promoted(x), exponent)


def _power(site: Site, x: Value, exponent: Operand) -> Value:
    if site.dtype.is_float and exponent in _PRODUCTS:
        return ops.Pow(beta=exponent)(site.operand(x))
    return ops.Power()(site.operand(x), site.operand(exponent))


@lowers("where.self")
def where(site: Site, condition: Value, a: Operand, b: Operand) -> Value:
    return ops.Select()(condition, cast(a, site.dtype), cast(b, site.dtype))


@lowers("clamp clamp.Tensor hardtanh")
def clamp(site: Site, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = site.operand(x) if low is None else ops.Maximum()(site.operand(x), site.operand(low))
    return x if high is None else ops.Minimum()(x, site.operand(high))


@lowers("threshold")
def threshold(site: Site, x: Value, bar: Operand, value: Operand) -> Value:
    """Unlike a comparison, this does not round the threshold."""
    below = ops.LessEqual()(site.operand(x), site.operand(bar))
    return ops.Select()(below, cast(value, site.dtype), x)


@lowers("threshold_backward")
def threshold_backward(site: Site, diff: Value, x: Value, bar: Operand) -> Value:
    return ops.Select()(ops.LessEqual()(site.operand(x), site.operand(bar)), 0, site.operand(diff))


@lowers("gelu")
def gelu(site: Site, x: Value, approximate: str) -> Value:
    return ops.GELU(mode="gelu_tanh" if approximate == "tanh" else "gelu_erf")(x)


@lowers("gelu_backward")
def gelu_backward(site: Site, diff: Value, x: Value, approximate: str) -> Value:
    return ops.GELUBackward(mode="gelu_tanh" if approximate == "tanh" else "gelu_erf")(x, diff)


@lowers("leaky_relu")
def leaky_relu(site: Site, x: Value, slope: float) -> Value:
    return ops.LeakyReLU(alpha=slope)(x)


@lowers("elu")
def elu(site: Site, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    below = ops.Expm1()(_scaled(site, x, input_scale)) * (alpha * scale)
    return ops.Select()(ops.Less()(0, x), _scaled(site, x, scale), below)


def _axes(x: Value, axes: Sequence[int] | int | None) -> list[int]:
    """None, or an empty list, means all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []


def _reduce(site: Site, kind: str, x: Value, axes: Sequence[int] | int | None) -> Value:
    op: Op = getattr(ops, kind)(axes=_axes(x, axes), keep_dims=len(site.shape) == x.rank)
    return op(x)


def _reducing(kind: str) -> Callable[..., Value]:
    def lower(site: Site, x: Value, axes: Any = None, *_: object) -> Value:
        axes = axes if isinstance(axes, list | int) else None  # the overload has no axes
        x = cast(cast(x, site.dtype), u8) if site.dtype is boolean else cast(x, site.dtype)
        return _reduce(site, kind, x, axes)

    return lower


lowers("sum sum.dim_IntList")(_reducing("ReduceSum"))
lowers("mean mean.dim")(_reducing("ReduceMean"))
lowers("prod prod.dim_int")(_reducing("ReduceProd"))
lowers("max amax")(_reducing("ReduceMax"))
lowers("min amin")(_reducing("ReduceMin"))


@lowers("any any.dim any.dims")
def any_true(site: Site, x: Value, axes: Any = None, *_: object) -> Value:
    flags = cast(cast(x, boolean), u8)
    return flags if axes == [] else _reduce(site, "ReduceMax", flags, axes)


@lowers("linalg_vector_norm")
def norm(site: Site, x: Value, order: float, axes: Sequence[int] | None, *_: object) -> Value:
    if order in (1, 2):
        return _reduce(site, f"ReduceL{order:.0f}", site.operand(x), axes)
    sizes = ops.Abs()(site.operand(x))
    if math.isinf(order):
        return _reduce(site, "ReduceMax" if order > 0 else "ReduceMin", sizes, axes)
    if order == 0:
        return _reduce(site, "ReduceSum", site.operand(cast(x, boolean)), axes)
    return _power(site, _reduce(site, "ReduceSum", _power(site, sizes, order), axes), 1 / order)


@lowers("var_mean.correction")
def variance_and_mean(
    site: Site, x: Value, axes: Sequence[int] | None, correction: float | None, *_: object
) -> list[Value]:
    x, axes = site.operand(x), _axes(x, axes)
    mean = ops.ReduceMean(axes=axes, keep_dims=True)(x)
    count = site.operand(product(x.shape[axis] for axis in axes))
    freedom = ops.Maximum()(count - (1 if correction is None else correction), 0)
    squares = _reduce(site, "ReduceSum", ops.SquaredDifference()(x, mean), axes)
    return [squares / freedom, reshaped(mean, site.shape)]


@lowers("var.correction")
def variance(site: Site, *arguments: Any) -> Value:
    return variance_and_mean(site, *arguments)[0]


def _position(kind: str) -> Callable[..., Value]:
    def lower(site: Site, x: Value, axis: int | None, keep: bool) -> Value:
        x = x.reshape(x.type.size) if axis is None or not x.rank else x
        return reshaped(getattr(ops, kind)(axis=axis or 0, keep_dims=keep)(x), site.shape)

    return lower


def _extreme(which: str) -> Callable[..., Results]:
    def lower(site: Site, x: Value, axis: int, keep: bool) -> Results:
        position = _position(f"Arg{which}")(site, x, axis, keep)
        return [_reduce(site, f"Reduce{which}", x, axis), position]

    return lower


lowers("argmax")(_position("ArgMax"))
lowers("argmin")(_position("ArgMin"))
lowers("max.dim")(_extreme("Max"))
lowers("min.dim")(_extreme("Min"))


@lowers("cumsum")
def running_sum(site: Site, x: Value, axis: int, *_: object) -> Value:
    return ops.Cumulative(axis=axis)(site.promoted(x))


@lowers("cumprod")
def running_product(site: Site, x: Value, axis: int, *_: object) -> Value:
    return ops.Cumulative(axis=axis, fold="multiply")(site.promoted(x))

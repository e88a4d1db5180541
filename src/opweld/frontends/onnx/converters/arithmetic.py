"""ONNX's pointwise ops and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from opweld import ops
from opweld.control.sizes import RULES, is_short, is_simple
from opweld.frontends.decompositions.tensors import axis_of, cast, cumulative, number, widened
from opweld.frontends.onnx.broadcasting import broadcastable
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.files import element_type
from opweld.frontends.onnx.symbolic import Symbolic, Tensor, of_sizes
from opweld.ir.graph import KINDS, TensorType, Value
from opweld.passes.widen_intermediates import rounded_to
from opweld.tensor.dims import Dim, at_most
from opweld.tensor.dtypes import FLOATS_16, DType, boolean, f32, u8
from opweld.tensor.shapes import broadcast
from opweld.tensor.size_logic import is_equal

_SAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor
HardSwish IsNaN Less Log Log1p Mish Not Or Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Xor
"""
_DIRECT = {name: name for name in _SAME.split()} | {
    "BitwiseAnd": "And",
    "BitwiseNot": "Not",
    "BitwiseOr": "Or",
    "BitwiseXor": "Xor",
    "Div": "Divide",
    "GreaterOrEqual": "GreaterEqual",
    "LessOrEqual": "LessEqual",
    "Mul": "Multiply",
    "Neg": "Negate",
    "Relu": "ReLU",
    "Softplus": "SoftPlus",
    "Sub": "Subtract",
    "Where": "Select",
}


_KINDS = _DIRECT | {"Max": "Maximum", "Min": "Minimum", "Mod": "Remainder", "Greater": "Less"}
_TESTS = ("Equal", "Less", "LessEqual", "GreaterEqual")


def on_sizes(context: NodeContext) -> Tensor | None:
    """The result, if this is shape arithmetic that can be done now, and is no undecided test."""
    kind, count = _KINDS.get(context.op_type, ""), len(context.inputs)
    if kind not in RULES or not context.is_symbolic or (count != 2 and kind.endswith("imum")):
        return None
    shape = broadcast(*(context.tensor(index).type.shape for index in range(count)))
    dtype = boolean if kind in _TESTS else context.tensor(count - 1).type.dtype
    if not is_short(TensorType(dtype, shape)):
        return None
    operands = [context.known(index) for index in range(count)]
    operands = operands[::-1] if context.op_type == "Greater" else operands
    rule = partial(_are_equal, context) if kind == "Equal" else RULES[kind]
    items = np.array(np.frompyfunc(rule, count, 1)(*operands), object)
    if dtype is boolean and not all(isinstance(item, int) for item in items.flat):
        return None
    if not all(item is not None and is_simple(item) for item in items.flat):
        return None
    return of_sizes(items, dtype)


def _are_equal(context: NodeContext, a: Dim, b: Dim) -> Dim:
    """Exporters compare shapes with -1. No extent is that, even one such as `n - 2`."""
    for size, other in (a, b), (b, a):
        if ("extent", size) in context.builder.memo and at_most(other, -1):
            return 0
    return is_equal(a, b)


@converts(*_DIRECT)
def direct(context: NodeContext) -> Tensor:
    op = KINDS[_DIRECT[context.op_type]]()
    return on_sizes(context) or op(*broadcastable(context, context.values))


@converts("Greater")
def greater(context: NodeContext) -> Tensor:
    return on_sizes(context) or ops.Less()(*broadcastable(context, context.values[::-1]))


@converts("Max", "Min", "Sum", "Mean")
def variadic(context: NodeContext) -> Tensor:
    kind = {"Max": ops.Maximum, "Min": ops.Minimum}.get(context.op_type, ops.Add)
    if sizes := on_sizes(context):
        return sizes
    result = reduce(kind(), broadcastable(context, context.values))
    return result / len(context.values) if context.op_type == "Mean" else result


@converts("Mod")
def mod(context: NodeContext) -> Tensor:
    if not context.flag("fmod") and (sizes := on_sizes(context)):
        return sizes
    return ops.Remainder(truncated=context.flag("fmod"))(context[0], context[1])


@converts("BitShift")
def bit_shift(context: NodeContext) -> Value:
    return ops.Shift(direction=context.attribute("direction").lower())(context[0], context[1])


@converts("IsInf")
def is_inf(context: NodeContext) -> Value:
    x, signs = (
        context[0],
        (context.flag("detect_positive", True), context.flag("detect_negative", True)),
    )
    if all(signs):
        return ops.IsInf()(x)
    sought = math.inf if signs[0] else -math.inf if signs[1] else math.nan
    return ops.Equal()(cast(x, x.dtype.wide), sought)


@converts("Pow")
def power(context: NodeContext) -> Value:
    base, exponent = context[0], context[1]
    beta = exponent.scalar if base.dtype.is_float and exponent.rank <= base.rank else None
    if beta is not None and (exponent.dtype.is_float or float(beta) == beta):
        return ops.Pow(beta=float(beta))(base)
    return cast(ops.Power()(widened(base), widened(exponent)), base.dtype)


@converts("Clip")
def clip(context: NodeContext) -> Value:
    x = context[0]
    if context.opset < 11:
        low, high = context.attribute("min", -math.inf), context.attribute("max", math.inf)
        return ops.Clamp(min=low, max=high)(x)
    above = ops.Maximum()(x, context[1]) if context.has(1) else x
    return ops.Minimum()(above, context[2]) if context.has(2) else above


@converts("Gelu")
def gelu(context: NodeContext) -> Value:
    mode = context.choice("approximate", {"none": "gelu_erf", "tanh": "gelu_tanh"}, "none")
    return ops.GELU(mode=mode)(context[0])


@converts("Elu")
def elu(context: NodeContext) -> Value:
    return ops.Elu(alpha=context.attribute("alpha", 1.0))(context[0])


@converts("Celu")
def celu(context: NodeContext) -> Value:
    """The standard's function for it would turn a scalar into a vector."""
    alpha = context.attribute("alpha", 1.0)
    return cast(ops.Elu(alpha=1.0)(widened(context[0]) / alpha) * alpha, context[0].dtype)


@converts("Selu")
def selu(context: NodeContext) -> Value:
    unscaled = ops.Elu(alpha=context.attribute("alpha", 1.6732631921768188))(context[0])
    return unscaled * float(context.attribute("gamma", 1.0507010221481323))


@converts("LeakyRelu")
def leaky_relu(context: NodeContext) -> Value:
    return ops.LeakyReLU(alpha=context.attribute("alpha", 0.01))(context[0])


@converts("PRelu")
def prelu(context: NodeContext) -> Value:
    return ops.Select()(ops.Less()(context[0], 0), context[0] * context[1], context[0])


@converts("HardSigmoid")
def hard_sigmoid(context: NodeContext) -> Value:
    line = {"alpha": context.attribute("alpha", 0.2), "beta": context.attribute("beta", 0.5)}
    return ops.HardSigmoid(**line)(context[0])


@converts("Cast", "CastLike")
def convert(context: NodeContext) -> Tensor:
    tensor, like = context.tensor(0), context.op_type == "CastLike"
    dtype = context.tensor(1).type.dtype if like else element_type(context.attribute("to"))
    if isinstance(tensor, Symbolic) and dtype.is_integer and dtype.bits >= 32:
        return of_sizes(tensor.items, dtype)
    return _converted(context[0], dtype, context.flag("saturate", True))


def _converted(x: Value, dtype: DType, saturate: bool) -> Value:
    if saturate and dtype.is_float and dtype.bits == 8 and x.dtype is not dtype:
        low, high = dtype.limits
        x = ops.Clamp(min=low, max=high)(cast(x, f32))
    if dtype in FLOATS_16 and x.dtype is not dtype:
        return rounded_to(x, dtype)
    return cast(x, dtype)


def _log_sum_exp(x: Value, **options: Any) -> Value:
    peak = ops.ReduceMax(**options | {"keep_dims": True})(x)
    peak = ops.Select()(ops.IsInf()(peak), number(0, x.dtype), peak)
    total = ops.ReduceSum(**options)(ops.Exp()(x - peak))
    return ops.Log()(total) + peak.reshape(*total.shape)


_DIRECT_REDUCTIONS = [f"Reduce{how}" for how in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")]
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceLogSum": lambda x, **options: ops.Log()(ops.ReduceSum(**options)(x)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": lambda x, **options: ops.ReduceSum(**options)(x * x),
}


@converts(*_REDUCTIONS, *_DIRECT_REDUCTIONS)
def reduction(context: NodeContext) -> Tensor:
    axes, keep = context.ints(1, "axes", []), context.flag("keepdims", True)
    rank = context.tensor(0).type.rank
    axes = list({axis_of(axis, rank): axis for axis in axes}.values())  # each once
    if not axes and not context.flag("noop_with_empty_axes"):
        axes = list(range(rank))
    if context.op_type == "ReduceProd" and isinstance(sizes := context.tensor(0), Symbolic):
        return of_sizes(sizes.items.prod(tuple(axes), keepdims=keep), sizes.dtype)
    x = context[0]
    if context.op_type in _REDUCTIONS:
        return cast(_REDUCTIONS[context.op_type](widened(x), axes=axes, keep_dims=keep), x.dtype)
    op = KINDS[context.op_type](axes=axes, keep_dims=keep)
    return cast(op(cast(x, u8) if x.dtype is boolean else x), x.dtype)


@converts("ArgMax", "ArgMin")
def arg_extreme(context: NodeContext) -> Value:
    return KINDS[context.op_type](
        axis=context.attribute("axis", 0),
        keep_dims=context.flag("keepdims", True),
        last=context.flag("select_last_index"),
    )(context[0])


@converts("TopK")
def top_k(context: NodeContext) -> tuple[Value, ...]:
    k = context.size(1) if context.has(1) else context.attribute("k")
    op = ops.TopK(k=k, axis=context.attribute("axis", -1), largest=context.flag("largest", True))
    return op.node([context[0]]).outputs


@converts("CumSum", "CumProd")
def running(context: NodeContext) -> Value:
    axis, fold = context.number(1), "add" if context.op_type == "CumSum" else "multiply"
    return cumulative(context[0], axis, fold, context.flag("exclusive"), context.flag("reverse"))

"""ONNX's random ops. They draw in f32 or f64, and round to a narrower type last."""

import math
from collections.abc import Sequence

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, full, narrow, number, widened
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.files import element_type
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim
from opweld.tensor.dtypes import FLOATS, DType, f32, f64, s32, s64
from opweld.tensor.shapes import may_fit


def uniform(context: NodeContext, shape: Sequence[Dim], dtype: DType) -> Value:
    """A new draw from [0, 1), in f32 or f64."""
    return ops.RandomUniform(shape=shape)(_key(context), dtype=dtype)


def _key(context: NodeContext) -> Value:
    seed = context.attribute("seed", None)
    return context.random_key(None if seed is None else float(seed))


def _dtype(context: NodeContext, default: DType) -> DType:
    code = context.attribute("dtype", None)
    return default if code is None else element_type(code)


def _result_type(context: NodeContext) -> tuple[Sequence[Dim], DType]:
    """The ops named "Like" take the shape, and by default the number type, of their input."""
    if context.op_type.endswith("Like"):
        shape, dtype = context[0].shape, _dtype(context, context[0].dtype)
    else:
        shape, dtype = context.attribute("shape"), _dtype(context, f32)
    require(dtype in (*FLOATS, f64), f"its result would be {dtype}; set dtype to a float type")
    return shape, dtype


def _finite(context: NodeContext, name: str, default: float) -> float:
    value: float = context.attribute(name, default)
    require(math.isfinite(value), f"attribute {name} is {value}; it must be finite")
    return value


def _clamped(x: Value, least: float, most: float) -> Value:
    return ops.Minimum()(ops.Maximum()(x, number(least, x.dtype)), number(most, x.dtype))


def _ends(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest number of this type in [low, high)."""
    least, most = np.clip([low, high], *dtype.limits).astype(dtype.numpy)
    down, up = np.array([-math.inf, math.inf], dtype.numpy)
    with np.errstate(over="ignore"):
        least = least if float(least) >= low else np.nextafter(least, up)
        most = most if float(most) < high else np.nextafter(most, down)
    require(least <= most, f"no {dtype} lies from low, {low}, up to high, {high}; raise high")
    return float(least), float(most)


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(context: NodeContext) -> Value:
    shape, dtype = _result_type(context)
    low, high = _finite(context, "low", 0.0), _finite(context, "high", 1.0)
    if low == high:
        return full(shape, low, dtype)
    share = uniform(context, shape, dtype.wide)
    # `high - low` could overflow, and rounding could reach `high`.
    return cast(_clamped((1 - share) * low + share * high, *_ends(low, high, dtype)), dtype)


@converts("RandomNormal", "RandomNormalLike")
def random_normal(context: NodeContext) -> Value:
    shape, dtype = _result_type(context)
    mean, scale = _finite(context, "mean", 0.0), _finite(context, "scale", 1.0)
    standard = cast(ops.RandomNormal(shape=shape)(_key(context)), dtype.wide)
    return cast(_clamped(standard * scale + mean, *dtype.limits), dtype)


@converts("Bernoulli")
def bernoulli(context: NodeContext) -> Value:
    """1 with the given probability, as ONNX describes it. Its function body gives the opposite."""
    chance = widened(context[0])
    valid = ops.And()(ops.LessEqual()(0, chance), ops.LessEqual()(chance, 1))
    chance = ops.Checked(rule="each probability of Bernoulli must be from 0 to 1")(chance, valid)
    hits = ops.Less()(uniform(context, chance.shape, chance.dtype), chance)
    return cast(hits, _dtype(context, context[0].dtype))


@converts("Multinomial")
def multinomial(context: NodeContext) -> Value:
    """Inverse transform sampling. The running sums are f64, so that rare classes still count."""
    logits, dtype = widened(context.ranked(0, 2)), _dtype(context, s32)
    batch, classes = logits.shape
    require(dtype in (s32, s64), f"attribute dtype is {dtype}; it must be s32 or s64")
    require(may_fit(1, classes), f"input 0 is {logits.type}; it needs at least one class")
    shifted = logits - ops.ReduceMax(axes=[1], keep_dims=True)(logits)
    sums = ops.Cumulative(axis=1)(cast(ops.Exp()(cast(shifted, f32)), f64))
    total = narrow(sums, 1, classes - 1, 1)
    rule = "each row of Multinomial's input needs a finite number, and neither NaN nor +inf"
    total = ops.Checked(rule=rule)(total, ops.Less()(0, total))
    targets = uniform(context, (batch, context.count("sample_size", 1)), f64) * total
    return cast(ops.SearchSorted()(sums, targets), dtype)

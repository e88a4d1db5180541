"""The post transforms, which turn a model's scores [rows, classes] into probabilities."""

import math

from opweld import ops
from opweld.frontends.decompositions.tensors import cast, full, number
from opweld.frontends.onnx.context import NodeContext
from opweld.ir.graph import Value
from opweld.tensor.dtypes import s64

# As ONNX Runtime numbers them for TreeEnsemble. The standard has SOFTMAX before LOGISTIC.
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")

_NEGLIGIBLE = 1e-7  # SOFTMAX_ZERO takes a smaller score for zero
_WINITZKI = 0.147  # the constant of his approximation to the inverse of erf


def post_transform(context: NodeContext) -> str:
    name: str = context.word("post_transform", TRANSFORMS, "NONE")
    return name


def transformed(scores: Value, transform: str) -> Value:
    """Only PROBIT applies to a single column."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return ops.Sigmoid()(scores)
    return ops.SoftMax(axis=1)(scores) if transform == "SOFTMAX" else _softmax_zero(scores)


def both_classes(score: Value, transform: str, is_probability: bool) -> Value:
    """Two columns from the score of the second class, which is a probability or else a margin."""
    if transform == "PROBIT":  # ONNX Runtime leaves the second column unwritten
        return ops.Concat(axis=1)(_probit(score), full(score.shape, 0, score.dtype))
    if transform == "LOGISTIC":
        return ops.Sigmoid()(ops.Concat(axis=1)(-score, score))
    return ops.Concat(axis=1)(1 - score if is_probability else -score, score)


def exceeds(score: Value, threshold: float) -> Value:
    """For each row of one column, 1 or 0."""
    return cast(ops.Less()(threshold, score), s64).reshape(score.shape[0])


def _softmax_zero(scores: Value) -> Value:
    peak = ops.ReduceMax(axes=[1], keep_dims=True)(scores)
    counts = ops.Less()(_NEGLIGIBLE, ops.Abs()(scores))
    powers = ops.Select()(counts, ops.Exp()(scores - peak), scores * ops.Exp()(-peak))
    return powers / ops.ReduceSum(axes=[1], keep_dims=True)(powers)


def _probit(p: Value) -> Value:
    """ONNX Runtime's approximation, which is good to about three digits."""
    x = 2 * p - 1
    log = ops.Log()((1 - x) * (1 + x))
    middle = 2 / (3.14159 * _WINITZKI) + log / 2
    size = ops.Sqrt()(ops.Sqrt()(middle * middle - log / _WINITZKI) - middle) * math.sqrt(2)
    return ops.Select()(ops.Less()(x, number(0, x.dtype)), -size, size)

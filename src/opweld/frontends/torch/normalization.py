"""Normalisations and their gradients.

Where oneDNN's ops keep a variance, torch's keep 1 / sqrt(variance + epsilon).
"""

from collections.abc import Sequence
from typing import Any

from opweld import ops
from opweld.frontends.torch.context import (
    LoweringContext,
    Results,
    along,
    cast,
    lowers,
    parameter,
    reshaped,
)
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import f32


def _inverse_deviation(variance: Value, epsilon: float) -> Value:
    return ops.Reciprocal()(ops.Sqrt()(variance + epsilon))


def _variance(inverse_deviation: Value) -> Value:
    """With epsilon included."""
    return ops.Reciprocal()(ops.Square()(cast(inverse_deviation, f32)))


def _affine(gamma: Value | None, beta: Value | None, shape: Shape) -> list[Value]:
    return [parameter(gamma, shape, 1), parameter(beta, shape, 0)]


def _standardized(
    context: LoweringContext, op: Op, x: Value, affine: list[Value], epsilon: float
) -> Results:
    op = op.replace(epsilon=epsilon, keep_stats=context.wants(1) or context.wants(2))
    dst, *statistics = op.node([x, *affine]).outputs
    if not statistics:
        return [dst]
    mean, variance = (reshaped(value, context.type(1).shape) for value in statistics)
    return [dst, mean, _inverse_deviation(variance, epsilon)]


@lowers("native_layer_norm")
def layer_norm(
    context: LoweringContext,
    x: Value,
    shape: Sequence[Dim],
    gamma: Value | None,
    beta: Value | None,
    epsilon: float,
) -> Results:
    op = ops.LayerNorm(begin_norm_axis=-len(shape), use_affine=bool(gamma or beta))
    affine = _affine(gamma, beta, x.shape[-len(shape) :]) if gamma or beta else []
    return _standardized(context, op, x, affine, epsilon)


@lowers("native_group_norm")
def group_norm(
    context: LoweringContext, x: Value, gamma: Value | None, beta: Value | None, *rest: Any
) -> Results:
    *_, groups, epsilon = rest
    op = ops.GroupNorm(groups=groups, data_format="NCX")
    return _standardized(context, op, x, _affine(gamma, beta, x.shape[1:2]), epsilon)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    context: LoweringContext, diff: Value, x: Value, shape: Sequence[Dim], *rest: Any
) -> Results:
    (mean, inverse, gamma, beta, _), axis = rest, -len(shape)
    statistics = [reshaped(v, x.shape[:axis]) for v in (cast(mean, f32), _variance(inverse))]
    affine = _affine(gamma, beta, x.shape[axis:]) if gamma or beta else []
    op = ops.LayerNormBackward(begin_norm_axis=axis, use_affine=bool(affine), epsilon=0)
    return context.wanted(op.node([x, diff, *statistics, *affine]).outputs)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    context: LoweringContext, x: Value, gamma: Value | None, beta: Value | None, *rest: Any
) -> Results:
    mean, variance, _, epsilon = rest
    op = ops.BatchNormInference(epsilon=epsilon, data_format="NCX")
    dst = op(x, *_affine(gamma, beta, x.shape[1:2]), cast(mean, f32), cast(variance, f32))
    return [dst, *(context.zeros(output) if context.wants(output) else None for output in (1, 2))]


def _batch_statistics(
    x: Value, gamma: Value | None, beta: Value | None, epsilon: float
) -> list[Value]:
    """The result, the mean and the variance."""
    op = ops.BatchNormForwardTraining(epsilon=epsilon, data_format="NCX")
    channels = x.shape[1:2]
    unused_running = _affine(None, None, channels)
    dst, _, _, *batch = op.node([x, *unused_running, *_affine(gamma, beta, channels)]).outputs
    return [dst, *batch]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm(
    context: LoweringContext, x: Value, gamma: Value | None, beta: Value | None, *rest: Any
) -> Results:
    dst, mean, variance = _batch_statistics(x, gamma, beta, rest[-1])
    return [dst, mean, _inverse_deviation(variance, rest[-1])]


@lowers("_native_batch_norm_legit_functional")
def tracking_batch_norm(
    context: LoweringContext, x: Value, gamma: Value | None, beta: Value | None, *rest: Any
) -> Results:
    """torch's running variance is the unbiased one."""
    *running, training, momentum, epsilon = rest
    if not training:
        return [
            *batch_norm_inference(context, x, gamma, beta, *running, momentum, epsilon),
            *running,
        ]
    dst, mean, variance = _batch_statistics(x, gamma, beta, epsilon)
    count = cast(x.type.size // x.shape[1], f32)
    pairs = zip(running, (mean, variance * (count / (count - 1))), strict=True)
    updated = [cast(old, f32) * (1 - momentum) + new * momentum for old, new in pairs]
    return [dst, mean, _inverse_deviation(variance, epsilon), *updated]


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    context: LoweringContext, diff: Value, x: Value, gamma: Value | None, *rest: Any
) -> Results:
    running_mean, running_variance, mean, inverse, training, epsilon, _ = rest
    gamma = parameter(gamma, x.shape[1:2], 1)
    variance = _variance(inverse) if training else cast(running_variance, f32) + epsilon
    inputs = [x, diff, cast(mean if training else running_mean, f32), variance, gamma]
    op = ops.BatchNormTrainingBackward(epsilon=0, data_format="NCX")
    diff_src, *others = op.node(inputs, [None] * 3).outputs
    if not training:  # the statistics did not depend on x
        diff_src = cast(diff, f32) * along(gamma * _inverse_deviation(variance, 0), 1, x.rank)
    return context.wanted([diff_src, *others])

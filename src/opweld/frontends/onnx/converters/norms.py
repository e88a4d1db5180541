"""ONNX's normalisations, softmax among them."""

from opweld import ops
from opweld.frontends.decompositions.tensors import (
    axis_of,
    cast,
    full,
    iota,
    number,
    unsqueeze,
    widened,
)
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.ir.graph import Value
from opweld.tensor.dims import product
from opweld.tensor.dtypes import f32


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(context: NodeContext) -> Value:
    x = context[0]
    axis = axis_of(context.attribute("axis", -1 if context.opset >= 13 else 1), x.rank)
    flattens = context.opset < 13 and axis < x.rank - 1  # older opsets join the axes from there on
    rows = x.reshape(*x.shape[:axis], product(x.shape[axis:])) if flattens else x
    if context.op_type == "Hardmax":
        best = ops.ArgMax(axis=axis, keep_dims=True)(rows)
        result = cast(ops.Equal()(iota(rows.shape[axis], rows.rank - axis - 1), best), x.dtype)
    else:
        result = (ops.SoftMax if context.op_type == "Softmax" else ops.LogSoftmax)(axis=axis)(rows)
    return result.reshape(*x.shape) if flattens else result


def layer_norm(x: Value, axis: int, epsilon: float, gamma: Value, beta: Value | None) -> Value:
    op = ops.LayerNorm(begin_norm_axis=axis, epsilon=epsilon, use_affine=False, keep_stats=False)
    return op(x) * gamma if beta is None else op(x) * gamma + beta


def rms_norm(x: Value, axis: int, epsilon: float, gamma: Value) -> Value:
    return cast(ops.RMSNorm(begin_norm_axis=axis, epsilon=epsilon)(x), gamma.dtype) * gamma


@converts("LayerNormalization")
def layer_normalization(context: NodeContext) -> list[Value]:
    x, axis, epsilon = context[0], context.attribute("axis", -1), context.attribute("epsilon", 1e-5)
    result = layer_norm(x, axis, epsilon, context[1], context.optional(2))
    return [result, *statistics(x, axis, epsilon)] if context.output_count > 1 else [result]


def statistics(x: Value, axis: int, epsilon: float, centred: bool = True) -> list[Value]:
    """The mean that a norm subtracts, and the factor that it then applies."""
    x, axes = cast(x, f32), range(x.rank)[axis:]
    if centred:
        mean, variance = _moments(x, axes)
    else:
        variance = ops.ReduceMean(axes=axes, keep_dims=True)(ops.Square()(x))
        mean = full(variance.shape, 0, f32)
    return [mean, 1 / ops.Sqrt()(variance + epsilon)]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(context: NodeContext) -> list[Value]:
    x, axis, epsilon = context[0], context.attribute("axis", -1), context.attribute("epsilon", 1e-5)
    result = rms_norm(x, axis, epsilon, context[1])
    if context.output_count == 1:
        return [result]
    return [result, statistics(x, axis, epsilon, centred=False)[1]]


@converts("BatchNormalization")
def batch_normalization(context: NodeContext) -> list[Value]:
    x, epsilon = context[0], context.attribute("epsilon", 1e-5)
    if not context.flag("spatial", True):
        context.refuse("statistics for each pixel (spatial=0) are not supported")
    gamma, beta, mean, variance = (cast(context[index], f32) for index in range(1, 5))
    op = ops.BatchNormInference(epsilon=epsilon, data_format="NCX")
    if not context.flag("training_mode"):
        return [op(x, gamma, beta, mean, variance)]
    found = [m.reshape(-1) for m in _moments(cast(x, f32), [0, *range(2, x.rank)])]
    keep = context.attribute("momentum", 0.9)
    pairs = zip((mean, variance), found, strict=True)
    running = (old * keep + new * (1 - keep) for old, new in pairs)
    return [op(x, gamma, beta, *found), *(cast(value, context[3].dtype) for value in running)]


@converts("InstanceNormalization", "GroupNormalization")
def group_normalization(context: NodeContext) -> Value:
    x = context.at_least(0, 2)
    channels, grouped = x.shape[1], context.op_type == "GroupNormalization"
    groups = context.count("num_groups") if grouped else context.fixed(channels)
    affine = [cast(context[index], f32) for index in (1, 2)]
    if grouped and context.opset < 21:  # these had one parameter for each group
        spread = ops.Expand(shape=(groups, channels // groups))
        affine = [spread(unsqueeze(parameter, 1)).reshape(channels) for parameter in affine]
    epsilon = context.attribute("epsilon", 1e-5)
    op = ops.GroupNorm(groups=groups, epsilon=epsilon, keep_stats=False, data_format="NCX")
    return op(x, *affine)


@converts("LpNormalization")
def lp_normalization(context: NodeContext) -> Value:
    x, kind = widened(context[0]), context.choice("p", {1: ops.ReduceL1, 2: ops.ReduceL2}, 2)
    norm = kind(axes=[context.attribute("axis", -1)], keep_dims=True)(x)
    return cast(ops.Select()(ops.Equal()(norm, 0), number(0, x.dtype), x / norm), context[0].dtype)


@converts("LRN")
def local_response_normalization(context: NodeContext) -> Value:
    """The mean over neighbouring channels is a pooling, with the channels as a spatial axis."""
    x, size = widened(context.at_least(0, 2)), context.count("size")
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], product(x.shape[2:]))
    mean = ops.AvgPool(
        kernel=(size, 1),
        strides=(1, 1),
        pads_begin=((size - 1) // 2, 0),
        pads_end=(size // 2, 0),
        exclude_pad=False,
        data_format="NCX",
    )(squares).reshape(*x.shape)
    base = context.attribute("bias", 1.0) + context.attribute("alpha", 1e-4) * mean
    return cast(x * ops.Pow(beta=-context.attribute("beta", 0.75))(base), context[0].dtype)


@converts("MeanVarianceNormalization")
def mean_variance_norm(context: NodeContext) -> Value:
    """Before opset 29, ONNX's own function for it is well typed only in f32."""
    x = widened(context[0])
    mean, variance = _moments(x, context.attribute("axes", [0, 2, 3]) or range(x.rank))
    deviation = ops.Sqrt()(variance) + context.attribute("epsilon", 1e-9)
    return cast((x - mean) / deviation, context[0].dtype)


def _moments(x: Value, axes: object) -> tuple[Value, Value]:
    average = ops.ReduceMean(axes=axes, keep_dims=True)
    mean = average(x)
    return mean, average(ops.Square()(x - mean))

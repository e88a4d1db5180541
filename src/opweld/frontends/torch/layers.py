"""Products, convolution, pooling and softmax, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from opweld import ops
from opweld.frontends.torch.context import (
    LoweringContext,
    Results,
    cast,
    decline_unless,
    lowers,
    per_axis,
    reshaped,
)
from opweld.ir.graph import Value


@lowers("mm bmm mv dot")
def product(context: LoweringContext, a: Value, b: Value) -> Value:
    return a @ b


@lowers("addmm baddbmm addmv")
def biased_product(
    context: LoweringContext, bias: Value, a: Value, b: Value, beta: float, alpha: float
) -> Value:
    """A `beta` of 0 ignores even NaN."""
    if alpha == beta == 1:
        return ops.MatMul()(a, b, bias)
    scaled = ops.MatMul()(a, b, dtype=context.dtype.wide) * context.operand(alpha)
    return scaled if beta == 0 else scaled + context.operand(bias) * context.operand(beta)


def _window(count: int, strides: Sequence[int], pads: Sequence[int]) -> dict[str, Any]:
    pads = per_axis(pads, count)
    return {
        "strides": per_axis(strides, count),
        "pads_begin": pads,
        "pads_end": pads,
        "data_format": "NCX",
    }


def _convolution(
    weights: Value,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> dict[str, Any]:
    count = weights.rank - 2
    shared = _window(count, strides, pads)
    shared |= {"dilations": per_axis(dilations, count), "groups": groups}
    if transposed:
        return shared | {"weights_format": "IOX", "output_padding": per_axis(output_padding, count)}
    return shared | {"weights_format": "OIX"}


@lowers("convolution")
def convolution(
    context: LoweringContext, x: Value, weights: Value, bias: Value | None, *rest: Any
) -> Value:
    attributes = _convolution(weights, *rest)
    kind = ops.ConvTranspose if "output_padding" in attributes else ops.Convolution
    return kind(**attributes)(x, weights, *([bias] if bias else []))


@lowers("convolution_backward")
def convolution_backward(
    context: LoweringContext, diff: Value, x: Value, weights: Value, bias_shape: object, *rest: Any
) -> Results:
    attributes = _convolution(weights, *rest[:-1])
    if "output_padding" in attributes:
        data = ops.ConvTransposeBackwardData(**attributes)
        filters = ops.ConvTransposeBackwardWeights
    else:
        data = ops.ConvolutionBackwardData(**attributes, dst_shape=x.shape)
        filters = ops.ConvolutionBackwardWeights
    gradients = [
        data(diff, weights),
        filters(**attributes, weights_shape=weights.shape)(x, diff),
        ops.BiasAddBackward(data_format="NCX")(diff),
    ]
    return context.wanted(gradients)


def _pooling(
    kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int], ceil: bool, count: int
) -> dict[str, Any]:
    shape = {"kernel": per_axis(kernel, count), "rounding_type": "ceil" if ceil else "floor"}
    return _window(count, strides or kernel, pads) | shape


def _batched(x: Value, count: int) -> Value:
    """ATen's pooling also takes one sample, with no axis for the batch."""
    return x if x.rank == count + 2 else x.reshape(1, *x.shape)


def _like(pooled: Value, x: Value) -> Value:
    return reshaped(pooled, pooled.shape[pooled.rank - x.rank :])


def _register_pooling(count: int) -> None:
    def greatest(
        kernel: Any, strides: Any, pads: Any, dilations: Any, ceil: bool
    ) -> dict[str, Any]:
        window = _pooling(kernel, strides, pads, ceil, count)
        return window | {"dilations": per_axis(dilations, count)}

    def mean(
        kernel: Any, strides: Any, pads: Any, ceil: bool, padded: bool, divisor: object
    ) -> dict[str, Any]:
        decline_unless(divisor is None, "it has a divisor of its own")
        return _pooling(kernel, strides, pads, ceil, count) | {"exclude_pad": not padded}

    def adaptive(x: Value, pooled: Sequence[Any]) -> dict[str, Any]:
        sizes = list(zip(x.shape[-count:], pooled[-count:], strict=True))
        even = all(n != 0 and size % n == 0 for size, n in sizes)
        decline_unless(even, "its windows differ in size")
        return mean([size // n for size, n in sizes], [], [0], False, True, None)

    @lowers(f"max_pool{count}d_with_indices")
    def max_pool(context: LoweringContext, x: Value, *rest: Any) -> Results:
        kinds: list[Callable[..., Any]] = [ops.MaxPool, ops.MaxPoolPositions]
        return [_like(kind(**greatest(*rest))(_batched(x, count)), x) for kind in kinds]

    @lowers(f"max_pool{count}d_with_indices_backward")
    def max_pool_backward(context: LoweringContext, diff: Value, x: Value, *rest: Any) -> Value:
        op = ops.MaxPoolBackward(**greatest(*rest[:-1]))
        return _like(op(_batched(x, count), _batched(diff, count)), x)

    @lowers(f"avg_pool{count}d _adaptive_avg_pool{count}d")
    def avg_pool(context: LoweringContext, x: Value, *rest: Any) -> Value:
        attributes = mean(*rest) if len(rest) > 1 else adaptive(x, context.shape)
        return _like(ops.AvgPool(**attributes)(_batched(x, count)), x)

    @lowers(f"avg_pool{count}d_backward _adaptive_avg_pool{count}d_backward")
    def avg_pool_backward(context: LoweringContext, diff: Value, x: Value, *rest: Any) -> Value:
        attributes = mean(*rest) if rest else adaptive(x, diff.shape)
        op = ops.AvgPoolBackward(**attributes, src_shape=_batched(x, count).shape)
        return _like(op(_batched(diff, count)), x)


_register_pooling(2)
_register_pooling(3)


@lowers("_softmax")
def softmax(context: LoweringContext, x: Value, axis: int, widens: bool) -> Value:
    return ops.SoftMax(axis=axis)(cast(x, context.dtype))


@lowers("_safe_softmax")
def safe_softmax(context: LoweringContext, x: Value, axis: int, dtype: object) -> Value:
    return ops.SoftMax(axis=axis, mode="inf_as_zero")(cast(x, context.dtype))


@lowers("_log_softmax")
def log_softmax(context: LoweringContext, x: Value, axis: int, widens: bool) -> Value:
    return ops.LogSoftmax(axis=axis)(cast(x, context.dtype))


@lowers("_softmax_backward_data")
def softmax_backward(
    context: LoweringContext, diff: Value, y: Value, axis: int, dtype: object
) -> Value:
    return ops.SoftMaxBackward(axis=axis)(diff, y)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(
    context: LoweringContext, diff: Value, y: Value, axis: int, dtype: object
) -> Value:
    return ops.LogSoftmaxBackward(axis=axis)(diff, y)

"""ONNX's quantised ops, as float ops between dequantising and quantising ones.

The kernels find the integers again, so these forms and QDQ models run as the same code.
"""

import math
from collections.abc import Callable

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import axis_of, cast, full, iota, number
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.layers import convolution
from opweld.frontends.onnx.files import element_type
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.ops.quantization import check_scales
from opweld.ops.window import from_channels_first, to_channels_first
from opweld.tensor.dims import ceil_div
from opweld.tensor.dtypes import FLOATS, Array, DType, convert, f32, s32, u8
from opweld.tensor.shapes import may_equal

ONE = np.ones(1, np.float32)


def _stored(constant: Array) -> Array:
    """As f32, without the repeats of a broadcast, which may be of any size."""
    once = tuple(slice(None if stride else 1) for stride in constant.strides)
    return convert(constant[once], f32)


def zero_point(context: NodeContext, index: int) -> list[Value]:
    """None, if it is absent or known to be zero."""
    if not context.has(index):
        return []
    zero = context[index]
    if zero.constant is not None and not _stored(zero.constant).any():
        return []
    return [ops.Cast()(zero, dtype=s32) if zero.dtype.is_float else zero]


def _scaled(
    kind: Callable[..., Op], x: Value, scale: Value, zero: list[Value], axis: int, dtype: DType
) -> Value:
    """With one scale for the tensor, one along `axis`, or any that broadcast against `x`."""
    if scale.type.size == 1 and zero and zero[0].type.size != 1:
        scale = ops.Expand(shape=zero[0].shape)(scale.reshape())
    if scale.type.size == 1:
        op = kind(qtype="per_tensor", axis=axis)
    elif scale.rank == 1:
        op = kind(qtype="per_channel", axis=axis)
    else:
        op, shape = kind(qtype="per_group"), (1,) * (x.rank - scale.rank) + scale.shape
        scale, zero = scale.reshape(*shape), [ops.Expand(shape=shape)(z) for z in zero]
    return op(x, scale, *zero, dtype=dtype)


def quantize(x: Value, scale: Value, zero: list[Value], axis: int, dtype: DType) -> Value:
    """A constant scale may be 0, as that of a pruned channel is. Its codes then saturate."""
    x = x if x.dtype in FLOATS else ops.Cast()(x, dtype=f32)
    if scale.constant is not None:
        scales = _stored(scale.constant)
        check_scales(np.where(scales == 0, 1, scales))
        if not scales.all():
            steps = cast(x, f32) / dequantize(full(x.shape, 1, u8), scale, [], axis)
            x = ops.Select()(ops.IsNaN()(steps), number(-math.inf, f32), steps)
            scale = full(scale.shape, 1, f32)
    return _scaled(ops.DynamicQuantize, x, scale, zero, axis, dtype)


def dequantize(x: Value, scale: Value, zero: list[Value], axis: int, dtype: DType = f32) -> Value:
    return _scaled(ops.DynamicDequantize, x, scale, zero, axis, dtype)


def real_input(context: NodeContext, *indices: int, axis: int = 1) -> Value:
    """From the inputs that hold codes, their scale and their zero point. Given one index, those
    follow each other."""
    codes, scale, zero = indices if len(indices) == 3 else range(indices[0], indices[0] + 3)
    return dequantize(context[codes], context[scale], zero_point(context, zero), axis)


def quantized_output(context: NodeContext, x: Value, scale: int, axis: int = 1) -> Value:
    """By the input `scale` and the zero point after it. Without that, the type is input 0's."""
    dtype = context[scale + 1 if context.has(scale + 1) else 0].dtype
    return quantize(x, context[scale], zero_point(context, scale + 1), axis, dtype)


def by_block(x: Value, parameters: list[Value], axis: int, block: int) -> list[Value]:
    """Scales and zero points for blocks of `x`. If the last is short, each element gets its own."""
    shapes = f"the scales are {parameters[0].type} and the data {x.type}"
    require(parameters[0].rank == x.rank, f"{shapes}; for blocks, they need one rank")
    size, count = x.shape[axis], parameters[0].shape[axis]
    covered = block > 0 and may_equal(ceil_div(size, block), count)
    require(covered, f"{count} blocks of {block} do not cover {size}")
    if size == count * block and x.rank > 1:
        return parameters
    return [ops.Gather(axis=axis)(values, iota(size) / block) for values in parameters]


def _parameters(context: NodeContext) -> tuple[Value, list[Value], int]:
    """The scale, zero point and axis."""
    x, parameters = context[0], [context[1], *zero_point(context, 2)]
    axis, block = context.attribute("axis", 1), context.attribute("block_size", 0)
    if block:
        axis = axis_of(axis, x.rank)
        parameters = by_block(x, parameters, axis, block)
    return parameters[0], parameters[1:], axis


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(context: NodeContext) -> Value:
    stated = context.attribute("output_dtype", 0)
    dtype = context[2].dtype if context.has(2) else element_type(stated) if stated else u8
    if dtype.is_float and not context.flag("saturate", True):
        context.refuse("quantising to 8-bit floats always saturates")
    return quantize(context[0], *_parameters(context), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(context: NodeContext) -> Value:
    stated = context.attribute("output_dtype", 0)
    dtype = element_type(stated) if stated else context[1].dtype
    return dequantize(context[0], *_parameters(context), dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(context: NodeContext) -> list[Value]:
    return list(dynamically_quantized(context[0]))


def dynamically_quantized(x: Value) -> tuple[Value, Value, Value]:
    """Codes, scale and zero point. As in ONNX Runtime, the range leaves out NaN, whose code is 0,
    and an infinity makes the scale infinite."""
    low, high = (ops.RangeLimit(axes=range(x.rank), upper=end)(x) for end in (False, True))
    scale = (high - low) / 255
    scale = ops.Select()(ops.GreaterEqual()(np.float32(0), scale), 1, scale)  # for all zeros
    zero = ops.DynamicQuantize()(0 - low, ops.Minimum()(scale, f32.limits[1]), dtype=u8)
    return ops.DynamicQuantize()(x / scale, Value.of(ONE), zero, dtype=u8), scale, zero


@converts("MatMulInteger", "ConvInteger")
def integer_product(context: NodeContext) -> Value:
    is_matmul = context.op_type == "MatMulInteger"
    a = dequantize(context[0], Value.of(ONE), zero_point(context, 2), -2 if is_matmul else 1, s32)
    b = dequantize(context[1], Value.of(ONE), zero_point(context, 3), -1 if is_matmul else 0, s32)
    return a @ b if is_matmul else convolution(context, b)(a, b)


@converts("QLinearMatMul")
def qlinear_matmul(context: NodeContext) -> Value:
    product = real_input(context, 0, axis=-2) @ real_input(context, 3, axis=-1)
    return quantized_output(context, product, 6, axis=-2)


@converts("QLinearConv", "com.microsoft.QLinearConv")
def qlinear_conv(context: NodeContext) -> Value:
    src, weights = channels_first(context, real_input(context, 0)), real_input(context, 3, axis=0)
    bias = [dequantize(context[8], context[1] * context[4], [], 0)] if context.has(8) else []
    result = convolution(context, weights)(src, weights, *bias)
    return channels_as_given(context, quantized_output(context, result, 6))


def channels_first(context: NodeContext, x: Value) -> Value:
    """ONNX Runtime's own ops may have their channels last."""
    if not context.flag("channels_last"):
        return x
    return x.transpose(*to_channels_first("NXC", x.rank))


def channels_as_given(context: NodeContext, x: Value) -> Value:
    if not context.flag("channels_last"):
        return x
    return x.transpose(*from_channels_first("NXC", x.rank))

"""ONNX's quantised ops, as float ops between dequantising and quantising ones.

The kernels find the integers again, so these forms and QDQ models run as the same code.
"""

from collections.abc import Callable

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import axis_of, iota, narrow
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.layers import convolution
from opweld.frontends.onnx.files import element_type
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.ops.quantization import check_scales
from opweld.tensor.dims import Dim, ceil_div
from opweld.tensor.dtypes import FLOATS, Array, DType, convert, f32, s32, u4, u8
from opweld.tensor.shapes import may_equal

ONE = np.ones(1, np.float32)


def _stored(constant: Array) -> Array:
    """As f32, without the repeats of a broadcast, which may be of any size."""
    once = tuple(slice(None if stride else 1) for stride in constant.strides)
    return convert(constant[once], f32)


def _zero_point(context: NodeContext, index: int) -> list[Value]:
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


def _quantize(x: Value, scale: Value, zero: list[Value], axis: int, dtype: DType) -> Value:
    if scale.constant is not None:
        check_scales(_stored(scale.constant))
    x = x if x.dtype in FLOATS else ops.Cast()(x, dtype=f32)
    return _scaled(ops.DynamicQuantize, x, scale, zero, axis, dtype)


def _dequantize(x: Value, scale: Value, zero: list[Value], axis: int, dtype: DType = f32) -> Value:
    return _scaled(ops.DynamicDequantize, x, scale, zero, axis, dtype)


def _parameters(context: NodeContext) -> tuple[Value, list[Value], int]:
    """The scale, zero point and axis. Blocks whose last one is short get a scale an element."""
    x, parameters = context[0], [context[1], *_zero_point(context, 2)]
    axis, block = context.attribute("axis", 1), context.attribute("block_size", 0)
    if block:
        axis = axis_of(axis, x.rank)
        size, count = x.shape[axis], context.ranked(1, x.rank).shape[axis]
        covered = block > 0 and may_equal(ceil_div(size, block), count)
        require(covered, f"{count} blocks of {block} do not cover {size}")
        if size != count * block or x.rank == 1:
            owners = iota(size) / block
            parameters = [ops.Gather(axis=axis)(values, owners) for values in parameters]
    return parameters[0], parameters[1:], axis


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(context: NodeContext) -> Value:
    stated = context.attribute("output_dtype", 0)
    dtype = context[2].dtype if context.has(2) else element_type(stated) if stated else u8
    if dtype.is_float and not context.flag("saturate", True):
        context.refuse("quantising to 8-bit floats always saturates")
    return _quantize(context[0], *_parameters(context), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(context: NodeContext) -> Value:
    stated = context.attribute("output_dtype", 0)
    dtype = element_type(stated) if stated else context[1].dtype
    return _dequantize(context[0], *_parameters(context), dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(context: NodeContext) -> list[Value]:
    x, axes = context[0], range(context[0].rank)
    low = ops.Minimum()(ops.ReduceMin(axes=axes)(x), 0)
    scale = (ops.Maximum()(ops.ReduceMax(axes=axes)(x), 0) - low) / 255
    scale = ops.Select()(ops.GreaterEqual()(np.float32(0), scale), 1, scale)  # for all zeros
    zero = ops.DynamicQuantize()(0 - low, scale, dtype=u8)
    return [ops.DynamicQuantize()(x, scale, zero, dtype=u8), scale, zero]


@converts("MatMulInteger", "ConvInteger")
def integer_product(context: NodeContext) -> Value:
    is_matmul = context.op_type == "MatMulInteger"
    a = _dequantize(context[0], Value.of(ONE), _zero_point(context, 2), -2 if is_matmul else 1, s32)
    b = _dequantize(context[1], Value.of(ONE), _zero_point(context, 3), -1 if is_matmul else 0, s32)
    return a @ b if is_matmul else convolution(context, b)(a, b)


@converts("QLinearMatMul")
def qlinear_matmul(context: NodeContext) -> Value:
    a = _dequantize(context[0], context[1], _zero_point(context, 2), -2)
    b = _dequantize(context[3], context[4], _zero_point(context, 5), -1)
    return _quantize(a @ b, context[6], _zero_point(context, 7), -2, context[7].dtype)


@converts("QLinearConv")
def qlinear_conv(context: NodeContext) -> Value:
    src = _dequantize(context[0], context[1], _zero_point(context, 2), 1)
    weights = _dequantize(context[3], context[4], _zero_point(context, 5), 0)
    bias = [_dequantize(context[8], context[1] * context[4], [], 0)] if context.has(8) else []
    result = convolution(context, weights)(src, weights, *bias)
    return _quantize(result, context[6], _zero_point(context, 7), 1, context[7].dtype)


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(context: NodeContext) -> Value:
    """Each row of B is a column of the weights, in blocks that are padded to their full size."""
    depth, columns = context.count("K"), context.count("N")
    bits, block = context.attribute("bits", 4), context.count("block_size")
    if bits not in (4, 8) or context.has(4) or (context.has(3) and context[3].dtype is not u8):
        context.refuse("only 4 or 8 bits, with packed zero points and no g_idx, are supported")
    blocks, x = ceil_div(depth, block), context[0]
    quantized = _unpacked(context[1], columns, blocks * block, bits)
    middle = Value.of(np.full((), 1 << bits - 1, np.uint8))
    zero = _unpacked(context[3], columns, blocks, bits) if context.has(3) else middle
    weights = _dequantize(quantized, context[2].reshape(columns, blocks), [zero], 1, x.dtype)
    bias = [context[5]] if context.has(5) else []
    return ops.MatMul(transpose_b=True)(x, narrow(weights, 1, 0, depth), *bias)


def _unpacked(packed: Value, rows: int, count: Dim, bits: int) -> Value:
    """The first `count` quantised values of each row. The low half of a byte comes first."""
    quantized, width = packed.reshape(rows, -1), ceil_div(count * bits, 8)
    wanted = f"K, N, bits and block_size call for {rows} rows of {width} bytes"
    require(may_equal(quantized.shape[1], width), f"an input is {packed.type}, but {wanted}")
    if bits == 4:
        wide = ops.Cast()(quantized.reshape(rows, -1, 1), dtype=s32)
        quantized = ops.Cast()(wide / np.array([1, 16], np.int32), dtype=u4).reshape(rows, -1)
    return ops.Slice(starts=(0, 0), shape=(rows, count), steps=(1, 1))(quantized)

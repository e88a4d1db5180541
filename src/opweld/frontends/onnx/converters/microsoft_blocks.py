"""The `com.microsoft` ops on weights that are quantised in blocks, and packed into bytes."""

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import (
    axis_of,
    cast,
    flip,
    full,
    iota,
    narrow,
    number,
    pad,
    unsqueeze,
)
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.quantized import by_block, dequantize
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, ceil_div
from opweld.tensor.dtypes import f32, s32, s64, u4, u8
from opweld.tensor.shapes import may_equal

_INT8_ACCURACY = 4  # the `accuracy_level` that lets activations be rounded to int8
_BITS = {bits: bits for bits in (2, 4, 8)}

# What the 16 codes of bitsandbytes stand for: a 4-bit float, or a quantile of the normal law.
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.array([
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
])  # fmt: skip


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(context: NodeContext) -> Value:
    """Each row of B is a column of the weights, in blocks that are padded to their full size."""
    x, depth, columns = context.at_least(0, 1), context.count("K"), context.count("N")
    require(may_equal(x.shape[-1], depth), f"A is {x.type}, but K is {depth}")
    if context.attribute("weight_prepacked", 0):
        context.refuse("its weights are packed for a GPU; quantise the model for the CPU")
    if context[1].type.size == 0:  # an omitted projection
        result = full((*x.shape[:-1], columns), 0, x.dtype)
    else:
        result = _block_product(context, x, depth, columns)
    return result + context[5] if context.has(5) else result


def _block_product(context: NodeContext, x: Value, depth: int, columns: int) -> Value:
    bits, block = context.choice("bits", _BITS, 4), context.count("block_size")
    blocks = ceil_div(depth, block)
    codes = _unpacked(context[1].reshape(columns, -1), blocks * block, bits)
    scales, zeros = context[2].reshape(columns, blocks), _middle(bits)
    excess = None  # of float zero points over the middle code
    if context.has(3) and context[3].dtype.is_float:
        excess = (context[3].reshape(columns, blocks) - (1 << bits - 1)) * scales
    elif context.has(3):
        zeros = _unpacked(context[3].reshape(columns, -1), blocks, bits)
    if context.has(4):
        groups = narrow(context.ranked(4, 1), 0, 0, depth)
        if (order := _block_order(groups, block)) is not None:
            x = ops.Gather(axis=-1)(x, order)
            codes = ops.Gather(axis=1)(codes, _lengthened(order, blocks * block))
        else:  # each weight is a block of its own
            scales, zeros = (
                ops.Gather(axis=1)(p, groups) if p.rank else p for p in (scales, zeros)
            )
            excess = excess and ops.Gather(axis=1)(excess, groups)
            codes, blocks, block = narrow(codes, 1, 0, depth), depth, 1
    x, times = _lengthened(x, blocks * block), ops.MatMul(transpose_b=True)
    on_integers = context.attribute("accuracy_level", 0) == _INT8_ACCURACY
    multiply = ops.CoarseMatMul(transpose_b=True) if on_integers else times
    result = multiply(x, dequantize(codes, scales, [zeros], 1, x.dtype))
    if excess is None:
        return result
    sums = ops.ReduceSum(axes=[-1])(x.reshape(*x.shape[:-1], blocks, block))
    return result - times(sums, excess)  # apart from the codes, so that those stay packed


def _block_order(groups: Value, block: int) -> Value | None:
    """The permutation that turns the groups of `g_idx` into blocks, if there is one."""
    if groups.constant is None:
        return None
    order = np.argsort(groups.constant, kind="stable")
    fills_blocks = np.array_equal(groups.constant[order], np.arange(len(order)) // block)
    return Value.of(order) if fills_blocks else None


@converts("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(context: NodeContext) -> Value:
    """Only what is gathered is unpacked and dequantised. An index out of range gives zeros."""
    table, block = context.at_least(0, 1), context.attribute("block_size", 128)
    axis = axis_of(context.attribute("gather_axis", 0), table.rank)
    blocked = axis_of(context.attribute("quantize_axis", 1), table.rank)
    bits = context.choice("bits", _BITS, 4) if table.dtype is u8 else 8  # only bytes are packed
    last = table.rank - 1
    require(bits == 8 or axis != last == blocked, "packed blocks must lie along the last axis")
    block = block or context.fixed(table.shape[blocked])
    require(block > 0, f"block_size is {block}; it must be positive")
    require(context[1].dtype.is_integer, f"the indices are {context[1].type}, not integers")

    ids, size = cast(context[1], s64).reshape(context[1].type.size), number(table.shape[axis])
    ids = ops.Select()(ops.Less()(ids, 0), ids + size, ids)
    inside = ops.And()(ops.LessEqual()(0, ids), ops.Less()(ids, size))
    ids = ops.Select()(inside, ids, number(0))

    def gathered(index: int) -> Value:
        values = context.ranked(index, table.rank)
        if values.shape[axis] == 1:  # shared by all
            return ops.Gather(axis=axis)(values, ids * 0)
        return ops.Gather(axis=axis)(values, ids / block if axis == blocked else ids)

    codes, scales = ops.Gather(axis=axis)(table, ids), gathered(2)
    scales = ops.Select()(
        inside.reshape(ids.shape[0], *[1] * (last - axis)), scales, number(0, scales.dtype)
    )
    zeros = [gathered(3)] if context.has(3) else []
    if bits < 8:
        codes = _unpacked(codes, codes.shape[-1] * (8 // bits), bits)
        zeros = [_unpacked(packed, scales.shape[-1], bits) for packed in zeros]
    if axis != blocked:
        scales, *zeros = by_block(codes, [scales, *zeros], blocked, block)
    zeros = zeros or ([_middle(bits)] if table.dtype is u8 else [])
    rows = dequantize(codes, scales, zeros, blocked, scales.dtype)
    return rows.reshape(*rows.shape[:axis], *context[1].shape, *rows.shape[axis + 1 :])


@converts("com.microsoft.MatMulBnb4")
def matmul_bnb4(context: NodeContext) -> Value:
    """The codes are not evenly spaced, so the weights are expanded to floats, once."""
    depth, columns, block = context.count("K"), context.count("N"), context.count("block_size")
    meanings, count = context.choice("quant_type", {0: _FP4, 1: _NF4}), depth * columns
    pairs = _unpacked(context[1].reshape(ceil_div(count, 2), 1), 2, 4)
    codes = narrow(flip(cast(pairs, s32), 1).reshape(-1), 0, 0, count)  # the high half is first
    scales = ops.Gather()(context[2].reshape(ceil_div(count, block)), iota(count) / block)
    weights = ops.Gather()(Value.of(meanings.astype(np.float32)), codes) * cast(scales, f32)
    weights = cast(weights, context[0].dtype).reshape(columns, depth)
    return ops.MatMul(transpose_b=context.flag("transB", True))(context[0], weights)


def _middle(bits: int) -> Value:
    """The zero point of unsigned codes, where none is given."""
    return number(1 << bits - 1, u8)


def _lengthened(x: Value, length: Dim) -> Value:
    """With zeros at the end of the last axis."""
    none: list[Dim] = [0] * x.rank
    return pad(x, none, [*none[1:], length - x.shape[-1]])


def _unpacked(packed: Value, count: Dim, bits: int) -> Value:
    """The first `count` codes along the last axis. The low bits of a byte come first."""
    *outer, width = packed.shape
    needed = ceil_div(count * bits, 8)
    fits = packed.dtype is u8 and may_equal(width, needed)
    require(fits, f"{count} codes of {bits} bits need rows of {needed} bytes, not {packed.type}")
    if bits == 8:
        return packed
    places = np.arange(0, 8, bits, dtype=np.int32)
    shifted = ops.Shift(direction="right")(cast(unsqueeze(packed, -1), s32), places)
    codes = cast(ops.And()(shifted, (1 << bits) - 1), u4)
    return narrow(codes.reshape(*outer, width * len(places)), -1, 0, count)

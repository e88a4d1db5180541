"""ONNX's convolutions, pooling and products."""

from typing import Any

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.einsum import einsum
from opweld.frontends.decompositions.tensors import cast, full, iota, number, pad, widened
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.random import uniform
from opweld.frontends.onnx.converters.selection import one_number
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dims import Dim, product
from opweld.tensor.dtypes import FLOATS, boolean, f32
from opweld.tensor.shapes import may_match, may_stretch, show


def window(context: NodeContext, space: int | None = None) -> dict[str, Any]:
    """The attributes that convolution and pooling share, for `space` axes or those of input 0."""
    space = context.at_least(0, 3).rank - 2 if space is None else space
    pads, auto_pad = (
        context.attribute("pads", [0] * 2 * space),
        context.attribute("auto_pad", "NOTSET"),
    )
    return {
        "strides": context.attribute("strides", [1] * space),
        "dilations": context.attribute("dilations", [1] * space),
        "pads_begin": pads[:space],
        "pads_end": pads[space:],
        "auto_pad": "none" if auto_pad in ("NOTSET", "") else auto_pad.lower(),
        "data_format": "NCX",
    }


@converts("Conv")
def conv(context: NodeContext) -> Value:
    return convolution(context, context[1])(*context.values)


def check_kernel(context: NodeContext, weights: Value) -> None:
    stated, kernel = tuple(context.attribute("kernel_shape", [])), weights.shape[2:]
    found = f"kernel_shape is {show(stated)}, but the weights' kernel is {show(kernel)}"
    require(not stated or may_match(stated, kernel), found)


def convolution(context: NodeContext, weights: Value) -> Op:
    check_kernel(context, weights)
    return ops.Convolution(
        **window(context), groups=context.count("group", 1), weights_format="OIX"
    )


@converts("ConvTranspose")
def conv_transpose(context: NodeContext) -> Value:
    """Where the output's size is stated, the pads follow from it. Negative ones add zeros."""
    x, weights, shared = context[0], context.ranked(1, context[0].rank), window(context)
    check_kernel(context, weights)
    extra = context.attribute("output_padding", [0] * (x.rank - 2))
    sizes, mode = x.shape[2:], shared["auto_pad"]
    strides, dilations = shared["strides"], shared["dilations"]
    wanted = context.attribute("output_shape", [])[-len(sizes) :]
    for name, entries in ("strides", strides), ("dilations", dilations), ("output_padding", extra):
        require(len(entries) == len(sizes), f"{name} is {entries}; it needs {len(sizes)} entries")
    if not wanted and mode.startswith("same"):
        wanted = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    if wanted:
        require(len(wanted) == len(sizes), f"output_shape {wanted} needs {len(sizes)} entries")
        axes = zip(sizes, strides, weights.shape[2:], dilations, extra, strict=True)
        whole = [s * (n - 1) + (k - 1) * d + 1 + more for n, s, k, d, more in axes]
        totals = [context.fixed(have - want) for have, want in zip(whole, wanted, strict=True)]
        extra = [more + max(-total, 0) for more, total in zip(extra, totals, strict=True)]
        before = [(max(total, 0) + (mode != "same_upper")) // 2 for total in totals]
        after = [max(total, 0) - first for total, first in zip(totals, before, strict=True)]
        shared |= {"pads_begin": before, "pads_end": after, "auto_pad": "none"}
    groups = context.count("group", 1)
    op = ops.ConvTranspose(**shared, groups=groups, output_padding=extra, weights_format="IOX")
    return op(*context.values)


def _pooling(context: NodeContext) -> dict[str, Any]:
    rounding = "ceil" if context.flag("ceil_mode") else "floor"
    return window(context) | {
        "kernel": context.attribute("kernel_shape"),
        "rounding_type": rounding,
    }


@converts("MaxPool")
def max_pool(context: NodeContext) -> list[Value]:
    """The second output counts through the whole tensor, not through one channel."""
    x, attributes = context[0], _pooling(context)
    if context.output_count == 1:
        return [ops.MaxPool(**attributes)(x)]
    (batch, channels, *space), ones = x.shape, [1] * (x.rank - 2)
    indices = ops.MaxPoolPositions(**attributes)(x if x.dtype in FLOATS else cast(x, f32))
    empty = ops.Less()(indices, 0)
    if context.flag("storage_order"):  # the spatial axes count as if they were reversed
        numbers = iota(product(space)).reshape(*space[::-1]).transpose(*range(x.rank - 2)[::-1])
        indices = ops.Gather()(numbers.reshape(product(space)), indices)
    starts = iota(batch * channels).reshape(batch, channels, *ones) * number(product(space))
    return [ops.MaxPool(**attributes)(x), ops.Select()(empty, number(-1), indices + starts)]


@converts("AveragePool")
def average_pool(context: NodeContext) -> Value:
    return ops.AvgPool(**_pooling(context), exclude_pad=not context.flag("count_include_pad"))(
        context[0]
    )


@converts("LpPool")
def lp_pool(context: NodeContext) -> Value:
    """The mean of a window times its size, once padding has made every window whole."""
    x, p, op = (
        context[0],
        context.count("p", 2),
        ops.AvgPool(**_pooling(context), exclude_pad=False),
    )
    op.infer([widened(x).type])  # checks the window
    slides = op.geometry(x.shape)  # type: ignore[attr-defined]
    before: list[Dim] = [0, 0, *(slide.before for slide in slides)]
    after: list[Dim] = [0, 0, *(slide.reach - slide.size - slide.before for slide in slides)]
    none = [0] * len(slides)
    op = op.replace(pads_begin=none, pads_end=none, auto_pad="none", rounding_type="floor")
    mean = op(pad(ops.Pow(beta=p)(ops.Abs()(widened(x))), before, after))
    return cast(ops.Pow(beta=1 / p)(mean * product(context.attribute("kernel_shape"))), x.dtype)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(context: NodeContext) -> Value:
    kind = ops.ReduceMean if context.op_type == "GlobalAveragePool" else ops.ReduceMax
    return kind(axes=range(2, context[0].rank), keep_dims=True)(context[0])


@converts("GlobalLpPool")
def global_lp_pool(context: NodeContext) -> Value:
    x, p = context[0], context.count("p", 2)
    powers = ops.Pow(beta=p)(ops.Abs()(widened(x)))
    total = ops.ReduceSum(axes=range(2, x.rank), keep_dims=True)(powers)
    return cast(ops.Pow(beta=1 / p)(total), x.dtype)


@converts("MatMul")
def matrix_product(context: NodeContext) -> Value:
    return context[0] @ context[1]


@converts("Gemm")
def gemm(context: NodeContext) -> Value:
    flips = {"transpose_a": context.flag("transA"), "transpose_b": context.flag("transB")}
    alpha, beta = context.attribute("alpha", 1.0), context.attribute("beta", 1.0)
    result = ops.MatMul(**flips)(context[0], context.ranked(1, 2))
    result = result if alpha == 1 else result * alpha
    if not context.has(2) or beta == 0:
        return result
    fits = may_stretch(context[2].shape, result.shape)
    require(
        fits, f"C is {show(context[2].shape)}, which does not broadcast to {show(result.shape)}"
    )
    return result + (context[2] if beta == 1 else context[2] * beta)


@converts("Einsum")
def einstein(context: NodeContext) -> Value:
    return einsum(context.attribute("equation"), context.values)


@converts("Dropout")
def dropout(context: NodeContext) -> list[Value]:
    x = context[0]
    ratio = one_number(context, 1, number(0.5, f32))
    training = one_number(context, 2, number(False, boolean))
    if not context.has(2) or any(context.has(i) and context[i].scalar == 0 for i in (1, 2)):
        return [x, cast(full(x.shape, True, boolean), boolean if context.opset >= 10 else x.dtype)]
    ratio = ops.Select()(training, widened(ratio), 0)
    valid = ops.And()(ops.LessEqual()(0, ratio), ops.Less()(ratio, 1))
    ratio = ops.Checked(rule="the ratio of Dropout must be at least 0 and less than 1")(
        ratio, valid
    )
    kept = ops.LessEqual()(cast(ratio, f32), uniform(context, x.shape, f32))
    factor = ops.Select()(kept, 1 / cast(1 - ratio, x.dtype.wide), 0)
    return [cast(widened(x) * factor, x.dtype), kept]

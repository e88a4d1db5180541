"""ONNX's ops of detection and segmentation models."""

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import full
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.layers import check_kernel, window
from opweld.ir.graph import Value
from opweld.ops.channels import require_shape
from opweld.ops.columns import DeformedColumns
from opweld.tensor.dims import Dim, product
from opweld.tensor.shapes import may_equal, may_fit, show


@converts("RoiAlign")
def roi_align(context: NodeContext) -> Value:
    shifts = {"half_pixel": True, "output_half_pixel": False}
    usual = "half_pixel" if context.opset >= 16 else "output_half_pixel"
    return ops.RoiAlign(
        height=context.count("output_height", 1),
        width=context.count("output_width", 1),
        mode=context.attribute("mode", "avg"),
        sampling_ratio=context.attribute("sampling_ratio", 0),
        scale=context.attribute("spatial_scale", 1.0),
        half_pixel=context.choice("coordinate_transformation_mode", shifts, usual),
    )(context[0], context[1], context[2])


@converts("DeformConv")
def deform_conv(context: NodeContext) -> Value:
    """Each group's filters times its columns."""
    x, groups = context.at_least(0, 3), context.count("group", 1)
    weights = context.ranked(1, x.rank)
    check_kernel(context, weights)
    outputs, inputs, *kernel = weights.shape
    found = f"X is {show(x.shape)}, but W reads {groups} group(s) of {inputs} channels"
    require(may_equal(x.shape[1], inputs * groups), found)
    filters = _share(outputs, groups, "output channels", "group")
    columns = _deformed_columns(context, inputs * groups, kernel)
    batch, positions, depth = x.shape[0], columns.shape[x.rank :], inputs * product(kernel)
    matrices = columns.reshape(batch, groups, depth, product(positions))
    result = weights.reshape(groups, filters, depth) @ matrices
    if context.has(3):
        require_shape("B", context[3].type, (outputs,))
        result = result + context[3].reshape(groups, filters, 1)
    return result.reshape(batch, outputs, *positions)


def _deformed_columns(context: NodeContext, channels: Dim, kernel: list[Dim]) -> Value:
    """Each offset group counts as an image of its own."""
    x, groups = context[0], context.count("offset_group", 1)
    batch, _, *space = x.shape
    op = DeformedColumns(**window(context), kernel=tuple(kernel))
    positions, taps = op.positions(x.shape), product(kernel)
    require_shape("offset", context[2].type, (batch, groups * taps * len(space), *positions))
    images = x.reshape(batch * groups, _share(channels, groups, "channels", "offset_group"), *space)
    columns = op(images, context[2].reshape(batch * groups, taps * len(space), *positions))
    if not context.has(4):
        return columns
    require_shape("mask", context[4].type, (batch, groups * taps, *positions))
    return columns * context[4].reshape(batch * groups, 1, *kernel, *positions)


def _share(size: Dim, parts: int, noun: str, attribute: str) -> Dim:
    even = may_equal(size // parts * parts, size)
    require(even, f"{attribute} is {parts}; it must divide the {size} {noun}")
    return size // parts


@converts("Col2Im")
def col2im(context: NodeContext) -> Value:
    image, kernel = context.sizes(1), context.sizes(2)
    return ops.Col2Im(**window(context, len(image)), image=image, kernel=kernel)(context[0])


@converts("MaxUnpool")
def max_unpool(context: NodeContext) -> Value:
    """The indices count through the whole result, not through one channel."""
    x, indices = context.at_least(0, 3), context[1]
    shape = context.sizes(2) if context.has(2) else _unpooled_shape(context)
    valid = len(shape) == x.rank and all(may_fit(0, size) for size in shape)
    require(valid, f"the output would be {show(shape)}; it needs {x.rank} sizes, none negative")
    return ops.MaxUnpool()(full([product(shape)], 0, x.dtype), indices, x).reshape(*shape)


def _unpooled_shape(context: NodeContext) -> list[Dim]:
    (batch, channels, *space), shared = context[0].shape, window(context)
    kernel, strides = context.attribute("kernel_shape"), shared["strides"]
    before, after = shared["pads_begin"], shared["pads_end"]
    for name, entries in ("kernel_shape", kernel), ("strides", strides):
        valid = len(entries) == len(space) and min(entries) > 0
        require(valid, f"{name} is {entries}; it needs {len(space)} positive entries")
    valid = len(after) == len(space) and min(before + after) >= 0
    require(valid, f"pads is {before + after}; it needs {2 * len(space)} entries, none negative")
    axes = zip(space, strides, kernel, before, after, strict=True)
    return [batch, channels, *((n - 1) * s + k - first - last for n, s, k, first, last in axes)]

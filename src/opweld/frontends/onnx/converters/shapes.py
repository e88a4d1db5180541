"""ONNX's ops that make, measure and rearrange tensors."""

import math

import numpy as np

from opweld import ops
from opweld.analysis.constants import is_constant
from opweld.control.sizes import is_short
from opweld.errors import require
from opweld.frontends.bounds import check_size
from opweld.frontends.decompositions import tensors as lowering
from opweld.frontends.decompositions.tensors import axis_of, distinct_axes
from opweld.frontends.onnx.broadcasting import may_be_repeated, repeated_if_single
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.symbolic import Symbolic, Tensor, are_sizes, as_value, of_sizes
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.ir.text import constant_of
from opweld.tensor.dims import (
    Dim,
    Shape,
    Sym,
    at_most,
    ceil_div,
    is_computed,
    maximum,
    minimum,
    product,
)
from opweld.tensor.dtypes import f64, s64
from opweld.tensor.shapes import MOST_BYTES, broadcast, may_equal, may_fit, show
from opweld.tensor.size_logic import choose, clamped, is_equal, is_negative

ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"


def moved(op: Op, *tensors: Tensor) -> Tensor:
    """Apply an op that only moves elements, to sizes as well as to values."""
    numbers = (n for value in vars(op).values() if isinstance(value, tuple) for n in value)
    if are_sizes(tensors) and not any(isinstance(n, Sym) for n in numbers):
        (result,) = op.infer([t.type for t in tensors])
        check_size(result)
        if is_short(result):
            arrays = [t.items if isinstance(t, Symbolic) else t.constant for t in tensors]
            return of_sizes(op.reference(*arrays), result.dtype)
    return op(*map(as_value, tensors))


def reshaped(tensor: Tensor, shape: Shape | list[Dim]) -> Tensor:
    return moved(ops.StaticReshape(shape=shape, special_zero=False), tensor)


@converts("Constant")
def constant(context: NodeContext) -> Value:
    require(len(context.attributes) == 1, f"it has {len(context.attributes)} values; it needs one")
    ((name, value),) = context.attributes.items()
    if name not in (
        "value",
        "sparse_value",
        "value_int",
        "value_ints",
        "value_float",
        "value_floats",
    ):
        context.refuse(f"a constant given as {name} is not supported")
    dtype = None if name.endswith("value") else np.float32 if "float" in name else np.int64
    return constant_of(np.asarray(value, dtype))


@converts("Identity")
def identity(context: NodeContext) -> Tensor:
    return context.any(0)


@converts("Shape")
def shape(context: NodeContext) -> Tensor:
    start, end = context.attribute("start", 0), context.attribute("end", None)
    sizes = context.tensor(0).type.shape[start:end]
    context.builder.memo.update({("extent", size): True for size in sizes})
    return of_sizes(sizes)


@converts("Size")
def element_count(context: NodeContext) -> Tensor:
    return of_sizes(context.tensor(0).type.size)


@converts("Range")
def range_(context: NodeContext) -> Value:
    dtype, *others = (context.tensor(index).type.dtype for index in range(3))
    require(others == [dtype] * 2, f"start is {dtype}; limit and delta must be too")
    for index in range(3):
        tensor = context.tensor(index).type
        require(may_equal(tensor.size, 1), f"input {index} is {tensor}; it must be one number")
    start, delta = (lowering.widened(context[index]).reshape() for index in (0, 2))
    values = lowering.iota(_range_length(context), dtype=dtype.wide)
    values = values if context[2].scalar == 1 else values * delta
    return lowering.cast(values if context[0].scalar == 0 else values + start, dtype)


def _range_length(context: NodeContext) -> Dim:
    if not context[0].dtype.is_float:
        start, limit, delta = map(context.size, range(3))
        require(may_fit(1, maximum(delta, -delta)), "delta cannot be 0")
        return _steps(context, start, limit, delta)
    if all(value.constant is not None for value in context.values):
        start, limit, delta = map(context.number, range(3))
        require(delta != 0, "delta cannot be 0")
        steps = (limit - start) / delta
        require(math.isfinite(steps), f"steps of {delta} never lead from {start} to {limit}")
        return max(math.ceil(steps), 0)
    first, last, step = (lowering.cast(value, f64).reshape() for value in context.values)
    count = lowering.cast(ops.Maximum()(ops.Ceil()((last - first) / step), 0), s64)
    length = context.extent(ops.Maximum()(count, 0))
    require(may_fit(length, MOST_BYTES), "its steps of delta never lead from start to limit")
    return length


@converts("ConstantOfShape")
def constant_of_shape(context: NodeContext) -> Value:
    fill = context.attribute("value", np.zeros(1, np.float32))
    require(fill.size == 1, f"value is {show(fill.shape)}; it must be one number")
    return ops.Expand(shape=context.sizes(0))(fill.reshape(()))


@converts("Reshape")
def reshape(context: NodeContext) -> Tensor:
    tensor, sizes, copies = context.tensor(0), context.sizes(1), not context.flag("allowzero")
    if any(is_computed(size) and not _is_extent(context, size) for size in sizes):
        return reshaped(tensor, _spelled_out(sizes, tensor.type.shape, copies))
    return moved(ops.StaticReshape(shape=sizes, special_zero=copies), tensor)


def _is_extent(context: NodeContext, size: Dim) -> bool:
    return at_most(0, size) or ("extent", size) in context.builder.memo


def _spelled_out(sizes: list[Dim], source: Shape, copies: bool) -> list[Dim]:
    """A reshape's shape, any entry of which may turn out to be -1, or a 0 that copies a size."""
    require(all(may_fit(-1, size) for size in sizes), f"{show(sizes)} has a size below -1")
    if copies:
        own = zip(sizes, source, strict=False)
        sizes = [size + is_equal(size, 0) * old for size, old in own] + sizes[len(source) :]
    others, open_ended = (
        product(maximum(size, -size) for size in sizes),
        list(map(is_negative, sizes)),
    )
    rule = "only one size may be -1, and then no other may be 0"
    require(may_fit(sum(open_ended), minimum(others, 1)), f"shape is {show(sizes)}; {rule}")
    rest = product(source) // others
    return [maximum(size, truth * rest) for size, truth in zip(sizes, open_ended, strict=True)]


@converts("Flatten")
def flatten(context: NodeContext) -> Tensor:
    sizes, axis = context.tensor(0).type.shape, context.attribute("axis", 1)
    require(abs(axis) <= len(sizes), f"axis {axis} is out of range for rank {len(sizes)}")
    return reshaped(context.tensor(0), (product(sizes[:axis]), product(sizes[axis:])))


@converts("Unsqueeze")
def unsqueeze(context: NodeContext) -> Tensor:
    sizes, axes = list(context.tensor(0).type.shape), context.ints(1, "axes")
    for axis in sorted(distinct_axes(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return reshaped(context.tensor(0), sizes)


@converts("Squeeze")
def squeeze(context: NodeContext) -> Tensor:
    sizes = context.tensor(0).type.shape
    if not (axes := context.ints(1, "axes", [])):
        axes = [axis for axis, size in enumerate(sizes) if size != 0 and not may_fit(2, size)]
    gone = {axis_of(axis, len(sizes)) for axis in axes}
    require(all(may_equal(sizes[axis], 1) for axis in gone), "only axes of length 1 can go")
    return reshaped(
        context.tensor(0), [size for axis, size in enumerate(sizes) if axis not in gone]
    )


@converts("Transpose")
def transpose(context: NodeContext) -> Tensor:
    order = context.attribute("perm", range(context.tensor(0).type.rank)[::-1])
    return moved(ops.StaticTranspose(order=order), context.tensor(0))


@converts("Expand")
def expand(context: NodeContext) -> Tensor:
    """A computed size may be 1, which keeps the tensor's own."""
    tensor, sizes = context.tensor(0), context.sizes(1)
    for axis in range(-min(len(sizes), tensor.type.rank), 0):
        own, asked = tensor.type.shape[axis], sizes[axis]
        if may_be_repeated(context, own, asked):
            tensor = repeated_if_single(as_value(tensor), axis, asked)
            sizes[axis] = tensor.shape[axis]
        elif own not in (1, asked) and is_computed(asked):
            may_equal(choose(is_equal(asked, 1), own, asked), own)
            sizes[axis] = own
    return moved(ops.Expand(shape=broadcast(tensor.type.shape, tuple(sizes))), tensor)


@converts("Concat")
def concat(context: NodeContext) -> Tensor:
    parts = map(context.tensor, range(len(context.inputs)))
    return moved(ops.Concat(axis=context.attribute("axis")), *parts)


@converts("Split")
def split(context: NodeContext) -> list[Tensor]:
    tensor, parts = context.tensor(0), context.output_count
    axis = axis_of(context.attribute("axis", 0), tensor.type.rank)
    whole = tensor.type.shape[axis]
    stated = context.attribute("num_outputs", parts)
    require(stated == parts, f"it has {parts} outputs, but num_outputs is {stated}")
    share = ceil_div(whole, parts)
    sizes = context.sizes(1, "split", None) or [share] * (parts - 1) + [whole - share * (parts - 1)]
    require(len(sizes) == parts, f"it has {parts} outputs, but split is {show(sizes)}")
    if isinstance(tensor, Symbolic):
        lowering.split(as_value(tensor), axis, sizes)  # checks them
        ends = np.cumsum([context.fixed(size) for size in sizes])[:-1]
        return [of_sizes(part, tensor.dtype) for part in np.split(tensor.items, ends, axis)]
    return list(lowering.split(tensor, axis, sizes))


@converts("Tile")
def tile(context: NodeContext) -> Value:
    return lowering.tile(context[0], context.sizes(1))


@converts("Pad")
def pad(context: NodeContext) -> Value:
    x, amounts = context[0], context.sizes(1, "pads")
    axes = distinct_axes(context.ints(3, default=list(range(x.rank))), x.rank)
    require(len(amounts) == 2 * len(axes), f"pads {show(amounts)} do not suit {len(axes)} axes")
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for axis, first, last in zip(axes, amounts, amounts[len(axes) :], strict=False):
        before[axis], after[axis] = first, last
    value = context.optional(2) or lowering.number(context.attribute("value", 0.0), x.dtype)
    return lowering.pad(x, before, after, context.attribute("mode", "constant"), value)


@converts("DepthToSpace", "SpaceToDepth")
def exchange_depth_and_space(context: NodeContext) -> Value:
    (n, c, h, w), b = context.ranked(0, 4).shape, context.count("blocksize")
    blocks_first = context.choice("mode", {"DCR": True, "CRD": False}, "DCR")
    if context.op_type == "SpaceToDepth":
        order = (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4)
        blocks = context[0].reshape(n, c, h // b, b, w // b, b).transpose(*order)
        return blocks.reshape(n, c * b * b, h // b, w // b)
    c //= b * b
    if blocks_first:
        blocks = context[0].reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = context[0].reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c, h * b, w * b)


@converts("Slice")
def slice_(context: NodeContext) -> Tensor:
    tensor, sizes = context.tensor(0), context.tensor(0).type.shape
    require(sizes, "a scalar has no axis to slice")
    firsts, lasts = context.sizes(1, "starts"), context.sizes(2, "ends")
    axes = context.ints(3, "axes", list(range(len(firsts))))
    strides = context.ints(4, default=[1] * len(axes))
    lists = f"{show(firsts)}, {show(lasts)}, {axes} and {strides}"
    alike = len(firsts) == len(lasts) == len(axes) == len(strides)
    require(alike, f"starts, ends, axes and steps are {lists}; they must be equally long")
    ranges: list[tuple[Dim, Dim, int]] = [(0, size, 1) for size in sizes]
    axes = distinct_axes(axes, len(sizes))
    is_table = isinstance(tensor, Value) and is_constant(tensor)
    for axis, first, last, step in zip(axes, firsts, lasts, strides, strict=True):
        require(step != 0, "a step cannot be 0")
        size = sizes[axis]
        if step > 0 and _is_one_element(context, first, last, size):
            ranges[axis] = first, 1, 1
            continue
        low, high = (0, size) if step > 0 else (-1, size - 1)
        start = _position(context, first, size, (0, high), is_table)
        count = _steps(context, start, _position(context, last, size, (low, high), is_table), step)
        # A step that is never taken must not reach the strides, which it could overflow.
        ranges[axis] = start, count, 1 if abs(step) >= ENDLESS and at_most(count, 1) else step
    starts, counts, steps = zip(*ranges, strict=True)
    return moved(ops.Slice(starts=starts, shape=counts, steps=steps), tensor)


def _is_one_element(context: NodeContext, first: Dim, last: Dim, size: Dim) -> bool:
    """`x[i : i + 1]` is hoped to lie inside the axis. Its size is then a 1 that can broadcast."""
    if not is_computed(first) or last - first != 1:
        return False
    return context.builder.hopes(0, first) and context.builder.hopes(last, size)


def _steps(context: NodeContext, start: Dim, stop: Dim, step: Dim) -> Dim:
    """The length of a range."""
    span, stride = choose(is_negative(step), start - stop, stop - start), maximum(step, -step)
    if isinstance(span, Sym) and at_most(ENDLESS, stride):  # rounding up by it could overflow
        may_fit(span, minimum(stride, s64.limits[1]))
        return clamped(span, 0, 1)
    count = ceil_div(span, stride)
    return count if _is_extent(context, count) else maximum(count, 0)


def _position(
    context: NodeContext, bound: Dim, size: Dim, limits: tuple[Dim, Dim], is_table: bool
) -> Dim:
    """A slice's bound, counted from the start and clamped to the limits.

    A clamp makes later shapes longer, so three kinds of bound are hoped to need none: an endless
    one lies beyond the axis, one of 1 or -1 lies inside it, and so does a length that cuts a table.
    """
    low, high = limits
    if isinstance(bound, int) and isinstance(size, Sym) and abs(bound) >= ENDLESS:
        if abs(bound) > MOST_BYTES or may_fit(size + 1, abs(bound)):
            return high if bound > 0 else low
    backward = 0 if _is_extent(context, bound) else is_negative(bound)
    if isinstance(backward, Sym):
        from_end = maximum(minimum(bound, 0) + size, low)
        return clamped(choose(backward, from_end, minimum(maximum(bound, 0), high)), low, high)
    position = bound + backward * size
    is_usual = is_table if isinstance(bound, Sym) else abs(bound) <= 1
    if is_usual and not is_computed(bound + size):
        if context.builder.hopes(low, position) and context.builder.hopes(position, high):
            return position
    return minimum(maximum(position, low) if backward else position, high)

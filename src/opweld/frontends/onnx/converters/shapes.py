"""ONNX's ops that make, measure and rearrange tensors."""

import math

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.bounds import check_size
from opweld.frontends.decompositions import tensors as lowering
from opweld.frontends.decompositions.tensors import axis_of, distinct_axes
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.symbolic import Symbolic, Tensor, are_sizes, as_value, is_short, of_sizes
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dims import Dim, Shape, Sym, at_most, ceil_div, maximum, minimum, product
from opweld.tensor.shapes import MOST_BYTES, broadcast, may_equal, may_fit, show

ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"
# A slice's bound up to this is assumed to lie inside a free axis. It only decides which inputs
# need a program of their own.
SMALL_BOUND = 64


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
    if name not in ("value", "value_int", "value_ints", "value_float", "value_floats"):
        context.refuse(f"a constant given as {name} is not supported")
    dtype = None if name == "value" else np.float32 if "float" in name else np.int64
    return Value.of(np.asarray(value, dtype))


@converts("Identity")
def identity(context: NodeContext) -> Tensor:
    return context.tensor(0)


@converts("Shape")
def shape(context: NodeContext) -> Tensor:
    start, end = context.attribute("start", 0), context.attribute("end", None)
    return of_sizes(context.tensor(0).type.shape[start:end])


@converts("Size")
def element_count(context: NodeContext) -> Tensor:
    return of_sizes(context.tensor(0).type.size)


@converts("Range")
def range_(context: NodeContext) -> Value:
    """Only the count has to be known, so a start that is a size stays symbolic."""
    start, limit, delta = context.size(0), context.size(1), context.number(2)
    dtype, *others = (context.tensor(index).type.dtype for index in range(3))
    require(others == [dtype] * 2, f"start is {dtype}; limit and delta must be too")
    require(delta != 0, "delta cannot be 0")
    if dtype.is_float:
        steps = (context.fixed(limit) - context.fixed(start)) / delta
        require(math.isfinite(steps), f"steps of {delta} never lead from {start} to {limit}")
        count: Dim = max(math.ceil(steps), 0)
    else:
        count = _steps(start, limit, delta)
    first, step = (lowering.number(value, dtype.wide) for value in (start, delta))
    values = lowering.iota(count, dtype=dtype.wide)
    values = values if delta == 1 else values * step
    return lowering.cast(values if start == 0 else values + first, dtype)


@converts("ConstantOfShape")
def constant_of_shape(context: NodeContext) -> Value:
    fill = context.attribute("value", np.zeros(1, np.float32))
    require(fill.size == 1, f"value is {show(fill.shape)}; it must be one number")
    return ops.Expand(shape=context.sizes(0))(fill.reshape(()))


@converts("Reshape")
def reshape(context: NodeContext) -> Tensor:
    op = ops.StaticReshape(shape=context.sizes(1), special_zero=not context.flag("allowzero"))
    return moved(op, context.tensor(0))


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
    tensor = context.tensor(0)
    return moved(ops.Expand(shape=broadcast(tensor.type.shape, tuple(context.sizes(1)))), tensor)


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
    sizes = context.tensor(0).type.shape
    require(sizes, "a scalar has no axis to slice")
    firsts, lasts = context.sizes(1, "starts"), context.sizes(2, "ends")
    axes = context.ints(3, "axes", list(range(len(firsts))))
    strides = context.ints(4, default=[1] * len(axes))
    lists = f"{show(firsts)}, {show(lasts)}, {axes} and {strides}"
    alike = len(firsts) == len(lasts) == len(axes) == len(strides)
    require(alike, f"starts, ends, axes and steps are {lists}; they must be equally long")
    ranges: list[tuple[Dim, Dim, int]] = [(0, size, 1) for size in sizes]
    axes = distinct_axes(axes, len(sizes))
    for axis, first, last, step in zip(axes, firsts, lasts, strides, strict=True):
        require(step != 0, "a step cannot be 0")
        size = sizes[axis]
        low, high = (0, size) if step > 0 else (-1, size - 1)
        start, stop = _clamped(first, size, 0, high), _clamped(last, size, low, high)
        count = _steps(start, stop, step)
        # A step that is never taken must not reach the strides, which it could overflow.
        ranges[axis] = start, count, 1 if abs(step) >= ENDLESS and at_most(count, 1) else step
    starts, counts, steps = zip(*ranges, strict=True)
    return moved(ops.Slice(starts=starts, shape=counts, steps=steps), context.tensor(0))


def _steps(start: Dim, stop: Dim, step: int) -> Dim:
    """The length of a range. If it is symbolic, it is assumed not to be negative."""
    span, stride = stop - start if step > 0 else start - stop, abs(step)
    if isinstance(span, Sym) and stride >= ENDLESS and may_fit(span, stride):
        count = minimum(span, 1)  # rounding up by such a stride could overflow
    else:
        count = ceil_div(span, stride)
    return 0 if at_most(count, 0) or not may_fit(0, count) else count


def _clamped(bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A slice's bound as a position.

    Where sizes are unknown it is assumed to need no clamping, which keeps shapes simple. A large
    number, though, is most likely a limit that few inputs reach, as in `ids[:, :512]`, and is
    clamped exactly. An endless one is assumed to lie beyond the axis.
    """
    if isinstance(bound, int) and isinstance(size, Sym) and abs(bound) >= ENDLESS:
        if abs(bound) > MOST_BYTES or may_fit(size + 1, abs(bound)):
            return high if bound > 0 else low
    clamps = isinstance(bound, int) and (isinstance(size, int) or abs(bound) > SMALL_BOUND)
    backward = may_fit(bound, -1) if at_most(bound, 0) else not may_fit(0, bound)
    position = bound + size if backward else bound
    if clamps:
        return minimum(maximum(position, low), high)
    return low if not may_fit(low, position) else position if may_fit(position, high) else high

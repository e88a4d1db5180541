"""ONNX's ops whose results have a size that depends on data.

Each counts its results with an ordinary reduction, and `extent` makes that count a size.
"""

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import (
    axis_of,
    cast,
    cumulative,
    iota,
    narrow,
    number,
    pad,
    pick,
    unsqueeze,
)
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, minimum, product
from opweld.tensor.dtypes import boolean, f32, s32, s64
from opweld.tensor.shapes import may_equal


def one_number(context: NodeContext, index: int, default: Value | None = None) -> Value:
    """An input of one element as a scalar. Its value may be known only at run time."""
    if default is not None and not context.has(index):
        return default
    x = context[index]
    require(may_equal(x.type.size, 1), f"input {index} is {x.type}; it must be one number")
    return x.reshape()


def _total(context: NodeContext, counts: Value) -> Dim:
    return context.extent(ops.ReduceSum(axes=range(counts.rank))(cast(counts, s64)))


def _true_coordinates(context: NodeContext, flags: Value) -> Value:
    return ops.NonZero(count=_total(context, flags))(flags)


def _flat(x: Value) -> Value:
    return x.reshape(x.type.size)


@converts("NonZero")
def nonzero(context: NodeContext) -> Value:
    """A scalar counts as a vector of one element, as in ONNX Runtime."""
    x = context[0]
    return _true_coordinates(context, cast(x if x.rank else _flat(x), boolean))


@converts("Compress")
def compress(context: NodeContext) -> Value:
    """Flags beyond the end of the axis are ignored, as in ONNX Runtime."""
    x = context[0] if "axis" in context.attributes else _flat(context[0])
    axis, flags = axis_of(context.attribute("axis", 0), x.rank), context.ranked(1, 1)
    flags = narrow(flags, 0, 0, minimum(flags.shape[0], x.shape[axis]))
    return ops.Gather(axis=axis)(x, pick(_true_coordinates(context, flags), 0, 0))


@converts("NonMaxSuppression")
def non_max_suppression(context: NodeContext) -> Value:
    boxes, scores = context.ranked(0, 3), context.ranked(1, 3)
    most, iou = one_number(context, 2, number(0)), one_number(context, 3, number(0, f32))
    valid = ops.And()(ops.LessEqual()(0, iou), ops.LessEqual()(iou, 1))
    iou = ops.Checked(rule="the iou_threshold of NonMaxSuppression must be from 0 to 1")(iou, valid)
    floor = [one_number(context, 4)] if context.has(4) else []
    limit, stated = scores.shape[2], context[2].scalar if context.has(2) else 0
    if stated is not None and stated <= s32.limits[1]:
        limit = minimum(limit, max(stated, 0))
    op = ops.NonMaxSuppression(limit=limit, centered=context.flag("center_point_box"))
    return _listed(context, *op.node([boxes, scores, most, iou, *floor]).outputs)


def _listed(context: NodeContext, selected: Value, counts: Value) -> Value:
    """A row of image, class and box for each box that `selected` holds."""
    _, classes, limit = selected.shape
    total, counts = _total(context, counts), _flat(counts)
    ends, place = cumulative(counts, 0), iota(total)
    group = _flat(ops.SearchSorted()(unsqueeze(ends, 0), unsqueeze(place, 0)))
    slot = place - ops.Gather()(ends - counts, group)
    box = ops.Gather()(_flat(selected), group * number(limit) + slot)
    image = group / number(classes)
    columns = image, group - image * number(classes), cast(box, s64)
    return ops.Concat(axis=1)(*(unsqueeze(column, 1) for column in columns))


@converts("Unique")
def unique(context: NodeContext) -> list[Value]:
    """Sorting brings equal slices together in runs. All NaNs count as one value, the greatest."""
    x = context[0] if "axis" in context.attributes else _flat(context[0])
    axis = axis_of(context.attribute("axis", 0), x.rank)
    size, others = x.shape[axis], [a for a in range(x.rank) if a != axis]
    rows = x.transpose(axis, *others).reshape(size, product(x.shape[a] for a in others))
    order, is_new = ops.SortRows().node([rows]).outputs
    starts = pick(_true_coordinates(context, is_new), 0, 0)
    ends = narrow(pad(starts, [0], [1], value=number(size)), 0, 1, starts.shape[0])
    firsts, counts = ops.Gather()(order, starts), ends - starts
    inverse = _unpermuted(cumulative(cast(is_new, s64), 0) - 1, order)
    if not context.flag("sorted", True):
        by_first = ops.SortRows()(unsqueeze(firsts, 1))
        firsts, counts = ops.Gather()(firsts, by_first), ops.Gather()(counts, by_first)
        inverse = ops.Gather()(_unpermuted(iota(starts.shape[0]), by_first), inverse)
    return [ops.Gather(axis=axis)(x, firsts), firsts, inverse, counts]


def _unpermuted(x: Value, order: Value) -> Value:
    """The vector that gives `x` when it is gathered in this order."""
    return ops.ScatterElements()(x, order, x)

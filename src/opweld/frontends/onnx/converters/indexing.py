"""ONNX's gathers, scatters and other ops that go by position."""

from opweld import ops
from opweld.control.sizes import one_size
from opweld.errors import require
from opweld.frontends.decompositions.scatter_mean import scatter_mean
from opweld.frontends.decompositions.tensors import (
    axis_of,
    cast,
    iota,
    number,
    pick,
    triangle,
    unsqueeze,
)
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.shapes import moved
from opweld.frontends.onnx.files import element_type
from opweld.frontends.onnx.symbolic import Tensor
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.tensor.dtypes import s64
from opweld.tensor.shapes import may_equal, may_fit

_FOLDS = {"none": "none", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@converts("Gather")
def gather(context: NodeContext) -> Tensor:
    axis, indices = context.attribute("axis", 0), context[1]
    if indices.constant is None:
        return ops.Gather(axis=axis)(context[0], indices)
    if indices.rank == 0 and not context.is_symbolic:  # one slice is a view
        x, index = context[0], indices.scalar
        size = x.shape[axis_of(axis, x.rank)]
        inside = may_fit(index + 1, size) and may_fit(-index, size)
        require(inside, f"index {index} is out of range for an axis of {size}")
        return pick(x, axis, index + size if index < 0 else index)
    return moved(ops.Gather(axis=axis), context.tensor(0), indices)


@converts("GatherElements")
def gather_elements(context: NodeContext) -> Value:
    return ops.GatherElements(axis=context.attribute("axis", 0))(context[0], context[1])


@converts("GatherND")
def gather_nd(context: NodeContext) -> Value:
    context.fixed(context.at_least(1, 1).shape[-1])
    return ops.GatherND(batch_axes=context.attribute("batch_dims", 0))(context[0], context[1])


def _scattered(context: NodeContext, op: Op) -> Value:
    name = context.attribute("reduction", "none")
    if name == "mean":
        return scatter_mean(op, context[0], context[1], context[2])
    fold = _FOLDS.get(name) or context.refuse(f"the reduction {name!r} is not supported")
    return op.replace(reduction=fold)(*context.values)


@converts("ScatterElements", "Scatter")
def scatter_elements(context: NodeContext) -> Value:
    return _scattered(context, ops.ScatterElements(axis=context.attribute("axis", 0)))


@converts("ScatterND")
def scatter_nd(context: NodeContext) -> Value:
    context.fixed(context.at_least(1, 1).shape[-1])
    return _scattered(context, ops.ScatterND())


@converts("TensorScatter")
def tensor_scatter(context: NodeContext) -> Value:
    cache, update = context[0], context.ranked(1, context[0].rank)
    axis = axis_of(context.attribute("axis", -2), cache.rank)
    positions = iota(update.shape[axis], cache.rank - axis - 1)
    if context.has(2):
        positions = positions + context[2].reshape(-1, *[1] * (cache.rank - 1))
    if context.word("mode", ("linear", "circular"), "linear") == "circular":
        positions = ops.Remainder()(positions, number(cache.shape[axis]))
    return ops.ScatterElements(axis=axis)(cache, ops.Expand(shape=update.shape)(positions), update)


@converts("ReverseSequence")
def reverse_sequence(context: NodeContext) -> Value:
    time, batch = context.attribute("time_axis", 0), context.attribute("batch_axis", 1)
    require({time, batch} == {0, 1}, f"its axes are {time} and {batch}; they must be 0 and 1")
    x = context.at_least(0, 2)
    lengths = context[1].reshape(-1, *[1] * (x.rank - batch - 1))
    step = iota(x.shape[time], x.rank - time - 1)
    source = ops.Select()(ops.Less()(step, lengths), lengths - 1 - step, step)
    return ops.GatherElements(axis=time)(x, ops.Expand(shape=x.shape)(source))


@converts("OneHot")
def one_hot(context: NodeContext) -> Value:
    is_computed = context[1].dtype.is_float and context[1].constant is None
    depth = one_size(context.builder, cast(context[1], s64)) if is_computed else context.size(1)
    if isinstance(depth, float):
        require(0 < depth < 2**63, f"depth is {depth}; it must be a count")
        depth = int(depth)
    require(may_fit(0, depth), f"depth is {depth}; it must be a count")
    indices = cast(context[0], s64)
    axis = axis_of(context.attribute("axis", -1), indices.rank + 1)
    if context.opset >= 11:
        indices = ops.Select()(ops.Less()(indices, 0), indices + number(depth), indices)
    hot = ops.Equal()(unsqueeze(indices, axis), iota(depth, indices.rank - axis))
    return ops.Select()(hot, pick(context[2], 0, 1), pick(context[2], 0, 0))


@converts("Trilu")
def trilu(context: NodeContext) -> Value:
    diagonal = context[1] if context.has(1) else number(0)
    require(may_equal(diagonal.type.size, 1), f"k is {diagonal.type}; it must be one number")
    return triangle(context[0], context.flag("upper", True), cast(diagonal, s64).reshape())


@converts("EyeLike")
def eye_like(context: NodeContext) -> Value:
    (rows, columns), code = context.ranked(0, 2).shape, context.attribute("dtype", None)
    eye = ops.Equal()(iota(rows, 1) + context.attribute("k", 0), iota(columns))
    return cast(eye, context[0].dtype if code is None else element_type(code))

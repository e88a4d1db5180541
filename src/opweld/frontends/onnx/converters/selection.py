"""ONNX's ops whose results have a size that depends on data.

Each counts its results with an ordinary reduction, and `extent` makes that count a size.
"""

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import axis_of, cast, narrow, pick
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.ir.graph import Value
from opweld.tensor.dims import minimum
from opweld.tensor.dtypes import boolean, s64
from opweld.tensor.shapes import may_equal


def one_number(context: NodeContext, index: int, default: Value | None = None) -> Value:
    """An input of one element as a scalar. Its value may be known only at run time."""
    if default is not None and not context.has(index):
        return default
    x = context[index]
    require(may_equal(x.type.size, 1), f"input {index} is {x.type}; it must be one number")
    return x.reshape()


def _true_coordinates(context: NodeContext, flags: Value) -> Value:
    count = ops.ReduceSum(axes=range(flags.rank))(cast(flags, s64))
    return ops.NonZero(count=context.extent(count))(flags)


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

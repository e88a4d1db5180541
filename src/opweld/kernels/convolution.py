"""A convolution with its operands' decoding, its bias and its post-ops, as one contraction.

In a padded, channels-last input, every window is a strided view: rows are output pixels, and the
sum runs over taps and channels. No window is ever copied.
"""

from collections.abc import Sequence

from opweld.formula.field import At
from opweld.kernels.epilogue import follow, held, stores_of
from opweld.kernels.operands import Anchored
from opweld.kernels.product import multiply
from opweld.kernels.region import Region, Steps
from opweld.kernels.staging import Sum
from opweld.ops.convolution import Convolution
from opweld.ops.window import Slide, channels_last, from_channels_first, permuted
from opweld.tensor.dims import Dim, Index, Shape, at_most


def plan_convolution(region: Region, steps: Steps) -> bool:
    if not (convolutions := region.of_kind(Convolution)):
        return False
    parts = Anchored(region, convolutions, steps)
    op, (src, weights, *bias), (dst,) = parts.node.op, parts.node.inputs, parts.node.outputs
    assert isinstance(op, Convolution)
    loops, at = window_sum(op, op.geometry(src.shape, weights.shape), src.shape, weights.shape)
    product = multiply(loops, parts.operand(src), parts.operand(weights), steps)
    result, order = held(product.total, dst.shape, at), loops.a_order
    result = result + parts.field(bias[0]).along(order[-1], dst.rank) if bias else result
    fields = follow(dst, result, parts.post_ops(), order, steps)
    product.finish(stores_of(region.outputs, fields, at, order, steps))
    return True


def window_sum(
    op: Convolution, slides: Sequence[Slide], src: Shape, weights: Shape
) -> tuple[Sum, At]:
    """The sum, and the coordinates of its result."""
    rank = len(src)
    order, back = channels_last(op.data_format, rank), from_channels_first(op.data_format, rank)
    outputs, inputs, *_ = permuted(weights, op.weights_order(rank))
    group, image = Index(op.groups), Index(src[0])
    pixel, taps = [Index(s.count) for s in slides], [Index(s.taps) for s in slides]
    channel, column = Index(inputs), Index(outputs // op.groups)
    moves = zip(slides, pixel, taps, strict=True)
    seen = [i * s.stride + tap * s.dilation - s.before for s, i, tap in moves]
    output = group * column.extent + column
    borders: dict[int, tuple[Dim, Dim]] = {
        axis: (-s.before, s.reach - s.before)
        for axis, s in zip(order[1:-1], slides, strict=True)
        if s.before != 0 or not (s.after == 0 or at_most(s.reach, s.size))
    }
    loops = Sum(
        outer=(group, image, *pixel),
        summed=(*taps, channel),
        column=column,
        a_at=permuted((image, group * inputs + channel, *seen), back),
        b_at=op.in_weights((output, channel, *taps)),
        a_order=order,
        in_order=True,
        is_convolution=True,
        borders=borders,
        depthwise=op.groups > 1 and inputs == column.extent == 1,
    )
    return loops, permuted((image, output, *pixel), back)

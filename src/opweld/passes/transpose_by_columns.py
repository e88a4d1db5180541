"""Run a transposed convolution to very few channels as a product, and then Col2Im.

Before: each phase of the stride is a product whose columns, the channels, leave a vector almost
        empty.
After:  one product has a column for each channel and tap, and its results are added into place.
"""

import math

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.columns import Col2Im
from opweld.ops.movement import StaticReshape, StaticTranspose
from opweld.ops.transposed import BackwardDataLike
from opweld.ops.window import channels_last, from_channels_first, permuted
from opweld.passes.simplify_views import viewed
from opweld.passes.support.sweep import sweep
from opweld.tensor.dims import product, static
from opweld.tensor.dtypes import f32

MOST_CHANNELS = 4  # a quarter of the widest vector
MOST_OVERLAP = 16  # terms in each result: the columns take that many times its memory


def transpose_by_columns(graph: IRGraph) -> IRGraph:
    return sweep(graph, _by_columns)


def _by_columns(node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, BackwardDataLike) or op.groups != 1 or node.inputs[0].dtype is not f32:
        return None
    (src, weights, *bias), (dst,) = node.inputs, node.outputs
    order = op.forward.weights_order(src.rank)
    inputs, channels, *taps = permuted(weights.shape, order)
    is_narrow = channels in range(1, MOST_CHANNELS + 1) and set(op.dilations) == {1}
    if not is_narrow or product(taps) not in range(2, MOST_OVERLAP * math.prod(op.strides) + 1):
        return None
    slides = op.windows(dst.shape, weights.shape, src.shape)
    pads = [(s.before, s.reach - s.before - s.size) for s in slides]
    if not all(isinstance(n, int) for pair in pads for n in pair):
        return None
    before, after = (tuple(map(static, side)) for side in zip(*pads, strict=True))
    if min(before) < 0 or any(n <= -stride for n, stride in zip(after, op.strides, strict=True)):
        return None  # the result has room for another window
    gather = Col2Im(
        image=tuple(s.size for s in slides),
        kernel=tuple(taps),
        strides=op.strides,
        dilations=op.dilations,
        pads_begin=before,
        pads_end=tuple(max(n, 0) for n in after),
    )
    pixels = viewed(StaticTranspose(order=channels_last(op.data_format, src.rank)), src)
    flat = StaticReshape(shape=(inputs, channels * product(taps)), special_zero=False)
    columns = pixels @ viewed(flat, viewed(StaticTranspose(order=order), weights))
    rows = columns.reshape(src.shape[0], product(s.count for s in slides), columns.shape[-1])
    image = gather(rows.transpose(0, 2, 1))
    if bias:
        image += bias[0].reshape(channels, *[1] * len(slides))
    return viewed(StaticTranspose(order=from_channels_first(op.data_format, src.rank)), image)

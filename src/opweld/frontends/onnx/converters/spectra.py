"""ONNX's Fourier transforms."""

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import axis_of, cast, narrow, unsqueeze, widened
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.ir.graph import Value
from opweld.ops.fourier import DFT
from opweld.tensor.dims import minimum, static
from opweld.tensor.dtypes import f32

# Up to this length a product with a matrix is faster than an FFT. It does more arithmetic, but all
# of it in fused multiply-adds, and it does not have to transpose the rows into lanes and back.
LONGEST_PRODUCT = 64


@converts("DFT")
def dft(context: NodeContext) -> Value:
    x, inverse, onesided = context.at_least(0, 2), context.flag("inverse"), context.flag("onesided")
    axis = axis_of(
        context.number(2, context.attribute("axis", -2 if context.opset >= 20 else 1)), x.rank
    )
    require(axis < x.rank - 1, "its axis cannot be the last, which holds each number's parts")
    context.fixed(x.shape[-1])
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    length = context.size(1, 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    op = DFT(length=length, inverse=inverse, onesided=onesided)
    return _transformed(op, x.transpose(*order)).transpose(*map(order.index, range(x.rank)))


@converts("STFT")
def stft(context: NodeContext) -> Value:
    x = context[0] if context.ranked(0, 2, 3).rank == 3 else unsqueeze(context[0], 2)
    context.fixed(x.shape[-1])
    window = [widened(context.ranked(2, 1))] if context.has(2) else []
    length = context.size(3, window[0].shape[0] if window else x.shape[1])
    frames = ops.SlidingFrames(length=length, step=context.size(1))(widened(x), *window)
    op = DFT(length=length, onesided=context.flag("onesided", True))
    return cast(_transformed(op, frames), x.dtype)


def _transformed(op: DFT, x: Value) -> Value:
    """Of [..., samples, parts]. The matrix of a short transform is that of the unit impulses."""
    op.infer([x.type])
    *rows, given, parts = x.shape
    samples = minimum(given, op.length)
    is_short = isinstance(op.length, int) and op.length <= LONGEST_PRODUCT
    if not (is_short and isinstance(samples, int) and samples and x.dtype.wide is f32):
        return op(x)
    depth = static(samples * parts)
    matrix = op.reference(np.eye(depth).reshape(depth, samples, -1)).reshape(depth, -1)
    flat = widened(narrow(x, -2, 0, samples).reshape(*rows, depth))
    return cast(flat @ matrix.astype(np.float32), x.dtype).reshape(*rows, *op.result_shape)

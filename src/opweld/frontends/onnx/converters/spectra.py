"""ONNX's Fourier transforms, as matrix products. That suits the short frames of speech models."""

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import axis_of, iota, narrow, unsqueeze
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.ir.graph import Value
from opweld.tensor.shapes import may_fit

LONGEST = 4096  # the matrix grows with the square of the length, and is 256 MB by here


@converts("DFT")
def dft(context: NodeContext) -> Value:
    x, inverse, onesided = context.at_least(0, 2), context.flag("inverse"), context.flag("onesided")
    axis = axis_of(
        context.number(2, context.attribute("axis", -2 if context.opset >= 20 else 1)), x.rank
    )
    require(axis < x.rank - 1, "its axis cannot be the last, which holds each number's parts")
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    given = context.fixed(x.shape[axis])
    length = context.number(1, 2 * (given - 1) if inverse and onesided else given)
    result = _transformed(context, x.transpose(*order), length, inverse, onesided)
    return result.transpose(*map(order.index, range(x.rank)))


@converts("STFT")
def stft(context: NodeContext) -> Value:
    x = context[0] if context.ranked(0, 2, 3).rank == 3 else unsqueeze(context[0], 2)
    step = context.number(1)
    length = context.number(3) if context.has(3) else context.fixed(context.ranked(2, 1).shape[0])
    require(step > 0 and may_fit(length, x.shape[1]), f"no frame of {length} fits {x.type}")
    starts = iota((x.shape[1] - length) // step + 1, 1) * step
    frames = ops.Gather(axis=1)(x, starts + iota(length))
    frames = frames * unsqueeze(context[2], 1) if context.has(2) else frames
    return _transformed(context, frames, length, False, context.flag("onesided", True))


def _transformed(
    context: NodeContext, x: Value, length: int, inverse: bool, onesided: bool
) -> Value:
    """Of [..., samples, parts], where the parts are real and, if there are two, imaginary."""
    if not 0 < length <= LONGEST:
        context.refuse(
            f"its length is {length}; only transforms up to {LONGEST} long are supported"
        )
    half, parts = length // 2 + 1, context.fixed(x.shape[-1])
    require(parts in (1, 2), f"the last axis is {parts} long; a number has 1 or 2 parts")
    samples = min(context.fixed(x.shape[-2]), half if inverse and onesided else length)
    bins = half if onesided and not inverse else length
    turns = np.outer(np.arange(samples), np.arange(bins)) % length / length
    roots = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if inverse and onesided:  # the bins that are left out mirror these
        roots[1 : (length + 1) // 2] *= 2
    rows = np.stack([roots, 1j * roots][:parts], 1)
    matrix = np.stack([rows.real, rows.imag][: 1 if inverse and onesided else 2], -1)
    flat = narrow(x, -2, 0, samples).reshape(*x.shape[:-2], samples * parts)
    columns = matrix.reshape(samples * parts, bins * matrix.shape[-1])
    product = flat @ columns.astype(x.dtype.numpy)
    return product.reshape(*x.shape[:-2], *matrix.shape[2:])

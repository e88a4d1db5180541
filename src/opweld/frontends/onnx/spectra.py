"""ONNX's Fourier transforms, as matrix products. That suits the short frames of speech models."""

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.lowering.tensors import axis_of, iota, narrow, unsqueeze
from opweld.frontends.onnx.site import Site, converts
from opweld.ir.graph import Value
from opweld.tensor.shapes import may_fit

LONGEST = 4096  # the matrix grows with the square of the length, and is 256 MB by here


@converts("DFT")
def dft(site: Site) -> Value:
    x, inverse, onesided = site[0], site.flag("inverse"), site.flag("onesided")
    (axis,) = site.ints(2, default=[site.attribute("axis", -2 if site.opset >= 20 else 1)])
    axis = axis_of(axis, x.rank)
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    given = site.fixed(x.shape[axis])
    (length,) = site.ints(1, default=[2 * (given - 1) if inverse and onesided else given])
    result = _transformed(site, x.transpose(*order), length, inverse, onesided)
    return result.transpose(*map(order.index, range(x.rank)))


@converts("STFT")
def stft(site: Site) -> Value:
    x, (step,) = site[0] if site[0].rank == 3 else unsqueeze(site[0], 2), site.ints(1)
    (length,) = site.ints(3) if site.has(3) else [site.fixed(site[2].shape[0])]
    require(step > 0 and may_fit(length, x.shape[1]), f"no frame of {length} fits {x.type}")
    starts = iota((x.shape[1] - length) // step + 1, 1) * step
    frames = ops.Gather(axis=1)(x, starts + iota(length))
    frames = frames * unsqueeze(site[2], 1) if site.has(2) else frames
    return _transformed(site, frames, length, False, site.flag("onesided", True))


def _transformed(site: Site, x: Value, length: int, inverse: bool, onesided: bool) -> Value:
    """Of [..., samples, parts], where the parts are real and, if there are two, imaginary."""
    if not 0 < length <= LONGEST:
        site.refuse(f"its length is {length}; only transforms up to {LONGEST} long are supported")
    half, parts = length // 2 + 1, site.fixed(x.shape[-1])
    samples = min(site.fixed(x.shape[-2]), half if inverse and onesided else length)
    bins = half if onesided and not inverse else length
    turns = np.outer(np.arange(samples), np.arange(bins)) % length / length
    roots = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if inverse and onesided:  # the bins that are left out mirror these
        roots[1 : (length + 1) // 2] *= 2
    rows = np.stack([roots, 1j * roots][:parts], 1)
    matrix = np.stack([rows.real, rows.imag][: 1 if inverse and onesided else 2], -1)
    flat = narrow(x, -2, 0, samples).reshape(*x.shape[:-2], samples * parts)
    product = flat @ matrix.reshape(samples * parts, -1).astype(x.dtype.numpy)
    return product.reshape(*x.shape[:-2], *matrix.shape[2:])

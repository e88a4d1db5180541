"""Attention and its trimmings, spelled the way that the attention kernel takes them.

Queries, keys and values are [batch, heads, length, size].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, iota, narrow, number, unsqueeze
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim
from opweld.tensor.dtypes import boolean, f32
from opweld.tensor.shapes import MOST_BYTES, may_equal, may_fit, may_stretch, show


@dataclass(frozen=True)
class Attended:
    result: Value
    stages: tuple[Value, ...]  # the scores as scaled, as capped, as masked, and as weights


def split_heads(x: Value, heads: Dim) -> Value:
    """From [batch, length, heads * size]."""
    splits = x.rank == 3 and may_fit(1, heads)
    require(splits, f"{show(x.shape)} cannot be split into {heads} heads")
    batch, length, width = x.shape
    return x.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * size)


def share_heads(x: Value, heads: Dim) -> Value:
    """Keys or values for `heads` query heads, neighbours among which share one."""
    batch, own, length, size = x.shape
    if own in (heads, 1):
        return x
    divides = own != 0 and may_equal(heads % own, 0)
    require(divides, f"{heads} query heads cannot share {own} key heads")
    repeated = ops.Expand(shape=(batch, own, heads // own, length, size))(unsqueeze(x, 2))
    return repeated.reshape(batch, heads, length, size)


def band(
    queries: Dim, keys: Dim, offset: Value, behind: int | None = None, ahead: int | None = 0
) -> Value:
    """Whether each key lies within reach of each query, the first of which is at `offset`.

    By default this is the causal mask. None means no limit.
    """
    own, key = iota(queries, 1) + offset, iota(keys)
    # No axis is longer than this, and adding it to a position cannot overflow.
    behind, ahead = (reach and min(reach, MOST_BYTES) for reach in (behind, ahead))
    limits = [] if ahead is None else [ops.LessEqual()(key, own + ahead if ahead else own)]
    limits += [] if behind is None else [ops.LessEqual()(own - behind, key)]
    return limits[0] if len(limits) == 1 else ops.And()(*limits)


def cleared(cache: Value, filled: Value) -> Value:
    """With zeros from position `filled` on. A mask cannot hide a value that is NaN or infinite,
    since its weight of 0 still multiplies it."""
    return ops.Select()(ops.Less()(iota(cache.shape[2], 1), filled), cache, number(0, cache.dtype))


def attend(
    query: Value,
    key: Value,
    value: Value,
    masks: Sequence[Value] = (),
    scale: float | None = None,
    cap: float = 0.0,
    sink: Value | None = None,
) -> Attended:
    """A boolean mask is true where a key counts; any other is added. A query with no key gets 0.

    A `sink` is the score of one more key, whose value is zero.
    """
    shapes = ", ".join(show(x.shape) for x in (query, key, value))
    require(query.rank == key.rank == value.rank == 4, f"{shapes} must each have 4 axes")
    heads, size = query.shape[1], query.shape[3]
    require(size != 0 or scale is not None, "heads of size 0 have no default scale")
    scaled = ops.MatMul(transpose_b=True)(query, share_heads(key, heads), dtype=f32)
    if scale is not None:
        scaled = scaled * scale
    elif isinstance(size, int):
        scaled = scaled * (1 / math.sqrt(size))
    else:
        scaled = scaled / ops.Sqrt()(number(size, f32))
    capped = masked = ops.Tanh()(scaled / cap) * cap if cap else scaled
    for mask in masks:
        fits = may_stretch(mask.shape, scaled.shape)
        require(fits, f"a mask of {show(mask.shape)} does not suit scores of {show(scaled.shape)}")
        if mask.dtype is boolean:
            masked = ops.Select()(mask, masked, number(-math.inf, f32))
        else:
            masked = masked + cast(mask, f32)
    softmax, value = ops.SoftMax(axis=-1, mode="inf_as_zero"), share_heads(value, heads)
    if sink is None:
        weights = softmax(masked, dtype=value.dtype)
        return Attended(weights @ value, (scaled, capped, masked, weights))
    weights, log_sum = softmax.node([masked], [value.dtype, f32]).outputs
    share = cast(ops.Sigmoid()(log_sum - cast(sink, f32)), value.dtype)  # what the sink leaves
    return Attended(weights @ value * share, (scaled, capped, masked, weights * share))


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """Rotary position embedding: turn pairs of the first elements of each vector by their angles.

    A pair is two neighbours if `interleaved`, and otherwise one element from each half.
    """
    *outer, size = x.shape
    half = cos.shape[-1]
    require(may_fit(2 * half, size), f"{half} angles are too many for vectors of {size}")
    axis, pair = (-1, (half, 2)) if interleaved else (-2, (2, half))
    pairs = narrow(x, -1, 0, 2 * half).reshape(*outer, *pair)
    signs = iota(2, -1 - axis, x.dtype) * 2 - 1
    crossed = narrow(pairs, axis, 1, 2, -1) * (unsqueeze(sin, axis) * signs)
    turned = (pairs * unsqueeze(cos, axis) + crossed).reshape(*outer, 2 * half)
    if size == 2 * half:
        return turned
    return ops.Concat(axis=-1)(turned, narrow(x, -1, 2 * half, size - 2 * half))

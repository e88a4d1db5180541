"""Resizing, an axis at a time.

Where each output lies in the input, and so its taps and their weights, is worked out by ops.
With fixed sizes those fold into constant tables; with symbolic ones they are tiny kernels.
"""

import math
from typing import Literal, TypeAlias

from opweld import ops
from opweld.errors import InvalidError
from opweld.frontends.decompositions.tensors import cast, iota, number
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim
from opweld.tensor.dtypes import f32, f64, s64

Rounding: TypeAlias = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

# ONNX Runtime takes a position this close to the middle of two elements for a tie.
_TIE = 1e-6


def as_f32(scalar: float | Value) -> Value:
    return cast(scalar, f32) if isinstance(scalar, Value) else number(scalar, f32)


def source_positions(
    transform: str,
    size: Dim,
    count: Dim,
    scale: float | Value | None = None,
    region: tuple[float | Value, float | Value] = (0.0, 1.0),
) -> Value:
    """Where each of `count` outputs lies among `size` inputs, under ONNX's names for the rules.

    Each step rounds as in ONNX Runtime, which is mostly to f32. A scale such as 1/3 is itself
    rounded, so exact arithmetic would put a position just short of the element that is meant.
    """
    x, old, new = iota(count, dtype=f32), number(size, f32), number(count, f32)
    factor = new / old if scale is None else as_f32(scale)
    several = ops.Less()(1, new)
    match transform:
        case "asymmetric":
            positions = x / factor
        case "half_pixel":
            positions = (x + 0.5) / factor - 0.5
        case "tf_half_pixel_for_nn":
            positions = (x + 0.5) / factor
        case "half_pixel_symmetric":
            offset = cast(old * 0.5 * (1 - new / (old * factor)), f64)
            positions = cast(offset + (cast(x, f64) + 0.5) / cast(factor, f64) - 0.5, f32)
        case "pytorch_half_pixel":
            positions = ops.Select()(several, (x + 0.5) / factor - 0.5, number(0, f32))
        case "align_corners":
            positions = ops.Select()(several, x * (old - 1) / (new - 1), number(0, f32))
        case "tf_crop_and_resize":
            start, end = map(as_f32, region)
            spread = start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
            positions = ops.Select()(several, spread, 0.5 * (start + end) * (old - 1))
        case _:
            raise InvalidError(f"there is no coordinate transformation {transform!r}")
    return cast(positions, f64)


def nearest(x: Value, axis: int, positions: Value, rounding: Rounding) -> Value:
    whole, shift = {
        "floor": (ops.Floor, 0),
        "ceil": (ops.Ceil, 0),
        "round_prefer_floor": (ops.Ceil, -0.5 - _TIE),
        "round_prefer_ceil": (ops.Floor, 0.5 + _TIE),
    }[rounding]
    return ops.Gather(axis=axis)(x, _indices(whole()(positions + shift), x.shape[axis]))


def interpolate(
    x: Value,
    axis: int,
    positions: Value,
    cubic: float | None = None,
    stretch: float = 1.0,
    exclude_outside: bool = False,
) -> Value:
    """Linearly, or with the `cubic` coefficient. A `stretch` above 1 widens the filter, which
    antialiases. Taps beyond the edge read the edge, unless they are excluded."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    centres = positions.reshape(*positions.shape, 1)
    taps = ops.Floor()(centres) + (iota(2 * reach, dtype=f64) - (reach - 1))
    distance = ops.Abs()(taps - centres) / stretch
    weights = ops.Maximum()(1 - distance, 0) if cubic is None else cubic_weights(distance, cubic)
    indices = _indices(taps, x.shape[axis])
    if exclude_outside:
        weights = weights * cast(ops.Equal()(cast(indices, f64), taps), f64)
    weights = weights / ops.ReduceSum(axes=[1], keep_dims=True)(weights)
    return ops.Resample(axis=axis)(x, indices, cast(weights, f32))


def cubic_weights(d: Value, a: float) -> Value:
    """Keys's cubic filter, at the distances `d`."""
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ops.Select()(ops.Less()(d, 2), (((d - 5) * d + 8) * d - 4) * a, number(0, d.dtype))
    return ops.Select()(ops.LessEqual()(d, 1), near, far)


def _indices(whole: Value, size: Dim) -> Value:
    return ops.Minimum()(ops.Maximum()(cast(whole, s64), 0), number(size - 1))

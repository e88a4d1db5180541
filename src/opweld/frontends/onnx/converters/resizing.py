"""ONNX's ops that resample images."""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from functools import reduce
from typing import TypeAlias, get_args

import numpy as np

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions import resize
from opweld.frontends.decompositions.tensors import axis_of, cast, iota, number, pick
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.symbolic import Undecided
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, at_most, product
from opweld.tensor.dtypes import FLOATS, f32, f64, s64
from opweld.tensor.shapes import MOST_BYTES, may_fit, show

# A scale such as 2 or 0.25 multiplies a symbolic size exactly. Others round, in a kernel.
_SIMPLE_DENOMINATOR = 64
_POLICIES = {"not_larger": ops.Minimum, "not_smaller": ops.Maximum}
_TAPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
_MODES = {mode: mode for mode in _TAPS} | {"bilinear": "linear", "bicubic": "cubic"}
# The rules by which a whole scale only repeats each pixel.
_REPEATING = [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")]
_MOST_TAPS = 64  # cubic in three dimensions; each is a gather of its own
# Weights sum to 1 only within rounding. This keeps a flat area from truncating to one less.
_NUDGE = 1 + 2**-21


# An axis's scale: a number, an f32 that the program computes, or None for the ratio of the sizes.
Scale: TypeAlias = float | Value | None


@converts("Resize", "Upsample")
def resize_(context: NodeContext) -> Value:
    """As in ONNX Runtime, interpolated integers are truncated, or with antialiasing rounded."""
    x = context[0]
    if not x.dtype.is_integer or context.choice("mode", _MODES, "nearest") == "nearest":
        return _resized(context, x)
    real = _resized(context, cast(x, f32))
    if context.flag("antialias"):
        return cast(ops.Floor()(real + 0.5), x.dtype)
    return cast(real * _NUDGE if x.dtype.bits <= 16 else real, x.dtype)


def _resized(context: NodeContext, x: Value) -> Value:
    axes = [axis_of(axis, x.rank) for axis in (context.attribute("axes", []) or range(x.rank))]
    usual = "asymmetric" if context.opset < 11 else "half_pixel"
    transform = context.attribute("coordinate_transformation_mode", usual)
    crops = transform == "tf_crop_and_resize"
    roi = context.floats(1) if crops else [0.0] * len(axes) + [1.0] * len(axes)
    require(len(roi) == 2 * len(axes), f"roi has {len(roi)} numbers; it needs two for each axis")
    sizes = [x.shape[axis] for axis in axes]
    targets = _targets(context, sizes)
    # As in ONNX Runtime, scales that change no size leave the input as it is. With
    # antialiasing, that holds for each axis by itself.
    kept = [_keeps_size(size, *target) for size, target in zip(sizes, targets, strict=True)]
    if repeated := _repeated(context, x, transform, dict(zip(axes, targets, strict=True))):
        return repeated
    # Along the last axis elements are gathered one by one, so that goes where the tensor is
    # smallest.
    grows = [at_most(size, count) for size, (count, _) in zip(sizes, targets, strict=True)]
    for i in sorted(range(len(axes)), key=lambda i: (grows[i], -axes[i] if grows[i] else axes[i])):
        axis, (count, scale) = axes[i], targets[i]
        size, region = x.shape[axis], (roi[i], roi[i + len(axes)])
        if count == size and scale in (None, 1) and region == (0, 1):
            continue
        positions = resize.source_positions(transform, size, count, scale, region)
        conditions = [kept[i]] if scale is None or context.flag("antialias") else kept
        if not crops and all(conditions):
            copies = reduce(ops.And(), filter(None, conditions))
            positions = ops.Select()(copies, iota(count, dtype=f64), positions)
        x = _resampled(context, x, axis, positions, scale)
        if crops:
            last = number(size - 1, f64)
            inside = ops.And()(ops.LessEqual()(0, positions), ops.LessEqual()(positions, last))
            outside = number(context.attribute("extrapolation_value", 0.0), x.dtype)
            x = ops.Select()(inside.reshape(count, *[1] * (x.rank - axis - 1)), x, outside)
    return x


def _repeated(
    context: NodeContext, x: Value, transform: str, targets: Mapping[int, tuple[Dim, Scale]]
) -> Value | None:
    """An image whose pixels each repeat a whole number of times needs no table of positions."""
    is_nearest = context.choice("mode", _MODES, "nearest") == "nearest"
    if not (is_nearest and (transform, _rounding(context)) in _REPEATING and x.dtype in FLOATS):
        return None
    shape = [targets[axis][0] if axis in targets else size for axis, size in enumerate(x.shape)]
    if x.rank < 3 or 0 in (*x.shape, *shape):
        return None
    for axis, (count, scale) in targets.items():
        times = count // x.shape[axis]
        is_whole = isinstance(times, int) and times > 0 and count == times * x.shape[axis]
        if not is_whole or scale not in (None, times) or (axis < 2 and times != 1):
            return None
    return ops.Interpolate(mode="nearest", sizes=shape[2:], data_format="NCX")(x)


def _rounding(context: NodeContext) -> resize.Rounding:
    usual = "floor" if context.opset < 11 else "round_prefer_floor"
    rounding: resize.Rounding = context.word("nearest_mode", get_args(resize.Rounding), usual)
    return rounding


def _keeps_size(size: Dim, count: Dim, scale: Scale) -> Value | None:
    """Whether an axis keeps its size, or None if it cannot."""
    differs = isinstance(gap := count - size, int) and gap != 0
    if differs or (isinstance(scale, float) and not 1 <= scale < 2 and gap != 0):
        return None
    return ops.Equal()(number(count), number(size))


def _targets(context: NodeContext, sizes: list[Dim]) -> list[tuple[Dim, Scale]]:
    """Each axis's new size, and its scale."""
    if context.has(3) and context.tensor(3).type.size != 0:
        counts = context.sizes(3)
        policy = context.word("keep_aspect_ratio_policy", ("stretch", *_POLICIES), "stretch")
        require(len(counts) == len(sizes), f"sizes {show(counts)} do not suit {show(sizes)}")
        if policy == "stretch":
            return [(count, None) for count in counts]
        has_ratio = sizes and all(may_fit(1, size) for size in sizes)
        require(has_ratio, f"{show(sizes)} has no aspect ratio to keep")
        pairs = zip(counts, sizes, strict=True)
        ratios = (number(new, f32) / number(old, f32) for new, old in pairs)
        ratio = context.float_of(reduce(_POLICIES[policy](), ratios))
        return [(_scaled(context, size, ratio, rounds=True), ratio) for size in sizes]
    index = 1 if context.opset < 11 else 2
    scales = context.floats(index) if context.has(index) else context.attribute("scales")
    rule = f"{show(sizes)} needs a positive scale for each axis"
    require(len(scales) == len(sizes), f"it has {len(scales)} scales; {rule}")
    scales = [_positive(scale, rule) for scale in scales]
    return [(_scaled(context, n, scale), scale) for n, scale in zip(sizes, scales, strict=True)]


def _positive(scale: float | Value, rule: str) -> float | Value:
    if not isinstance(scale, Value):
        require(0 < scale < math.inf, f"a scale is {scale}; {rule}")
        return float(scale)
    valid = ops.And()(ops.Less()(0, scale), ops.Less()(scale, math.inf))
    return ops.Checked(rule="each scale of Resize must be positive and finite")(scale, valid)


def _scaled(context: NodeContext, size: Dim, scale: float | Value, rounds: bool = False) -> Dim:
    """ONNX Runtime scales a size in f32."""
    if not isinstance(scale, Value):
        ratio = Fraction(scale)
        if ratio.denominator <= _SIMPLE_DENOMINATOR and not rounds:
            return size * ratio.numerator // ratio.denominator
        if isinstance(size, int):
            return int(float(np.float32(scale) * np.float32(size)) + rounds / 2)
    scaled = cast(number(size, f32) * scale, f64) + rounds / 2
    return context.extent(cast(ops.Minimum()(ops.Maximum()(scaled, 0), MOST_BYTES), s64))


def _resampled(context: NodeContext, x: Value, axis: int, positions: Value, scale: Scale) -> Value:
    mode = context.choice("mode", _MODES, "nearest")
    if mode == "nearest":
        if context.opset < 11 and scale is not None:  # those round up when they shrink
            shrinks = ops.Less()(resize.as_f32(scale), 1)
            positions = ops.Select()(shrinks, ops.Ceil()(positions), positions)
        return resize.nearest(x, axis, positions, _rounding(context))
    cubic = context.attribute("cubic_coeff_a", -0.75) if mode == "cubic" else None
    stretch = 1.0
    if context.flag("antialias") and 0 not in (positions.shape[0], x.shape[axis]):
        if isinstance(scale, Value):
            raise Undecided("with antialias, its scales must be known while compiling", scale)
        scale = scale or context.fixed(positions.shape[0]) / context.fixed(x.shape[axis])
        stretch = max(1 / scale, 1.0)
    return resize.interpolate(x, axis, positions, cubic, stretch, context.flag("exclude_outside"))


@converts("GridSample")
def grid_sample(context: NodeContext) -> Value:
    """A weighted sum of gathers from the flattened image, one for each combination of taps."""
    x, grid = context.at_least(0, 3), cast(context[1], f32)
    (batch, channels, *space), points = x.shape, grid.shape[1:-1]
    fits = grid.rank == x.rank and context.fixed(grid.shape[-1]) == len(space)
    require(fits, f"the grid is {show(grid.shape)}; it does not suit {show(x.shape)}")
    rows = grid.reshape(grid.shape[0], 1, product(points), len(space))
    axes = [_taps(context, pick(rows, -1, len(space) - 1 - a), n) for a, n in enumerate(space)]
    if (count := math.prod(map(len, axes))) > _MOST_TAPS:
        context.refuse(f"each point has {count} taps; the most is {_MOST_TAPS}")
    flat, terms = x.reshape(batch, channels, product(space)), []
    for taps in itertools.product(*axes):
        steps = (index * number(product(space[a + 1 :])) for a, (index, _) in enumerate(taps))
        offsets = ops.Expand(shape=(batch, channels, product(points)))(reduce(ops.Add(), steps))
        weight = reduce(ops.Multiply(), (weight for _, weight in taps))
        terms.append(cast(ops.GatherElements(axis=2)(flat, offsets), f32) * weight)
    return cast(reduce(ops.Add(), terms), x.dtype).reshape(batch, channels, *points)


def _taps(context: NodeContext, unit: Value, size: Dim) -> list[tuple[Value, Value]]:
    """The indices and weights along one axis, for positions that run from -1 to 1."""
    mode = context.choice("mode", _MODES, "linear")
    padding = context.word("padding_mode", ("zeros", "border", "reflection"), "zeros")
    last, margin = number(size - 1, f32), 0.0 if context.flag("align_corners") else 0.5
    span = last + 2 * margin

    def inside(x: Value) -> Value:
        if padding == "reflection":
            phase = ops.Remainder()(x + margin, ops.Maximum()(2 * span, 1))
            x = ops.Minimum()(phase, 2 * span - phase) - margin
        return ops.Minimum()(ops.Maximum()(x, 0), last)

    position = (unit + 1) * 0.5 * span - margin
    start, taps = (ops.Round if mode == "nearest" else ops.Floor)()(position), []
    for offset in _TAPS[mode]:
        tap = start + offset
        distance = ops.Abs()(tap - position)
        weight = resize.cubic_weights(distance, -0.75) if mode == "cubic" else 1 - distance
        weight = number(1, f32) if mode == "nearest" else weight
        if padding == "zeros":
            weight = ops.Select()(ops.Equal()(inside(tap), tap), weight, number(0, f32))
        taps.append((cast(inside(tap), s64), weight))
    return taps

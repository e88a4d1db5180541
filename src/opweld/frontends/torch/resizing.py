"""`interpolate` as gathers, at the positions that torch's CPU kernels read.

torch's own decompositions round positions differently, and lack the kernels' special cases for an
axis that keeps or doubles its size. Here sizes are tensors, so symbolic ones stay in the program.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import optimization_hint

aten = torch.ops.aten

Taps: TypeAlias = list[tuple[Tensor, Tensor]]  # indices, and their weights

_MODES = {
    **{getattr(aten, f"upsample_nearest{n}d"): "nearest" for n in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{n}d"): "nearest-exact" for n in (1, 2, 3)},
    aten.upsample_linear1d: "linear",
    aten.upsample_bilinear2d: "linear",
    aten.upsample_trilinear3d: "linear",
    aten.upsample_bicubic2d: "cubic",
}
# torch runs its channels-last kernel on any image whose new height and width add up to this.
_SMALL_IMAGE = 128
_CUBIC = -0.75


def _number(value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


@dataclass(frozen=True)
class _Axis:
    size: int
    count: int
    scale: float | None
    align_corners: bool

    def outputs(self) -> Tensor:
        return torch.arange(self.count, device="cpu")

    def grows(self, times: int) -> Tensor:
        return _number(self.count) == _number(self.size * times)

    def step(self, dtype: torch.dtype) -> Tensor:
        """The distance in the input between neighbouring outputs."""
        if self.align_corners:
            gaps = _number(self.count - 1, dtype)
            return torch.where(gaps > 0, _number(self.size - 1, dtype) / gaps, 0)
        if self.scale is not None and self.scale > 0:
            return _number(1 / self.scale, dtype)
        return _number(self.size, dtype) / _number(self.count, dtype)

    def positions(self, dtype: torch.dtype) -> Tensor:
        """In f32 they are rounded once, as by a fused multiply-add."""
        if self.align_corners:
            return self.outputs().to(dtype) * self.step(dtype)
        return ((self.outputs().double() + 0.5) * self.step(dtype).double() - 0.5).to(dtype)

    def index(self, position: Tensor) -> Tensor:
        return position.long().clamp(0, self.size - 1)


def _nearest(axis: _Axis, exact: bool, dtype: torch.dtype, channels_last: Tensor) -> Tensor:
    """torch has two kernels, which round differently."""
    outputs = axis.outputs()
    if exact:
        general = axis.positions(dtype).double() + 0.5
        special = (outputs.float() + 0.5) * axis.step(torch.float32)
    else:
        general = outputs.to(dtype) * axis.step(dtype)
        special = outputs.float() * axis.step(torch.float32)
        special = torch.where(axis.grows(2), outputs.float() / 2, special)
        special = torch.where(axis.grows(1), outputs.float(), special)
    return axis.index(torch.where(channels_last, special, general.float()))


def _has_channels_last_kernel(x: Tensor, counts: Sequence[int]) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    suits = x.ndim in formats and x.is_contiguous(memory_format=formats[x.ndim])
    wide = _number(x.shape[1] if suits else 0) > 3
    return wide | (_number(sum(counts)) <= _SMALL_IMAGE) if x.ndim == 4 else wide


def _linear(axis: _Axis, dtype: torch.dtype) -> Taps:
    kept = axis.grows(1)
    position = torch.where(kept, axis.outputs().to(dtype), axis.positions(dtype).clamp(min=0))
    left = axis.index(position)
    share = (position - left).clamp(0, 1)
    return [(left, 1 - share), (torch.where(kept, left, axis.index(left + 1)), share)]


def _cubic(axis: _Axis, dtype: torch.dtype) -> Taps:
    def near(d: Tensor) -> Tensor:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def far(d: Tensor) -> Tensor:
        return (((d - 5) * d + 8) * d - 4) * _CUBIC

    position = axis.positions(dtype)
    left = position.floor().clamp(max=axis.size - 1)
    share = (position - left).clamp(0, 1)
    weights = far(share + 1), near(share), near(1 - share), far(2 - share)
    return [(axis.index(left.long() + at), weight) for at, weight in enumerate(weights, -1)]


def _along(vector: Tensor, trailing: int) -> Tensor:
    return vector.reshape(vector.shape[0], *[1] * trailing)


def _blended(x: Tensor, axis: int, taps: Taps) -> Tensor:
    terms = (
        aten._unsafe_index(x, [*[None] * axis, index]) * _along(weight, x.ndim - 1 - axis)
        for index, weight in taps
    )
    total: Tensor = reduce(torch.add, terms)
    return total


def _resized(mode: str, x: Tensor, counts: Sequence[int], *rest: Any) -> Any:
    """torch keeps what it computes in fixed point, and what it may have to refuse."""
    nearest = mode.startswith("nearest")
    if not (x.is_floating_point() or (nearest and x.dtype == torch.uint8)) or not x.is_cpu:
        return NotImplemented
    align_corners, *scales = (False, *rest) if nearest else rest
    scales += [None] * (len(counts) - len(scales))
    axes = [_Axis(*each, align_corners) for each in zip(x.shape[2:], counts, scales, strict=True)]
    dtype = torch.promote_types(x.dtype, torch.float32)
    if nearest:
        kernel = _has_channels_last_kernel(x, counts)
        indices = [_nearest(axis, mode != "nearest", dtype, kernel) for axis in axes]
        grid = [_along(index, len(axes) - 1 - at) for at, index in enumerate(indices)]
        y = aten._unsafe_index(x, [None, None, *grid])
    else:
        y, taps = x.to(dtype), _linear if mode == "linear" else _cubic
        # Gathers along the last axis are the slowest, so they go where there are fewest rows.
        shrinks = optimization_hint(counts[0]) < optimization_hint(x.shape[2])
        for at in sorted(range(len(axes)), reverse=not shrinks):
            y = _blended(y, 2 + at, taps(axes[at], dtype))
    return y.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _resized_by(op: Any, x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Any:
    """The overload that `interpolate` calls, with either sizes or scales."""
    *flags, scales = rest
    counts = upsample_compute_output_size(x.shape, sizes, scales)
    arguments: list[Any] = [x, counts, *flags, *(scales or ())]
    y = _resized(_MODES[op], *arguments)
    return op.default(*arguments) if y is NotImplemented else y


DECOMPOSITIONS = {op.default: partial(_resized, mode) for op, mode in _MODES.items()}
COMPOSITES = {op.vec: partial(_resized_by, op) for op in _MODES}

"""Between real numbers and codes: real = (code - zero point) * scale.

Scales and zero points are attributes of the static ops and inputs of the dynamic ones. There is
one for the whole tensor, one for each position along `axis`, or one for each group of elements.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.expr import Check, Constant, Expr
from opweld.formula.field import At, Field, stored, table
from opweld.ir.attributes import Floats, Ints
from opweld.ir.graph import TensorType
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.ops.reduction import Reduction
from opweld.tensor import dtypes as t
from opweld.tensor.dims import Dim, Shape, ceil_div, product
from opweld.tensor.dtypes import FLOATS, DType
from opweld.tensor.memory import Buffer, TensorView
from opweld.tensor.shapes import may_equal, may_match, show

FLOAT8 = (t.f8_e4m3, t.f8_e5m2)
CODES = (t.s8, t.u8, t.s4, t.u4, t.s16, t.u16, *FLOAT8)
ZERO_POINTS = (t.s32, *(dtype for dtype in CODES if dtype.is_integer))


class Scaling(Pointwise, abstract=True):
    qtype: Literal["per_tensor", "per_channel", "per_group"] = "per_tensor"
    axis: int = 1

    def parameters(self, src: Field, *inputs: Field) -> tuple[Field, Field | None]:
        """The scale and the zero point of each element of `src`. None means zero."""
        raise NotImplementedError

    def output_shape(self, *inputs: TensorType) -> Shape:
        return inputs[0].shape

    def _check_channels(self, src: TensorType, count: Dim) -> None:
        inside = -src.rank <= self.axis < src.rank
        require(inside, f"axis is {self.axis}, which is not an axis of {show(src.shape)}")
        size = src.shape[self.axis]
        fits = count == 1 or self._groups(src.shape, count) > 1 or may_equal(count, size)
        require(fits, f"there are {count} scales, but axis {self.axis} has {size} channels")

    def _groups(self, shape: Shape, count: Dim) -> int:
        """A grouped ConvTranspose's weights may have scales for the outputs of all groups."""
        if len(shape) > 2 and self.axis % len(shape) == 1 and shape[1] != 0:
            groups = count // shape[1]
            if isinstance(groups, int) and groups * shape[1] == count and groups > 1:
                return groups if shape[0] % groups == 0 else 1
        return 1

    def _spread(self, values: Field, shape: Shape) -> Field:
        count = product(values.shape)
        if count == 1:
            return _from_memory(values.reshape(())).stretch(shape)
        groups, flat = self._groups(shape, count), values.reshape([count])
        if groups > 1:
            members = shape[0] // groups
            return Field(shape, lambda at: flat[(at[0] // members * shape[1] + at[1],)])
        return flat.along(self.axis, len(shape)).stretch(shape)


class Static(Scaling, abstract=True):
    qtype: Literal["per_tensor", "per_channel"] = "per_tensor"
    scales: Floats
    zps: Ints = ()

    def check_attributes(self) -> None:
        count = len(self.scales)
        require(count, "scales is empty; there must be at least one")
        require(count == 1 or self.qtype != "per_tensor", f"per_tensor takes 1 scale, not {count}")
        paired = len(self.zps) in (0, count)
        require(paired, f"there are {count} scales but {len(self.zps)} zps; give one for each")
        with np.errstate(over="ignore"):
            check_scales(np.array(self.scales, np.float32))
        low, high = t.s32.limits
        require(all(low <= zero <= high for zero in self.zps), "zps must fit in 32 bits")

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        if any(dtype in FLOAT8 for dtype in (*inputs, *outputs)):
            require(not self.zps, f"zps is {show(self.zps)}, but f8 types take no zero points")

    def check(self, src: TensorType) -> None:
        if self.qtype == "per_channel":
            self._check_channels(src, len(self.scales))

    def parameters(self, src: Field, *inputs: Field) -> tuple[Field, Field | None]:
        scales, zeros = np.array(self.scales, np.float32), np.array(self.zps, np.int32)
        shift = self._spread(table(zeros), src.shape) if zeros.any() else None
        return self._spread(table(scales), src.shape), shift


class Dynamic(Scaling, abstract=True):
    group_shape: Ints = ()

    def check(self, src: TensorType, scales: TensorType, zps: TensorType | None = None) -> None:
        if self.qtype == "per_group":
            return self._check_groups(src, scales, zps)
        if self.qtype == "per_tensor":
            require(may_equal(scales.size, 1), f"per_tensor takes 1 scale, not {scales.size}")
        else:
            self._check_channels(src, scales.size)
        if zps is not None and zps.size != 1:
            fits = may_equal(zps.size, scales.size)
            require(fits, f"there are {scales.size} scales but {zps.size} zps; give 1 or as many")

    def _check_groups(self, src: TensorType, scales: TensorType, zps: TensorType | None) -> None:
        shapes = f"src is {show(src.shape)} and scales {show(scales.shape)}"
        require(src.rank >= 2, f"{shapes}; per_group needs a rank of 2 or more")
        require(scales.rank == src.rank, f"{shapes}; per_group needs them to have one rank")
        if zps is not None:
            fits = may_match(zps.shape, scales.shape)
            require(fits, f"zps is {show(zps.shape)}, but scales {show(scales.shape)}")
        valid = len(self.group_shape) in (0, src.rank) and min(self.group_shape, default=1) > 0
        require(valid, f"group_shape is {show(self.group_shape)}; give a size for each axis of src")
        sizes = self._group_sizes(src.shape, scales.shape)
        for size, group, count in zip(src.shape, sizes, scales.shape, strict=True):
            fits = may_equal(size, group * count)
            require(fits, f"{shapes}: {count} groups of {group} do not make up {size}")

    def _group_sizes(self, src: Shape, scales: Shape) -> Shape:
        pairs = zip(src, scales, strict=True)
        return self.group_shape or tuple(ceil_div(size, n) if n != 0 else 1 for size, n in pairs)

    def parameters(self, src: Field, *inputs: Field) -> tuple[Field, Field | None]:
        scales, *zeros = inputs
        if zeros and isinstance(first := zeros[0][(0,) * zeros[0].rank], Constant):
            is_single_zero = first.value == 0 and product(zeros[0].shape) == 1
            zeros = [] if is_single_zero else zeros
        spread = self._by_group if self.qtype == "per_group" else self._spread
        return spread(scales, src.shape), spread(zeros[0], src.shape) if zeros else None

    def _by_group(self, values: Field, shape: Shape) -> Field:
        sizes = self._group_sizes(shape, values.shape)
        return Field(shape, lambda at: values[tuple(map(operator.floordiv, at, sizes))])


class QuantizeOp(Scaling, abstract=True):
    takes_dtype = True

    def formula(self, src: Field, *inputs: Field, dtype: DType) -> Field:
        """Storing as an integer saturates by itself."""
        scales, zeros = self.parameters(src, *inputs)
        steps = src / (_usable(scales) if inputs else scales)
        if dtype.is_float:
            return f.clip(steps, *dtype.limits)
        return f.rint(steps) if zeros is None else f.rint(steps) + zeros


class DequantizeOp(Scaling, abstract=True):
    def formula(self, src: Field, *inputs: Field) -> Field:
        scales, zeros = self.parameters(src, *inputs)
        return (src if zeros is None else src - zeros) * scales


class Quantize(Static, QuantizeOp):
    """Real numbers to codes, rounding half to even and saturating."""

    ports = Ports("src: f32 -> dst: Q", Q=(t.s8, t.u8, *FLOAT8))


class Dequantize(Static, DequantizeOp):
    """Codes to real numbers."""

    ports = Ports("src: Q -> dst: f32", Q=(t.s8, t.u8, *FLOAT8))


class DynamicQuantize(Dynamic, QuantizeOp):
    """`Quantize`, with scales and zero points as inputs."""

    ports = Ports(
        "src: T, scales: S, zps?: Z -> dst: Q", T=FLOATS, S=FLOATS, Z=ZERO_POINTS, Q=CODES
    )


class DynamicDequantize(Dynamic, DequantizeOp):
    """`Dequantize`, with scales and zero points as inputs. An s32 result suits a scale of 1."""

    ports = Ports(
        "src: Q, scales: S, zps?: Z -> dst: T",
        Q=(*CODES, t.s32),
        S=FLOATS,
        Z=ZERO_POINTS,
        T=(*FLOATS, t.s32),
    )


class RangeLimit(Reduction):
    """One end of the range that dynamic quantisation covers: the least element or, if `upper`,
    the greatest. The range always holds 0, and leaves out NaN."""

    upper: bool

    def reduce(self, src: Field, axes: Ints) -> Field:
        if self.upper:
            return f.maximum(f.where(src > 0, src, 0).max(axes), 0)
        return f.minimum(f.where(src < 0, src, 0).min(axes), 0)

    def reduce_reference(self, src: t.Array, axes: Ints) -> Any:
        return (np.fmax if self.upper else np.fmin).reduce(src, axes, initial=0)


def check_scales(scales: t.Array) -> None:
    bad = np.flatnonzero(~np.isfinite(scales) | (scales == 0))
    if bad.size:
        require(False, f"scale {bad[0]} is {scales.flat[bad[0]]}; scales must be finite and not 0")


def _usable(scales: Field) -> Field:
    fault = Buffer.fault("a scale is 0, infinite or NaN; scales must be finite and not 0")

    def element(at: At) -> Expr:
        if isinstance(known := scales[at], Constant) and 0 < abs(known.value) < math.inf:
            return known  # so that nothing divides by 1
        valid = (abs(scales[at]) > 0) & (abs(scales[at]) < math.inf)
        return f.where(Check(t.boolean, (valid,), fault), scales[at], 1)

    return Field(scales.shape, element)


def _from_memory(scalar: Field) -> Field:
    """Layers differ in their scales. Keeping those out of the code lets them share a kernel.

    A scale of 1 stays, since it costs no instruction.
    """
    value = scalar[()]
    if isinstance(value, Constant) and not (value.dtype.is_float and value.value == 1):
        return stored(TensorView.constant(np.array(value.value, value.dtype.numpy)))
    return scalar

"""Softmax, its logarithm, and their gradients."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.field import Field, coordinate
from opweld.ir.attributes import Axis
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import FLOATS, REALS, Array, DType, f32, f64
from opweld.tensor.shapes import may_equal, may_stretch, show


class SoftMax(Op):
    """exp(x) over its sum along `axis`; `stats` is the logarithm of that sum.

    A row that is all `-inf` gives NaN, or zeros with `inf_as_zero`. With `nan_as_zero`, which
    oneDNN lacks, any row that would be NaN gives zeros.
    """

    ports = Ports("src: S -> dst: D, stats?: f32", S=REALS, D=REALS)
    axis: Axis = 1
    mode: Literal["none", "inf_as_zero", "nan_as_zero"] = "none"

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        src, dst = inputs[0], outputs[0]
        fine = src is dst or f32 in (src, dst)
        require(fine, f"src is {src} and dst is {dst}; they may differ only if one is f32")
        require((src is f64) == (dst is f64), f"src is {src} and dst is {dst}; f64 does not mix")

    def output_shape(self, src: TensorType) -> list[Shape]:
        axis = self.axis % src.rank
        return [src.shape, (*src.shape[:axis], 1, *src.shape[axis + 1 :])]

    def formula(self, src: Field) -> list[Field]:
        peak = src.max([self.axis])
        if self.mode != "none":
            peak = f.where(f.equal(peak, -math.inf), 0, peak)
        powers = f.exp_of_nonpositive(src - peak)
        total = powers.sum([self.axis])
        weights = powers * (1 / total)
        if self.mode != "none":
            void = f.equal(total, 0) if self.mode == "inf_as_zero" else ~(total > 0)
            weights = f.where(void, 0, weights)
        return [weights, peak + f.log(total)]

    def reference(self, src: Array) -> list[Array]:
        peak = src.max(self.axis, keepdims=True, initial=-np.inf)
        total = np.exp(src - peak).sum(self.axis, keepdims=True)
        weights, stats = np.exp(src - peak) / total, peak + np.log(total)
        if self.mode != "none":
            void = peak == -np.inf if self.mode == "inf_as_zero" else np.isnan(weights)
            weights, stats = np.where(void, 0, weights), np.where(peak == -np.inf, peak, stats)
        return [weights, stats]


class RaggedSoftMax(SoftMax):
    """SoftMax along the rows of square matrices, each of which has a size of its own.

    `lengths` [..., 1, 1] holds those sizes. Columns beyond them weigh 0. Rows beyond them hold no
    defined value, nor does anything that is computed from such a row.
    """

    ports = Ports("src: S, lengths: s64 -> dst: D", S=REALS, D=REALS)
    axis: Axis = -1

    def check(self, src: TensorType, lengths: TensorType) -> None:
        fits = src.rank > 1 and may_equal(*src.shape[-2:]) and self.axis == -1
        require(fits, f"src is {show(src.shape)}; it must end in square matrices, and axis be -1")
        each = (*src.shape[:-2], 1, 1)
        require(may_stretch(lengths.shape, each), f"lengths do not broadcast to {show(each)}")

    def output_shape(self, src: TensorType, lengths: TensorType) -> list[Shape]:  # type: ignore[override]
        return [src.shape]

    def formula(self, src: Field, lengths: Field) -> list[Field]:  # type: ignore[override]
        return super().formula(f.where(coordinate(src.shape, -1) < lengths, src, -math.inf))[:1]

    def reference(self, src: Array, lengths: Array) -> list[Array]:  # type: ignore[override]
        return super().reference(np.where(np.arange(src.shape[-1]) < lengths, src, -np.inf))[:1]


class LogSoftmax(Op):
    """x less the logarithm of the sum of exp(x) along `axis`."""

    ports = Ports("src: T -> dst: T", T=REALS)
    axis: Axis = -1

    def output_shape(self, src: TensorType) -> Shape:
        return src.shape

    def formula(self, src: Field) -> Field:
        shifted = src - src.max([self.axis])
        peak = f.equal(shifted, 0)  # each adds exactly 1, which would swallow small terms
        rest = f.where(peak, 0, f.exp_of_nonpositive(shifted)).sum([self.axis])
        return shifted - f.log1p(rest + (peak.astype(f32).sum([self.axis]) - 1))

    def reference(self, src: Array) -> Array:
        shifted = src - src.max(self.axis, keepdims=True, initial=-np.inf)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True)))


class AxisBackward(Op, abstract=True):
    def check(self, diff: TensorType, dst: TensorType) -> None:
        require_shape("diff_dst", diff, dst.shape)

    def output_shape(self, diff: TensorType, dst: TensorType) -> Shape:
        return dst.shape


class SoftMaxBackward(AxisBackward):
    """The gradient of SoftMax, from its output."""

    ports = Ports("diff_dst: S, dst: S -> diff_src: D", S=FLOATS, D=FLOATS)
    axis: Axis = 1

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        found = f"diff_src is {outputs[0]} but diff_dst is {inputs[0]}"
        require(outputs[0] in (inputs[0], f32), f"{found}; it must have that type, or f32")

    def formula(self, diff: Field, dst: Field) -> Field:
        return dst * (diff - (diff * dst).sum([self.axis]))

    def reference(self, diff: Array, dst: Array) -> Array:
        return np.asarray(dst * diff - dst * np.sum(diff * dst, self.axis, keepdims=True))


class LogSoftmaxBackward(AxisBackward):
    """The gradient of LogSoftmax, from its output."""

    ports = Ports("diff_dst: T, dst: T -> diff_src: T", T=FLOATS)
    axis: Axis = -1

    def formula(self, diff: Field, dst: Field) -> Field:
        return diff - f.exp(dst) * diff.sum([self.axis])

    def reference(self, diff: Array, dst: Array) -> Array:
        return np.asarray(diff - np.exp(dst) * diff.sum(self.axis, keepdims=True))

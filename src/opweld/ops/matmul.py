"""The matrix product."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from opweld.errors import require
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import FLOATS, Array, DType, f32, f64, s8, s32, s64, u8, u32, u64
from opweld.tensor.shapes import broadcast, may_equal, may_stretch, show

T = TypeVar("T")
_TYPES = (*FLOATS, f64, s32, s64, u32, u64)


class MatMul(Op):
    """Multiply the matrices in the last two axes, broadcasting the others, and add `bias`.

    A vector counts as one row on the left or one column on the right, and the output lacks that
    axis. The product of two vectors is a scalar, even with a bias of shape [1]. Sums are always
    kept in f32, which every `accumulation_mode` permits.
    """

    ports = Ports("src: T, weights: T, bias?: T -> dst: D", T=_TYPES, D=_TYPES)
    transpose_a: bool = False
    transpose_b: bool = False
    accumulation_mode: Literal["strict", "relaxed", "any", "f32", "s32", "f16"] = "strict"

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        valid = outputs[0] in (inputs[0], f32)
        require(valid, f"dst is {outputs[0]}; it must be f32 or {inputs[0]}, like src")

    def left(self, axes: Sequence[T], missing: T) -> tuple[T, ...]:
        """The sizes or strides of `src`, in the order (..., rows, depth)."""
        return (missing, *axes) if len(axes) == 1 else _swapped(axes, self.transpose_a)

    def right(self, axes: Sequence[T], missing: T) -> tuple[T, ...]:
        """The sizes or strides of `weights`, in the order (..., depth, columns)."""
        return (*axes, missing) if len(axes) == 1 else _swapped(axes, self.transpose_b)

    def output_shape(
        self, src: TensorType, weights: TensorType, bias: TensorType | None = None
    ) -> Shape:
        operands = f"{show(src.shape)} times {show(weights.shape)}"
        require(src.rank and weights.rank, f"{operands}: a scalar is not a matrix; use Multiply")
        a, b = self.left(src.shape, 1), self.right(weights.shape, 1)
        require(may_equal(a[-1], b[-2]), f"{operands}: {a[-1]} columns do not meet {b[-2]} rows")
        rows = a[-2:-1] if src.rank > 1 else ()
        columns = b[-1:] if weights.rank > 1 else ()
        shape = broadcast(a[:-2], b[:-2]) + rows + columns
        if bias is not None:
            fits = may_stretch(bias.shape, shape or (1,))
            require(fits, f"bias {show(bias.shape)} does not broadcast to {show(shape)}")
        return shape

    def reference(self, src: Array, weights: Array, bias: Array | float = 0) -> Array:
        a = src.mT if self.transpose_a and src.ndim > 1 else src
        b = weights.mT if self.transpose_b and weights.ndim > 1 else weights
        result: Array = a @ b + bias
        return result.reshape(()) if src.ndim == weights.ndim == 1 else result


class CoarseMatMul(MatMul):
    """A MatMul that may round `src` to int8, in groups of at most 32 along the sum.

    It does so where `weights` is one matrix that is dequantised from 8 or 4 bits.
    """


class InPanels(Op):
    """A matrix of 8-bit codes as it is, but read from where a CoarseMatMul has packed it."""

    ports = Ports("src: T -> dst: T", T=(s8, u8))

    def output_shape(self, src: TensorType) -> Shape:
        require(src.rank == 2, f"src is {show(src.shape)}; it must be a matrix")
        return src.shape

    def reference(self, src: Array) -> Array:
        return src


def _swapped(axes: Sequence[T], swap: bool) -> tuple[T, ...]:
    return (*axes[:-2], axes[-1], axes[-2]) if swap else tuple(axes)

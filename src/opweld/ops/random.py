"""Random numbers as formulas of a key and each element's position.

The generator is counter-based: no state passes from one element to the next, so the work can be
split in any way without changing a bit.
"""

import math
from typing import ClassVar

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.field import Field, full
from opweld.ir.attributes import Dims
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.positional import WORD, philox, positions
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import DType, f32, f64, s32, u64
from opweld.tensor.shapes import may_fit, may_match, show


class Random(Op, abstract=True):
    """`key` is any three integers. Each element comes from Philox4x32-10 of the key and the
    element's row-major position, so equal keys give equal numbers.
    """

    shape: Dims

    def output_shape(self, key: TensorType) -> Shape:
        require(may_match(key.shape, (3,)), f"key is {show(key.shape)}; it must hold three numbers")
        valid = all(may_fit(0, size) for size in self.shape)
        require(valid, f"shape is {show(self.shape)}; no size can be negative")
        return self.shape

    def words(self, key: Field) -> list[Field]:
        """Four random words of 32 bits for each element.

        The key is too long to be Philox's own, so a first call hashes it to 128 bits.
        """
        seed, run, draw = (_halves(full((), key[(i,)])) for i in range(3))
        stream = philox(run + draw, seed)
        return philox(_halves(positions(self.shape)) + stream[:2], stream[2:])


class RandomUniform(Random):
    """Uniform from 0 up to but not including 1: multiples of 2^-24 in f32, and of 2^-53 in f64."""

    ports = Ports("key: s64 -> dst: T", T=(f32, f64))
    takes_dtype: ClassVar[bool] = True

    def formula(self, key: Field, dtype: DType) -> Field:
        first, second, *_ = self.words(key)
        coarse = _fraction(first, 24, dtype)
        return coarse if dtype is f32 else coarse + _fraction(second, 29, dtype) * 2.0**-24


class RandomNormal(Random):
    """Standard normal, by the Box-Muller transform. No magnitude exceeds 6.6."""

    ports = Ports("key: s64 -> dst: f32")

    def formula(self, key: Field) -> Field:
        first, second, *_ = self.words(key)
        positive = _fraction(first | 2, 31, f32)  # the last of its 31 bits is set
        return f.sqrt(-2 * f.log(positive)) * f.cos(_fraction(second, 24, f32) * math.tau)


def _halves(number: Field) -> list[Field]:
    return [number.astype(u64) & WORD, number.astype(u64) >> 32]


def _fraction(word: Field, bits: int, dtype: DType) -> Field:
    """The word's leading bits as a binary fraction. AVX2 converts only s32 to floats in vectors."""
    return (word >> 32 - bits).astype(s32).astype(dtype) * 2.0**-bits

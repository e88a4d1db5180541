"""Sum the products of one group of at most 32 codes, exactly, on each instruction set.

Activations are s8 from -127 to 127. Weights are 4-bit codes from 0 to 15, or any 8-bit codes.
Each 32-bit lane holds four of them, for one column.
"""

from dataclasses import dataclass

from opweld.jit.target import Target
from opweld.jit.trace import call
from opweld.jit.values import Val, const, pinned, select
from opweld.kernels.microkernel.dots import MULTIPLY_BYTES, MULTIPLY_PAIRS, Int8Dot
from opweld.tensor.dtypes import DType, s8, s16, s32, u8

MOST_MEMBERS = 32  # of a group: 16 * 15 * 127 still fits 16 bits


@dataclass(frozen=True, kw_only=True)
class GroupDot:
    """x86's VNNI, Arm's dot product, or else plain arithmetic."""

    b_type: DType  # how it reads the weights' bytes
    spare: int = 3  # registers, for masks and for the other half of 4-bit codes

    def begin(self, offset: Val) -> Val:
        return offset

    def add(self, partial: Val, a: Val, b: Val) -> Val:
        dot = Int8Dot(a_type=self.b_type, b_type=s8, sum_type=s32, depth=4)
        return dot.add_product(partial, b, a.bitcast(s8))  # only the first may be unsigned

    def end(self, partial: Val, offset: Val) -> Val:
        """`offset` plus the sum."""
        return partial


class NibbleDot(GroupDot):
    """`vpmaddubsw`. A whole group is summed in 16 bits, and widened once."""

    def begin(self, offset: Val) -> Val:
        return const(0, s16, 2 * offset.lanes)

    def add(self, partial: Val, a: Val, b: Val) -> Val:
        return pinned(partial + _pairs(b, a.bitcast(s8)))

    def end(self, partial: Val, offset: Val) -> Val:
        return offset + _widened(partial)


class SignMovingDot(GroupDot):
    """`vpmaddubsw` on |b| and on a with the sign of b: 2 * 128 * 127 still fits 16 bits."""

    def add(self, partial: Val, a: Val, b: Val) -> Val:
        a = a.bitcast(s8)
        if a.lanes == 32:
            signed = Val(call("llvm.x86.avx2.psign.b", a.ir.type, a.ir, b.ir), s8)
        else:
            signed = select(b < 0, -a, a)
        return pinned(partial + _widened(_pairs(abs(b), signed)))


def group_dot(bits: int, target: Target) -> GroupDot:
    if "u8s8" in target.dots:
        return GroupDot(b_type=u8)
    if target.is_x86 and target.lanes in MULTIPLY_BYTES:
        if target.has(MULTIPLY_PAIRS[target.lanes][0]):
            return NibbleDot(b_type=u8, spare=4) if bits == 4 else SignMovingDot(b_type=s8, spare=4)
    return GroupDot(b_type=s8)


def _pairs(unsigned: Val, signed: Val) -> Val:
    kind = const(0, s16, signed.lanes // 2).ir.type
    return Val(call(MULTIPLY_BYTES[signed.lanes // 4], kind, unsigned.ir, signed.ir), s16)


def _widened(pairs: Val) -> Val:
    kind, ones = const(0, s32, pairs.lanes // 2).ir.type, const(1, s16, pairs.lanes)
    return Val(call(MULTIPLY_PAIRS[pairs.lanes // 2][1], kind, pairs.ir, ones.ir), s32)

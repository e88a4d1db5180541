"""Dot-product instructions for narrow types: `pmaddwd`, VNNI, `vpmaddubsw`, `sdot`, i8mm, bf16.

Each has a real form, used where the CPU has it, and a portable one that gives the same sums, so
that its tiling and packing can be tested anywhere. Integer sums are exact in 32 bits.
"""

import operator
from dataclasses import dataclass

from opweld.jit.control import Var
from opweld.jit.lanes import fold_lanes, joined, part
from opweld.jit.memory import Pointer
from opweld.jit.target import Target
from opweld.jit.trace import call, current, mangle
from opweld.jit.values import Val, const, fma, pinned, shuffle
from opweld.kernels.microkernel.brgemm import Dot, Strip, Sums, Trips
from opweld.tensor.dtypes import DType, bf16, f32, s8, s16, s32, u8, u32


@dataclass(frozen=True, kw_only=True)
class PackedDot(Dot):
    """Consecutive elements of K fill 32 bits of `a`, and lie together in each column of `b`."""

    b_type: DType

    def splat(self, a: Pointer, lanes: int) -> Val:
        return a.cast(s32).load().splat(lanes)

    def load(self, b: Pointer, lanes: int) -> Val:
        return b.load_bits(lanes * self.depth)

    def _portable(self, total: Val, a: Val, b: Val) -> Val:
        """Each member of a word is shifted to the top, and back down with or without its sign."""
        bits, a = 32 // self.depth, a.bitcast(u32 if self.a_type is u8 else s32)
        for up in range(0, 32, bits):
            x, y = ((word << up) >> 32 - bits for word in (a, b.bitcast(s32)))
            total += x.bitcast(s32) * y
        return total


@dataclass(frozen=True, kw_only=True)
class Int16Dot(PackedDot):
    """Widened to 16 bits, any two 8-bit codes multiply without saturating."""

    def load(self, b: Pointer, lanes: int) -> Val:
        return super().load(b, lanes).to(s16)

    def add_product(self, total: Val, a: Val, b: Val) -> Val:
        feature, name = MULTIPLY_PAIRS[total.lanes]
        if not current().target.has(feature):
            products = a.bitcast(s16).to(s32) * b.to(s32)  # Arm widens as it multiplies
            even, odd = (shuffle(products, None, range(k, products.lanes, 2)) for k in (0, 1))
            return total + even + odd
        # Left alone, LLVM regroups and delays these sums, which then no longer fit the registers.
        return pinned(total + Val(call(name, total.ir.type, a.bitcast(s16).ir, b.ir), s32))


@dataclass(frozen=True, kw_only=True)
class FusedInt16Dot(Int16Dot):
    """x86's VNNI, which adds as it multiplies."""

    def add_product(self, total: Val, a: Val, b: Val) -> Val:
        target, bits = current().target, 32 * total.lanes
        if not (target.has("avx512vnni") or (target.has("avxvnni") and bits < 512)):
            return super().add_product(total, a, b)
        name = f"llvm.x86.avx512.vpdpwssd.{bits}"
        return Val(call(name, total.ir.type, total.ir, a.bitcast(s16).ir, b.ir), s32)


@dataclass(frozen=True, kw_only=True)
class Int8Dot(PackedDot):
    """x86's VNNI, for u8 times s8, and Arm's dot product, for s8 times s8."""

    def add_product(self, total: Val, a: Val, b: Val) -> Val:
        target, bits = current().target, 32 * total.lanes
        if self.a_type is u8 and (
            target.has("avx512vnni") or (target.has("avxvnni") and bits < 512)
        ):
            name = f"llvm.x86.avx512.vpdpbusd.{bits}"
        elif self.a_type is s8 and target.has("dotprod") and bits == 128:
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        else:
            return self._portable(total, a, b)
        return Val(call(name, total.ir.type, total.ir, a.bitcast(self.a_type).ir, b.ir), s32)


@dataclass(frozen=True, kw_only=True)
class Int8MatrixDot(PackedDot):
    """Arm's i8mm: two rows of 8 codes times two columns, which is twice the work of `sdot`.

    While it sums, each vector holds a square: half a vector of each of two rows of the tile.
    """

    def add_products(self, sums: Sums, a: Strip, b: Strip, trips: Trips) -> None:
        # A last odd row is paired with itself.
        pairs = [(top, min(top + 1, len(sums) - 1)) for top in range(0, len(sums), 2)]
        squares = [
            [Var(x) for both in zip(sums[i], sums[j], strict=True) for x in _regrouped(*both)]
            for i, j in pairs
        ]
        for first, count in trips:
            for k in range(count):
                starts = [row + (first + k) * a.step for row in a.starts]
                rows = [joined([starts[i].load_bits(self.depth) for i in pair]) for pair in pairs]
                for n, totals in enumerate(zip(*squares, strict=True)):
                    columns = (b.at(first, k) + 2 * self.depth * n).load_bits(2 * self.depth)
                    for total, both in zip(totals, rows, strict=True):
                        total.value = self.add_product(total.value, both, columns)
        for (i, j), own in zip(pairs, squares, strict=True):
            for n, (upper, lower) in enumerate(zip(sums[i], sums[j], strict=True)):
                upper.value, lower.value = _regrouped(own[2 * n], own[2 * n + 1])

    def add_product(self, total: Val, a: Val, b: Val) -> Val:
        if current().target.has("i8mm"):
            name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
            return Val(call(name, total.ir.type, total.ir, a.ir, b.ir), s32)
        rows, columns = ([part(x, start, 8).to(s32) for start in (0, 8)] for x in (a, b))
        return total + joined([fold_lanes(x * y, operator.add) for x in rows for y in columns])


def _regrouped(x: Var, y: Var) -> list[Val]:
    """Two rows of four sums as two squares, or the reverse."""
    return [shuffle(x.value, y.value, lanes) for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))]


@dataclass(frozen=True, kw_only=True)
class SaturatingInt8Dot(PackedDot):
    """u8 times s8 without VNNI. It is exact only on weights that `SaturatingInt8Format` packs."""

    def add_product(self, total: Val, a: Val, b: Val) -> Val:
        feature, widening = MULTIPLY_PAIRS[total.lanes]
        if not current().target.has(feature):
            return self._portable(total, a, b)
        ones = const(1, s16, 2 * total.lanes).ir
        halves = call(MULTIPLY_BYTES[total.lanes], ones.type, a.bitcast(u8).ir, b.ir)
        return pinned(total + Val(call(widening, total.ir.type, halves, ones), s32))


@dataclass(frozen=True, kw_only=True)
class Bf16Dot(PackedDot):
    """Pairs of bf16, summed in f32."""

    def add_product(self, total: Val, a: Val, b: Val) -> Val:
        target, bits = current().target, 32 * total.lanes
        if target.has("avx512bf16"):
            name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
        elif target.is_arm and target.has("bf16") and bits == 128:
            name = f"llvm.aarch64.neon.bfdot.{mangle(total.ir.type)}.v8bf16"
        else:
            x, y = a.bitcast(u32), b.bitcast(u32)
            total = fma((x & 0xFFFF0000).bitcast(f32), (y & 0xFFFF0000).bitcast(f32), total)
            return fma((x << 16).bitcast(f32), (y << 16).bitcast(f32), total)
        return Val(call(name, total.ir.type, total.ir, a.bitcast(bf16).ir, b.bitcast(bf16).ir), f32)


MULTIPLY_PAIRS = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
MULTIPLY_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
SATURATING_DOT = SaturatingInt8Dot(a_type=u8, b_type=s8, sum_type=s32, depth=4, spare=2)
BF16_MODES = ("bf16", "any")  # of `fpmath_mode`: those that let f32 be rounded to bf16
BF16_DOT = Bf16Dot(a_type=bf16, b_type=bf16, sum_type=f32, depth=2)


def int16_dot(b_type: DType) -> Int16Dot:
    return Int16Dot(a_type=s16, b_type=b_type, sum_type=s32, depth=2, spare=2)


def integer_dot(b_type: DType, target: Target) -> PackedDot:
    """The fastest one that is exact on any weights."""
    if "s8s8 matrices" in target.dots:
        return Int8MatrixDot(a_type=s8, b_type=s8, sum_type=s32, depth=8)
    if "u8s8" in target.dots or "s8s8" in target.dots:
        return Int8Dot(a_type=u8 if "u8s8" in target.dots else s8, b_type=s8, sum_type=s32, depth=4)
    return int16_dot(b_type)

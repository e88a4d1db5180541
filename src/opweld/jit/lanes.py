"""Operations across the lanes of vectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from opweld.jit.control import Var, block, repeat, when
from opweld.jit.trace import WORD, builder, call
from opweld.jit.values import Int, Val, const, const_vector, gather_lanes, shuffle, smaller
from opweld.tensor.dtypes import DType, boolean, s32, s64


def ramp(lanes: int, dtype: DType) -> Val:
    """0, 1, 2, ..."""
    return const_vector(range(lanes), dtype)


def first_lanes(count: Int, lanes: int) -> Val:
    """A mask of the first `count` lanes."""
    if isinstance(count, int):
        return ramp(lanes, s32) < const(min(count, lanes), s32)
    mask: Val = ramp(lanes, s32) < smaller(count, lanes).to(s32)
    return mask


def bitmask(flags: Val) -> Val:
    """A word with one bit for each of up to 64 lanes, the first lane lowest."""
    return Val(builder().zext(builder().bitcast(flags.ir, ir.IntType(flags.lanes)), WORD), s64)


def count_true(flags: Val) -> Val:
    return Val(call("llvm.ctpop.i64", WORD, bitmask(flags).ir), s64)


@contextmanager
def each_true_lane(flags: Val) -> Iterator[Val]:
    """Run the block with the number of each lane whose flag is true, in rising order."""
    with block():
        bits = Var(bitmask(flags))
        with when(bits.value.differs(0)), repeat(lambda: bits.value.differs(0)):
            yield Val(call("llvm.cttz.i64", WORD, bits.value.ir, const(True, boolean).ir), s64)
            bits.value &= bits.value - 1


def part(vector: Val, start: int, count: int) -> Val:
    return vector if count == vector.lanes else shuffle(vector, None, range(start, start + count))


def padded(vector: Val, lanes: int) -> Val:
    """The vector followed by zeros, `lanes` in all."""
    if vector.lanes == lanes:
        return vector
    zeros = const(0, vector.dtype, vector.lanes)
    return shuffle(vector, zeros, [min(lane, vector.lanes) for lane in range(lanes)])


def joined(vectors: Sequence[Val]) -> Val:
    """One vector of the lanes of all these, which are equally long."""
    if len(vectors) == 1 or vectors[0].lanes == 1:
        return vectors[0] if len(vectors) == 1 else gather_lanes(vectors)
    half = 1 << (len(vectors) - 1).bit_length() - 1
    first, second = joined(vectors[:half]), joined(vectors[half:])
    return shuffle(first, padded(second, first.lanes), range(first.lanes + second.lanes))


def fold_lanes(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """Combine all lanes into a scalar, always in the same order."""
    if vector.lanes == 1:
        return vector
    half = vector.lanes // 2
    folded = fold_lanes(combine(part(vector, 0, half), part(vector, half, half)), combine)
    return combine(folded, vector.lane(2 * half)) if vector.lanes % 2 else folded


def transposed(rows: Sequence[Val]) -> list[Val]:
    """The columns of a square of vectors whose side is a power of two.

    Rows are interleaved within 128-bit halves, and only then across them, as x86 does cheaply.
    """
    side, rows = len(rows), list(rows)
    group = min(side, max(128 // rows[0].dtype.bits, 1))
    for first in range(0, side, group):
        rows[first : first + group] = _interleaved(rows[first : first + group], 1, group)
    for first in range(group):
        rows[first::group] = _interleaved(rows[first::group], group, side)
    return rows


def transposed_squares(rows: Sequence[Val]) -> list[Val]:
    """Transpose each of the squares that lie side by side in a power of two of rows."""
    return _interleaved(list(rows), 1, len(rows))


def _interleaved(rows: list[Val], unit: int, group: int) -> list[Val]:
    """Transpose runs of `unit` lanes within each `group` of lanes, by repeated perfect shuffles."""
    lanes, half = rows[0].lanes, len(rows) // 2
    masks = [
        [
            source + base + start + run + lane
            for base in range(0, lanes, group)
            for run in range(0, group // 2, unit)
            for source in (0, lanes)
            for lane in range(unit)
        ]
        for start in (0, group // 2)
    ]
    for _ in range(len(rows).bit_length() - 1):
        rows = [shuffle(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
    return rows

"""The batch-reduce GEMM (BRGEMM) micro-kernel: C += sum over a batch of A_i @ B_i, in registers.

    for each (A_i, B_i) of the batch:              the caller's loop: K blocks, filter taps or keys
        for each step k, UNROLL at a time:
            b[j] = load B_i[k, j]                  for each vector j of a row
            for each row i:                        unrolled
                sums[i, j] += broadcast(A_i[i, k]) * b[j]

Callers differ only in which products they add, and in what they do with the accumulators then.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opweld.jit.control import Var, loop
from opweld.jit.lanes import part
from opweld.jit.memory import Pointer
from opweld.jit.target import Target
from opweld.jit.values import Int, Val, const, fma
from opweld.tensor.dtypes import DType, f32

UNROLL = 4  # steps of K in one trip, after which the loop's own cost no longer shows
MOST_ROWS = 6  # each row takes a general register for its address
LATENCY = 4  # cycles of one multiply-add; two start in each cycle, as do two loads

# Prefetches for a later tile, given the step that this one is at.
Prefetcher = Callable[[Val], None]
Sums = Sequence[Sequence[Var]]  # the vectors of each row of a tile
Trips = Iterator[tuple[Int, int]]  # see `trips`


@dataclass(frozen=True, kw_only=True)
class Dot:
    """A dot-product instruction. This one is the FMA in f32, and widens any float weights."""

    a_type: DType = f32
    sum_type: DType = f32
    depth: int = 1  # elements of K that one instruction takes, which make one step
    spare: int = 0  # registers that it needs for itself

    def splat(self, a: Pointer, lanes: int) -> Val:
        return a.load().splat(lanes)

    def load(self, b: Pointer, lanes: int) -> Val:
        return b.load(lanes)

    def add_product(self, total: Val, a: Val, b: Val) -> Val:
        return fma(a, b, total)

    def add_products(self, sums: Sums, a: "Strip", b: "Strip", trips: Trips) -> None:
        """The loop of the micro-kernel."""
        columns = [total.value.lanes for total in sums[0]]
        for first, count in trips:
            for k in range(count):
                b_row = b.row(self, first, k, columns)
                # All rows share one offset. With one each, an unknown stride spills the sums.
                shift = (first + k) * a.step
                for row, totals in zip(a.starts, sums, strict=True):
                    widest = self.splat(row + shift, columns[0])
                    splats = {n: part(widest, 0, n) for n in dict.fromkeys(columns)}
                    for total, b_kj in zip(totals, b_row, strict=True):
                        total.value = self.add_product(total.value, splats[total.value.lanes], b_kj)


@dataclass(frozen=True)
class Strip:
    """Some rows of `a` or one panel of `b`: where each starts, and the stride along K.

    A panel that is stored in several streams has a start for each. They hold the steps in turns.
    """

    starts: Sequence[Pointer]
    step: Int
    unroll: int = UNROLL

    def shifted(self, elements: Int) -> "Strip":
        return Strip([start + elements for start in self.starts], self.step, self.unroll)

    def at(self, first: Int, k: int) -> Pointer:
        """A panel's step `first + k`, where `first` is a multiple of `unroll`."""
        turns, stream = divmod(k, len(self.starts))
        return self.starts[stream] + first // len(self.starts) * self.step + self.step * turns

    def row(self, dot: Dot, first: Int, k: int, columns: Sequence[int]) -> list[Val]:
        """The vectors of that step."""
        start, pitch = self.at(first, k), columns[0] * dot.depth
        return [dot.load(start + j * pitch, lanes) for j, lanes in enumerate(columns)]


class Tile:
    """The accumulators. Live vectors: rows * columns of them, one row of b and one splat of a.

    For f32 on AVX2 that is 6 * 2 + 2 + 1 = 15 of 16.
    """

    def __init__(self, dot: Dot, rows: int, columns: Sequence[int]) -> None:
        """`columns` has the lanes of each vector in a row."""
        self.dot, self.columns = dot, columns
        self.sums = [[Var(const(0, dot.sum_type, n)) for n in columns] for _ in range(rows)]

    def __iter__(self) -> Iterator[tuple[int, int, Var]]:
        """Each sum with its row and its first column."""
        for i, row in enumerate(self.sums):
            yield from ((i, j * self.columns[0], total) for j, total in enumerate(row))

    def column(self, vector: int) -> "Tile":
        """The same sums, but only one vector of each row."""
        part = Tile(self.dot, 0, [self.columns[vector]])
        part.sums = [[row[vector]] for row in self.sums]
        return part

    def add_products(
        self, a: Strip, b: Strip, steps: Int, each_trip: Prefetcher | None = None
    ) -> None:
        """sums += a @ b"""
        self.dot.add_products(self.sums, a, b, trips(steps, b.unroll, each_trip))


def trips(steps: Int, unroll: int, each_trip: Prefetcher | None = None) -> Trips:
    """Emit a loop over K. The caller traces its body for each first step and count of steps."""
    whole = steps // unroll * unroll
    if not isinstance(whole, int) or whole:
        with loop(0, whole, unroll) as k:
            if each_trip:
                each_trip(k)
            yield k, unroll
    if not isinstance(steps, int):
        with loop(whole, steps) as k:
            yield k, 1
    elif steps % unroll:
        yield whole, steps % unroll


def tallest(vectors: int, target: Target, spare: int = 0) -> int:
    """The most rows that leave room for a row of b, a splat and, without FMA, a product."""
    free = target.registers - vectors - 1 - max(spare, 0 if target.fma else 1)
    return min(free // vectors, MOST_ROWS)


def cycles(rows: float, vectors: int) -> float:
    """For one step of K: bound by multiply-adds, by loads or by latency."""
    return max(rows * vectors / 2, (rows + vectors) / 2, LATENCY)


def vector_lanes(columns: int, lanes: int) -> list[int]:
    return [min(lanes, columns - start) for start in range(0, columns, lanes)]

"""Turn the codes of compressed weights into floats, in registers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from opweld.formula.expr import Expr
from opweld.jit.control import Var, block
from opweld.jit.lanes import fold_lanes, padded
from opweld.jit.memory import LINE_BYTES
from opweld.jit.values import Int, Val, const, fma
from opweld.kernels.brgemm import Dot, Strip, Tile, trips
from opweld.kernels.scope import Scope, Span
from opweld.tensor.dims import Index
from opweld.tensor.dtypes import DType, f32, s4, s32, u32

NIBBLES = 8  # consecutive elements of K in the 32 bits that each column has of 4-bit codes
CHAINS = 2  # sums that a lone row keeps for each column, which hide the latency of a multiply-add
AHEAD_BYTES = 2048  # 4-bit codes are one stream, which the CPU alone does not fetch fast enough
EIGHTS = 0x88888888 - (1 << 32)  # flipping these bits adds 8 to each signed code of a word


@dataclass(frozen=True)
class Decoding:
    """weight = (code - zero) * scale"""

    codes: DType
    panel: Index
    lane: Index  # a column within its panel
    run: Index  # the innermost index of the sum
    scale: Expr
    zero: Expr | None

    @property
    def packing(self) -> int:
        return NIBBLES if self.codes.bits == 4 else 1

    @property
    def factors(self) -> list[Expr]:
        return [self.scale] if self.zero is None else [self.scale, self.zero]

    @property
    def is_steady(self) -> bool:
        """Whether a column has one scale and one zero point all along a run."""
        return all(self.run not in factor.indices for factor in self.factors)

    def weights(self, codes: Strip, scope: Scope, columns: Sequence[int]) -> Strip:
        """One segment of a panel. `scope` knows every index but `lane`, at the first step."""
        vectors = self._vectors(scope, columns)
        for vector in vectors if self.is_steady else ():
            vector.hoist(self.factors)

        def weight(first: Int, k: int, j: int) -> Val:
            vector = vectors[j].bind({self.run: scope.at[self.run] + first + k})
            code = self._code(codes, first, k, j * columns[0], columns[0])
            return (code if self.zero is None else code - vector[self.zero]) * vector[self.scale]

        return _Computed(codes.starts, codes.step, max(self.packing, codes.unroll), weight)

    def add_row(self, sums: Tile, a: Strip, codes: Strip, depth: Int, scope: Scope) -> None:
        """With one row, decoding would take most of the time. So the codes themselves are summed:

        sum a * weight = (sum a * code - zero * sum a) * scale
        """
        chains, a_sum = self._sum_codes(a, codes, depth, sums.columns)
        vectors = self._vectors(scope, sums.columns)
        for total, vector, *parts in zip(sums.sums[0], vectors, *chains, strict=True):
            part = reduce(lambda high, low: fma(high, self._chain_ratio, low), reversed(parts))
            if self.codes is s4:
                part = fma(a_sum, -8, part)
            if self.zero is not None:
                part = fma(a_sum, -vector[self.zero], part)
            total.value = fma(part, vector[self.scale], total.value)

    @property
    def _chain_ratio(self) -> float:
        return 1 / 16 if self.codes.bits == 4 else 1

    def _sum_codes(
        self, a: Strip, codes: Strip, depth: Int, columns: Sequence[int]
    ) -> tuple[list[list[Val]], Val]:
        """The sums of a * `_unshifted` code, in chains that take turns; and the sum of a."""
        lanes, unroll = columns[0], max(self.packing, codes.unroll)
        with block():
            chains, a_sums = Tile(Dot(), CHAINS, columns).sums, Var(const(0, f32, unroll))
            for first, count in trips(depth, unroll, partial(self._fetch, codes)):
                row, steps = a.starts[0] + first * a.step, [a.step * k for k in range(count)]
                a_sums.value += padded(
                    row.load(count) if a.step == 1 else row.gather(steps), unroll
                )
                for k, step in enumerate(steps):
                    splat = row[step].splat(lanes)
                    for j, total in enumerate(chains[k % CHAINS]):
                        code = self._unshifted(codes, first, k, j * lanes, lanes)
                        total.value = fma(splat, code, total.value)
        values = [[total.value for total in chain] for chain in chains]
        return values, fold_lanes(a_sums.value, operator.add)

    def _fetch(self, codes: Strip, first: Val) -> None:
        if self.codes.bits == 4:
            assert isinstance(codes.step, int)
            for line in range(0, NIBBLES * codes.step, LINE_BYTES):
                (codes.starts[0] + (first * codes.step + AHEAD_BYTES + line)).prefetch()

    def _unshifted(self, codes: Strip, first: Int, k: int, column: int, lanes: int) -> Val:
        """The chains share one shift: a 4-bit code comes unsigned, and times 16 ** its chain."""
        if self.codes.bits == 8:
            return self._code(codes, first, k, column, lanes)
        words, chain = self._words(codes, first, column, lanes), k % CHAINS
        unsigned = words ^ EIGHTS if self.codes is s4 else words
        return ((unsigned >> 4 * (k - chain)) & (15 << 4 * chain)).to(f32)

    def _vectors(self, scope: Scope, columns: Sequence[int]) -> list[Scope]:
        span = Span(self.lane, columns[0])
        return [scope.bind({self.lane: j * span.lanes}, span) for j in range(len(columns))]

    def _code(self, codes: Strip, first: Int, k: int, column: int, lanes: int) -> Val:
        if self.codes.bits == 8:
            return (codes.at(first, k) + column).load(lanes).to(f32)
        on_top = self._words(codes, first, column, lanes) << 28 - 4 * k
        return (on_top >> 28 if self.codes is s4 else (on_top.bitcast(u32) >> 28).to(s32)).to(f32)

    def _words(self, codes: Strip, first: Int, column: int, lanes: int) -> Val:
        return ((codes.starts[0] + first * codes.step).cast(s32) + column).load(lanes)


@dataclass(frozen=True)
class _Computed(Strip):
    vector: Callable[[Int, int, int], Val] | None = None

    def row(self, dot: Dot, first: Int, k: int, columns: Sequence[int]) -> list[Val]:
        assert self.vector
        return [self.vector(first, k, j) for j in range(len(columns))]

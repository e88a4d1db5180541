"""Dequantise 8-bit or 4-bit weights in registers, as the micro-kernel loads them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from opweld.formula.expr import Expr
from opweld.jit.control import block
from opweld.jit.memory import LINE_BYTES
from opweld.jit.values import Int, Val, fma
from opweld.kernels.codegen.scope import Scope, VectorSpan
from opweld.kernels.gemm.pack_b import NIBBLES
from opweld.kernels.microkernel.brgemm import Dot, Strip, Tile, trips
from opweld.tensor.dims import Index
from opweld.tensor.dtypes import DType, f32, s4, s32, u32

CHAINS = 2  # sums that a GEMV keeps for each column, which hide the latency of a multiply-add
AHEAD_BYTES = 2048  # 4-bit codes are one stream, which the CPU alone does not fetch fast enough


@dataclass(frozen=True, kw_only=True)
class Dequantizer:
    """weight = (code - zero) * scale, where the last two are read from tables by panel and lane."""

    codes: DType
    panel: Index
    lane: Index  # a column within its panel
    run: Index  # the innermost index of the sum
    scale: Expr
    zero: Expr | None

    @property
    def k_per_word(self) -> int:
        return NIBBLES if self.codes.bits == 4 else 1

    @property
    def parameters(self) -> list[Expr]:
        return [self.scale] if self.zero is None else [self.scale, self.zero]

    @property
    def is_per_run(self) -> bool:
        """Whether a column has one scale and one zero point all along a run."""
        return all(self.run not in parameter.indices for parameter in self.parameters)

    def weights(self, codes: Strip, scope: Scope, columns: Sequence[int]) -> Strip:
        """One segment of a panel. `scope` knows every index but `lane`, at the first step."""
        vectors = self._vectors(scope, columns)
        if self.is_per_run:
            for vector in vectors:
                vector.hoist(self.parameters)

        def weight(first: Int, k: int, j: int) -> Val:
            vector = vectors[j].bind({self.run: scope.at[self.run] + first + k})
            code = self._code(codes, first, k, j * columns[0], columns[0])
            return (code if self.zero is None else code - vector[self.zero]) * vector[self.scale]

        return _ComputedStrip(codes.starts, codes.step, max(self.k_per_word, codes.unroll), weight)

    def add_gemv(self, sums: Tile, a: Strip, codes: Strip, depth: Int, scope: Scope) -> None:
        """With one row, dequantising would take most of the time. So the scale is applied last.

        The zero point cannot wait too: zero * sum a would cancel the leading digits of the sum.
        """
        lanes, unroll = sums.columns[0], max(self.k_per_word, codes.unroll)
        vectors = self._vectors(scope, sums.columns)
        zeros = [None if self.zero is None else vector[self.zero] for vector in vectors]
        with block():
            chains = Tile(Dot(), CHAINS, sums.columns).sums
            for first, count in trips(depth, unroll, partial(self._prefetch, codes)):
                for k in range(count):
                    splat = a.starts[0][(first + k) * a.step].splat(lanes)
                    for j, (total, zero) in enumerate(zip(chains[k % CHAINS], zeros, strict=True)):
                        code = self._code(codes, first, k, j * lanes, lanes)
                        total.value = fma(splat, code if zero is None else code - zero, total.value)
        for total, vector, *parts in zip(sums.sums[0], vectors, *chains, strict=True):
            part = reduce(operator.add, (part.value for part in parts))
            total.value = fma(part, vector[self.scale], total.value)

    def _prefetch(self, codes: Strip, first: Val) -> None:
        if self.codes.bits == 4:
            assert isinstance(codes.step, int)
            for line in range(0, NIBBLES * codes.step, LINE_BYTES):
                (codes.starts[0] + (first * codes.step + AHEAD_BYTES + line)).prefetch()

    def _vectors(self, scope: Scope, columns: Sequence[int]) -> list[Scope]:
        span = VectorSpan(self.lane, columns[0])
        return [scope.bind({self.lane: j * span.lanes}, span) for j in range(len(columns))]

    def _code(self, codes: Strip, first: Int, k: int, column: int, lanes: int) -> Val:
        if self.codes.bits == 8:
            return (codes.at(first, k) + column).load(lanes).to(f32)
        words = (codes.starts[0] + first * codes.step).cast(s32) + column
        on_top = words.load(lanes) << 28 - 4 * k  # then down again, with or without its sign
        return (on_top >> 28 if self.codes is s4 else (on_top.bitcast(u32) >> 28).to(s32)).to(f32)


@dataclass(frozen=True)
class _ComputedStrip(Strip):
    """A panel that is not in memory: `vector(first, k, j)` is vector j of step first + k."""

    vector: Callable[[Int, int, int], Val] | None = None

    def row(self, dot: Dot, first: Int, k: int, columns: Sequence[int]) -> list[Val]:
        assert self.vector
        return [self.vector(first, k, j) for j in range(len(columns))]

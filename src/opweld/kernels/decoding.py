"""Compressed weights: codes stay packed in memory and become floats in registers.

Decoding one token reads every weight once, so its speed is that of memory, and a quarter of the
bytes is four times the speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opweld.formula.expr import Expr
from opweld.jit.values import Int, Val, fma
from opweld.kernels.brgemm import Dot, Strip
from opweld.kernels.scope import Scope, Span
from opweld.tensor.dims import Index
from opweld.tensor.dtypes import DType, f32, s32, u32

NIBBLES = 8  # consecutive elements of K in the 32 bits that each column has of 4-bit codes


@dataclass(frozen=True)
class Decoding:
    """weight = code * scale + offset"""

    codes: DType
    panel: Index
    lane: Index  # a column within its panel
    scale: Expr
    offset: Expr | None

    @property
    def packing(self) -> int:
        return NIBBLES if self.codes.bits == 4 else 1

    def strip(self, codes: Strip, width: int, scope: Scope, run: Index, lanes: int) -> Strip:
        """One segment of a panel. `scope` knows every index but `lane`, with `run` at its start."""
        factors = [x for x in (self.scale, self.offset) if x is not None]
        columns = [
            scope.bind({self.lane: j}, Span(self.lane, lanes)) for j in range(0, width, lanes)
        ]
        steady = all(run not in x.indices for x in factors)
        fixed = [[column[x] for x in factors] for column in columns if steady]

        def factors_at(k: Int, vector: int) -> list[Val]:
            if steady:
                return fixed[vector]
            column = Scope(scope.frame, at=columns[vector].at, span=columns[vector].span)
            return [column.bind({run: scope.at[run] + k})[x] for x in factors]

        return _Decoded(
            codes.starts, width, max(self.packing, codes.unroll), self.codes, factors_at
        )


@dataclass(frozen=True)
class _Decoded(Strip):
    codes: DType = s32
    factors: Callable[[Int, int], list[Val]] = lambda k, vector: []

    def row(self, dot: Dot, first: Int, k: int, columns: Sequence[int]) -> list[Val]:
        weights = []
        for vector, lanes in enumerate(columns):
            codes = self._codes(first, k, vector * lanes, lanes).to(f32)
            scale, *offset = self.factors(first + k, vector)
            weights.append(fma(codes, scale, offset[0]) if offset else codes * scale)
        return weights

    def _codes(self, first: Int, k: int, column: int, lanes: int) -> Val:
        if self.codes.bits == 8:
            return (self.at(first, k) + column).load(lanes)
        words = self.starts[0].cast(s32) + first // NIBBLES * self.step
        on_top = (words + column).load(lanes) << 28 - 4 * k
        return on_top >> 28 if self.codes.kind == "signed" else (on_top.bitcast(u32) >> 28).to(s32)

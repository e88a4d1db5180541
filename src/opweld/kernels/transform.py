"""Multiply small square tiles by a matrix from both sides, with vectors along the channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from opweld.formula.expr import TRUE, Expr, Given, Load
from opweld.jit.control import loop, when
from opweld.jit.values import Val, fma, smaller
from opweld.kernels.planning import TASK_WORK
from opweld.kernels.scope import Loop, Scope, Store
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, estimate, product, unflatten
from opweld.tensor.dtypes import f32, s32
from opweld.tensor.memory import Buffer

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

RESULT = Given(f32, (), "transformed")


@dataclass(frozen=True)
class Transform(Kernel):
    """results = matrix @ sources @ matrix.T, each listed row by row.

    A source whose condition is false counts as zero, though it is read. A result whose condition
    is false is not stored.
    """

    tiles: tuple[Index, ...]
    channels: Loop
    matrix: Matrix
    sources: tuple[tuple[Expr, Load], ...]
    results: tuple[tuple[Expr, tuple[Store, ...]], ...]

    @property
    def _chunk(self) -> int:
        return max(TASK_WORK // (len(self.sources) * estimate(self.channels.index.extent)), 1)

    @property
    def _count(self) -> Dim:
        return product(index.extent for index in self.tiles)

    @property
    def tasks(self) -> Dim:
        return ceil_div(self._count, self._chunk)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple({store.to.buffer: None for _, stores in self.results for store in stores})

    def describe(self) -> str:
        old, new = len(self.matrix[0]), len(self.matrix)
        tiles = f"{self._count} x {self.channels.index.extent}"
        return f"winograd transform of {tiles} tiles, {old}x{old} to {new}x{new}"

    def emit(self, frame: Frame, task: Val) -> None:
        end = smaller((task + 1) * self._chunk, frame.value(self._count))
        with loop(task * self._chunk, end) as number:
            at = unflatten(number, [frame.value(index.extent) for index in self.tiles])
            self._emit_tile(Scope(frame).bind(dict(zip(self.tiles, at, strict=True))))

    def _emit_tile(self, tile: Scope) -> None:
        first, side = tile.bind({self.channels.index: 0}), len(self.matrix[0])
        pointers = [first.pointer(load) for _, load in self.sources]
        masks = [None if inside is TRUE else -tile[inside].to(s32) for inside, _ in self.sources]
        tile.hoist(inside for inside, _ in self.results)
        for scope in tile.steps(self.channels):
            assert scope.span

            def source(n: int, scope: Scope = scope, lanes: int = scope.span.lanes) -> Val:
                value, mask = (pointers[n] + scope.at[self.channels.index]).load(lanes), masks[n]
                return value if mask is None else (value.bitcast(s32) & mask).bitcast(f32)

            columns = [
                _apply(self.matrix, [source(n) for n in range(j, side**2, side)])
                for j in range(side)
            ]
            results = (
                value for row in zip(*columns, strict=True) for value in _apply(self.matrix, row)
            )
            for value, (inside, stores) in zip(results, self.results, strict=True):
                with when(inside is TRUE or scope[inside]):
                    for store in stores:
                        scope.given(RESULT, value).store(store)


def _apply(matrix: Matrix, x: Sequence[Val]) -> list[Val]:
    """matrix @ x. Winograd's points come in pairs of opposite sign, so either two rows or two
    columns differ only in the sign of every other entry, and can share their work."""

    @cache
    def folded(j: int, sign: float) -> Val:
        return x[j] + x[j + 1] if sign > 0 else x[j] - x[j + 1]

    def combine(terms: Sequence[tuple[float, Val]]) -> Val:
        (factor, total), *rest = sorted((t for t in terms if t[0]), key=lambda t: t[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, value in rest:
            total = total + value if factor == 1 else fma(value, factor, total)
        return total

    if len(matrix) < len(x):
        inner = range(1, len(x) - 1, 2)
        return [
            combine(
                [
                    (row[0], x[0]),
                    *((row[j], folded(j, row[j] * row[j + 1])) for j in inner),
                    (row[-1], x[-1]),
                ]
            )
            for row in matrix
        ]
    terms = [list(zip(row, x, strict=True)) for row in matrix]
    results = [combine(terms[0])]
    for i in range(1, len(matrix) - 1, 2):
        same = [matrix[i][j] == matrix[i + 1][j] for j in range(len(x))]
        even, odd = (
            combine([t for t, s in zip(terms[i], same, strict=True) if s == side])
            for side in (True, False)
        )
        results += [even + odd, even - odd]
    return [*results, combine(terms[-1])]

"""Winograd's tile transforms: matrix @ tile @ matrix.T, with vectors along the channels.

    parallel for each chunk of tiles:                                    a task
        for each tile:
            for each column, and each vector of channels:   scratch[:, j] = matrix @ source[:, j]
            for each row, and each vector of channels:      result[i, :] = matrix @ scratch[i, :]

One kernel serves the filters, the inputs and the outputs. For the outputs, the stores are the
convolution's epilogue.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from opweld.formula.expr import TRUE, Expr, Placeholder
from opweld.jit.control import loop, when
from opweld.jit.memory import LINE_BYTES, Pointer
from opweld.jit.values import Val, fma, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.common import TASK_WORK
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, product, static, unflatten
from opweld.tensor.dtypes import DType, s32
from opweld.tensor.memory import Buffer

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

LINE_FLOATS = LINE_BYTES // 4


def result_of(dtype: DType) -> Placeholder:
    return Placeholder(dtype, (), "transformed")


@dataclass(frozen=True, kw_only=True)
class WinogradTransform(Kernel):
    tiles: tuple[Index, ...]
    channel: Index
    matrix: Matrix
    within: tuple[Index, Index]  # the row and the column in a tile, of the source or the result
    element: Expr  # of the source
    stores: tuple[Store, ...]  # in terms of `result_of(element.dtype)`
    lanes: int
    readable: Expr = TRUE  # where this is false the source counts as zero, though it is read
    writable: Expr = TRUE  # where this is false nothing is stored
    block: int | None = None  # tiles in a task, if a chain of kernels has fixed that

    @property
    def _chunk(self) -> int:
        return self.block or max(
            TASK_WORK // (len(self.matrix[0]) ** 2 * static(self.channel.extent)), 1
        )

    @property
    def _count(self) -> Dim:
        return product(index.extent for index in self.tiles)

    @property
    def _pitch(self) -> int:
        """Of the scratch. The gap keeps a tile's elements in different cache sets."""
        return static(self.channel.extent) // LINE_FLOATS * LINE_FLOATS + LINE_FLOATS

    @property
    def tasks(self) -> Dim:
        return ceil_div(self._count, self._chunk)

    @property
    def scratch_bytes(self) -> Dim:
        return 4 * len(self.matrix) * len(self.matrix[0]) * self._pitch

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        old, new = len(self.matrix[0]), len(self.matrix)
        tiles = f"{self._count} x {self.channel.extent}"
        return f"winograd transform of {tiles} tiles, {old}x{old} to {new}x{new}"

    def emit(self, frame: Frame, task: Val) -> None:
        end = smaller((task + 1) * self._chunk, frame.value(self._count))
        (row, column), old, new = self.within, len(self.matrix[0]), len(self.matrix)
        whole = Emitter(frame)
        whole.hoist(store.value for store in self.stores)
        halfway = frame.scratch.cast(self.element.dtype)
        with loop(task * self._chunk, end) as number:
            at = unflatten(number, [frame.value(index.extent) for index in self.tiles])
            tile = whole.bind(dict(zip(self.tiles, at, strict=True)))
            with loop(0, old) as j:
                cells = [tile.bind({row: i, column: j}) for i in range(old)]
                self._transform_column(tile, cells, halfway + j * self._pitch)
            with loop(0, new) as i:
                cells = [tile.bind({row: i, column: j}) for j in range(new)]
                self._transform_row(tile, halfway + i * (old * self._pitch), cells)

    def _transform_column(self, tile: Scope, cells: Sequence[Scope], to: Pointer) -> None:
        for cell in cells:
            cell.hoist([self.element])
        masks = [-cell[self.readable].to(s32) for cell in cells if self.readable is not TRUE]
        for step in tile.steps(Loop(self.channel, self.lanes)):
            assert step.span
            channel = step.at[self.channel]
            x = [
                cell.bind({self.channel: channel}, step.span)[self.element].splat(step.span.lanes)
                for cell in cells
            ]
            for i, mask in enumerate(masks):
                x[i] = (x[i].bitcast(s32) & mask).bitcast(self.element.dtype)
            for i, value in enumerate(_apply(self.matrix, x)):
                (to + channel + i * len(cells) * self._pitch).store(value)

    def _transform_row(self, tile: Scope, start: Pointer, cells: Sequence[Scope]) -> None:
        wanted = [self.writable is TRUE or cell[self.writable] for cell in cells]
        with when(wanted[0]):
            for step in tile.steps(Loop(self.channel, self.lanes)):
                assert step.span
                channel, places = step.at[self.channel], range(len(self.matrix[0]))
                x = [(start + channel + j * self._pitch).load(step.span.lanes) for j in places]
                for value, cell, stored in zip(_apply(self.matrix, x), cells, wanted, strict=True):
                    with when(stored):
                        for store in self.stores:
                            cell.bind({self.channel: channel}, step.span).given(
                                result_of(value.dtype), value
                            ).store(store)


def _apply(matrix: Matrix, x: Sequence[Val]) -> list[Val]:
    """matrix @ x. Winograd's points come in pairs of opposite sign, so either two rows or two
    columns differ only in the sign of every other entry, and can share their work."""
    return (_paired_columns if len(matrix) < len(x) else _paired_rows)(matrix, x)


def _paired_columns(matrix: Matrix, x: Sequence[Val]) -> list[Val]:
    @cache
    def folded(j: int, alike: bool) -> Val:
        return x[j] + x[j + 1] if alike else x[j] - x[j + 1]

    results = []
    for row in matrix:
        pairs = [(row[j], folded(j, row[j] * row[j + 1] > 0)) for j in range(1, len(x) - 1, 2)]
        results.append(_combined([(row[0], x[0]), *pairs, (row[-1], x[-1])]))
    return results


def _paired_rows(matrix: Matrix, x: Sequence[Val]) -> list[Val]:
    results = [_combined(zip(matrix[0], x, strict=True))]
    for row, twin in zip(matrix[1:-1:2], matrix[2::2], strict=True):
        terms = list(zip(row, twin, x, strict=True))
        even = _combined((factor, value) for factor, other, value in terms if factor == other)
        odd = _combined((factor, value) for factor, other, value in terms if factor != other)
        results += [even + odd, even - odd]
    return [*results, _combined(zip(matrix[-1], x, strict=True))]


def _combined(terms: Iterable[tuple[float, Val]]) -> Val:
    """The sum of factor * value, with no multiplication by 0, 1 or -1 after the first term."""
    (factor, total), *rest = sorted((t for t in terms if t[0]), key=lambda t: t[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor == 1 else total - value
        else:
            total = fma(value, factor, total)
    return total

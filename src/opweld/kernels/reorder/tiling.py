"""How a box is cut: into tiles that fit the registers, and blocks that fit the cache.

A tile is a matrix. Its rows are consecutive in the result and its columns in the source, so it
is read a row at a time and written a column at a time. Each cell is a run of elements that are
consecutive in both. A plain copy is thus a tile of one long cell.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf, prod
from typing import Literal, NamedTuple

from opweld.jit.memory import LINE_BYTES
from opweld.jit.target import Target
from opweld.kernels.reorder.boxes import Dimension
from opweld.tensor.dims import Dim, static
from opweld.tensor.estimates import estimate

HALF = 16  # bytes that a shuffle reaches cheaply: x86 treats a register as halves of this size
MOST_ROWS = 32  # each needs an address, and more of them only spill
MOST_COLUMNS = 8  # with two registers for each, they fill the 16 of AVX2
LEAST_SIDE = 4  # however large the cells: the CPU prefetches a few lines in a row better than one
MOST_WOVEN = 4  # beyond this many rows or columns, transposing takes fewer shuffles than weaving
SPARE = 1.15  # the most that overlapping tiles may add to the work, if smaller ones would do
NONTEMPORAL_BIAS = 16  # such stores may go in any order, so the source's runs get this much longer


class TileSpan(NamedTuple):
    """So many steps of the dimension with this number."""

    dim: int
    length: int


@dataclass(frozen=True)
class ReorderTile:
    run: tuple[TileSpan, ...] = ()
    rows: tuple[TileSpan, ...] = ()
    columns: tuple[TileSpan, ...] = ()
    method: Literal["copy", "transpose", "interleave", "deinterleave"] = "copy"

    @property
    def shape(self) -> tuple[int, int, int]:
        return _size(self.rows), _size(self.columns), _size(self.run)

    def steps(self, rank: int) -> list[int]:
        """How far the tile reaches along each dimension."""
        counts = dict(self.run + self.rows + self.columns)
        return [counts.get(dim, 1) for dim in range(rank)]

    def without(self, dim: int) -> ReorderTile:
        """The tile that takes single steps along a dimension."""
        run, rows, columns = (
            tuple(span for span in spans if span.dim != dim)
            for spans in (self.run, self.rows, self.columns)
        )
        return ReorderTile(run, rows, columns, "transpose" if rows or columns else "copy")

    def __str__(self) -> str:
        rows, columns, run = self.shape
        if self.method == "copy":
            return f"copy {run}"
        return f"{self.method} {rows}x{columns}" + (f" of runs of {run}" if run > 1 else "")


class ElementSizes(NamedTuple):
    """Bytes in an element."""

    src: int
    dst: int


def choose_tile(dims: Sequence[Dimension], sizes: ElementSizes, target: Target) -> ReorderTile:
    """`dims` are sorted from the least stride in the result."""
    if not dims or dims[0].dst != 1:
        return ReorderTile()
    register, first = 4 * target.lanes, dims[0]
    run: tuple[TileSpan, ...] = ()
    if first.src == 1 and not first.padding:
        short = isinstance(first.extent, int) and first.extent * max(sizes) < LINE_BYTES
        if not short or first.extent not in (2, 4, 8, 16, 32):
            lanes = register // min(sizes)
            if isinstance(first.extent, int):  # an unknown one leaves a tail of single elements
                lanes = max(lanes, 2 * LINE_BYTES // max(sizes))
            return ReorderTile((TileSpan(0, _step(first.extent, lanes, register // max(sizes))),))
        run = (TileSpan(0, static(first.extent)),)
    return _matrix(dims, run, sizes, register)


def _matrix(
    dims: Sequence[Dimension], run: tuple[TileSpan, ...], sizes: ElementSizes, register: int
) -> ReorderTile:
    """A tile that fills whole registers, and whole lines of the result if it can."""
    cell = _size(run)
    lanes, side = (max(width // (cell * sizes.src), 1) for width in (register, HALF))
    line = min(LINE_BYTES // sizes.dst, 2 * LINE_BYTES // sizes.src) // cell
    height = min(max(lanes, line, LEAST_SIDE), MOST_ROWS)
    width = max(side, min(LINE_BYTES // (cell * sizes.src), MOST_COLUMNS), LEAST_SIDE)

    # The dimension that is consecutive in the source is kept for the columns. Rows choose first.
    others = list(enumerate(dims))[len(run) :]
    kept = [n for n, dim in others if dim.src == cell and not dim.padding][:1]
    rows = _chain(dims, {dim.dst: n for n, dim in others if n not in kept}, cell, height, lanes)
    free = {dim.src: n for n, dim in others if n not in dict(rows) and not dim.padding}
    columns = _chain(dims, free, cell, width, side)

    woven = range(2, min(MOST_WOVEN + 1, lanes))
    if len(columns) == 1 and _size(rows) in woven:
        along, dim = columns[0].dim, dims[columns[0].dim]
        if dim.dst == _size(rows) * cell:
            return ReorderTile(
                run, rows, (TileSpan(along, _step(dim.extent, lanes, lanes)),), "interleave"
            )
    if len(rows) == 1 and _size(columns) in woven:
        dim = dims[rows[0].dim]
        if dim.src == _size(columns) * cell and not dim.padding:
            return ReorderTile(run, rows, columns, "deinterleave")
    return ReorderTile(run, rows, columns, "transpose" if rows or columns else "copy")


def _chain(
    dims: Sequence[Dimension], by_stride: Mapping[Dim, int], cell: int, wanted: int, least: int
) -> tuple[TileSpan, ...]:
    """About `wanted` consecutive cells, from as many dimensions as it takes."""
    spans: list[TileSpan] = []
    while (size := _size(spans)) * cell in by_stride and (2 * size <= wanted or not spans):
        number = by_stride[size * cell]
        extent = dims[number].extent
        barely_over = not spans and isinstance(extent, int) and 2 * extent <= 3 * wanted
        if barely_over or dims[number].padding:  # such as the 9 taps of a filter
            count = static(extent)
        else:
            count = _step(extent, 1 << (wanted // size).bit_length() - 1, max(least // size, 1))
        if count > 1:
            spans.append(TileSpan(number, count))
        if count != extent:
            break
    return tuple(spans)


def _step(extent: Dim, most: int, least: int) -> int:
    """The longest step, halving from `most` to `least`, whose last tile overlaps little."""
    if not isinstance(extent, int):
        return most
    if extent <= most:
        return extent
    while most >= 2 * least and -(-extent // most) * most > SPARE * extent:
        most //= 2
    return most


def choose_block(
    dims: Sequence[Dimension],
    steps: Sequence[int],
    sizes: ElementSizes,
    budget: float,
    nontemporal: bool,
) -> list[int]:
    """How far a block of about `budget` bytes reaches along each dimension.

    It grows by doubling whichever are shorter, its runs in the source or those in the result.
    Any whole number of tiles is correct, so the extents may be guessed.
    """
    extents, block = [estimate(dim.extent) for dim in dims], list(steps)
    src_order = sorted(range(len(dims)), key=lambda n: estimate(dims[n].src) or inf)
    dst_weight = sizes.dst * NONTEMPORAL_BIAS if nontemporal else sizes.dst
    sides = (src_order, sizes.src), (range(len(dims)), dst_weight)

    def run(order: Iterable[int], length: int) -> tuple[int, int]:
        """The bytes in a run, and the dimension that ends it."""
        for number in order:
            length *= block[number]
            if block[number] < extents[number]:
                break
        return length, number

    while prod(block) * sum(sizes) < budget and any(map(operator.lt, block, extents)):
        _, number = min(run(*side) for side in sides)
        block[number] *= 2
        if 2 * extents[number] <= 3 * block[number]:  # rather than leave a sliver
            block[number] = ceil(extents[number] / steps[number]) * steps[number]
    return block


def _size(spans: Sequence[TileSpan]) -> int:
    return prod(span.length for span in spans)

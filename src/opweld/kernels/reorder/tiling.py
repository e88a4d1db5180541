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
from opweld.kernels.reorder.nodes import Node
from opweld.tensor.dims import Dim, static
from opweld.tensor.estimates import estimate

HALF = 16  # bytes that a shuffle reaches cheaply: x86 treats a register as halves of this size
MOST_ROWS = 32  # each needs an address, and more of them only spill
MOST_COLUMNS = 8  # with two registers for each, they fill the 16 of AVX2
LEAST_SIDE = 4  # however large the cells: the CPU prefetches a few lines in a row better than one
MOST_WOVEN = 4  # beyond this many rows or columns, transposing takes fewer shuffles than weaving
SPARE = 1.15  # the most that overlapping tiles may add to the work, if smaller ones would do
STREAMED_BIAS = 16  # streamed lines may go in any order, so the source's runs get this much longer


class Span(NamedTuple):
    """So many steps of the node with this number."""

    node: int
    length: int


@dataclass(frozen=True)
class Tile:
    run: tuple[Span, ...] = ()
    rows: tuple[Span, ...] = ()
    columns: tuple[Span, ...] = ()
    method: Literal["copy", "transpose", "interleave", "deinterleave"] = "copy"

    @property
    def shape(self) -> tuple[int, int, int]:
        return _size(self.rows), _size(self.columns), _size(self.run)

    def steps(self, rank: int) -> list[int]:
        """How far the tile reaches along each node."""
        counts = dict(self.run + self.rows + self.columns)
        return [counts.get(node, 1) for node in range(rank)]

    def without(self, node: int) -> Tile:
        """The tile that takes single steps along a node."""
        run, rows, columns = (
            tuple(span for span in spans if span.node != node)
            for spans in (self.run, self.rows, self.columns)
        )
        return Tile(run, rows, columns, "transpose" if rows or columns else "copy")

    def __str__(self) -> str:
        rows, columns, run = self.shape
        if self.method == "copy":
            return f"copy {run}"
        return f"{self.method} {rows}x{columns}" + f" of runs of {run}" * (run > 1)


class Sizes(NamedTuple):
    """Bytes in an element."""

    src: int
    dst: int


def choose_tile(nodes: Sequence[Node], sizes: Sizes, target: Target) -> Tile:
    """`nodes` are sorted from the least stride in the result."""
    if not nodes or nodes[0].dst != 1:
        return Tile()
    register, first = 4 * target.lanes, nodes[0]
    run: tuple[Span, ...] = ()
    if first.src == 1 and not first.padding:
        short = isinstance(first.extent, int) and first.extent * max(sizes) < LINE_BYTES
        if not short or first.extent not in (2, 4, 8, 16, 32):
            lanes = register // min(sizes)
            if isinstance(first.extent, int):  # an unknown one leaves a tail of single elements
                lanes = max(lanes, 2 * LINE_BYTES // max(sizes))
            return Tile((Span(0, _step(first.extent, lanes, register // max(sizes))),))
        run = (Span(0, static(first.extent)),)
    return _matrix(nodes, run, sizes, register)


def _matrix(nodes: Sequence[Node], run: tuple[Span, ...], sizes: Sizes, register: int) -> Tile:
    """A tile that fills whole registers, and whole lines of the result if it can."""
    cell = _size(run)
    lanes, side = (max(width // (cell * sizes.src), 1) for width in (register, HALF))
    line = min(LINE_BYTES // sizes.dst, 2 * LINE_BYTES // sizes.src) // cell
    height = min(max(lanes, line, LEAST_SIDE), MOST_ROWS)
    width = max(side, min(LINE_BYTES // (cell * sizes.src), MOST_COLUMNS), LEAST_SIDE)

    # The node that is consecutive in the source is kept for the columns. Rows choose first.
    others = list(enumerate(nodes))[len(run) :]
    kept = [n for n, node in others if node.src == cell and not node.padding][:1]
    rows = _chain(nodes, {node.dst: n for n, node in others if n not in kept}, cell, height, lanes)
    free = {node.src: n for n, node in others if n not in dict(rows) and not node.padding}
    columns = _chain(nodes, free, cell, width, side)

    woven = range(2, min(MOST_WOVEN + 1, lanes))
    if len(columns) == 1 and _size(rows) in woven:
        along, node = columns[0].node, nodes[columns[0].node]
        if node.dst == _size(rows) * cell:
            return Tile(run, rows, (Span(along, _step(node.extent, lanes, lanes)),), "interleave")
    if len(rows) == 1 and _size(columns) in woven:
        node = nodes[rows[0].node]
        if node.src == _size(columns) * cell and not node.padding:
            return Tile(run, rows, columns, "deinterleave")
    return Tile(run, rows, columns, "transpose" if rows or columns else "copy")


def _chain(
    nodes: Sequence[Node], by_stride: Mapping[Dim, int], cell: int, wanted: int, least: int
) -> tuple[Span, ...]:
    """About `wanted` consecutive cells, from as many nodes as it takes."""
    spans: list[Span] = []
    while (size := _size(spans)) * cell in by_stride and (2 * size <= wanted or not spans):
        number = by_stride[size * cell]
        extent = nodes[number].extent
        barely_over = not spans and isinstance(extent, int) and 2 * extent <= 3 * wanted
        if barely_over or nodes[number].padding:  # such as the 9 taps of a filter
            count = static(extent)
        else:
            count = _step(extent, 1 << (wanted // size).bit_length() - 1, max(least // size, 1))
        if count > 1:
            spans.append(Span(number, count))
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
    nodes: Sequence[Node], steps: Sequence[int], sizes: Sizes, budget: float, streams: bool
) -> list[int]:
    """How far a block of about `budget` bytes reaches along each node.

    It grows by doubling whichever are shorter, its runs in the source or those in the result.
    Any whole number of tiles is correct, so the extents may be guessed.
    """
    extents, block = [estimate(node.extent) for node in nodes], list(steps)
    src_order = sorted(range(len(nodes)), key=lambda n: estimate(nodes[n].src) or inf)
    sides = (src_order, sizes.src), (range(len(nodes)), sizes.dst * STREAMED_BIAS**streams)

    def run(order: Iterable[int], length: int) -> tuple[int, int]:
        """The bytes in a run, and the node that ends it."""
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


def _size(spans: Sequence[Span]) -> int:
    return prod(span.length for span in spans)

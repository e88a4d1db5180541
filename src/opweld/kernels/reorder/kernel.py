"""The reorder kernel, which moves one box.

    parallel for each few blocks:                                        a task
        for each block:                                                  it fits L2
            for each tile, along each dimension:
                load its rows, transpose them in registers, convert, and store its columns

Where the tile does not divide a dimension, the last one steps back to overlap its neighbour, so
there is one body and it needs no masks. The planner has proved that it fits. Extents and strides
are arguments, so the code depends on little but the tile, and a model's weights share kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from opweld.jit.control import loop, when
from opweld.jit.convert import carrier
from opweld.jit.lanes import joined
from opweld.jit.memory import Pointer
from opweld.jit.nontemporal import fence_nontemporal, store_nontemporal
from opweld.jit.trace import current
from opweld.jit.values import Int, Val, const, shuffle, smaller
from opweld.kernels.reorder.boxes import Box, Dimension
from opweld.kernels.reorder.convert import Conversion
from opweld.kernels.reorder.shuffles import rearranged
from opweld.kernels.reorder.tiling import ReorderTile, TileSpan
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Argument, Dim, product, unflatten
from opweld.tensor.dtypes import f32, u8
from opweld.tensor.memory import Buffer


class BlockedLoop(NamedTuple):
    """The walk along one dimension: `blocks` times `block` steps, a tile at a time."""

    dim: int
    block: Dim
    blocks: Dim


class Offsets(NamedTuple):
    src: Int
    dst: Int
    scale: Int


@dataclass(frozen=True, kw_only=True)
class MoveBox(Kernel):
    src: Buffer | None  # None writes zeros
    dst: Buffer
    conversion: Conversion
    box: Box
    tile: ReorderTile
    loops: tuple[BlockedLoop, ...]  # outermost first
    blocks: Dim
    blocks_per_task: Dim
    task_count: Dim
    nontemporal: bool
    prefetch: int  # how many bytes ahead in each row of the source, if at all

    @property
    def tasks(self) -> Dim:
        return self.task_count

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.dst,)

    def describe(self) -> str:
        """Strides are shown only where all are numbers, since their formulas fill lines."""
        dims = [dim for dim in self.box.dims if _value(dim.extent) != 1]
        if all(isinstance(_value(size), int) for dim in dims for size in dim):
            loops = "".join(map(repr, dims))
        else:
            loops = " x ".join(str(dim.extent) for dim in reversed(dims))
        streamed = ", streamed" if self.nontemporal else ""
        return f"{self.action} {loops or 'one element'}, tile: {self.tile}{streamed}"

    @property
    def action(self) -> str:
        what = f"reorder {self.conversion.src} to" if self.src else "zero"
        return f"{what} {self.conversion.dst}"

    def emit(self, frame: Frame, task: Val) -> None:
        first = task * frame.value(self.blocks_per_task)
        last = smaller(first + frame.value(self.blocks_per_task), frame.value(self.blocks))
        with loop(first, last) as block, self._tiles(frame, block) as at:
            _Body(self, frame, at).emit()
        if self.nontemporal:
            fence_nontemporal()

    @contextmanager
    def _tiles(self, frame: Frame, block: Val) -> Iterator[Offsets]:
        """Loop over the tiles of a block."""
        steps = self.tile.steps(len(self.box.dims))
        corner = unflatten(block, [frame.value(walk.blocks) for walk in self.loops])
        bounds = []
        for walk, number in zip(self.loops, corner, strict=True):
            start, extent = number * frame.value(walk.block), self.box.dims[walk.dim].extent
            bounds.append((start, smaller(start + frame.value(walk.block), frame.value(extent))))
        at = Offsets(*map(frame.value, (self.box.src, self.box.dst, self.box.scale)))
        with ExitStack() as nest:
            for walk, (start, stop) in zip(self.loops, bounds, strict=True):
                dim, step = self.box.dims[walk.dim], steps[walk.dim]
                last = frame.value(dim.extent) - step
                index = nest.enter_context(loop(start, stop, step))
                index = smaller(index, last) if step > 1 else index
                strides = map(frame.value, (dim.src, dim.dst, dim.scale))
                at = Offsets(*(x + index * stride for x, stride in zip(at, strides, strict=True)))
            yield at


def _value(size: Dim) -> Dim:
    return size.value if isinstance(size, Argument) else size


class _Cell(NamedTuple):
    """A row, a column or a lane of a run."""

    scale: int  # relative to the corner of the tile
    is_padding: bool


class _Body:
    """The code of one tile."""

    def __init__(self, move: MoveBox, frame: Frame, at: Offsets) -> None:
        self.move, self.frame, self.at, tile = move, frame, at, move.tile
        self.rows, self.columns, self.run = map(self._cells, (tile.rows, tile.columns, tile.run))
        self._scales: dict[tuple[Buffer, tuple[int, ...]], Val] = {}

    def emit(self) -> None:
        move, frame, run = self.move, self.frame, len(self.run)
        dst = frame.pointer(move.dst, move.conversion.dst) + self.at.dst
        if move.src is None:
            dst.store_bits(const(0, carrier(dst.dtype), run))
            return
        src = frame.pointer(move.src, move.conversion.src) + self.at.src
        raw = carrier(src.dtype)
        sources = self._pointers(src, move.tile.rows, lambda dim: dim.src)
        results = self._pointers(dst, move.tile.columns, lambda dim: dim.dst)
        if move.prefetch:
            for source in sources:
                (source.cast(u8) + move.prefetch).prefetch()

        def load(row: int, column: int, count: int) -> Val:
            if self.rows[row].is_padding:
                return const(0, raw, count * run)
            return (sources[row] + column * run).load_bits(count * run)

        for column, bits in rearranged(move.tile, load, raw.bits, 4 * current().target.lanes):
            cells = itertools.product(self.columns[column:], self.rows, self.run)
            lanes = [
                None if row.is_padding else across.scale + row.scale + lane.scale
                for across, row, lane in itertools.islice(cells, bits.lanes)
            ]
            self._write(results[column], bits, lanes)

    def _cells(self, spans: Sequence[TileSpan]) -> list[_Cell]:
        cells = [_Cell(0, False)]
        for number, count in spans:
            dim = self.move.box.dims[number]
            cells = [
                _Cell(cell.scale + dim.scale * i, cell.is_padding or i >= count - dim.padding)
                for i in range(count)
                for cell in cells
            ]
        return cells

    def _pointers(
        self, corner: Pointer, spans: Sequence[TileSpan], stride: Callable[[Dimension], Dim]
    ) -> list[Pointer]:
        """Where each row or column starts.

        Four share a base, from which x86 reaches them with two more registers. Keeping an offset
        for each would cost a load from the stack for each load of data.
        """
        starts = [corner.cast(u8)]
        for number, count in spans:
            step = self.frame.value(stride(self.move.box.dims[number]))
            step *= corner.dtype.numpy.itemsize
            group = len(starts)
            for i in range(1, count):
                back = i % 4 or 4
                starts += [start + step * back for start in starts[(i - back) * group :][:group]]
        return [start.cast(corner.dtype) for start in starts]

    def _write(self, to: Pointer, bits: Val, lanes: list[int | None]) -> None:
        """`lanes` has the offset of each lane's scale, or None for padding."""
        conversion, count = self.move.conversion, len(lanes)
        offsets = tuple(offset or 0 for offset in lanes)
        bits = conversion.apply(bits, lambda t: self._scale(t, offsets), lambda: to.load(count))
        if conversion.is_affine and None in lanes:
            picks = [count + i if offset is None else i for i, offset in enumerate(lanes)]
            bits = shuffle(bits, const(0, bits.dtype, count), picks)
        if self.move.nontemporal:
            store_nontemporal(to, bits)
        else:
            to.store_bits(bits)

    def _scale(self, table: Buffer, offsets: tuple[int, ...]) -> Val:
        """Entries of a table, read once for the tile."""
        if (table, offsets) not in self._scales:
            first = self.frame.pointer(table, f32) + self.at.scale + offsets[0]
            if len(set(offsets)) == 1:
                found = first.load()
            elif offsets == tuple(range(offsets[0], offsets[0] + len(offsets))):
                found = first.load(len(offsets))
            else:
                found = joined([self._scale(table, (offset,)) for offset in offsets])
            self._scales[table, offsets] = found
        return self._scales[table, offsets]


@dataclass(frozen=True)
class MoveBoxes(Kernel):
    """Several boxes as one kernel. No two may write different values to one place."""

    parts: tuple[MoveBox, ...]

    @property
    def tasks(self) -> Dim:
        return sum(part.tasks for part in self.parts)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.parts[0].writes

    def describe(self) -> str:
        """The boxes that move elements are summed up, and so are those that write zeros."""
        texts = []
        for action in dict.fromkeys(part.action for part in self.parts):
            parts = [part for part in self.parts if part.action == action]
            if len(parts) == 1 and parts[0].src:
                texts.append(parts[0].describe())
                continue
            volumes = (product(_value(dim.extent) for dim in part.box.dims) for part in parts)
            text = f"{action} {sum(volumes)} elements"
            if parts[0].src:
                tiles = ", ".join(dict.fromkeys(str(part.tile) for part in parts))
                text += f" in {len(parts)} boxes, tile: {tiles}"
            texts.append(text + ", streamed" * any(part.nontemporal for part in parts))
        return "; ".join(texts)

    def emit(self, frame: Frame, task: Val) -> None:
        for part in self.parts:
            with when((task >= 0) & (task < frame.value(part.tasks))):
                part.emit(frame, task)
            task -= frame.value(part.tasks)

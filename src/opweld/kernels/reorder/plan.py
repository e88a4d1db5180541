"""From two layouts to the kernels that move one into the other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import prod

from opweld.formula.expr import Load
from opweld.formula.field import stored
from opweld.jit.memory import LINE_BYTES
from opweld.jit.target import Target
from opweld.kernels.codegen.plan import Store
from opweld.kernels.common import Declined, if_at_most
from opweld.kernels.loopnest.kernel import plan_loop_nest
from opweld.kernels.reorder.boxes import Box, Dimension, element_boxes, padding_boxes
from opweld.kernels.reorder.convert import Conversion
from opweld.kernels.reorder.kernel import BlockedLoop, MoveBox, MoveBoxes
from opweld.kernels.reorder.tiling import ElementSizes, ReorderTile, choose_block, choose_tile
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Argument, Dim, Index, at_most, ceil_div, maximum, product, static
from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer, TensorView

MOST_PARTS = 12  # beyond this many boxes, one generic loop nest is much quicker to compile
FEW_ELEMENTS = 64  # a box this small goes one element at a time, in code that all such share
SHORTEST_MASKED = 8  # elements in a block: fewer would leave most of a vector empty
FEWEST_LOOPS = 3  # shallower nests get idle loops, and so share code
TASK_BYTES = 64 * 1024  # of traffic: a few microseconds, which hides the cost of taking a task
FEWEST_BLOCKS = 64  # blocks shrink, as far as a task, so that threads finish together
FOLLOWED_ROWS = 8  # with more rows than this at once, the CPU's own prefetcher falls behind
PREFETCH_BYTES = 2 * LINE_BYTES  # any further, and rows that share a cache set evict each other
NONTEMPORAL_TILES = 32  # a second non-temporal store to a line stalls: 1 tile in this many may


@dataclass(frozen=True)
class ReorderPlanner:
    conversion: Conversion
    target: Target
    may_bypass_cache: bool = False  # the caches cannot hold it all, and dst starts on a line

    @property
    def sizes(self) -> ElementSizes:
        return ElementSizes(self.conversion.src.numpy.itemsize, self.conversion.dst.numpy.itemsize)

    def moves(
        self, src: TensorView, dst: TensorView, scale_strides: Sequence[int] = ()
    ) -> Iterator[MoveBox]:
        """Kernels that between them write all of `dst`, its padding included, in any order."""
        if 0 in dst.shape:
            return
        for box in element_boxes(src.layout, dst.layout, scale_strides):
            for part, tile in self._tiled(box, self._tile(box)):
                yield self._move(src.buffer, dst.buffer, part, tile)
        zeros = ReorderPlanner(Conversion(src=dst.dtype, dst=dst.dtype), self.target)
        for box in padding_boxes(src.layout, dst.layout):
            run = [Dimension(dim.extent, 1, 1) for dim in box.dims[:1] if dim.dst == 1]
            for part, tile in zeros._tiled(box, zeros._tile(box, run)):
                yield zeros._move(None, dst.buffer, part, tile)

    def _tile(self, box: Box, dims: Sequence[Dimension] | None = None) -> ReorderTile:
        few = isinstance(box.volume, int) and box.volume <= FEW_ELEMENTS
        if few and not any(dim.padding for dim in box.dims):
            return ReorderTile()
        return choose_tile(box.dims if dims is None else dims, self.sizes, self.target)

    def _tiled(
        self, box: Box, tile: ReorderTile, first: int = 0
    ) -> Iterator[tuple[Box, ReorderTile]]:
        """Peel off the tails that an overlapping tile cannot cover.

        A tile can step back only along an extent that is provably at least as long as the tile, and
        not at all if it adds to the result.
        """
        steps = tile.steps(len(box.dims))
        for number in range(first, len(steps)):
            dim, step = box.dims[number], steps[number]
            tail = dim.extent % step
            may_step_back = at_most(step, dim.extent) and not self.conversion.carries
            if tail != 0 and not may_step_back:
                rest = box.resized(number, tail).advanced(dim, dim.extent - tail)
                yield from self._tiled(rest, tile.without(number), number + 1)
                box = box.resized(number, dim.extent - tail)
        if box.volume != 0:  # a tail may have been all of it
            yield box, tile

    def _move(self, src: Buffer | None, dst: Buffer, box: Box, tile: ReorderTile) -> MoveBox:
        dims, steps = box.dims, tile.steps(len(box.dims))
        nontemporal = self.may_bypass_cache and self._allows_nontemporal(box, tile)
        traffic = box.volume * sum(self.sizes)
        block = self._block(box, steps, nontemporal)
        counts = [ceil_div(dim.extent, size) for dim, size in zip(dims, block, strict=True)]
        blocks = product(counts)
        share = maximum(blocks * TASK_BYTES // traffic, 1)  # unknown sizes may turn out small

        # Loops follow the source: a load that misses holds the CPU up, and a store does not.
        walked = [n for n, dim in enumerate(dims) if dim.extent != steps[n]]
        walked.sort(key=lambda n: estimate(dims[n].src or dims[n].dst) * steps[n])
        loops = [BlockedLoop(n, Argument(block[n]), Argument(counts[n])) for n in walked]
        shared = [_shared(dim, n in walked) for n, dim in enumerate(dims)]
        while len(loops) < FEWEST_LOOPS:
            loops.append(BlockedLoop(len(shared), Argument(1), Argument(1)))
            shared.append(Dimension(Argument(1), Argument(0), Argument(0)))

        along_rows = any(span.dim in walked for span in tile.columns)
        return MoveBox(
            src=src,
            dst=dst,
            conversion=self.conversion,
            box=Box(tuple(shared), Argument(box.src), Argument(box.dst), Argument(box.scale)),
            tile=tile,
            loops=tuple(reversed(loops)),
            blocks=Argument(blocks),
            blocks_per_task=Argument(share),
            task_count=Argument(ceil_div(blocks, share)),
            nontemporal=nontemporal,
            prefetch=PREFETCH_BYTES if along_rows and tile.shape[0] > FOLLOWED_ROWS else 0,
        )

    def _block(self, box: Box, steps: Sequence[int], nontemporal: bool) -> list[Dim]:
        """The block that suits the guessed size, or one of a single task if the box turns out too
        small to have `FEWEST_BLOCKS` of those."""
        traffic, most = box.volume * sum(self.sizes), self.target.l2_bytes // 2
        least = min(TASK_BYTES, most)
        budget = min(max(round(estimate(traffic)) // FEWEST_BLOCKS, least), most)
        small, large = (
            choose_block(box.dims, steps, self.sizes, size, nontemporal) for size in (least, budget)
        )
        pairs = zip(large, small, strict=True)
        return [if_at_most(FEWEST_BLOCKS * budget, traffic, *pair) for pair in pairs]

    def _allows_nontemporal(self, box: Box, tile: ReorderTile) -> bool:
        """Whether every store is of whole, aligned lines, and few of them are written twice."""
        stored = dict(tile.run + tile.rows + (tile.columns if tile.method == "interleave" else ()))
        starts = [box.dst, prod(stored.values())]
        for number, step in enumerate(tile.steps(len(box.dims))):
            extent, stride = static(box.dims[number].extent), box.dims[number].dst
            if extent % step and extent < NONTEMPORAL_TILES * step:
                return False
            starts.append(stride * (extent - step if number in stored else 1))
        aligned = all(start * self.sizes.dst % LINE_BYTES == 0 for start in starts)
        return aligned and not self.conversion.carries


def _shared(dim: Dimension, walked: bool) -> Dimension:
    """The dimension with its numbers as arguments, but for strides that make the code simpler."""
    src, dst = (s if s in (0, 1) else Argument(s) for s in (dim.src, dim.dst))
    return dim._replace(extent=Argument(dim.extent) if walked else dim.extent, src=src, dst=dst)


def plan_reorder(src: TensorView, dst: TensorView, target: Target) -> Kernel:
    """Write every element of `dst`, its padding included. Number types change as in a cast."""
    if _pads_rows_of_any_length(src, dst):
        return _plan_as_loop_nest(src, dst, target)
    with suppress(Declined):
        moves = ReorderPlanner(Conversion(src=src.dtype, dst=dst.dtype), target).moves(src, dst)
        parts = tuple(islice(moves, MOST_PARTS + 1))
        if 0 < len(parts) <= MOST_PARTS:
            return parts[0] if len(parts) == 1 else MoveBoxes(parts)
    return _plan_as_loop_nest(src, dst, target)


def _pads_rows_of_any_length(src: TensorView, dst: TensorView) -> bool:
    """A loop nest masks the end of such a row, where tiles would move one element at a time."""
    axes = zip(dst.shape, src.layout.factors, dst.layout.factors, strict=True)
    return any(
        old[0].stride == new[-1].stride == 1 and at_most(SHORTEST_MASKED, new[-1].extent)
        for size, old, new in axes
        if not isinstance(size, int) and len(old) == 1 < len(new)
    )


def _plan_as_loop_nest(src: TensorView, dst: TensorView, target: Target) -> Kernel:
    indices: list[Index] = []
    at: list[Dim] = []
    offset = dst.layout.offset
    for factors in dst.layout.factors:
        at.append(0)
        for extent, stride in factors:
            indices.append(Index(extent))
            at[-1], offset = at[-1] * extent + indices[-1], offset + indices[-1] * stride
    to = Load.plain(dst.buffer, dst.dtype, offset)
    source = stored(src)
    value = source[tuple(at)] if dst.layout.padded_shape == dst.shape else source.get(tuple(at))
    return plan_loop_nest(indices, [Store(to, value)], target)

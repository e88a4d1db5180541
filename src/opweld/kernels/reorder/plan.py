"""From two layouts to the kernels that move one into the other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from opweld.jit.memory import LINE_BYTES
from opweld.jit.target import Target
from opweld.kernels.reorder.arithmetic import Arithmetic
from opweld.kernels.reorder.move import Loop, Move
from opweld.kernels.reorder.nodes import Box, Node, element_boxes, padding_boxes
from opweld.kernels.reorder.tiling import Sizes, Tile, choose_block, choose_tile
from opweld.tensor.dims import Argument, at_most, ceil_div, maximum, product, static
from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer, Place

FEW_ELEMENTS = 64  # a box this small goes one element at a time, in code that all such share
FEWEST_LOOPS = 3  # shallower nests get idle loops, and so share code
TASK_BYTES = 64 * 1024  # of traffic: a few microseconds, which hides the cost of taking a task
FEWEST_BLOCKS = 16  # blocks shrink, as far as a task, so that threads finish together
FOLLOWED_ROWS = 8  # with more rows than this at once, the CPU's own prefetcher falls behind
PREFETCH_BYTES = 2 * LINE_BYTES  # any further, and rows that share a cache set evict each other
STREAMED_TILES = 32  # streaming a line twice stalls, so only one tile in this many may overlap


@dataclass(frozen=True)
class Planner:
    arithmetic: Arithmetic
    target: Target
    may_stream: bool = False  # the caches cannot hold it all, and the result starts on a line

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.arithmetic.src.numpy.itemsize, self.arithmetic.dst.numpy.itemsize)

    def moves(self, src: Place, dst: Place, scale_strides: Sequence[int] = ()) -> Iterator[Move]:
        """Kernels that between them write all of `dst`, its padding included, in any order."""
        if 0 in dst.shape:
            return
        for box in element_boxes(src.layout, dst.layout, scale_strides):
            for part, tile in self._tiled(box, self._tile(box)):
                yield self._move(src.buffer, dst.buffer, part, tile)
        zeros = Planner(Arithmetic(dst.dtype, dst.dtype), self.target)
        for box in padding_boxes(src.layout, dst.layout):
            run = [Node(node.extent, 1, 1) for node in box.nodes[:1] if node.dst == 1]
            for part, tile in zeros._tiled(box, zeros._tile(box, run)):
                yield zeros._move(None, dst.buffer, part, tile)

    def _tile(self, box: Box, nodes: Sequence[Node] | None = None) -> Tile:
        few = isinstance(box.volume, int) and box.volume <= FEW_ELEMENTS
        if few and not any(node.padding for node in box.nodes):
            return Tile()
        return choose_tile(box.nodes if nodes is None else nodes, self.sizes, self.target)

    def _tiled(self, box: Box, tile: Tile, first: int = 0) -> Iterator[tuple[Box, Tile]]:
        """Peel off the tails that an overlapping tile cannot cover.

        A tile can step back only along an extent that is provably at least as long as the tile, and
        not at all if it adds to the result.
        """
        steps = tile.steps(len(box.nodes))
        for number in range(first, len(steps)):
            node, step = box.nodes[number], steps[number]
            tail = node.extent % step
            may_step_back = at_most(step, node.extent) and not self.arithmetic.carries
            if tail != 0 and not may_step_back:
                rest = box.resized(number, tail).advanced(node, node.extent - tail)
                yield from self._tiled(rest, tile.without(number), number + 1)
                box = box.resized(number, node.extent - tail)
        if box.volume != 0:  # a tail may have been all of it
            yield box, tile

    def _move(self, src: Buffer | None, dst: Buffer, box: Box, tile: Tile) -> Move:
        nodes, steps = box.nodes, tile.steps(len(box.nodes))
        streams = self.may_stream and self._can_stream(box, tile)
        traffic = box.volume * sum(self.sizes)
        budget = min(max(estimate(traffic) // FEWEST_BLOCKS, TASK_BYTES), self.target.l2_bytes // 2)
        block = choose_block(nodes, steps, self.sizes, budget, streams)
        counts = [ceil_div(node.extent, size) for node, size in zip(nodes, block, strict=True)]
        blocks = product(counts)
        share = maximum(blocks * TASK_BYTES // traffic, 1)  # unknown sizes may turn out small

        # Loops follow the source: a load that misses holds the CPU up, and a store does not.
        walked = [n for n, node in enumerate(nodes) if node.extent != steps[n]]
        walked.sort(key=lambda n: estimate(nodes[n].src or nodes[n].dst) * steps[n])
        loops = [Loop(n, Argument(block[n]), Argument(counts[n])) for n in walked]
        shared = [_shared(node, n in walked) for n, node in enumerate(nodes)]
        while len(loops) < FEWEST_LOOPS:
            loops.append(Loop(len(shared), Argument(1), Argument(1)))
            shared.append(Node(Argument(1), Argument(0), Argument(0)))

        along_rows = any(span.node in walked for span in tile.columns)
        return Move(
            src,
            dst,
            self.arithmetic,
            Box(tuple(shared), Argument(box.src), Argument(box.dst), Argument(box.scale)),
            tile,
            tuple(reversed(loops)),
            blocks=Argument(blocks),
            blocks_per_task=Argument(share),
            task_count=Argument(ceil_div(blocks, share)),
            streams=streams,
            prefetch=PREFETCH_BYTES if along_rows and tile.shape[0] > FOLLOWED_ROWS else 0,
        )

    def _can_stream(self, box: Box, tile: Tile) -> bool:
        """Whether every store is of whole, aligned lines, and few of them are written twice."""
        stored = dict(tile.run + tile.rows + (tile.columns if tile.method == "interleave" else ()))
        starts = [box.dst, prod(stored.values())]
        for number, step in enumerate(tile.steps(len(box.nodes))):
            extent, stride = static(box.nodes[number].extent), box.nodes[number].dst
            if extent % step and extent < STREAMED_TILES * step:
                return False
            starts.append(stride * (extent - step if number in stored else 1))
        aligned = all(start * self.sizes.dst % LINE_BYTES == 0 for start in starts)
        return aligned and not self.arithmetic.carries


def _shared(node: Node, walked: bool) -> Node:
    """The node with its numbers as arguments, but for strides that make the code simpler."""
    src, dst = (s if s in (0, 1) else Argument(s) for s in (node.src, node.dst))
    return node._replace(extent=Argument(node.extent) if walked else node.extent, src=src, dst=dst)

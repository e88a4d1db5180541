"""How a contraction is cut up: into register tiles, cache blocks and tasks.

None of this changes a result. Every sum is added up in the order of K, whatever the blocks.
"""

from dataclasses import dataclass

from opweld.jit.target import Target
from opweld.kernels.brgemm import UNROLL, cycles, tallest
from opweld.tensor.dims import Dim, estimate

MOST_VECTORS = 8
DEEPEST = 1024  # K in one pass: beyond it, a block that fits L2 gets too narrow to reuse `a`
L2_SHARE = 4  # a block of `b` takes this part of L2, beside the next block and the passing rows
TILES_PER_PASS = 12  # a task with several passes reads its panels from L3, which takes rows to pay
TASK_PRODUCTS = 1 << 20  # multiply-adds: some 20 microseconds
FEWEST_PRODUCTS = 1 << 16  # a task with fewer is not worth handing to another thread
TASKS_PER_THREAD = 4  # at least, so that a slow thread can be helped


@dataclass(frozen=True)
class Tiling:
    height: int  # rows of a register tile
    width: int  # its columns, and those of a panel
    lanes: int
    segment: int  # the longest stretch of the innermost sum that is done in one go
    segments: int  # in one pass over K
    tiles: int  # row tiles in a task
    panels: int  # in a task
    by_columns: bool  # neighbouring tasks share their panels rather than their rows

    def heights(self, rows: Dim) -> list[int]:
        """Rows are spread evenly over tiles, so 49 makes tiles of 6 and 5, never one of 1."""
        if not isinstance(rows, int):
            return list(range(self.height, max(self.height - 3, 0), -1))
        tiles = max(-(-rows // self.height), 1)
        return list(dict.fromkeys([-(-rows // tiles), rows // tiles]))

    def __str__(self) -> str:
        block = f"{self.tiles * self.height}x{self.panels * self.width}"
        return (
            f"tile {self.height}x{self.width}, task {block}, K block {self.segment * self.segments}"
        )


def plan_tiling(
    batch: Dim, rows: Dim, columns: Dim, taps: Dim, run: Dim, target: Target, threads: int
) -> Tiling:
    count, m, n = (max(estimate(size), 1) for size in (batch, rows, columns))
    height, vectors = _register_tile(m if isinstance(rows, int) else None, n, target)
    width = vectors * target.lanes
    segment, segments = _passes(taps, run)
    depth = max(estimate(taps * run), 1)
    block_depth = min(depth, segment * segments)
    all_tiles, all_panels = -(-m // height), -(-n // width)
    panels = _clamp(target.l2_bytes // L2_SHARE // (4 * block_depth * width), all_panels)
    products = (
        count * m * n * depth // (threads * TASKS_PER_THREAD) if threads > 1 else TASK_PRODUCTS
    )
    products = max(min(products, TASK_PRODUCTS), FEWEST_PRODUCTS)
    if isinstance(rows, int) and all_tiles == 1:
        panels = _clamp(products // (height * width * depth), panels)
    tiles = max(products // (height * width * panels * block_depth), 1)
    if depth > block_depth:
        tiles = max(tiles, TILES_PER_PASS)
    # Threads each read their own part of one operand, and all of the other.
    by_columns = n * depth * 4 > target.l2_bytes // 2 and (n > m / 4 or not isinstance(rows, int))
    return Tiling(height, width, target.lanes, segment, segments, tiles, panels, by_columns)


def _register_tile(rows: int | None, columns: int, target: Target) -> tuple[int, int]:
    """The height and the vectors of the tile that covers the result in the fewest cycles."""

    def height(vectors: int) -> int:
        return min(tallest(vectors, target), rows or MOST_VECTORS)

    def cost(vectors: int) -> tuple[float, float]:
        whole, rest = divmod(-(-columns // target.lanes), vectors)
        tiles = -(-(rows or 840) // height(vectors))
        tall = -(-(rows or 840) * 8 // tiles) / 8
        time = whole * cycles(tall, vectors) + (cycles(tall, rest) if rest else 0)
        # Among equals, the fewest loads for each product. Those of `b` come from further away.
        loads = (height(vectors) + 2.01 * vectors) / (height(vectors) * vectors)
        return round(tiles * time / (rows or 840), 1), loads

    usable = [v for v in range(1, MOST_VECTORS + 1) if tallest(v, target) > 0]
    vectors = min(usable, key=cost)
    return height(vectors), vectors


def _passes(taps: Dim, run: Dim) -> tuple[int, int]:
    """Near-equal blocks of K: whole taps if they are short, and otherwise pieces of one."""
    if not isinstance(run, int):
        return DEEPEST, 1
    pieces = max(-(-run // DEEPEST), 1)
    if pieces > 1:
        return -(-run // (pieces * UNROLL)) * UNROLL, 1
    most, count = DEEPEST // max(run, 1), max(estimate(taps), 1)
    return max(run, 1), -(-count // -(-count // most))


def _clamp(value: int, most: int) -> int:
    return max(1, min(value, most))

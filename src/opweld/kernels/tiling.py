"""How a contraction is cut up: into register tiles, cache blocks and tasks.

None of this changes a result. Every sum is added up in the order of K, whatever the blocks.
"""

from dataclasses import dataclass

from opweld.jit.target import Target
from opweld.kernels.brgemm import UNROLL, Dot, cycles, tallest
from opweld.kernels.decoding import NIBBLES
from opweld.tensor.dims import Dim, at_most
from opweld.tensor.estimates import estimate

MOST_VECTORS = 8
DECODED_VECTORS = 3  # each also holds its codes, its scale and its zero point
MANY_ROWS = 840  # stands for an unknown count: every height divides it
B_LOAD_COST = 2.01  # against a load of `a`; just enough to prefer 6x2 to 4x3
L2_CYCLES = 2  # for a vector of `b`, whose panels do not stay in L1 from one row tile to the next
DEEPEST = 1024  # K in one pass: beyond it, a block that fits L2 gets too narrow to reuse `a`
L2_SHARE = 4  # a block of `b` takes this part of L2, beside the next block and the passing rows
TILES_PER_PASS = 12  # a task with several passes reads its panels from L3, which takes rows to pay
FEW_TILES = 2  # of rows each decode compressed weights for themselves; more share a decoded block
TILES_PER_DECODING = 24  # share one, which then costs a few percent
TASK_PRODUCTS = 1 << 20  # multiply-adds: some 20 microseconds
FEWEST_PRODUCTS = 1 << 16  # a task with fewer is not worth handing to another thread
TASKS_PER_THREAD = 4  # at least, so that a slow thread can be helped
OVERLAP = 90  # one row in this many may be done twice, which halves the code
# Weights that are read once come from memory half as fast again in four streams as in one, since
# the CPU's prefetcher runs only so far ahead in each.
STREAMS = UNROLL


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
    streams: int  # parts of `b`, far apart, that hold the steps of K in turns

    def heights(self, rows: Dim) -> list[int]:
        """Rows are spread evenly over tiles, so 49 makes tiles of 6 and 5, never one of 1."""
        if not isinstance(rows, int):
            return list(range(self.height, max(self.height - 3, 0), -1))
        if self.overlaps(rows):
            return [self.height]
        tiles = max(-(-rows // self.height), 1)
        return list(dict.fromkeys([-(-rows // tiles), rows // tiles]))

    def overlaps(self, rows: Dim) -> bool:
        """Whether the last tile repeats some rows, so few that a second height is not worth it."""
        return isinstance(rows, int) and -rows % self.height * OVERLAP <= rows

    def __str__(self) -> str:
        block = f"{self.tiles * self.height}x{self.panels * self.width}"
        return (
            f"tile {self.height}x{self.width}, task {block}, K block {self.segment * self.segments}"
        )


@dataclass(frozen=True)
class Sizes:
    """Of a contraction. `run` counts the steps of the innermost sum."""

    batch: Dim
    rows: Dim
    columns: Dim
    taps: Dim
    run: Dim
    step_bytes: float  # of `b`, for one step of one column
    decoded: bool
    streamable: bool  # the sum runs along one axis of `b`, of a known length, in whole bytes


def plan_tiling(sizes: Sizes, dot: Dot, target: Target, threads: int) -> Tiling:
    count, m, n = map(_about, (sizes.batch, sizes.rows, sizes.columns))
    known_rows = m if isinstance(sizes.rows, int) else None
    most_vectors = DECODED_VECTORS if sizes.decoded else MOST_VECTORS
    height, vectors = _register_tile(known_rows, n, most_vectors, dot.spare + sizes.decoded, target)
    width, depth = vectors * target.lanes, _about(sizes.taps * sizes.run)
    one_tile = known_rows is not None and m <= height
    segment, segments = _passes(sizes.taps, sizes.run, one_tile)
    block_depth = min(depth, segment * segments)
    shared = sizes.decoded and not (known_rows and m <= FEW_TILES * height)
    panel_bytes = (4 if shared else sizes.step_bytes) * block_depth * width
    panels = _clamp(int(target.l2_bytes / L2_SHARE / panel_bytes), -(-n // width))
    # The most register tiles that a task may have, if every thread is to get a few tasks.
    whole, tile = count * m * n * depth, height * width * depth
    fair = (
        max(whole // (threads * TASKS_PER_THREAD) if threads > 1 else whole, FEWEST_PRODUCTS)
        // tile
    )
    if one_tile:
        panels = _clamp(TASK_PRODUCTS // tile, panels)
    tiles = max(TASK_PRODUCTS // (height * width * panels * block_depth), 1)
    if depth > block_depth:
        tiles = max(tiles, TILES_PER_PASS)
    if shared:  # so the rows choose first
        tiles = max(tiles, TILES_PER_DECODING)
        panels = _clamp(fair // min(tiles, -(-m // height)), panels)
    else:
        panels = _clamp(fair, panels)
        tiles = _clamp(fair // panels, tiles)
    # Threads each read their own part of one operand, and all of the other.
    large = count * n * depth * sizes.step_bytes > target.l2_bytes / 2
    by_columns = large and (n > m / 4 or not known_rows)
    # A last segment has a run-time length, and its odd steps could not tell their streams.
    whole_turns = at_most(sizes.run, segment) or sizes.run % STREAMS == 0
    streamed = by_columns and sizes.streamable and whole_turns and (one_tile or not known_rows)
    blocks = segment, segments, tiles, panels
    return Tiling(height, width, target.lanes, *blocks, by_columns, STREAMS if streamed else 1)


def _register_tile(
    rows: int | None, columns: int, most_vectors: int, spare: int, target: Target
) -> tuple[int, int]:
    """The height and the vectors of the tile that covers the result in the fewest cycles."""
    count = rows or MANY_ROWS

    def height(vectors: int) -> int:
        return min(tallest(vectors, target, spare), count)

    def cost(vectors: int) -> tuple[float, float]:
        whole, rest = divmod(-(-columns // target.lanes), vectors)
        tiles = -(-count // height(vectors))
        fetch = L2_CYCLES if tiles > 1 else 0
        full, last = (max(cycles(count / tiles, n), fetch * n) for n in (vectors, rest))
        time = whole * full + (last if rest else 0)
        # Among equals, the fewest loads for each product. Those of `b` come from further away.
        loads = (height(vectors) + B_LOAD_COST * vectors) / (height(vectors) * vectors)
        return round(tiles * time / count, 1), loads

    vectors = min((v for v in range(1, most_vectors + 1) if height(v) > 0), key=cost)
    return height(vectors), vectors


def _passes(taps: Dim, run: Dim, one_tile: bool) -> tuple[int, int]:
    """Near-equal blocks of K: whole taps if they are short, and otherwise pieces of one."""
    if not isinstance(run, int):
        return DEEPEST, 1
    if one_tile:  # `b` is read once, so there is nothing to keep in cache
        return max(run, 1), _about(taps)
    pieces = max(-(-run // DEEPEST), 1)
    if pieces > 1:
        return -(-run // (pieces * NIBBLES)) * NIBBLES, 1
    most, count = DEEPEST // max(run, 1), _about(taps)
    return max(run, 1), -(-count // -(-count // most))


def _about(size: Dim) -> int:
    """A guess, for choosing block sizes. The kernel covers any extent with blocks of any size."""
    return max(round(estimate(size)), 1)


def _clamp(value: int, most: int) -> int:
    return max(1, min(value, most))

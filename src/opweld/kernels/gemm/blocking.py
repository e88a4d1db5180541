"""Register blocking, cache blocking and the division into tasks, with BLIS's names.

    mr x nr   the register tile, which the micro-kernel computes
    kc        the most steps of K in one segment; a K block is one or more segments
    a task    some row tiles times some panels of B, a panel being nr columns by all of K

The kernel covers any extent with blocks of any size. The tile and the K block shape its code, so
they are chosen with unknown sizes guessed. A task's size is a `Dim`, and follows the real sizes.
Neither the tiles nor the tasks change a result: every sum is added up in the order of K.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from opweld.jit.target import Target
from opweld.kernels.common import as_argument, if_at_most
from opweld.kernels.microkernel.brgemm import LATENCY, UNROLL, cycles, tallest
from opweld.tensor.dims import Dim, at_most, ceil_div, maximum, minimum, terms_of
from opweld.tensor.estimates import estimate

MANY_ROWS = 840  # stands for an unknown M: every mr divides it
B_LOAD_COST = 2.01  # against a load of A. The .01 breaks the tie between 6x2 and 4x3 for 6x2
VECTORS_OF_ANY_N = 2  # at most, in a tile, so that a partial panel wastes under one vector
L2_CYCLES = 2  # to load a vector of B, whose panels do not stay in L1 from one row tile to the next
MAX_KC = 1024  # beyond it, a block of B that fits L2 has too few columns to reuse A
LONG_K = 1 << 14  # steps: one chain of more additions in f32 can lose over 1e-4 of the sum
# With up to so many, a tile waits for its rows of A, since the CPU does not foresee so many short
# streams. With more, prefetching them again for each panel costs more than it saves.
NARROW_PANELS = 2
L2_SHARE = 4  # a block of B takes 1/4 of L2, beside the next block and the passing rows of A
TILES_PER_FETCH = 12  # where each task fetches its panels from L3, this many row tiles amortise it
FEW_TILES = 2  # up to this many row tiles each dequantise in registers; more share a block
TILES_PER_DEQUANTIZING = 24  # with this many sharing a block, dequantising costs a few percent
TASK_PRODUCTS = 1 << 20  # multiply-adds in a task: some 20 microseconds
FEWEST_PRODUCTS = 1 << 16  # a task with fewer is not worth handing to another thread
TASKS_PER_THREAD = 4  # at least, so that work stealing can make up for a slow thread
FEW_THREADS = 4  # more get twice the tasks each, since a step waits for the slowest of them all
ROWS_AT_FULL_SPEED = 4  # with fewer, a product takes as long as loading its weight does
SPARE_HEIGHTS = 2  # each saves at most a few rows of a product, and costs as much code again
OVERLAP = 90  # one row in this many may be computed twice, if that spares a second tile height
# Weights that are read once come from memory 1.5 times as fast in four streams as in one, since
# the CPU's prefetcher runs only so far ahead in each.
STREAMS = UNROLL


@dataclass(frozen=True, kw_only=True)
class GemmShape:
    """K is `taps` runs of `run` steps. A step is what one dot-product instruction takes."""

    batch: Dim
    m: Dim
    n: Dim
    taps: Dim
    run: Dim
    is_k_one_axis: bool  # of B, as in a matmul
    has_many_rows: bool = False  # though their number is unknown


@dataclass(frozen=True, kw_only=True)
class WeightTraits:
    """What blocking needs to know of a weight format."""

    step_bytes: float  # of packed B, for one step of one column
    spare_registers: int  # that the format needs beside the tile
    max_vectors: int = 8  # in a row of the tile
    k_granule: int = 2 * UNROLL  # a run is cut only at multiples of this; `STREAMS` divides it
    allows_streams: bool = True
    needs_streams: bool = False  # whatever the shape; each run is then a multiple of `STREAMS`
    least_products: int = FEWEST_PRODUCTS  # in a task
    allows_wide_panels: bool = False  # B may be stored in panels that are several tiles wide
    # For a format that many rows read from a block dequantised into scratch: its `step_bytes`.
    dequantized_step_bytes: float | None = None


class Packing(NamedTuple):
    """What the layout of packed B depends on."""

    width: int  # columns in a stored panel
    streams: int


@dataclass(frozen=True, kw_only=True)
class Blocking:
    mr: int
    nr: int
    lanes: int
    kc: int
    segments_per_block: int
    sums_by_block: bool  # each K block is summed from zero, and then added to the earlier ones
    tiles_per_task: Dim  # row tiles
    panels_per_task: Dim
    tasks_share_b: bool  # consecutive tasks share their panels of B, rather than their rows of A
    prefetches_a: bool
    streams: int  # B is stored in this many distant parts, which hold the steps of K in turns
    spare_heights: int  # tiles below mr that get code of their own, if M is unknown
    abreast: int  # panels stored side by side: 1, unless B was packed for a wider tile

    @property
    def packing(self) -> Packing:
        return Packing(self.abreast * self.nr, self.streams)

    def heights(self, m: Dim) -> list[int]:
        """The tile heights to generate code for. Rows are spread evenly over the tiles, so 49
        rows make tiles of 6 and 5, never one of 1."""
        if not isinstance(m, int):
            return list(range(self.mr, max(self.mr - 1 - self.spare_heights, 0), -1))
        if self.overlaps(m):
            return [self.mr]
        tiles = max(-(-m // self.mr), 1)
        return list(dict.fromkeys([-(-m // tiles), m // tiles]))

    def overlaps(self, m: Dim) -> bool:
        """Whether the last tile steps back to end with the last row. That needs a known M, which
        by this rule is either whole tiles or more than `OVERLAP` rows."""
        return isinstance(m, int) and -m % self.mr * OVERLAP <= m

    def __str__(self) -> str:
        rows, columns = self.tiles_per_task * self.mr, self.panels_per_task * self.nr
        is_known = isinstance(rows, int) and isinstance(columns, int)
        task = f"{rows}x{columns}" if is_known else "sized at run time"
        return f"tile {self.mr}x{self.nr}, task {task}, K block {self.kc * self.segments_per_block}"


class _Guess(NamedTuple):
    """A shape with its unknown sizes guessed. `k` counts steps."""

    batch: int
    m: int
    n: int
    k: int
    is_m_known: bool
    is_n_known: bool
    may_be_one_tile: bool

    def is_b_large(self, weights: WeightTraits, target: Target) -> bool:
        return self.batch * self.n * self.k * weights.step_bytes > target.l2_bytes / 2


def plan_blocking(
    shape: GemmShape,
    weights: WeightTraits,
    target: Target,
    threads: int,
    given: Packing | None = None,
) -> Blocking:
    """Choose the register tile, then the K blocks, then the tasks, and last their order.

    A packing is `given` if another program holds B that way.
    """
    guess = _Guess(
        batch=_about(shape.batch),
        m=_about(shape.m),
        n=_about(shape.n),
        k=_about(shape.taps * shape.run),
        is_m_known=isinstance(shape.m, int),
        is_n_known=isinstance(shape.n, int),
        may_be_one_tile=not (isinstance(shape.m, int) or shape.has_many_rows),
    )
    mr, nr = _register_tile(guess, weights, target, threads, given)
    is_one_tile = guess.is_m_known and guess.m <= mr
    may_be_long = not at_most(shape.taps * shape.run, LONG_K)
    kc, segments = _k_blocks(shape, weights, is_one_tile and not may_be_long)
    if (
        given
        and given.streams > 1
        and not weights.needs_streams
        and not _can_use_streams(shape, kc)
    ):
        kc, segments = _k_blocks(shape, weights, is_b_read_once=True)  # which leaves runs whole

    # Each thread reads its own part of one operand, and all of the other. So share out a large B,
    # unless A is far larger and a task's rows of it stay in L2, as they do with one K block.
    is_b_large = guess.is_b_large(weights, target)
    keeps_a = guess.is_m_known and guess.n <= guess.m / 4 and guess.k <= kc * segments
    tasks_share_b = is_b_large and not keeps_a
    least_tiles = if_at_most(4 * shape.n, shape.m, TILES_PER_FETCH, 1) if is_b_large else 1
    tiles, panels = _task_size(
        shape, (mr, nr), kc * segments, least_tiles, weights, target, threads
    )
    is_b_read_once = is_one_tile or not guess.is_m_known
    wants_streams = given.streams > 1 if given else tasks_share_b and is_b_read_once
    has_streams = wants_streams and weights.allows_streams and _can_use_streams(shape, kc)
    has_streams |= weights.needs_streams
    a_bytes = guess.batch * guess.m * guess.k * 4  # a step takes a word
    is_a_large = a_bytes > target.l2_bytes or not guess.is_m_known
    return Blocking(
        mr=mr,
        nr=nr,
        lanes=target.lanes,
        kc=kc,
        segments_per_block=segments,
        sums_by_block=may_be_long,
        tiles_per_task=as_argument(tiles),
        panels_per_task=as_argument(panels),
        tasks_share_b=tasks_share_b,
        prefetches_a=is_a_large and guess.n <= NARROW_PANELS * nr,
        streams=STREAMS if has_streams else 1,
        spare_heights=0 if shape.has_many_rows or _comes_in_hundreds(shape.m) else SPARE_HEIGHTS,
        abreast=given.width // nr if given else 1,
    )


def _register_tile(
    guess: _Guess, weights: WeightTraits, target: Target, threads: int, given: Packing | None
) -> tuple[int, int]:
    """The mr and nr that cover the result in the fewest cycles, with all threads at work."""
    is_b_large = guess.is_b_large(weights, target)
    rows = guess.m if guess.is_m_known else MANY_ROWS

    def height(vectors: int) -> int:
        return min(tallest(vectors, target, weights.spare_registers), rows)

    def cost(vectors: int) -> tuple[float, float]:
        whole, rest = divmod(-(-guess.n // target.lanes), vectors)
        tiles = -(-rows // height(vectors))
        near = L2_CYCLES if tiles > 1 else 0
        fetch = near + (LATENCY - near) / tiles * is_b_large  # the first tile waits for memory
        full, last = (max(cycles(rows / tiles, n), fetch * n) for n in (vectors, rest))
        time = whole * full + (last if rest else 0)
        if is_b_large and (tiles == 1 or guess.may_be_one_tile):  # then a task is a whole panel
            panels = guess.batch * (whole + bool(rest))
            idling = round(-panels % threads / panels, 1)
            time *= 1 + (idling if tiles == 1 else idling / 2 * (threads > FEW_THREADS))
        # Among equals, the fewest loads for each product. Those of B come from further away.
        loads = (height(vectors) + B_LOAD_COST * vectors) / (height(vectors) * vectors)
        return round(tiles * time / rows, 1), loads

    def fits(vectors: int) -> bool:
        """The tile fits the registers, and a given panel is a whole number of tiles wide."""
        abreast, rest = divmod(given.width, vectors * target.lanes) if given else (1, 0)
        return height(vectors) > 0 and rest == 0 and (abreast == 1 or weights.allows_wide_panels)

    most = weights.max_vectors if guess.is_n_known or given else VECTORS_OF_ANY_N
    if guess.is_n_known and not given:
        most = min(most, -(-guess.n // target.lanes))  # a wider panel would only hold more zeros
    vectors = min(filter(fits, range(1, min(most, weights.max_vectors) + 1)), key=cost)
    return height(vectors), vectors * target.lanes


def _k_blocks(shape: GemmShape, weights: WeightTraits, is_b_read_once: bool) -> tuple[int, int]:
    """kc and the segments in a K block, for near-equal blocks: several whole runs if they are
    short, and otherwise one piece of a run."""
    if not isinstance(shape.run, int):
        return MAX_KC, 1
    run, taps = max(shape.run, 1), _about(shape.taps)
    if is_b_read_once:  # so there is nothing to keep in cache
        return run, taps
    if run > MAX_KC:
        pieces = -(-run // MAX_KC)
        return -(-run // (pieces * weights.k_granule)) * weights.k_granule, 1
    blocks = -(-taps // (MAX_KC // run))
    return run, -(-taps // blocks)


def _task_size(
    shape: GemmShape,
    tile: tuple[int, int],
    most_steps: int,
    least_tiles: Dim,
    weights: WeightTraits,
    target: Target,
    threads: int,
) -> tuple[Dim, Dim]:
    """The row tiles and the panels in a task. A K block has at most `most_steps`."""
    (mr, nr), sizes = tile, (shape.batch, shape.m, shape.n, shape.taps * shape.run)
    batch, m, n, k = (maximum(size, 1) for size in sizes)
    k_block, tile_size = minimum(k, most_steps), minimum(m, mr) * nr

    def for_cache(step_bytes: float) -> tuple[Dim, Dim]:
        """A block of B stays in L2, and a task is `TASK_PRODUCTS` of work."""
        steps_in_l2 = int(target.l2_bytes / L2_SHARE / (step_bytes * nr))
        panels = _clamp(steps_in_l2 // k_block, ceil_div(n, nr))
        panels = if_at_most(m, mr, _clamp(TASK_PRODUCTS // (tile_size * k), panels), panels)
        tiles = TASK_PRODUCTS // (mr * nr) // k_block // panels
        return maximum(tiles, if_at_most(k, most_steps, least_tiles, TILES_PER_FETCH)), panels

    # What the threads allow: `most` register tiles in a task leave each thread a few tasks.
    tasks = threads * TASKS_PER_THREAD * (2 if threads > FEW_THREADS else 1) if threads > 1 else 1
    least = weights.least_products * minimum(m, ROWS_AT_FULL_SPEED) // ROWS_AT_FULL_SPEED
    most = maximum(batch * m * n * k // tasks, least) // (tile_size * k)
    tiles, panels = for_cache(weights.step_bytes)
    panels = _clamp(most, panels)
    tiles = _clamp(most // panels, tiles)
    if weights.dequantized_step_bytes is None:
        return tiles, panels

    # Many rows share a dequantised block. Fix M for each task first, so that it is amortised.
    sharing, shared = for_cache(weights.dequantized_step_bytes)
    sharing = maximum(sharing, TILES_PER_DEQUANTIZING)
    shared = _clamp(most // minimum(sharing, ceil_div(m, mr)), shared)
    few_rows = FEW_TILES * mr
    return if_at_most(m, few_rows, tiles, sharing), if_at_most(m, few_rows, panels, shared)


def _can_use_streams(shape: GemmShape, kc: int) -> bool:
    """Whether K can be dealt out to streams: each step must know its stream while tracing, which
    the leftover steps of a last segment, whose length is found at run time, would not."""
    is_known = shape.is_k_one_axis and isinstance(shape.run, int)
    return is_known and (at_most(shape.run, kc) or shape.run % STREAMS == 0)


def _comes_in_hundreds(rows: Dim) -> bool:
    """As with a free batch of long sequences, where a few rows more are under 1% of the work."""
    return math.gcd(*terms_of(rows).values()) >= SPARE_HEIGHTS * OVERLAP


def _about(size: Dim) -> int:
    return max(round(estimate(size)), 1)


def _clamp(value: Dim, most: Dim) -> Dim:
    return maximum(minimum(value, most), 1)

"""Keep exact the integer instruction that can saturate.

Without VNNI, x86's shortest way to multiply bytes first adds two products in 16 bits. That cannot
overflow while the two weights sum to at most 128 in size, and trained weights rarely sum to more.
Where a pair does, the vector that holds it keeps half of each weight. The other halves are the
surplus: a short list of further steps, which the kernel adds after the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from opweld.jit.control import loop
from opweld.jit.memory import Pointer
from opweld.jit.values import Int
from opweld.kernels.brgemm import Strip, Tile
from opweld.runtime.kernel import Frame
from opweld.tensor.dims import unflatten
from opweld.tensor.dtypes import Array, s8, s32, s64
from opweld.tensor.memory import Buffer, Place

DEPTH = 4  # weights of one column in a step
SAFE_SUM = 128  # times 255, it still fits 16 bits
WORTHWHILE = 0.25  # of the vectors; with more in the surplus, widening to 16 bits is as fast
SAMPLED_COLUMNS = 128

Move: TypeAlias = tuple[Int, Int]  # the extent of an index of the sum, and its stride in `a`


@dataclass(frozen=True)
class Surplus:
    bounds: Buffer  # where the list of each vector of columns begins
    steps: Buffer  # which step of K each entry belongs to
    weights: Buffer

    def add_products(
        self, sums: Tile, frame: Frame, first: Int, rows: Sequence[Pointer], moves: Sequence[Move]
    ) -> None:
        """`first` is the number of the tile's first vector of columns, over all batches."""
        for vector, lanes in enumerate(sums.columns):
            bounds = frame.pointer(self.bounds, s32) + first + vector
            with loop(bounds[0].to(s64), bounds[1].to(s64)) as entry:
                step = frame.pointer(self.steps, s32)[entry].to(s64)
                at = unflatten(step, [extent for extent, _ in moves])
                shift = sum(i * stride for i, (_, stride) in zip(at, moves, strict=True))
                weights = frame.pointer(self.weights, s8) + entry * (lanes * DEPTH)
                a, b = Strip([row + shift for row in rows], 0), Strip([weights], 0)
                sums.column(vector).add_products(a, b, 1)


def is_rare(weights: Array, lanes: int) -> bool:
    """Whether few vectors of these weights, whose axes end with (K, column), need a surplus."""
    return bool(weights.size and _risky(weights[..., :SAMPLED_COLUMNS], lanes).mean() < WORTHWHILE)


def split(b: Place, batch_axes: int, lanes: int) -> tuple[Place, Surplus | None]:
    """Weights that cannot saturate, and what they lack. `b` is (*batch, *summed, column)."""
    weights = b.array
    assert weights is not None
    risky = _risky(weights, lanes)
    if not risky.any():
        return b, None
    kept = _in_steps(weights, lanes)
    batches = int(np.prod(weights.shape[:batch_axes]))
    steps = kept.reshape(batches, -1, *kept.shape[-3:]).transpose(0, 3, 1, 4, 2)
    chosen = risky.reshape(batches, -1, risky.shape[-1]).transpose(0, 2, 1)  # batch, vector, step
    halves = steps[chosen] >> 1
    steps[chosen] -= halves
    bounds = np.concatenate([[0], chosen.sum(-1).ravel().cumsum()])
    tables = bounds.astype(np.int32), chosen.nonzero()[-1].astype(np.int32), halves.ravel()
    depth, columns = weights.shape[-2:]
    kept = kept.reshape(*weights.shape[:-2], -1, kept.shape[-2] * lanes)[..., :depth, :columns]
    return Place.constant(kept), Surplus(*(Place.constant(table).buffer for table in tables))


def _risky(weights: Array, lanes: int) -> Array:
    """For each step and vector."""
    first, second = weights[..., 0:-1:2, :], weights[..., 1::2, :]
    pairs = np.abs(np.add(first, second, dtype=np.int16)) > SAFE_SUM
    depth, columns = weights.shape[-2:]
    padded = np.zeros(
        (*pairs.shape[:-2], -(-depth // DEPTH) * 2, -(-columns // lanes) * lanes), bool
    )
    padded[..., : depth // 2, :columns] = pairs
    steps = padded[..., 0::2, :] | padded[..., 1::2, :]
    return np.asarray(steps.reshape(*steps.shape[:-1], -1, lanes).any(-1))


def _in_steps(weights: Array, lanes: int) -> Array:
    """A copy with the axes (..., step, member, vector, lane), padded with zeros."""
    *outer, depth, columns = weights.shape
    steps, vectors = -(-depth // DEPTH), -(-columns // lanes)
    padded = np.zeros((*outer, steps * DEPTH, vectors * lanes), np.int8)
    padded[..., :depth, :columns] = weights
    return padded.reshape(*outer, steps, DEPTH, vectors, lanes)

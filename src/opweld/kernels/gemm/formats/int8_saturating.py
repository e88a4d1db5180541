"""int8 GEMM on x86 without VNNI: `vpmaddubsw`, with a fix-up that keeps it from saturating.

That instruction adds two u8 x s8 products in 16 bits. They cannot overflow while the two weights
sum to at most 128 in magnitude, and trained weights rarely sum to more. A vector of weights that
holds such an outlier pair is split into two halves. One stays in the packed panel. The other goes
on a short list of extra steps, which the kernel adds to the same accumulators:

    sums += A @ packed                              as in any GEMM
    for each vector of columns:
        for each entry in its list of outliers:
            sums[:, vector] += A[:, entry.step] @ entry.weights
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opweld.formula.expr import Expr
from opweld.jit.control import loop, when
from opweld.jit.target import Target
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.formats.int8 import Int8Format, are_int8
from opweld.kernels.gemm.pack_b import PackedB
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.task import GemmSpace, GemmTask, TileAt
from opweld.kernels.microkernel.brgemm import Strip, Tile
from opweld.kernels.microkernel.dots import SATURATING_DOT, Int16Dot, integer_dot
from opweld.tensor.dims import ceil_div, unflatten
from opweld.tensor.dtypes import Array, s8, s32, s64
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView

DEPTH = SATURATING_DOT.depth  # weights of one column in a step
SAFE_SUM = 128  # times 255, it still fits 16 bits
MOST_OUTLIERS = 0.25  # as a share of the vectors; with more, widening to 16 bits is as fast
SAMPLED_COLUMNS = 128  # enough to judge that share


@dataclass(frozen=True)
class OutlierWeights:
    """A sparse matrix in CSR form, with a row for each vector of columns of each batch."""

    row_starts: Buffer
    steps: Buffer  # which step of K each entry belongs to
    weights: Buffer


@dataclass(frozen=True, kw_only=True)
class SaturatingInt8Format(Int8Format):
    outliers: OutlierWeights | None = None  # set by `pack`, if there are any

    @property
    def speed_over_int16(self) -> float:
        return 1.25

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        """The weights must be constant, since they are split while compiling."""
        has_no_vnni = isinstance(integer_dot(s8, target), Int16Dot) and target.lanes >= 8
        if not (has_no_vnni and b.quantized and b.quantized.codes.dtype is s8):
            return None
        if not are_int8(spec, a, b) or spec.merges_inner_sums(DEPTH):
            return None
        weights = spec.b_matrices(b.quantized.codes).array
        if weights is None or not weights.size:
            return None
        share = _has_outliers(weights[..., :SAMPLED_COLUMNS], target.lanes).mean()
        return cls(dot=SATURATING_DOT) if share < MOST_OUTLIERS else None

    def pack(
        self, b: TensorView, parameters: Sequence[Expr], space: GemmSpace, context: PlanContext
    ) -> tuple[PackedB, Self]:
        safe, outliers = _split(b, len(space.batch), space.blocking.lanes)
        packed, _ = super().pack(safe, parameters, space, context)
        return packed, replace(self, outliers=outliers)

    def accumulate(self, task: GemmTask, tile: TileAt, sums: Tile) -> None:
        super().accumulate(task, tile, sums)
        if self.outliers:
            with when(task.space.k_blocks == 1 or tile.k_block.equals(0)):
                _add_outliers(self.outliers, task, tile, sums)


def _add_outliers(outliers: OutlierWeights, task: GemmTask, tile: TileAt, sums: Tile) -> None:
    """For all of K at once."""
    space, frame, lanes = task.space, task.scope.frame, task.blocking.lanes
    batch = Layout([index.extent for index in space.batch], s8).locate(space.batch)
    first = task.scope.position(batch * ceil_div(space.column.extent, lanes))
    first += tile.panel * (task.blocking.nr // lanes)
    rows, strides = task.a_rows(tile), task.a_strides()
    for vector in range(len(sums.columns)):
        starts = frame.pointer(outliers.row_starts, s32) + first + vector
        with loop(starts[0].to(s64), starts[1].to(s64)) as entry:
            step = frame.pointer(outliers.steps, s32)[entry].to(s64)
            at = unflatten(step, [task.size(index.extent) for index in strides])
            shift = sum(i * stride for i, stride in zip(at, strides.values(), strict=True))
            weights = frame.pointer(outliers.weights, s8) + entry * (lanes * DEPTH)
            sums.column(vector).add_products(rows.shifted(shift), Strip([weights], 0), 1)


def _split(b: TensorView, batch_axes: int, lanes: int) -> tuple[TensorView, OutlierWeights | None]:
    """Weights that cannot saturate, and what they lack. `b` is (*batch, *summed, column)."""
    weights = b.array
    assert weights is not None
    flagged = _has_outliers(weights, lanes)
    if not flagged.any():
        return b, None
    safe = _in_steps(weights, lanes)
    batches = int(np.prod(weights.shape[:batch_axes]))
    # Both have the axes (batch, vector, step) first. `steps` is a view, so this changes `safe`.
    steps = safe.reshape(batches, -1, *safe.shape[-3:]).transpose(0, 3, 1, 4, 2)
    chosen = flagged.reshape(batches, -1, flagged.shape[-1]).transpose(0, 2, 1)
    halves = steps[chosen] >> 1
    steps[chosen] -= halves
    row_starts = np.concatenate([[0], chosen.sum(-1).ravel().cumsum()])
    outliers = OutlierWeights(
        row_starts=TensorView.constant(row_starts.astype(np.int32)).buffer,
        steps=TensorView.constant(chosen.nonzero()[-1].astype(np.int32)).buffer,
        weights=TensorView.constant(halves.ravel()).buffer,
    )
    k, n = weights.shape[-2:]
    safe = safe.reshape(*weights.shape[:-2], -1, safe.shape[-2] * lanes)[..., :k, :n]
    return TensorView.constant(safe), outliers


def _has_outliers(weights: Array, lanes: int) -> Array:
    """For each step and vector of these weights, whose axes end with (K, column)."""
    first, second = weights[..., 0:-1:2, :], weights[..., 1::2, :]
    pairs = np.abs(np.add(first, second, dtype=np.int16)) > SAFE_SUM
    depth, columns = weights.shape[-2:]
    padded = np.zeros(
        (*pairs.shape[:-2], -(-depth // DEPTH) * 2, -(-columns // lanes) * lanes), bool
    )
    padded[..., : depth // 2, :columns] = pairs
    context = padded[..., 0::2, :] | padded[..., 1::2, :]
    return np.asarray(context.reshape(*context.shape[:-1], -1, lanes).any(-1))


def _in_steps(weights: Array, lanes: int) -> Array:
    """A copy with the axes (..., step, member, vector, lane), padded with zeros."""
    *outer, depth, columns = weights.shape
    context, vectors = -(-depth // DEPTH), -(-columns // lanes)
    padded = np.zeros((*outer, context * DEPTH, vectors * lanes), np.int8)
    padded[..., :depth, :columns] = weights
    return padded.reshape(*outer, context, DEPTH, vectors, lanes)

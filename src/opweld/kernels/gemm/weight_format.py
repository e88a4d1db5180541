"""A weight format: how a GEMM's right operand is packed, and how products with it are accumulated.

This base class multiplies operands that already have the types of its dot-product instruction. Each
file of `formats/` derives from it, and overrides only the steps in which it differs:

    while planning   match -> prepare -> traits -> pack
    while emitting   paths -> (begin_k_block, tile_heights) -> accumulate -> accumulate_segment

A new format is one such file, and its name in `plan.FORMATS`.

- `prepare` may compute anything from the operands, such as quantising a float A, in temporaries.
- The tile that `accumulate` is given has the type `dot.sum_type`. A format
  may sum each segment in a `Tile` of its own, with another `Dot`, and add that in scaled.
- Weights that are not whole elements in memory are read through a subclass of `Strip`.
- If `pack` ignores `blocking.streams`, `traits` must forbid streams, and likewise wide panels if it
  ignores `blocking.abreast`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from opweld.formula.expr import Expr, Load, Placeholder
from opweld.jit.target import Target
from opweld.jit.values import Val
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.blocking import WeightTraits
from opweld.kernels.gemm.pack_b import PackedB, batch_start, pack_panels
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.task import GemmSpace, GemmTask, KSegment, TileAt
from opweld.kernels.microkernel.brgemm import Dot, Strip, Tile
from opweld.tensor.dims import Dim, Index, ceil_div
from opweld.tensor.dtypes import DType
from opweld.tensor.memory import TensorView


@dataclass(frozen=True, kw_only=True)
class PreparedGemm:
    """Operands in the number types that their format multiplies, with one axis for each index.

    For a dot product that takes several elements at once, A is consecutive along its last axis, and
    may be read up to a multiple of that many.
    """

    outer: tuple[Index, ...]
    summed: tuple[Index, ...]
    column: Index
    a: TensorView  # (*outer, *summed)
    b: TensorView  # (*outer, *summed, column), with a stride of 0 where it is the same for all rows
    result: Expr  # the finished sum, in terms of the format's `accumulator`
    b_parameters: tuple[Expr, ...] = ()  # what is read along with B, such as its scales
    # Where the format has split an index of the spec: that index, in terms of the new ones.
    renamed: Mapping[Index, Dim] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: ContractionSpec, a: TensorView, b: TensorView, result: Expr) -> Self:
        return cls(
            outer=spec.outer,
            summed=spec.summed,
            column=spec.column,
            a=spec.a_view(a),
            b=spec.b_view(b),
            result=result,
        )


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    dot: Dot

    @property
    def accumulator(self) -> Placeholder:
        """Stands for the raw sum in the epilogue's formulas."""
        return Placeholder(self.dot.sum_type, (), "sum")

    # ---- Planning ----

    @classmethod
    def match(
        cls, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
    ) -> Self | None:
        """The format, if it can multiply these operands on this CPU. It plans nothing yet."""
        raise NotImplementedError

    def prepare(
        self, spec: ContractionSpec, a: GemmOperand, b: GemmOperand, context: PlanContext
    ) -> PreparedGemm:
        """Bring the operands that it matched into the types that the dot product reads."""
        raise NotImplementedError

    def traits(self, b_type: DType) -> WeightTraits:
        step_bytes = self.dot.depth * b_type.bits / 8
        return WeightTraits(
            step_bytes=step_bytes, spare_registers=self.dot.spare, allows_wide_panels=True
        )

    def pack(
        self, b: TensorView, parameters: Sequence[Expr], space: GemmSpace, context: PlanContext
    ) -> tuple[PackedB, Self]:
        """Pack B, whose axes are (*batch, *summed, column), and its `b_parameters`.

        The format comes back too, holding any tables of its own that `accumulate` will read.
        """
        packing = space.blocking.packing
        panels = pack_panels(b, len(space.batch), self.dot.depth, packing, context)
        start = Load.plain(panels.buffer, panels.dtype, batch_start(panels, space.batch))
        step = packing.width * self.dot.depth
        panel_size = ceil_div(space.k_steps, packing.streams) * step
        return PackedB(start=start, step=step, panel_size=panel_size, dtype=b.dtype), self

    def scratch_bytes(self, space: GemmSpace) -> Dim:
        """Private memory that it needs in each task, after the partial sums."""
        return 0

    # ---- Emitting ----

    def tile_lanes(self, columns: int, lanes: int) -> list[int]:
        """The lanes of each vector in a row of a tile."""
        return [lanes] * -(-columns // lanes)

    def paths(self, task: GemmTask) -> Iterator[WeightFormat]:
        """The task is traced once for each of these, under whatever condition selects it."""
        yield self

    def tile_heights(self, space: GemmSpace) -> list[int]:
        return space.blocking.heights(space.m)

    def begin_k_block(self, task: GemmTask, k_block: Val) -> None:
        """Work that all of the task's tiles share."""

    def accumulate(self, task: GemmTask, tile: TileAt, sums: Tile) -> None:
        """sums += A @ B, over one K block."""
        rows, strides = task.a_rows(tile), task.a_strides()
        with task.each_segment(tile.k_block) as segment:
            shift = sum(segment.at[index] * stride for index, stride in strides.items())
            self.accumulate_segment(task, tile, sums, rows.shifted(shift), segment)

    def accumulate_segment(
        self, task: GemmTask, tile: TileAt, sums: Tile, a: Strip, segment: KSegment
    ) -> None:
        b = task.b_panel(tile.panel, segment)
        prefetch = task.prefetcher(b, segment.steps, tile) or task.a_prefetcher(a)
        sums.add_products(a, b, segment.steps, prefetch)

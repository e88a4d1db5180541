"""A reorder that runs by itself, on the caller's memory.

It does what reorders inside programs need not: scales, packed 4-bit values, and non-temporal
stores. What
the tiles cannot do in one pass goes through a temporary.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opweld.errors import UnsupportedError, require
from opweld.jit.memory import LINE_BYTES
from opweld.jit.target import Target
from opweld.kernels.common import Declined
from opweld.kernels.reorder.convert import Conversion
from opweld.kernels.reorder.int4 import Int4Repack
from opweld.kernels.reorder.plan import ReorderPlanner
from opweld.runtime.kernel import Kernel
from opweld.runtime.schedule import Schedule
from opweld.support.cached import cached_property
from opweld.tensor.dims import Argument, product, static
from opweld.tensor.dtypes import Array, f32, s32
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView

# A source and result that are this large together push each other out of a shared last-level cache.
NONTEMPORAL_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class ReorderScaling:
    """dst = (src_scales * (src - src_zero_point) + beta * dst) / dst_scales + dst_zero_point"""

    src_scales: Array | None = None
    dst_scales: Array | None = None
    src_zero_point: int = 0
    dst_zero_point: int = 0
    beta: float = 0.0

    def planned(self, src: Layout, dst: Layout) -> tuple[Conversion, tuple[int, ...]]:
        """The conversion, and the stride of its tables along each axis."""
        scaled = self.src_scales is not None or self.dst_scales is not None
        scales = carries = None
        strides: tuple[int, ...] = ()
        if scaled or self.beta:
            up = np.float32(1) if self.src_scales is None else self.src_scales
            down = np.float32(1) if self.dst_scales is None else self.dst_scales
            with np.errstate(all="ignore"):
                tables = np.broadcast_arrays(up * (1 / down), np.float32(self.beta) * (1 / down))
            require(np.isfinite(tables).all(), "dividing by dst_scales overflows f32; is one 0?")
            scales, carries = (Buffer("constant", t.nbytes, t.flatten()) for t in tables)
            layout = Layout(tables[0].shape, f32).stretched(dst.shape)
            strides = tuple(map(static, layout.strides))
        conversion = Conversion(
            src=src.dtype,
            dst=dst.dtype,
            saturates=True,
            scales=scales if scaled else None,
            carries=carries if self.beta else None,
            src_zero_point=self.src_zero_point,
            dst_zero_point=self.dst_zero_point,
        )
        if src.dtype is not dst.dtype or conversion.is_affine:
            for dtype in (src.dtype, dst.dtype):
                if dtype.wide not in (f32, s32):
                    raise UnsupportedError(
                        f"a reorder can move {dtype}, but not convert or scale it"
                    )
        return conversion, strides


class StandaloneReorder:
    def __init__(
        self, src: Layout, dst: Layout, scaling: ReorderScaling, target: Target, threads: int
    ) -> None:
        self._ends = [TensorView(Buffer("external", end.nbytes), end) for end in (src, dst)]
        self._conversion, self._scale_strides = scaling.planned(src, dst)
        self._target, self._threads = target, threads
        self.leaves_gaps = product(dst.padded_shape) * dst.dtype.bits != 8 * dst.nbytes
        self._nontemporal = (
            static(src.nbytes + dst.nbytes) >= NONTEMPORAL_BYTES and dst.dtype.bits > 4
        )
        self._usual = self._schedule(self._nontemporal)

    def run(self, src: int, dst: int) -> None:
        """The buffers at these addresses have been checked."""
        (self._unaligned if self._nontemporal and dst % LINE_BYTES else self._usual).run(
            (src, dst), {}
        )

    def describe(self) -> list[str]:
        return [f"  {step.description}" for step in self._usual.executable.steps.value]

    @cached_property
    def _unaligned(self) -> Schedule:
        return self._schedule(may_bypass_cache=False)

    def _schedule(self, may_bypass_cache: bool) -> Schedule:
        src, dst = self._ends
        before: list[Kernel] = []
        after: list[Kernel] = []
        if src.dtype.bits == 4:
            packed, src = src, _loose(src)
            before.append(_nibbles(packed, src, packs=False))
        if dst.dtype.bits == 4:
            packed, dst = dst, _loose(dst)
            after.append(_nibbles(packed, dst, packs=True))
            if self.leaves_gaps or self._conversion.carries:
                before.append(_nibbles(packed, dst, packs=False))
        kernels = [*before, *self._moves(src, dst, may_bypass_cache), *after]
        externals = [end.buffer for end in self._ends]
        return Schedule(kernels, externals, self._target, self._threads, flush_denormals=False)

    def _moves(self, src: TensorView, dst: TensorView, may_bypass_cache: bool) -> list[Kernel]:
        planner = ReorderPlanner(self._conversion, self._target, may_bypass_cache)
        try:
            return list(planner.moves(src, dst, self._scale_strides))
        except Declined:  # the blocks do not divide each other, but both divide a plain layout
            plain = TensorView.temporary(Layout(src.shape, src.dtype))
            copier = ReorderPlanner(Conversion(src=src.dtype, dst=src.dtype), self._target)
            return [*copier.moves(src, plain), *planner.moves(plain, dst, self._scale_strides)]


def _loose(packed: TensorView) -> TensorView:
    return TensorView(Buffer("temporary", 2 * packed.layout.nbytes), packed.layout)


def _nibbles(packed: TensorView, loose: TensorView, packs: bool) -> Int4Repack:
    return Int4Repack(packed.buffer, loose.buffer, Argument(packed.layout.nbytes), packs)

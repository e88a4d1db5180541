"""Quantise the left operand on the fly, in groups along K that each have a scale of their own.

    [row][group][the s8 codes, then their f32 scale, then their s32 sum times a factor]

A group with a NaN or an infinity has such a scale, which makes the row's results NaN or infinite.
"""

import operator
from dataclasses import dataclass

from opweld.formula.expr import Expr, Load
from opweld.formula.field import stored
from opweld.jit.control import loop
from opweld.jit.lanes import fold_lanes
from opweld.jit.values import Val, fma, larger, select, shuffle, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.scope import Scope, VectorSpan
from opweld.kernels.context import PlanContext
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, product, static, unflatten
from opweld.tensor.dtypes import f32, s8, s32
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView

SCALE_AT, SUM_AT, TRAILER = 0, 4, 8  # bytes, after a group's codes
MOST_CODE = 127
TASK_ELEMENTS = 1 << 14
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
NEGLIGIBLE = 1e-35  # 127 over anything less could overflow


@dataclass(frozen=True, kw_only=True)
class QuantizeGroups(Kernel):
    rows: tuple[Index, ...]
    group: Index
    member: Index
    value: Expr
    to: Load  # a group's first byte
    sum_factor: int
    evens_first: bool  # of each eight codes, as the halves of bytes of 4-bit weights come

    @property
    def _row_count(self) -> Dim:
        return product(index.extent for index in self.rows)

    @property
    def _rows_per_task(self) -> int:
        return max(TASK_ELEMENTS // static(self.group.extent * self.member.extent), 1)

    @property
    def tasks(self) -> Dim:
        return ceil_div(self._row_count, self._rows_per_task)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.to.buffer,)

    def describe(self) -> str:
        return f"quantise {self._row_count} x {self.group.extent} groups of {self.member.extent}"

    def emit(self, frame: Frame, task: Val) -> None:
        first, span = (
            task * self._rows_per_task,
            VectorSpan(self.member, static(self.member.extent)),
        )
        with loop(first, smaller(first + self._rows_per_task, frame.value(self._row_count))) as row:
            at = unflatten(row, [frame.value(index.extent) for index in self.rows])
            scope = Emitter(frame).bind(dict(zip(self.rows, at, strict=True)))
            with loop(0, static(self.group.extent)) as group:
                self._group(scope.bind({self.group: group, self.member: 0}, span))

    def _group(self, scope: Scope) -> None:
        size, start = scope.lanes, scope.pointer(self.to)
        x = scope[self.value].splat(size)
        peak = fold_lanes(abs(x).bitcast(s32), larger).bitcast(f32)  # as integers, NaN is on top
        whole = fma(x, select(peak > NEGLIGIBLE, MOST_CODE / peak, 0), ROUNDER).bitcast(s32)
        codes = whole.to(s8)
        total = fold_lanes(codes.to(s32), operator.add)
        if self.evens_first:
            codes = shuffle(codes, None, sorted(range(size), key=lambda k: (k // 8, k % 2)))
        start.store_bits(codes)
        (start + size + SCALE_AT).cast(f32).store(peak * (1 / MOST_CODE))
        (start + size + SUM_AT).cast(s32).store(total * self.sum_factor)


def quantize_a(
    a: TensorView, sum_factor: int, evens_first: bool, context: PlanContext
) -> TensorView:
    """The codes of A, whose axes are (*rows, group, member). Products of one A share them."""
    *outer, size = a.shape

    def make() -> TensorView:
        blocks = TensorView.temporary(Layout([*outer, size + TRAILER], s8))
        *rows, group, member = at = tuple(map(Index, a.shape))
        kernel = QuantizeGroups(
            rows=tuple(rows),
            group=group,
            member=member,
            value=stored(a)[at],
            to=Load.plain(blocks.buffer, s8, blocks.layout.locate((*rows, group, 0))),
            sum_factor=sum_factor,
            evens_first=evens_first,
        )
        context.define([kernel])
        return blocks.viewed(blocks.layout.sliced([0] * len(at), a.shape))

    return context.shared((QuantizeGroups, a, sum_factor, evens_first), make)

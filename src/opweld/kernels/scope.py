"""Emit a formula's expressions, at a point in a nest of loops.

A scope knows the value of some loop indices, one of which may run across the lanes of a vector.
Whatever does not vary with that index stays scalar. A load becomes a broadcast, a vector load or
a gather according to how its address moves from lane to lane.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from opweld.errors import InternalError
from opweld.formula import expr as e
from opweld.formula.expr import Expr, Load, Reduce
from opweld.jit.control import Var, block, loop, when, word
from opweld.jit.convert import cast
from opweld.jit.lanes import first_lanes, fold_lanes, ramp
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, const, fma, select, smaller
from opweld.kernels.primitives import PRIMITIVES, emit_primitive
from opweld.runtime.kernel import Frame
from opweld.tensor.dims import Dim, Index, stride_of
from opweld.tensor.dtypes import s64, u8

# Terms that one accumulator takes before it is added to the total, which keeps long sums accurate.
TERMS_PER_BLOCK = 256


@dataclass(frozen=True)
class Store:
    """Write `value` where `to` would read."""

    to: Load
    value: Expr


@dataclass(frozen=True)
class Loop:
    """How an index is stepped through: `width` elements at a time, or unrolled."""

    index: Index
    width: int = 1
    tail: int = 1  # lanes of the masked steps that finish an extent of unknown size
    unrolled: bool = False

    @property
    def spans(self) -> list[int]:
        """The number of lanes of each kind of step."""
        extent = self.index.extent
        if not isinstance(extent, int):
            return list(dict.fromkeys([self.width, self.tail]))
        return [n for n in (self.width * (extent >= self.width), extent % self.width) if n]


@dataclass(frozen=True)
class Span:
    """The index that runs across lanes. If there is a mask, only those lanes are real."""

    index: Index
    lanes: int
    mask: Val | None = None


@dataclass(frozen=True)
class Scope:
    frame: Frame
    folds: tuple[Loop, ...] = ()  # the loops of reductions, outermost first
    at: Mapping[Index, Int] = field(default_factory=dict)
    span: Span | None = None
    known: dict[Expr, Val] = field(default_factory=dict)

    def bind(self, at: Mapping[Index, Int], span: Span | None = None) -> Scope:
        return replace(self, at={**self.at, **at}, span=span or self.span, known=dict(self.known))

    def given(self, expr: Expr, value: Val) -> Scope:
        return replace(self, known={**self.known, expr: value})

    def position(self, dim: Dim) -> Int:
        """The value in the first lane."""
        return self.frame.value(dim, self.at)

    def pointer(self, load: Load) -> Pointer:
        return self.frame.pointer(load.buffer, load.stored) + self.position(load.offset)

    def steps(self, plan: Loop, start: Int = 0, stop: Int | None = None) -> Iterator[Scope]:
        """Emit a loop. The caller traces its body once for each scope: full steps, then a tail.

        `start` is a multiple of the width, as is `stop` unless it is the end of the index.
        """
        index, width, extent = plan.index, plan.width, self.position(plan.index.extent)
        stop = extent if stop is None else stop
        if plan.unrolled:
            assert isinstance(extent, int)
            yield from (self.bind({index: i}) for i in range(extent))
            return
        if not isinstance(extent, int) or extent >= width:
            with loop(start, stop - (width - 1), width) as i:
                yield self.bind({index: i}, Span(index, width) if width > 1 else None)
        if isinstance(extent, int):
            if rest := extent % width:
                with when(stop >= extent):
                    yield self.bind({index: extent - rest}, Span(index, rest))
        elif width > 1:
            with loop(stop // width * width, stop, plan.tail) as i:
                yield self.bind(
                    {index: i}, Span(index, plan.tail, first_lanes(stop - i, plan.tail))
                )

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Compute now whatever the loops still to come would not change."""
        for expr in e.walk(roots):
            if expr.indices <= self.at.keys():
                self[expr]

    def __getitem__(self, expr: Expr) -> Val:
        if expr not in self.known:
            self.known[expr] = self._emit(expr)
        return self.known[expr]

    def store(self, store: Store) -> None:
        to, value = store.to, store.value
        if isinstance(value, e.Convert) and value.stored is to.stored:
            value = value.args[0]  # storing converts anyway
        lanes, mask = (self.span.lanes, self.span.mask) if self.span else (1, None)
        if lanes == 1 or self._stride(to) == 1:
            self.pointer(to).store(self[value].splat(lanes), mask)
        else:
            base = self.frame.pointer(to.buffer, to.stored)
            base.scatter(self._offsets(to.offset), self[value].splat(lanes), mask)

    def _emit(self, expr: Expr) -> Val:
        match expr:
            case e.Constant():
                return const(expr.value, expr.dtype)
            case e.Position():
                return self._across(expr.value)
            case e.Load():
                return self._load(expr)
            case e.Apply():
                return emit_primitive(expr, [self[arg] for arg in expr.args])
            case e.Convert():
                return cast(self[expr.args[0]], expr.stored)
            case e.Reduce():
                return self._reduce(expr)
            case e.Check():
                with when(fold_lanes(self._real(~self[expr.args[0]]), operator.or_)):
                    self.frame.pointer(expr.fault, u8).store(const(1, u8))
                return self[expr.args[0]]
        raise InternalError(f"cannot emit {type(expr).__name__}")

    def _across(self, dim: Dim) -> Val:
        """The value in every lane."""
        if self.span is None:
            return word(self.position(dim))
        index = self.span.index
        if isinstance(dim, int) or index not in dim.indices:
            return word(self.position(dim))
        lanes = ramp(self.span.lanes, s64) + self.at[index]
        return word(self.frame.value(dim, {**self.at, index: lanes}))

    def _real(self, flags: Val) -> Val:
        """False in the lanes that a tail leaves out."""
        mask = self.span.mask if self.span else None
        return flags if mask is None or flags.lanes == 1 else flags & mask

    def _stride(self, load: Load) -> Dim | None:
        return stride_of(load.offset, self.span.index) if self.span else 0

    def _offsets(self, offset: Dim) -> list[Int]:
        assert self.span
        if (stride := stride_of(offset, self.span.index)) is None:
            across = self._across(offset)
            return [across.lane(lane) for lane in range(self.span.lanes)]
        first, step = self.position(offset), self.position(stride)
        return [first + step * lane for lane in range(self.span.lanes)]

    def _load(self, load: Load) -> Val:
        guard = None if load.args[0] is e.TRUE else self[load.args[0]]
        shift = None if load.args[1] is e.ZERO else self[load.args[1]]
        stride, scattered = self._stride(load), shift is not None and shift.lanes > 1
        if stride == 0 and not scattered:
            wanted = None if guard is None else fold_lanes(self._real(guard), operator.or_)
            return (self.pointer(load) + (0 if shift is None else shift)).load(1, wanted)
        assert self.span
        mask = self.span.mask
        if guard is not None:
            mask = guard if mask is None else guard & mask
        if stride == 1 and not scattered:
            return (self.pointer(load) + (0 if shift is None else shift)).load(
                self.span.lanes, mask
            )
        offsets = self._offsets(load.offset)
        if shift is not None:
            offsets = [shift.lane(lane) + offset for lane, offset in enumerate(offsets)]
        return self.frame.pointer(load.buffer, load.stored).gather(offsets, mask)

    def _reduce(self, expr: Reduce) -> Val:
        """Lane by lane if the result varies across the lanes, and otherwise across them."""
        loops = [plan for plan in self.folds if plan.index in expr.over]
        if self.span and self.span.index in expr.indices:
            with block():
                sums = self._fold(
                    expr, [replace(p, width=1, tail=1) for p in loops], [self.span.lanes]
                )
                return sums[self.span.lanes].value
        combine, spans = PRIMITIVES[expr.fold], loops[-1].spans or [1]
        with block():
            sums = replace(self, span=None)._fold(expr, loops, spans)
            first, *others = (fold_lanes(total.value, combine) for total in sums.values())
        return combine(first, *others) if others else first

    def _fold(
        self, expr: Reduce, loops: list[Loop], spans: list[int], sums: dict[int, Var] | None = None
    ) -> dict[int, Var]:
        """Add the terms of these loops to `sums`, which has an accumulator for each of `spans`."""
        sums = sums or {lanes: Var(const(expr.identity, expr.dtype, lanes)) for lanes in spans}
        if not loops:
            self._accumulate(expr, sums[self.span.lanes if self.span else 1])
            return sums
        plan, inner = loops[0], loops[1:]
        self.hoist(expr.args)
        if plan.unrolled:
            for scope in self.steps(plan):
                scope._fold(expr, inner, spans, sums)
            return sums
        extent, size = self.position(plan.index.extent), TERMS_PER_BLOCK * plan.width
        with loop(0, extent, size) as start:
            short = isinstance(extent, int) and extent <= size
            partial = {lanes: Var(const(expr.identity, expr.dtype, lanes)) for lanes in spans}
            for scope in self.steps(
                plan, *(() if short else (start, smaller(start + size, extent)))
            ):
                scope._fold(expr, inner, spans, partial)
            for lanes, total in sums.items():
                total.value = PRIMITIVES[expr.fold](total.value, partial[lanes].value)
        return sums

    def _accumulate(self, expr: Reduce, total: Var) -> None:
        term = expr.args[0]
        if expr.fold == "add" and isinstance(term, e.Apply) and term.function == "multiply":
            new = fma(self[term.args[0]], self[term.args[1]], total.value)
        else:
            new = PRIMITIVES[expr.fold](self[term], total.value)
        if self.span and self.span.mask is not None and self.span.index in expr.over:
            new = select(self.span.mask, new, total.value)
        total.value = new

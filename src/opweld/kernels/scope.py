"""Emit a formula's expressions, at a point in a nest of loops.

A scope knows the value of some loop indices, one of which may run across the lanes of a vector.
Whatever does not vary with that index stays scalar. A load becomes a broadcast, a vector load, a
shuffle or a gather according to how its address moves from lane to lane.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from opweld.errors import InternalError
from opweld.formula import expr as e
from opweld.formula.expr import Expr, Load, Reduce
from opweld.jit.control import loop, when, word
from opweld.jit.convert import cast
from opweld.jit.lanes import first_lanes, fold_lanes, ramp
from opweld.jit.memory import LINE_BYTES, Pointer
from opweld.jit.values import Int, Val, const, const_vector, larger, smaller
from opweld.kernels.access import is_near, lane_steps, load_near, run_length
from opweld.kernels.folding import fold_across, fold_by_lane
from opweld.kernels.primitives import emit_primitive
from opweld.runtime.kernel import Frame
from opweld.tensor.dims import Dim, Index, indices_of, stride_of
from opweld.tensor.dtypes import DType, s32, s64, u8

_FAR = 1 << 30  # beyond any lane's step, and well within 32 bits


@dataclass(frozen=True)
class Store:
    """Write `value` where `to` would read."""

    to: Load
    value: Expr

    @property
    def unconverted(self) -> Expr:
        """The value without a last conversion that storing makes anyway."""
        converts = isinstance(self.value, e.Convert) and self.value.stored is self.to.stored
        return self.value.args[0] if converts else self.value


@dataclass(frozen=True)
class Loop:
    """How an index is stepped through: `width` elements at a time, or unrolled."""

    index: Index
    width: int = 1
    tail: int = 1  # lanes of the masked steps that finish an extent of unknown size
    unrolled: bool = False
    unit: int = 1  # every vector starts at a multiple of this

    @property
    def spans(self) -> list[int]:
        """The number of lanes of each kind of step."""
        extent = self.index.extent
        if not isinstance(extent, int):
            return list(dict.fromkeys([self.width, self.tail]))
        return [n for n in (self.width * (extent >= self.width), extent % self.width) if n]


@dataclass(frozen=True)
class Folding:
    """The loops of a reduction, outermost first, and whether each lane has its own result."""

    loops: tuple[Loop, ...]
    by_lane: bool

    def serves(self, reduction: Reduce, by_lane: bool) -> bool:
        return by_lane == self.by_lane and {p.index for p in self.loops} == set(reduction.over)


@dataclass(frozen=True)
class Span:
    """The index that runs across lanes. If there is a mask, only those lanes are real."""

    index: Index
    lanes: int
    mask: Val | None = None
    unit: int = 1  # the first lane is at a multiple of this


@dataclass(frozen=True)
class Scope:
    frame: Frame
    folds: tuple[Folding, ...] = ()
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
                span = Span(index, width, None, plan.unit) if width > 1 else None
                yield self.bind({index: i}, span)
        if isinstance(extent, int):
            if rest := extent % width:
                with when(stop >= extent):
                    yield self.bind({index: extent - rest}, Span(index, rest, None, plan.unit))
        elif width > 1:
            with loop(stop // width * width, stop, plan.tail) as i:
                mask = first_lanes(stop - i, plan.tail)
                yield self.bind({index: i}, Span(index, plan.tail, mask, plan.unit))

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Compute now whatever needs no loop still to come, and no value yet to be given."""
        later: set[Expr] = set()
        for expr in e.walk(roots):
            waits = isinstance(expr, e.Given) or not later.isdisjoint(expr.args)
            if waits and expr not in self.known:
                later.add(expr)
            elif expr.indices <= self.at.keys():
                self[expr]

    def __getitem__(self, expr: Expr) -> Val:
        pending = [expr]
        while pending:  # arguments first, so that a chain of any length needs no recursion
            top = pending[-1]
            args = () if top in self.known or isinstance(top, Reduce) else top.args
            if missing := [arg for arg in reversed(args) if arg not in self.known]:
                pending += missing
            elif pending.pop() not in self.known:
                self.known[top] = self._emit(top)
        return self.known[expr]

    def none_negative(self, margins: Iterable[Dim]) -> Val | bool:
        """In every lane. Each margin moves by fixed steps from one lane to the next."""
        least = [self.position(margin) + min(self._steps(margin) or [0]) for margin in margins]
        if any(isinstance(value, int) and value < 0 for value in least):
            return False
        unknown = [value for value in least if isinstance(value, Val)]
        return reduce(operator.or_, unknown) >= 0 if unknown else True

    def prefetch(self, load: Load) -> None:
        """The lines that a load which is consecutive across the lanes would read."""
        for offset in range(0, self._lanes, LINE_BYTES * 8 // load.stored.bits):
            (self.pointer(load) + offset).prefetch(level=2)

    def store(self, store: Store) -> None:
        to, value = store.to, store.unconverted
        lanes, mask = self._lanes, self.span.mask if self.span else None
        if lanes == 1 or self._stride(to) == 1:
            self.pointer(to).store(self[value].splat(lanes), mask)
        else:
            base, offsets = self._apart(to)
            base.scatter(offsets, self[value].splat(lanes), mask)

    def _emit(self, expr: Expr) -> Val:
        match expr:
            case e.Constant():
                return const(expr.value, expr.dtype)
            case e.Position():
                return self._across(expr.value)
            case e.Load():
                return self._load(expr)
            case e.Apply():
                margin = e.margin_of(expr)
                if margin is not None and (steps := self._steps(margin)):  # 32 bits will do
                    first: Val = larger(smaller(word(self.position(margin)), _FAR), -_FAR).to(s32)
                    return const_vector([-step for step in steps], s32) <= first
                return emit_primitive(expr, [self[arg] for arg in expr.args])
            case e.Convert(args=(e.Position() as position,)) if expr.stored is s32:
                return self._across(position.value, s32)
            case e.Convert():
                return cast(self[expr.args[0]], expr.stored)
            case e.Reduce():
                return self._reduce(expr)
            case e.Note():
                self._slot(expr).store(self[expr.args[0]].splat(self._lanes))
                return self[expr.args[0]]
            case e.Recall():
                return self._slot(expr).load(self._lanes)
            case e.Check():
                with when(fold_lanes(self._real(~self[expr.args[0]]), operator.or_)):
                    self.frame.pointer(expr.fault, u8).store(const(1, u8))
                return self[expr.args[0]]
        raise InternalError(f"cannot emit {type(expr).__name__}")

    @property
    def _lanes(self) -> int:
        return self.span.lanes if self.span else 1

    def _slot(self, expr: e.Slotted) -> Pointer:
        return self.frame.scratch.cast(expr.dtype) + self.position(expr.slot)

    def _steps(self, dim: Dim) -> tuple[int, ...] | None:
        """How far each lane is from the first, if they differ, by amounts known now."""
        if self.span is None or self.span.index not in indices_of(dim):
            return None
        steps = lane_steps(dim, self.span.index, self.span.lanes, self.span.unit)
        return steps if steps and run_length(steps) < _FAR else None

    def _across(self, dim: Dim, dtype: DType = s64) -> Val:
        """The value in every lane."""
        if self.span is None or self.span.index not in indices_of(dim):
            return word(self.position(dim)).to(dtype)
        if steps := self._steps(dim):
            return const_vector(steps, dtype) + word(self.position(dim)).to(dtype)
        lanes = ramp(self.span.lanes, s64) + self.at[self.span.index]
        return word(self.frame.value(dim, {**self.at, self.span.index: lanes})).to(dtype)

    def _real(self, flags: Val) -> Val:
        """False in the lanes that a tail leaves out."""
        mask = self.span.mask if self.span else None
        return flags if mask is None or flags.lanes == 1 else flags & mask

    def _stride(self, load: Load) -> Dim | None:
        return stride_of(load.offset, self.span.index) if self.span else 0

    def _apart(self, load: Load) -> tuple[Pointer, list[Int]]:
        """A pointer, and each lane's offset from it."""
        if steps := self._steps(load.offset):
            return self.pointer(load), list(steps)
        if (stride := self._stride(load)) is not None:
            step = self.position(stride)
            return self.pointer(load), [step * lane if lane else 0 for lane in range(self._lanes)]
        across = self._across(load.offset)
        base = self.frame.pointer(load.buffer, load.stored)
        return base, [across.lane(lane) for lane in range(self._lanes)]

    def _load(self, load: Load) -> Val:
        guard = None if load.args[0] is e.TRUE else self[load.args[0]]
        shift = 0 if load.args[1] is e.ZERO else self[load.args[1]]
        scattered = isinstance(shift, Val) and shift.lanes > 1
        if self._stride(load) == 0 and not scattered:
            wanted = None if guard is None else fold_lanes(self._real(guard), operator.or_)
            return (self.pointer(load) + shift).load(1, wanted)
        mask = self.span.mask if self.span else None
        if guard is not None:
            mask = guard if mask is None else guard & mask
        if not scattered:
            if self._stride(load) == 1:
                return (self.pointer(load) + shift).load(self._lanes, mask)
            # Few CPUs can mask the lanes of narrow elements.
            maskable = mask is None or mask.lanes == 1 or load.stored.bits >= 32
            if maskable and (steps := self._steps(load.offset)) and is_near(steps):
                return load_near(self.pointer(load) + shift, steps, mask)
        base, offsets = self._apart(load)
        if isinstance(shift, Val):
            offsets = [shift.lane(lane) + offset for lane, offset in enumerate(offsets)]
        return base.gather(offsets, mask)

    def _reduce(self, expr: Reduce) -> Val:
        """Lane by lane if the result varies across the lanes, and otherwise across them."""
        by_lane = self.span is not None and self.span.index in expr.indices
        planned = (f.loops for f in self.folds if f.serves(expr, by_lane))
        loops = next(planned, tuple(map(Loop, expr.over)))
        if by_lane:
            return fold_by_lane(self, expr, loops, self._lanes)
        return fold_across(self, expr, loops)


def store_together(scopes: Sequence[Scope], stores: Sequence[Store]) -> None:
    """Make the stores in each scope. All scopes take each step of the formulas in turn, since a
    CPU cannot look far enough ahead to overlap long chains that follow one another."""
    bound = scopes[0].at.keys()
    for expr in e.walk(store.unconverted for store in stores):
        for scope in scopes if expr.indices <= bound else ():
            scope[expr]
    for scope in scopes:
        for store in stores:
            scope.store(store)

"""A point in a loop nest while it is traced: the bound indices, and the values known there.

One index may run across the lanes of a vector. Whatever does not vary with it stays scalar. Each
expression is emitted once in a scope and is then known to the scopes inside it, which gives common
subexpression elimination (CSE) and, with `hoist`, loop-invariant code motion.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

from opweld.formula.expr import Expr, Load, Placeholder, Reduce, walk
from opweld.jit.control import loop, when, word
from opweld.jit.lanes import first_lanes, ramp
from opweld.jit.memory import LINE_BYTES, Pointer
from opweld.jit.values import Int, Val, const_vector
from opweld.kernels.codegen.plan import Loop, ReductionLoops, Store
from opweld.kernels.codegen.shuffles import lane_offsets, run_length
from opweld.runtime.frame import Frame
from opweld.tensor.dims import Dim, Index, indices_of
from opweld.tensor.dtypes import DType, s64

FAR = 1 << 30  # beyond any lane's offset, and well within 32 bits


@dataclass(frozen=True)
class VectorSpan:
    """The index that runs across lanes. If there is a mask, only those lanes are real."""

    index: Index
    lanes: int
    mask: Val | None = None
    alignment: int = 1  # the first lane is at a multiple of this


@dataclass
class Scope(ABC):
    """`Emitter` supplies the code for each kind of expression."""

    frame: Frame
    reductions: tuple[ReductionLoops, ...] = ()
    at: Mapping[Index, Int] = field(default_factory=dict)
    span: VectorSpan | None = None
    known: dict[Expr, Val] = field(default_factory=dict)

    @abstractmethod
    def emit(self, expr: Expr) -> Val:
        """Code for one expression whose arguments are known."""

    @abstractmethod
    def store(self, store: Store) -> None:
        """Code for a store, with all that its value needs."""

    def __getitem__(self, expr: Expr) -> Val:
        """The value of an expression, emitted here unless it is known."""
        pending = [expr]
        while pending:  # arguments first, so that a chain of any length needs no recursion
            top = pending[-1]
            args = () if top in self.known or isinstance(top, Reduce) else top.args
            if missing := [arg for arg in reversed(args) if arg not in self.known]:
                pending += missing
            elif pending.pop() not in self.known:
                self.known[top] = self.emit(top)
        return self.known[expr]

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Emit now whatever needs no inner loop, and no placeholder that is still without value."""
        later: set[Expr] = set()
        for expr in walk(roots):
            waits = isinstance(expr, Placeholder) or not later.isdisjoint(expr.args)
            if waits and expr not in self.known:
                later.add(expr)
            elif expr.indices <= self.at.keys():
                self[expr]

    # ---- Inner scopes ----

    def bind(self, at: Mapping[Index, Int], span: VectorSpan | None = None) -> Scope:
        return replace(self, at={**self.at, **at}, span=span or self.span, known=dict(self.known))

    def given(self, placeholder: Expr, value: Val) -> Scope:
        return replace(self, known={**self.known, placeholder: value})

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
                span = VectorSpan(index, width, None, plan.alignment) if width > 1 else None
                yield self.bind({index: i}, span)
        if isinstance(extent, int):
            if rest := extent % width:
                with when(stop >= extent):
                    yield self.bind(
                        {index: extent - rest}, VectorSpan(index, rest, None, plan.alignment)
                    )
        elif width > 1:
            with loop(stop // width * width, stop, plan.tail) as i:
                mask = first_lanes(stop - i, plan.tail)
                yield self.bind({index: i}, VectorSpan(index, plan.tail, mask, plan.alignment))

    # ---- Lanes and positions ----

    @property
    def lanes(self) -> int:
        return self.span.lanes if self.span else 1

    @property
    def mask(self) -> Val | None:
        return self.span.mask if self.span else None

    def in_real_lanes(self, flags: Val) -> Val:
        """The flags, made false in the lanes that a tail leaves out."""
        return flags if self.mask is None or flags.lanes == 1 else flags & self.mask

    def position(self, dim: Dim) -> Int:
        """The value in the first lane."""
        return self.frame.value(dim, self.at)

    def pointer(self, load: Load) -> Pointer:
        return self.frame.pointer(load.buffer, load.stored) + self.position(load.offset)

    def lane_offsets(self, dim: Dim) -> tuple[int, ...] | None:
        """How far each lane is from the first, if they differ, by amounts known while tracing."""
        if self.span is None or self.span.index not in indices_of(dim):
            return None
        offsets = lane_offsets(dim, self.span.index, self.span.lanes, self.span.alignment)
        return offsets if offsets and run_length(offsets) < FAR else None

    def in_every_lane(self, dim: Dim, dtype: DType = s64) -> Val:
        if self.span is None or self.span.index not in indices_of(dim):
            return word(self.position(dim)).to(dtype)
        if offsets := self.lane_offsets(dim):
            return const_vector(offsets, dtype) + word(self.position(dim)).to(dtype)
        lanes = ramp(self.span.lanes, s64) + self.at[self.span.index]
        return word(self.frame.value(dim, {**self.at, self.span.index: lanes})).to(dtype)

    def none_negative(self, margins: Iterable[Dim]) -> Val | bool:
        """In every lane. Each margin moves by fixed amounts from one lane to the next."""
        least = [
            self.position(margin) + min(self.lane_offsets(margin) or [0]) for margin in margins
        ]
        if any(isinstance(value, int) and value < 0 for value in least):
            return False
        unknown = [value for value in least if isinstance(value, Val)]
        return reduce(operator.or_, unknown) >= 0 if unknown else True

    def prefetch(self, load: Load) -> None:
        """The lines that a load which is consecutive across the lanes would read."""
        for offset in range(0, self.lanes, LINE_BYTES * 8 // load.stored.bits):
            (self.pointer(load) + offset).prefetch(level=2)

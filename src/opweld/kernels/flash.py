"""Attention with a running softmax: the scores of one block of keys are all that is ever stored.

A task is some rows of queries that meet the same keys and values. For each block of keys:

    scores = queries @ keys
    weights = exp(logit(scores) - peak)       with each row's peak so far
    mixed = mixed * shrink + weights @ values    where shrink makes up for a new peak

Dividing by the sum of the weights comes last. Keys that the mask hides from every row of the task
are trimmed off both ends first, which halves the work of causal attention.
"""

import math
import operator
from dataclasses import dataclass
from itertools import accumulate

from opweld.formula.expr import Expr, Given, Load, walk
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.lanes import fold_lanes
from opweld.jit.maths import exp_of_nonpositive, log
from opweld.jit.values import Int, Val, const, larger, select, smaller
from opweld.kernels.masks import HIDDEN, VISIBLE
from opweld.kernels.scope import Loop, Scope, Store
from opweld.kernels.streamed import Job, Range, Rows, Streamed, padded
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, product, unflatten
from opweld.tensor.dtypes import boolean, f32, s64
from opweld.tensor.memory import Buffer

FEW_ROWS = 3  # up to here, reading keys once for each row costs less than packing them
MIX, STATS = Given(f32, (), "mix"), Given(f32, (), "stats")


@dataclass(frozen=True)
class Formula:
    """`result` in terms of `given`, which the kernel holds."""

    given: Expr
    result: Expr

    def __call__(self, scope: Scope, value: Val) -> Val:
        return scope.given(self.given, value)[self.result]


@dataclass(frozen=True)
class Attention(Kernel):
    batch: tuple[Index, ...]
    row: Index  # queries, and the heads that share their keys and values
    q: Expr
    k: Streamed  # features x keys
    v: Streamed  # keys x columns
    logit: Formula  # what the softmax sees of a score: scaled, masked or anything pointwise
    mask: Expr | None  # see `mask_of`
    mode: str  # the softmax's
    weight: Formula | None  # what becomes of the softmax's result. Needs all keys in one block
    stores: tuple[Store, ...]  # in terms of MIX
    stats: tuple[Store, ...]  # in terms of STATS
    height: int  # of a register tile
    width: int
    rows: Dim  # in a task: whole tiles
    keys: Dim  # in a block: whole tiles

    @property
    def grid(self) -> list[Dim]:
        return [*(index.extent for index in self.batch), ceil_div(self.row.extent, self.rows)]

    @property
    def tasks(self) -> Dim:
        return product(self.grid)

    @property
    def scratch_shapes(self) -> list[tuple[Dim, Dim]]:
        """Of queries, scores, mixed values, one panel, and each row's peak and total."""
        features, columns = (
            ceil_div(index.extent, self.width) * self.width
            for index in (self.k.depth, self.v.column)
        )
        matrices = [(self.rows, pitch) for pitch in (features, self.keys + self.width, columns)]
        return [*matrices, (maximum(features, self.keys), self.width), *[(self.rows, 1)] * 2]

    @property
    def scratch_bytes(self) -> Dim:
        return 4 * sum(map(product, self.scratch_shapes))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in (*self.stores, *self.stats))

    @property
    def operations(self) -> Dim:
        pairs = product(index.extent for index in (*self.batch, self.row, self.k.column))
        return 2 * pairs * (self.k.depth.extent + self.v.column.extent)

    def describe(self) -> str:
        sizes = f"{self.row.extent} queries x {self.k.column.extent} keys"
        few = isinstance(self.row.extent, int) and self.row.extent <= FEW_ROWS
        how = "row by row" if few else f"tile {self.height}x{self.width}"
        skips = ", skipping hidden keys" * (self.mask is not None)
        return f"attention {product(self.grid[:-1])} x ({sizes}), {how}{skips}"

    def emit(self, frame: Frame, task: Val) -> None:
        _Task(self, frame, task).emit()


class _Task:
    def __init__(self, plan: Attention, frame: Frame, task: Val) -> None:
        size = frame.value
        *at, part = unflatten(task, [size(extent) for extent in plan.grid])
        self.plan, self.scope = plan, Scope(frame).bind(dict(zip(plan.batch, at, strict=True)))
        self.key, self.lanes, self.block = plan.k.column, plan.k.lanes, size(plan.keys)
        self.all_rows, self.all_keys = size(plan.row.extent), size(self.key.extent)
        self.features: Range = 0, size(plan.k.depth.extent)
        self.columns: Range = 0, size(plan.v.column.extent)
        self.first = part * size(plan.rows)
        self.count = smaller(self.all_rows - self.first, size(plan.rows))
        starts = accumulate(map(product, plan.scratch_shapes), initial=0)
        self.queries, self.scores, self.mixed, self.panel, self.peaks, self.totals = (
            Rows(frame.scratch.cast(f32) + size(start), size(pitch))
            for start, (_, pitch) in zip(starts, plan.scratch_shapes, strict=False)
        )

    def emit(self) -> None:
        self._load_queries()
        if self.plan.mask is None:
            self._attend(0, self.all_keys)
        else:
            self._attend_where_visible()
        self._finish()

    def _row(self, i: Int) -> Scope:
        return self.scope.bind({self.plan.row: self.first + i})

    def _load_queries(self) -> None:
        feature = self.plan.k.depth
        with loop(0, self.count) as i:
            for step in self._row(i).steps(Loop(feature, self.lanes, self.lanes)):
                self.queries[i, step.at[feature]].store(padded(step, step[self.plan.q], self.lanes))

    def _attend(self, first: Int, last: Int) -> None:
        with loop(0, self.count) as i:
            self.peaks[i, 0].store(const(-math.inf, f32))
            self.totals[i, 0].store(const(0, f32))
            with loop(*self.columns, self.plan.width) as j:
                self.mixed[i, j].store(const(0, f32, self.plan.width))
        # Blocks start where they would untrimmed, so that trimming changes no bit.
        with loop(first // larger(self.block, 1) * self.block, last, self.block) as start:
            keys = larger(start, first), smaller(start + self.block, last)
            scores = self.scores.starting_at(start)
            self._multiply(self.plan.k, Job(self.queries, scores, self.count, self.features, keys))
            with loop(0, self.count) as i:
                self._raise_peak(i, self._logits(i, scores, keys), start > first)
            with loop(0, self.count) as i:
                self._exponentiate(i, scores, keys)
                if self.plan.weight:
                    self._reweigh(i, scores, keys, self.plan.weight)
            job = Job(scores, self.mixed, self.count, keys, self.columns, adds=True)
            self._multiply(self.plan.v, job)

    def _multiply(self, matrix: Streamed, job: Job) -> None:
        """Where the number of rows is unknown, one kernel serves both a prompt and decoding."""
        if (few := self.all_rows <= FEW_ROWS) is not False:
            with when(few):
                matrix.by_rows(self.scope, job)
        if (many := self.all_rows > FEW_ROWS) is not False:
            with when(many):
                height, width = self.plan.height, self.plan.width
                matrix.by_panels(self.scope, job, self.panel.start, height, width)

    def _logits(self, i: Val, scores: Rows, keys: Range) -> Val:
        """Turn a row of scores into logits, padded with -inf, and return the greatest."""
        plan, row, width = self.plan, self._row(i), self.plan.width
        loads = (x for x in walk([plan.logit.result]) if isinstance(x, Load))
        row.hoist(load for load in loads if self.key not in load.indices)
        top = Var(const(-math.inf, f32, width))
        for step in row.steps(Loop(self.key, width, width), *keys):
            assert step.span
            cell = scores[i, step.at[self.key]]
            logit = padded(step, plan.logit(step, cell.load(step.span.lanes)), width, -math.inf)
            cell.store(logit)
            top.value = larger(logit, top.value)
        return fold_lanes(top.value, larger)

    def _raise_peak(self, i: Val, top: Val, has_earlier_blocks: Val) -> None:
        old = self.peaks[i, 0].load()
        peak = larger(top, old)
        self.peaks[i, 0].store(peak)
        with when(has_earlier_blocks & (peak > old)):
            shrink = exp_of_nonpositive(old - peak)
            self.totals[i, 0].store(self.totals[i, 0].load() * shrink)
            with loop(*self.columns, self.plan.width) as j:
                self.mixed[i, j].store(self.mixed[i, j].load(self.plan.width) * shrink)

    def _shift(self, i: Val) -> Val:
        """The peak, or 0 while the row has seen nothing but -inf."""
        peak = self.peaks[i, 0].load()
        return select(peak > -math.inf, peak, 0)

    def _exponentiate(self, i: Val, scores: Rows, keys: Range) -> None:
        width = self.plan.width
        shift, total = self._shift(i), Var(const(0, f32, width))
        with loop(*keys, width) as j:
            weight = exp_of_nonpositive(scores[i, j].load(width) - shift)
            total.value += weight
            # The total alone remembers a NaN that the mode will turn into zeros.
            scores[i, j].store(larger(weight, 0) if self.plan.mode == "nan_as_zero" else weight)
        self.totals[i, 0].store(self.totals[i, 0].load() + fold_lanes(total.value, operator.add))

    def _normaliser(self, i: Val) -> Val:
        total = self.totals[i, 0].load()
        if self.plan.mode == "none":  # with no keys at all, the product is an empty sum
            return select(word(self.all_keys).equals(0), 0, 1.0 / total)
        void = total.equals(0) if self.plan.mode == "inf_as_zero" else ~(total > 0)
        return select(void, 0, 1.0 / total)

    def _reweigh(self, i: Val, scores: Rows, keys: Range, weight: Formula) -> None:
        normaliser = self._normaliser(i)
        for step in self._row(i).steps(Loop(self.key, self.lanes, self.lanes), *keys):
            assert step.span
            cell = scores[i, step.at[self.key]]
            result = weight(step, cell.load(step.span.lanes) * normaliser)
            cell.store(result.splat(step.span.lanes))

    def _finish(self) -> None:
        plan, column = self.plan, self.plan.v.column
        with loop(0, self.count) as i:
            row, normaliser = self._row(i), 1.0 if plan.weight else self._normaliser(i)
            for store in plan.stats:
                peak, total = self.peaks[i, 0].load(), self.totals[i, 0].load()
                if plan.mode == "none":
                    total = select(total.equals(0), math.nan, total)
                row.given(STATS, peak + log(total)).store(store)
            for step in row.steps(Loop(column, self.lanes, self.lanes)):
                assert step.span
                mix = self.mixed[i, step.at[column]].load(step.span.lanes) * normaliser
                finished = step.given(MIX, mix)
                for store in plan.stores:
                    finished.store(store)

    def _attend_where_visible(self) -> None:
        """In a row that sees no key, the hidden ones do count: then the task starts afresh."""
        width, panels = self.plan.width, (self.all_keys + self.plan.width - 1) // self.plan.width
        trims, again = Var(word(self.all_rows) > FEW_ROWS), Var(const(False, boolean))
        with repeat(lambda: again.value):
            first, last = Var(0), Var(self.all_keys)
            with when(trims.value):
                kept = panels - self._dead_panels((panels - 1) * width, -width, panels)
                first.value = self._dead_panels(0, width, kept) * width
                last.value = smaller(kept * width, self.all_keys)
            self._attend(first.value, last.value)
            lowest = Var(const(math.inf, f32))
            with loop(0, self.count) as i:
                lowest.value = smaller(self.peaks[i, 0].load(), lowest.value)
            again.value = (last.value - first.value < self.all_keys) & (lowest.value < VISIBLE)
            trims.value = False

    def _dead_panels(self, start: Int, step: int, most: Int) -> Val:
        """How many panels of keys, one after another, add nothing to any row."""
        with block():
            found, dead = Var(0), Var(const(False, boolean))
            with when(most > 0), repeat(lambda: dead.value & (found.value < most)):
                first = start + found.value * step
                keys = first, smaller(first + self.plan.width, self.all_keys)
                dead.value = self._is_hidden(keys)
                with when(dead.value):  # a NaN spreads even from behind a mask
                    dead.value = self.plan.k.is_moderate(self.scope, self.features, keys)
                    dead.value &= self.plan.v.is_moderate(self.scope, keys, self.columns)
                found.value += dead.value.to(s64)
            return found.value

    def _is_hidden(self, keys: Range) -> Val:
        mask, lanes = self.plan.mask, self.lanes
        assert mask is not None
        seen = Var(const(0, f32, lanes))
        with loop(0, self.count if self.plan.row in mask.indices else 1) as i:
            for step in self._row(i).steps(Loop(self.key, lanes, lanes), *keys):
                hidden = padded(step, step[mask], lanes, -math.inf) <= HIDDEN
                seen.value = select(hidden, seen.value, 1)
        return fold_lanes(seen.value, larger).equals(0)

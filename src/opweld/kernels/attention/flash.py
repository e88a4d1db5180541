"""Flash attention with an online softmax: only the scores of one block of keys are ever stored.

    parallel for each head, and each block of queries:                   a task
        max, denominator, accumulator = -inf, 0, 0                       for each query
        for each block of keys:
            scores = queries @ keys                                      the micro-kernel
            logits = logit(scores)                                       scale, mask, bias
            raise max to the greatest logit, and rescale the other two by exp(old max - max)
            weights = exp(logits - max);  denominator += sum(weights)
            accumulator += weights @ values                              the micro-kernel
        out = epilogue(accumulator / denominator)

Heads that share keys and values (GQA, MQA) are rows of one task. Keys that the mask hides from
every row of the task are trimmed off both ends first, which halves the work of causal attention.
While decoding, tasks split a long cache at fixed positions, and a second kernel merges the parts.
"""

import math
import operator
from dataclasses import dataclass
from itertools import accumulate

from opweld.formula.expr import Expr, Load, Placeholder, walk
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.lanes import fold_lanes
from opweld.jit.maths import exp_of_nonpositive, log
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, const, fma, larger, select, smaller
from opweld.kernels.attention.kv_operand import (
    BlockProduct,
    KVOperand,
    Range,
    ScratchMatrix,
    padded,
)
from opweld.kernels.attention.masks import HIDDEN, VISIBLE
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, minimum, product, unflatten
from opweld.tensor.dtypes import boolean, f32, s64
from opweld.tensor.memory import Buffer

FEW_ROWS = 3  # up to here, reading keys where they lie costs less than packing them
PARTIAL_HEADER = 2  # a row's maximum and denominator
OUTPUT, STATS = Placeholder(f32, (), "output"), Placeholder(f32, (), "stats")


@dataclass(frozen=True)
class ScoreFunction:
    """A pointwise function: `result` in terms of the placeholder `given`."""

    given: Expr
    result: Expr

    def __call__(self, scope: Scope, value: Val) -> Val:
        return scope.given(self.given, value)[self.result]


@dataclass(frozen=True, kw_only=True)
class KeySplit:
    """With few rows and many keys, each task takes only some `keys`, as in Flash-Decoding.

    `partials` is f32[part, task of the grid, row, the maximum, the denominator and the columns].
    """

    parts: Dim  # 1 wherever the rows are many
    keys: int
    partials: Buffer


@dataclass(frozen=True, kw_only=True)
class FlashAttention(Kernel):
    batch: tuple[Index, ...]
    row: Index  # queries, and the heads that share their keys and values
    q: Expr
    k: KVOperand  # features x keys
    v: KVOperand  # keys x columns
    logit: ScoreFunction  # what the softmax sees of a score: scaled, masked or anything pointwise
    mask: Expr | None  # see `mask_of`
    length: Expr | None  # in a ragged batch, the queries and keys of the task's own sequence
    mode: str  # the softmax's
    # What becomes of the softmax's result, if anything. That needs all keys in one block.
    weight: ScoreFunction | None
    stores: tuple[Store, ...]  # in terms of OUTPUT
    stats: tuple[Store, ...]  # in terms of STATS
    mr: int  # of a register tile
    nr: int
    rows: Dim  # in a task: whole tiles
    keys: Dim  # in a block: whole tiles
    together: int = 1  # a divisor of the rows, up to which they are few
    split: KeySplit | None = None

    @property
    def few_rows(self) -> int:
        return max(FEW_ROWS, self.together)

    @property
    def grid(self) -> list[Dim]:
        return [*(index.extent for index in self.batch), ceil_div(self.row.extent, self.rows)]

    @property
    def tasks(self) -> Dim:
        return product(self.grid) * (self.split.parts if self.split else 1)

    @property
    def scratch_shapes(self) -> list[tuple[Dim, Dim]]:
        """Of queries, scores, accumulators, one panel, and each row's maximum and denominator."""
        features, columns = (
            ceil_div(index.extent, self.nr) * self.nr for index in (self.k.depth, self.v.column)
        )
        matrices = [(self.rows, pitch) for pitch in (features, self.keys + self.nr, columns)]
        return [*matrices, (maximum(features, self.keys), self.nr), *[(self.rows, 1)] * 2]

    @property
    def scratch_bytes(self) -> Dim:
        return 4 * sum(map(product, self.scratch_shapes))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        partials = [self.split.partials] if self.split else []
        return (*(store.to.buffer for store in (*self.stores, *self.stats)), *partials)

    @property
    def operations(self) -> Dim:
        pairs = product(index.extent for index in (*self.batch, self.row, self.k.column))
        return 2 * pairs * (self.k.depth.extent + self.v.column.extent)

    def describe(self) -> str:
        sizes = f"{self.row.extent} queries x {self.k.column.extent} keys"
        few = isinstance(self.row.extent, int) and self.row.extent <= self.few_rows
        how = "row by row" if few else f"tile {self.mr}x{self.nr}"
        how += " of bf16" if self.k.in_pairs and not few else ""
        skips = "" if self.mask is None else ", skipping hidden keys"
        skips += "" if self.length is None else ", each sequence at its own length"
        return f"attention {product(self.grid[:-1])} x ({sizes}), {how}{skips}"

    def emit(self, frame: Frame, task: Val) -> None:
        part, task = (
            unflatten(task, [None, frame.value(product(self.grid))]) if self.split else (0, task)
        )
        own = _FlashTask(self, frame, task)
        with when(self.length is None or own.count > 0):
            own.emit(part)


@dataclass(frozen=True, kw_only=True)
class AttentionMerge(Kernel):
    """Finishes the rows whose keys were split. Otherwise it has no task."""

    attention: FlashAttention
    split: KeySplit

    @property
    def tasks(self) -> Dim:
        return product(self.attention.grid) * minimum(self.split.parts - 1, 1)

    @property
    def scratch_bytes(self) -> Dim:
        return self.attention.scratch_bytes

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in (*self.attention.stores, *self.attention.stats))

    def describe(self) -> str:
        return "merge the parts of a long cache"

    def emit(self, frame: Frame, task: Val) -> None:
        _FlashTask(self.attention, frame, task).merge()


def partial_pitch(columns: Dim, lanes: int) -> Dim:
    return PARTIAL_HEADER + ceil_div(columns, lanes) * lanes


class _FlashTask:
    def __init__(self, plan: FlashAttention, frame: Frame, task: Int) -> None:
        self.frame, self.task, size = frame, task, frame.value
        *at, part = unflatten(task, [size(extent) for extent in plan.grid])
        self.plan, self.scope = plan, Emitter(frame).bind(dict(zip(plan.batch, at, strict=True)))
        self.key, self.lanes, self.block = plan.k.column, plan.k.lanes, size(plan.keys)
        self.all_rows, self.all_keys = size(plan.row.extent), size(self.key.extent)
        if plan.length is not None:
            self.all_keys = larger(smaller(self.scope[plan.length], self.all_keys), 0)
            self.all_rows = self.all_keys * size(plan.row.extent // self.key.extent)
        self.features: Range = 0, size(plan.k.depth.extent)
        self.columns: Range = 0, size(plan.v.column.extent)
        self.first = part * size(plan.rows)
        self.count = smaller(self.all_rows - self.first, size(plan.rows))
        starts = accumulate(map(product, plan.scratch_shapes), initial=0)
        self.queries, self.scores, self.accumulators, self.panel, self.maxima, self.denominators = (
            ScratchMatrix(frame.scratch.cast(f32) + size(start), size(pitch))
            for start, (_, pitch) in zip(starts, plan.scratch_shapes, strict=False)
        )

    def emit(self, part: Int) -> None:
        split = self.plan.split
        keys: Range = 0, self.all_keys
        is_whole: Val | bool = True
        if split:
            is_whole, first = word(self.frame.value(split.parts)).equals(1), part * split.keys
            last = smaller(first + split.keys, self.all_keys)
            keys = first, select(is_whole, word(self.all_keys), last)
        self._load_queries()
        if self.plan.mask is None:
            self._attend(*keys)
        else:
            self._attend_where_visible(keys)
        with when(is_whole):
            self._finish()
        if isinstance(is_whole, Val):
            with when(~is_whole), loop(0, self.count) as i:
                partial = self._partial(part, i)
                partial[0], partial[1] = self.maxima[i, 0].load(), self.denominators[i, 0].load()
                with loop(*self.columns, self.lanes) as j:
                    (partial + (PARTIAL_HEADER + j)).store(self.accumulators[i, j].load(self.lanes))

    def merge(self) -> None:
        """Each part counts by how far its maximum is below the greatest."""
        assert self.plan.split
        parts = self.frame.value(self.plan.split.parts)
        self._clear()
        with loop(0, self.count) as i:
            top, total = self.maxima[i, 0], self.denominators[i, 0]
            with loop(0, parts) as part:
                top.store(larger(self._partial(part, i)[0], top.load()))
            with loop(0, parts) as part:
                partial = self._partial(part, i)
                # A part with an infinite logit has its NaN in its denominator already.
                share = larger(exp_of_nonpositive(partial[0] - self._shift(i)), 0)
                total.store(fma(partial[1], share, total.load()))
                with loop(*self.columns, self.lanes) as j:
                    cell, own = self.accumulators[i, j], partial + (PARTIAL_HEADER + j)
                    cell.store(fma(own.load(self.lanes), share, cell.load(self.lanes)))
        self._finish()

    def _partial(self, part: Int, i: Val) -> Pointer:
        plan, size = self.plan, self.frame.value
        assert plan.split
        row = (part * size(product(plan.grid)) + self.task) * self.all_rows + i
        pitch = size(partial_pitch(plan.v.column.extent, self.lanes))
        return self.frame.pointer(plan.split.partials, f32) + row * pitch

    def _row(self, i: Int) -> Scope:
        return self.scope.bind({self.plan.row: self.first + i})

    def _load_queries(self) -> None:
        feature = self.plan.k.depth
        with loop(0, self.count) as i:
            for step in self._row(i).steps(Loop(feature, self.lanes, self.lanes)):
                self.queries[i, step.at[feature]].store(padded(step, step[self.plan.q], self.lanes))
        self._pair_left(self.plan.k, self.queries, self.features)

    def _pair_left(self, matrix: KVOperand, left: ScratchMatrix, depths: Range) -> None:
        with when(self.all_rows > self.plan.few_rows):
            matrix.pair_left(left, self.count, depths)

    def _clear(self) -> None:
        with loop(0, self.count) as i:
            self.maxima[i, 0].store(const(-math.inf, f32))
            self.denominators[i, 0].store(const(0, f32))
            with loop(*self.columns, self.plan.nr) as j:
                self.accumulators[i, j].store(const(0, f32, self.plan.nr))

    def _attend(self, first: Int, last: Int) -> None:
        self._clear()
        # Blocks start where they would untrimmed, so that trimming changes no bit.
        with loop(first // larger(self.block, 1) * self.block, last, self.block) as start:
            keys = larger(start, first), smaller(start + self.block, last)
            scores = self.scores.starting_at(start)
            self._multiply(
                self.plan.k, BlockProduct(self.queries, scores, self.count, self.features, keys)
            )
            with loop(0, self.count) as i:
                self._update_maximum(i, self._logits(i, scores, keys), start > first)
            with loop(0, self.count) as i:
                self._exponentiate(i, scores, keys)
                if self.plan.weight:
                    self._reweigh(i, scores, keys, self.plan.weight)
            weighted = BlockProduct(
                scores, self.accumulators, self.count, keys, self.columns, adds=True
            )
            self._pair_left(self.plan.v, scores, keys)
            self._multiply(self.plan.v, weighted)

    def _multiply(self, matrix: KVOperand, part: BlockProduct) -> None:
        """Where the number of rows is unknown, one kernel serves both a prompt and decoding."""
        if (few := self.all_rows <= self.plan.few_rows) is not False:
            with when(few):
                matrix.by_rows(self.scope, part, self.plan.together)
        if (many := self.all_rows > self.plan.few_rows) is not False:
            with when(many):
                mr, nr = self.plan.mr, self.plan.nr
                matrix.by_panels(self.scope, part, self.panel.start, mr, nr)

    def _logits(self, i: Val, scores: ScratchMatrix, keys: Range) -> Val:
        """Turn a row of scores into logits, padded with -inf, and return the greatest."""
        plan, row, nr = self.plan, self._row(i), self.plan.nr
        loads = (x for x in walk([plan.logit.result]) if isinstance(x, Load))
        row.hoist(load for load in loads if self.key not in load.indices)
        top = Var(const(-math.inf, f32, nr))
        for step in row.steps(Loop(self.key, nr, nr), *keys):
            assert step.span
            cell = scores[i, step.at[self.key]]
            logit = padded(step, plan.logit(step, cell.load(step.span.lanes)), nr, -math.inf)
            cell.store(logit)
            top.value = larger(logit, top.value)
        return fold_lanes(top.value, larger)

    def _update_maximum(self, i: Val, top: Val, has_earlier_blocks: Val) -> None:
        old = self.maxima[i, 0].load()
        new_max = larger(top, old)
        self.maxima[i, 0].store(new_max)
        with when(has_earlier_blocks & (new_max > old)):
            rescale = exp_of_nonpositive(old - new_max)
            self.denominators[i, 0].store(self.denominators[i, 0].load() * rescale)
            with loop(*self.columns, self.plan.nr) as j:
                self.accumulators[i, j].store(self.accumulators[i, j].load(self.plan.nr) * rescale)

    def _shift(self, i: Val) -> Val:
        """The running maximum, or 0 while the row has seen nothing but -inf."""
        new_max = self.maxima[i, 0].load()
        return select(new_max > -math.inf, new_max, 0)

    def _exponentiate(self, i: Val, scores: ScratchMatrix, keys: Range) -> None:
        nr = self.plan.nr
        shift, total = self._shift(i), Var(const(0, f32, nr))
        with loop(*keys, nr) as j:
            weight = exp_of_nonpositive(scores[i, j].load(nr) - shift)
            total.value += weight
            # The denominator alone remembers a NaN that the mode will turn into zeros.
            scores[i, j].store(larger(weight, 0) if self.plan.mode == "nan_as_zero" else weight)
        self.denominators[i, 0].store(
            self.denominators[i, 0].load() + fold_lanes(total.value, operator.add)
        )

    def _normaliser(self, i: Val) -> Val:
        total = self.denominators[i, 0].load()
        if self.plan.mode == "none":  # with no keys at all, the product is an empty sum
            return select(word(self.all_keys).equals(0), 0, 1.0 / total)
        void = total.equals(0) if self.plan.mode == "inf_as_zero" else ~(total > 0)
        return select(void, 0, 1.0 / total)

    def _reweigh(self, i: Val, scores: ScratchMatrix, keys: Range, weight: ScoreFunction) -> None:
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
                new_max, total = self.maxima[i, 0].load(), self.denominators[i, 0].load()
                if plan.mode == "none":
                    total = select(total.equals(0), math.nan, total)
                row.given(STATS, new_max + log(total)).store(store)
            for step in row.steps(Loop(column, self.lanes, self.lanes)):
                assert step.span
                output = self.accumulators[i, step.at[column]].load(step.span.lanes) * normaliser
                finished = step.given(OUTPUT, output)
                for store in plan.stores:
                    finished.store(store)

    def _attend_where_visible(self, keys: Range) -> None:
        """Skip the hidden keys at both ends. If a row then turns out to see no key at all, its
        softmax is over the hidden ones, so the task runs again without skipping."""
        nr, panels = self.plan.nr, (self.all_keys + self.plan.nr - 1) // self.plan.nr
        is_whole = word(keys[1] - keys[0]).equals(self.all_keys)
        trims = Var(is_whole & (word(self.all_rows) > self.plan.few_rows))
        again = Var(const(False, boolean))
        with repeat(lambda: again.value):
            first, last = map(Var, keys)
            with when(trims.value):
                kept = panels - self._skippable_panels((panels - 1) * nr, -nr, panels)
                first.value = self._skippable_panels(0, nr, kept) * nr
                last.value = smaller(kept * nr, self.all_keys)
            self._attend(first.value, last.value)
            lowest = Var(const(math.inf, f32))
            with loop(0, self.count) as i:
                lowest.value = smaller(self.maxima[i, 0].load(), lowest.value)
            again.value = (last.value - first.value < keys[1] - keys[0]) & (lowest.value < VISIBLE)
            trims.value = False

    def _skippable_panels(self, start: Int, step: int, most: Int) -> Val:
        """How many panels of keys, one after another, add nothing to any row."""
        with block():
            found, skippable = Var(0), Var(const(False, boolean))
            with when(most > 0), repeat(lambda: skippable.value & (found.value < most)):
                first = start + found.value * step
                keys = first, smaller(first + self.plan.nr, self.all_keys)
                skippable.value = self._is_hidden(keys)
                with when(skippable.value):  # a NaN spreads even from behind a mask
                    skippable.value = self.plan.k.is_moderate(self.scope, self.features, keys)
                    skippable.value &= self.plan.v.is_moderate(self.scope, keys, self.columns)
                found.value += skippable.value.to(s64)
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

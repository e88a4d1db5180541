"""Attention with a running softmax: the scores of one block of keys are all that is ever stored.

A task is one panel of queries. Scores are computed transposed, with queries across the lanes, so
the softmax needs no operation across lanes, and keys and values are read where they lie.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from opweld.formula.expr import Expr, Given, Load
from opweld.jit.control import Var, loop, when, word
from opweld.jit.lanes import first_lanes, transposed
from opweld.jit.maths import exp_of_nonpositive
from opweld.jit.values import Int, Val, const, fma, larger, select, shuffle, smaller
from opweld.kernels.brgemm import Dot, Strip, Tile, vector_lanes
from opweld.kernels.scope import Loop, Scope, Span, Store
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, product, stride_of, unflatten
from opweld.tensor.dtypes import f32
from opweld.tensor.memory import Buffer

SCORE, MIX = Given(f32, (), "score"), Given(f32, (), "mix")


@dataclass(frozen=True)
class Attention(Kernel):
    batch: tuple[Index, ...]
    query: Index
    key: Index
    feature: Index  # of queries and keys
    column: Index  # of values
    q: Expr
    k: Load
    v: Load
    logit: Expr  # what the softmax sees, in terms of SCORE: scaled, masked or anything pointwise
    mode: str  # the softmax's
    stores: tuple[Store, ...]  # in terms of MIX
    lanes: int
    height: int  # of a register tile
    width: int  # of a register tile, and the queries in a task
    keys: int  # in a block

    @property
    def grid(self) -> list[Dim]:
        return [*(index.extent for index in self.batch), ceil_div(self.query.extent, self.width)]

    @property
    def tasks(self) -> Dim:
        return product(self.grid)

    @property
    def scratch_rows(self) -> list[Dim]:
        """For packed queries, scores, mixed values and one factor a query; each `width` wide."""
        features = ceil_div(self.feature.extent, self.lanes) * self.lanes
        return [features, self.keys, ceil_div(self.column.extent, self.lanes) * self.lanes, 1]

    @property
    def scratch_bytes(self) -> Dim:
        return 4 * self.width * sum(self.scratch_rows)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        heads, sizes = (
            product(self.grid[:-1]),
            f"{self.query.extent} queries x {self.key.extent} keys",
        )
        return (
            f"attention {heads} x ({sizes}), tile {self.height}x{self.width}, key block {self.keys}"
        )

    def emit(self, frame: Frame, task: Val) -> None:
        _Task(self, frame, task).emit()


class _Task:
    def __init__(self, plan: Attention, frame: Frame, task: Val) -> None:
        self.plan, self.size = plan, frame.value
        *at, panel = unflatten(task, [self.size(extent) for extent in plan.grid])
        self.scope = Scope(frame).bind(dict(zip(plan.batch, at, strict=True)))
        self.first = panel * plan.width
        whole = plan.query.extent % plan.width == 0
        self.count: Int = (
            plan.width if whole else smaller(self.size(plan.query.extent) - self.first, plan.width)
        )
        starts = (sum(plan.scratch_rows[:n]) * plan.width for n in range(4))
        self.queries, self.scores, self.mixed, self.factors = (
            frame.scratch.cast(f32) + self.size(start) for start in starts
        )
        self.pitch = _static(plan.scratch_rows[2])  # of one query's row in `mixed`
        self.vectors = range(0, plan.width, plan.lanes)

    def emit(self) -> None:
        plan, keys = self.plan, self.size(self.plan.key.extent)
        self._pack_queries()
        with loop(0, self.pitch * plan.width, plan.lanes) as at:
            (self.mixed + at).store(const(0, f32, plan.lanes))
        peaks = [Var(const(-math.inf, f32, plan.lanes)) for _ in self.vectors]
        totals = [Var(const(0, f32, plan.lanes)) for _ in self.vectors]
        with loop(0, keys, plan.keys) as start:
            count = smaller(keys - start, plan.keys)
            before = [peak.value for peak in peaks]
            self._score(start, count, peaks)
            self._exponentiate(count, before, [peak.value for peak in peaks], totals)
            self._mix(start, count)
        for j, total in zip(self.vectors, totals, strict=True):
            (self.factors + j).store(total.value)
        self._finish()

    def _pack_queries(self) -> None:
        """Transpose the panel, a square at a time. A partial panel repeats its last query."""
        plan = self.plan
        with loop(0, plan.width, plan.lanes) as j:
            for scope in self.scope.steps(Loop(plan.feature, plan.lanes)):
                rows = []
                for i in range(plan.lanes):
                    row = scope.bind({plan.query: self.first + smaller(j + i, self.count - 1)})[
                        plan.q
                    ]
                    rows.append(shuffle(row, None, [n % row.lanes for n in range(plan.lanes)]))
                corner = self.queries + (scope.at[plan.feature] * plan.width + j)
                for i, column in enumerate(transposed(rows)):
                    (corner + i * plan.width).store(column)

    def _score(self, start: Val, count: Val, peaks: list[Var]) -> None:
        plan = self.plan
        step = self.size(stride_of(plan.k.offset, plan.feature) or 0)
        spans = [Span(plan.query, plan.lanes, self._real(j)) for j in self.vectors]
        with loop(0, count, plan.height) as top:
            keys = [start + smaller(top + i, count - 1) for i in range(plan.height)]
            rows = [self.scope.bind({plan.key: key, plan.feature: 0}) for key in keys]
            tile = Tile(Dot(), plan.height, [plan.lanes] * len(self.vectors))
            a, b = (
                Strip([row.pointer(plan.k) for row in rows], step),
                Strip([self.queries], plan.width),
            )
            tile.add_products(a, b, self.size(plan.feature.extent))
            for i, j, total in tile:
                scope = rows[i].bind({plan.query: self.first + j}, spans[j // plan.lanes])
                logit = scope.given(SCORE, total.value)[plan.logit].splat(plan.lanes)
                (self.scores + ((top + i) * plan.width + j)).store(logit)
                peaks[j // plan.lanes].value = larger(logit, peaks[j // plan.lanes].value)

    def _real(self, j: int) -> Val | None:
        return None if isinstance(self.count, int) else first_lanes(self.count - j, self.plan.lanes)

    def _exponentiate(
        self, count: Val, before: list[Val], peaks: list[Val], totals: list[Var]
    ) -> None:
        """Turn scores into weights, and note how much the earlier blocks must shrink."""
        plan = self.plan
        shifts = [select(peak > -math.inf, peak, 0) for peak in peaks]  # no key seen yet
        sums = [Var(const(0, f32, plan.lanes)) for _ in self.vectors]
        with loop(0, count) as key:
            for j, shift, total in zip(self.vectors, shifts, sums, strict=True):
                cell = self.scores + (key * plan.width + j)
                weight = exp_of_nonpositive(cell.load(plan.lanes) - shift)
                cell.store(weight)
                total.value += weight
        for j, old, shift, total, new in zip(
            self.vectors, before, shifts, totals, sums, strict=True
        ):
            shrink = exp_of_nonpositive(old - shift)
            (self.factors + j).store(shrink)
            total.value = fma(total.value, shrink, new.value)

    def _mix(self, start: Val, count: Val) -> None:
        """mixed = mixed * shrink + weights @ values"""
        plan = self.plan
        tiles = -(-plan.width // plan.height)
        bounds = [plan.width * n // tiles for n in range(tiles + 1)]
        for scope in self.scope.bind({plan.key: start}).steps(Loop(plan.column, plan.width)):
            assert scope.span
            values = Strip(
                [scope.pointer(plan.v)], self.size(stride_of(plan.v.offset, plan.key) or 0)
            )
            corner = self.mixed + scope.at[plan.column]
            for top, bottom in pairwise(bounds):
                with when(top == 0 or self.count > top):
                    tile = Tile(Dot(), bottom - top, vector_lanes(scope.span.lanes, plan.lanes))
                    cells = [
                        (top + i, corner + ((top + i) * self.pitch + j), s) for i, j, s in tile
                    ]
                    for row, cell, total in cells:
                        total.value = cell.load(total.value.lanes) * self.factors[row]
                    weights = Strip([self.scores + row for row in range(top, bottom)], plan.width)
                    tile.add_products(weights, values, count)
                    for _, cell, total in cells:
                        cell.store(total.value)

    def _finish(self) -> None:
        plan = self.plan
        with loop(0, self.count) as i:
            total = self.factors[i]
            # With no keys at all, the product is an empty sum in any mode.
            void = {"none": total < 0, "inf_as_zero": total.equals(0), "nan_as_zero": ~(total > 0)}
            empty = void[plan.mode] | word(self.size(plan.key.extent)).equals(0)
            scale, row = 1.0 / total, self.scope.bind({plan.query: self.first + i})
            for scope in row.steps(Loop(plan.column, plan.lanes)):
                assert scope.span
                mix = (self.mixed + (i * self.pitch + scope.at[plan.column])).load(scope.span.lanes)
                for store in plan.stores:
                    scope.given(MIX, select(empty, 0, mix * scale)).store(store)


def _static(size: Dim) -> int:
    assert isinstance(size, int)
    return size

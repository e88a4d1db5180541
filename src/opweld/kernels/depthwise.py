"""A sum over a sliding window, with vectors along the channels.

A few neighbouring pixels of a row are summed together, so each input and each weight is loaded
once for all of them. Taps that fall in the padding are left out while tracing.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from opweld.formula.expr import TRUE, Expr, Given, substitute
from opweld.formula.field import Field
from opweld.jit.control import Var, block, loop, when
from opweld.jit.values import Int, Val, const, fma, smaller
from opweld.kernels.axes import Space
from opweld.kernels.epilogue import Pending
from opweld.kernels.planning import TASK_WORK
from opweld.kernels.region import Steps
from opweld.kernels.scope import Loop, Scope, Store
from opweld.kernels.staging import Sum
from opweld.runtime.kernel import Frame, Kernel
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Index, ceil_div, product, static, stride_of, unflatten
from opweld.tensor.memory import Buffer


@dataclass(frozen=True)
class Row:
    """Along the last spatial axis, `pixel` and `tap` read `source`, if it is within its extent."""

    pixel: Index
    tap: Index
    source: Index
    first: int
    stride: int
    dilation: int

    def reads(self, start: int, count: int) -> tuple[tuple[int, int, int], ...]:
        """(source, pixel, tap) for some pixels, counted from the first of them and its source."""
        return tuple(
            (at, i, tap)
            for i in range(count)
            for tap in range(static(self.tap.extent))
            if 0
            <= (at := self.first + i * self.stride + tap * self.dilation) + start * self.stride
            < static(self.source.extent)
        )


@dataclass(frozen=True)
class Depthwise(Kernel):
    outer: tuple[Index, ...]  # the batch and the other spatial axes
    taps: tuple[Index, ...]  # of those axes
    inside: Expr  # whether they lie within the input
    row: Row
    channels: Loop
    a: Expr
    b: Expr
    total: Given
    stores: tuple[Store, ...]
    pixels: int  # summed together

    @property
    def _rows(self) -> Dim:
        return product(index.extent for index in self.outer)

    @property
    def _chunk(self) -> int:
        return max(
            TASK_WORK // max(static(self.row.pixel.extent * self.channels.index.extent), 1), 1
        )

    @property
    def tasks(self) -> Dim:
        return ceil_div(self._rows, self._chunk)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    @property
    def operations(self) -> Dim:
        indices = (*self.taps, self.row.tap, self.row.pixel, self.channels.index)
        return 2 * self._rows * product(index.extent for index in indices)

    def describe(self) -> str:
        window = "x".join(str(index.extent) for index in (*self.taps, self.row.tap))
        sizes = f"{self._rows} x {self.row.pixel.extent} x {self.channels.index.extent}"
        return f"depthwise {sizes}, window {window}, {self.pixels} pixels at once"

    def emit(self, frame: Frame, task: Val) -> None:
        width, whole = static(self.row.pixel.extent), Scope(frame)
        whole.hoist(store.value for store in self.stores)
        blocks = [
            (start, min(self.pixels, width - start)) for start in range(0, width, self.pixels)
        ]
        with loop(
            task * self._chunk, smaller((task + 1) * self._chunk, frame.value(self._rows))
        ) as number:
            at = unflatten(number, [frame.value(index.extent) for index in self.outer])
            scope = whole.bind(dict(zip(self.outer, at, strict=True)))
            # Blocks that meet the padding alike, such as all inner ones, share their code.
            for (count, reads), same in groupby(blocks, lambda b: (b[1], self.row.reads(*b))):
                starts = [start for start, _ in same]
                with loop(starts[0], starts[-1] + 1, self.pixels) as start:
                    for channels in scope.steps(self.channels):
                        with block():
                            self._emit_block(channels, start, count, reads)

    def _emit_block(
        self, scope: Scope, start: Int, count: int, reads: tuple[tuple[int, int, int], ...]
    ) -> None:
        assert scope.span
        row, extents = self.row, [index.extent for index in self.taps]
        sums = [Var(const(0, self.total.dtype, scope.span.lanes)) for _ in range(count)]
        uses = defaultdict[int, list[tuple[int, int]]](list)
        for source, pixel, tap in sorted(reads):
            uses[source].append((pixel, tap))
        with loop(0, scope.position(product(extents))) as number:
            at = unflatten(number, list(map(scope.position, extents)))
            line = scope.bind(dict(zip(self.taps, at, strict=True)))
            with when(self.inside is TRUE or line[self.inside]):
                weights = [
                    line.bind({row.tap: tap})[self.b] for tap in range(static(row.tap.extent))
                ]
                for source, pairs in uses.items():
                    value = line.bind({row.source: start * row.stride + source})[self.a]
                    for pixel, tap in pairs:
                        sums[pixel].value = fma(value, weights[tap], sums[pixel].value)
        scope.hoist(store.value for store in self.stores)
        for pixel, total in enumerate(sums):
            for store in self.stores:
                scope.bind({row.pixel: start + pixel}).given(self.total, total.value).store(store)


def plan_depthwise(loops: Sum, x: Field, y: Field, steps: Steps) -> Pending | None:
    """None unless the sum is a depthwise convolution whose rows have a known width."""
    if not (loops.depthwise and loops.is_convolution):
        return None
    (group, *outer, pixel), (*taps, tap, channel) = loops.outer, loops.summed
    axis = loops.a_order[-2]
    position, source = loops.a_at[axis], Index(x.shape[axis])
    first = dims.substitute(position, {pixel: 0, tap: 0})
    stride, dilation = (stride_of(position, index) for index in (pixel, tap))
    sizes = (pixel.extent, tap.extent, source.extent, group.extent)
    if not (isinstance(first, int) and isinstance(stride, int) and isinstance(dilation, int)):
        return None
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    at, ones = (*loops.a_at[:axis], source, *loops.a_at[axis + 1 :]), {channel: 0, loops.column: 0}
    inside, a, b = substitute([x.contains(at), x[at], y[loops.b_at]], ones)
    total, width = Given(a.dtype, (), "sum"), static(pixel.extent)
    most = max(steps.target.registers * 3 // 4 - static(tap.extent) - 1, 4)
    pixels = -(-width // -(-width // most))
    row = Row(pixel, tap, source, first, stride, dilation)

    def finish(stores: Sequence[Store]) -> None:
        space = Space(stores)
        space.roots = substitute(space.roots, ones)
        window = tuple(outer), tuple(taps), inside, row, Loop(group, steps.target.lanes)
        steps.kernels.append(Depthwise(*window, a, b, total, space.stores, pixels))

    return Pending(total, finish)

"""Direct depthwise convolution, with vectors along the channels.

    parallel for each chunk of output rows:                              a task
        for each row, and each block of neighbouring pixels in it:
            for each vector of channels:
                sums[pixel] = 0                                          in registers
                for each row of taps that lies inside the image:
                    for each input pixel that the block reads:           unrolled
                        sums[pixel] += x * w[tap], for each pixel and tap that meet there
                out[pixel] = epilogue(sums[pixel])

So each input and each weight is loaded once for the whole block, and no padded copy is made. Along
a row of known width, taps that fall in the padding are left out while tracing. Otherwise the blocks
at its ends guard each load and store.

Groups of a few channels run the same way. A vector then holds the outputs of several groups, a
group's inputs count as more rows of taps, and a shuffle brings each lane its own.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from opweld.formula.expr import TRUE, Expr, Load, Placeholder, as_expr, substitute, walk
from opweld.formula.field import masked
from opweld.jit.control import Var, block, loop, when
from opweld.jit.values import Val, const, fma, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.codegen.shuffles import WIDEST_RUN
from opweld.kernels.common import TASK_WORK
from opweld.kernels.context import PlanContext
from opweld.kernels.conv.spec import ConvolutionSpec
from opweld.kernels.epilogue import Epilogue
from opweld.kernels.gemm.formats.int8 import rescaled
from opweld.kernels.gemm.naive import operand_fields, plan_naive
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.loopnest.space import substitute_stores
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor import evaluation
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, product, static, stride_of, unflatten
from opweld.tensor.memory import Buffer

Reads: TypeAlias = tuple[tuple[int, int, int], ...]

# In a block, if the width is unknown. So many sums hide the latency of a multiply-add, and most
# widths are a multiple of it.
PIXELS_OF_ANY_ROW = 8


@dataclass(frozen=True, kw_only=True)
class RowWindow:
    """Along the last spatial axis, `pixel` and `tap` read `source`, if it is within its extent."""

    pixel: Index
    tap: Index
    source: Index
    first: int
    stride: int
    dilation: int

    def reads(self, count: int, start: int | None = None) -> Reads:
        """Each (source, pixel, tap) of a block of pixels. With its `start`, only those in the row.

        Pixels count from the block's `start`, and sources from `start * stride`.
        """
        found = []
        for pixel in range(count):
            for tap in range(static(self.tap.extent)):
                source = self.first + pixel * self.stride + tap * self.dilation
                if start is None or 0 <= source + start * self.stride < static(self.source.extent):
                    found.append((source, pixel, tap))
        return tuple(found)


@dataclass(frozen=True, kw_only=True)
class Depthwise(Kernel):
    outer: tuple[Index, ...]  # the batch and the other spatial axes
    taps: tuple[Index, ...]  # of those axes
    inside: Expr  # whether they lie within the input
    row: RowWindow
    channels: Loop
    a: Expr
    guarded_a: Expr  # zero beyond the ends of the row
    b: Expr
    total: Placeholder
    stores: tuple[Store, ...]
    pixels: int  # in a block

    @property
    def _rows(self) -> Dim:
        return product(index.extent for index in self.outer)

    @property
    def _chunk(self) -> Dim:
        row = self.row.pixel.extent * self.channels.index.extent
        return maximum(TASK_WORK // maximum(row, 1), 1)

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
        whole, chunk = Emitter(frame), frame.value(self._chunk)
        whole.hoist(store.value for store in self.stores)
        with loop(task * chunk, smaller((task + 1) * chunk, frame.value(self._rows))) as number:
            at = unflatten(number, [frame.value(index.extent) for index in self.outer])
            scope = whole.bind(dict(zip(self.outer, at, strict=True)))
            is_known = all(isinstance(i.extent, int) for i in (self.row.pixel, self.row.source))
            (self._emit_known_row if is_known else self._emit_any_row)(scope)

    def _emit_known_row(self, scope: Scope) -> None:
        """Blocks that meet the padding alike, such as all inner ones, share their code."""
        width = static(self.row.pixel.extent)
        counts = {start: min(self.pixels, width - start) for start in range(0, width, self.pixels)}
        kinds = itertools.groupby(counts, lambda at: (counts[at], self.row.reads(counts[at], at)))
        for (count, reads), same in kinds:
            starts = list(same)
            with loop(starts[0], starts[-1] + 1, self.pixels) as start:
                self._emit_block(scope, start, count, reads, is_guarded=False)

    def _emit_any_row(self, scope: Scope) -> None:
        row, reads = self.row, self.row.reads(self.pixels)
        width, sources = (scope.position(index.extent) for index in (row.pixel, row.source))
        with loop(0, width, self.pixels) as start:
            first, last = (start * row.stride + pick(reads)[0] for pick in (min, max))
            is_inner = (first >= 0) & (last < sources) & (start + self.pixels <= width)
            for condition, is_guarded in ((is_inner, False), (~is_inner, True)):
                with when(condition):
                    self._emit_block(scope, start, self.pixels, reads, is_guarded)

    def _emit_block(
        self, scope: Scope, start: Val, count: int, reads: Reads, is_guarded: bool
    ) -> None:
        width = scope.position(self.row.pixel.extent)
        for step in scope.steps(self.channels):
            with block():
                sums = self._sums(
                    step, start, count, reads, self.guarded_a if is_guarded else self.a
                )
                step.hoist(store.value for store in self.stores)
                self._prefetch(step, start + count, count)
                for pixel, total in enumerate(sums):
                    with when(not is_guarded or start + pixel < width):
                        done = step.bind({self.row.pixel: start + pixel})
                        for store in self.stores:
                            done.given(self.total, total.value).store(store)

    def _prefetch(self, scope: Scope, start: Val, count: int) -> None:
        """What the next block is the first to touch: its last row of taps, and its results."""
        row, stride = self.row, self.row.stride
        last = scope.bind({tap: scope.position(tap.extent) - 1 for tap in self.taps})
        for load in (x for x in walk([self.a]) if isinstance(x, Load) and row.source in x.indices):
            for source in range(count * stride):
                last.bind({row.source: start * stride + source}).pointer(load).prefetch()
        for store, pixel in itertools.product(self.stores, range(count)):
            scope.bind({row.pixel: start + pixel}).pointer(store.to).prefetch()

    def _sums(self, scope: Scope, start: Val, count: int, reads: Reads, a: Expr) -> list[Var]:
        row, extents = self.row, [index.extent for index in self.taps]
        sums = [Var(const(0, self.total.dtype, scope.lanes)) for _ in range(count)]
        uses = defaultdict[int, list[tuple[int, int]]](list)
        for source, pixel, tap in sorted(reads):
            uses[source].append((pixel, tap))
        with loop(0, scope.position(product(extents))) as number:
            at = unflatten(number, list(map(scope.position, extents)))
            line = scope.bind(dict(zip(self.taps, at, strict=True)))
            with when(self.inside is TRUE or line[self.inside]):
                weights = cache(lambda tap: line.bind({row.tap: tap})[self.b])
                for source, pairs in uses.items():
                    value = line.bind({row.source: start * row.stride + source})[a]
                    for pixel, tap in pairs:
                        sums[pixel].value = fma(value, weights(tap), sums[pixel].value)
        return sums


def has_narrow_groups(spec: ConvolutionSpec, lanes: int) -> bool:
    """Whether a group would leave most of a GEMM's vector empty, and a shuffle can feed its
    lanes."""
    inputs, outputs = spec.summed[-1].extent, spec.column.extent
    if spec.group.extent == 1 or not (isinstance(inputs, int) and isinstance(outputs, int)):
        return False
    is_narrow = 0 < outputs < lanes and lanes % outputs == 0 and 0 < inputs * outputs <= lanes
    return is_narrow and inputs <= WIDEST_RUN * outputs


def plan_depthwise(
    spec: ConvolutionSpec, a: GemmOperand, b: GemmOperand, epilogue: Epilogue, context: PlanContext
) -> Kernel:
    """The generic loop nest stands in where the window is unknown."""
    (group, *outer, pixel), (*taps, tap, channel) = spec.outer, spec.summed
    axis, lanes = spec.a_order[-2], context.target.lanes
    row = _row_window(spec.a_at[axis], pixel, tap, Index(a.value.shape[axis]))
    if row is None:
        return plan_naive(spec, a, b, epilogue, context, along=group)
    image, filters = operand_fields(spec, a, b, group, context)
    at = (*spec.a_at[:axis], row.source, *spec.a_at[axis + 1 :])
    output, width = Index(group.extent * spec.column.extent), spec.column.extent
    by_output = {group: output // width, spec.column: output % width}
    by_output |= {channel: 0} if channel.extent == 1 else {}
    in_row = (as_expr(row.source) >= 0) & (as_expr(row.source) < row.source.extent)
    has_row = image.contains((*at[:axis], None, *at[axis + 1 :]))
    parts = has_row, image[at], masked(image[at], in_row), filters[spec.b_at]
    inside, x, guarded_x, w = substitute(parts, by_output)
    total = Placeholder(x.dtype, (), "sum")
    pixels = PIXELS_OF_ANY_ROW
    if isinstance(pixel.extent, int):
        # The accumulators take three quarters of the registers, less a row of weights and an input.
        most = max(context.target.registers * 3 // 4 - static(tap.extent) - 1, PIXELS_OF_ANY_ROW)
        pixels = static(ceil_div(pixel.extent, ceil_div(pixel.extent, most)))
    return Depthwise(
        outer=tuple(outer),
        taps=(*taps, channel) if channel.extent != 1 else tuple(taps),
        inside=inside,
        row=row,
        channels=Loop(output, lanes, lanes, alignment=lanes),
        a=x,
        guarded_a=guarded_x,
        b=w,
        total=total,
        stores=substitute_stores(epilogue(rescaled(total, spec, a, b)), by_output),
        pixels=pixels,
    )


def _row_window(position: Dim, pixel: Index, tap: Index, source: Index) -> RowWindow | None:
    """`position` is what a pixel and a tap read. None if the window is unknown, or a size is 0."""
    first = evaluation.substitute(position, {pixel: 0, tap: 0})
    stride, dilation = (stride_of(position, index) for index in (pixel, tap))
    if not (isinstance(first, int) and isinstance(stride, int) and isinstance(dilation, int)):
        return None
    if not isinstance(tap.extent, int) or 0 in (pixel.extent, tap.extent, source.extent):
        return None
    return RowWindow(
        pixel=pixel, tap=tap, source=source, first=first, stride=stride, dilation=dilation
    )

"""Direct depthwise convolution, with vectors along the channels.

    parallel for each chunk of output rows:                              a task
        for each row, and each block of neighbouring pixels in it:
            for each vector of channels:
                sums[pixel] = 0                                          in registers
                for each row of taps that lies inside the image:
                    for each input pixel that the block reads:           unrolled
                        sums[pixel] += x * w[tap], for each pixel and tap that meet there
                out[pixel] = epilogue(sums[pixel])

So each input and each weight is loaded once for the whole block. Along a row, taps that fall in the
padding are left out while tracing, and no padded copy is made.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from opweld.formula.expr import TRUE, Expr, Placeholder, substitute
from opweld.jit.control import Var, block, loop, when
from opweld.jit.values import Int, Val, const, fma, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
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
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Index, ceil_div, product, static, stride_of, unflatten
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class RowWindow:
    """Along the last spatial axis, `pixel` and `tap` read `source`, if it is within its extent."""

    pixel: Index
    tap: Index
    source: Index
    first: int
    stride: int
    dilation: int

    def reads(self, start: int, count: int) -> tuple[tuple[int, int, int], ...]:
        """Each (source, pixel, tap) of a block of pixels that lies inside the row.

        Pixels count from the block's `start`, and sources from `start * stride`.
        """
        found = []
        for pixel in range(count):
            for tap in range(static(self.tap.extent)):
                source = self.first + pixel * self.stride + tap * self.dilation
                if 0 <= source + start * self.stride < static(self.source.extent):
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
    b: Expr
    total: Placeholder
    stores: tuple[Store, ...]
    pixels: int  # in a block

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
        width, whole = static(self.row.pixel.extent), Emitter(frame)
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


def plan_depthwise(
    spec: ConvolutionSpec, a: GemmOperand, b: GemmOperand, epilogue: Epilogue, context: PlanContext
) -> Kernel:
    """The generic loop nest stands in where the width of a row is unknown."""
    (group, *outer, pixel), (*taps, tap, channel) = spec.outer, spec.summed
    axis = spec.a_order[-2]
    row = _row_window(spec.a_at[axis], pixel, tap, Index(a.value.shape[axis]))
    if row is None:
        return plan_naive(spec, a, b, epilogue, context, along=group)
    image, filters = operand_fields(spec, a, b, group, context)
    at = (*spec.a_at[:axis], row.source, *spec.a_at[axis + 1 :])
    one_channel = {channel: 0, spec.column: 0}
    inside, x, w = substitute([image.contains(at), image[at], filters[spec.b_at]], one_channel)
    total = Placeholder(x.dtype, (), "sum")
    # The accumulators take three quarters of the registers, less a row of weights and an input.
    most = max(context.target.registers * 3 // 4 - static(tap.extent) - 1, 4)
    blocks = ceil_div(pixel.extent, most)
    return Depthwise(
        outer=tuple(outer),
        taps=tuple(taps),
        inside=inside,
        row=row,
        channels=Loop(group, context.target.lanes),
        a=x,
        b=w,
        total=total,
        stores=substitute_stores(epilogue(rescaled(total, spec, a, b)), one_channel),
        pixels=static(ceil_div(pixel.extent, blocks)),
    )


def _row_window(position: Dim, pixel: Index, tap: Index, source: Index) -> RowWindow | None:
    """`position` is what a pixel and a tap read. None if a size is unknown or 0."""
    first = dims.substitute(position, {pixel: 0, tap: 0})
    stride, dilation = (stride_of(position, index) for index in (pixel, tap))
    if not (isinstance(first, int) and isinstance(stride, int) and isinstance(dilation, int)):
        return None
    if not all(isinstance(i.extent, int) and i.extent > 0 for i in (pixel, tap, source)):
        return None
    return RowWindow(
        pixel=pixel, tap=tap, source=source, first=first, stride=stride, dilation=dilation
    )

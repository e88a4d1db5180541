"""Transposed convolution, and the gradient of a convolution's data, by sub-pixel decomposition.

With a stride, an output pixel sees only every so many taps. Pixels that see the same taps form a
phase, and each phase is an ordinary convolution of stride 1 that writes every so many pixels:

    for each phase (one for each remainder by the strides):              a kernel of its own
        out[first + stride * pixel] = sum over the phase's taps and channels of x * w

So no zero is inserted, and none is multiplied.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd, prod

from opweld.errors import UnsupportedError
from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import At, full
from opweld.kernels.codegen.plan import Store
from opweld.kernels.context import PlanContext
from opweld.kernels.conv.plan import plan_algorithm
from opweld.kernels.conv.spec import ConvolutionSpec
from opweld.kernels.epilogue import compose_post_ops
from opweld.kernels.gemm.prologue import AnchorRegion
from opweld.kernels.loopnest.kernel import plan_loop_nest, store_at
from opweld.kernels.region import Region
from opweld.ops.transposed import BackwardDataLike
from opweld.ops.window import Slide, channels_last, from_channels_first, permuted
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, Shape, ceil_div, maximum, minimum

MOST_PHASES = 4096  # each is a kernel to plan; this allows strides of 64 in two axes


@dataclass(frozen=True, kw_only=True)
class Phase:
    """Along one axis, the outputs that see the same taps."""

    first: Dim  # output; the others follow at the stride
    count: Dim
    last_tap: Dim  # the taps run backward, so that the input is read forward
    taps: Dim
    tap_step: int
    source: Dim  # the input that the first output reads with the last tap
    source_step: int

    @property
    def end(self) -> Dim:
        """One past the last input that is read."""
        return self.source + self.count + (self.taps - 1) * self.source_step


def phases(slide: Slide) -> Iterator[Phase]:
    """Input `i` and tap `k` meet in the output `i * stride + k * dilation - before`."""
    stride, common = slide.stride, gcd(slide.stride, slide.dilation)
    tap_step, source_step = stride // common, slide.dilation // common
    first_taps = {k * slide.dilation % stride: k for k in range(tap_step)}
    for rest in range(stride):
        start = ceil_div(slide.before - rest, stride)
        count = ceil_div(slide.before + slide.size - rest, stride) - start
        taps = ceil_div(slide.taps - first_taps[rest], tap_step) if rest in first_taps else 0
        last = first_taps.get(rest, 0) + (taps - 1) * tap_step
        source = start - (last * slide.dilation - rest) // stride
        if count != 0:
            first = start * stride + rest - slide.before
            yield Phase(
                first=first,
                count=count,
                last_tap=last,
                taps=taps,
                tap_step=tap_step,
                source=source,
                source_step=source_step,
            )


def plan_transposed(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (anchors := region.of_kind(BackwardDataLike)):
        return None
    parts = AnchorRegion(region, anchors, context)
    op, (src, weights, *bias), (dst,) = parts.anchor.op, parts.anchor.inputs, parts.anchor.outputs
    assert isinstance(op, BackwardDataLike)
    slides = op.windows(dst.shape, weights.shape, src.shape)
    order = channels_last(op.data_format, src.rank)
    if (count := prod(op.strides)) > MOST_PHASES:
        raise UnsupportedError(f"its strides multiply to {count:,}; the most is {MOST_PHASES:,}")
    axes = [list(phases(slide)) for slide in slides]
    # All phases have the same borders, and so share one padded copy of the input.
    spatial = zip(order[1:-1], axes, strict=True)
    reads = {axis: _reads(each, src.shape[axis]) for axis, each in spatial}
    borders = {axis: read for axis, read in reads.items() if read != (0, src.shape[axis])}
    a, b, post_ops = parts.operand(src), parts.operand(weights), parts.post_ops()
    outputs = {value: context.allocate(value, order) for value in region.outputs}

    def epilogue(at: At, total: Expr) -> list[Store]:
        result = full(dst.shape, total)
        if bias:
            result += parts.field(bias[0]).along(order[-1], dst.rank)
        fields = compose_post_ops(dst, result, post_ops, order, context)
        return [store_at(view, fields[value], at) for value, view in outputs.items()]

    kernels: list[Kernel] = []
    for phase in itertools.product(*axes):
        spec, at = _phase_spec(op, slides, phase, src.shape[0], weights.shape, borders)
        if any(along_axis.taps == 0 for along_axis in phase):  # these outputs get only the bias
            stores = epilogue(at, as_expr(0.0))
            kernels.append(plan_loop_nest((*spec.outer, spec.column), stores, context.target))
        else:
            kernels += plan_algorithm(spec, a, b, partial(epilogue, at), context)
    return kernels


def _reads(axis: Sequence[Phase], size: Dim) -> tuple[Dim, Dim]:
    """A range that holds the input and whatever any phase reads around it."""
    start: Dim = 0
    for phase in (phase for phase in axis if phase.taps != 0):
        start, size = minimum(start, phase.source), maximum(size, phase.end)
    return start, size


def _phase_spec(
    op: BackwardDataLike,
    slides: Sequence[Slide],
    phase: Sequence[Phase],
    batch: Dim,
    weights: Shape,
    borders: Mapping[int, tuple[Dim, Dim]],
) -> tuple[ConvolutionSpec, At]:
    """The sum, and the coordinates of its result."""
    rank = len(weights)
    inputs, width, *_ = permuted(weights, op.forward.weights_order(rank))
    group, image = Index(op.groups), Index(batch)
    pixel, taps = [Index(p.count) for p in phase], [Index(p.taps) for p in phase]
    channel, column = Index(inputs // op.groups), Index(width)
    source, back = group * channel.extent + channel, from_channels_first(op.data_format, rank)
    moves = list(zip(phase, slides, pixel, taps, strict=True))
    seen = [p.source + i + tap * p.source_step for p, _, i, tap in moves]
    used = [p.last_tap - tap * p.tap_step for p, _, _, tap in moves]
    written = [p.first + i * slide.stride for p, slide, i, _ in moves]
    spec = ConvolutionSpec(
        outer=(group, image, *pixel),
        summed=(*taps, channel),
        column=column,
        a_at=permuted((image, source, *seen), back),
        b_at=op.forward.in_weights((source, column, *used)),
        a_order=channels_last(op.data_format, rank),
        borders=borders,
    )
    return spec, permuted((image, group * width + column, *written), back)

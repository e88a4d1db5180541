"""Transposed convolution and the gradients of convolution, as contractions.

With a stride, an output pixel of a transposed convolution sees only every so many taps. Pixels
that see the same taps form a phase, and each phase is an ordinary convolution of stride 1 that
writes every so many pixels. So no zero is inserted, and none is multiplied.

The gradient of the weights has a row for each tap and input channel, and sums over the pixels.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from opweld.errors import UnsupportedError
from opweld.formula.expr import as_expr
from opweld.formula.field import At, full, stored
from opweld.kernels.axes import as_load
from opweld.kernels.convolution import window_sum
from opweld.kernels.epilogue import follow
from opweld.kernels.nest import plan_nest
from opweld.kernels.operands import Anchored
from opweld.kernels.planning import Declined
from opweld.kernels.product import multiply
from opweld.kernels.region import Region, Steps
from opweld.kernels.scope import Store
from opweld.kernels.staging import Sum
from opweld.ops.transposed import Correlating, Spreading
from opweld.ops.window import Slide, channels_last, from_channels_first, permuted
from opweld.tensor.dims import Dim, Index, Shape, ceil_div, maximum, minimum

MOST_PHASES = 4096  # each is a kernel to plan; this allows strides of 64 in two axes


def plan_transposed(region: Region, steps: Steps) -> bool:
    if not (anchors := region.of_kind(Spreading, Correlating)):
        return False
    parts = Anchored(region, anchors, steps)
    if isinstance(parts.node.op, Spreading):
        _spread(parts.node.op, parts, region, steps)
    elif isinstance(parts.node.op, Correlating) and len(region.nodes) == 1:
        _correlate(parts.node.op, parts, steps)
    else:
        raise Declined("the gradient of weights takes no other ops")
    return True


@dataclass(frozen=True)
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
            yield Phase(first, count, last, taps, tap_step, source, source_step)


def _spread(op: Spreading, parts: Anchored, region: Region, steps: Steps) -> None:
    (src, weights, *bias), (dst,) = parts.node.inputs, parts.node.outputs
    slides = op.windows(dst.shape, weights.shape, src.shape)
    order = channels_last(op.data_format, src.rank)
    if (count := prod(op.strides)) > MOST_PHASES:
        raise UnsupportedError(f"its strides multiply to {count:,}; the most is {MOST_PHASES:,}")
    axes = [list(phases(slide)) for slide in slides]
    spatial = zip(order[1:-1], axes, strict=True)
    reads = {axis: _reads(each, src.shape[axis]) for axis, each in spatial}
    borders = {axis: read for axis, read in reads.items() if read != (0, src.shape[axis])}
    a, b, post_ops = parts.operand(src), parts.operand(weights), parts.post_ops()
    places, copies = [steps.allot(value, order) for value in region.outputs], None
    for phase in itertools.product(*axes):
        loops, at = _phase_sum(op, slides, phase, src.shape[0], weights.shape)
        copies = loops.copies if copies is None else copies
        loops = replace(loops, borders=borders, copies=copies)
        product = None if any(p.taps == 0 for p in phase) else multiply(loops, a, b, steps)
        result = full(dst.shape, product.total if product else as_expr(0.0))
        result = result + parts.field(bias[0]).along(order[-1], dst.rank) if bias else result
        fields = follow(dst, result, post_ops, order, steps)
        pairs = zip(places, region.outputs, strict=True)
        stores = [Store(as_load(stored(place)[at]), fields[value][at]) for place, value in pairs]
        if product:
            product.finish(stores)
        else:
            steps.kernels.append(plan_nest((*loops.outer, loops.column), stores, steps.target))


def _reads(axis: Sequence[Phase], size: Dim) -> tuple[Dim, Dim]:
    """A range that holds the input and whatever any phase reads around it."""
    start: Dim = 0
    for phase in (phase for phase in axis if phase.taps != 0):
        start, size = minimum(start, phase.source), maximum(size, phase.end)
    return start, size


def _phase_sum(
    op: Spreading, slides: Sequence[Slide], phase: Sequence[Phase], batch: Dim, weights: Shape
) -> tuple[Sum, At]:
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
    loops = Sum(
        outer=(group, image, *pixel),
        summed=(*taps, channel),
        column=column,
        a_at=permuted((image, source, *seen), back),
        b_at=op.forward.in_weights((source, column, *used)),
        a_order=channels_last(op.data_format, rank),
        in_order=True,
        is_convolution=True,
        depthwise=op.groups > 1 and channel.extent == width == 1,
    )
    return loops, permuted((image, group * width + column, *written), back)


def _correlate(op: Correlating, parts: Anchored, steps: Steps) -> None:
    """The forward convolution's sum, with its pixels and its taps trading places."""
    image, response = parts.node.inputs[:: -1 if op.image_input else 1]
    (dst,), axes = parts.node.outputs, op.forward.weights_order(image.rank)
    slides = op.windows(image.shape, dst.shape, response.shape)
    forward, at = window_sum(op.forward, slides, image.shape, dst.shape)
    group, *pixels = forward.outer
    outer, summed = (group, *forward.summed), tuple(pixels)
    loops = replace(forward, outer=outer, summed=summed, b_at=at, is_convolution=False)
    product = multiply(loops, parts.operand(image), parts.operand(response), steps)
    to = stored(steps.allot(dst, (*axes[2:], axes[1], axes[0])))[forward.b_at]
    product.finish([Store(as_load(to), product.total.astype(dst.dtype))])

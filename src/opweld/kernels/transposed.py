"""Transposed convolution and the gradients of convolution, as contractions.

With a stride, an output pixel of a transposed convolution sees only every so many taps. Pixels
that see the same taps form a phase, and each phase is an ordinary convolution of stride 1 that
writes every so many pixels. So no zero is inserted, and none is multiplied.

The gradient of the weights has a row for each tap and input channel, and sums over the pixels.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import Field, stored
from opweld.ir.graph import Node
from opweld.kernels.axes import as_load
from opweld.kernels.contract import TOTAL, Product, contract
from opweld.kernels.convolution import _padded
from opweld.kernels.epilogue import follow
from opweld.kernels.nest import plan_nest
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps
from opweld.kernels.scope import Store
from opweld.ops.transposed import Correlating, Spreading
from opweld.ops.window import Slide, from_channels_first, permuted, to_channels_first
from opweld.tensor.dims import Dim, Index, ceil_div, maximum
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place


def plan_transposed(region: Region, steps: Steps) -> bool:
    if not region.of_kind(Spreading, Correlating):
        return False
    node, *after = region.nodes
    if isinstance(node.op, Spreading):
        _spread(node.op, region, steps)
    elif isinstance(node.op, Correlating) and not after:
        _correlate(node.op, node, steps)
    else:
        raise Declined("only a transposed convolution that comes first takes other ops")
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


def _spread(op: Spreading, region: Region, steps: Steps) -> None:
    node, *after = region.nodes
    (src, weights, *bias), dst = node.inputs, node.outputs[0]
    rank, slides = src.rank, op.windows(dst.shape, weights.shape, src.shape)
    first, back = to_channels_first(op.data_format, rank), from_channels_first(op.data_format, rank)
    order = (first[0], *first[2:], first[1])
    filters = steps.strided(weights).transposed(op.forward.weights_order(rank))
    if depthwise := _is_depthwise(filters, op.groups):
        tap_major = Layout.dense(filters.shape, filters.dtype, (*range(2, rank), 1, 0))
        filters = steps.arranged(filters, tap_major)
    axes = [list(phases(slide)) for slide in slides]
    pixels = _surrounded(steps.strided(src).transposed(first), axes, steps)
    places = [steps.allot(value, order) for value in region.outputs]
    for phase in itertools.product(*axes):
        operands = _phase_product(pixels, filters, phase, op.groups)
        (group, batch, *moves), column = operands.outer, operands.column
        space = (i * s.stride + p.first for i, s, p in zip(moves, slides, phase, strict=True))
        at = permuted((batch, group * column.extent + column, *space), back)
        untouched = any(p.taps == 0 for p in phase)
        total = as_expr(0.0) if untouched else _summed(operands) if depthwise else TOTAL
        result = Field(dst.shape, lambda _, total=total: total)  # type: ignore[misc]
        result = result + steps.field(bias[0]).along(first[1], rank) if bias else result
        fields = follow(dst, result, after, order, steps)
        pairs = zip(places, region.outputs, strict=True)
        stores = [Store(as_load(stored(place)[at]), fields[value][at]) for place, value in pairs]
        _finish(operands, total, stores, steps)


def _surrounded(pixels: Place, axes: Sequence[Sequence[Phase]], steps: Steps) -> Place:
    """The (batch, channels, *space) tensor, with enough zeros on both sides for every phase."""
    borders = []
    for size, axis in zip(pixels.shape[2:], axes, strict=True):
        before: Dim = 0
        end = size
        for phase in (phase for phase in axis if phase.taps != 0):
            before, end = maximum(before, -phase.source), maximum(end, phase.end)
        borders.append(Slide(size, 1, 1, 1, before, end - size, before + end))
    padded = _padded(pixels, borders, steps)
    return padded.viewed(padded.layout.sliced((0, 0, *(b.before for b in borders)), padded.shape))


def _phase_product(pixels: Place, filters: Place, phase: Sequence[Phase], groups: int) -> Product:
    depth, width = filters.shape[0] // groups, filters.shape[1]
    outer = tuple(map(Index, (groups, pixels.shape[0], *(p.count for p in phase))))
    shape = (*(index.extent for index in outer), *(p.taps for p in phase), depth)

    batch_step, channel_step, *space_steps = pixels.layout.strides
    moves = list(zip(space_steps, phase, strict=True))
    window = [*space_steps, *(step * p.source_step for step, p in moves)]
    strides = (channel_step * depth, batch_step, *window, channel_step)
    a = pixels.layout.restrided(shape, strides, sum(step * p.source for step, p in moves))

    depth_step, column_step, *tap_steps = filters.layout.strides
    moves = list(zip(tap_steps, phase, strict=True))
    window = [*[0] * len(phase), *(-step * p.tap_step for step, p in moves)]
    strides = (depth_step * depth, 0, *window, depth_step, column_step)
    b = filters.layout.restrided((*shape, width), strides, sum(s * p.last_tap for s, p in moves))
    return Product(outer, Index(width), pixels.viewed(a), filters.viewed(b))


def _correlate(op: Correlating, node: Node, steps: Steps) -> None:
    given, dst = node.inputs[:: -1 if op.image_input else 1], node.outputs[0]
    rank, slides = dst.rank, op.windows(given[0].shape, dst.shape, given[1].shape)
    first = to_channels_first(op.data_format, rank)
    image, response = (steps.strided(value).transposed(first) for value in given)
    image = _padded(image, slides, steps)
    axes = op.forward.weights_order(rank)
    filters = steps.allot(dst, (*axes[2:], axes[1], axes[0])).transposed(axes)
    if depthwise := _is_depthwise(filters, op.groups):
        response = steps.contiguous_along(response, (0, *range(2, rank), 1))

    outputs, inputs, *taps = filters.shape
    outer, column = tuple(map(Index, (op.groups, *taps, inputs))), Index(outputs // op.groups)
    shape = (*(index.extent for index in outer), response.shape[0], *response.shape[2:])
    batch_step, channel_step, *space_steps = image.layout.strides
    moves = list(zip(space_steps, slides, strict=True))
    rows = [channel_step * inputs, *(step * s.dilation for step, s in moves), channel_step]
    a = image.layout.restrided(shape, (*rows, batch_step, *(step * s.stride for step, s in moves)))
    batch_step, channel_step, *space_steps = response.layout.strides
    b = response.layout.restrided(
        (*shape, column.extent),
        (channel_step * column.extent, *[0] * (rank - 1), batch_step, *space_steps, channel_step),
    )
    operands = Product(outer, column, image.viewed(a), response.viewed(b))
    total = _summed(operands) if depthwise else TOTAL
    to = stored(filters)[(outer[0] * column.extent + column, outer[-1], *outer[1:-1])]
    _finish(operands, total, [Store(as_load(to), total.astype(dst.dtype))], steps)


def _is_depthwise(filters: Place, groups: int) -> bool:
    """Such groups are too narrow for the matrix kernel, so vectors run across them instead."""
    return groups > 1 and filters.shape[:2] == (groups, 1)


def _summed(operands: Product) -> Expr:
    """A product of one column, as a formula."""
    a, b, kept = stored(operands.a), stored(operands.b), len(operands.outer)
    terms = Field(a.shape, lambda at: a[at] * b[(*at, 0)])
    return terms.sum(range(kept, a.rank))[(*operands.outer, *[0] * (a.rank - kept))]


def _finish(operands: Product, total: Expr, stores: Sequence[Store], steps: Steps) -> None:
    if total is TOTAL:
        contract(operands, stores, steps)
    else:
        steps.kernels.append(plan_nest((*operands.outer, operands.column), stores, steps.target))

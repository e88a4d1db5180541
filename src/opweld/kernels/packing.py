"""Lay out the right operand of a product, and its scales, in the order the kernel reads them."""

from collections.abc import Sequence

from opweld.formula.expr import TRUE, ZERO, Constant, Expr, Load, substitute
from opweld.formula.field import stored
from opweld.kernels.axes import as_load
from opweld.kernels.decoding import NIBBLES, Decoding
from opweld.kernels.nest import plan_fields, plan_nest
from opweld.kernels.region import Steps
from opweld.kernels.scope import Store
from opweld.kernels.tiling import Tiling
from opweld.tensor.dims import Argument, Index, Shape, ceil_div, minimum, product
from opweld.tensor.dtypes import DType, f32, u8, u16
from opweld.tensor.layout import Factor, Layout
from opweld.tensor.memory import Place


def pack(b: Place, batch: Sequence[Index], tiling: Tiling, depth: int, steps: Steps) -> Load:
    """(*batch, *summed, column) as panels one tile wide, each with all of K, in which `depth`
    consecutive elements of K lie together. Returns the start of one batch."""
    nibbles, last = b.dtype.bits == 4, b.layout.rank - 1
    if nibbles:
        b, depth = (
            b.viewed(Layout(b.shape, u8, strides=b.layout.strides, offset=b.layout.offset)),
            NIBBLES,
        )
    if tiling.streams > 1:
        layout = _in_streams(b.shape, b.dtype, tiling, depth)
    else:
        order = [*range(len(batch)), last, *range(len(batch), last)]
        blocks = [(tiling.width, last)] + [(depth, last - 1)] * (depth > 1)
        layout = Layout.dense(b.shape, b.dtype, order, blocks)
    panels = steps.arranged(b, layout)
    start = panels.layout.locate((*batch, *[0] * (last + 1 - len(batch))))
    if nibbles:
        panels, start = _two_to_a_byte(panels, steps), start // 2
    return Load(panels.dtype.wide, (TRUE, ZERO), panels.buffer, panels.dtype, start)


def _in_streams(shape: Shape, dtype: DType, tiling: Tiling, depth: int) -> Layout:
    """Each stream is laid out as the whole would be, but has only every so many steps of K."""
    *batch, k, n = shape
    turns, panels = ceil_div(k, tiling.streams * depth), ceil_div(n, tiling.width)
    extents = (*batch, tiling.streams, panels, turns, tiling.width, depth)
    strides = [product(extents[axis + 1 :]) for axis in range(len(extents))]
    *outer, stream, panel, turn, lane, member = map(Factor, extents, strides)
    axes = [*([factor] for factor in outer), [turn, stream, member], [panel, lane]]
    return Layout.of_factors(shape, dtype, axes)


def _two_to_a_byte(codes: Place, steps: Steps) -> Place:
    count = Argument(product(codes.layout.padded_shape) // 2)
    pairs = stored(codes.viewed(Layout([count], u16)))
    packed = Place(Place.temporary(Layout([count.value], u8)).buffer, Layout([count], u8))
    steps.kernels.append(plan_fields([(packed, pairs & 15 | pairs >> 4 & 0xF0)], steps.target))
    return packed


def tabulate(value: Expr, indices: Sequence[Index], steps: Steps) -> Expr:
    """Compute a value ahead, in a table over those of `indices` that it varies with."""
    if isinstance(value, Constant):
        return value
    own = tuple(index for index in indices if index in value.indices)
    cell = stored(Place.temporary(Layout([index.extent for index in own], value.dtype)))[own]
    steps.kernels.append(plan_nest(own, [Store(as_load(cell), value)], steps.target))
    return cell


def tabulate_decoding(
    codes: DType,
    factors: Sequence[Expr],
    indices: Sequence[Index],
    column: Index,
    width: int,
    steps: Steps,
) -> Decoding:
    """`factors` are the scale and, if there is one, the zero point. The run's index is last."""
    panel, lane = Index(ceil_div(column.extent, width)), Index(width)
    inside = minimum(panel * width + lane, column.extent - 1)
    order = [panel if index is column else index for index in indices] + [lane]
    moved = substitute(factors, {column: inside})
    scale, *zero = (tabulate(x.astype(f32), order, steps) for x in moved)
    return Decoding(codes, panel, lane, indices[-1], scale, zero[0] if zero else None)

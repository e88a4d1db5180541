"""Weight packing: lay out B, the right operand, in the order in which the kernel reads it.

    [batch][stream][panel][step of K][nr columns][the elements of K in one step]

A panel is padded with zeros to nr columns and to whole steps, so the micro-kernel needs no mask.
If B is shared with a program whose tile is wider, several panels lie abreast in each step.
Packing is an ordinary reorder kernel. If B is constant, `compiler/constants.py` runs it once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opweld.formula.expr import Constant, Expr, Load
from opweld.formula.field import stored
from opweld.kernels.codegen.plan import Store
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.blocking import Packing
from opweld.kernels.loopnest.kernel import plan_fields, plan_loop_nest
from opweld.tensor.dims import Argument, Dim, Index, Shape, ceil_div, product
from opweld.tensor.dtypes import DType, u8, u16
from opweld.tensor.layout import Factor, Layout
from opweld.tensor.memory import TensorView

NIBBLES = 8  # consecutive elements of K in the 32 bits that each column has of 4-bit codes


@dataclass(frozen=True, kw_only=True)
class PackedB:
    """Sizes count the elements of `start.stored`."""

    start: Load  # the first panel of one batch
    step: int  # of the panels that lie abreast, for one step of K
    panel_size: Dim  # of those panels, in each stream
    dtype: DType  # of the weights, which `start` may hold two to a byte


def pack_panels(
    b: TensorView, batch_axes: int, depth: int, packing: Packing, context: PlanContext
) -> TensorView:
    """B, whose axes are (*batch, *summed, column), with `depth` elements of K in each step."""
    column, width = b.layout.rank - 1, packing.width
    if packing.streams > 1:
        return context.reordered(b, _in_streams(b.shape, b.dtype, packing, depth))
    order = [*range(batch_axes), column, *range(batch_axes, column)]
    blocks = [(width, column), (depth, column - 1)] if depth > 1 else [(width, column)]
    return context.reordered(b, Layout.dense(b.shape, b.dtype, order, blocks))


def pack_nibbles(
    b: TensorView, batch_axes: int, packing: Packing, context: PlanContext
) -> tuple[TensorView, TensorView]:
    """4-bit codes, of which each column has `NIBBLES` consecutive ones in a 32-bit word. They are
    first laid out as bytes, which is the second result, and then joined two to a byte."""
    as_bytes = b.viewed(Layout(b.shape, u8, strides=b.layout.strides, offset=b.layout.offset))
    panels = pack_panels(as_bytes, batch_axes, NIBBLES, packing, context)
    count = Argument(product(panels.layout.padded_shape) // 2)
    pairs = stored(panels.viewed(Layout([count], u16)))
    joined = TensorView.temporary(Layout([count.value], u8)).viewed(Layout([count], u8))
    context.define([plan_fields([(joined, pairs & 15 | pairs >> 4 & 0xF0)], context.target)])
    return joined, panels


def batch_start(panels: TensorView, batch: Sequence[Index]) -> Dim:
    """The position of the first panel of one batch."""
    return panels.layout.locate((*batch, *[0] * (panels.layout.rank - len(batch))))


def _in_streams(shape: Shape, dtype: DType, packing: Packing, depth: int) -> Layout:
    """Each stream is laid out as the whole would be, but holds only every n-th step of K."""
    *batch, k, n = shape
    steps, panels = ceil_div(k, packing.streams * depth), ceil_div(n, packing.width)
    extents = (*batch, packing.streams, panels, steps, packing.width, depth)
    strides = [product(extents[axis + 1 :]) for axis in range(len(extents))]
    *outer, stream, panel, step, lane, member = map(Factor, extents, strides)
    axes = [*([factor] for factor in outer), [step, stream, member], [panel, lane]]
    return Layout.of_factors(shape, dtype, axes)


def tabulate(
    value: Expr, indices: Sequence[Index], context: PlanContext, dtype: DType | None = None
) -> Expr:
    """The value read from a table over those of `indices` that it varies with, in that order.

    Scales and compensation terms are packed this way.
    """
    if isinstance(value, Constant):
        return value
    own = tuple(index for index in indices if index in value.indices)
    layout = Layout([index.extent for index in own], dtype or value.dtype)
    cell = stored(TensorView.temporary(layout))[own]
    context.define([plan_loop_nest(own, [Store.at(cell, value)], context.target)])
    return cell
